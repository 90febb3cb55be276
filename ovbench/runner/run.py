"""A run from start to end: its folder, its record and its status."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from ovbench import registry
from ovbench.host.machine import describe_host
from ovbench.host.privacy import is_credential
from ovbench.models.disk import cache_root
from ovbench.registry import GENAI_RUNTIME
from ovbench.report.results import Results, read_results
from ovbench.runner.environments import runtime_for
from ovbench.runner.expand import Expansion, HostFiles, expand
from ovbench.runner.kinds import prompt_workloads
from ovbench.runner.pipeline import Pipeline, ScoringStage, pipeline_for
from ovbench.runner.prepare import PreparedRun, locate_reference, prepare, reference_model
from ovbench.runner.schedule import Rounds, first_schedule, fit_in_memory_together
from ovbench.runner.session import Recorder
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


@dataclass(frozen=True)
class RunRequest:
    plan: Plan
    out: Path | None = None
    resume: bool = False
    command: Sequence[str] | None = None
    progress: Progress = field(default_factory=Progress)
    runtime: str = GENAI_RUNTIME
    """The name of the module that gives a worker its backend."""
    name: str = ""
    """Goes before the model's name in that of a new folder."""
    workloads: Sequence[Workload] | None = None
    """In place of the plan's own."""
    adjust: Callable[[Expansion], None] | None = None
    """May refuse the cases, change them or take some away, before any model is made."""
    paired: bool = False
    """For a comparison: time decides the rounds, and the cases take turns if memory allows."""
    scored: bool = False
    """Even if the plan does not ask for quality."""
    users: int | None = None
    """In a load test: the most requests at once."""
    supplied: HostFiles | None = None
    any_kind: bool = False
    """Not only language models. The workloads are then fitted to the kind."""
    dry_run: bool = False
    """Check all that needs no download, no export and no server. Such a run stores nothing."""


class Run:
    """A run whose cases are ready. Its folder is as it was until `start`."""

    def __init__(
        self, request: RunRequest, writer: Writer, earlier: Stored | None, scoring: ScoringStage | None
    ) -> None:
        self.request = request
        self.writer = writer
        self.earlier = earlier
        self.scoring = scoring
        self.is_started = False
        self.is_checked_in_full = True
        """False in a dry run that lacks a model."""
        self.failures: Callable[[Sequence[Trial]], object] = unresolved_failures
        """Finds the trials for which the run counts as failed."""
        plan = request.plan
        runtime = runtime_for(plan.models, request.runtime)
        with Worker(runtime) as worker:
            expansion = expand(
                plan, request.workloads or (), worker, runtime, request.supplied, any_kind=request.any_kind
            )
            self.expansion = expansion
            record = new_record(plan, expansion, request.command)
            pipeline = pipeline_for(next(iter(expansion.sources.values())).kind)
            if earlier:
                from ovbench.runner.resume import check_same_plan, check_same_setup

                check_same_setup(earlier.record, record)
                check_same_plan(earlier.record, plan, is_scored_apart=pipeline.add_reference is None)
            if request.adjust:
                request.adjust(expansion)
            self.prepared = self._prepare(pipeline, worker)
        cases = {prepared.case_id: prepared.case for prepared in self.prepared.cases}
        self.record = record.model_copy(
            update={
                "cases": cases,
                "reference": self.prepared.reference,
                "findings": self.prepared.findings,
                "model_findings": self.prepared.model_findings,
            }
        )
        """What a plain run would store."""
        self.recorder = Recorder(writer, next(iter(record.hosts)), earlier.trials if earlier else ())

    def _prepare(self, pipeline: Pipeline, worker: Worker) -> PreparedRun:
        request, plan, expansion = self.request, self.request.plan, self.expansion
        for note in pipeline.cautions([case for case, _ in expansion.cases]):
            request.progress.note(note)
        reference = None
        if plan.reference:
            reference = locate_reference(plan, expansion, any_kind=pipeline.add_reference is not None)
        prepared = prepare(
            expansion, worker, request.progress, request.users, isolate=plan.isolate, dry_run=request.dry_run
        )
        if request.dry_run and (reference or prepared.unmade):
            self.is_checked_in_full = False
        elif reference and pipeline.add_reference:
            self.scoring = None
            model = reference_model(reference, request.progress)
            cases = [pipeline.add_reference(model, case, worker) for case in prepared.cases]
            return replace(prepared, cases=cases, reference=model.info)
        elif self.scoring:
            self.scoring.prepare(prepared.cases, worker)
        return prepared

    def start(
        self, record: RunRecord, resume: Callable[[Stored, RunRecord], RunRecord] | None = None
    ) -> None:
        """`resume` refuses an earlier run that is another one, or gives the record to go on with."""
        record = self.scoring.written_into(record) if self.scoring else record
        if self.earlier:
            from ovbench.runner.resume import resumed_rounds, with_evaluations

            record = with_evaluations((resume or resumed_rounds)(self.earlier, record), record)
        if not self.request.dry_run:
            self.writer.start(record)
            self.is_started = True

    def start_with_schedule(self) -> None:
        """With the schedule that the plan asks for. Trials that failed earlier will be run again."""
        request, findings = self.request, self.prepared.findings
        if request.paired and len(self.record.cases) < 2:
            why = findings[0].message if findings else ""
            raise OvbenchError(
                f"only one case is left, so there is nothing to compare. {why}".strip(),
                findings[0].remedy if findings else "Give two different models or settings.",
            )
        alternated = request.paired and fit_in_memory_together(self.prepared.cases)
        schedule = first_schedule(request.plan, self.record.cases.values(), paired=request.paired)
        schedule = schedule.model_copy(update={"alternated": alternated})
        self.start(self.record.model_copy(update={"schedule": schedule}))
        self.recorder.reopen_failures()

    def measure(self) -> None:
        """All that the store lacks."""
        request = self.request
        if request.plan.speed:
            schedule = registry.offered("sustaining") if request.plan.duration else Rounds
            schedule(
                request.plan, self.prepared.cases, self.recorder, request.progress, paired=request.paired
            ).run()
        if self.scoring:
            self.scoring.run(self.recorder)

    def finish(self) -> None:
        not_run = any(finding.code == "case-failed" for finding in self.writer.record.findings)
        failed = not_run or self.failures(self.recorder.stored.trials)
        self.writer.update(status="failed" if failed else "complete", finished_at=timestamp())

    @property
    def folder(self) -> Path:
        assert isinstance(self.writer, ResultWriter), "a host of a fleet has none"
        return self.writer.folder


@contextlib.contextmanager
def open_run(
    request: RunRequest, writer: Writer | None = None, earlier: Stored | None = None
) -> Iterator[Run]:
    """Refuses bad input, claims the folder and makes the models. On leaving, it stores how the run ended.

    A host of a fleet brings a writer of its own, and what it measured earlier.
    """
    plan = request.plan
    request = replace(request, workloads=request.workloads or prompt_workloads(plan))
    with contextlib.ExitStack() as stack:
        scoring: ScoringStage | None = None
        if request.scored or plan.wants_quality:
            scoring = stack.enter_context(contextlib.closing(registry.offered("scoring")(request)))
        if writer is None:
            claim = claim_folder(request.out, request.name + folder_name(plan), resume=request.resume)
            writer = stack.enter_context(claim)
            earlier = writer.reopen() if request.resume else None
        run = Run(request, writer, earlier, scoring)
        try:
            yield run
        except BaseException as stop:
            if run.is_started and isinstance(writer, ResultWriter):
                mark_interrupted(writer, stop)
            raise
        if not request.dry_run:
            run.finish()


def run(plan: Plan, *, out: str | os.PathLike[str] | None = None, resume: bool = False) -> Results:
    """Measure a plan, and write its result folder with tables and plots.

    Bad input raises InputError before anything is measured. A failed trial raises nothing: see `Results.ok`.
    With `resume`, only what `out` lacks is measured.
    """
    if not isinstance(plan, Plan):
        raise TypeError(
            f"run takes a Plan, not a {type(plan).__name__}: ovbench.run(ovbench.Plan(models=...))"
        )
    results = execute(RunRequest(plan, None if out is None else Path(out), resume, any_kind=True))
    results.write_report()
    return results


def execute(request: RunRequest) -> Results:
    with open_run(request) as opened:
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


def new_record(plan: Plan, expansion: Expansion, command: Sequence[str] | None) -> RunRecord:
    for key, values in plan.set.items():
        if any(is_credential(key, value) for value in values):
            raise InputError(
                f"the setting {key} holds a credential, which would be stored with the results.",
                "Leave it out: OpenVINO needs none. A server's key goes into the variable OVBENCH_API_KEY.",
            )
    host = probed_host()
    if expansion.supplied:
        host = host.model_copy(update={"name": expansion.supplied.host_name})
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
