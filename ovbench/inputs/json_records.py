"""The records of a JSON Lines or JSON file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ovbench.inputs.error_values import ERROR_VALUE
from ovbench.inputs.messages import is_message_list
from ovbench.inputs.records import Fields, Record, field_name, filled_names, note_unused, shown
from ovbench.inputs.shapes import ID_FIELDS, TEXT_FIELDS, may_be_used
from ovbench.inputs.text import format_suffix, line_at
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import (
    MAX_NESTING,
    MAX_STREAMED_RECORD_CHARS,
    TOO_DEEP,
    TOO_MANY_VALUES,
    has_too_many_values,
)

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
# What may stand between two records: blank space, a comma, a comment. In a file that was made in a
# spreadsheet, a line such as #REF! is a lost record and no comment.
_GAP = re.compile(rf"(?:[\s,]++|(?!{ERROR_VALUE}[ ,]*+$)(?:#|//).*+)*+", re.MULTILINE)
_SCHEMA_FIELDS = ("response_format", "schema")


def json_records(text: str, path: Path) -> Iterator[Record]:
    if has_too_many_values(text):
        raise InputError(f"{path} {TOO_MANY_VALUES}.", "Split it, or remove the fields that are not read.")
    start = _skip_gap(text, 0)
    if start == len(text):
        return
    first, end = _value_at(text, start, path)
    alone = _skip_gap(text, end) == len(text)
    match first:
        case {"prompts": list(items)} if alone and isinstance(first, dict):
            yield from _listed_records(first, "prompts", items, path)
        case {"data": list(items)} if alone and isinstance(first, dict) and _is_squad(items):
            yield from _listed_records(first, "data", items, path)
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


def _is_squad(items: list[object]) -> bool:
    return bool(items) and all(isinstance(item, dict) and "paragraphs" in item for item in items)


def _listed_records(file: Fields, key: str, items: list[object], path: Path) -> Iterator[Record]:
    """Give the items of a file that is one object. A system prompt or a length beside them is for each."""
    beside = {name: file[name] for name in filled_names(file) if name != key}
    if beside.get("prompt_files"):
        raise InputError(
            f'{path}: with "prompt_files", its prompts are the names of files, as in an agent\'s scenario.',
            "Put their text into the records.",
        )
    shared = _take_mlperf_settings(beside, items)
    for name in list(beside):
        if may_be_used(name) and name not in (*ID_FIELDS, *TEXT_FIELDS):
            shared[name] = beside.pop(name)
    note_unused(f'{path}, beside "{key}"', beside)
    for number, item in enumerate(items, 1):
        fields = item if isinstance(item, dict) else {"prompt": item}
        yield Record(f"item {number}", shared | fields)


def _take_mlperf_settings(beside: Fields, items: list[object]) -> Fields:
    match beside:
        case {"model_config": {"search": {"max_length": int(length), **search}, **config}}:
            del beside["model_config"]
            beside |= {f"model_config.{name}": value for name, value in config.items()}
            beside |= {f"model_config.search.{name}": value for name, value in search.items()}
            # Before MLPerf Client 2, each prompt was a string with one model's chat template in it.
            wants_template = beside.pop("apply_chat_template", False)
            if not wants_template and all(isinstance(item, str) for item in items):
                return {"max_new_tokens": length, "raw": True}
            return {"max_new_tokens": length}
    return {}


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
        if name in fields and (as_written or name == "answer" or may_be_used(name)):
            raise InputError(f"one object has {shown(name)} twice.", "Keep one, or make two records.")
        fields[name] = _with_field_names(item, depth + 1, as_written or name in _SCHEMA_FIELDS)
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=tuple)
