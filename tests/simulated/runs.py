"""Runs and comparisons in which only the workers and the clock are made up."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np

from ovbench.analysis.analyse import analyse
from ovbench.analysis.analysed import Analysed
from ovbench.analysis.matching import matches_within
from ovbench.analysis.rows import SpeedRow
from ovbench.features.compare.analysis import Compared, compare
from ovbench.features.compare.decided import verdicts_stand
from ovbench.features.compare.gate import Criteria
from ovbench.features.compare.measure import with_default_budget
from ovbench.features.compare.rounds import ComparisonRounds
from ovbench.runner.environments import Interpreter
from ovbench.runner.rounds import Rounds
from ovbench.runner.schedule import first_schedule
from ovbench.runner.session import PreparedCase, Recorder
from ovbench.schema.backend import Demand, Shape, TurnInput
from ovbench.schema.description import Description
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import Contention, Memory, Process
from ovbench.store.writer import Writer
from ovbench.worker import calls
from tests import builders

HOST = builders.HOST.model_copy(update={"logical_cores": 2, "usable_cores": 2})
DEFAULT_PROMPTS = {"capital": (37, 8), "author": (41, 14), "story": (58, None)}
"""Each has its length, and the token at which its answer ends."""
TWO_LENGTHS = {"in32": (32, None), "in256": (256, None)}
_MEMORY = Memory(rss_before_mb=1, rss_after_mb=1, peak_rss_mb=1)
_CLOCKS = ("ovbench.runner.schedule", "ovbench.runner.turns", "ovbench.features.compare.rounds")


@dataclass(frozen=True)
class Model:
    """By default, SmolLM2-135M as int8 on two Xeon cores."""

    step_ms: float = 13.0
    prompt_token_ms: float = 1.0
    load_s: float = 3.0
    own_cost: Callable = lambda steps_ms, chance, calls: steps_ms
    """Changes the steps of a trial. It is told how many calls its process has had."""

    def steps_ms(self, count):
        steps = self.step_ms * (1 + 0.0003 * np.arange(count))
        steps[:1] *= 1.6
        return steps

    def tpot_ms(self, tokens=128) -> float:
        return self.steps_ms(tokens - 1).mean()


@dataclass(frozen=True)
class Outcome:
    analysed: Analysed
    seconds: float
    workers: list

    def row(self, label, prompt=None, mode="fixed") -> SpeedRow:
        rows = [row for row in self.analysed.rows if (row["label"], row["mode"]) == (label, mode)]
        return next(row for row in rows if prompt in (None, row["prompt_id"]))

    @property
    def codes(self):
        return {finding.code for finding in self.analysed.findings}


class _Store(Writer):
    def update(self, **changes):
        self.record = self.record.model_copy(update=changes)

    def append(self, trial):
        pass

    _put_record = _put_trial = None


class _Worker:
    def __init__(self, world, *_):
        self.world = world
        self.process_id = f"process {len(world.workers)}"
        self.offset = np.exp(world.chance.normal(0, world.machine.process_spread))
        self.backend = SimpleNamespace(forget=lambda: None, prepare=self._prepare)
        self.calls = 0
        self.loading_ms = None
        self.generating_ms = []
        world.workers.append(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def within(self, *_):
        return self

    def begin(self, function, *arguments):
        machine = self.world.machine
        if function is calls.open_model:
            self.model = self.world.models[arguments[0].label]
            return lambda: None
        work_ms = 1000 * self.model.load_s * self.world.chance.uniform(0.8, 1.2)
        self.loading_ms = (machine.now_ms, float(machine.ends_of([work_ms])[0]))
        return self._loaded

    def _loaded(self):
        began_ms, ended_ms = self.loading_ms
        self.world.machine.now_ms = max(self.world.machine.now_ms, ended_ms)
        return Process(import_s=0, load_s=(ended_ms - began_ms) / 1000, description=Description(backend=""))

    def _prepare(self, workload, messages):
        length, _ = self.world.prompts[workload.prompt.id]
        return TurnInput(token_ids=(1,) * length, templated=True)

    def call(self, function, workload, turn, stream):
        machine, chance = self.world.machine, self.world.chance
        _, end = self.world.prompts[workload.prompt.id]
        end = end if end and end <= workload.max_new_tokens else None
        tokens = end if end and workload.mode == "eos" else workload.max_new_tokens
        steps_ms = self.model.own_cost(self.model.steps_ms(tokens - 1), chance, self.calls)
        wait_ms = self.model.prompt_token_ms * len(turn.token_ids) * np.exp(chance.normal(0, 0.015))
        pieces_ms = np.r_[wait_ms, steps_ms] * self.offset * (1 if self.calls else 3)
        self.calls += 1
        began_ms = machine.now_ms
        times_ms = machine.ends_of(pieces_ms) - began_ms
        machine.now_ms += float(times_ms[-1]) + 5
        self.generating_ms.append((began_ms, machine.now_ms))
        wall_s, other_s = (machine.now_ms - began_ms) / 1000, machine.other_cpu_s(began_ms)
        return calls.Measured(
            payload=builders.generation(ids=tuple(range(tokens)), end=end, step_times_ms=times_ms.tolist()),
            memory=_MEMORY,
            contention=Contention(wall_s=wall_s, own_cpu_s=2 * wall_s - other_s, other_cpu_s=other_s),
            energy_j=None,
        )


def run(make_machine, models, seed=0, prompts=None, rounds_class=Rounds, plan=None, **settings) -> Outcome:
    """Measure `models`, which are by label, with the settings of a Plan."""
    plan = plan or Plan(models="m", **settings)
    chance = np.random.default_rng(seed)
    prompts = prompts or DEFAULT_PROMPTS
    world = SimpleNamespace(
        chance=chance, machine=make_machine(chance), models=models, prompts=prompts, workers=[]
    )
    modes = ("fixed", "eos") if plan.mode == "both" else (plan.mode,)
    workloads = [
        builders.workload(prompt, prompt, mode=mode, max_new_tokens=plan.max_new_tokens[0])
        for prompt, mode in itertools.product(prompts, modes)
    ]
    cases = [builders.case(label) for label in models]
    recorder = _recorder(plan, cases, workloads, seed)
    interpreter = Interpreter(None, None, builders.ENVIRONMENT)
    demand = Demand(shapes=(Shape(input_tokens=256, new_tokens=128),))
    by_id = recorder.writer.record.workloads
    prepared = [PreparedCase(case.id, case, "", "", interpreter, by_id, demand) for case in cases]
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch("ovbench.runner.session.Worker", functools.partial(_Worker, world)))
        patches.enter_context(mock.patch("ovbench.runner.turns.available_bytes", return_value=2**40))
        for module in _CLOCKS:
            patches.enter_context(mock.patch(f"{module}.time", world.machine))
        rounds_class(plan, prepared, recorder, Progress()).run()
    recorder.writer.update(status="complete")
    return Outcome(analyse(recorder.stored), world.machine.monotonic(), world.workers)


def run_comparison(
    make_machine, a, b, seed=0, prompts=None, fail_slower=None, **settings
) -> tuple[Outcome, Compared]:
    """Give the outcome of `ovbench compare`, and what it says."""
    criteria = Criteria(baseline="a", fail_slower=fail_slower)
    rounds = functools.partial(ComparisonRounds, is_decided=lambda stored: verdicts_stand(stored, criteria))
    plan = with_default_budget(Plan(models="m", **settings))
    outcome = run(make_machine, {"a": a, "b": b}, seed, prompts, rounds, plan)
    return outcome, compare([outcome.analysed], matches_within(outcome.analysed, "a"), criteria)


def _recorder(plan, cases, workloads, seed):
    store = _Store()
    store.start(
        RunRecord(
            started_at=f"2026-01-01T00:00:00.{seed:06}+00:00",
            plan=plan,
            schedule=first_schedule(plan, cases),
            hosts={HOST.id: HOST},
            environments={builders.ENVIRONMENT.id: builders.ENVIRONMENT},
            cases={case.id: case for case in cases},
            workloads={workload.id: workload for workload in workloads},
        )
    )
    return Recorder(store, HOST.id)
