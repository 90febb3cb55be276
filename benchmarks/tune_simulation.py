"""How close does the search of `tune` come to the best settings, on made-up machines whose speeds are known?

No model runs and nothing is timed, so a busy machine gives the same figures as an idle one.
"""

import math
import random
import runpy
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cyclopts

from benchmarks.tune_machines import NOISES, SURFACES, Machine, Surface
from ovbench.features.tune.candidates import Candidate, Changes, arithmetic
from ovbench.features.tune.search import DEFAULTS, Search, Step

_PROCESSES_PER_SCORE = 2
_FINAL_PROCESSES = 12


@dataclass(frozen=True)
class Played:
    regret: float
    processes: int
    """Those that timed or scored a candidate before the final rounds."""


class Simulation:
    """One search. It spends its budget as `Tuner` does, but counts processes instead of seconds."""

    def __init__(self, surface: Surface, noise: str, seed: int) -> None:
        self._machine = Machine(surface, seed)
        self._budget = surface.budget
        self._noise = NOISES[noise](random.Random(f"noise {seed}"))
        self._timings: dict[Changes, list[float]] = defaultdict(list)
        self._scored: set[Changes] = set()

    def play(self, search_class: type[Search]) -> Played:
        kept_for_final = min(max(_FINAL_PROCESSES, 0.3 * self._budget), 0.5 * self._budget)
        left = self._budget
        step: Step | None = Step("time", DEFAULTS)
        while step:
            left -= self._cost(step)
            self._take(step)
            search = search_class(self._machine.space, self._candidates())
            step, check = search.next_step(), search.last_check()
            if not step or left - sum(map(self._cost, {step, check})) < kept_for_final:
                step = check if left - self._cost(check) > kept_for_final / 2 else None
        processes = sum(map(len, self._timings.values())) + len(self._scored)
        return Played(self._machine.regret(search.choice()), processes)

    def _cost(self, step: Step | None) -> int:
        if step is None:
            return 0
        if step.action == "time":
            return 1
        # The defaults are scored together with the first candidate.
        return _PROCESSES_PER_SCORE if self._scored else 2 * _PROCESSES_PER_SCORE

    def _take(self, step: Step) -> None:
        timings = self._timings[step.changes]
        if step.action == "score":
            self._scored |= {DEFAULTS, arithmetic(step.changes)}
        else:
            timings.append(self._machine.log_speed(step.changes) + next(self._noise))

    def _candidates(self) -> list[Candidate]:
        """Judge what has been tried, as `assess` judges stored trials."""
        usual = statistics.median(self._timings[DEFAULTS])
        candidates = []
        for changes, timings in self._timings.items():
            rejection = self._machine.fault(changes) if timings else None
            gains = tuple(timing - usual for timing in timings)
            if rejection and rejection.kind == "failed":
                gains = ()
            loss = None
            if arithmetic(changes) in self._scored or not arithmetic(changes):
                loss = self._machine.loss(changes)
                rejection = self._machine.damage(changes) or rejection
            candidates.append(Candidate(changes, gains, perplexity_change=loss, rejection=rejection))
        return candidates


def main(*, machines: int = 100, beside: Path | None = None) -> None:
    """Print the mean regret, which is the share of the best allowed speed that the choice loses.

    Args:
        machines: How many to make up for each surface and noise.
        beside: Another version of features/tune/search.py, to play on the same machines and noise.
    """
    other_class = runpy.run_path(str(beside))["Search"] if beside else None
    for name, surface in SURFACES.items():
        for noise in NOISES:
            ours = [Simulation(surface, noise, seed).play(Search) for seed in range(machines)]
            line = f"{name:12} {noise:12} {_summary(ours)}"
            if other_class:
                theirs = [Simulation(surface, noise, seed).play(other_class) for seed in range(machines)]
                line += f" | the other: {_summary(theirs)} | {_difference(ours, theirs)}"
            print(line, flush=True)


def _summary(plays: list[Played]) -> str:
    regret = statistics.fmean(played.regret for played in plays)
    close = statistics.fmean(played.regret <= 0.05 for played in plays)
    processes = statistics.fmean(played.processes for played in plays)
    return f"regret {regret:5.1%}, within 5% in {close:4.0%}, {processes:4.1f} processes"


def _difference(ours: list[Played], theirs: list[Played]) -> str:
    """Give our regret less theirs, with its 95% interval."""
    differences = [first.regret - second.regret for first, second in zip(ours, theirs, strict=True)]
    half_width = 1.96 * statistics.stdev(differences) / math.sqrt(len(differences))
    return f"difference {statistics.fmean(differences):+.1%} +- {half_width:.1%}"


if __name__ == "__main__":
    cyclopts.run(main)
