"""The lasting steps of all series together."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from scipy.stats import false_discovery_control

from ovbench.analysis.comparison import Comparison
from ovbench.analysis.differences import Differences, differing
from ovbench.analysis.statistics import CONFIDENCE
from ovbench.analysis.steps import Gap, Levels, Step, find_levels
from ovbench.features.history.results import Measurement
from ovbench.features.history.series import Series, Track

# Of a flat history, over all its series together. With the gate's outliers, that stays under 1 in 20.
_FALSE_STEPS = 0.025
# In variances: a place that fits so much worse than the best is 20 times less likely.
_UNLIKELY = 6.0
_Steps = Sequence[tuple[Series, Step]]


@dataclass(frozen=True)
class Change:
    series: Series
    comparison: Comparison
    """Compares the level after the step with the level before it."""
    at: int
    """The place of the first measurement that has it."""

    @property
    def first(self) -> Measurement:
        return self.series.measurements[self.at]

    @property
    def differences(self) -> Differences:
        return _differences(self.series, self.at)


class Trends:
    def __init__(self, series: Sequence[Series]) -> None:
        self.series = series
        self.levels = dict(zip(series, _levels_of(series), strict=True))
        steps_by_track: dict[Track, list[tuple[Series, Step]]] = defaultdict(list)
        for stepping, levels in self.levels.items():
            steps_by_track[stepping.track] += [(stepping, step) for step in levels.steps]
        self.changes_of: dict[Series, list[Change]] = defaultdict(list)
        for siblings in steps_by_track.values():
            for stepping, step in siblings:
                change = Change(stepping, comparison_of(stepping, step.gap), _place(stepping, step, siblings))
                self.changes_of[stepping].append(change)
        changes = [change for of_series in self.changes_of.values() for change in of_series]
        self.changes = sorted(changes, key=lambda change: change.first.time)


def comparison_of(series: Series, gap: Gap, confidence: float = CONFIDENCE) -> Comparison:
    return Comparison(series.metric, gap.before, gap.after, gap.reach, confidence)


def _levels_of(all_series: Sequence[Series]) -> list[Levels]:
    """Benjamini and Hochberg: the more series there are, and the fewer have a step, the surer it must be."""
    if not all_series:
        return []
    proposed = [find_levels(series.values, _FALSE_STEPS, series.days) for series in all_series]
    p_values = [min((step.p_value for step in levels.steps), default=1.0) for levels in proposed]
    stepping = sum(false_discovery_control(p_values) <= _FALSE_STEPS)
    limit = _FALSE_STEPS * stepping / len(all_series)
    found = []
    for series, levels in zip(all_series, proposed, strict=True):
        has_weak_step = any(step.p_value > limit for step in levels.steps)
        found.append(find_levels(series.values, limit, series.days) if has_weak_step else levels)
    return found


def _place(series: Series, step: Step, siblings: _Steps) -> int:
    """Choose the result at which a step began.

    Several may fit. It prefers one at which the case's other figures step too, and something changed.
    """
    times = _likely_times(series, step).keys()
    alike = [likely for sibling in siblings if (likely := _likely_times(*sibling)).keys() & times]

    def misfit(at: int) -> float:
        together = statistics.fmean(likely.get(series.measurements[at].time, _UNLIKELY) for likely in alike)
        is_unexplained = _differences(series, at).keys() <= {"warnings"}
        return together + _UNLIKELY if is_unexplained else together

    return min((at for at, alone in step.misfits.items() if alone <= _UNLIKELY), key=misfit)


def _likely_times(series: Series, step: Step) -> dict[datetime, float]:
    return {
        series.measurements[at].time: misfit for at, misfit in step.misfits.items() if misfit <= _UNLIKELY
    }


def _differences(series: Series, at: int) -> Differences:
    return differing(series.measurements[at - 1].facts, series.measurements[at].facts)
