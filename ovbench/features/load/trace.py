"""A trace of real traffic: Mooncake's JSON Lines, or a CSV of times and lengths as Azure publishes."""

import contextlib
import csv
import heapq
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ovbench.inputs.text import as_text, note, open_user_file
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_FILE_BYTES, MAX_REQUESTS, MAX_TITLE_LINES, MAX_TOKENS
from ovbench.schema.load import BLOCK_TOKENS, Arrival
from ovbench.schema.text import counted, excerpt

_TIME = ("timestamp", "timestamp_ms", "timestamp_s")
_INPUT = ("input_length", "ContextTokens", "input_tokens")
_OUTPUT = ("output_length", "GeneratedTokens", "output_tokens")
_NAMES = {
    name.lower().replace("_", ""): name for name in (*_TIME, *_INPUT, *_OUTPUT, "hash_ids", "NumImages")
}
_SHAPES = (
    "A trace is JSON Lines with timestamp, input_length and output_length, or a CSV with the columns "
    "TIMESTAMP, ContextTokens and GeneratedTokens."
)
_Fields = Mapping[str | None, Any]


def read_trace(path: Path, encoding: str | None = None) -> list[Arrival]:
    """In order of time, and no more than one over what a level takes."""
    lines = _first_lines(path, encoding)
    filled = [(number, line) for number, line in enumerate(lines, 1) if re.match(r"[\s,;\"]*+[^#]", line)]
    is_json = any(line.lstrip().startswith("{") for _, line in filled[:MAX_TITLE_LINES])
    header, delimiter = ([], "") if is_json else _header(filled, path)
    requests = []
    for number, line in filled:
        try:
            if fields := _json_fields(line) if is_json else _row_fields(line, header, delimiter):
                lengths = _length(fields, _INPUT), _length(fields, _OUTPUT)
                requests.append((_time_ms(fields), number, *lengths, _hash_ids(fields, lengths[0])))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error.cause}", error.fix) from None
    if not requests:
        raise InputError(f"{path} has no request.", _SHAPES)
    requests = heapq.nsmallest(MAX_REQUESTS + 1, requests)
    blocks: dict[object, int] = {}
    return [
        Arrival(
            line=line,
            at_ms=round(at_ms - requests[0][0], 3),
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            blocks=tuple(blocks.setdefault(each, len(blocks)) for each in hash_ids),
        )
        for at_ms, line, input_tokens, output_tokens, hash_ids in requests
    ]


def _first_lines(path: Path, encoding: str | None) -> list[str]:
    """Azure's week of traffic is a gigabyte, and far more than a level takes."""
    with open_user_file(path) as file:
        start, has_more = file.read(MAX_FILE_BYTES), file.read(1)
    lines = as_text(start, path, encoding).split("\n")
    if has_more:
        del lines[-1]
        note(
            f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, so only {len(lines):,} lines of it are read."
        )
    return lines


def _name(written: str) -> str | None:
    return _NAMES.get(re.sub(r"[\W_]", "", written.lower()))


def _header(filled: list[tuple[int, str]], path: Path) -> tuple[list[str | None], str]:
    """Takes it off `filled`, with any title above it."""
    for index, (_, line) in enumerate(filled[: MAX_TITLE_LINES + 1]):
        for delimiter in ",;\t|":
            names = list(map(_name, line.split(delimiter)))
            if sum(map(bool, names)) > 1:
                del filled[: index + 1]
                return names, delimiter
    raise InputError(f"{path} has neither a JSON object on each line nor a trace's columns.", _SHAPES)


def _row_fields(line: str, header: list[str | None], delimiter: str) -> _Fields | None:
    try:
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
    except csv.Error as error:
        raise InputError(f"this is no row of a table: {error}.", _SHAPES) from None
    if any(cells[len(header) :]):
        raise InputError("the row has more cells than the header.", "Write numbers without commas.")
    fields = dict(zip(header, cells, strict=False))
    # The header comes again where two files were joined.
    return None if any(name and _name(cell) == name for name, cell in fields.items()) else fields


def _json_fields(line: str) -> _Fields:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict) and record:
            return {_name(key): value for key, value in record.items()}
    raise InputError("this is not one whole JSON object.", _SHAPES)


def _field(fields: _Fields, names: tuple[str, ...]) -> tuple[str, str]:
    for name in names:
        if fields.get(name) not in (None, ""):
            return name, str(fields[name])
    raise InputError(f"the request has no {names[0]} or {names[1]}.", _SHAPES)


def _length(fields: _Fields, names: tuple[str, ...]) -> int:
    name, text = _field(fields, names)
    # Not 1.000, which is a thousand in much of Europe.
    if not (found := re.fullmatch(r"(\d{1,9})(\.00?)?", text)) or not 0 < int(found[1]) <= MAX_TOKENS:
        fix = f"It should be a whole number from 1 to {MAX_TOKENS}. Correct the line, or remove it."
        raise InputError(f'{name} cannot be "{excerpt(text)}".', fix)
    return int(found[1])


def _time_ms(fields: _Fields) -> float:
    name, text = _field(fields, _TIME)
    if re.fullmatch(r"-?\d{1,20}(\.\d+)?(e-\d+)?", text):
        # Mooncake counts milliseconds, but most tables of other origin count seconds.
        as_mooncake = not isinstance(fields[name], str) or ("input_length" in fields and text.isdigit())
        is_unix_time_in_s = 1e9 < float(text) < 1e10
        if name == "timestamp" and (is_unix_time_in_s or not as_mooncake):
            raise InputError(
                f"the timestamp {text} could be seconds or milliseconds.",
                "Name it timestamp_s or timestamp_ms.",
            )
        return float(text) * (1000 if name == "timestamp_s" else 1)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        fix = "It should be a number, or a time such as 2024-05-10 18:17:03.979."
        raise InputError(f'{name} cannot be "{excerpt(text)}".', fix) from None
    return 1000 * time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _hash_ids(fields: _Fields, input_tokens: int) -> list[str]:
    if fields.get("NumImages") not in (None, "", "0", 0):
        raise InputError("the request has pictures, which are not replayed.", "Remove the lines with any.")
    ids = re.findall(r"[^\s,;\[\]'\"]+", str("" if fields.get("hash_ids") is None else fields["hash_ids"]))
    # The last block may be a part of one, with or without an id.
    if ids and abs(len(ids) - input_tokens / BLOCK_TOKENS) >= 1:
        raise InputError(
            f"{counted(input_tokens, 'token')} do not make {counted(len(ids), 'block')} of {BLOCK_TOKENS}.",
            f"Give hash_ids one id for every {BLOCK_TOKENS} tokens of the input, or leave them out.",
        )
    return ids
