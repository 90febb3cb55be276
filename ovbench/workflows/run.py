"""Execute a Plan into a result folder."""

import contextlib
import os
import random
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from ovbench.report.results import Results, read_results
from ovbench.schema.errors import OvbenchError
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord
from ovbench.store.writer import ResultWriter, claim_folder, timestamp
from ovbench.worker.supervisor import GENAI_RUNTIME
from ovbench.workflows.expand import expand_workloads, split_label
from ovbench.workflows.preflight import Task, preflight
from ovbench.workflows.recorder import Recorder
from ovbench.workflows.session import Session, slots_of

ROUNDS_FOR_SEVERAL_CASES = 3


def run(plan: Plan, *, out: str | os.PathLike[str] | None = None) -> Results:
    """Measure a plan, and write its result folder with tables and plots.

    Bad input raises InputError before anything is measured. A failed trial raises nothing: see `Results.ok`.
    """
    results = execute(plan, out=None if out is None else Path(out))
    results.write_report()
    return results


def execute(
    plan: Plan,
    *,
    out: Path | None = None,
    command: Sequence[str] | None = None,
    progress: Progress | None = None,
    runtime: str = GENAI_RUNTIME,
) -> Results:
    progress = progress or Progress()
    workloads = expand_workloads(plan)
    label, model = split_label(plan.models[0])
    with claim_folder(out, label or PurePath(model).name) as writer:
        checked = preflight(plan, workloads, runtime, progress)
        cases = {task.case.id: task.case for task in checked.tasks}
        record = RunRecord(
            started_at=timestamp(),
            command=None if command is None else tuple(command),
            plan=plan,
            cases=cases,
            workloads={workload.id: workload for workload in workloads},
            findings=tuple(checked.findings),
        )
        writer.start(record)
        with _marking_interruption(writer):
            recorder = Recorder(writer, checked.environment)
            rounds = plan.rounds or (ROUNDS_FOR_SEVERAL_CASES if len(cases) > 1 else 1)
            _measure(plan, checked.tasks, rounds, recorder, runtime, progress)
        writer.update(status="failed" if recorder.failed else "complete", finished_at=timestamp())
    return read_results(writer.folder)


def _measure(
    plan: Plan, tasks: Sequence[Task], rounds: int, recorder: Recorder, runtime: str, progress: Progress
) -> None:
    done, total = 0, rounds * plan.repeats * sum(len(task.workloads) for task in tasks)
    for round_number in range(1, rounds + 1):
        # Shuffled, so that no case always follows the same neighbour.
        for task in random.Random(round_number).sample(tasks, len(tasks)):
            with Session(task, round_number, recorder, plan.timeout, runtime) as session:
                for slot in slots_of(task, plan.repeats):
                    workload = slot.workload
                    what = f"{task.case.label} on {task.case.device}, {workload.prompt.id}, {workload.mode}"
                    progress.status(f"trial {done + 1} of {total}: {what}", done, total)
                    session.measure(slot)
                    done += 1


@contextlib.contextmanager
def _marking_interruption(writer: ResultWriter) -> Iterator[None]:
    try:
        yield
    except BaseException as stop:
        with contextlib.suppress(OvbenchError):
            writer.update(status="interrupted", finished_at=timestamp())
        stop.add_note(
            f"Every finished trial is stored. To see them: ovbench report {shlex.quote(str(writer.folder))}"
        )
        raise
