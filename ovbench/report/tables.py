"""Rows and trials as pandas frames and CSV."""

import json
import re
from typing import Any

import pandas as pd

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import TRIAL_METRICS, trial_figures
from ovbench.analysis.names import case_names
from ovbench.analysis.traits import workload_traits
from ovbench.schema.trial import Failure, Generation, Trial

# What a spreadsheet would take for the start of a formula.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def summary_frame(analysed: Analysed) -> pd.DataFrame:
    return pd.DataFrame(analysed.all_rows)


def trial_frame(analysed: Analysed) -> pd.DataFrame:
    record = analysed.record
    names = case_names(record.cases)
    known = {id(sample.trial): sample.figures for row in analysed.rows for sample in row.samples}

    def line(trial: Trial) -> dict[str, Any]:
        case, workload, payload = (
            record.cases[trial.case_id],
            record.workloads[trial.workload_id],
            trial.payload,
        )
        values = {
            "host": record.hosts[trial.host_id].name,
            "case": names[trial.case_id],
            "label": case.label,
            "device": case.device,
            "prompt_id": workload.prompt.id,
            "mode": workload.mode,
            **workload_traits(workload),
            **trial.model_dump(include={"turn", "process_id", "round", "repeat", "phase", "started_at"}),
            **dict.fromkeys(("error", "finish_reason", "cache", *(metric.key for metric in TRIAL_METRICS))),
        }
        if isinstance(payload, Failure):
            return values | {"error": payload.message}
        if not isinstance(payload, Generation):
            return values | getattr(payload, "figures", {})
        figures = known.get(id(trial)) or trial_figures(trial, payload)
        return values | figures | {"finish_reason": payload.outputs[0].finish_reason, "cache": payload.cache}

    return pd.DataFrame([line(trial) for trial in analysed.trials if trial.workload_id in record.workloads])


def to_csv(frame: pd.DataFrame) -> str:
    """Text that would run as a formula gets a leading apostrophe."""
    safe = frame.copy()
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        safe[column] = frame[column].map(_as_text, na_action="ignore")
    # CRLF makes the writer quote a lone CR too.
    return safe.to_csv(index=False, float_format="%.8g", lineterminator="\r\n")


def _as_text(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    text = value.replace("\x00", "\\x00")
    return f"'{text}" if _FORMULA.match(text) else text
