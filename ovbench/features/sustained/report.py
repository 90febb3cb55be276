"""What --duration adds to a report: two row keys, a finding, a sentence and the timeline."""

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
    Course,
    courses_of,
    slowdown_finding,
    without_abandoned_processes,
)
from ovbench.report.conditions import caption
from ovbench.report.overview import figure_cell
from ovbench.report.part import Cell, Part
from ovbench.report.statements import Rank, Statement
from ovbench.report.subject import MOST_NAMED, Subject
from ovbench.schema.record import Stored
from ovbench.schema.trial import Contention

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart

_METRICS = (
    Metric(
        "sustained_ratio",
        "Last speed over first",
        better="higher",
        digits=2,
        meaning="The decode speed of the last fifth of the trials, over that of the first fifth. "
        "Where it slowed, the first stretch ends there and the last begins there. "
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
_Counter = Callable[[Contention, float | None], float | None]
_COUNTERS: dict[Metric, _Counter] = {
    Metric("", "Clock of the fastest core", "MHz"): lambda read, _: read.cpu_mhz,
    Metric("", "CPU temperature", "°C"): lambda read, _: read.cpu_c,
    Metric("", "Processor power", "W"): lambda read, joules: joules and joules / read.wall_s,
    Metric("", "Other processes", "busy cores"): lambda read, _: read.other_cpu_s / read.wall_s,
}


def _analyse(analysed: Analysed, _: Stored) -> Analysed:
    analysed.derived["sustained"] = list(courses_of(analysed.rows))
    for row in analysed.rows:
        row.values |= dict.fromkeys(metric.key for metric in _METRICS)
    for course in _named(analysed).values():
        for row in course.rows:
            row.values |= {metric.key: getattr(course, metric.key) for metric in _METRICS}
    findings = (slowdown_finding(course, name) for name, course in _named(analysed).items())
    return analysed.with_more([], filter(None, findings))


def _named(analysed: Analysed) -> dict[str, Course]:
    name, named = case_namer(analysed.rows), {}
    for course in analysed.derived.get("sustained", ()):
        first = course.rows[0]
        alone = len(course.rows) == len(analysed.rows_of_case(first))
        named[name(first) + ("" if alone else f" ({first['workload']})")] = course
    return named


def _in_words(name: str, course: Course) -> str:
    last = course.moments[-1]
    span = f"{last.at_s + last.trial.wall_s:,.0f} s"
    ratio = course.sustained_ratio
    if ratio is None:
        return f"{name} made too few trials in {span} to show whether it holds its speed"
    ending = f"ended at {ratio:.0%} of its first speed"
    if course.slowdown:
        return f"{name} slowed after {course.slowdown_at_s:,.0f} s of {span}, and {ending}"
    if ratio < 1 - MARGIN:
        return f"{name} {ending} after {span}, though its trials scatter too much to show a slowdown"
    return f"{name} had no lasting slowdown in {span}, and {ending}"


def _worst_first(analysed: Analysed) -> list[tuple[str, Course]]:
    return sorted(_named(analysed).items(), key=lambda pair: pair[1].sustained_ratio or 1)


def _statements(subject: Subject) -> Iterator[Statement]:
    if courses := _worst_first(subject.analysed)[:MOST_NAMED]:
        clauses = [_in_words(name, course) for name, course in courses]
        yield Statement(
            Rank.ANSWER, f"{'; '.join(clauses)}.", title=clauses[0], question="Does it hold its speed?"
        )


def _overview_cells(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    """With --isolate a case has several courses, and the worst is shown."""
    worst = min(analysed.rows_of_case(summary.first), key=lambda row: row["sustained_ratio"] or math.inf)
    ratio = worst["sustained_ratio"]
    note = "Speed kept: the speed at the end, over that at the start."
    yield Cell("speed kept", f"{ratio:.0%}" if ratio else "-", {"sustained_ratio": ratio}, (note,))
    yield figure_cell(worst, "slowdown_at_s")._replace(heading="slows after s")


def _readings(course: Course, read: _Counter) -> Iterator[tuple[float, float]]:
    """A mean for each second, since CPU time is counted in ticks that can be as long as a trial."""
    for _, moments in itertools.groupby(course.moments, lambda moment: int(moment.at_s)):
        known = [
            (at_s, value, counters.wall_s)
            for at_s, _, trial, counters in moments
            if counters and counters.wall_s and (value := read(counters, trial.energy_j)) is not None
        ]
        if known:
            times, values, weights = zip(*known, strict=True)
            yield times[0], max(statistics.fmean(values, weights), 0)


def _charts(subject: Subject) -> Iterator[tuple[str, "Chart | None"]]:
    from ovbench.report.charts.timeline import Trace, timeline_chart

    if not (named := _named(subject.analysed)):
        return
    courses = list(enumerate(named.values()))
    speeds = [
        Trace(number, [(one.at_s, one.speed) for one in own.moments], list(filter(None, [own.slowdown_at_s])))
        for number, own in courses
    ]
    panels = [(metric_of("decode_tok_s"), speeds)]
    for metric, read in _COUNTERS.items():
        panels.append((metric, [Trace(number, list(_readings(own, read))) for number, own in courses]))
    note = "Each point of speed is one trial."
    note += " Each workload is scaled to the mean speed of all." * any(
        len(own.rows) > 1 for _, own in courses
    )
    title = next(_statements(subject)).title
    captions = [caption(subject.analysed), note]
    yield (
        "timeline",
        timeline_chart(title, captions, list(named), panels, "Seconds from the first measured trial"),
    )


PART = Part(
    metrics=_METRICS,
    narrow=without_abandoned_processes,
    analyse=_analyse,
    statements=_statements,
    overview=_overview_cells,
    charts=_charts,
)
