"""Tables for people to read, and rows and trials as CSV.

A trial is one timed call. A row holds the figures of one case (a model with its device and settings) for one
workload (a prompt with its lengths), worked out from all its trials. A record is a plain dict that becomes
one line of a CSV file. Time is "set aside" where other work on the machine slowed a trial down.
"""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypeVar

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import metric_of, trial_metrics
from ovbench.analysis.part import AnalysisPart, parts_of
from ovbench.analysis.readings import figures_of
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import Reading, Row, SpeedRow, Values, varies
from ovbench.schema.axes import workload_traits
from ovbench.schema.text import as_cell_text
from ovbench.schema.trial import Failure, Generation, Imported, Trial

_TRIAL_FIELDS = ("turn", "process_id", "round", "repeat", "phase", "started_at")
_SHORT_HEADINGS = {
    "input_tokens": "input tokens",
    "output_tokens": "output tokens",
    "ttft_ms": "TTFT ms",
    "tpot_ms": "TPOT ms",
    "latency_ms": "latency ms",
    "items_per_s": "items /s",
    "real_time_factor": "real-time factor",
    "decode_tok_s": "decode tok/s",
    "prefill_tok_s": "prefill tok/s",
    "total_tok_s": "total tok/s",
    "peak_rss_mb": "peak MiB",
    "size_mb": "size MiB",
    "model_file": "model file",
    "weights": "weights",
    "kv_precision": "KV cache",
    "inference_precision": "infers in",
}
# A share needs no unit, since its cells end in %.
_SHORT_UNITS = {"tokens/s": "tok/s", "requests/s": "/s", "share": ""}
_OUTCOME_KEYS = ("error", "finish_reason", "cache", "clock", "streamed")
_BYTE_ORDER_MARK = "\ufeff"
RowType = TypeVar("RowType", bound=Row)


@dataclass(frozen=True)
class Column(Generic[RowType]):
    heading: str
    cell: Callable[[RowType], str]
    """Gives the text that this column has for a row."""
    numeric: bool = True


@dataclass(frozen=True)
class Table:
    headings: list[str]
    numeric: list[bool]
    """Whether each column holds numbers."""
    cells: list[list[str]]
    """The texts of each line."""


def make_table(columns: Sequence[Column[RowType]], rows: Sequence[RowType]) -> Table:
    headings = [column.heading for column in columns]
    numeric = [column.numeric for column in columns]
    lines = []
    for row in rows:
        lines.append([column.cell(row) for column in columns])
    return Table(headings, numeric, lines)


def short_heading(key: str) -> str:
    """Head a column in the style of all tables: lower case, and then the unit without brackets."""
    if key in _SHORT_HEADINGS:
        return _SHORT_HEADINGS[key]
    figure_key, _, end = key.rpartition("_")
    if end in ("low", "high"):
        return f"{short_heading(figure_key)} {end}"
    metric = metric_of(key)
    unit = _SHORT_UNITS.get(metric.unit, metric.unit)
    words = metric.title
    # A name such as KV or LoRA keeps its capitals.
    if words.split()[0][1:].islower():
        words = words[0].lower() + words[1:]
    if not unit or unit in words.split():
        return words
    return f"{words} {unit}"


def metric_column(heading: str, key: str) -> Column[SpeedRow]:
    """Make the column for a metric, in which an estimate is marked with ~."""

    def cell(row: SpeedRow) -> str:
        text = metric_of(key).show(row[key])
        if row[key] is not None and key in row["estimates"]:
            return f"~{text}"
        return text

    return Column(heading, cell)


def interval_column(rows: Sequence[SpeedRow], key: str) -> Column[SpeedRow]:
    """Make the column for the confidence interval of a metric.

    A row that was measured in a single process has only the range of its trials. Beside rows that have
    intervals, such a range is marked, since it could be mistaken for an interval.
    """
    has_intervals = any(row["interval_basis"] == "processes" for row in rows)

    def cell(row: SpeedRow) -> str:
        low = row[f"{key}_low"]
        if low is None:
            return "-"
        high = row[f"{key}_high"]
        metric = metric_of(key)
        text = f"{metric.show(low)}-{metric.show(high)}"
        if has_intervals and row["interval_basis"] != "processes":
            return f"range {text}"
        return text

    heading = "95% interval" if has_intervals else "trials' range"
    return Column(heading, cell)


def text_column(heading: str, key: str) -> Column[SpeedRow]:
    return Column(heading, lambda row: str(row[key] or "-"), numeric=False)


def host_and_case_columns(rows: Sequence[SpeedRow], *, always_case: bool = False) -> list[Column[SpeedRow]]:
    """Make a column for the host and one for the case, each only where the rows differ in it.

    `always_case` keeps the case's column anyway. A label that several cases all share is left out of it.
    """
    columns = []
    if varies(rows, "host"):
        columns.append(text_column("host", "host"))
    has_several_cases = varies(rows, "case")
    if always_case or has_several_cases:
        case_name = case_namer(rows, short=has_several_cases, with_host=False)
        columns.append(Column("case", case_name, numeric=False))
    return columns


def columns_of(records: Iterable[Values]) -> list[str]:
    """Return every key of the records once, in the order of first appearance."""
    # Thousands of records have only a few different sets of keys.
    key_sets = dict.fromkeys(tuple(record) for record in records)
    return list(dict.fromkeys(chain.from_iterable(key_sets)))


def nested_as_text(value: Any) -> Any:
    """Turn a dict, list or tuple into JSON, and leave any other value as it is."""
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False)
    return value


def to_csv(records: Sequence[Values]) -> str:
    columns = columns_of(records)
    buffer = io.StringIO()
    # CRLF makes the writer quote a lone CR too.
    writer = csv.writer(buffer, lineterminator="\r\n")
    writer.writerow(map(_csv_cell, columns))
    for record in records:
        writer.writerow([_csv_cell(record.get(key)) for key in columns])
    text = buffer.getvalue()
    if text.isascii():
        return text
    # Without a byte order mark, Excel reads the file in the system's legacy encoding.
    return _BYTE_ORDER_MARK + text


def _csv_cell(value: Any) -> Any:
    """Round a float, write a dict or a list as JSON, and keep text from becoming a spreadsheet formula."""
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return f"{value:.8g}"
    text = nested_as_text(value).replace("\x00", "\\x00")
    return as_cell_text(text)


def trial_records(analysed: Analysed) -> list[dict[str, Any]]:
    """Return a record for each timed trial, even a warm-up or a failure, and each request of a load test.

    Where several results were merged, each record starts with the name of its result.
    """
    all_records = []
    for name, result in analysed.results.items():
        records = list(_timed_trial_records(result))
        for row in result.other_rows:
            records += row.trial_lines()
        if name:
            records = [{"result": name, **record} for record in records]
        all_records += records
    return all_records


def _timed_trial_records(result: Analysed) -> Iterator[dict[str, Any]]:
    """Yield a record for each trial of a workload. Evaluations and load tests have no single workload."""
    run = result.record
    parts = parts_of(result.stored)
    metric_keys = [metric.key for metric in trial_metrics(run.kind)]
    # A reading is a trial that counts for a row, with its figures after disturbed time was set aside.
    reading_by_trial = {}
    for row in result.rows:
        for row_reading in (*row.readings, *row.short):
            reading_by_trial[id(row_reading.trial)] = row_reading

    for trial in result.trials:
        workload = run.workloads.get(trial.workload_id)
        if not workload:
            continue
        case = run.cases[trial.case_id]
        reading = reading_by_trial.get(id(trial))
        source = trial.payload.source if isinstance(trial.payload, Imported) else "ovbench"
        record = {
            "source": source,
            "host": run.hosts[trial.host_id].name,
            "case": result.case_names[trial.case_id],
            "label": case.label,
            "device": case.device,
            "prompt_id": workload.prompt.id,
            "mode": workload.mode,
            **workload_traits(workload),
        }
        for name in _TRIAL_FIELDS:
            record[name] = getattr(trial, name)
        # Every record has these keys in this order, whatever its trial can fill in.
        record |= dict.fromkeys(_OUTCOME_KEYS)
        record |= dict.fromkeys(metric_keys)
        record |= _outcome_and_figures(trial, reading, parts)
        record["set_aside_ms"] = reading.set_aside_ms if reading else 0
        record["is_copy"] = trial.copy_of is not None
        yield record


def _outcome_and_figures(trial: Trial, reading: Reading | None, parts: Sequence[AnalysisPart]) -> Values:
    """Return how a trial ended, and its figures as they were measured, with nothing set aside."""
    payload = trial.payload
    if isinstance(payload, Failure):
        return {"error": payload.message}
    if isinstance(payload, Imported):
        return dict(payload.figures)
    if not isinstance(payload, Generation):
        # Only a language model has modes.
        return figures_of(trial, parts) | {"mode": None}

    # A reading has the measured figures already, unless time was set aside, or the trial was a "short" one,
    # which generates only the start of its answer and has the rest estimated.
    if reading and not reading.set_aside_ms and trial.phase != "short":
        figures = reading.figures
    else:
        figures = figures_of(trial, parts)
    return {
        **figures,
        "finish_reason": payload.outputs[0].finish_reason,
        "cache": payload.cache,
        "clock": payload.clock,
        "streamed": payload.streamed,
    }
