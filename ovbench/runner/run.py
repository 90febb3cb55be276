"""A run from start to end: claim its folder, work out its cases, measure them, and store how it ended.

A plan is what the user asked for. It expands into cases (a model with its settings) and workloads (a prompt
with its lengths). The run's record, which becomes run.json, holds all of those, with the schedule and the
status. `execute` shows the steps in their order. A feature is a command that builds on a run, such as `tune`
or `load`, and a pipeline is the code for one kind of model.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from ovbench import registry
from ovbench.analysis.findings import CASE_FAILED
from ovbench.host.machine import describe_host
from ovbench.host.privacy import is_credential
from ovbench.models.disk import cache_root
from ovbench.registry import GENAI_RUNTIME
from ovbench.report.results import Results, read_results
from ovbench.runner.environments import runtime_for
from ovbench.runner.expand import Expansion, expand
from ovbench.runner.locate import locate_inputs
from ovbench.runner.pipeline import ScoringStage, pipeline_for
from ovbench.runner.prepare import PreparedRun, prepare
from ovbench.runner.reference import locate_reference, reference_model
from ovbench.runner.rounds import Rounds
from ovbench.runner.schedule import first_schedule
from ovbench.runner.session import PreparedCase, Recorder
from ovbench.schema.address import is_address, parse_address
from ovbench.schema.case import Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.machine import Host
from ovbench.schema.plan import Plan, split_label
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.text import shell_line
from ovbench.schema.trial import Trial, unresolved_failures
from ovbench.store.writer import ResultWriter, Writer, claim_folder, timestamp
from ovbench.worker.launch import launched_ahead
from ovbench.worker.supervisor import Worker

_Resume = Callable[[Stored, RunRecord], RunRecord]
"""Joins an earlier run and this command's record into the record to go on with, or refuses to."""
_MakeRounds = Callable[[Plan, Sequence[PreparedCase], Recorder, Progress], Rounds]


@dataclass(frozen=True)
class RunRequest:
    """What every command that measures is given."""

    plan: Plan
    out: Path | None = None
    resume: bool = False
    command: Sequence[str] | None = None
    """The words of the command line, to be stored with the results."""
    progress: Progress = field(default_factory=Progress)
    runtime: str = GENAI_RUNTIME
    """The name of the module that gives a worker its backend."""


class Run:
    """A run whose cases are known. Call `prepare`, and then `start`. Until then, its folder is as it was."""

    prepared: PreparedRun

    def __init__(
        self,
        request: RunRequest,
        expansion: Expansion,
        worker: Worker,
        *,
        host: Host,
        writer: Writer,
        earlier: Stored | None,
        scoring: ScoringStage | None,
    ) -> None:
        """Set the run up. Refuse an `earlier` run to resume that was made with another setup or plan."""
        self.request = request
        self.expansion = expansion
        """The cases and workloads. Until `prepare`, a feature may change the cases or take some away."""
        self.writer = writer
        self.earlier = earlier
        self.scoring = scoring
        """The scoring of quality after the timed trials, if the plan asks for any."""
        self.is_started = False
        self.find_failures: Callable[[Sequence[Trial]], object] = unresolved_failures
        """Finds the trials for which the run counts as failed."""
        self.record = new_record(request.plan, expansion, request.command, host)
        """What a plain run would store. `prepare` adds the cases."""
        earlier_trials = earlier.trials if earlier else ()
        self.recorder = Recorder(writer, host.id, earlier_trials)
        self._worker = worker
        first_source = next(iter(expansion.sources.values()))
        self._pipeline = pipeline_for(first_source.kind)
        if earlier:
            from ovbench.runner.resume import check_same_plan, check_same_setup

            check_same_setup(earlier.record, self.record)
            is_scored_apart = self._pipeline.add_reference is None
            check_same_plan(earlier.record, request.plan, is_scored_apart=is_scored_apart)

    def prepare(self, *, users: int | None = None, dry_run: bool = False) -> None:
        """Make the models, and check that each case has room for its workloads, or for `users` at once.

        A dry run checks only what needs no download, no export and no server.
        """
        # The worker ends here, so that it holds no memory while trials are timed.
        with self._worker:
            self.prepared = self._prepare_cases(users, dry_run)
        if self.earlier:
            from ovbench.runner.resume import check_same_limits

            check_same_limits(self.earlier, self.prepared.cases)
        self.record = self.record.model_copy(
            update={
                "cases": {prepared.case_id: prepared.case for prepared in self.prepared.cases},
                "reference": self.prepared.reference,
                "findings": self.prepared.findings,
                "model_findings": self.prepared.model_findings,
            }
        )

    def _prepare_cases(self, users: int | None, dry_run: bool) -> PreparedRun:
        """Prepare the cases, and then the --reference model and the scoring, if there are any."""
        plan = self.request.plan
        progress = self.request.progress
        add_reference = self._pipeline.add_reference
        planned_cases = [case for case, _ in self.expansion.cases]
        for note in self._pipeline.cautions(planned_cases):
            progress.note(note)
        reference = None
        if plan.reference:
            reference = locate_reference(plan, self.expansion, any_kind=add_reference is not None)

        prepared = prepare(
            self.expansion, self._worker, progress, users, isolate=plan.isolate, dry_run=dry_run
        )
        if dry_run and (reference or prepared.unmade):
            return prepared
        if reference and add_reference:
            # This pipeline compares its timed trials with the reference, so nothing is scored afterwards.
            self.scoring = None
            model = reference_model(reference, progress)
            cases = [add_reference(model, case, self._worker) for case in prepared.cases]
            return replace(prepared, cases=cases, reference=model.info)
        if self.scoring:
            self.scoring.prepare(prepared.cases, self._worker, reference)
        return prepared

    def scheduled_record(self, *, sets_aside: bool = True) -> RunRecord:
        """Return the record with the schedule that the plan asks for.

        Without `sets_aside`, what other work on the machine disturbed stays in the figures.
        """
        schedule = first_schedule(self.request.plan, self.record.cases.values())
        if not sets_aside:
            schedule = schedule.model_copy(update={"sets_aside": False})
        return self.record.model_copy(update={"schedule": schedule})

    def record_to_store(self, record: RunRecord, resume: _Resume | None = None) -> RunRecord:
        """Add what is to be scored, and join the record with that of the earlier run, if there is one.

        `resume` is a feature's own way to join the two.
        """
        if self.scoring:
            record = self.scoring.with_evaluations(record)
        if not self.earlier:
            return record
        from ovbench.runner.resume import resume_timed_run, with_evaluations

        join = resume or resume_timed_run
        joined = join(self.earlier, record)
        return with_evaluations(joined, record)

    def start(self, record: RunRecord, resume: _Resume | None = None) -> None:
        """Store the record. This is the first thing that the run writes."""
        self.writer.start(self.record_to_store(record, resume))
        self.is_started = True

    def start_with_schedule(self, *, sets_aside: bool = True) -> None:
        """Start as the plan says. Trials that failed earlier will be run again."""
        self.start(self.scheduled_record(sets_aside=sets_aside))
        self.recorder.reopen_failures()

    def measure(self, rounds: _MakeRounds = Rounds) -> None:
        """Run all the timed trials and the scoring that are not stored yet."""
        plan = self.request.plan
        if plan.speed:
            # --duration has a schedule of its own.
            make_rounds = registry.offered("sustaining") if plan.duration else rounds
            make_rounds(plan, self.prepared.cases, self.recorder, self.request.progress).run()
        if self.scoring:
            self.scoring.run(self.recorder)

    def finish(self) -> None:
        """Store the final status, which is "failed" if a case could not be run or a trial has failed."""
        cases_not_run = CASE_FAILED.among(self.writer.record.findings)
        has_failed = cases_not_run or self.find_failures(self.recorder.stored.trials)
        status = "failed" if has_failed else "complete"
        self.writer.update(status=status, finished_at=timestamp())

    @property
    def folder(self) -> Path:
        assert isinstance(self.writer, ResultWriter), "only a ResultWriter has a folder"
        return self.writer.folder


@contextlib.contextmanager
def open_run(
    request: RunRequest,
    workloads: Sequence[Workload] | None = None,
    *,
    folder_prefix: str = "",
    measures: bool = True,
) -> Iterator[Run]:
    """Refuse bad input, claim the folder and work out the cases. On leaving, store how a started run ended.

    `workloads` stand in for those that the plan gives its models. A dry run has no `measures`.
    """
    plan = request.plan
    runtime = runtime_for(plan.models, request.runtime)
    with (
        open_scoring(request) as scoring,
        claim_folder(request.out, folder_prefix + folder_name(plan), resume=request.resume) as writer,
        Worker(runtime) as worker,
        # While that worker checks the prompts, the one that will measure the first model starts up.
        launched_ahead(plan.models if measures and runtime == GENAI_RUNTIME else ()),
    ):
        earlier = writer.reopen() if request.resume else None
        located = locate_inputs(plan, workloads)
        expansion = expand(plan, located, worker, runtime)
        run = Run(
            request, expansion, worker, host=probed_host(), writer=writer, earlier=earlier, scoring=scoring
        )
        try:
            yield run
        except BaseException as stop:
            if run.is_started:
                mark_interrupted(writer, stop)
            raise
        if run.is_started:
            run.finish()


def open_scoring(request: RunRequest) -> contextlib.AbstractContextManager[ScoringStage | None]:
    """Read the files that the plan wants quality scored on. The context gives None if it wants no scores."""
    if not request.plan.wants_quality:
        return contextlib.nullcontext()
    make_scoring = registry.offered("scoring")
    return contextlib.closing(make_scoring(request))


def run(plan: Plan, *, out: str | os.PathLike[str] | None = None, resume: bool = False) -> Results:
    """Measure a plan, and write its result folder with tables and plots.

    Bad input raises InputError before anything is measured. A failed trial raises nothing: see `Results.ok`.
    With `resume`, only what `out` lacks is measured.
    """
    if not isinstance(plan, Plan):
        raise TypeError(
            f"run takes a Plan, not a {type(plan).__name__}: ovbench.run(ovbench.Plan(models=...))"
        )
    folder = None if out is None else Path(out)
    results = execute(RunRequest(plan, folder, resume))
    results.write_report()
    return results


def execute(request: RunRequest, workloads: Sequence[Workload] | None = None) -> Results:
    """Carry out a plain run, and read back its results. This writes no report."""
    with open_run(request, workloads) as opened:
        opened.prepare()
        opened.start_with_schedule()
        opened.measure()
    return read_results(opened.folder)


def mark_interrupted(writer: ResultWriter, stop: BaseException) -> None:
    """Store that the run was interrupted, and add notes to the exception on how to see and finish it."""
    with contextlib.suppress(OvbenchError):
        writer.update(status="interrupted", finished_at=timestamp())
    folder = shell_line([str(writer.folder)])
    stop.add_note(f"Every finished trial is stored. To see them: ovbench report {folder}")
    if writer.record.is_resumable:
        stop.add_note(f"To finish, give the same command with: --resume --out {folder}")


def folder_name(plan: Plan) -> str:
    """Name a result folder after the plan's first model."""
    label, model = split_label(plan.models[0])
    if label:
        return label
    if is_address(model):
        return parse_address(model).name
    return PurePath(model).name


def new_record(plan: Plan, expansion: Expansion, command: Sequence[str] | None, host: Host) -> RunRecord:
    """Make the record of a run, as yet without cases or a schedule. Refuse a plan that holds a credential."""
    for key, values in plan.set.items():
        if any(is_credential(key, value) for value in values):
            raise InputError(
                f"the setting {key} holds a credential, which would be stored with the results.",
                "Leave it out: OpenVINO needs none. A server's key goes into the variable OVBENCH_API_KEY.",
            )
    environments = [interpreter.environment for interpreter in expansion.interpreters.values()]
    command_words = None if command is None else tuple(command)
    return RunRecord(
        started_at=timestamp(),
        command=command_words,
        plan=plan,
        hosts={host.id: host},
        environments={environment.id: environment for environment in environments},
        workloads=expansion.workloads,
    )


def probed_host() -> Host:
    """Describe this machine, with its hardware limits if `ovbench devices` has saved a readable probe."""
    host = describe_host()
    try:
        probed = Host.model_validate_json(limits_file(host).read_bytes())
    except (OSError, ValueError):
        return host
    return host.model_copy(update={"limits": probed.limits})


def limits_file(host: Host) -> Path:
    """Return where the cache keeps the probed limits of a machine."""
    return cache_root() / "limits" / f"{host.id}.json"
