"""Tables for people to read, and rows and trials as CSV."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import metric_of, trial_metrics
from ovbench.analysis.part import parts_of
from ovbench.analysis.readings import figures_of
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import SpeedRow, Values, varies
from ovbench.schema.axes import workload_traits
from ovbench.schema.text import as_cell_text
from ovbench.schema.trial import Failure, Generation, Imported

_TRIAL_FIELDS = ("turn", "process_id", "round", "repeat", "phase", "started_at")
_SHORT_HEADINGS = {
    "ttft_ms": "TTFT ms",
    "tpot_ms": "TPOT ms",
    "latency_ms": "latency ms",
    "items_per_s": "items /s",
    "real_time_factor": "real-time factor",
    "decode_tok_s": "decode tok/s",
    "peak_rss_mb": "peak MiB",
    "size_mb": "size MiB",
    "model_file": "model file",
    "weights": "weights",
    "kv_precision": "KV cache",
    "inference_precision": "infers in",
}
_OUTCOME = dict.fromkeys(("error", "finish_reason", "cache", "clock", "streamed"))


@dataclass(frozen=True)
class Column:
    heading: str
    cell: Callable[[SpeedRow], str]
    numeric: bool = True


@dataclass(frozen=True)
class Table:
    headings: list[str]
    numeric: list[bool]
    cells: list[list[str]]


def make_table(columns: Sequence[Column], rows: Sequence[SpeedRow]) -> Table:
    return Table(
        [column.heading for column in columns],
        [column.numeric for column in columns],
        [[column.cell(row) for column in columns] for row in rows],
    )


def short_heading(key: str) -> str:
    return _SHORT_HEADINGS.get(key) or metric_of(key).heading


def metric_column(heading: str, key: str) -> Column:
    """An estimate is marked with ~."""

    def cell(row: SpeedRow) -> str:
        estimated = row[key] is not None and key in row["estimates"]
        return ("~" if estimated else "") + metric_of(key).show(row[key])

    return Column(heading, cell)


def span_column(rows: Sequence[SpeedRow], key: str) -> Column:
    """A row's interval, or the range of its trials, which is marked where it could be taken for one."""
    among_intervals = any(row["interval_basis"] == "processes" for row in rows)

    def cell(row: SpeedRow) -> str:
        if row[f"{key}_low"] is None:
            return "-"
        ends = (metric_of(key).show(row[f"{key}_{end}"]) for end in ("low", "high"))
        return "range " * (among_intervals and row["interval_basis"] != "processes") + "-".join(ends)

    return Column("95% interval" if among_intervals else "trials' range", cell)


def text_column(heading: str, key: str) -> Column:
    return Column(heading, lambda row: str(row[key] or "-"), numeric=False)


def host_and_case_columns(rows: Sequence[SpeedRow], *, always_case: bool = False) -> list[Column]:
    """Each only where the rows differ in it. A label that several cases share is left out."""
    name = case_namer(rows, short=varies(rows, "case"), with_host=False)
    columns = [text_column("host", "host")] if varies(rows, "host") else []
    if always_case or varies(rows, "case"):
        columns.append(Column("case", name, numeric=False))
    return columns


def trial_records(analysed: Analysed) -> list[dict[str, Any]]:
    """Every timed trial, warm-ups and failures included, and every request of a load test."""
    return [
        {"result": name, **record} if name else record
        for name, result in analysed.results.items()
        for records in (_trial_records(result), *(row.trial_lines() for row in result.other_rows))
        for record in records
    ]


def columns_of(records: Iterable[Values]) -> list[str]:
    return list(dict.fromkeys(key for keys in dict.fromkeys(map(tuple, records)) for key in keys))


def nested_as_text(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | tuple) else value


def to_csv(records: Sequence[Values]) -> str:
    columns, text = columns_of(records), io.StringIO()
    # CRLF makes the writer quote a lone CR too.
    writer = csv.writer(text, lineterminator="\r\n")
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, map(record.get, columns)) for record in records)
    # Without the mark, Excel reads all but ASCII in the system's own encoding.
    return "\ufeff" * (not text.getvalue().isascii()) + text.getvalue()


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return f"{value:.8g}"
    return as_cell_text(nested_as_text(value).replace("\x00", "\\x00"))


def _trial_records(result: Analysed) -> Iterator[dict[str, Any]]:
    record, parts = result.record, parts_of(result.stored)
    readings = {id(reading.trial): reading for row in result.rows for reading in (*row.readings, *row.short)}
    for trial in result.trials:
        if not (workload := record.workloads.get(trial.workload_id)):
            continue
        case, payload = record.cases[trial.case_id], trial.payload
        reading = readings.get(id(trial))
        values = {
            "source": payload.source if isinstance(payload, Imported) else "ovbench",
            "host": record.hosts[trial.host_id].name,
            "case": result.case_names[trial.case_id],
            "label": case.label,
            "device": case.device,
            "prompt_id": workload.prompt.id,
            "mode": workload.mode,
            **workload_traits(workload),
            **{name: getattr(trial, name) for name in _TRIAL_FIELDS},
            **_OUTCOME,
            **dict.fromkeys(metric.key for metric in trial_metrics(record.kind)),
        }
        if isinstance(payload, Failure):
            values["error"] = payload.message
        elif isinstance(payload, Imported):
            values |= payload.figures
        elif isinstance(payload, Generation):
            # A trial's line has its figures as they were measured.
            if reading and not reading.set_aside_ms and trial.phase != "short":
                values |= reading.figures
            else:
                values |= figures_of(trial, parts)
            values["finish_reason"] = payload.outputs[0].finish_reason
            values |= {"cache": payload.cache, "clock": payload.clock, "streamed": payload.streamed}
        else:
            values |= figures_of(trial, parts) | {"mode": None}
        values["set_aside_ms"] = reading.set_aside_ms if reading else 0
        values["is_copy"] = trial.copy_of is not None
        yield values
