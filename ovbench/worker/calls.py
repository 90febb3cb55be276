"""The functions that every worker process can be asked to run, and the state that they share.

The parent names one in `Worker.call`, and the worker runs it with its `WorkerState` as the first argument.
Other packages, such as features/load, keep further functions like these in their own worker.py.

The runtime is a module that opens models, normally with OpenVINO GenAI. A backend is one opened model. A case
is a model with its settings, and `runs_in_worker` is false for a model on a server.
"""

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
    """What was seen of the process and the machine during a trial. A subclass adds the trial's `payload`."""

    memory: Memory
    contention: Contention
    energy_j: float | None


class Measured(Watched):
    """One generation, with what was seen while it ran."""

    payload: Generation


class WorkerState:
    """What a worker holds from one call to the next. Each call gets it as its first argument."""

    backend: Backend
    """The model that `open_model` has opened."""

    def __init__(self, runtime: Runtime, sink: TextSink, import_s: float | None = None) -> None:
        self.runtime = runtime
        self.sink = sink
        """Sends a piece of text to the parent, and returns False once the parent has cancelled the call."""
        self.import_s = import_s
        """The time from the launch of this process until it had imported the runtime."""
        self.open_s = 0.0
        """The time that `open_model` took, where that counts as part of the load time."""
        self.kept: dict[str, Any] = {}
        """Objects that features keep between calls. They are dropped when another model is opened."""
        self._energy = EnergyMeter()

    def watch(self, work: Callable[[], T]) -> tuple[T, dict[str, Any]]:
        """Run `work` while watching memory, energy and other load on the machine.

        Return its result, and the readings as keyword arguments for a `Watched`.
        """
        with MemoryWatch() as memory_watch:
            contention_watch = ContentionWatch()
            energy_before = self._energy.start()
            result = work()
            energy_j = self._energy.joules_since(energy_before)
            contention = contention_watch.read()
        return result, {"memory": memory_watch.reading, "contention": contention, "energy_j": energy_j}

    def watch_loading(self, start: Callable[[], Description]) -> Process:
        """Run `start`, which loads a model and describes it, and record its time and memory."""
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
    """Return the adapter that turns JSON back into the type that a function declares.

    `name` is that of a parameter, or "return".
    """
    return TypeAdapter(get_type_hints(function)[name])


def environment(state: WorkerState) -> Environment:
    """Describe the worker's Python environment, with the devices that its runtime sees."""
    return describe_environment(state.runtime.list_devices())


def check_case(state: WorkerState, case: Case) -> None:
    """Raise InputError if the runtime refuses the case's device or properties."""
    state.runtime.check_case(case)


def open_model(state: WorkerState, case: Case, location: str) -> None:
    """Open the backend for a case's model. It can then prepare inputs, but has not loaded the model yet."""
    runtime = state.runtime
    if not case.model.runs_in_worker:
        # Only a server's case imports the client, so that a worker elsewhere needs no HTTP library.
        runtime = registry.offered("client")
    if case.model.kind not in LANGUAGE_KINDS:
        pipeline_name = registry.PIPELINES[case.model.kind]
        runtime = registry.load(f"pipelines.{pipeline_name}.backend")

    started = time.perf_counter()
    state.backend = runtime.open_backend(case, location)
    state.kept = {}
    # Only LLMPipeline takes the tokenizer that was just opened. The others load one of their own.
    if case.model.kind == "text":
        state.open_s = time.perf_counter() - started
    else:
        state.open_s = 0.0


def load_model(state: WorkerState, demand: Demand) -> Process:
    """Load the open model with the cache that `demand` asks for. Return the time and memory it took."""

    def start() -> Description:
        state.backend.load(demand)
        return state.backend.describe()

    return state.watch_loading(start)


def generate(state: WorkerState, workload: Workload, prepared: TurnInput, stream: bool = False) -> Measured:
    """Run and watch one generation. With `stream`, its text goes to the parent piece by piece."""
    sink = state.sink if stream else None
    generation, watched = state.watch(lambda: state.backend.generate(workload, prepared, sink))
    return Measured(payload=generation, **watched)
