"""The calls that every worker answers. A feature's own are functions like these, in its worker.py."""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

from pydantic import TypeAdapter

from ovbench import registry
from ovbench.host.machine import describe_environment
from ovbench.schema.backend import Backend, Demand, Runtime, TextSink, TurnInput
from ovbench.schema.base import Frozen
from ovbench.schema.case import Case, Workload
from ovbench.schema.description import Description
from ovbench.schema.machine import Environment
from ovbench.schema.model import LANGUAGE_KINDS
from ovbench.schema.trial import Contention, Generation, Memory, Process
from ovbench.worker.watch import ContentionWatch, EnergyMeter, MemoryWatch

T = TypeVar("T")


class Watched(Frozen):
    """What was seen of the process and the machine in a trial. A subclass adds the trial's `payload`."""

    memory: Memory
    contention: Contention
    energy_j: float | None


class Measured(Watched):
    payload: Generation


class WorkerState:
    """What a worker holds from one call to the next. Each call gets it as its first argument."""

    backend: Backend

    def __init__(self, runtime: Runtime, sink: TextSink, import_s: float | None = None) -> None:
        self.runtime = runtime
        self.sink = sink
        self.import_s = import_s
        self.open_s = 0.0
        self.kept: dict[str, Any] = {}
        """What features have made of the open model."""
        self._energy = EnergyMeter()

    def watch(self, work: Callable[[], T]) -> tuple[T, dict[str, Any]]:
        """Its result, and the fields of a Watched."""
        with MemoryWatch() as memory:
            contention, energy = ContentionWatch(), self._energy.start()
            result = work()
            energy_j, meanwhile = self._energy.joules_since(energy), contention.read()
        return result, {"memory": memory.reading, "contention": meanwhile, "energy_j": energy_j}

    def watch_loading(self, start: Callable[[], Description]) -> Process:
        with MemoryWatch() as memory:
            started = time.perf_counter()
            description = start()
            # The tokenizer was loaded by `open_model`, and an application waits for both.
            load_s = round(self.open_s + time.perf_counter() - started, 4)
        return Process(
            import_s=self.import_s,
            load_s=load_s,
            memory=memory.reading,
            description=description,
            energy_unavailable=self._energy.unavailable,
        )


@functools.cache
def declared_type(function: Callable[..., object], name: str) -> TypeAdapter[Any]:
    """Turns the JSON of an argument, or of "return", back into what the function declares."""
    return TypeAdapter(get_type_hints(function)[name])


def environment(state: WorkerState) -> Environment:
    return describe_environment(state.runtime.list_devices())


def check_case(state: WorkerState, case: Case) -> None:
    state.runtime.check_case(case)


def open_model(state: WorkerState, case: Case, location: str) -> None:
    # Only a server's case imports the client, so that a worker in another environment needs no HTTP library.
    runtime = state.runtime if case.model.runs_in_worker else registry.offered("client")
    if case.model.kind not in LANGUAGE_KINDS:
        runtime = registry.load(f"pipelines.{registry.PIPELINES[case.model.kind]}.backend")
    started = time.perf_counter()
    state.backend, state.kept = runtime.open_backend(case, location), {}
    # Only LLMPipeline takes a tokenizer. The others load one of their own.
    state.open_s = time.perf_counter() - started if case.model.kind == "text" else 0.0


def load_model(state: WorkerState, demand: Demand) -> Process:
    def start() -> Description:
        state.backend.load(demand)
        return state.backend.describe()

    return state.watch_loading(start)


def generate(state: WorkerState, workload: Workload, prepared: TurnInput, stream: bool = False) -> Measured:
    sink = state.sink if stream else None
    generation, watched = state.watch(lambda: state.backend.generate(workload, prepared, sink))
    return Measured(payload=generation, **watched)
