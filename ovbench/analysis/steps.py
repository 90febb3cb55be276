"""Lasting steps in a series of figures, such as one for each night. All is done on their logarithms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import ruptures
from numpy.typing import NDArray
from scipy.special import stdtr

from ovbench.analysis.statistics import CONFIDENCE, student_reach

_SHORTEST_LEVEL = 2
# A perplexity is the same each time, and its last digits are no step.
_LEAST_NOISE = 0.002
_LONE_DEVIATIONS = 5
_FEW_FIGURES = 10
_FEWEST_DAYS = 4
# With less, a few days could not show even half the speed.
_LEAST_FREEDOM_OF_DAYS = 4
# For normal noise, the median distance between neighbours in standard deviations.
_NEIGHBOURS_APART = 0.954
# In variances. It is low, since ruptures only proposes steps, and each is then tested.
_PENALTY = 6
Logs = NDArray[np.float64]
Places = list[int]
"""Some of a series' figures, by their places in it."""


class Gap(NamedTuple):
    """The levels of two stretches of a series."""

    before: float
    after: float
    reach: float
    """From the logarithm of their ratio to either end of its interval."""


@dataclass(frozen=True)
class Step:
    gap: Gap
    p_value: float
    """Allows for every place where it could have been found."""
    misfits: dict[int, float]
    """For each place where it may be: how much worse than the best that fits, in variances."""


@dataclass(frozen=True)
class Levels:
    places: list[Places]
    """The figures of each level. A lone outlier is in none."""
    steps: list[Step]


class Points:
    """A series' figures, and how noisy they are.

    Figures of one day met the same machine. Where there are enough days to tell the noise between them,
    a day counts as one sample.
    """

    def __init__(self, figures: Sequence[float], days: Sequence[int] = ()) -> None:
        self.logs: Logs = np.log(np.asarray(figures, dtype=np.float64))
        self._samples = np.arange(len(figures))
        self._least_noise = _LEAST_NOISE
        if _FEWEST_DAYS <= len(set(days)) < len(days):
            self._samples = np.asarray(days)
            daily = np.array([np.median(self.logs[self._samples == day]) for day in sorted(set(days))])
            self._least_noise = max(_between_neighbours(daily), _LEAST_NOISE)
        self.rough_noise = max(_between_neighbours(self.logs), self._least_noise)
        # Few figures often understate the noise, and to drop a sound one makes a false step look sure.
        self._outlying = _LONE_DEVIATIONS * (1 + _FEW_FIGURES / len(figures)) * self.rough_noise

    def without_lone_outliers(self) -> Places:
        logs = self.logs
        # An end has one neighbour, so the next but one stands in for the other.
        around = np.concatenate([logs[2:3], logs, logs[-3:-2]])
        middle = np.median([around[:-2], logs, around[2:]], axis=0)
        return [int(at) for at in np.flatnonzero(np.abs(logs - middle) <= self._outlying)]

    def typical_of(self, level: Places) -> Places:
        """Leave out the figures that lie far from the others of their level, alone or not."""
        middle = np.quantile(self.logs[level], 0.5, method="lower")
        return [at for at in level if abs(self.logs[at] - middle) <= self._outlying]

    def noise(self, levels: Sequence[Places]) -> tuple[float, int]:
        """Measure the scatter within these levels, and give its degrees of freedom too."""
        squares = sum(len(level) * self.logs[level].var() for level in levels)
        freedom = sum(len(level) - 1 for level in levels)
        deviation = math.sqrt(squares / freedom)
        freedom_of_days = self._sample_count([at for level in levels for at in level]) - len(levels)
        return max(deviation, self._least_noise), min(freedom, max(freedom_of_days, _LEAST_FREEDOM_OF_DAYS))

    def standard_error(self, before: Places, after: Places, noise: float) -> float:
        return noise * math.sqrt(1 / self._sample_count(before) + 1 / self._sample_count(after))

    def gap(
        self, levels: Sequence[Places], before: Places, after: Places, confidence: float = CONFIDENCE
    ) -> Gap:
        """Compare the figures at two sets of places. The scatter within `levels` measures the noise."""
        return self.gap_under(*self.noise(levels), before, after, confidence)

    def gap_under(self, noise: float, freedom: int, before: Places, after: Places, confidence: float) -> Gap:
        reach = student_reach(self.standard_error(before, after, noise), freedom, confidence)
        return Gap(math.exp(self.logs[before].mean()), math.exp(self.logs[after].mean()), reach)

    def _sample_count(self, places: Places) -> int:
        return len(np.unique(self._samples[places]))


def find_levels(figures: Sequence[float], p_limit: float, days: Sequence[int] = ()) -> Levels:
    if len(figures) < 2 * _SHORTEST_LEVEL:
        return Levels([list(range(len(figures)))], [])
    points = Points(figures, days)
    kept = points.without_lone_outliers()
    logs, edges = points.logs[kept], [0, len(kept)]
    if len(kept) >= 2 * _SHORTEST_LEVEL:
        search = ruptures.BottomUp(model="l2", min_size=_SHORTEST_LEVEL, jump=1)
        edges = [0, *search.fit(logs).predict(pen=_PENALTY * points.rough_noise**2)]
    while True:
        # ruptures joins pairs of figures, so its steps can be off by one.
        for at in range(1, len(edges) - 1):
            misfits = _misfits(logs, edges[at - 1], edges[at + 1])
            edges[at] = min(misfits, key=misfits.__getitem__)
        steps = _steps(points, kept, edges)
        weakest = max(range(len(steps)), key=lambda at: steps[at].p_value, default=None)
        if weakest is None or steps[weakest].p_value <= p_limit:
            return Levels([kept[start:stop] for start, stop in pairwise(edges)], steps)
        del edges[weakest + 1]


def _between_neighbours(logs: Logs) -> float:
    """Estimate the noise in a way that neither a step nor an outlier disturbs."""
    return float(np.median(np.abs(np.diff(logs)))) / _NEIGHBOURS_APART


def _misfits(logs: Logs, start: int, stop: int) -> dict[int, float]:
    """For each place of one step between these: its sum of squares, less the least."""
    centred = logs[start:stop] - logs[start:stop].mean()
    before = np.arange(_SHORTEST_LEVEL, len(centred) - _SHORTEST_LEVEL + 1)
    gains = np.cumsum(centred)[before - 1] ** 2 * len(centred) / (before * (len(centred) - before))
    return dict(zip((start + before).tolist(), (gains.max() - gains).tolist(), strict=True))


def _steps(points: Points, kept: Places, edges: Sequence[int]) -> list[Step]:
    """`edges` count within `kept`."""
    levels = [kept[start:stop] for start, stop in pairwise(edges)]
    if len(levels) < 2:
        return []
    noise, freedom = points.noise(levels)
    # Each further step is another chance to fit the noise.
    chances = (len(kept) - 2 * _SHORTEST_LEVEL + 1) * (len(levels) - 1) ** 2
    kept_logs = points.logs[kept]
    steps = []
    for at, (before, after) in enumerate(pairwise(levels)):
        gap = points.gap_under(noise, freedom, before, after, CONFIDENCE)
        errors_apart = abs(math.log(gap.after / gap.before)) / points.standard_error(before, after, noise)
        p_value = 2 * float(stdtr(freedom, -errors_apart)) * chances
        misfits = _misfits(kept_logs, edges[at], edges[at + 2])
        steps.append(Step(gap, p_value, {kept[edge]: misfit / noise**2 for edge, misfit in misfits.items()}))
    return steps
