"""Read a report of llm_bench or llama-bench as if it were a result folder.

The readers turn a file into entries, one for each timed generation, and `assemble` makes a result of those.
"""

import json
from pathlib import Path
from typing import Any

from ovbench.features.llm_bench.checks import AS_WRITTEN, check_count
from ovbench.features.llm_bench.convert import llm_bench_entries
from ovbench.features.llm_bench.csv_reader import csv_runs
from ovbench.features.llm_bench.formats import Entry, assemble
from ovbench.features.llm_bench.json_reader import json_runs
from ovbench.features.llm_bench.llama_bench import llama_bench_entries
from ovbench.features.llm_bench.log_reader import log_runs
from ovbench.inputs.text import read_user_text, without_fence
from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import TOO_DEEP, TOO_MANY_VALUES, has_too_many_values, is_too_deep
from ovbench.schema.record import Stored
from ovbench.schema.text import require_whole_characters

_WHAT_IS_READ = (
    "Give a result folder, llm_bench's report (-r or -rj) or log, or the output of `llama-bench -o json`."
)


def import_report(path: Path, encoding: str | None = None) -> Stored:
    """Read llm_bench's CSV, JSON or log, or llama-bench's JSON. The content tells which, not the name."""
    text = read_user_text(path, encoding, drop_colours=True)
    entries = _read_entries(without_fence(text), path)
    if not entries:
        raise InputError(
            f"{path} holds no measurement.",
            f"{AS_WRITTEN} Of llm_bench, the numbered iterations are needed, not only averages.",
        )
    return assemble(entries, content_id(text))


def _read_entries(text: str, path: Path) -> list[Entry]:
    """Try the text as CSV, as a log and as JSON, in that order."""
    runs = csv_runs(text, path)
    if runs is None:
        runs = log_runs(text, path)
    if runs is not None:
        return llm_bench_entries(runs, path)
    if text.lstrip().startswith(("{", "[")):
        return _json_entries(_parse_json_values(text, path), path)
    raise InputError(
        f"{path} is no benchmark report: it is neither JSON, nor llm_bench's CSV or log.", _WHAT_IS_READ
    )


def _json_entries(values: list[Any], path: Path) -> list[Entry]:
    """Read JSON values that are all reports of llm_bench, or all tests of llama-bench."""
    if _all_have_key(values, "perfdata"):
        runs = []
        for report in values:
            runs += json_runs(report, path)
        check_count(sum(len(run) for run in runs), path)
        return llm_bench_entries(runs, path)
    if _all_have_key(values, "n_gen"):
        return llama_bench_entries(values, path)
    raise InputError(f"{path} is JSON, but not that of llm_bench or llama-bench.", _WHAT_IS_READ)


def _all_have_key(values: list[Any], key: str) -> bool:
    return all(isinstance(value, dict) and key in value for value in values)


def _parse_json_values(text: str, path: Path) -> list[Any]:
    """Parse all the JSON values of a text, and replace each outermost array by its items.

    Several values in a row come from `llama-bench -o jsonl`, or from files that were joined.
    """
    if has_too_many_values(text):
        raise InputError(f"{path} {TOO_MANY_VALUES}.", _WHAT_IS_READ)
    decoder = json.JSONDecoder()
    values = []
    offset = _skip_whitespace(text, 0)
    while offset < len(text):
        try:
            value, end = decoder.raw_decode(text, offset)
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
        if isinstance(value, list):
            values.extend(value)
        else:
            values.append(value)
        offset = _skip_whitespace(text, end)
    return values


def _skip_whitespace(text: str, offset: int) -> int:
    """Return the offset just after the JSON whitespace, if any, that starts at `offset`."""
    return int(json.decoder.WHITESPACE.match(text, offset).end())  # type: ignore[attr-defined]
