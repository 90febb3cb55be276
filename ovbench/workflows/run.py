"""Execute a Plan into a result folder."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from ovbench.host.privacy import is_credential
from ovbench.report.results import Results, read_results
from ovbench.schema.address import is_address, parse_address
from ovbench.schema.case import Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.plan import Plan, split_label
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.text import shell_line
from ovbench.schema.trial import standing_failures
from ovbench.store.writer import ResultWriter, Writer, claim_folder, timestamp
from ovbench.worker.launch import GENAI_RUNTIME
from ovbench.worker.supervisor import Worker
from ovbench.workflows.expand import expand_workloads
from ovbench.workflows.outline import Outline, Supplied, outline_plan
from ovbench.workflows.preflight import Checked, preflight
from ovbench.workflows.probe import probed_host
from ovbench.workflows.quality.scoring import Scoring, with_exams
from ovbench.workflows.quality.syllabus import STAND_IN_WORKLOAD, Syllabus, read_syllabus, wants_quality
from ovbench.workflows.recorder import Recorder
from ovbench.workflows.resume import check_same_setup, resumed
from ovbench.workflows.rounds import Rounds, first_schedule, fit_in_memory_together
from ovbench.workflows.servers import runtime_for


def run(plan: Plan, *, out: str | os.PathLike[str] | None = None, resume: bool = False) -> Results:
    """Measure a plan, and write its result folder with tables and plots.

    Bad input raises InputError before anything is measured. A failed trial raises nothing: see `Results.ok`.
    With `resume`, only what `out` lacks is measured.
    """
    if not isinstance(plan, Plan):
        raise TypeError(
            f"run takes a Plan, not a {type(plan).__name__}: ovbench.run(ovbench.Plan(models=...))"
        )
    results = execute(plan, out=None if out is None else Path(out), resume=resume)
    results.write_report()
    return results


def execute(
    plan: Plan,
    *,
    out: Path | None = None,
    resume: bool = False,
    paired: bool = False,
    check: Callable[[Outline], None] | None = None,
    command: Sequence[str] | None = None,
    progress: Progress | None = None,
    runtime: str = GENAI_RUNTIME,
) -> Results:
    """`paired` lets the cases take turns trial by trial, where they fit in memory together."""
    progress = progress or Progress()
    workloads = workloads_of(plan)
    syllabus = read_syllabus(plan, progress) if wants_quality(plan) else None
    with claim_folder(out, folder_name(plan), resume=resume) as writer:
        earlier = writer.reopen() if resume else None
        order = Order(plan, workloads, syllabus, runtime, paired=paired, check=check, command=command)
        with begun(order, writer, earlier, progress) as measure, marking_interruption(writer, resumable=True):
            measure()
    return read_results(writer.folder)


@dataclass(frozen=True)
class Order:
    """A plan with all that was read from the user's files for it."""

    plan: Plan
    workloads: Sequence[Workload]
    syllabus: Syllabus | None
    runtime: str
    paired: bool = False
    check: Callable[[Outline], None] | None = None
    """May refuse the cases, or take some away."""
    command: Sequence[str] | None = None
    supplied: Supplied | None = None


@contextlib.contextmanager
def examined(
    order: Order, earlier: Stored | None, progress: Progress
) -> Iterator[tuple[RunRecord, Checked, Scoring | None]]:
    """Refuses bad input and makes the models. The record has no cases yet."""
    # A reference is a local model even where all the cases are servers, so scoring keeps the order's runtime.
    plan, runtime = order.plan, runtime_for(order.plan.models, order.runtime)
    with contextlib.ExitStack() as stack:
        with Worker(runtime) as worker:
            outline = outline_plan(plan, order.workloads, worker, runtime, order.supplied)
            record = new_record(plan, outline, order.command)
            if earlier:
                check_same_setup(earlier.record, record)
            if order.check:
                order.check(outline)
            checked = preflight(outline, worker, progress)
            scoring = (
                Scoring(order.syllabus, checked.tasks, order.runtime, progress) if order.syllabus else None
            )
            if scoring:
                stack.enter_context(scoring).check(worker)
        yield record, checked, scoring


@contextlib.contextmanager
def begun(
    order: Order, writer: Writer, earlier: Stored | None, progress: Progress
) -> Iterator[Callable[[], None]]:
    """Starts the record. What it yields measures all that `earlier` lacks."""
    plan, runtime = order.plan, runtime_for(order.plan.models, order.runtime)
    with examined(order, earlier, progress) as (blank, checked, scoring):
        record = _with_tasks(blank, plan, checked, order.paired)
        record = scoring.written_into(record) if scoring else record
        if earlier:
            record = _unpaired_if_refilled(with_exams(resumed(earlier.record, record), record), earlier)
        writer.start(record)
        recorder = Recorder(writer, next(iter(record.hosts)), earlier.trials if earlier else (), retry=True)

        def measure() -> None:
            if plan.speed:
                Rounds(plan, checked.tasks, recorder, runtime, progress, paired=order.paired).run()
            if scoring:
                scoring.run(recorder)
            finish(recorder)

        yield measure


def workloads_of(plan: Plan) -> list[Workload]:
    return expand_workloads(plan) if plan.speed else [STAND_IN_WORKLOAD]


def folder_name(plan: Plan) -> str:
    label, model = split_label(plan.models[0])
    return label or (parse_address(model).name if is_address(model) else PurePath(model).name)


def new_record(plan: Plan, outline: Outline, command: Sequence[str] | None) -> RunRecord:
    for key, values in plan.set.items():
        if any(is_credential(key, value) for value in values):
            raise InputError(
                f"the setting {key} holds a credential, which would be stored with the results.",
                "Leave it out: OpenVINO needs none. A server's key goes into the variable OVBENCH_API_KEY.",
            )
    host = probed_host()
    if outline.supplied:
        host = host.model_copy(update={"name": outline.supplied.host_name})
    return RunRecord(
        started_at=timestamp(),
        command=None if command is None else tuple(command),
        plan=plan,
        hosts={host.id: host},
        environments={each.environment.id: each.environment for each in outline.interpreters.values()},
        workloads=outline.workloads,
    )


def finish(recorder: Recorder) -> None:
    not_run = any(finding.code == "case-failed" for finding in recorder.writer.record.findings)
    recorder.writer.update(
        status="failed" if recorder.any_failed or not_run else "complete", finished_at=timestamp()
    )


@contextlib.contextmanager
def marking_interruption(writer: ResultWriter, *, resumable: bool) -> Iterator[None]:
    try:
        yield
    except BaseException as stop:
        with contextlib.suppress(OvbenchError):
            writer.update(status="interrupted", finished_at=timestamp())
        folder = shell_line([str(writer.folder)])
        stop.add_note(f"Every finished trial is stored. To see them: ovbench report {folder}")
        if resumable:
            stop.add_note(f"To finish, give the same command with: --resume --out {folder}")
        raise


def _unpaired_if_refilled(record: RunRecord, earlier: Stored) -> RunRecord:
    """A trial that is made up for meets another machine than the rest of its round did."""
    failed = any(trial.workload_id in record.workloads for trial in standing_failures(earlier.trials))
    if not failed and not earlier.lost_trials:
        return record
    schedule = record.schedule.model_copy(update={"interleaved": False, "alternated": False})
    return record.model_copy(update={"schedule": schedule})


def _with_tasks(record: RunRecord, plan: Plan, checked: Checked, paired: bool) -> RunRecord:
    record = checked.written_into(record)
    if paired and len(record.cases) < 2:
        why = next(iter(checked.findings), None)
        raise OvbenchError(
            f"only one case is left, so there is nothing to compare. {why.message if why else ''}".strip(),
            why.remedy if why else "Give two different models or settings.",
        )
    alternated = paired and fit_in_memory_together(checked.tasks)
    schedule = first_schedule(plan, len(record.cases), paired=paired)
    return record.model_copy(update={"schedule": schedule.model_copy(update={"alternated": alternated})})
