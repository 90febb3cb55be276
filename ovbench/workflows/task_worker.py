"""The worker that has a Task loaded. A lost one is replaced, and each trial says which process made it."""

import contextlib
from collections.abc import Sequence

from ovbench.host.scratch import scratch_folder
from ovbench.measure.bench import LoadTested, Measured
from ovbench.schema.backend import Demand, Prepared
from ovbench.schema.case import Workload
from ovbench.schema.prompt import Message
from ovbench.schema.trial import Failure, Process, Trial
from ovbench.worker.supervisor import Worker
from ovbench.workflows.preflight import Task
from ovbench.workflows.recorder import Recorder
from ovbench.workflows.servers import runtime_for


class TaskWorker:
    def __init__(self, task: Task, recorder: Recorder, runtime: str, *, for_many: bool = False) -> None:
        """`for_many` loads it to serve many requests at once."""
        self.loaded: Worker | None = None
        self.varies_prompts = False
        self._task = task
        self._recorder = recorder
        self._runtime = runtime
        self._for_many = for_many
        self._tokenizer: Worker | None = None
        self._belongings = contextlib.ExitStack()
        self._process_id = ""
        self._unrecorded_process: Process | None = None

    def load(self) -> Worker:
        """In a fresh process. Where that fails, nothing is left running."""
        with contextlib.ExitStack() as belongings:
            demand = self._with_compile_cache(self._task.demand, belongings)
            worker = belongings.enter_context(self._new_worker())
            self._unrecorded_process = self._load_into(worker, demand)
            self.varies_prompts = self._unrecorded_process.description.varies_prompts
            self._tokenizer = self._lender(belongings) if self._task.case.borrows_tokenizer else worker
            self.loaded, self._belongings = worker, belongings.pop_all()
        return worker

    def close(self) -> None:
        self._belongings.close()
        self.loaded = self._tokenizer = None

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> Prepared:
        assert self._tokenizer, "load comes first"
        return self._tokenizer.prepare(workload, messages)

    def record(self, outcome: Measured | LoadTested | Failure, **fields: object) -> Trial:
        """As a trial of the latest process, even if that is gone."""
        process, self._unrecorded_process = self._unrecorded_process, None
        return self._recorder.add(
            outcome,
            case_id=self._task.case_id,
            environment_id=self._task.interpreter.environment.id,
            process_id=self._process_id,
            process=process,
            **fields,
        )

    def _new_worker(self) -> Worker:
        runtime = runtime_for([self._task.case.model.source], self._runtime)
        worker = Worker(runtime, self._task.interpreter.executable)
        self._process_id = worker.process_id
        return worker

    def _load_into(self, worker: Worker, demand: Demand) -> Process:
        worker.open(self._task.case, self._task.location)
        return worker.load_for_many(demand) if self._for_many else worker.load(demand)

    def _lender(self, belongings: contextlib.ExitStack) -> Worker:
        lender = belongings.enter_context(Worker(self._runtime))
        lender.open(self._task.case.model_copy(update={"borrows_tokenizer": False}), self._task.location)
        return lender

    def _with_compile_cache(self, demand: Demand, belongings: contextlib.ExitStack) -> Demand:
        """A new empty cache, which for "warm" another process fills first."""
        if self._task.case.compile_cache == "off":
            return demand
        folder = scratch_folder()
        demand = demand.model_copy(update={"compile_cache_location": str(belongings.enter_context(folder))})
        if self._task.case.compile_cache == "warm":
            with self._new_worker() as primer:
                self._load_into(primer, demand)
        return demand
