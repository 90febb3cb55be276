"""A trace of real traffic, as Mooncake, Bailian, Azure or BurstGPT publish it, or as a user writes it."""

import heapq
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from ovbench.features.load.trace_lines import INPUT, OUTPUT, SHAPES, TIME, Fields, TraceLines, at_line
from ovbench.inputs.text import note
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_REQUESTS, MAX_TOKENS
from ovbench.schema.load import BLOCK_TOKENS, Arrival
from ovbench.schema.text import counted, excerpt

_Publisher = Literal["Bailian", "BurstGPT", "Mooncake"] | None
_BAILIAN_BLOCK_TOKENS = 16
# Traffic whose requests are further apart than this on average would be no load.
_LONGEST_USUAL_GAP_S = 30
_NAME_THE_UNIT = "Rename the field to timestamp_s or timestamp_ms."
_NUMBER = re.compile(r"-?\d{1,20}(\.\d+)?(e-\d+)?")
# Not 1.000, which is a thousand in much of Europe.
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(\.00?)?")
_HASH_ID = re.compile(r"[^\s,;\[\]'\"]+")


class _TraceEntry(NamedTuple):
    """The requests of a trace sort by their time, and then by their line."""

    at_ms: float
    line: int
    input_tokens: int
    output_tokens: int
    hash_ids: str
    """As written, since millions of separate ids would fill the memory."""
    has_pictures: bool


def read_trace(path: Path, encoding: str | None = None) -> list[Arrival]:
    """Read the requests in order of time, and no more than one over what a level takes."""
    lines = TraceLines(path, encoding)
    names = lines.names()
    publisher = _publisher(names)
    block_tokens = _BAILIAN_BLOCK_TOKENS if publisher == "Bailian" else BLOCK_TOKENS
    requests = []
    for number, fields in lines:
        with at_line(path, number):
            requests.append(_request(number, fields, publisher, block_tokens))
    if publisher == "Mooncake" and _counts_time(lines):
        _check_milliseconds(requests, path)
    requests = _without_failed(requests, path)
    if pictured := sum(request.has_pictures for request in requests):
        note(
            f"{path}: {pictured:,} of {counted(len(requests), 'request')} had pictures. Text of the same "
            "length is sent in their place."
        )
    return _arrivals(heapq.nsmallest(MAX_REQUESTS + 1, requests), block_tokens)


def _publisher(names: set[str]) -> _Publisher:
    """Tell by its fields whose trace this is. All three write `timestamp`, but not in one unit."""
    if "parent_chat_id" in names:
        return "Bailian"
    if "Request tokens" in names:
        return "BurstGPT"
    if "hash_ids" in names or "input_length" in names:
        return "Mooncake"
    return None


def _counts_time(lines: TraceLines) -> bool:
    """Tell whether the first request has a bare number as its `timestamp`."""
    _, fields = next(iter(lines), (0, {}))
    return fields.get("timestamp", "").isdigit()


def _check_milliseconds(requests: list[_TraceEntry], path: Path) -> None:
    """Refuse whole numbers under Mooncake's names that would make sense as seconds too."""
    times_ms = [request.at_ms for request in requests]
    span_ms = max(times_ms) - min(times_ms)
    if span_ms == 0:
        return
    if span_ms / (len(requests) - 1) < _LONGEST_USUAL_GAP_S:
        raise InputError(
            f"{path}: the timestamps, which span {span_ms:,.0f}, could be seconds or milliseconds.",
            _NAME_THE_UNIT,
        )
    note(
        f"{path}: timestamp is read as milliseconds, as in Mooncake's traces, so this one lasts "
        f"{span_ms / 1000:,.1f} s. If it counts seconds, rename it to timestamp_s."
    )


def _request(line: int, fields: Fields, publisher: _Publisher, block_tokens: int) -> _TraceEntry:
    if fields.get("NumImages", "") not in ("", "0"):
        raise InputError("the request has pictures, which are not replayed.", "Remove the lines with any.")
    input_tokens = _length(fields, INPUT)
    output_tokens = _length(fields, OUTPUT)
    at_ms = _time_ms(fields, publisher)
    hash_ids = fields.get("hash_ids", "")
    if hash_ids:
        _check_hash_ids(hash_ids, input_tokens, block_tokens)
    has_pictures = fields.get("type") == "image"
    return _TraceEntry(at_ms, line, input_tokens, output_tokens, hash_ids, has_pictures)


def _without_failed(requests: list[_TraceEntry], path: Path) -> list[_TraceEntry]:
    """Leave out the requests that lack an input or an answer, which is how a trace records a failure."""
    answered = []
    failed = []
    for request in requests:
        if request.input_tokens and request.output_tokens:
            answered.append(request)
        else:
            failed.append(request)
    if not answered:
        raise InputError(f"{path} has no request with both input and output tokens.", SHAPES)
    if failed:
        note(
            f"{path}: {len(failed):,} of {counted(len(requests), 'request')} failed, with 0 input or output "
            f"tokens, and will be left out. The first is on line {failed[0].line}."
        )
    return answered


def _arrivals(requests: list[_TraceEntry], block_tokens: int) -> list[Arrival]:
    """Count the times from the first request, and number the hash ids as they first appear."""
    block_numbers: dict[str, int] = {}
    arrivals = []
    for request in requests:
        hash_ids = _HASH_ID.findall(request.hash_ids)
        blocks = tuple(block_numbers.setdefault(hash_id, len(block_numbers)) for hash_id in hash_ids)
        arrivals.append(
            Arrival(
                line=request.line,
                at_ms=round(request.at_ms - requests[0].at_ms, 3),
                input_tokens=request.input_tokens,
                output_tokens=request.output_tokens,
                blocks=blocks,
                block_tokens=block_tokens,
            )
        )
    return arrivals


def _field(fields: Fields, names: tuple[str, ...]) -> tuple[str, str]:
    for name in names:
        if fields.get(name):
            return name, fields[name]
    raise InputError(f"the request has no {names[0]} or {names[1]}.", SHAPES)


def _length(fields: Fields, names: tuple[str, ...]) -> int:
    name, text = _field(fields, names)
    found = _WHOLE_NUMBER.fullmatch(text)
    if not found or int(found[1]) > MAX_TOKENS:
        fix = f"It should be a whole number up to {MAX_TOKENS}. Correct the line, or remove it."
        raise InputError(f'{name} cannot be "{excerpt(text)}".', fix)
    return int(found[1])


def _time_ms(fields: Fields, publisher: _Publisher) -> float:
    name, text = _field(fields, TIME)
    if _NUMBER.fullmatch(text):
        return float(text) * _unit_ms(name, text, publisher)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        fix = "It should be a number, or a time such as 2024-05-10 18:17:03.979."
        raise InputError(f'{name} cannot be "{excerpt(text)}".', fix) from None
    return 1000 * time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _unit_ms(name: str, number: str, publisher: _Publisher) -> int:
    """Return the milliseconds in a time's unit, which its field's name or else its publisher tells."""
    if name == "timestamp_ms":
        return 1
    if name == "timestamp_s" or publisher in ("Bailian", "BurstGPT"):
        return 1000
    # Other tools write seconds under Mooncake's names. Its own times are whole, and count from 0.
    is_unix_time_in_s = 1e9 < float(number) < 1e10
    if publisher == "Mooncake" and number.isdigit() and not is_unix_time_in_s:
        return 1
    raise InputError(f"the timestamp {number} could be seconds or milliseconds.", _NAME_THE_UNIT)


def _check_hash_ids(written: str, input_tokens: int, block_tokens: int) -> None:
    # As an id, a spreadsheet's error would make every request that has it share its input.
    if "#" in written:
        raise InputError(f'hash_ids cannot be "{excerpt(written)}".', "Correct the cell, or empty it.")
    count = len(_HASH_ID.findall(written))
    # The last block may be a part of one, with or without an id.
    if count and abs(count - input_tokens / block_tokens) >= 1:
        raise InputError(
            f"{counted(input_tokens, 'token')} do not make {counted(count, 'block')} of {block_tokens}.",
            f"Give hash_ids one id for every {block_tokens} tokens of the input, or leave them out.",
        )
