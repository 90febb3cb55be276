"""Hold one case in a worker process for one round, and record its trials.

A case is a model with its settings, and a workload is a prompt with its lengths. A trial is one workload run
once on one case; a conversation has one for each turn. A worker that is lost costs one trial, and is
replaced. A trial's `payload` is its result or its failure.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ovbench.host.files import scratch_folder
from ovbench.runner.environments import Interpreter
from ovbench.schema.backend import Demand, TurnInput
from ovbench.schema.case import Case, Message, Workload
from ovbench.schema.description import Description
from ovbench.schema.errors import OvbenchError
from ovbench.schema.operators import OperatorTimes
from ovbench.schema.plan import DEFAULT_TIMEOUT_S
from ovbench.schema.quality import Score
from ovbench.schema.record import Stored
from ovbench.schema.trial import TIMED_PHASES, Failure, Phase, Process, Trial, unresolved_failures
from ovbench.store.writer import Writer
from ovbench.worker import calls
from ovbench.worker.calls import Measured, Watched
from ovbench.worker.supervisor import Worker, WorkerLostError

_LOAD_ATTEMPTS = 2
# The default limit for thought is 32 times the usual one, which a CPU does not write in the usual time.
_THINKING_TIMEOUT_S = 3600.0
FailedStage = Literal["load", "warm-up", "generate", "score", "profile"]


@dataclass(frozen=True)
class PreparedCase:
    """What one worker process does in one round."""

    case_id: str
    case: Case
    location: str
    """The model's path, or the address of its server."""
    runtime: str
    """The name of the module that gives the worker its backend."""
    interpreter: Interpreter
    workloads: dict[str, Workload]
    """The workloads by their ids in the record. For a model that thinks, one may have a higher limit."""
    demand: Demand
    """The room that those workloads need, by which the model's cache is sized when it is loaded."""
    expected: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """What the --reference model gave for each workload id, in a pipeline that compares with one."""


class Place(NamedTuple):
    """Where a trial stands in the run's schedule. The turns of a conversation share one place."""

    case_id: str
    workload_id: str
    round: int
    repeat: int


def _place_of(trial: Trial) -> Place:
    return Place(trial.case_id, trial.workload_id, trial.round, trial.repeat)


class Recorder:
    """The trials of a run on one host. It stores each new one, and knows which places are filled."""

    def __init__(self, writer: Writer, host_id: str, earlier: Iterable[Trial] = ()) -> None:
        self.writer = writer
        self.reopened: set[Place] = set()
        """The places of the failed trials that are to be run again."""
        self._host_id = host_id
        self._trials: list[Trial] = []
        self._kinds: dict[tuple[Place, int], str] = {}
        """The kind of each timed trial's payload, by its place and its turn."""
        for trial in earlier:
            self._remember(trial)

    def reopen_failures(self) -> None:
        """Let the failed trials be run again. They stay on record, but no longer fill their places."""
        self.reopened = {_place_of(trial) for trial in unresolved_failures(self._trials)}
        self._kinds = {key: kind for key, kind in self._kinds.items() if kind != "failure"}

    @property
    def stored(self) -> Stored:
        """Return the run's record with all its trials so far."""
        return Stored(self.writer.record, tuple(self._trials))

    @property
    def last(self) -> Trial:
        return self._trials[-1]

    def add(self, outcome: Watched | Failure | Score | OperatorTimes, **fields: object) -> Trial:
        """Make a trial of this host from an outcome and the other fields of `Trial`, and store it."""
        if isinstance(outcome, Watched):
            # A `Watched` has the payload, and beside it the memory, contention and energy.
            fields.update(dict(outcome))
        else:
            fields["payload"] = outcome
        trial = Trial.model_validate({"host_id": self._host_id, **fields})
        return self.keep(trial)

    def keep(self, trial: Trial) -> Trial:
        """Store a trial that is complete, and return it."""
        self.writer.append(trial)
        self._remember(trial)
        return trial

    def stored_kind(
        self, case_id: str, workload_id: str, round_number: int, repeat: int, turn: int
    ) -> str | None:
        """Give the kind of a timed trial, such as "generation" or "failure", or None if none is there."""
        place = Place(case_id, workload_id, round_number, repeat)
        return self._kinds.get((place, turn))

    def _remember(self, trial: Trial) -> None:
        self._trials.append(trial)
        if trial.phase in TIMED_PHASES:
            self._kinds[_place_of(trial), trial.turn] = trial.payload.kind


@dataclass(frozen=True)
class Slot:
    """A trial for a session to run, or one for each turn of a conversation."""

    workload_id: str
    repeat: int
    """The number of the repeat, from 1. Repeat 0 is a warm-up of full length."""


def as_failure(error: OvbenchError, stage: FailedStage) -> Failure:
    """Turn an error into the payload of a failed trial."""
    cause = error.how if isinstance(error, WorkerLostError) else "error"
    return Failure(cause=cause, stage=stage, message=f"{error.cause} {error.fix}".strip())


class TrialFailedError(OvbenchError):
    """An error that costs one trial, and not the run. `failure` is the payload to record for it."""

    def __init__(self, error: OvbenchError, stage: FailedStage) -> None:
        super().__init__(error.cause, error.fix)
        self.failure = as_failure(error, stage)


@dataclass(frozen=True)
class _Loading:
    """A worker that has been told to load, and that has not been waited for yet."""

    worker: Worker
    wait_until_loaded: Callable[[], Process]
    is_alone: bool


class CaseSession:
    """A case in one round, with the worker that holds it. Each trial that it records names its process."""

    def __init__(
        self,
        prepared: PreparedCase,
        recorder: Recorder,
        timeout_s: float,
        round_number: int = 1,
        load: Callable[[calls.WorkerState, Demand], Process] = calls.load_model,
    ) -> None:
        self.prepared = prepared
        self.recorder = recorder
        self.timeout_s = timeout_s
        self.round = round_number
        self.loaded: Worker | None = None
        """The worker that has the model loaded, or None before loading and after losing it."""
        self.warmed: set[object] = set()
        """Keys for the warm-ups that this process has had. The code that runs the trials chooses them."""
        self.measured: set[str] = set()
        """The ids of the workloads of which this session has recorded a measured trial that did not fail."""
        self.trials: list[Trial] = []
        """The trials that the latest process of this case has made."""
        self.process_id = ""
        self.description = Description(backend="")
        self._load_call = load
        self._input_worker: Worker | None = None
        """The worker that tokenizes the inputs. It is the loaded one, unless that runs in another Python."""
        self._resources = contextlib.ExitStack()
        self._loading: _Loading | None = None
        self._unrecorded_process: Process | None = None
        """The figures of the latest loading, until the next trial is recorded with them."""
        self._load_failures: list[TrialFailedError] = []
        self._started = False

    def begin_loading(self, *, is_alone: bool = True) -> None:
        """Start a fresh process, and let it load while we do something else.

        `is_alone` says that nothing else is loading meanwhile, so that the load time counts.
        """
        if self._loading:
            return
        with contextlib.ExitStack() as resources:
            demand = self._with_compile_cache(self.prepared.demand, resources)
            worker = resources.enter_context(self._new_worker())
            wait_until_loaded = self._begin_loading_into(worker, demand)
            self._loading = _Loading(worker, wait_until_loaded, is_alone)
            # Nothing has failed, so the worker and its folder are kept beyond this block.
            self._resources = resources.pop_all()

    def load(self) -> Worker:
        """Load the case in a fresh process, and wait for that. Where it fails, nothing is left running."""
        self.begin_loading()
        loading = self._loading
        self._loading = None
        assert loading
        with self._resources as resources:
            process = loading.wait_until_loaded()
            self._unrecorded_process = process.model_copy(update={"loaded_alone": loading.is_alone})
            self.description = process.description
            if self.prepared.interpreter.executable:
                self._input_worker = self._start_input_worker(resources)
            else:
                self._input_worker = loading.worker
            self.loaded = loading.worker
            self._resources = resources.pop_all()
        return loading.worker

    def worker(self) -> Worker:
        """Return the loaded worker, or else load a new one.

        Raise TrialFailedError if loading fails, or has failed before in a way that is not worth another try.
        """
        if self.loaded:
            return self.loaded
        if self._load_failures:
            last_failure = self._load_failures[-1]
            # An error will come again. A crash may have been bad luck.
            if last_failure.failure.cause == "error" or len(self._load_failures) >= _LOAD_ATTEMPTS:
                raise last_failure
        try:
            with self.stage("load"):
                worker = self.load()
        except TrialFailedError as failed:
            self._load_failures.append(failed)
            raise
        self._load_failures.clear()
        return worker

    def start(self) -> None:
        """Load ahead of the first trial. If that fails, the trial will say so."""
        self._started = True
        with contextlib.suppress(TrialFailedError):
            self.worker()

    def close(self) -> None:
        """End the workers. The next call of `worker` loads the case again."""
        self._resources.close()
        self.loaded = None
        self._input_worker = None
        self._loading = None
        self.warmed.clear()

    @contextlib.contextmanager
    def stage(self, stage: FailedStage) -> Iterator[None]:
        """Turn an error in the block into a TrialFailedError, so that it fails the trial and not the run."""
        try:
            yield
        except OvbenchError as error:
            if isinstance(error, WorkerLostError):
                self.close()
            raise TrialFailedError(error, stage) from None

    def make_input(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        """Turn chat messages into the input for `generate`."""
        assert self._input_worker, "load comes first"
        return self._input_worker.backend.prepare(workload, messages)

    def generate(
        self, workload: Workload, turn: TurnInput, on_text: Callable[[str], None] | None = None
    ) -> Measured:
        """Generate one answer within the time limit. With `on_text`, its text is streamed to that."""
        assert self.loaded, "load comes first"
        stream = on_text is not None
        timeout_s = self.timeout_s
        if workload.has_raised_limit and timeout_s == DEFAULT_TIMEOUT_S:
            timeout_s = _THINKING_TIMEOUT_S
        return self.loaded.within(timeout_s, on_text).call(calls.generate, workload, turn, stream)

    def record(self, outcome: Watched | Failure, **fields: object) -> Trial:
        """Store an outcome as a trial of the latest process, even if that is gone.

        `fields` are those of `Trial` that the session does not know, such as the workload's id and the
        repeat.
        """
        # Only the first trial of a process carries the figures of its loading.
        process = self._unrecorded_process
        self._unrecorded_process = None
        trial = self.recorder.add(
            outcome,
            case_id=self.prepared.case_id,
            environment_id=self.prepared.interpreter.environment.id,
            process_id=self.process_id,
            process=process,
            round=self.round,
            raised_limit=self._raised_limit(str(fields["workload_id"])),
            **fields,
        )
        if trial.phase == "measured" and not isinstance(outcome, Failure):
            self.measured.add(trial.workload_id)
        self.trials.append(trial)
        return trial

    def record_copies(self, trials: Sequence[Trial], slot: Slot) -> None:
        """Fill a slot with the trials of another workload, which was the same work."""
        for trial in trials:
            if self.stored_kind(slot, trial.turn):
                continue
            changes = {"workload_id": slot.workload_id, "copy_of": trial.workload_id, "process": None}
            copy = trial.model_copy(update=changes)
            self.recorder.keep(copy)
            self.trials.append(copy)

    def trials_of(self, workload_id: str, repeat: int, phase: Phase = "measured") -> list[Trial]:
        """Give the trials that the latest process made for a slot."""
        wanted = (workload_id, repeat, phase)
        return [trial for trial in self.trials if (trial.workload_id, trial.repeat, trial.phase) == wanted]

    def stored_kind(self, slot: Slot, turn: int) -> str | None:
        """Return the kind of the trial that is stored for one turn of a slot, or None if there is none."""
        return self.recorder.stored_kind(
            self.prepared.case_id, slot.workload_id, self.round, slot.repeat, turn
        )

    def is_missing(self, slot: Slot) -> bool:
        """Tell whether this case has the slot's workload, and some turn of the slot has yet to be run.

        A failure ends a slot, so the turns after it are not missing.
        """
        workload = self.prepared.workloads.get(slot.workload_id)
        if workload is None:
            return False
        if slot.repeat == 0:
            # A warm-up belongs to its process, so a stored one does not count. But it is no reason to start
            # a process, unless it failed before.
            place = Place(self.prepared.case_id, slot.workload_id, self.round, repeat=0)
            return self._started or place in self.recorder.reopened
        turns = range(1, len(workload.prompt.turns) + 1)
        kinds = [self.stored_kind(slot, turn) for turn in turns]
        return None in kinds and "failure" not in kinds

    def _raised_limit(self, workload_id: str) -> int | None:
        """Return the limit that this case has for a workload, if that is not the one in the record."""
        workload = self.prepared.workloads.get(workload_id)
        if workload and workload.has_raised_limit:
            return workload.max_new_tokens
        return None

    def _new_worker(self) -> Worker:
        worker = Worker(self.prepared.runtime, self.prepared.interpreter.executable)
        self.process_id = worker.process_id
        self.trials = []
        return worker

    def _begin_loading_into(self, worker: Worker, demand: Demand) -> Callable[[], Process]:
        """Tell a worker to open and load the model. Return a function that waits until it has done both."""
        wait_until_open = worker.begin(calls.open_model, self.prepared.case, self.prepared.location)
        wait_until_loaded = worker.begin(self._load_call, demand)

        def finish() -> Process:
            wait_until_open()
            return wait_until_loaded()

        return finish

    def _start_input_worker(self, resources: contextlib.ExitStack) -> Worker:
        """Start a worker in our own Python environment, to make the inputs for one in another.

        The other environment may lack Jinja, or misread the tokenizer.
        """
        worker = resources.enter_context(Worker(self.prepared.runtime))
        case = self.prepared.case.model_copy(update={"borrows_tokenizer": False})
        worker.call(calls.open_model, case, self.prepared.location)
        return worker

    def _with_compile_cache(self, demand: Demand, resources: contextlib.ExitStack) -> Demand:
        """Add to `demand` the compile cache that the case asks for.

        "off" has none, "cold" gets a new empty folder, and for "warm" another process fills that folder
        first.
        """
        mode = self.prepared.case.compile_cache
        demand = demand.model_copy(update={"without_driver_cache": mode != "warm"})
        if mode == "off":
            return demand
        folder = resources.enter_context(scratch_folder())
        demand = demand.model_copy(update={"compile_cache_location": str(folder)})
        if mode == "warm":
            with self._new_worker() as primer:
                wait_until_loaded = self._begin_loading_into(primer, demand)
                wait_until_loaded()
        return demand
