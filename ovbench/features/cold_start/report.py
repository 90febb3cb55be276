"""Add cold starts to a report: a sentence that compares two, a column of the overview, and a chart.

A cold start is the wait from starting a process to its first token. A `Subject` is what a report is about. It
has a `CaseSummary` for each case, whose `lead` is the row that stands for the case, and its `contenders` are
the cases that did the shared work without an error.
"""

import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.comparison import compare_rows
from ovbench.analysis.metrics import cold_start_parts_s
from ovbench.report.conditions import caption
from ovbench.report.overview import figure_cell
from ovbench.report.part import Cell, Part
from ovbench.report.statements import Rank, Statement
from ovbench.report.subject import Subject
from ovbench.schema.finding import bends_timings

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart

_COLD_START = "cold_start_s"
_LOAD = "load_s"
_PART_NAMES = ("imports", "load", "first request")


def _statements(subject: Subject) -> Iterator[Statement]:
    """Compare the case that starts soonest with the soonest one that has another compile cache setting.

    Yield nothing if all cases have the same setting.
    """
    # A result in the old storage format 1 has only the load time.
    has_cold_starts = any(summary.lead[_COLD_START] for summary in subject.contenders)
    key = _COLD_START if has_cold_starts else _LOAD
    summaries = [summary for summary in subject.contenders if summary.lead[key]]
    if not summaries:
        return
    summaries.sort(key=lambda summary: summary.lead[key])
    quick = summaries[0]
    quick_cache = quick.first["compile_cache"]
    with_other_cache = [summary for summary in summaries if summary.first["compile_cache"] != quick_cache]
    if not with_other_cache:
        return
    slow = with_other_cache[0]

    times = f"{_seconds(quick, key)} for {quick.short_name}, and {_seconds(slow, key)} for {slow.short_name}"
    if has_cold_starts:
        verdict = _verdict_clause(quick, slow)
        text = f"From starting the process, the {_first_output_name(quick)} takes {times}{verdict}."
    else:
        text = f"Loading takes {times}."
    yield Statement(Rank.ANSWER, text, question="How soon does it start?")


def _seconds(summary: CaseSummary, key: str) -> str:
    return f"{metric_of(key).show(summary.lead[key])} s"


def _first_output_name(summary: CaseSummary) -> str:
    """Name what a cold start ends with. An embedder or a reranker writes no tokens."""
    return "first result" if summary.lead.model_kind in ("embedding", "reranking") else "first token"


def _verdict_clause(quick: CaseSummary, slow: CaseSummary) -> str:
    """Word how sure the difference between two cold starts is, as the end of a sentence."""
    comparison = compare_rows([(slow.lead, quick.lead)], _COLD_START)
    has_interval = comparison.half_width is not None
    if not has_interval:
        return ", but a single process cannot show a difference"
    if comparison.verdict == "inconclusive":
        return ", but more --rounds are needed to tell whether that is chance"
    if comparison.verdict != "faster":
        return ", which is the same for practical purposes"
    if any(bends_timings(code) for code in (*quick.warnings, *slow.warnings)):
        return ", but that is not certain, since the figures carry a warning"
    return f": {comparison.speed_up:.2f} times as fast ({comparison.interval_in_words})"


def _uses_a_compile_cache(analysed: Analysed) -> bool:
    return any(row["compile_cache"] not in (None, "off") for row in analysed.rows)


def _overview_cells(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    """Add a case's cold start to its line of the overview, if any case of the result has a compile cache."""
    if _uses_a_compile_cache(analysed):
        cell = figure_cell(summary.lead, _COLD_START)
        yield cell._replace(heading="cold start s")


def _wants_a_chart(subject: Subject) -> bool:
    is_in_columns = _COLD_START in subject.columns or _LOAD in subject.columns
    return is_in_columns or _uses_a_compile_cache(subject.analysed)


def _charts(subject: Subject) -> Iterator[tuple[str, "Chart"]]:
    """Yield a file name and a chart with a bar for each case's cold start, split into its parts."""
    from ovbench.report.charts.bars import Bar, Panel, bar_chart, swatch, whisker_legend
    from ovbench.report.charts.style import COLOURS, cases_to_show, first_few_note

    summaries = [summary for summary in subject.summaries if summary.lead[_COLD_START]]
    if not summaries or not _wants_a_chart(subject):
        return
    shown = summaries[: cases_to_show(len(summaries))]

    bars = []
    for summary in shown:
        row = summary.lead
        low = row[f"{_COLD_START}_low"]
        high = row[f"{_COLD_START}_high"]
        bars.append(Bar(row[_COLD_START], COLOURS[0], low, high, parts=_mean_parts_s(summary)))
    legend = [swatch(colour, name) for colour, name in zip(COLOURS, _PART_NAMES, strict=False)]
    if any(bar.low for bar in bars):
        # A process has one cold start, so every whisker is an interval over processes.
        legend += whisker_legend({True})

    metric = metric_of(_COLD_START)
    waits = metric.show_range([summary.lead[_COLD_START] for summary in shown])
    title = f"The {_first_output_name(shown[0])} comes {waits} after the process starts"
    conditions = caption(subject.analysed, [summary.first for summary in shown])
    left_out = first_few_note(len(shown), len(summaries), "cases")
    note = f"With the model's files in the system's disk cache. {left_out}"
    names = [summary.short_name for summary in shown]
    panel = Panel(metric, [[bar] for bar in bars])
    yield "cold_start", bar_chart(title, [conditions, note], names, [panel], legend)


def _mean_parts_s(summary: CaseSummary) -> list[float]:
    """Return the mean seconds of the imports, the load and the first request, over a case's processes."""
    parts_by_process = []
    for process in summary.lead.processes:
        if parts_s := cold_start_parts_s(process.trials):
            parts_by_process.append(parts_s)
    return [statistics.fmean(times_s) for times_s in zip(*parts_by_process, strict=True)]


PART = Part(statements=_statements, overview=_overview_cells, charts=_charts, may_draw_one_row=_wants_a_chart)
