"""Find the lasting steps (change points) in all series of a history together.

A series is one figure of one case over time, and a track holds all series of one case on one machine. A step
parts two levels, which are stretches of steady values. For each index at which a step may have begun, its
`misfits` say how much worse that index fits the values than the best one, in units of the noise's variance.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from scipy.stats import false_discovery_control

from ovbench.analysis.change_points import Gap, Levels, Step, find_levels
from ovbench.analysis.comparison import Comparison
from ovbench.analysis.differences import Differences, differing_facts
from ovbench.analysis.statistics import CONFIDENCE
from ovbench.features.history.results import Measurement
from ovbench.features.history.series import Series, Track

# The chance of a false step in a flat history, over all its series together. Added to the rate of false
# outliers in gate.py, this keeps false alarms under 1 in 20.
_FALSE_STEP_RATE = 0.025
# A start with this misfit is exp(6 / 2) = 20 times less likely than the best one.
_UNLIKELY_MISFIT = 6.0
# A slow level needs this many results if the machine was noisy in one of them.
_SHORTEST_NOISY_LEVEL = 3
_SeriesStep = tuple[Series, Step]


@dataclass(frozen=True)
class Change:
    """A lasting step in one series."""

    series: Series
    comparison: Comparison
    """The level after the step, compared with the level before it."""
    index: int
    """The index in the series of the first measurement after the step."""

    @property
    def first(self) -> Measurement:
        """The first measurement after the step."""
        return self.series.measurements[self.index]

    @property
    def differences(self) -> Differences:
        """The recorded facts, such as versions, that differ between the measurements around the step."""
        return _differences_at(self.series, self.index)


class Trends:
    """The levels of each series of a history, and the changes between them."""

    def __init__(self, all_series: Sequence[Series]) -> None:
        self.series = all_series
        self.levels = dict(zip(all_series, _find_all_levels(all_series), strict=True))

        steps_by_track: dict[Track, list[_SeriesStep]] = defaultdict(list)
        for series, levels in self.levels.items():
            steps_by_track[series.track] += [(series, step) for step in levels.steps]

        self.changes_of: dict[Series, list[Change]] = defaultdict(list)
        changes = []
        for track_steps in steps_by_track.values():
            for series, step in track_steps:
                index = _choose_start(series, step, track_steps)
                change = Change(series, comparison_of(series, step.gap), index)
                self.changes_of[series].append(change)
                changes.append(change)
        self.changes = sorted(changes, key=lambda change: change.first.time)


def comparison_of(series: Series, gap: Gap, confidence: float = CONFIDENCE) -> Comparison:
    """Express the gap between two stretches of a series as a comparison, with the earlier stretch as A."""
    return Comparison(series.metric, gap.before, gap.after, gap.half_width, confidence)


def _find_all_levels(all_series: Sequence[Series]) -> list[Levels]:
    """Find the levels of each series, and control the false discovery rate as Benjamini and Hochberg do.

    The more series there are, and the fewer of them have a step, the surer a step must be.
    """
    if not all_series:
        return []
    proposals = [_lasting_levels(series, _FALSE_STEP_RATE) for series in all_series]
    p_values = [_smallest_p_value(levels) for levels in proposals]
    discoveries = [p_value for p_value in false_discovery_control(p_values) if p_value <= _FALSE_STEP_RATE]
    p_limit = _FALSE_STEP_RATE * len(discoveries) / len(all_series)
    all_levels = []
    for series, levels in zip(all_series, proposals, strict=True):
        if any(step.p_value > p_limit for step in levels.steps):
            all_levels.append(_lasting_levels(series, p_limit))
        else:
            all_levels.append(levels)
    return all_levels


def _lasting_levels(series: Series, p_limit: float) -> Levels:
    """Find the levels of one series, without those that a noisy machine may have made."""
    left_out = _noisy_dips(series)
    while True:
        levels = find_levels(series.values, p_limit, series.days, left_out)
        doubtful = _doubtful_indexes(series, levels)
        if not doubtful:
            return levels
        left_out.update(doubtful)


def _noisy_dips(series: Series) -> set[int]:
    """Return the noisy results that are slower than both their neighbours, which were not noisy.

    In a short series, one of them would raise the estimate of the noise enough to hide itself and a step.
    """
    if not series.metric.headline:
        return set()
    sign = 1 if series.metric.better == "higher" else -1
    merits = [sign * value for value in series.values]
    are_noisy = [bool(measurement.noise) for measurement in series.measurements]
    dips = set()
    for index in range(1, len(merits) - 1):
        is_lone = are_noisy[index] and not are_noisy[index - 1] and not are_noisy[index + 1]
        if is_lone and merits[index] < min(merits[index - 1], merits[index + 1]):
            dips.add(index)
    return dips


def _doubtful_indexes(series: Series, levels: Levels) -> list[int]:
    """Return the results of each short level that is slower than its neighbours and has a noisy result.

    Without that result it is one slow night. A longer level counts, noisy or not, since some machines are
    noisy every night. Noise makes nothing faster, and changes neither memory nor scores.
    """
    if not series.metric.headline or not levels.steps:
        return []
    losses = [comparison_of(series, step.gap).loss for step in levels.steps]
    doubtful = []
    for number, level in enumerate(levels.indexes):
        is_slower_than_previous = number == 0 or losses[number - 1] > 0
        is_slower_than_next = number == len(losses) or losses[number] < 0
        is_noisy = any(series.measurements[index].noise for index in level)
        is_short = len(level) < _SHORTEST_NOISY_LEVEL
        if is_short and is_noisy and is_slower_than_previous and is_slower_than_next:
            doubtful += level
    return doubtful


def _smallest_p_value(levels: Levels) -> float:
    return min((step.p_value for step in levels.steps), default=1.0)


def _choose_start(series: Series, step: Step, track_steps: Sequence[_SeriesStep]) -> int:
    """Choose the index at which a step began, among those that fit the values.

    Prefer one at which the case's other figures step too, and at which some recorded fact changed.
    `track_steps` are the steps of all series of the case, including this one.
    """
    likely_times = _misfits_by_likely_time(series, step).keys()
    overlapping_steps = []
    for other_series, other_step in track_steps:
        misfits = _misfits_by_likely_time(other_series, other_step)
        if misfits.keys() & likely_times:
            overlapping_steps.append(misfits)

    def joint_misfit(index: int) -> float:
        time = series.measurements[index].time
        mean_misfit = statistics.fmean(misfits.get(time, _UNLIKELY_MISFIT) for misfits in overlapping_steps)
        # A change in the warnings alone is not counted as an explanation.
        is_unexplained = _differences_at(series, index).keys() <= {"warnings"}
        if is_unexplained:
            return mean_misfit + _UNLIKELY_MISFIT
        return mean_misfit

    return min(_likely_starts(step), key=joint_misfit)


def _likely_starts(step: Step) -> list[int]:
    """Return the indexes at which a step may well have begun."""
    return [index for index, misfit in step.misfits.items() if misfit <= _UNLIKELY_MISFIT]


def _misfits_by_likely_time(series: Series, step: Step) -> dict[datetime, float]:
    """Return the misfit of each likely start by its time, which unlike its index holds across series."""
    return {series.measurements[index].time: step.misfits[index] for index in _likely_starts(step)}


def _differences_at(series: Series, index: int) -> Differences:
    """Return the facts in which a measurement differs from the one before it."""
    return differing_facts(series.measurements[index - 1].facts, series.measurements[index].facts)
