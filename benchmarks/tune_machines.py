"""Made-up machines for `tune_simulation`: their true speeds, their faults and their noise."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ovbench.features.tune.candidates import LOOKUP, Changes, Rejection, arithmetic
from ovbench.schema.case import Scalar

Grid = Mapping[str, Sequence[Scalar]]
"""For each setting, its values other than the default."""
Effects = dict[Changes, float]
"""What each group of changes adds to the logarithm of speed, in a candidate that has all of the group."""

_GRID_16: Grid = {"weights": ["int8"], "threads": [1], "attention": ["SDPA"], "kv_precision": ["f16"]}
_GRID_24: Grid = {
    "threads": [1],
    "attention": ["SDPA"],
    "kv_precision": ["f16"],
    "group_size": [0],
    "prompt_lookup": [True],
}
_GRID_216: Grid = {
    "threads": [4, 6],
    "attention": ["SDPA"],
    "kv_precision": ["f16"],
    "group_size": [0, 64],
    "prompt_lookup": [True],
    "weights": ["int4"],
    "pinning": [False],
}
_GRID_64: Grid = {
    "threads": [1, 2, 3, 4, 6, 8, 12],
    "kv_precision": ["f16", "bf16", "u4"],
    "pinning": [False],
}

# The mean and the spread, between machines, of what a change does to the logarithm of speed.
_USUAL_EFFECTS = {
    "weights": (0.25, 0.2),
    "threads": (-0.2, 0.2),
    "prompt_lookup": (0.0, 0.2),
    "attention": (0.0, 0.12),
    "group_size": (0.0, 0.1),
    "kv_precision": (0.0, 0.06),
    "pinning": (0.0, 0.04),
}
_USUAL_PAIRS = ({"threads", "weights"}, {"group_size", "weights"}, {"attention", "kv_precision"})
_QUALITY_LIMIT = 0.02


def _usual(changes: Sequence[tuple[str, Scalar]], chance: random.Random) -> Effects:
    """Weights and threads matter most, and a few pairs of settings interact."""
    effects = {frozenset([change]): chance.gauss(*_USUAL_EFFECTS[change[0]]) for change in changes}
    for first, second in itertools.combinations(changes, 2):
        if {first[0], second[0]} in _USUAL_PAIRS or chance.random() < 0.15:
            effects[frozenset([first, second])] = chance.gauss(0, 0.12)
    return effects


def _rugged(changes: Sequence[tuple[str, Scalar]], chance: random.Random) -> Effects:
    """Every pair of settings matters as much as a setting alone."""
    groups = [*itertools.combinations(changes, 1), *itertools.combinations(changes, 2)]
    return {frozenset(group): chance.gauss(0, 0.1) for group in groups}


def _one_gain(changes: Sequence[tuple[str, Scalar]], chance: random.Random) -> Effects:
    """One change gains 25%, and all others lose a little."""
    effects = {frozenset([change]): -abs(chance.gauss(0, 0.05)) for change in changes}
    effects[frozenset([chance.choice(changes)])] = math.log(1.25)
    return effects


def _hidden_pair(changes: Sequence[tuple[str, Scalar]], chance: random.Random) -> Effects:
    """Two changes that lose 5% each gain 25% together, and the others matter little."""
    effects = {frozenset([change]): chance.gauss(0, 0.03) for change in changes}
    pairs = [pair for pair in itertools.combinations(changes, 2) if pair[0][0] != pair[1][0]]
    pair = chance.choice(pairs)
    for change in pair:
        effects[frozenset([change])] = math.log(0.95)
    effects[frozenset(pair)] = math.log(1.25 / 0.95**2)
    return effects


def _thread_peak(changes: Sequence[tuple[str, Scalar]], chance: random.Random) -> Effects:
    """Speed rises with the threads up to a peak, and falls slowly to the default of 16."""
    peak = chance.choice([4, 6, 8, 12])

    def log_speed(threads: int) -> float:
        steps = math.log(threads / peak)
        return min(0.8 * steps, -0.2 * steps)

    effects = {frozenset([change]): chance.gauss(0, 0.06) for change in changes}
    for key, value in changes:
        if key == "threads":
            effects[frozenset([(key, value)])] = log_speed(int(value)) - log_speed(16)
    return effects


@dataclass(frozen=True)
class Surface:
    grid: Grid
    draw_effects: Callable[[Sequence[tuple[str, Scalar]], random.Random], Effects]
    budget: int
    """In processes, for the search, the scores and the final rounds together."""


SURFACES = {
    "16 cases": Surface(_GRID_16, _usual, 20),
    "24 cases": Surface(_GRID_24, _usual, 30),
    "216 cases": Surface(_GRID_216, _usual, 80),
    # The search's constants were chosen without these.
    "rugged": Surface(_GRID_216, _rugged, 80),
    "one gain": Surface(_GRID_216, _one_gain, 60),
    "hidden pair": Surface(_GRID_24, _hidden_pair, 60),
    "thread peak": Surface(_GRID_64, _thread_peak, 50),
}


def _quiet(chance: random.Random) -> Iterator[float]:
    while True:
        yield chance.gauss(0, 0.03)


def _noisy(chance: random.Random) -> Iterator[float]:
    while True:
        yield chance.gauss(0, 0.09)


def _slow_spells(chance: random.Random) -> Iterator[float]:
    """A third of the processes take 1.1 to 2 times as long, in spells of two on average."""
    is_slow = chance.random() < 1 / 3
    while True:
        slowdown = chance.uniform(0.1, 0.7) if is_slow else 0.0
        yield chance.gauss(0, 0.03) - slowdown
        is_slow = chance.random() < (0.5 if is_slow else 0.25)


NOISES = {"quiet": _quiet, "noisy": _noisy, "slow spells": _slow_spells}
"""Each yields what is added to the logarithm of speed, process after process."""


class Machine:
    """Each seed gives other effects, and other candidates that must be rejected."""

    def __init__(self, surface: Surface, seed: int) -> None:
        chance = random.Random(f"machine {seed}")
        changes = [(key, value) for key, values in surface.grid.items() for value in values]
        self.space = _space(surface.grid)
        self._effects = surface.draw_effects(changes, chance)
        self._quirks = {candidate: chance.gauss(0, 0.015) for candidate in self.space}

        self._failing = {change for change in changes if chance.random() < 0.04}
        losses = chance.choices([0, 0.012, 0.03, 0.3], weights=[75, 15, 5, 5], k=len(changes))
        self._losses = dict(zip(changes, losses, strict=True))
        texts = dict.fromkeys(map(arithmetic, self.space))
        self._looping = {text for text in texts if text and chance.random() < 0.08}

    def log_speed(self, changes: Changes) -> float:
        effects = [effect for group, effect in self._effects.items() if group <= changes]
        return math.fsum(effects) + self._quirks[changes]

    def loss(self, changes: Changes) -> float:
        return math.fsum(self._losses[change] for change in arithmetic(changes))

    def fault(self, changes: Changes) -> Rejection | None:
        """Return what a timing would reject this candidate for."""
        if changes & self._failing:
            return Rejection("failed", "", inherited=True)
        if arithmetic(changes) in self._looping:
            return Rejection("degenerate", "")
        return None

    def damage(self, changes: Changes) -> Rejection | None:
        """Return what a score would reject this candidate for."""
        if arithmetic(changes) & self._failing:
            return Rejection("unscored", "", inherited=True)
        loss = self.loss(changes)
        if loss > _QUALITY_LIMIT:
            return Rejection("quality", "", inherited=loss > 2 * _QUALITY_LIMIT)
        return None

    def regret(self, choice: Changes | None) -> float:
        """Return the share of the best allowed speed that is lost, if the faster finalist wins."""
        allowed = [changes for changes in self.space if not (self.fault(changes) or self.damage(changes))]
        finalists: list[Changes] = [frozenset(), choice or frozenset()]
        assert set(finalists) <= set(allowed)
        return 1 - math.exp(max(map(self.log_speed, finalists)) - max(map(self.log_speed, allowed)))


def _space(grid: Grid) -> list[Changes]:
    """List every combination, the defaults first. Prompt lookup does not run with SDPA."""
    space: list[Changes] = [frozenset()]
    for key, values in grid.items():
        space += [changes | {(key, value)} for value in values for changes in space]
    return [changes for changes in space if not {LOOKUP, ("attention", "SDPA")} <= changes]
