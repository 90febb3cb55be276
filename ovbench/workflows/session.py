"""One Task in one round: load, warm up, measure. A lost worker costs one trial and is replaced."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Self

from ovbench.measure.bench import Measured
from ovbench.schema.case import Workload
from ovbench.schema.errors import OvbenchError
from ovbench.schema.prompt import Message
from ovbench.schema.trial import Failure, Phase
from ovbench.store.writer import timestamp
from ovbench.worker.supervisor import Worker, WorkerLostError
from ovbench.workflows.expand import opening_messages
from ovbench.workflows.preflight import Task
from ovbench.workflows.recorder import Recorder

# Enough to run the prompt's shape and the first decode steps; benchmarks/warm_up.py shows that it is.
WARM_UP_TOKENS = 4
_LOAD_ATTEMPTS = 2


@dataclass(frozen=True)
class Slot:
    """One measured trial to come, or one for each turn of a conversation."""

    workload: Workload
    repeat: int


class _TrialFailedError(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def slots_of(task: Task, repeats: int) -> list[Slot]:
    numbers = range(1, repeats + 1)
    if task.case.prefix_cache:
        # In a row, or another prompt would push this one out of the cache.
        return [Slot(workload, repeat) for workload in task.workloads for repeat in numbers]
    # Interleaved, so that a slow spell of the machine does not fall on one prompt.
    return [Slot(workload, repeat) for repeat in numbers for workload in task.workloads]


class Session:
    def __init__(
        self, task: Task, round_number: int, recorder: Recorder, timeout_s: float, runtime: str
    ) -> None:
        self._task = task
        self._round = round_number
        self._recorder = recorder
        self._timeout_s = timeout_s
        self._runtime = runtime
        self._worker: Worker | None = None
        self._process_id = ""
        self._warmed: set[object] = set()
        self._load_failures: list[Failure] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._drop_worker()

    def measure(self, slot: Slot) -> None:
        workload, turn, started_at = slot.workload, 1, timestamp()
        try:
            worker = self._worker or self._load()
            messages = opening_messages(workload)
            self._warm_up(worker, slot, messages)
            for turn, question in enumerate(workload.prompt.turns, start=1):
                messages.append(Message(role="user", content=question))
                with self._stage("generate"):
                    if turn == 1 and not self._task.case.prefix_cache:
                        worker.forget()
                    started_at = timestamp()
                    measured = worker.generate(workload, worker.prepare(workload, messages), self._timeout_s)
                self._record(slot, turn, "measured", started_at, measured)
                messages.append(Message(role="assistant", content=measured.generation.outputs[0].answer))
        except _TrialFailedError as failed:
            self._record(slot, turn, "measured", started_at, failed.failure)

    def _load(self) -> Worker:
        failures = self._load_failures
        # An error will come again. A crash may have been bad luck.
        if failures and (failures[-1].cause == "error" or len(failures) >= _LOAD_ATTEMPTS):
            raise _TrialFailedError(failures[-1])
        worker = self._worker = Worker(self._runtime)
        self._process_id = worker.process_id
        try:
            with self._stage("load"):
                worker.open(self._task.case, self._task.location)
                process = worker.load(self._task.demand)
        except _TrialFailedError as failed:
            self._drop_worker()
            failures.append(failed.failure)
            raise
        failures.clear()
        self._recorder.process(worker.process_id, process)
        return worker

    def _warm_up(self, worker: Worker, slot: Slot, opening: list[Message]) -> None:
        """The first call after loading is slow, and so is the first of each input shape."""
        workload = slot.workload
        key = workload.id if self._task.case.prefix_cache else (workload.prompt.id, workload.batch)
        if key in self._warmed:
            return
        length = min(WARM_UP_TOKENS, workload.max_new_tokens)
        brief = workload.model_copy(update={"mode": "fixed", "max_new_tokens": length})
        messages = [*opening, Message(role="user", content=workload.prompt.turns[0])]
        started_at = timestamp()
        with self._stage("warm-up"):
            measured = worker.generate(brief, worker.prepare(brief, messages), self._timeout_s)
        self._warmed.add(key)
        self._record(slot, 1, "warm-up", started_at, measured)

    @contextmanager
    def _stage(self, stage: Literal["load", "warm-up", "generate"]) -> Iterator[None]:
        try:
            yield
        except WorkerLostError as lost:
            self._drop_worker()
            raise _TrialFailedError(Failure(cause=lost.how, stage=stage, message=lost.cause)) from None
        except OvbenchError as error:
            message = f"{error.cause} {error.fix}".strip()
            raise _TrialFailedError(Failure(cause="error", stage=stage, message=message)) from None

    def _drop_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None
        self._warmed.clear()

    def _record(
        self, slot: Slot, turn: int, phase: Phase, started_at: str, outcome: Measured | Failure
    ) -> None:
        self._recorder.trial(
            case_id=self._task.case.id,
            workload_id=slot.workload.id,
            turn=turn,
            process_id=self._process_id,
            round=self._round,
            repeat=slot.repeat,
            phase=phase,
            started_at=started_at,
            memory=outcome.memory if isinstance(outcome, Measured) else None,
            payload=outcome.generation if isinstance(outcome, Measured) else outcome,
        )
