"""Open a result folder."""

import codecs
import json
from pathlib import Path

from pydantic import ValidationError

from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.record import FORMAT_VERSION, RunRecord, Stored
from ovbench.schema.text import require_whole_characters
from ovbench.schema.trial import Trial
from ovbench.store.completeness import are_foreign, count_lost, once_each
from ovbench.store.integrity import check_record, check_trial

RUN_FILE = "run.json"
TRIALS_FILE = "trials.jsonl"
HALF_WRITTEN = "half-written-trial"


def read_store(folder: Path) -> Stored:
    record = _read_record(folder / RUN_FILE)
    path = folder / TRIALS_FILE
    trials: list[Trial] = []
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                if not line.strip():
                    continue
                try:
                    trial = Trial.model_validate_json(line.removeprefix(codecs.BOM_UTF8))
                    check_trial(trial, record)
                    trials.append(trial)
                except ValueError as error:
                    if not _is_torn(line, error):
                        raise InputError(
                            f"{path}, line {number} is damaged: {_reason(error)}.",
                            "Restore the file, or delete that line to read the other trials.",
                        ) from None
                    record = record.model_copy(update={"findings": (*record.findings, _torn(number))})
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Copy the whole result folder.") from None
    trials = once_each(trials)
    if are_foreign(trials, record):
        raise InputError(
            f"{path} holds trials of another run than its {RUN_FILE}.",
            "Restore this run's own file. To see two runs together, give both folders to `ovbench report`.",
        )
    return Stored(record, tuple(trials), count_lost(trials, record))


def _read_record(path: Path) -> RunRecord:
    try:
        data = json.loads(path.read_bytes())
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this ovbench reads up to {FORMAT_VERSION}.",
                "Upgrade ovbench to open it.",
            )
        require_whole_characters(data)
        record = RunRecord.model_validate(data)
        check_record(record)
        return record
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{path.parent} is not a result folder: it has no {RUN_FILE}.",
            "Give the folder that `ovbench run` named when it finished, or several, as in results/*.",
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Check its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {_reason(error)}.", "Restore it from a copy.") from None


def _is_torn(line: bytes, error: ValueError) -> bool:
    """Only the last line can be, and then it is no whole JSON."""
    is_last = not any(end in line for end in (b"\n", b"\r"))
    return is_last and isinstance(error, ValidationError) and error.errors()[0]["type"] == "json_invalid"


def _reason(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    return " ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))


def _torn(number: int) -> Finding:
    return Finding(
        code=HALF_WRITTEN,
        severity="warning",
        message=f"The last line of {TRIALS_FILE} was cut off while it was being written, and is left out.",
        evidence={"line": number},
        remedy="Every trial before it is whole.",
    )
