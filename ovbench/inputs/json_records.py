"""The records of a JSON Lines or JSON file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ovbench.inputs.records import Record, field_name, is_message_list, is_metadata, shown
from ovbench.inputs.text import format_suffix, line_at, note
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import (
    MAX_NESTING,
    MAX_STREAMED_RECORD_CHARS,
    TOO_DEEP,
    TOO_MANY_VALUES,
    has_too_many_values,
)

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
# What may stand between two records: blank space, a comma, a comment.
_GAP = re.compile(r"(?:[\s,]++|(?:#|//).*+)*+")


def json_records(text: str, path: Path) -> Iterator[Record]:
    if has_too_many_values(text):
        raise InputError(f"{path} {TOO_MANY_VALUES}.", "Split it, or remove the fields that are not read.")
    start = _skip_gap(text, 0)
    if start == len(text):
        return
    first, end = _value_at(text, start, path)
    alone = _skip_gap(text, end) == len(text)
    match first:
        case {"prompts": list(items), **rest} if alone:
            _check_beside_prompts(rest, items, path)
            yield from (Record(f"item {number}", item) for number, item in enumerate(items, 1))
        case list() if alone and not _is_conversation(first, text, start, end, path):
            for number, record in enumerate(_sequence(text, start + 1, end - 1, path), 1):
                yield Record(f"{record.place}, item {number}", record.value)
        case _:
            yield from _sequence(text, start, len(text), path)


def streamed_records(pieces: Iterator[str], path: Path) -> Iterator[Record]:
    """Of an array or of JSON Lines, with only a window of the text in memory."""
    text, counted, line, number = next(pieces), 0, 1, 0
    in_array = text.lstrip().startswith("[") and format_suffix(path) not in JSON_LINES_SUFFIXES
    start = text.index("[") + 1 if in_array else 0
    end = re.compile(r"\]\s*" if in_array else "")
    while True:
        start = _skip_gap(text, start)
        line, counted = line + text.count("\n", counted, start), start
        if len(text) - start < MAX_STREAMED_RECORD_CHARS and (piece := next(pieces, "")):
            text, counted, start = text[start:] + piece, 0, 0
            continue
        if end.fullmatch(text, start):
            return
        number += 1
        place = f"line {line}, item {number}" if in_array else f"line {line}"
        try:
            value, start = _decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, {place}: not valid JSON, or over {MAX_STREAMED_RECORD_CHARS:,} characters.",
                "Check that the file is whole. At this size it must be one array of records, "
                "or JSON Lines with a name that ends in .jsonl.",
            ) from error
        except InputError as error:
            raise InputError(f"{path}, {place}: {error.cause}", error.fix) from error
        yield Record(place, value)


def _check_beside_prompts(fields: dict[object, object], items: list[object], path: Path) -> None:
    if fields.get("prompt_files"):
        raise InputError(
            f'{path}: with "prompt_files", its prompts are the names of files, as in an agent\'s scenario.',
            "Put their text into the records.",
        )
    if shared := next((name for name in map(str, fields) if name != "id" and not is_metadata(name)), None):
        raise InputError(
            f'{path}: {shown(shared)} stands beside "prompts", and would be left out.',
            "Put it into each record, or remove it.",
        )
    # MLPerf Client's. Before its version 2, each prompt was a string with one model's template in it.
    match fields:
        case {"model_config": {"search": {"max_length": int(length)}}}:
            is_raw = not fields.get("apply_chat_template") and all(isinstance(one, str) for one in items)
            note(
                f'{path}: its "model_config" is not applied. '
                f"It asks for --max-new-tokens {length}{' --raw' * is_raw}."
            )


def _is_conversation(items: list[object], text: str, start: int, end: int, path: Path) -> bool:
    """Whether a file's only array holds one prompt's turns rather than several prompts."""
    if is_message_list(items):
        return True
    suffix = format_suffix(path)
    could_be_turns = len(items) > 1 and all(isinstance(item, str) for item in items)
    if not could_be_turns or suffix == ".json" or "\n" in text[start:end]:
        return False
    if suffix in JSON_LINES_SUFFIXES:
        return True
    raise InputError(
        f"{path}, line {line_at(text, start)}: this list could be several prompts or the turns of one.",
        "End the file's name in .json for several prompts, or in .jsonl for one conversation.",
    )


def _sequence(text: str, offset: int, stop: int, path: Path) -> Iterator[Record]:
    line, counted = 1, 0
    while (start := _skip_gap(text, offset)) < stop:
        line += text.count("\n", counted, start)
        counted = start
        value, offset = _value_at(text, start, path)
        if isinstance(value, str) and stop == len(text) and not _ends_line(text, offset):
            # Otherwise "id","text" or "say ""hi""" from a spreadsheet would become several prompts.
            raise InputError(
                f"{path}, line {line}: more text follows the closing quote.",
                'Put one string on each line, and write a quote inside it as \\".',
            )
        yield Record(f"line {line}", value)


def _ends_line(text: str, offset: int) -> bool:
    gap_end = _skip_gap(text, offset)
    return gap_end == len(text) or "\n" in text[offset:gap_end]


def _skip_gap(text: str, offset: int) -> int:
    gap = _GAP.match(text, offset)
    return gap.end() if gap else offset


def _value_at(text: str, start: int, path: Path) -> tuple[object, int]:
    try:
        return _decode(text, start)
    except json.JSONDecodeError as error:
        raise _syntax_error(error, start, path) from error
    except InputError as error:
        raise InputError(f"{path}, line {line_at(text, start)}: {error.cause}", error.fix) from error


def _decode(text: str, start: int) -> tuple[object, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
        return _with_field_names(value), end
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError) as error:
        cause = (
            "a number has too many digits." if isinstance(error, ValueError) else f"a value is {TOO_DEEP}."
        )
        raise InputError(cause, "Remove the field that holds it.") from error


def _syntax_error(error: json.JSONDecodeError, start: int, path: Path) -> InputError:
    # Python points at the bracket before 3.13, and at the comma since.
    before = error.doc[: error.pos].rstrip().removesuffix(",")
    if re.match(r",\s*[\]}]", error.doc[len(before) :].lstrip()):
        return InputError(
            f"{path}, line {line_at(before, len(before))}: JSON allows no comma before a closing bracket.",
            "Remove the comma.",
        )
    # An unclosed record is noticed only on a later line, so name where it began too.
    first_line = line_at(error.doc, start)
    began = f", in the value that starts on line {first_line}" if first_line != error.lineno else ""
    problem = error.msg.removesuffix(" at").removesuffix(" starting")
    return InputError(
        f"{path}, line {error.lineno}: not valid JSON at column {error.colno}{began} ({problem}).",
        'Close every quote and bracket, use straight double quotes, and inside text write \\", \\\\ and \\n.',
    )


def _with_field_names(value: object, depth: int = 0, as_written: bool = False) -> object:
    """Turns the decoder's tuples of pairs into objects. The names in a schema are the user's own."""
    if not isinstance(value, (list, tuple)):
        return value
    if depth >= MAX_NESTING:
        raise RecursionError
    if isinstance(value, list):
        return [_with_field_names(item, depth + 1, as_written) for item in value]
    fields: dict[str, object] = {}
    for written, item in value:
        name = written if as_written else field_name(written)
        if name in fields and (as_written or name == "answer" or not is_metadata(name)):
            raise InputError(f"one object has {shown(name)} twice.", "Keep one, or make two records.")
        fields[name] = _with_field_names(item, depth + 1, as_written or name == "response_format")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=tuple)
