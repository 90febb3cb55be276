"""Lasting steps in a series of figures, such as one for each night. All is done on their logarithms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import ruptures
from numpy.typing import NDArray
from scipy.special import stdtr

from ovbench.analysis.statistics import student_reach

_SHORTEST_LEVEL = 2
# A perplexity is the same each time, and its last digits are no step.
_LEAST_NOISE = 0.002
_LONE_DEVIATIONS = 5
# For normal noise, the median distance between neighbours in standard deviations.
_NEIGHBOURS_APART = 0.954
# In variances. It is low, since ruptures only proposes steps, and each is then tested.
_PENALTY = 6
Logs = NDArray[np.float64]


@dataclass(frozen=True)
class Step:
    ratio: float
    low: float
    high: float
    p_value: float
    """Allows for every place where it could have been found."""
    misfits: dict[int, float]
    """For each place where it may be: how much worse than the best that fits, in variances."""


@dataclass(frozen=True)
class Levels:
    places: list[list[int]]
    """The figures of each level, by their places in the series. A lone outlier is in none."""
    steps: list[Step]


def find_levels(figures: Sequence[float], p_limit: float) -> Levels:
    logs = np.log(np.asarray(figures, dtype=np.float64))
    if len(logs) < 2 * _SHORTEST_LEVEL:
        return Levels([list(range(len(logs)))], [])
    noise = max(float(np.median(np.abs(np.diff(logs)))) / _NEIGHBOURS_APART, _LEAST_NOISE)
    kept = _without_lone_outliers(logs, noise)
    logs, edges = logs[kept], [0, len(kept)]
    if len(kept) >= 2 * _SHORTEST_LEVEL:
        search = ruptures.BottomUp(model="l2", min_size=_SHORTEST_LEVEL, jump=1)
        edges = [0, *search.fit(logs).predict(pen=_PENALTY * noise**2)]
    while True:
        # ruptures joins pairs of figures, so its steps can be off by one.
        for at in range(1, len(edges) - 1):
            misfits = _misfits(logs, edges[at - 1], edges[at + 1])
            edges[at] = min(misfits, key=misfits.__getitem__)
        steps = _steps(logs, edges, kept)
        weakest = max(range(len(steps)), key=lambda at: steps[at].p_value, default=None)
        if weakest is None or steps[weakest].p_value <= p_limit:
            return Levels([kept[start:stop] for start, stop in pairwise(edges)], steps)
        del edges[weakest + 1]


def chance_of_last(figures: Sequence[float], places: Sequence[Sequence[int]]) -> tuple[float, float] | None:
    """The last figure over those of its level, and the chance of one so far off. None without a measure."""
    logs, last = np.log(np.asarray(figures, dtype=np.float64)), len(figures) - 1
    levels = [logs[own] for level in places if (own := [at for at in level if at != last])]
    if sum(map(len, levels)) <= len(levels) + 1:
        return None
    (noise, freedom), change = _noise(levels), logs[last] - levels[-1].mean()
    error = noise * math.sqrt(1 + 1 / len(levels[-1]))
    return math.exp(change), float(stdtr(freedom, -abs(change) / error))


def _without_lone_outliers(logs: Logs, noise: float) -> list[int]:
    # An end has one neighbour, so the next but one stands in for the other.
    around = np.concatenate([logs[2:3], logs, logs[-3:-2]])
    middle = np.median([around[:-2], logs, around[2:]], axis=0)
    return [int(at) for at in np.flatnonzero(np.abs(logs - middle) <= _LONE_DEVIATIONS * noise)]


def _noise(levels: Sequence[Logs]) -> tuple[float, int]:
    """With its degrees of freedom."""
    freedom = sum(len(level) - 1 for level in levels)
    variance = sum(len(level) * level.var() for level in levels) / freedom
    return max(math.sqrt(variance), _LEAST_NOISE), freedom


def _misfits(logs: Logs, start: int, stop: int) -> dict[int, float]:
    """For each place of one step between these: its sum of squares, less the least."""
    own = logs[start:stop] - logs[start:stop].mean()
    before = np.arange(_SHORTEST_LEVEL, len(own) - _SHORTEST_LEVEL + 1)
    gains = np.cumsum(own)[before - 1] ** 2 * len(own) / (before * (len(own) - before))
    return dict(zip((start + before).tolist(), (gains.max() - gains).tolist(), strict=True))


def _steps(logs: Logs, edges: Sequence[int], kept: Sequence[int]) -> list[Step]:
    levels = [logs[start:stop] for start, stop in pairwise(edges)]
    if len(levels) < 2:
        return []
    (noise, freedom), steps = _noise(levels), []
    for at, (before, after) in enumerate(pairwise(levels)):
        change, error = after.mean() - before.mean(), noise * math.sqrt(1 / len(before) + 1 / len(after))
        reach = student_reach(error, freedom)
        # Each further step is another chance to fit the noise.
        chances = (len(logs) - 2 * _SHORTEST_LEVEL + 1) * (len(levels) - 1) ** 2
        p_value = 2 * float(stdtr(freedom, -abs(change) / error)) * chances
        misfits = _misfits(logs, edges[at], edges[at + 2])
        ratio, low, high = (math.exp(change + sign * reach) for sign in (0, -1, 1))
        places = {kept[edge]: misfit / noise**2 for edge, misfit in misfits.items()}
        steps.append(Step(ratio, low, high, p_value, places))
    return steps
