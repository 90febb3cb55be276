"""Put each series of a history before the gate, as it stands in the newest result that has it.

The gate (`analysis/gate.py`) collects what it is told. `check_...` judges something, `fail_missing` fails it
for a figure that is lacking, and `skip` notes what cannot be judged.

A track is one case on one machine over time, and a series is one figure of a track. A level is a stretch of
steady values, given as `Indexes`: a list of indexes in the series. `points.gap(levels, before, after)`
compares the values at two such lists, and takes the noise from the scatter within `levels`.
"""

import statistics
from collections.abc import Collection, Sequence
from datetime import datetime

from ovbench.analysis.change_points import Indexes, Points
from ovbench.analysis.comparison import Comparison
from ovbench.analysis.gate import Decision, Evidence, Gate
from ovbench.analysis.row_names import in_mode
from ovbench.features.history.analysis import Trends, comparison_of
from ovbench.features.history.missing import Commands, unresolved_faults
from ovbench.features.history.results import History, Measurement, day_numbers, is_later_day
from ovbench.features.history.series import FEWEST_RESULTS, Series, Track

# A history of fewer days than this does not fail the gate just because nothing in it can be judged.
_FEWEST_DAYS = 4
# The chance that a newest result counts as slow in a flat history, over all its series together.
_FALSE_OUTLIER_RATE = 0.01


def judge(
    gate: Gate, history: History, tracks: Sequence[Track], trends: Trends, retired: Collection[Track]
) -> Decision:
    """Tell the gate about the failures, outputs and speeds of the tracks in use, and return its decision."""
    commands = Commands(history.measurements)
    _check_unreadable_results(gate, history, commands)
    for track in tracks:
        if track in retired:
            gate.skip(track.name, "it is retired", on_request=True)
            continue
        for measurement in unresolved_faults(track):
            gate.check_findings(measurement.faults, f"In {measurement.folder}: ")

    # Only the main speed metrics have a headline. Memory and scores are not gated.
    speeds = [series for series in trends.series if series.metric.headline and series.track not in retired]
    newest_time = max(history.results.values())
    for series in speeds:
        scope = _scope(series)
        if folder := commands.newer_result_without(series):
            gate.fail_missing(f"{_name(series)} {scope}", f"its command gave none in {folder}")
            continue
        outputs = [measurement.outputs[series.figure] for measurement in series.measurements]
        gate.check_output(f"{series.track.name} {scope}", outputs[:-1], outputs[-1])
        _check_speed(gate, series, trends, len(speeds), newest_time)
    return gate.decide(is_too_early=_is_young(speeds))


def tracks_called(name: str, tracks: Sequence[Track]) -> list[Track]:
    """Find tracks by their own name, and only failing that by their label, their model or their host."""
    matches = [track for track in tracks if name in (track.name, track.case)]
    if matches:
        return matches
    for track in tracks:
        case = track.newest.case
        if name in (case.label, case.model.source, track.host):
            matches.append(track)
    return matches


def _is_young(speeds: Sequence[Series]) -> bool:
    """Tell whether a history in which nothing can be judged only needs more nights.

    That is so if it spans just a few days, or if some series has reached a second day. Otherwise each series
    ends after one day and more nights will not help, as when the model's path changes every night.
    """
    times = []
    for series in speeds:
        times += [measurement.time for measurement in series.measurements]
    if not times:
        return False
    day_count = day_numbers(sorted(times))[-1]
    return day_count < _FEWEST_DAYS or any(series.days[-1] > 1 for series in speeds)


def _check_unreadable_results(gate: Gate, history: History, commands: Commands) -> None:
    """Fail the gate for an unreadable result, which may be tonight's, unless its command has run again."""
    for result in history.unreadable:
        name = f"figure from {result.folder}"
        if result.command and result.time and commands.has_run_since(result.command, result.time):
            gate.skip(name, "it cannot be read, and its command has run again", on_request=True)
        else:
            gate.fail_missing(name, "it cannot be read")


def _check_speed(
    gate: Gate, series: Series, trends: Trends, series_count: int, newest_time: datetime
) -> None:
    """Have the gate judge one series, by its lasting steps and by its newest result alone.

    `series_count` is the number of gated series, and `newest_time` the start of the history's newest result.
    """
    if len(series.measurements) < FEWEST_RESULTS:
        gate.skip(f"{_name(series)} {_scope(series)}", f"it has fewer than {FEWEST_RESULTS} results")
        return
    points = Points(series.values, series.days)
    newest = series.measurements[-1]
    newest_index = len(series.measurements) - 1
    earlier_levels = _earlier_levels(points, trends.levels[series].indexes, newest_index)
    earlier_levels[-1] = _without_slow_tail(series, earlier_levels[-1], gate.limit)

    # Only one side of the interval can fail the gate, hence the 2.
    confidence = 1 - 2 * _FALSE_OUTLIER_RATE / series_count
    newest_gap = points.gap(earlier_levels, earlier_levels[-1], [newest_index], confidence)
    newest_alone = comparison_of(series, newest_gap, confidence)
    evidence = _lasting_step_evidence(series, points, trends)
    evidence.append(_evidence(series, newest_alone, newest, is_lasting=False))

    name = _name(series)
    if is_later_day(newest.time, newest_time):
        name += f" (as of {newest.time:%Y-%m-%d})"
    gate.check_speed(name, evidence, _worst_comparison(series, points, earlier_levels, newest_index))


def _earlier_levels(points: Points, levels: Sequence[Indexes], newest_index: int) -> list[Indexes]:
    """Return the levels without the newest result, and without outliers, which would inflate the noise."""
    earlier_levels = []
    for level in levels:
        indexes = [index for index in level if index != newest_index]
        if indexes:
            earlier_levels.append(points.without_outliers(indexes))
    if all(len(level) == 1 for level in earlier_levels):
        # Too few are left to tell the noise, so all earlier results count as one level.
        return [list(range(newest_index))]
    return earlier_levels


def _without_slow_tail(series: Series, level: Indexes, limit: float) -> Indexes:
    """Drop the last results of a level while they are slower than the rest by more than `limit`.

    A regression that grows from night to night would otherwise be taken for noise.
    """
    values = series.values
    while len(level) >= FEWEST_RESULTS:
        *other_indexes, last_index = level
        usual_value = statistics.median(values[index] for index in other_indexes)
        if series.metric.loss(values[last_index] / usual_value) <= limit:
            break
        level = other_indexes
    return level


def _worst_comparison(
    series: Series, points: Points, earlier_levels: Sequence[Indexes], newest_index: int
) -> Comparison:
    """Compare the newest result with each earlier level, and return the comparison with the largest loss."""
    baselines = list(earlier_levels)
    if 0 not in earlier_levels[0]:
        # The first result may be far off by chance or because a step followed it, and nothing can tell which.
        baselines.insert(0, [0])
    comparisons = []
    for baseline in baselines:
        gap = points.gap(earlier_levels, baseline, [newest_index])
        comparisons.append(comparison_of(series, gap))
    return max(comparisons, key=lambda comparison: comparison.loss)


def _lasting_step_evidence(series: Series, points: Points, trends: Trends) -> list[Evidence]:
    """Set the newest level against each earlier one, so that small steps add up. The worst comes first."""
    levels = trends.levels[series].indexes
    evidence = []
    # Each level but the newest has the change that ended it.
    for level, change in zip(levels, trends.changes_of[series], strict=False):
        comparison = comparison_of(series, points.gap(levels, level, levels[-1]))
        evidence.append(_evidence(series, comparison, change.first, is_lasting=True))
    return sorted(evidence, key=lambda piece: piece.comparison.loss, reverse=True)


def _evidence(series: Series, comparison: Comparison, first: Measurement, *, is_lasting: bool) -> Evidence:
    """Describe a possible slowdown for the gate. `first` is the first measurement that shows it.

    A lasting step has been tested already. A single result counts only if its interval shows a slowdown.
    """
    when = f"since {first.folder}" if is_lasting else f"in its newest result alone, {first.folder}"
    newest = series.measurements[-1]
    remark = ""
    if newest.noise:
        remark = f"The machine was noisy in {newest.folder} ({', '.join(newest.noise)})."
    details = series.json_identity | {"first_result": str(first.folder), "lasting": is_lasting}
    return Evidence(
        f"{_scope(series)} {when}", comparison, needs_proof=not is_lasting, details=details, remark=remark
    )


def _name(series: Series) -> str:
    """Name a series by its metric and its track, such as "decode speed of CASE on HOST"."""
    assert series.metric.headline
    return f"{series.metric.headline.word} of {series.track.name}"


def _scope(series: Series) -> str:
    """Name the workload of a series, in words that follow its name."""
    return f'for "{series.workload}"{in_mode(series.mode)}'
