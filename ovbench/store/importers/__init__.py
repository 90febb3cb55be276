"""Other tools' reports, read as if they were result folders."""

import json
from pathlib import Path
from typing import Any

from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import TOO_DEEP, TOO_MANY_VALUES, has_too_many_values, is_too_deep
from ovbench.schema.record import Stored
from ovbench.schema.text import require_whole_characters
from ovbench.store.importers.assemble import Entry, assemble, check_count
from ovbench.store.importers.llama_bench import llama_bench_entries
from ovbench.store.importers.llm_bench import llm_bench_entries
from ovbench.store.importers.llm_bench_files import csv_runs, json_run
from ovbench.suites.text import read_user_text

_WHAT_IS_READ = (
    "Give a result folder, a report of llm_bench (-r or -rj), or the output of `llama-bench -o json`."
)


def import_report(path: Path) -> Stored:
    """An llm_bench CSV or JSON report, or llama-bench's JSON. The content tells which, not the name."""
    text = read_user_text(path)
    if (runs := csv_runs(text, path)) is not None:
        entries = llm_bench_entries(runs, path)
    elif text.lstrip().startswith(("{", "[")):
        entries = _json_entries(_json_values(text, path), path)
    else:
        raise InputError(
            f"{path} is no benchmark report: it neither starts as JSON nor has llm_bench's header row.",
            _WHAT_IS_READ,
        )
    if not entries:
        raise InputError(
            f"{path} holds no measurement.",
            "Give the report as the tool wrote it. Of llm_bench, the numbered iterations are needed.",
        )
    return assemble(entries, content_id(text))


def _json_entries(values: list[Any], path: Path) -> list[Entry]:
    if all(isinstance(value, dict) and "perfdata" in value for value in values):
        runs = [json_run(value, path) for value in values]
        check_count(sum(map(len, runs)), path)
        return llm_bench_entries(runs, path)
    if all(isinstance(value, dict) and "n_gen" in value for value in values):
        return llama_bench_entries(values, path)
    raise InputError(f"{path} is JSON, but not that of llm_bench or llama-bench.", _WHAT_IS_READ)


def _json_values(text: str, path: Path) -> list[Any]:
    """Arrays are spread out. Several values in a row come from `-o jsonl`, or from files that were joined."""
    if has_too_many_values(text):
        raise InputError(f"{path} {TOO_MANY_VALUES}.", _WHAT_IS_READ)
    decoder, values, offset = json.JSONDecoder(), [], 0
    while (offset := json.decoder.WHITESPACE.match(text, offset).end()) < len(text):  # type: ignore[attr-defined]
        try:
            value, offset = decoder.raw_decode(text, offset)
            if is_too_deep(value):
                raise RecursionError
            require_whole_characters(value)
        except RecursionError:
            raise InputError(f"{path} is {TOO_DEEP}.", _WHAT_IS_READ) from None
        except ValueError as error:
            raise InputError(
                f"{path} is damaged JSON: {error}.",
                "Give the whole file as the tool wrote it, without its log. If it was stopped, run it again.",
            ) from None
        values += value if isinstance(value, list) else [value]
    return values
