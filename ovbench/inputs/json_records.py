"""The records of a JSON Lines or JSON file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ovbench.inputs.records import Record, field_name, is_message_list, is_metadata, shown
from ovbench.inputs.text import line_at
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import TOO_DEEP, TOO_MANY_VALUES, has_too_many_values, is_too_deep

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
            if shared := next(
                (name for name in map(str, rest) if name != "id" and not is_metadata(name)), None
            ):
                raise InputError(
                    f'{path}: {shown(shared)} stands beside "prompts", and would be left out.',
                    "Put it into each record, or remove it.",
                )
            yield from (Record(f"item {number}", item) for number, item in enumerate(items, 1))
        case list() if alone and not _is_conversation(first, text, start, end, path):
            for number, record in enumerate(_sequence(text, start + 1, end - 1, path), 1):
                yield Record(f"{record.place}, item {number}", record.value)
        case _:
            yield from _sequence(text, start, len(text), path)


def _is_conversation(items: list[object], text: str, start: int, end: int, path: Path) -> bool:
    """Whether a file's only array holds one prompt's turns rather than several prompts."""
    if is_message_list(items):
        return True
    suffix = path.suffix.lower()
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
    fix = "Remove the field that holds it."
    try:
        value, end = _DECODER.raw_decode(text, start)
        if not is_too_deep(value):
            return value, end
        cause = f"a value is {TOO_DEEP}."
    except RecursionError:
        cause = f"a value is {TOO_DEEP}."
    except json.JSONDecodeError as error:
        raise _syntax_error(error, start, path) from error
    except ValueError:
        cause = "a number has too many digits."
    except InputError as error:
        cause, fix = error.cause, error.fix
    raise InputError(f"{path}, line {line_at(text, start)}: {cause}", fix)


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


def _fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for written, value in pairs:
        name = field_name(written)
        if name in fields and (name == "answer" or not is_metadata(name)):
            raise InputError(f'one object has "{name}" twice.', "Keep one, or make two records.")
        fields[name] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_fields)
