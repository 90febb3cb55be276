"""The latency of a call, and the table and charts of every pipeline whose trial is a plain call.

A row sums up the trials of one workload on one case. Its `readings` are the trials that did not fail.
"""

import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Headline, Metric, Timing, memory_metric
from ovbench.analysis.rows import SpeedRow, Values, varies
from ovbench.report.conditions import caption
from ovbench.report.part import Section
from ovbench.report.subject import Subject
from ovbench.report.tables import (
    Column,
    host_and_case_columns,
    interval_column,
    make_table,
    metric_column,
    text_column,
)
from ovbench.schema.trial import Calls, Trial

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart

LATENCY = Metric(
    "latency_ms",
    "Latency",
    "ms",
    "lower",
    digits=2,
    meaning="The time of one call, as ovbench timed it.",
    formula=lambda calls: statistics.median(calls.calls_ms),
    has_interval=True,
    span="wait",
    headline=Headline("latency", "is the fastest", "the lowest latency"),
)
DEVICE_MEMORY = memory_metric(
    "device_memory_mb", "GPU or NPU memory", "", lambda calls: calls.device_memory_mb
)
NO_GENERATION: Values = {"mode": None, "max_new_tokens": None, "kv_precision": None, "estimates": []}
"""Row values that replace a workload's defaults, which are meant for a language model."""


def call_timing(trial: Trial) -> Timing | None:
    """Return the median time of a trial's calls, or None for a trial of another kind."""
    if not isinstance(trial.payload, Calls):
        return None
    return Timing(statistics.median(trial.payload.calls_ms), is_one_call=True)


def range_in_words(key: str, rows: Sequence[SpeedRow]) -> str:
    """Format the range of a metric over the rows that have it, such as "3 to 5 ms"."""
    values = [row[key] for row in rows if row[key] is not None]
    return metric_of(key).show_range(values)


def speed_section(subject: Subject, headings: dict[str, str], legend: str) -> Iterator[Section]:
    """Yield the section with the table of latencies, unless there are no rows.

    `headings` maps the keys of further metrics to their column headings. A metric that no row has is
    left out.
    """
    rows = subject.analysed.rows
    if not rows:
        return
    columns = [
        *host_and_case_columns(rows),
        text_column("input", "workload"),
        Column("latency ms", _latency_cell),
        interval_column(rows, LATENCY.key),
    ]
    for key, heading in headings.items():
        if any(row[key] is not None for row in rows):
            columns.append(metric_column(heading, key))
    yield Section("Speed", [make_table(columns, rows)], legend)


def _latency_cell(row: SpeedRow) -> str:
    return LATENCY.show(row[LATENCY.key]) if row.readings else "FAILED"


def charts(subject: Subject) -> Iterator[tuple[str, "Chart | None"]]:
    """Yield the charts along input length, batch size and threads, each with its file name.

    The chart is None where the rows do not differ in that setting.
    """
    from ovbench.report.charts.against import trend_chart

    rows = [row for row in subject.analysed.rows if row.readings]
    conditions = caption(subject.analysed, rows)

    def trend(x_key: str, y_key: str, *, is_swept: bool) -> "Chart | None":
        return trend_chart(rows, x_key, y_key, conditions) if is_swept else None

    input_lengths = {row.workload.input_tokens for row in rows} - {None}
    thread_counts = {row.case.threads for row in rows}
    yield "latency_by_input_length", trend("input_tokens", "latency_ms", is_swept=len(input_lengths) > 1)
    yield "speed_by_batch", trend("batch", "items_per_s", is_swept=varies(rows, "batch"))
    yield "speed_by_threads", trend("threads", "latency_ms", is_swept=len(thread_counts) > 1)
