"""Cold starts, compared in words and split into their parts in a chart."""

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

_KEY = "cold_start_s"
_PARTS = ("imports", "load", "first request")


def _mean_parts_s(summary: CaseSummary) -> list[float]:
    """Average the imports, the load and the first request over the processes behind its row."""
    starts = filter(None, (cold_start_parts_s(process.trials) for process in summary.lead.processes))
    return [statistics.fmean(part) for part in zip(*starts, strict=True)]


def _first_output(summary: CaseSummary) -> str:
    """An embedder or a reranker writes no tokens."""
    return "first result" if summary.lead.model_kind in ("embedding", "reranking") else "first token"


def _statements(subject: Subject) -> Iterator[Statement]:
    # A result of format 1 has only the load.
    key = _KEY if any(summary.lead[_KEY] for summary in subject.contenders) else "load_s"
    timed = [summary for summary in subject.contenders if summary.lead[key]]
    timed.sort(key=lambda summary: summary.lead[key])
    others = [
        summary for summary in timed if summary.first["compile_cache"] != timed[0].first["compile_cache"]
    ]
    if not others:
        return
    quick, slow = timed[0], others[0]
    said = f"{_seconds(quick, key)} for {quick.short_name}, and {_seconds(slow, key)} for {slow.short_name}"
    if key == _KEY:
        text = f"From starting the process, the {_first_output(quick)} takes {said}{_verdict(quick, slow)}."
    else:
        text = f"Loading takes {said}."
    yield Statement(Rank.ANSWER, text, question="How soon does it start?")


def _seconds(summary: CaseSummary, key: str = _KEY) -> str:
    return f"{metric_of(key).show(summary.lead[key])} s"


def _uses_a_compile_cache(analysed: Analysed) -> bool:
    return any(row["compile_cache"] not in (None, "off") for row in analysed.rows)


def _overview_cells(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    if _uses_a_compile_cache(analysed):
        yield figure_cell(summary.lead, _KEY)._replace(heading="cold start s")


def _verdict(quick: CaseSummary, slow: CaseSummary) -> str:
    comparison = compare_rows([(slow.lead, quick.lead)], _KEY)
    if comparison.reach is None:
        return ", but a single process cannot show a difference"
    if comparison.verdict != "faster":
        return ", which cannot be told apart"
    if any(map(bends_timings, [*quick.warnings, *slow.warnings])):
        return ", but that is not certain, since the figures carry a warning"
    return f": {comparison.speed_up:.2f} times as fast ({comparison.interval_in_words})"


def _charts(subject: Subject) -> Iterator[tuple[str, "Chart"]]:
    from ovbench.report.charts.bars import Bar, Panel, bar_chart, swatch, whisker_key
    from ovbench.report.charts.style import COLOURS, first_of, room_for

    timed = [one for one in subject.summaries if one.lead[_KEY]]
    is_asked_about = _uses_a_compile_cache(subject.analysed) or {_KEY, "load_s"} & set(subject.columns)
    if not timed or not is_asked_about:
        return
    shown = timed[: room_for(len(timed))]
    parts = list(map(_mean_parts_s, shown))
    waits = metric_of(_KEY).show_range([summary.lead[_KEY] for summary in shown])
    title = f"The {_first_output(shown[0])} comes {waits} after the process starts"
    note = f"With the model's files in the system's disk cache. {first_of(len(shown), len(timed), 'cases')}"
    bars = [
        [Bar(row[_KEY], COLOURS[0], row[f"{_KEY}_low"], row[f"{_KEY}_high"], parts=own)]
        for row, own in zip((one.lead for one in shown), parts, strict=True)
    ]
    legend = [*map(swatch, COLOURS, _PARTS), *whisker_key({True for (bar,) in bars if bar.low})]
    captions = [caption(subject.analysed, [one.first for one in shown]), note]
    yield (
        "cold_start",
        bar_chart(title, captions, [one.short_name for one in shown], [Panel(metric_of(_KEY), bars)], legend),
    )


PART = Part(statements=_statements, overview=_overview_cells, charts=_charts)
