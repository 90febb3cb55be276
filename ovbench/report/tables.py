"""Rows and trials as lists of records, and those as CSV."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import TRIAL_METRICS, trial_figures
from ovbench.analysis.traits import workload_traits
from ovbench.report.load import request_lines
from ovbench.schema.imported import Imported
from ovbench.schema.text import as_cell_text
from ovbench.schema.trial import Failure, Generation

Record = Mapping[str, Any]

_TRIAL_FIELDS = ("turn", "process_id", "round", "repeat", "phase", "started_at")
_OUTCOME = dict.fromkeys(("error", "finish_reason", "cache", "clock", "streamed"))
_FIGURES = dict.fromkeys(metric.key for metric in TRIAL_METRICS)


def trial_records(analysed: Analysed) -> list[dict[str, Any]]:
    """Every timed trial, warm-ups and failures included, and every request of a load test."""
    return [
        {"result": name, **record} if name else record
        for name, part in analysed.parts.items()
        for record in (*_trial_records(part), *request_lines(part))
    ]


def columns_of(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(key for keys in dict.fromkeys(map(tuple, records)) for key in keys))


def nested_as_text(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | tuple) else value


def to_csv(records: Sequence[Record]) -> str:
    columns, text = columns_of(records), io.StringIO()
    # CRLF makes the writer quote a lone CR too.
    writer = csv.writer(text, lineterminator="\r\n")
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, map(record.get, columns)) for record in records)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return f"{value:.8g}"
    return as_cell_text(nested_as_text(value).replace("\x00", "\\x00"))


def _trial_records(part: Analysed) -> Iterator[dict[str, Any]]:
    record = part.record
    known = {id(sample.trial): sample.figures for row in part.rows for sample in row.samples}
    for trial in part.trials:
        if not (workload := record.workloads.get(trial.workload_id)):
            continue
        case, payload = record.cases[trial.case_id], trial.payload
        values = {
            "source": payload.source if isinstance(payload, Imported) else "ovbench",
            "host": record.hosts[trial.host_id].name,
            "case": part.case_names[trial.case_id],
            "label": case.label,
            "device": case.device,
            "prompt_id": workload.prompt.id,
            "mode": workload.mode,
            **workload_traits(workload),
            **{name: getattr(trial, name) for name in _TRIAL_FIELDS},
            **_OUTCOME,
            **_FIGURES,
        }
        if isinstance(payload, Failure):
            values["error"] = payload.message
        elif isinstance(payload, Imported):
            values |= payload.figures
        elif isinstance(payload, Generation):
            values |= known.get(id(trial)) or trial_figures(trial, payload)
            values["finish_reason"] = payload.outputs[0].finish_reason
            values |= {"cache": payload.cache, "clock": payload.clock, "streamed": payload.streamed}
        yield values
