"""Find lasting changes (change points) in a series of figures, such as one for each night.

A "level" is a stretch in which the figure stays the same but for noise, and a "step" is the change from one
level to the next. All the work is done on logarithms, so the figures must be positive. "Noise" is a standard
deviation, and "freedom" is short for degrees of freedom. `ruptures` is a library for change-point detection.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import ruptures
from numpy.typing import NDArray
from scipy.special import stdtr

from ovbench.analysis.statistics import CONFIDENCE, student_half_width

_SHORTEST_LEVEL = 2
# A floor for figures that barely vary, such as a perplexity, whose last digits would otherwise be a step.
_LEAST_NOISE = 0.002
# An outlier lies this many standard deviations off in a long series, and twice as many among _FEW_FIGURES.
_OUTLIER_DEVIATIONS = 5
_FEW_FIGURES = 10
# From this many days on, the noise between days is estimated, and each day counts as one sample.
_FEWEST_DAYS = 4
# With fewer degrees of freedom, a few days could not show even a loss of half the speed.
_LEAST_FREEDOM_OF_DAYS = 4
# For normal noise, the median distance between neighbours in standard deviations.
_MEDIAN_NEIGHBOUR_DISTANCE = 0.954
# What a further step costs, in variances. It is low, since ruptures only proposes steps that are then tested.
_PENALTY = 6

Logs = NDArray[np.float64]
Indexes = list[int]
"""The indexes of some of a series' figures."""


class Gap(NamedTuple):
    """The geometric means of two stretches of a series."""

    before: float
    after: float
    half_width: float
    """The half-width of the confidence interval for the logarithm of their ratio."""


@dataclass(frozen=True)
class Step:
    gap: Gap
    p_value: float
    """The p-value, multiplied by the number of chances to find such a step. It can be above 1."""
    misfits: dict[int, float]
    """For each index where the new level may begin: how much worse that fits than the best, in variances."""


@dataclass(frozen=True)
class Levels:
    indexes: list[Indexes]
    """The indexes of each level's figures. A lone outlier is in none."""
    steps: list[Step]
    """The step between each level and the next."""


class Points:
    """A series' figures, and how noisy they are.

    `days` gives the day of each figure. Figures of one day met the same state of the machine, so where there
    are enough days to tell the noise between them, a day counts as one sample. The figures at the indexes
    `left_out` say nothing about the noise.
    """

    def __init__(
        self, figures: Sequence[float], days: Sequence[int] = (), left_out: Collection[int] = ()
    ) -> None:
        self.logs: Logs = np.log(np.asarray(figures, dtype=np.float64))
        # Figures with the same id count as one sample.
        self._sample_ids = np.arange(len(figures))
        self._least_noise = _LEAST_NOISE
        distinct_days = sorted(set(days))
        if _FEWEST_DAYS <= len(distinct_days) < len(days):
            self._sample_ids = np.asarray(days)
            daily_medians = [np.median(self.logs[self._sample_ids == day]) for day in distinct_days]
            self._least_noise = max(_robust_noise(np.array(daily_medians)), _LEAST_NOISE)
        # An estimate that needs no levels. `noise` gives a better one once they are known.
        telling_logs = np.delete(self.logs, list(left_out))
        self.rough_noise = max(_robust_noise(telling_logs), self._least_noise)
        # Few figures often understate the noise, and to drop a sound one makes a false step look sure.
        deviations = _OUTLIER_DEVIATIONS * (1 + _FEW_FIGURES / len(figures))
        self._outlier_distance = deviations * self.rough_noise

    def without_lone_outliers(self) -> Indexes:
        """Return the indexes of the figures that are near the median of themselves and their neighbours."""
        logs = self.logs
        # An end has one neighbour, so the next but one stands in for the other.
        padded = np.concatenate([logs[2:3], logs, logs[-3:-2]])
        medians = np.median([padded[:-2], logs, padded[2:]], axis=0)
        is_near = np.abs(logs - medians) <= self._outlier_distance
        return [int(index) for index in np.flatnonzero(is_near)]

    def without_outliers(self, level: Indexes) -> Indexes:
        """Return the indexes of a level without those that lie far from its median, alone or not."""
        median = np.quantile(self.logs[level], 0.5, method="lower")
        return [index for index in level if abs(self.logs[index] - median) <= self._outlier_distance]

    def noise(self, levels: Sequence[Indexes]) -> tuple[float, int]:
        """Return the pooled standard deviation within these levels, and its degrees of freedom.

        The deviation has a floor. The degrees of freedom are capped where several figures share a day.
        """
        sum_of_squares = sum(len(level) * self.logs[level].var() for level in levels)
        freedom = sum(len(level) - 1 for level in levels)
        deviation = math.sqrt(sum_of_squares / freedom)
        all_indexes = list(chain.from_iterable(levels))
        freedom_of_days = max(self._sample_count(all_indexes) - len(levels), _LEAST_FREEDOM_OF_DAYS)
        return max(deviation, self._least_noise), min(freedom, freedom_of_days)

    def standard_error(self, before: Indexes, after: Indexes, noise: float) -> float:
        """Return the standard error of the difference between the means at two sets of indexes."""
        return noise * math.sqrt(1 / self._sample_count(before) + 1 / self._sample_count(after))

    def gap(
        self, levels: Sequence[Indexes], before: Indexes, after: Indexes, confidence: float = CONFIDENCE
    ) -> Gap:
        """Compare the figures at two sets of indexes. The scatter within `levels` measures the noise."""
        noise, freedom = self.noise(levels)
        return self.gap_under(noise, freedom, before, after, confidence)

    def gap_under(
        self, noise: float, freedom: int, before: Indexes, after: Indexes, confidence: float
    ) -> Gap:
        """Compare the figures at two sets of indexes, where the noise is known already."""
        standard_error = self.standard_error(before, after, noise)
        return Gap(
            before=math.exp(self.logs[before].mean()),
            after=math.exp(self.logs[after].mean()),
            half_width=student_half_width(standard_error, freedom, confidence),
        )

    def _sample_count(self, indexes: Indexes) -> int:
        return len(np.unique(self._sample_ids[indexes]))


def find_levels(
    figures: Sequence[float], p_limit: float, days: Sequence[int] = (), left_out: Collection[int] = ()
) -> Levels:
    """Split a series into levels, such that every step between them has a p-value within `p_limit`.

    ruptures proposes the steps. The least significant is then dropped, until all that are left pass.
    The figures at the indexes `left_out` are in no level, like lone outliers.
    """
    if len(figures) < 2 * _SHORTEST_LEVEL:
        return Levels(indexes=[list(range(len(figures)))], steps=[])
    points = Points(figures, days, left_out)
    kept = [index for index in points.without_lone_outliers() if index not in left_out]
    logs = points.logs[kept]
    # Level i is kept[edges[i] : edges[i + 1]], so step i lies at edges[i + 1].
    edges = _proposed_edges(logs, points.rough_noise)
    while True:
        _refine_edges(logs, edges)
        levels = [kept[start:stop] for start, stop in pairwise(edges)]
        steps = _test_steps(points, kept, levels, edges)
        p_values = [step.p_value for step in steps]
        if not steps or max(p_values) <= p_limit:
            return Levels(levels, steps)
        weakest = p_values.index(max(p_values))
        del edges[weakest + 1]


def _robust_noise(logs: Logs) -> float:
    """Estimate the standard deviation from neighbours, so that neither a step nor an outlier disturbs it."""
    distances = np.abs(np.diff(logs))
    return float(np.median(distances)) / _MEDIAN_NEIGHBOUR_DISTANCE


def _proposed_edges(logs: Logs, noise: float) -> list[int]:
    """Return the indexes at which levels may begin, followed by the length of `logs`."""
    if len(logs) < 2 * _SHORTEST_LEVEL:
        return [0, len(logs)]
    search = ruptures.BottomUp(model="l2", min_size=_SHORTEST_LEVEL, jump=1)
    level_ends = search.fit(logs).predict(pen=_PENALTY * noise**2)
    return [0, *level_ends]


def _refine_edges(logs: Logs, edges: list[int]) -> None:
    """Move each inner edge to where it fits best between its neighbours."""
    # ruptures joins pairs of figures, so its steps can be off by one.
    for index in range(1, len(edges) - 1):
        misfits = _misfits(logs, edges[index - 1], edges[index + 1])
        edges[index] = min(misfits, key=misfits.__getitem__)


def _misfits(logs: Logs, start: int, stop: int) -> dict[int, float]:
    """Try a single step at each index between `start` and `stop`.

    Return the misfit of each index: the sum of squares that a step there leaves, minus that of the best step.
    """
    centred = logs[start:stop] - logs[start:stop].mean()
    count = len(centred)
    counts_before = np.arange(_SHORTEST_LEVEL, count - _SHORTEST_LEVEL + 1)
    sums_before = np.cumsum(centred)[counts_before - 1]
    # How much of the sum of squares a step at each index takes away.
    gains = sums_before**2 * count / (counts_before * (count - counts_before))
    indexes = start + counts_before
    misfits = gains.max() - gains
    return dict(zip(indexes.tolist(), misfits.tolist(), strict=True))


def _test_steps(points: Points, kept: Indexes, levels: Sequence[Indexes], edges: Sequence[int]) -> list[Step]:
    """Run a t-test between each level and the next. `edges` are the levels' bounds as indexes into `kept`."""
    if len(levels) < 2:
        return []
    noise, freedom = points.noise(levels)
    # The p-values allow for every index where a step could lie with a shortest level on each side.
    possible_index_count = len(kept) - 2 * _SHORTEST_LEVEL + 1
    # Each further step is another chance to fit the noise.
    chances = possible_index_count * (len(levels) - 1) ** 2
    kept_logs = points.logs[kept]
    steps = []
    for index, (before, after) in enumerate(pairwise(levels)):
        gap = points.gap_under(noise, freedom, before, after, CONFIDENCE)
        t_value = abs(math.log(gap.after / gap.before)) / points.standard_error(before, after, noise)
        p_value = 2 * float(stdtr(freedom, -t_value)) * chances
        misfits = _misfits(kept_logs, edges[index], edges[index + 2])
        misfits_by_index = {kept[edge]: misfit / noise**2 for edge, misfit in misfits.items()}
        steps.append(Step(gap, p_value, misfits_by_index))
    return steps
