"""One case in one worker, and the recorder of its trials. A lost worker costs one trial and is replaced."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ovbench.host.files import scratch_folder
from ovbench.runner.environments import Interpreter
from ovbench.schema.backend import Demand, TurnInput
from ovbench.schema.case import Case, Message, Workload
from ovbench.schema.description import Description
from ovbench.schema.errors import OvbenchError
from ovbench.schema.quality import Score
from ovbench.schema.record import Stored
from ovbench.schema.trial import TIMED_PHASES, Failure, Phase, Process, Trial, unresolved_failures
from ovbench.store.writer import Writer
from ovbench.worker import calls
from ovbench.worker.calls import Measured, Watched
from ovbench.worker.supervisor import Worker, WorkerLostError

_LOAD_ATTEMPTS = 2
FailedStage = Literal["load", "warm-up", "generate", "score"]


@dataclass(frozen=True)
class PreparedCase:
    """What one worker process does in one round."""

    case_id: str
    case: Case
    location: str
    runtime: str
    interpreter: Interpreter
    workloads: dict[str, Workload]
    demand: Demand
    expected: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """By workload id: what the pipeline's `add_reference` found."""


class Recorder:
    def __init__(self, writer: Writer, host_id: str, earlier: Iterable[Trial] = ()) -> None:
        self.writer = writer
        self._host_id = host_id
        self._trials: list[Trial] = []
        self._kinds: dict[tuple[str, str, int, int, int], str] = {}
        self.reopened: set[tuple[str, str, int, int]] = set()
        """The case, workload, round and repeat of each failed trial that is to be run again."""
        for trial in earlier:
            self._remember(trial)

    def reopen_failures(self) -> None:
        """They stay on record, but no longer fill their slots."""
        self.reopened = {trial.schedule_key[1:5] for trial in unresolved_failures(self._trials)}
        self._kinds = {slot: kind for slot, kind in self._kinds.items() if kind != "failure"}

    @property
    def stored(self) -> Stored:
        return Stored(self.writer.record, tuple(self._trials))

    @property
    def last(self) -> Trial:
        return self._trials[-1]

    def add(self, outcome: Watched | Failure | Score, **fields: object) -> Trial:
        fields |= dict(outcome) if isinstance(outcome, Watched) else {"payload": outcome}
        return self.keep(Trial.model_validate({"host_id": self._host_id, **fields}))

    def keep(self, trial: Trial) -> Trial:
        self.writer.append(trial)
        self._remember(trial)
        return trial

    def kind(self, case_id: str, workload_id: str, round_number: int, repeat: int, turn: int) -> str | None:
        """What is stored for one measured trial, or None."""
        return self._kinds.get((case_id, workload_id, round_number, repeat, turn))

    def _remember(self, trial: Trial) -> None:
        self._trials.append(trial)
        if trial.phase in TIMED_PHASES:
            self._kinds[trial.case_id, trial.workload_id, trial.round, trial.repeat, trial.turn] = (
                trial.payload.kind
            )


@dataclass(frozen=True)
class Slot:
    """One measured trial to come, or one for each turn of a conversation."""

    workload_id: str
    repeat: int
    """0 is a warm-up of full length."""


def as_failure(error: OvbenchError, stage: FailedStage) -> Failure:
    cause = error.how if isinstance(error, WorkerLostError) else "error"
    return Failure(cause=cause, stage=stage, message=f"{error.cause} {error.fix}".strip())


class TrialFailedError(OvbenchError):
    def __init__(self, error: OvbenchError, stage: FailedStage) -> None:
        super().__init__(error.cause, error.fix)
        self.failure = as_failure(error, stage)


@dataclass(frozen=True)
class _Loading:
    worker: Worker
    finish: Callable[[], Process]
    is_alone: bool


class CaseSession:
    """A case in one round. Each trial that it records says which process made it."""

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
        self.warmed: set[object] = set()
        """What this process has been warmed up for."""
        self.measured: set[str] = set()
        """The ids of the workloads of which it has recorded a measured trial."""
        self.trials: list[Trial] = []
        """The trials that the latest process of this case has made."""
        self.process_id = ""
        self.description = Description(backend="")
        self._load_call = load
        self._tokenizer: Worker | None = None
        self._resources = contextlib.ExitStack()
        self._loading: _Loading | None = None
        self._unrecorded_process: Process | None = None
        self._load_failures: list[TrialFailedError] = []
        self._started = False

    def begin_loading(self, *, is_alone: bool = True) -> None:
        """Start a fresh process, and let it load while we do something else."""
        if self._loading:
            return
        with contextlib.ExitStack() as resources:
            demand = self._with_compile_cache(self.prepared.demand, resources)
            worker = resources.enter_context(self._new_worker())
            self._loading = _Loading(worker, self._begin_loading_into(worker, demand), is_alone)
            self._resources = resources.pop_all()

    def load(self) -> Worker:
        """Load in a fresh process. Where that fails, nothing is left running."""
        self.begin_loading()
        loading, self._loading = self._loading, None
        assert loading
        with self._resources as resources:
            process = loading.finish()
            self._unrecorded_process = process.model_copy(update={"loaded_alone": loading.is_alone})
            self.description = process.description
            is_foreign = bool(self.prepared.interpreter.executable)
            self._tokenizer = self._prompter(resources) if is_foreign else loading.worker
            self.loaded, self._resources = loading.worker, resources.pop_all()
        return loading.worker

    def worker(self) -> Worker:
        """The one that is loaded, or else a new one. Raises TrialFailedError."""
        if self.loaded:
            return self.loaded
        failures = self._load_failures
        # An error will come again. A crash may have been bad luck.
        if failures and (failures[-1].failure.cause == "error" or len(failures) >= _LOAD_ATTEMPTS):
            raise failures[-1]
        try:
            with self.stage("load"):
                worker = self.load()
        except TrialFailedError as failed:
            failures.append(failed)
            raise
        failures.clear()
        return worker

    def start(self) -> None:
        """Load ahead of the first trial. If that fails, the trial will say so."""
        self._started = True
        with contextlib.suppress(TrialFailedError):
            self.worker()

    def close(self) -> None:
        self._resources.close()
        self.loaded = self._tokenizer = self._loading = None
        self.warmed.clear()

    @contextlib.contextmanager
    def stage(self, stage: FailedStage) -> Iterator[None]:
        """An error within is the trial's failure, not the run's."""
        try:
            yield
        except OvbenchError as error:
            if isinstance(error, WorkerLostError):
                self.close()
            raise TrialFailedError(error, stage) from None

    def make_input(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        assert self._tokenizer, "load comes first"
        return self._tokenizer.backend.prepare(workload, messages)

    def generate(
        self, workload: Workload, turn: TurnInput, on_text: Callable[[str], None] | None = None
    ) -> Measured:
        assert self.loaded, "load comes first"
        return self.loaded.within(self.timeout_s, on_text).call(calls.generate, workload, turn, bool(on_text))

    def record(self, outcome: Watched | Failure, **fields: object) -> Trial:
        """As a trial of the latest process, even if that is gone."""
        process, self._unrecorded_process = self._unrecorded_process, None
        trial = self.recorder.add(
            outcome,
            case_id=self.prepared.case_id,
            environment_id=self.prepared.interpreter.environment.id,
            process_id=self.process_id,
            process=process,
            round=self.round,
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
            copy = {"workload_id": slot.workload_id, "copy_of": trial.workload_id, "process": None}
            self.trials.append(self.recorder.keep(trial.model_copy(update=copy)))

    def trials_of(self, workload_id: str, repeat: int, phase: Phase = "measured") -> list[Trial]:
        """Give the trials that the latest process made for a slot."""
        wanted = (workload_id, repeat, phase)
        return [trial for trial in self.trials if (trial.workload_id, trial.repeat, trial.phase) == wanted]

    def stored_kind(self, slot: Slot, turn: int) -> str | None:
        return self.recorder.kind(self.prepared.case_id, slot.workload_id, self.round, slot.repeat, turn)

    def is_missing(self, slot: Slot) -> bool:
        """Whether this case has the slot, and the store lacks some of it. A failure ends a slot."""
        if not (workload := self.prepared.workloads.get(slot.workload_id)):
            return False
        if slot.repeat == 0:
            # A warm-up belongs to its process, so a stored one does not count.
            return (
                self._started
                or (self.prepared.case_id, slot.workload_id, self.round, 0) in self.recorder.reopened
            )
        kinds = [self.stored_kind(slot, turn) for turn in range(1, len(workload.prompt.turns) + 1)]
        return None in kinds and "failure" not in kinds

    def _new_worker(self) -> Worker:
        worker = Worker(self.prepared.runtime, self.prepared.interpreter.executable)
        self.process_id, self.trials = worker.process_id, []
        return worker

    def _begin_loading_into(self, worker: Worker, demand: Demand) -> Callable[[], Process]:
        wait_until_open = worker.begin(calls.open_model, self.prepared.case, self.prepared.location)
        wait_until_loaded = worker.begin(self._load_call, demand)

        def finish() -> Process:
            wait_until_open()
            return wait_until_loaded()

        return finish

    def _prompter(self, resources: contextlib.ExitStack) -> Worker:
        """Makes the prompts for another Python environment, which may lack Jinja or misread the tokenizer."""
        worker = resources.enter_context(Worker(self.prepared.runtime))
        case = self.prepared.case.model_copy(update={"borrows_tokenizer": False})
        worker.call(calls.open_model, case, self.prepared.location)
        return worker

    def _with_compile_cache(self, demand: Demand, resources: contextlib.ExitStack) -> Demand:
        """A new empty cache, which for "warm" another process fills first."""
        demand = demand.model_copy(
            update={"without_driver_cache": self.prepared.case.compile_cache != "warm"}
        )
        if self.prepared.case.compile_cache == "off":
            return demand
        folder = resources.enter_context(scratch_folder())
        demand = demand.model_copy(update={"compile_cache_location": str(folder)})
        if self.prepared.case.compile_cache == "warm":
            with self._new_worker() as primer:
                finish = self._begin_loading_into(primer, demand)
                finish()
        return demand
