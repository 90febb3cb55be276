"""The records of a JSON Lines or JSON file.

A record is one JSON value, with the place where a user finds it. The names of its fields are put in lower
case. A gap is the blank space, commas and comments between two records.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ovbench.inputs import mlperf
from ovbench.inputs.error_values import ERROR_VALUE
from ovbench.inputs.messages import is_message_list
from ovbench.inputs.records import Fields, Record, field_name, filled_names, note_unused, shown
from ovbench.inputs.shapes import ID_FIELDS, TEXT_FIELDS, may_be_used
from ovbench.inputs.text import format_suffix, line_at
from ovbench.inputs.tools import CALL_FIELDS, TOOL_FIELDS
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
# The names inside these are the user's own, and reach the model.
_VERBATIM_FIELDS = ("response_format", "schema", *TOOL_FIELDS, *CALL_FIELDS, "function", "arguments")
# It gives an object as a tuple of (name, value) pairs, in which a repeated name can still be seen.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)


def json_records(text: str, path: Path, encoding: str | None = None) -> Iterator[Record]:
    """Yield the records of a JSON text.

    If the text is a single value, they are the items of its "prompts", of SQuAD's "data", or of the array
    that it is, unless that array is one conversation. Otherwise each value is a record, as in JSON Lines.
    `encoding` is for any files that the text names.
    """
    if has_too_many_values(text):
        raise InputError(f"{path} {TOO_MANY_VALUES}.", "Split it, or remove the fields that are not read.")
    start = _skip_gap(text, 0)
    if start == len(text):
        return
    first_value, end = _value_at(text, start, path)
    is_only_value = _skip_gap(text, end) == len(text)

    if is_only_value and isinstance(first_value, dict):
        prompts = first_value.get("prompts")
        if isinstance(prompts, list):
            yield from _wrapped_records(first_value, "prompts", prompts, path, encoding)
            return
        articles = first_value.get("data")
        if isinstance(articles, list) and _is_squad(articles):
            yield from _wrapped_records(first_value, "data", articles, path, encoding)
            return

    if (
        is_only_value
        and isinstance(first_value, list)
        and not _is_conversation(first_value, text, start, end, path)
    ):
        # Read the array again between its brackets, to learn the line of each item.
        items = _records_between(text, start + 1, end - 1, path)
        for number, item in enumerate(items, 1):
            yield Record(f"{item.place}, item {number}", item.value)
    else:
        yield from _records_between(text, start, len(text), path)


def streamed_records(pieces: Iterator[str], path: Path) -> Iterator[Record]:
    """Yield the records of an array or of JSON Lines, with only a window of the text in memory.

    `pieces` are the consecutive parts of the file's text. There must be at least one.
    """
    window = next(pieces)
    is_array = window.lstrip().startswith("[") and format_suffix(path) not in JSON_LINES_SUFFIXES
    if is_array:
        offset = window.index("[") + 1
        end_of_file = re.compile(r"\]\s*")
    else:
        offset = 0
        end_of_file = re.compile("")

    line = 1
    lines_counted_to = 0
    item_number = 0
    while True:
        offset = _skip_gap(window, offset)
        line += window.count("\n", lines_counted_to, offset)
        lines_counted_to = offset
        # Move the window on until it can hold the longest record, or the file ends.
        if len(window) - offset < MAX_STREAMED_RECORD_CHARS:
            piece = next(pieces, "")
            if piece:
                window = window[offset:] + piece
                offset = 0
                lines_counted_to = 0
                continue
        if end_of_file.fullmatch(window, offset):
            return

        item_number += 1
        place = f"line {line}, item {item_number}" if is_array else f"line {line}"
        try:
            value, offset = _decode(window, offset)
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


def _wrapped_records(
    wrapper: Fields, key: str, items: list[object], path: Path, encoding: str | None
) -> Iterator[Record]:
    """Yield the items that a file's only object lists under `key`.

    A setting beside the list, such as a system prompt or a length, applies to each item.
    """
    other_fields = {name: wrapper[name] for name in filled_names(wrapper) if name != key}
    if other_fields.pop("prompt_files", False):
        items = mlperf.with_texts_of_files(items, path, encoding)
    if mlperf.is_scenario(items):
        items = [mlperf.scenario_record(items, path)]
    shared_fields = mlperf.take_settings(other_fields, items)
    for name in list(other_fields):
        if may_be_used(name) and name not in (*ID_FIELDS, *TEXT_FIELDS):
            shared_fields[name] = other_fields.pop(name)
    note_unused(f'{path}, beside "{key}"', other_fields)
    for number, item in enumerate(items, 1):
        fields = item if isinstance(item, dict) else {"prompt": item}
        yield Record(f"item {number}", shared_fields | fields)


def _is_conversation(items: list[object], text: str, start: int, end: int, path: Path) -> bool:
    """Tell whether a file's only array, `text[start:end]`, is one prompt's turns and not several prompts.

    Strings on a single line could be either. The file's suffix then decides, or else the file is refused.
    """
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


def _records_between(text: str, offset: int, stop: int, path: Path) -> Iterator[Record]:
    """Yield each JSON value from `offset` to `stop`, which span the file or the inside of its array."""
    is_top_level = stop == len(text)
    line = 1
    lines_counted_to = 0
    start = _skip_gap(text, offset)
    while start < stop:
        line += text.count("\n", lines_counted_to, start)
        lines_counted_to = start
        value, end = _value_at(text, start, path)
        if isinstance(value, str) and is_top_level and not _ends_line(text, end):
            # Otherwise "id","text" or "say ""hi""" from a spreadsheet would become several prompts.
            raise InputError(
                f"{path}, line {line}: more text follows the closing quote.",
                'Put one string on each line, and write a quote inside it as \\".',
            )
        yield Record(f"line {line}", value)
        start = _skip_gap(text, end)


def _ends_line(text: str, offset: int) -> bool:
    """Tell whether only a gap lies between this offset and the end of its line."""
    gap_end = _skip_gap(text, offset)
    return gap_end == len(text) or "\n" in text[offset:gap_end]


def _skip_gap(text: str, offset: int) -> int:
    gap = _GAP.match(text, offset)
    return gap.end() if gap else offset


def _value_at(text: str, start: int, path: Path) -> tuple[object, int]:
    """Return the JSON value at an offset, and the offset of its end. Errors name the file and the line."""
    try:
        return _decode(text, start)
    except json.JSONDecodeError as error:
        raise _syntax_error(error, start, path) from error
    except InputError as error:
        raise InputError(f"{path}, line {line_at(text, start)}: {error.cause}", error.fix) from error


def _decode(text: str, start: int) -> tuple[object, int]:
    """Return the JSON value at an offset, and the offset of its end. The caller words a syntax error."""
    fix = "Remove the field that holds it."
    try:
        value, end = _DECODER.raw_decode(text, start)
        return _with_field_names(value), end
    except json.JSONDecodeError:
        # It is a ValueError too, and must not be taken for the one below.
        raise
    except ValueError as error:
        raise InputError("a number has too many digits.", fix) from error
    except RecursionError as error:
        raise InputError(f"a value is {TOO_DEEP}.", fix) from error


def _syntax_error(error: json.JSONDecodeError, start: int, path: Path) -> InputError:
    """Word the error for invalid JSON in the value that begins at the offset `start`."""
    # For a trailing comma, Python points at the bracket before 3.13, and at the comma since.
    before = error.doc[: error.pos].rstrip().removesuffix(",")
    after = error.doc[len(before) :].lstrip()
    if re.match(r",\s*[\]}]", after):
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


def _with_field_names(value: object, depth: int = 0, keep_names: bool = False) -> object:
    """Turn the decoder's tuples of pairs into dicts, with each name in its usual form.

    The names inside a JSON schema, a tool or a call are kept as written. A name that comes twice is
    refused where its value could matter.
    """
    if not isinstance(value, (list, tuple)):
        return value
    if depth >= MAX_NESTING:
        # `_decode` words this as it does the decoder's own RecursionError.
        raise RecursionError
    if isinstance(value, list):
        return [_with_field_names(item, depth + 1, keep_names) for item in value]
    fields: dict[str, object] = {}
    for written_name, item in value:
        name = written_name if keep_names else field_name(written_name)
        if name in fields and (keep_names or name == "answer" or may_be_used(name)):
            raise InputError(f"one object has {shown(name)} twice.", "Keep one, or make two records.")
        is_verbatim = keep_names or name in _VERBATIM_FIELDS
        fields[name] = _with_field_names(item, depth + 1, keep_names=is_verbatim)
    return fields
