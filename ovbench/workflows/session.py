"""One Task in one round: load, warm up, measure. A lost worker costs one trial and is replaced."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from ovbench.measure.bench import Measured
from ovbench.schema.backend import Demand, Prepared
from ovbench.schema.case import Workload
from ovbench.schema.errors import OvbenchError
from ovbench.schema.prompt import Message
from ovbench.schema.trial import Failure, Phase, Process
from ovbench.store.writer import timestamp
from ovbench.worker.supervisor import Worker, WorkerLostError
from ovbench.workflows.expand import opening_messages
from ovbench.workflows.preflight import Task
from ovbench.workflows.recorder import Recorder
from ovbench.workflows.servers import runtime_for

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
    _prepare: Callable[[Workload, Sequence[Message]], Prepared]

    def __init__(
        self, task: Task, round_number: int, recorder: Recorder, timeout_s: float, runtime: str
    ) -> None:
        self.task = task
        self._round = round_number
        self._recorder = recorder
        self._timeout_s = timeout_s
        self._runtime = runtime
        self._worker: Worker | None = None
        self._belongings = contextlib.ExitStack()
        self._process_id = ""
        self._started = False
        self._unrecorded_process: Process | None = None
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
            worker = self._worker or self._load()
            messages = opening_messages(workload)
            self._warm_up(worker, slot, messages)
            for turn, question in enumerate(workload.prompt.turns, start=1):
                messages.append(Message(role="user", content=question))
                with self._stage("generate"):
                    if turn == 1 and not self.task.case.prefix_cache:
                        worker.forget()
                    started_at = timestamp()
                    measured = worker.generate(workload, self._prepare(workload, messages), self._timeout_s)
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
                demand = self._with_compile_cache(self.task.demand)
                worker = self._worker = self._belongings.enter_context(self._new_worker())
                self._unrecorded_process = self._load_into(worker, demand)
                self._prepare = (
                    self._lent_tokenizer() if self.task.case.borrows_tokenizer else worker
                ).prepare
        except _TrialFailedError as failed:
            self._drop_worker()
            failures.append(failed.failure)
            raise
        failures.clear()
        return worker

    def _lent_tokenizer(self) -> Worker:
        lender = self._belongings.enter_context(Worker(self._runtime))
        lender.open(self.task.case.model_copy(update={"borrows_tokenizer": False}), self.task.location)
        return lender

    def _new_worker(self) -> Worker:
        runtime = runtime_for([self.task.case.model.source], self._runtime)
        worker = Worker(runtime, self.task.interpreter.executable)
        self._process_id = worker.process_id
        return worker

    def _load_into(self, worker: Worker, demand: Demand) -> Process:
        worker.open(self.task.case, self.task.location)
        return worker.load(demand)

    def _with_compile_cache(self, demand: Demand) -> Demand:
        """A new empty cache, which for "warm" another process fills first."""
        if self.task.case.compile_cache == "off":
            return demand
        folder = tempfile.TemporaryDirectory(prefix="ovbench-", ignore_cleanup_errors=True)
        demand = demand.model_copy(update={"compile_cache_location": self._belongings.enter_context(folder)})
        if self.task.case.compile_cache == "warm":
            with self._new_worker() as primer:
                self._load_into(primer, demand)
        return demand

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
                measured = worker.generate(brief, self._prepare(brief, messages), self._timeout_s)
            self._record(slot, 1, "warm-up", started_at, measured)
        if self.task.case.prefix_cache:
            # Only the latest prompt is sure to be cached.
            self._warmed.clear()
        self._warmed.add(key)

    @contextlib.contextmanager
    def _stage(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except OvbenchError as error:
            if isinstance(error, WorkerLostError):
                self._drop_worker()
            raise _TrialFailedError(as_failure(error, stage)) from None

    def _drop_worker(self) -> None:
        self._belongings.close()
        self._worker = None
        self._warmed.clear()

    def _stored_kind(self, slot: Slot, turn: int) -> str | None:
        return self._recorder.kind(self.task.case_id, slot.workload_id, self._round, slot.repeat, turn)

    def _record(
        self, slot: Slot, turn: int, phase: Phase, started_at: str, outcome: Measured | Failure
    ) -> None:
        self._recorder.add(
            outcome,
            case_id=self.task.case_id,
            workload_id=slot.workload_id,
            turn=turn,
            environment_id=self.task.interpreter.environment.id,
            process_id=self._process_id,
            process=self._unrecorded_process,
            round=self._round,
            repeat=slot.repeat,
            phase=phase,
            started_at=started_at,
        )
        self._unrecorded_process = None
