"""Read a trace of real traffic, as Mooncake, Bailian, Azure or BurstGPT publish it, or a user writes it.

A trace gives each request's time and lengths, and no text. It may also give `hash_ids`, one for each block of
the input, which are equal where requests share that block.
"""

import heapq
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from ovbench.features.load.trace_lines import FORMAT_REMEDY, INPUT, OUTPUT, TIME, Fields, TraceLines, at_line
from ovbench.inputs.text import note
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_REQUESTS, MAX_TOKENS
from ovbench.schema.load import BLOCK_TOKENS, Arrival
from ovbench.schema.text import counted, excerpt

_Publisher = Literal["Bailian", "BurstGPT", "Mooncake"] | None
_BAILIAN_BLOCK_TOKENS = 16
# Requests further apart than this on average would be no load, so such timestamps cannot be seconds.
_LONGEST_USUAL_GAP_S = 30
_EXAMPLE_TIME = "2024-05-10 18:17:03.979"
_NAME_THE_UNIT = "Rename the field to timestamp_s or timestamp_ms."
# Not 1.7E+12, to which a spreadsheet rounds a Unix time.
_NUMBER = re.compile(r"-?\d{1,20}(\.\d+)?([eE]-\d+)?")
# Not 1.000, which is a thousand in much of Europe.
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(\.00?)?")
_HASH_ID = re.compile(r"[^\s,;\[\]'\"]+")


class _TraceEntry(NamedTuple):
    """One request of a trace. Entries sort by their time, and then by their line."""

    at_ms: float
    line: int
    input_tokens: int
    output_tokens: int
    hash_ids: str
    """The ids as one text, since millions of separate ones would fill the memory."""
    has_pictures: bool


def read_trace(path: Path, encoding: str | None = None) -> list[Arrival]:
    """Return a trace's first requests in order of time.

    It returns at most one more than can be replayed, so that the caller can tell that there are too many.
    """
    lines = TraceLines(path, encoding)
    publisher = _publisher(lines.names())
    block_tokens = _BAILIAN_BLOCK_TOKENS if publisher == "Bailian" else BLOCK_TOKENS
    requests = []
    for number, fields in lines:
        with at_line(path, number):
            requests.append(_parse_request(number, fields, publisher, block_tokens))
    if publisher == "Mooncake" and _has_whole_timestamp(lines):
        _check_milliseconds(requests, path)
    requests = _without_failed(requests, path)
    with_pictures = [request for request in requests if request.has_pictures]
    if with_pictures:
        note(
            f"{path}: {len(with_pictures):,} of {counted(len(requests), 'request')} had pictures. Text of "
            "the same length is sent in their place."
        )
    earliest = heapq.nsmallest(MAX_REQUESTS + 1, requests)
    return _as_arrivals(earliest, block_tokens)


def _publisher(names: set[str]) -> _Publisher:
    """Tell by its fields whose trace this is. All three write `timestamp`, but not in one unit."""
    if "parent_chat_id" in names:
        return "Bailian"
    if "Request tokens" in names:
        return "BurstGPT"
    if "hash_ids" in names or "input_length" in names:
        return "Mooncake"
    return None


def _has_whole_timestamp(lines: TraceLines) -> bool:
    """Tell whether the first request has a whole number as its `timestamp`."""
    for _, fields in lines:
        return fields.get("timestamp", "").isdigit()
    return False


def _check_milliseconds(requests: list[_TraceEntry], path: Path) -> None:
    """Refuse whole numbers under Mooncake's names that would make sense as seconds too."""
    times_ms = [request.at_ms for request in requests]
    span_ms = max(times_ms) - min(times_ms)
    if span_ms == 0:
        return
    # If the numbers were seconds, this would be the mean gap.
    mean_gap = span_ms / (len(requests) - 1)
    if mean_gap < _LONGEST_USUAL_GAP_S:
        raise InputError(
            f"{path}: the timestamps, which span {span_ms:,.0f}, could be seconds or milliseconds.",
            _NAME_THE_UNIT,
        )
    note(
        f"{path}: timestamp is read as milliseconds, as in Mooncake's traces, so this one lasts "
        f"{span_ms / 1000:,.1f} s. If it counts seconds, rename it to timestamp_s."
    )


def _parse_request(line: int, fields: Fields, publisher: _Publisher, block_tokens: int) -> _TraceEntry:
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
        raise InputError(f"{path} has no request with both input and output tokens.", FORMAT_REMEDY)
    if failed:
        note(
            f"{path}: {len(failed):,} of {counted(len(requests), 'request')} failed, with 0 input or output "
            f"tokens, and will be left out. The first is on line {failed[0].line}."
        )
    return answered


def _as_arrivals(requests: list[_TraceEntry], block_tokens: int) -> list[Arrival]:
    """Count the times from the first request, and number the hash ids as they first appear."""
    block_numbers: dict[str, int] = {}
    arrivals = []
    for request in requests:
        hash_ids = _HASH_ID.findall(request.hash_ids)
        for hash_id in hash_ids:
            block_numbers.setdefault(hash_id, len(block_numbers))
        arrivals.append(
            Arrival(
                line=request.line,
                at_ms=round(request.at_ms - requests[0].at_ms, 3),
                input_tokens=request.input_tokens,
                output_tokens=request.output_tokens,
                blocks=tuple(block_numbers[hash_id] for hash_id in hash_ids),
                block_tokens=block_tokens,
            )
        )
    return arrivals


def _field(fields: Fields, names: tuple[str, ...]) -> tuple[str, str]:
    """Return the name and the text of the first of these fields that is not empty."""
    for name in names:
        if fields.get(name):
            return name, fields[name]
    for name in names:
        if name in fields:
            raise InputError(f"the request's {name} is empty.", "Fill it in, or remove the line.")
    raise InputError(f"the request has no {names[0]} or {names[1]}.", FORMAT_REMEDY)


def _length(fields: Fields, names: tuple[str, ...]) -> int:
    """Read a number of tokens from the field that goes by one of these names."""
    name, text = _field(fields, names)
    match = _WHOLE_NUMBER.fullmatch(text)
    if not match or int(match[1]) > MAX_TOKENS:
        fix = f"It should be a whole number up to {MAX_TOKENS}. Correct the line, or remove it."
        raise InputError(f'{name} cannot be "{excerpt(text)}".', fix)
    return int(match[1])


def _time_ms(fields: Fields, publisher: _Publisher) -> float:
    """Read a request's time, from a number or from a date, which is in UTC unless it names a zone."""
    name, text = _field(fields, TIME)
    if _NUMBER.fullmatch(text):
        return float(text) * _unit_ms(name, text, publisher)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        fix = f"It should be a number such as 12.5, or a time such as {_EXAMPLE_TIME}."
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
    raise InputError(
        f"the timestamp {number} could be seconds or milliseconds.",
        f"{_NAME_THE_UNIT} If it is a spreadsheet's number for a date, write it as {_EXAMPLE_TIME} instead.",
    )


def _check_hash_ids(written: str, input_tokens: int, block_tokens: int) -> None:
    """Refuse hash ids that are garbled, or whose number does not fit the input's length."""
    # A spreadsheet's error, such as #N/A, would pass for an id, and make unrelated requests share a block.
    if "#" in written:
        raise InputError(f'hash_ids cannot be "{excerpt(written)}".', "Correct the cell, or empty it.")
    count = len(_HASH_ID.findall(written))
    # The last block may be a part of one, with or without an id.
    if count and abs(count - input_tokens / block_tokens) >= 1:
        raise InputError(
            f"{counted(input_tokens, 'token')} do not make {counted(count, 'block')} of {block_tokens}.",
            f"Give hash_ids one id for every {block_tokens} tokens of the input, or leave them out.",
        )
