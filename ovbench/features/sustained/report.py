"""Add to the report of a run with --duration: two keys of the rows, a finding, a sentence and a chart.

A `Timeline` holds the trials of one process as `moments`: each has its time, its decode speed, and the
machine's counters around it. Its `sustained_ratio` is its last speed over its first.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.comparison import MARGIN
from ovbench.analysis.metrics import Metric
from ovbench.analysis.row_names import case_namer
from ovbench.features.sustained.analysis import (
    Timeline,
    slowdown_finding,
    timelines_of,
    without_abandoned_processes,
)
from ovbench.report.conditions import caption
from ovbench.report.overview import figure_cell
from ovbench.report.part import Cell, Part
from ovbench.report.statements import Rank, Statement
from ovbench.report.subject import MOST_NAMED, Subject
from ovbench.schema.record import Stored
from ovbench.schema.trial import Contention, Trial

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart

_METRICS = (
    Metric(
        "sustained_ratio",
        "Last speed over first",
        better="higher",
        digits=2,
        meaning="The decode speed of the last fifth of the trials, over that of the first fifth. "
        "After a slowdown, the first fifth holds only trials before it, and the last only trials after it. "
        "Null unless each workload ran twice.",
    ),
    Metric(
        "slowdown_at_s",
        "Slowdown after",
        "s",
        "higher",
        meaning="From the first measured trial to the first step after which decode speed stays over 5% "
        "lower. Null where there is none.",
    ),
)
_ReadCounter = Callable[[Contention, Trial], float | None]
"""A function that gives one value from a trial and its counters, or None if that was not measured."""


def _power_w(counters: Contention, trial: Trial) -> float | None:
    return None if trial.energy_j is None else trial.energy_j / counters.wall_s


_COUNTER_PANELS: dict[Metric, _ReadCounter] = {
    Metric("", "Clock of the fastest core", "MHz"): lambda counters, _: counters.cpu_mhz,
    Metric("", "CPU temperature", "°C"): lambda counters, _: counters.cpu_c,
    Metric("", "Processor power", "W"): _power_w,
    Metric("", "Other processes", "busy cores"): lambda counters, _: counters.other_cpu_s / counters.wall_s,
}
"""The chart's panels below the speed. Their metrics only give a title and a unit, and are in no row."""


def _analyse(analysed: Analysed, _: Stored) -> Analysed:
    """Keep the timelines in `analysed.derived`, give the rows their figures, and add the findings."""
    analysed.derived["sustained"] = list(timelines_of(analysed.rows))
    for row in analysed.rows:
        row.values |= {"sustained_ratio": None, "slowdown_at_s": None}
    findings = []
    for name, timeline in _timelines_by_name(analysed).items():
        figures = {"sustained_ratio": timeline.sustained_ratio, "slowdown_at_s": timeline.slowdown_at_s}
        for row in timeline.rows:
            row.values |= figures
        if finding := slowdown_finding(timeline, name):
            findings.append(finding)
    return analysed.with_more([], findings)


def _timelines_by_name(analysed: Analysed) -> dict[str, Timeline]:
    """Name each timeline after its case. Add its first workload if it has only some of the case's rows."""
    name_case = case_namer(analysed.rows)
    timelines = {}
    for timeline in analysed.derived.get("sustained", ()):
        first_row = timeline.rows[0]
        name = name_case(first_row)
        if len(timeline.rows) != len(analysed.rows_of_case(first_row)):
            name += f" ({first_row['workload']})"
        timelines[name] = timeline
    return timelines


def _describe(name: str, timeline: Timeline) -> str:
    """Say in one clause whether a process held its speed."""
    last = timeline.moments[-1]
    span = f"{last.at_s + last.trial.wall_s:,.0f} s"
    ratio = timeline.sustained_ratio
    if ratio is None:
        return f"{name} made too few trials in {span} to show whether it holds its speed"
    ending = f"ended at {ratio:.0%} of its first speed"
    if timeline.slowdown_at_s is not None:
        return f"{name} slowed after {timeline.slowdown_at_s:,.0f} s of {span}, and {ending}"
    if ratio < 1 - MARGIN:
        return f"{name} {ending} after {span}, though its trials scatter too much to show a slowdown"
    return f"{name} had no lasting slowdown in {span}, and {ending}"


def _statements(subject: Subject) -> Iterator[Statement]:
    """Yield one sentence for the conclusion, about the few timelines that kept the least of their speed."""
    timelines = _timelines_by_name(subject.analysed)
    if not timelines:
        return
    worst_first = sorted(timelines, key=lambda name: timelines[name].sustained_ratio or 1)
    clauses = [_describe(name, timelines[name]) for name in worst_first[:MOST_NAMED]]
    sentence = "; ".join(clauses) + "."
    yield Statement(Rank.ANSWER, sentence, title=clauses[0], question="Does it hold its speed?")


def _overview_cells(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    """Add two cells to a case's line of the overview. With --isolate, they are of its worst process."""
    case_rows = analysed.rows_of_case(summary.first)
    worst_row = min(case_rows, key=lambda row: row["sustained_ratio"] or math.inf)
    ratio = worst_row["sustained_ratio"]
    text = f"{ratio:.0%}" if ratio else "-"
    note = "Speed kept: the speed at the end, over that at the start."
    yield Cell("speed kept", text, {"sustained_ratio": ratio}, (note,))
    slowdown_cell = figure_cell(worst_row, "slowdown_at_s")
    yield slowdown_cell._replace(heading="slows after s")


def _counter_points(timeline: Timeline, read_counter: _ReadCounter) -> list[tuple[float, float]]:
    """Return the time and the mean value of one counter for each second, weighted by the trials' lengths.

    The value of a single trial is too rough, since CPU time is counted in ticks that can last a whole trial.
    """
    points = []
    for _, moments in itertools.groupby(timeline.moments, key=lambda moment: int(moment.at_s)):
        times_s = []
        values = []
        weights = []
        for moment in moments:
            if not moment.counters or not moment.counters.wall_s:
                continue
            value = read_counter(moment.counters, moment.trial)
            if value is not None:
                times_s.append(moment.at_s)
                values.append(value)
                weights.append(moment.counters.wall_s)
        if values:
            mean = statistics.fmean(values, weights)
            # The CPU time of other processes is a difference of two counters, and can come out below 0.
            points.append((times_s[0], max(mean, 0)))
    return points


def _charts(subject: Subject) -> Iterator[tuple[str, "Chart | None"]]:
    """Yield a file name and a chart of the speed and the counters over time, with a line for each process."""
    from ovbench.report.charts.timeline import Trace, timeline_chart

    timelines_by_name = _timelines_by_name(subject.analysed)
    if not timelines_by_name:
        return
    timelines = list(timelines_by_name.values())

    speed_traces = []
    for index, timeline in enumerate(timelines):
        points = [(moment.at_s, moment.speed) for moment in timeline.moments]
        steps = [timeline.slowdown_at_s] if timeline.slowdown_at_s else []
        speed_traces.append(Trace(index, points, steps))
    panels = [(metric_of("decode_tok_s"), speed_traces)]
    for metric, read_counter in _COUNTER_PANELS.items():
        traces = []
        for index, timeline in enumerate(timelines):
            traces.append(Trace(index, _counter_points(timeline, read_counter)))
        panels.append((metric, traces))

    note = "Each point of speed is one trial."
    if any(len(timeline.rows) > 1 for timeline in timelines):
        note += " Each workload is scaled to the mean speed of all."
    title = next(_statements(subject)).title
    captions = [caption(subject.analysed), note]
    names = list(timelines_by_name)
    yield "timeline", timeline_chart(title, captions, names, panels, "Seconds from the first measured trial")


PART = Part(
    metrics=_METRICS,
    narrow=without_abandoned_processes,
    analyse=_analyse,
    statements=_statements,
    overview=_overview_cells,
    charts=_charts,
)
