"""What `history` shows to the gate: every series, as it stands in the newest result that has it."""

import statistics
from collections.abc import Collection, Sequence
from datetime import datetime

from ovbench.analysis.comparison import Comparison
from ovbench.analysis.gate import Decision, Evidence, Gate
from ovbench.analysis.row_names import in_mode
from ovbench.analysis.steps import Places, Points
from ovbench.features.history.analysis import Trends, comparison_of
from ovbench.features.history.missing import Commands, unresolved_faults
from ovbench.features.history.results import History, Measurement, day_numbers, is_later_day
from ovbench.features.history.series import FEWEST_RESULTS, Series, Track

_FEWEST_DAYS = 4
# Of a flat history, over all its series together.
_FALSE_OUTLIERS = 0.01


def judge(
    gate: Gate, history: History, tracks: Sequence[Track], trends: Trends, retired: Collection[Track]
) -> Decision:
    commands = Commands(history.measurements)
    _show_unreadable(gate, history, commands)
    active = set()
    for track in tracks:
        if track not in retired:
            active.add(track)
            for measurement in unresolved_faults(track):
                gate.check_findings(measurement.faults, f"In {measurement.folder}: ")
        else:
            gate.pass_over(track.name, "it is retired", on_request=True)
    speeds = [series for series in trends.series if series.metric.headline and series.track in active]
    newest_time = max(history.results.values())
    for series in speeds:
        if folder := commands.newer_result_without(series):
            gate.miss(f"{_name(series)} {_scope(series)}", f"its command gave none in {folder}")
            continue
        *earlier, newest = (measurement.outputs[series.figure] for measurement in series.measurements)
        gate.check_output(f"{series.track.name} {_scope(series)}", earlier, newest)
        _show_speed(gate, series, trends, len(speeds), newest_time)
    return gate.decide(is_too_early=_is_young(speeds))


def tracks_called(name: str, tracks: Sequence[Track]) -> list[Track]:
    """Find cases by their own name, and only failing that by their label, their model or their host."""
    if exact := [track for track in tracks if name in (track.name, track.case)]:
        return exact
    return [
        track
        for track in tracks
        if name in (track.newest.case.label, track.newest.case.model.source, track.host)
    ]


def _is_young(speeds: Sequence[Series]) -> bool:
    """Tell a history that only needs more nights from one in which no series ever goes on."""
    times = sorted(measurement.time for series in speeds for measurement in series.measurements)
    if not times:
        return False
    return day_numbers(times)[-1] < _FEWEST_DAYS or any(series.days[-1] > 1 for series in speeds)


def _show_unreadable(gate: Gate, history: History, commands: Commands) -> None:
    """A result that cannot be read may be tonight's, unless its command has run again since."""
    for result in history.unreadable:
        series = f"figure from {result.folder}"
        if result.command and result.time and commands.has_run_since(result.command, result.time):
            gate.pass_over(series, "it cannot be read, and its command has run again", on_request=True)
        else:
            gate.miss(series, "it cannot be read")


def _show_speed(gate: Gate, series: Series, trends: Trends, series_count: int, newest_time: datetime) -> None:
    if len(series.measurements) < FEWEST_RESULTS:
        gate.pass_over(f"{_name(series)} {_scope(series)}", f"it has fewer than {FEWEST_RESULTS} results")
        return
    points = Points(series.values, series.days)
    last = series.measurements[-1]
    newest = [len(series.measurements) - 1]
    earlier = _earlier_levels(points, trends.levels[series].places, newest[0])
    earlier[-1] = _before_a_slow_run(series, earlier[-1], gate.limit)
    confidence = 1 - 2 * _FALSE_OUTLIERS / series_count
    alone = comparison_of(series, points.gap(earlier, earlier[-1], newest, confidence), confidence)
    evidence = [*_lasting_steps(series, points, trends), _evidence(series, alone, last, is_lasting=False)]
    # The first result may be far off by chance or because a step followed it, and nothing can tell which.
    starts = [] if 0 in earlier[0] else [[0]]
    against_each = [
        comparison_of(series, points.gap(earlier, places, newest)) for places in (*starts, *earlier)
    ]
    name = _name(series)
    if is_later_day(last.time, newest_time):
        name += f" (as of {last.time:%Y-%m-%d})"
    gate.check_speed(name, evidence, max(against_each, key=lambda comparison: comparison.loss))


def _earlier_levels(points: Points, levels: Sequence[Places], newest: int) -> list[Places]:
    """Give the levels without the newest result, and without slow nights that would pass for noise."""
    earlier = []
    for places in levels:
        if before := [at for at in places if at != newest]:
            earlier.append(points.typical_of(before))
    if all(len(places) == 1 for places in earlier):
        # Too few are left to tell the noise.
        return [list(range(newest))]
    return earlier


def _before_a_slow_run(series: Series, level: Places, limit: float) -> Places:
    """Leave out slow results at the end of a level. A regression that grows is no noise."""
    values = series.values
    while len(level) >= FEWEST_RESULTS:
        *before, last = level
        if series.metric.loss(values[last] / statistics.median(values[at] for at in before)) <= limit:
            break
        level = before
    return level


def _lasting_steps(series: Series, points: Points, trends: Trends) -> list[Evidence]:
    """Set the newest level against each earlier one, so that small steps add up. The worst comes first."""
    levels = trends.levels[series].places
    evidence = []
    for places, change in zip(levels, trends.changes_of[series], strict=False):
        comparison = comparison_of(series, points.gap(levels, places, levels[-1]))
        evidence.append(_evidence(series, comparison, change.first, is_lasting=True))
    return sorted(evidence, key=lambda piece: piece.comparison.loss, reverse=True)


def _evidence(series: Series, comparison: Comparison, first: Measurement, *, is_lasting: bool) -> Evidence:
    when = f"since {first.folder}" if is_lasting else f"in its newest result alone, {first.folder}"
    newest = series.measurements[-1]
    remark = f"The machine was noisy in {newest.folder} ({', '.join(newest.noise)})." if newest.noise else ""
    return Evidence(
        f"{_scope(series)} {when}",
        comparison,
        needs_proof=not is_lasting,
        details=series.keys | {"first_result": str(first.folder), "lasting": is_lasting},
        remark=remark,
    )


def _name(series: Series) -> str:
    assert series.metric.headline
    return f"{series.metric.headline.word} of {series.track.name}"


def _scope(series: Series) -> str:
    return f'for "{series.workload}"{in_mode(series.mode)}'
