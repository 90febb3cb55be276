"""One backend under measurement. Each public method is a request that the worker answers."""

import time
from collections.abc import Callable

from ovbench.host.machine import describe_environment
from ovbench.measure.contention import ContentionWatch
from ovbench.measure.energy import EnergyMeter
from ovbench.measure.load import LoadGenerator
from ovbench.measure.memory import MemoryWatch
from ovbench.measure.scoring import Diverged, Examiner, Scored
from ovbench.schema.backend import Backend, Demand, Prepared, Runtime, TextSink
from ovbench.schema.base import Frozen
from ovbench.schema.case import Case, Formatting, Workload
from ovbench.schema.description import Description
from ovbench.schema.load import Load, LoadTest, Submitter
from ovbench.schema.machine import Environment, Limits
from ovbench.schema.prompt import Message
from ovbench.schema.scoring import LogProbs, Span
from ovbench.schema.trial import Contention, Generation, Memory, Process


class Watched(Frozen):
    """What was seen of the process and the machine meanwhile."""

    memory: Memory
    contention: Contention
    energy_j: float | None


class Measured(Watched):
    generation: Generation


class LoadTested(Watched):
    test: LoadTest


class Probed(Frozen):
    limits: Limits
    contention: Contention


class Bench:
    _backend: Backend
    _examiner: Examiner
    _submitter: Submitter

    def __init__(self, runtime: Runtime, sink: TextSink) -> None:
        self._runtime = runtime
        self._sink = sink
        self._open_s = 0.0
        self._energy = EnergyMeter()

    def environment(self) -> Environment:
        return describe_environment(self._runtime.list_devices())

    def check(self, case: Case) -> None:
        self._runtime.check_case(case)

    def probe(self, device: str, threads: int | None) -> Probed:
        contention = ContentionWatch()
        limits = self._runtime.probe(device, threads)
        return Probed(limits=limits, contention=contention.read())

    def open(self, case: Case, location: str) -> None:
        started = time.perf_counter()
        self._backend = self._runtime.open_backend(case, location)
        self._open_s = time.perf_counter() - started
        self._examiner = Examiner(self._backend)

    def prepare(self, workload: Workload, messages: list[Message]) -> Prepared:
        return self._backend.prepare(workload, messages)

    def load(self, demand: Demand) -> Process:
        def start() -> Description:
            self._backend.load(demand)
            return self._backend.describe()

        return self._loaded(start)

    def load_for_many(self, demand: Demand) -> Process:
        def start() -> Description:
            self._submitter = self._backend.submitter(demand)
            return self._submitter.describe()

        return self._loaded(start)

    def apply_load(self, load: Load, mix: list[tuple[Workload, Prepared]]) -> LoadTested:
        generator = LoadGenerator(self._submitter, load, mix, lambda share: self._sink(str(share)))
        with MemoryWatch() as memory:
            contention, energy = ContentionWatch(), self._energy.start()
            generator.run()
            energy_j, meanwhile = self._energy.joules_since(energy), contention.read()
        return LoadTested(
            test=generator.result(), memory=memory.reading, contention=meanwhile, energy_j=energy_j
        )

    def generate(self, workload: Workload, prepared: Prepared, stream: bool) -> Measured:
        with MemoryWatch() as memory:
            contention, energy = ContentionWatch(), self._energy.start()
            generation = self._backend.generate(workload, prepared, self._sink if stream else None)
            energy_j, meanwhile = self._energy.joules_since(energy), contention.read()
        return Measured(generation=generation, memory=memory.reading, contention=meanwhile, energy_j=energy_j)

    def forget(self) -> None:
        self._backend.forget()

    def describe(self) -> Description:
        return self._backend.describe()

    def render(self, formatting: Formatting, messages: list[Message], reply: bool) -> str:
        return self._backend.render(formatting, messages, reply=reply)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, ids: list[int], special_tokens: bool) -> str:
        return self._backend.decode(ids, special_tokens=special_tokens)

    def score(self, spans: list[Span]) -> Scored:
        return self._examiner.score(spans)

    def spool(self, span: Span, file: str) -> LogProbs:
        return self._examiner.spool(span, file)

    def diverge(self, span: Span, file: str) -> Diverged:
        return self._examiner.diverge(span, file)

    def _loaded(self, start: Callable[[], Description]) -> Process:
        with MemoryWatch() as memory:
            started = time.perf_counter()
            description = start()
            # The tokenizer was loaded by `open`, and an application waits for both.
            load_s = round(self._open_s + time.perf_counter() - started, 4)
        return Process(
            load_s=load_s,
            memory=memory.reading,
            description=description,
            energy_unavailable=self._energy.unavailable,
        )
