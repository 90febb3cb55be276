"""One Task in one round: load, warm up, measure. A lost worker costs one trial and is replaced."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from ovbench.measure.bench import Measured
from ovbench.schema.errors import OvbenchError
from ovbench.schema.prompt import Message
from ovbench.schema.trial import Failure, Phase
from ovbench.store.writer import timestamp
from ovbench.worker.supervisor import Worker, WorkerLostError
from ovbench.workflows.expand import opening_messages
from ovbench.workflows.preflight import Task
from ovbench.workflows.recorder import Recorder
from ovbench.workflows.task_worker import TaskWorker

# Enough to run the prompt's shape and the first decode steps; benchmarks/warm_up.py shows that it is.
WARM_UP_TOKENS = 4
_LOAD_ATTEMPTS = 2

Stage = Literal["load", "warm-up", "generate", "score"]


@dataclass(frozen=True)
class Slot:
    """One measured trial to come, or one for each turn of a conversation."""

    workload_id: str
    repeat: int
    """0 is a warm-up of full length."""


class _TrialFailedError(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def as_failure(error: OvbenchError, stage: Stage) -> Failure:
    cause = error.how if isinstance(error, WorkerLostError) else "error"
    return Failure(cause=cause, stage=stage, message=f"{error.cause} {error.fix}".strip())


class Session:
    def __init__(
        self, task: Task, round_number: int, recorder: Recorder, timeout_s: float, runtime: str
    ) -> None:
        self.task = task
        self._round = round_number
        self._recorder = recorder
        self._timeout_s = timeout_s
        self._worker = TaskWorker(task, recorder, runtime)
        self._started = False
        self._warmed: set[object] = set()
        self._load_failures: list[Failure] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._drop_worker()

    def is_missing(self, slot: Slot) -> bool:
        """Whether this task has the slot, and the store lacks some of it. A failure ends a slot."""
        workload = self.task.workloads.get(slot.workload_id)
        if slot.repeat == 0:
            # A warm-up belongs to its process, so a stored one does not count.
            return self._started and workload is not None
        kinds = (
            [self._stored_kind(slot, turn) for turn in range(1, len(workload.prompt.turns) + 1)]
            if workload
            else []
        )
        return None in kinds and "failure" not in kinds

    def start(self) -> None:
        """Load ahead of the first trial. If that fails, `measure` will say so."""
        self._started = True
        with contextlib.suppress(_TrialFailedError):
            self._load()

    def measure(self, slot: Slot) -> None:
        workload, turn, started_at = self.task.workloads[slot.workload_id], 1, timestamp()
        try:
            worker = self._worker.loaded or self._load()
            messages = opening_messages(workload)
            self._warm_up(worker, slot, messages)
            if self._worker.varies_prompts:
                self._ask_as_written(worker, slot)
            for turn, question in enumerate(workload.prompt.turns, start=1):
                messages.append(Message(role="user", content=question))
                with self._stage("generate"):
                    if turn == 1 and not self.task.case.prefix_cache:
                        worker.forget()
                    started_at = timestamp()
                    prepared = self._worker.prepare(workload, messages)
                    measured = worker.generate(workload, prepared, self._timeout_s)
                # A resumed conversation has to run its stored turns again, but only to get past them.
                if not self._stored_kind(slot, turn):
                    self._record(slot, turn, "measured" if slot.repeat else "warm-up", started_at, measured)
                messages.append(Message(role="assistant", content=measured.generation.outputs[0].answer))
        except _TrialFailedError as failed:
            while self._stored_kind(slot, turn):
                turn += 1
            self._record(slot, turn, "measured", started_at, failed.failure)

    def _load(self) -> Worker:
        failures = self._load_failures
        # An error will come again. A crash may have been bad luck.
        if failures and (failures[-1].cause == "error" or len(failures) >= _LOAD_ATTEMPTS):
            raise _TrialFailedError(failures[-1])
        try:
            with self._stage("load"):
                worker = self._worker.load()
        except _TrialFailedError as failed:
            failures.append(failed.failure)
            raise
        failures.clear()
        return worker

    def _warm_up(self, worker: Worker, slot: Slot, opening: list[Message]) -> None:
        """The first call after loading is slow, and so is the first of each input shape."""
        workload = self.task.workloads[slot.workload_id]
        shape = (workload.prompt.id, workload.depth, workload.batch, workload.beams)
        key = slot.workload_id if self.task.case.prefix_cache else shape
        if key in self._warmed:
            return
        if slot.repeat:
            length = min(WARM_UP_TOKENS, workload.max_new_tokens)
            brief = workload.model_copy(update={"mode": "fixed", "max_new_tokens": length})
            messages = [*opening, Message(role="user", content=workload.prompt.turns[0])]
            started_at = timestamp()
            with self._stage("warm-up"):
                measured = worker.generate(brief, self._worker.prepare(brief, messages), self._timeout_s)
            self._record(slot, 1, "warm-up", started_at, measured)
        if self.task.case.prefix_cache:
            # Only the latest prompt is sure to be cached.
            self._warmed.clear()
        self._warmed.add(key)

    def _ask_as_written(self, worker: Worker, slot: Slot) -> None:
        """Once in a run, for its text. Even the first time it may be cached, as by an earlier run."""
        workload = self.task.workloads[slot.workload_id]
        last_turn = (self.task.case_id, slot.workload_id, len(workload.prompt.turns))
        if any(
            trial.phase == "as-written" and (trial.case_id, trial.workload_id, trial.turn) == last_turn
            for trial in self._recorder.stored.trials
        ):
            return
        messages = opening_messages(workload)
        for turn, question in enumerate(workload.prompt.turns, start=1):
            messages.append(Message(role="user", content=question))
            started_at = timestamp()
            with self._stage("warm-up"):
                prepared = self._worker.prepare(workload, messages)
                measured = worker.generate(workload, prepared.as_written or prepared, self._timeout_s)
            self._record(Slot(slot.workload_id, 1), turn, "as-written", started_at, measured)
            messages.append(Message(role="assistant", content=measured.generation.outputs[0].answer))

    @contextlib.contextmanager
    def _stage(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except OvbenchError as error:
            if isinstance(error, WorkerLostError):
                self._drop_worker()
            raise _TrialFailedError(as_failure(error, stage)) from None

    def _drop_worker(self) -> None:
        self._worker.close()
        self._warmed.clear()

    def _stored_kind(self, slot: Slot, turn: int) -> str | None:
        return self._recorder.kind(self.task.case_id, slot.workload_id, self._round, slot.repeat, turn)

    def _record(
        self, slot: Slot, turn: int, phase: Phase, started_at: str, outcome: Measured | Failure
    ) -> None:
        self._worker.record(
            outcome,
            workload_id=slot.workload_id,
            turn=turn,
            round=self._round,
            repeat=slot.repeat,
            phase=phase,
            started_at=started_at,
        )
