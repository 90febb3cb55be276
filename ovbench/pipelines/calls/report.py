"""The latency of a call, and the tables and charts that any such pipeline has."""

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
    make_table,
    metric_column,
    span_column,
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
NO_GENERATION: Values = {**dict.fromkeys(("mode", "max_new_tokens", "kv_precision")), "estimates": []}
"""In place of a workload's defaults, which are a language model's."""


def call_timing(trial: Trial) -> Timing | None:
    if not isinstance(trial.payload, Calls):
        return None
    return Timing(statistics.median(trial.payload.calls_ms), is_one_call=True)


def span(key: str, rows: Sequence[SpeedRow]) -> str:
    return metric_of(key).show_range([row[key] for row in rows if row[key] is not None])


def speed_section(subject: Subject, headings: dict[str, str], legend: str) -> Iterator[Section]:
    """A column that no row has a figure for is left out."""
    if not (rows := subject.analysed.rows):
        return
    columns = [
        *host_and_case_columns(rows),
        text_column("input", "workload"),
        Column("latency ms", lambda row: LATENCY.show(row[LATENCY.key]) if row.readings else "FAILED"),
        span_column(rows, LATENCY.key),
        *(metric_column(headings[key], key) for key in headings if any(row[key] is not None for row in rows)),
    ]
    yield Section("Speed", [make_table(columns, rows)], legend)


def charts(subject: Subject) -> Iterator[tuple[str, "Chart | None"]]:
    from ovbench.report.charts.against import trend_chart

    rows = [row for row in subject.analysed.rows if row.readings]
    line = caption(subject.analysed, rows)
    for name, x, y, is_swept in (
        (
            "latency_by_input_length",
            "input_tokens",
            "latency_ms",
            len({row.workload.input_tokens for row in rows} - {None}) > 1,
        ),
        ("speed_by_batch", "batch", "items_per_s", varies(rows, "batch")),
        ("speed_by_threads", "threads", "latency_ms", len({row.case.threads for row in rows}) > 1),
    ):
        yield name, trend_chart(rows, x, y, line) if is_swept else None
