"""Gather what generated text adds to a report in `PART`: metrics, findings, sentences, tables and charts.

A row sums up one workload on one case, and a summary all rows of a case. The "overview" is the report's table
with one line for each case. The terminal shows a section that is a "detail" only with --verbose.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.rows import SpeedRow, varies, workloads_vary
from ovbench.pipelines.text.analysis import (
    KEYS,
    loops_in_words,
    prefill_at_depth_in_words,
    replay_gain_in_words,
    row_values,
    speed_in_words,
)
from ovbench.pipelines.text.chart_needs import any_output_loops, asks_for_token_latency
from ovbench.pipelines.text.findings import text_findings
from ovbench.pipelines.text.glance import glance
from ovbench.pipelines.text.metrics import METRICS, trial_figures, trial_timing
from ovbench.pipelines.text.outputs import outputs_by_prompt
from ovbench.pipelines.text.tables import OCCASIONAL_COLUMNS, case_table, legend, timing_table
from ovbench.pipelines.text.thinking_report import answer_statements
from ovbench.report.overview import figure_cell
from ovbench.report.part import Cell, Part, Section
from ovbench.report.ranking import speed_statements
from ovbench.report.statements import Rank, Statement
from ovbench.report.subject import Subject
from ovbench.schema.axes import WORKLOAD_AXES

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart

_CASE_LEGEND = "First request: TTFT right after loading, before any warm-up."


def _statements(subject: Subject) -> Iterator[Statement]:
    """Yield the conclusion's sentences on the wait for an answer, on speed and on loops."""
    yield from answer_statements(subject)
    yield from speed_statements(subject, speed_in_words)
    for text in prefill_at_depth_in_words(subject.analysed.rows):
        yield Statement(Rank.ANSWER, text)
    for text in replay_gain_in_words(subject.analysed.rows):
        yield Statement(Rank.ANSWER, text)
    for text in loops_in_words(subject.analysed):
        yield Statement(Rank.OUTPUT, text)


def _sections(subject: Subject) -> Iterator[Section]:
    """Yield the tables of cases and of speed. Each is only a detail if the overview covers it."""
    rows = subject.analysed.rows
    if not rows:
        return
    speed_is_in_overview = len(subject.summaries) > 1 and _overview_covers(rows)
    yield Section("Cases", [case_table(rows)], _CASE_LEGEND, is_detail=bool(subject.summaries))
    yield Section("Speed", [timing_table(rows)], legend(rows), is_detail=speed_is_in_overview)


def _overview_covers(rows: Sequence[SpeedRow]) -> bool:
    """Tell whether one line for each case says enough.

    It does if only prompts and modes vary, every row was measured, and none has a JSON Schema or a cached
    context.
    """
    if varies(rows, "turn") or any(workloads_vary(rows, axis.key) for axis in WORKLOAD_AXES):
        return False
    return all(row.readings and not row["json_schema"] and not row["cached_depth"] for row in rows)


def _overview_cells(analysed: Analysed, summary: CaseSummary) -> Iterator[Cell]:
    """Yield a case's cells in the overview: where its output loops, and its lowest share of valid JSON.

    Before those stands the acceptance rate of the row that gives the case's speed, which it explains.
    """
    yield figure_cell(summary.lead, "acceptance_rate")._replace(heading=OCCASIONAL_COLUMNS["acceptance_rate"])
    rows = analysed.rows_of_case(summary.first)
    if any(row["answer_loop_period"] for row in rows):
        loops_in = "answer"
    elif any(row["thought_loop_period"] for row in rows):
        loops_in = "thought"
    elif any(row["loop_period"] for row in rows):
        loops_in = "tail"
    else:
        loops_in = None
    yield Cell("loops in", loops_in or "", {"loops_in": loops_in})
    with_schema = [row for row in rows if row["valid_share"] is not None]
    least_valid = min(with_schema, key=lambda row: row["valid_share"], default=None)
    yield figure_cell(least_valid, "valid_share")._replace(heading="valid JSON")


def _may_draw_one_row(subject: Subject) -> bool:
    return asks_for_token_latency(subject) or any_output_loops(subject.analysed.rows)


def _charts(subject: Subject) -> Iterator[tuple[str, "Chart | None"]]:
    from ovbench.pipelines.text.charts import text_charts

    return text_charts(subject)


PART = Part(
    metrics=METRICS,
    keys=KEYS,
    timing=trial_timing,
    figures=trial_figures,
    row_values=row_values,
    findings=text_findings,
    statements=_statements,
    overview=_overview_cells,
    glance=glance,
    sections=_sections,
    charts=_charts,
    may_draw_one_row=_may_draw_one_row,
    outputs=outputs_by_prompt,
)
