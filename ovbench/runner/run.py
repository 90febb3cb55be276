"""A run from start to end: its folder, its record and its status."""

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
from ovbench.runner.prepare import PreparedRun, locate_reference, prepare, reference_model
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
from ovbench.worker.supervisor import Worker

_Resume = Callable[[Stored, RunRecord], RunRecord]
"""Refuses an earlier run that is another one, or gives the record to go on with."""
_MakeRounds = Callable[[Plan, Sequence[PreparedCase], Recorder, Progress], Rounds]


@dataclass(frozen=True)
class RunRequest:
    """What every command that measures is given."""

    plan: Plan
    out: Path | None = None
    resume: bool = False
    command: Sequence[str] | None = None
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
        """Refuse an earlier run that was made with another setup or plan."""
        self.request = request
        self.expansion = expansion
        """Until `prepare`, a feature may change its cases or take some away."""
        self.writer = writer
        self.earlier = earlier
        self.scoring = scoring
        self.is_started = False
        self.failures: Callable[[Sequence[Trial]], object] = unresolved_failures
        """Finds the trials for which the run counts as failed."""
        self.record = new_record(request.plan, expansion, request.command, host)
        """What a plain run would store. `prepare` adds the cases."""
        self.recorder = Recorder(writer, host.id, earlier.trials if earlier else ())
        self._worker = worker
        self._pipeline = pipeline_for(next(iter(expansion.sources.values())).kind)
        if earlier:
            from ovbench.runner.resume import check_same_plan, check_same_setup

            check_same_setup(earlier.record, self.record)
            check_same_plan(
                earlier.record, request.plan, is_scored_apart=self._pipeline.add_reference is None
            )

    def prepare(self, *, users: int | None = None, dry_run: bool = False) -> None:
        """Make the models, and check that each case has room for its workloads, or for `users` at once.

        A dry run checks only what needs no download, no export and no server.
        """
        # The worker ends here, so that it holds no memory while trials are timed.
        with self._worker:
            self.prepared = self._prepare_cases(users, dry_run)
        self.record = self.record.model_copy(
            update={
                "cases": {prepared.case_id: prepared.case for prepared in self.prepared.cases},
                "reference": self.prepared.reference,
                "findings": self.prepared.findings,
                "model_findings": self.prepared.model_findings,
            }
        )

    def _prepare_cases(self, users: int | None, dry_run: bool) -> PreparedRun:
        plan, progress = self.request.plan, self.request.progress
        pipeline, expansion, worker = self._pipeline, self.expansion, self._worker
        for note in pipeline.cautions([case for case, _ in expansion.cases]):
            progress.note(note)
        reference = None
        if plan.reference:
            reference = locate_reference(plan, expansion, any_kind=pipeline.add_reference is not None)
        prepared = prepare(expansion, worker, progress, users, isolate=plan.isolate, dry_run=dry_run)
        if dry_run and (reference or prepared.unmade):
            return prepared
        if reference and pipeline.add_reference:
            self.scoring = None
            model = reference_model(reference, progress)
            cases = [pipeline.add_reference(model, case, worker) for case in prepared.cases]
            return replace(prepared, cases=cases, reference=model.info)
        if self.scoring:
            self.scoring.prepare(prepared.cases, worker, reference)
        return prepared

    def scheduled_record(self, *, sets_aside: bool = True) -> RunRecord:
        """Give the record the schedule that the plan asks for."""
        schedule = first_schedule(self.request.plan, self.record.cases.values())
        if not sets_aside:
            schedule = schedule.model_copy(update={"sets_aside": False})
        return self.record.model_copy(update={"schedule": schedule})

    def record_to_store(self, record: RunRecord, resume: _Resume | None = None) -> RunRecord:
        """Add what is to be scored, and join the record with that of the earlier run."""
        record = self.scoring.written_into(record) if self.scoring else record
        if not self.earlier:
            return record
        from ovbench.runner.resume import resumed_rounds, with_evaluations

        return with_evaluations((resume or resumed_rounds)(self.earlier, record), record)

    def start(self, record: RunRecord, resume: _Resume | None = None) -> None:
        self.writer.start(self.record_to_store(record, resume))
        self.is_started = True

    def start_with_schedule(self, *, sets_aside: bool = True) -> None:
        """Start as the plan says. Trials that failed earlier will be run again."""
        self.start(self.scheduled_record(sets_aside=sets_aside))
        self.recorder.reopen_failures()

    def measure(self, rounds: _MakeRounds = Rounds) -> None:
        """Measure all that the store lacks."""
        plan, progress = self.request.plan, self.request.progress
        if plan.speed:
            make_rounds = registry.offered("sustaining") if plan.duration else rounds
            make_rounds(plan, self.prepared.cases, self.recorder, progress).run()
        if self.scoring:
            self.scoring.run(self.recorder)

    def finish(self) -> None:
        not_run = CASE_FAILED.among(self.writer.record.findings)
        failed = not_run or self.failures(self.recorder.stored.trials)
        self.writer.update(status="failed" if failed else "complete", finished_at=timestamp())

    @property
    def folder(self) -> Path:
        assert isinstance(self.writer, ResultWriter), "only a ResultWriter has a folder"
        return self.writer.folder


@contextlib.contextmanager
def open_run(
    request: RunRequest, workloads: Sequence[Workload] | None = None, *, folder_prefix: str = ""
) -> Iterator[Run]:
    """Refuse bad input, claim the folder and work out the cases. On leaving, store how a started run ended.

    `workloads` stand in for those that the plan gives its models.
    """
    plan = request.plan
    runtime = runtime_for(plan.models, request.runtime)
    with (
        open_scoring(request) as scoring,
        claim_folder(request.out, folder_prefix + folder_name(plan), resume=request.resume) as writer,
        Worker(runtime) as worker,
    ):
        earlier = writer.reopen() if request.resume else None
        expansion = expand(plan, locate_inputs(plan, workloads), worker, runtime)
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
    """Read what the plan wants scored, if anything."""
    if not request.plan.wants_quality:
        return contextlib.nullcontext()
    return contextlib.closing(registry.offered("scoring")(request))


def run(plan: Plan, *, out: str | os.PathLike[str] | None = None, resume: bool = False) -> Results:
    """Measure a plan, and write its result folder with tables and plots.

    Bad input raises InputError before anything is measured. A failed trial raises nothing: see `Results.ok`.
    With `resume`, only what `out` lacks is measured.
    """
    if not isinstance(plan, Plan):
        raise TypeError(
            f"run takes a Plan, not a {type(plan).__name__}: ovbench.run(ovbench.Plan(models=...))"
        )
    results = execute(RunRequest(plan, None if out is None else Path(out), resume))
    results.write_report()
    return results


def execute(request: RunRequest, workloads: Sequence[Workload] | None = None) -> Results:
    with open_run(request, workloads) as opened:
        opened.prepare()
        opened.start_with_schedule()
        opened.measure()
    return read_results(opened.folder)


def mark_interrupted(writer: ResultWriter, stop: BaseException) -> None:
    with contextlib.suppress(OvbenchError):
        writer.update(status="interrupted", finished_at=timestamp())
    folder = shell_line([str(writer.folder)])
    stop.add_note(f"Every finished trial is stored. To see them: ovbench report {folder}")
    if writer.record.is_resumable:
        stop.add_note(f"To finish, give the same command with: --resume --out {folder}")


def folder_name(plan: Plan) -> str:
    label, model = split_label(plan.models[0])
    return label or (parse_address(model).name if is_address(model) else PurePath(model).name)


def new_record(plan: Plan, expansion: Expansion, command: Sequence[str] | None, host: Host) -> RunRecord:
    for key, values in plan.set.items():
        if any(is_credential(key, value) for value in values):
            raise InputError(
                f"the setting {key} holds a credential, which would be stored with the results.",
                "Leave it out: OpenVINO needs none. A server's key goes into the variable OVBENCH_API_KEY.",
            )
    return RunRecord(
        started_at=timestamp(),
        command=None if command is None else tuple(command),
        plan=plan,
        hosts={host.id: host},
        environments={each.environment.id: each.environment for each in expansion.interpreters.values()},
        workloads=expansion.workloads,
    )


def probed_host() -> Host:
    """This machine, with its limits if it has been probed."""
    host = describe_host()
    with contextlib.suppress(OSError, ValueError):
        return host.model_copy(
            update={"limits": Host.model_validate_json(limits_file(host).read_bytes()).limits}
        )
    return host


def limits_file(host: Host) -> Path:
    return cache_root() / "limits" / f"{host.id}.json"
