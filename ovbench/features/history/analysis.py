"""The steps of all series together, and whether the newest results are slower than allowed."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise

from scipy.stats import false_discovery_control

from ovbench.analysis.differences import Differences, differing
from ovbench.analysis.metrics import metric_of
from ovbench.analysis.steps import Levels, Step, chance_of_last, find_levels
from ovbench.features.history.series import SPEEDS, Measurement, Series
from ovbench.schema.base import Frozen
from ovbench.schema.plan import Share

# Of a flat history, over all its series together. The two stay under 1 in 20.
_FALSE_STEPS, _FALSE_OUTLIERS = 0.025, 0.01
# In variances: a place that fits so much worse than the best is 20 times less likely.
_UNLIKELY = 6.0


class Gate(Frozen):
    fail_slower: Share | None = None


@dataclass(frozen=True)
class Change:
    series: Series
    step: Step
    at: int
    """The place of the first point that has it."""

    @property
    def first(self) -> Measurement:
        return self.series.points[self.at].of

    @property
    def differences(self) -> Differences:
        return _differences(self.series, self.at)


@dataclass(frozen=True)
class Slowdown:
    series: Series
    ratio: float
    first: Measurement
    is_lasting: bool


class Trends:
    def __init__(self, series: Sequence[Series]) -> None:
        self.series = series
        self._levels = _levels_of(series)
        siblings: dict[tuple[str, str], list[tuple[Series, Step]]] = defaultdict(list)
        for one, levels in zip(series, self._levels, strict=True):
            siblings[one.host, one.case] += [(one, step) for step in levels.steps]
        changes = (Change(*pair, _place(*pair, own)) for own in siblings.values() for pair in own)
        self.changes = sorted(changes, key=lambda change: change.first.time)

    def slowdowns(self, limit: float) -> Iterator[Slowdown]:
        """Against the fastest earlier level, so that small steps add up."""
        newest = max((one.points[-1].of.time for one in self.series), default=datetime.min)
        judged = [
            (one, levels)
            for one, levels in zip(self.series, self._levels, strict=True)
            if one.metric in SPEEDS and _goes_on(one, newest)
        ]
        for one, levels in judged:
            ratio, worst = 1.0, None
            for change in (change for change in reversed(self.changes) if change.series is one):
                ratio *= change.step.ratio
                if loss(one, ratio) > (loss(one, worst.ratio) if worst else limit):
                    worst = Slowdown(one, ratio, change.first, True)
            alone = chance_of_last([point.value for point in one.points], levels.places)
            if worst:
                yield worst
            elif alone and loss(one, alone[0]) > limit and alone[1] < _FALSE_OUTLIERS / len(judged):
                yield Slowdown(one, alone[0], one.points[-1].of, False)


def loss(series: Series, ratio: float) -> float:
    return metric_of(series.metric).loss(ratio)


def _levels_of(series: Sequence[Series]) -> list[Levels]:
    """Benjamini and Hochberg: the more series there are, and the fewer have a step, the surer it must be."""
    figures = [[point.value for point in one.points] for one in series]
    found = [find_levels(own, _FALSE_STEPS) for own in figures]
    p_values = [min((step.p_value for step in levels.steps), default=1.0) for levels in found]
    stepping = sum(false_discovery_control(p_values) <= _FALSE_STEPS) if series else 0
    limit = _FALSE_STEPS * stepping / max(len(series), 1)
    return [
        find_levels(own, limit) if any(step.p_value > limit for step in levels.steps) else levels
        for own, levels in zip(figures, found, strict=True)
    ]


def _place(series: Series, step: Step, siblings: Sequence[tuple[Series, Step]]) -> int:
    """Of the places that fit, the one that the case's other steps support, and where something changed."""
    own = _likely(series, step)
    alike = [likely for pair in siblings if (likely := _likely(*pair)).keys() & own.keys()]

    def misfit(at: int) -> float:
        together = statistics.fmean(one.get(series.points[at].of.time, _UNLIKELY) for one in alike)
        return together + _UNLIKELY * (_differences(series, at).keys() <= {"warnings"})

    return min((at for at, own_misfit in step.misfits.items() if own_misfit <= _UNLIKELY), key=misfit)


def _likely(series: Series, step: Step) -> dict[datetime, float]:
    return {series.points[at].of.time: misfit for at, misfit in step.misfits.items() if misfit <= _UNLIKELY}


def _differences(series: Series, at: int) -> Differences:
    return differing(series.points[at - 1].of.facts, series.points[at].of.facts)


def _goes_on(series: Series, newest: datetime) -> bool:
    """A case that has missed two of its usual turns is no longer run, and must not fail every night."""
    gaps = sorted(later.of.time - earlier.of.time for earlier, later in pairwise(series.points))
    return newest - series.points[-1].of.time <= 2 * (gaps[len(gaps) // 2] if gaps else timedelta())
