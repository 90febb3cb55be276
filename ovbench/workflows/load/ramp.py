"""Put each case under rising load, one level at a time. A lost worker costs one level and is replaced."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.analysis.load.rows import level_name
from ovbench.analysis.names import case_names
from ovbench.measure.bench import LoadTested
from ovbench.measure.load import Mix
from ovbench.schema.backend import Prepared
from ovbench.schema.case import Workload
from ovbench.schema.errors import OvbenchError
from ovbench.schema.load import Load
from ovbench.schema.progress import Progress
from ovbench.schema.prompt import Message
from ovbench.schema.trial import Failure, Phase
from ovbench.store.writer import timestamp
from ovbench.worker.supervisor import Worker, WorkerLostError
from ovbench.workflows.expand import opening_messages
from ovbench.workflows.preflight import Task
from ovbench.workflows.recorder import Recorder
from ovbench.workflows.session import WARM_UP_TOKENS, Stage, as_failure
from ovbench.workflows.task_worker import TaskWorker

# An open loop has no highest concurrency to warm up at.
_OPEN_LOOP_WARM_UP_USERS = 4
_MOST_WARMED_PROMPTS = 16


def run_rounds(
    curves: Sequence[tuple[Task, Sequence[Load]]], recorder: Recorder, runtime: str, progress: Progress
) -> None:
    record = recorder.writer.record
    names, rounds = case_names(record.cases), record.schedule.rounds or 1
    tally = _Tally(progress, rounds * sum(len(loads) for _, loads in curves))
    for number in range(1, rounds + 1):
        # Back and forth, so that a machine that warms up favours no case.
        for task, loads in curves if number % 2 else reversed(curves):
            with contextlib.closing(_Ramp(task, number, recorder, runtime)) as ramp:
                for load in loads:
                    tally.text = f"{names[task.case_id]}: {level_name(load)}"
                    ramp.measure(load, tally)
                    tally.done += 1


@dataclass
class _Tally:
    progress: Progress
    total: int
    done: int = 0
    text: str = ""

    def show(self, share: float = 0.0) -> None:
        self.progress.status(self.text, self.done + share, self.total)


class _Ramp:
    """One case in one round."""

    def __init__(self, task: Task, round_number: int, recorder: Recorder, runtime: str) -> None:
        self._task = task
        self._round = round_number
        self._worker = TaskWorker(task, recorder, runtime, for_many=True)
        self._refusal: OvbenchError | None = None

    def close(self) -> None:
        self._worker.close()

    def measure(self, load: Load, tally: _Tally) -> None:
        stage: Stage = "load"
        started_at = timestamp()
        try:
            tally.show()
            worker = self._worker.loaded or self._load()
            stage = "warm-up"
            mix = list(self._prepare(worker, load))
            warm_up = worker.apply_load(*_brief(load, mix), lambda _: tally.show())
            self._record(load, "warm-up", started_at, warm_up)
            if all(request.outcome == "timeout" for request in warm_up.test.requests):
                raise WorkerLostError(f"no request was answered within {load.timeout_s:g} s.", how="timeout")
            stage, started_at = "generate", timestamp()
            # Each round has arrivals of its own, which are the same for every case.
            drawn = load.model_copy(update={"seed": load.seed + self._round - 1})
            self._record(load, "measured", started_at, worker.apply_load(drawn, mix, tally.show))
        except OvbenchError as error:
            # Even a worker that lives may still hold requests, which would slow the next level.
            self.close()
            if stage == "load" and not isinstance(error, WorkerLostError):
                self._refusal = error
            self._record(load, "measured", started_at, as_failure(error, stage))

    def _load(self) -> Worker:
        # An error will come again. A crash may have been bad luck.
        if self._refusal:
            raise self._refusal
        return self._worker.load()

    def _prepare(self, worker: Worker, load: Load) -> Iterator[tuple[Workload, Prepared]]:
        for key in load.workload_ids[: load.requests]:
            workload = self._task.workloads[key]
            question = Message(role="user", content=workload.prompt.turns[0])
            yield workload, worker.prepare(workload, [*opening_messages(workload), question])

    def _record(self, load: Load, phase: Phase, started_at: str, outcome: LoadTested | Failure) -> None:
        self._worker.record(
            outcome, workload_id=load.id, round=self._round, phase=phase, started_at=started_at
        )


def _brief(load: Load, mix: Mix) -> tuple[Load, Mix]:
    """The warm-up: the first call of each shape is slow, and a server's connections have to be opened."""
    users = load.concurrency or min(_OPEN_LOOP_WARM_UP_USERS, load.max_in_flight or 1)
    level = Load(
        workload_ids=load.workload_ids,
        concurrency=users,
        requests=max(users, min(len(mix), _MOST_WARMED_PROMPTS)),
        timeout_s=load.timeout_s,
    )
    length = min(WARM_UP_TOKENS, *(workload.max_new_tokens for workload, _ in mix))
    short = {"mode": "fixed", "max_new_tokens": length}
    return level, [(workload.model_copy(update=short), prepared) for workload, prepared in mix]
