"""Prompts from a built-in suite, a user's file or the command line."""

import codecs
import difflib
import heapq
import io
import json
import os
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ovbench.inputs.pictures import describe_picture
from ovbench.inputs.records import (
    Record,
    UnusableConversationError,
    checked_text,
    field_name,
    shown,
    to_prompt,
    with_field,
)
from ovbench.inputs.text import ZIP_START, as_text, nearest_path, note, open_user_file, without_fence
from ovbench.schema.case import Prompt
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_FILE_BYTES, MAX_LINES, MAX_RECORDS
from ovbench.schema.text import counted, listed

# Brackets and then a key, a string or nothing: "[INST] Hello" and "{name} is here" are prose.
_JSON_START = re.compile(r"""\s*+[\[{][\s\[\]{}]*+(?:["'“]|\w+\s*:\s*["']|\Z)""")
_PICTURE_FIELDS = ("image", "media")
_PIECE_BYTES = 4 * 2**20


class _Entry(NamedTuple):
    position: int
    place: str
    prompt: Prompt
    pictures: list[str]
    """Their files are read only if the prompt is drawn."""


def suite_names() -> list[str]:
    return sorted(path.stem for path in _suite_folder().glob("*.jsonl"))


def load_prompts(
    file_or_suite: str,
    encoding: str | None = None,
    *,
    field: str | None = None,
    sample: int | None = None,
    seed: int = 0,
) -> tuple[Prompt, ...]:
    """The prompts of a suite or a file. Those without an id get p1, p2, ... by position.

    `field` holds the text in a file's records. `sample` draws that many prompts, and keeps their order.
    """
    # os.path, since pathlib raises on an unknown ~user or a name that is too long.
    path = Path(os.path.expanduser(file_or_suite))  # noqa: PTH111
    exists = bool(file_or_suite) and os.path.exists(path)  # noqa: PTH110
    if (suite := file_or_suite if exists else file_or_suite.lower()) in suite_names():
        lines = (_suite_folder() / f"{suite}.jsonl").read_bytes().splitlines()
        entries = _entries((Record("", json.loads(line)) for line in lines), path, None)
    elif exists:
        field = field and field_name(field)
        entries = _entries(_records(path, encoding, field, bool(sample)), path, field)
    else:
        raise _not_found(file_or_suite, path)
    taken = (
        _draw(entries, min(sample, MAX_RECORDS + 1), seed)
        if sample
        else list(islice(entries, MAX_RECORDS + 1))
    )
    if not taken:
        raise InputError(f"{path} holds no prompts.", "Add one, or name a built-in suite.")
    if len(taken) > MAX_RECORDS:
        raise InputError(f"{path} holds more than {MAX_RECORDS:,} prompts.", "Draw fewer with --sample N.")
    if sample and len(taken) < sample:
        note(f"{path} has only {counted(len(taken), 'prompt')}, so --sample {sample} takes all.")
    places: dict[str, str] = {}
    for _, place, prompt, _ in taken:
        if prompt.id in places:
            raise InputError(
                f'{path}, {place}: the id "{prompt.id}" is already used by {places[prompt.id]}.',
                "Give each prompt an id of its own.",
            )
        places[prompt.id] = place
    return tuple(_with_pictures(entry, path) for entry in taken)


def prompts_from_texts(texts: Sequence[str]) -> tuple[Prompt, ...]:
    """One prompt for each text, exactly as given."""
    return tuple(
        Prompt(id=f"p{position}", turns=(checked_text(text, f"prompt {position}"),))
        for position, text in enumerate(texts, 1)
    )


def _entries(records: Iterable[Record], path: Path, field: str | None) -> Iterator[_Entry]:
    unusable, example, position = 0, "", 0
    left_out: set[str] = set()
    for position, (place, value) in enumerate(records, 1):
        try:
            fields, lost = with_field(value, field) if field else (value, [])
            left_out.update(lost)
            pictures = _take_pictures(fields)
            yield _Entry(position, place, to_prompt(fields, f"p{position}"), pictures)
        except UnusableConversationError as error:
            unusable, example = unusable + 1, example or f"{place}: {error.cause}"
        except InputError as error:
            raise InputError(f"{path}, {place}: {error.cause}", error.fix) from error
    if unusable and unusable == position:
        raise InputError(
            f"{path} has no conversation that can be used. See {example}",
            'Start each with {"from": "human", "value": "..."}.',
        )
    if unusable:
        note(f"{path}: left out {unusable:,} of {position:,} conversations as unusable, such as {example}")
    if left_out:
        note(f"{path}: --prompt-field sends {shown(field)} without {listed(map(shown, sorted(left_out)))}.")


def _draw(entries: Iterable[_Entry], count: int, seed: int) -> list[_Entry]:
    """Those with the lowest lots, so a larger sample holds the smaller one."""
    # Of this module, only random() is promised to give the same numbers in every Python.
    lot = random.Random(seed).random
    return sorted(heapq.nsmallest(count, entries, key=lambda _: lot()))


def _take_pictures(fields: object) -> list[str]:
    named = [fields.pop(key, None) for key in _PICTURE_FIELDS] if isinstance(fields, dict) else []
    return [
        checked_text(file, "a picture's path")
        for one in filter(None, named)
        for file in (one if isinstance(one, list) else [one])
    ]


def _with_pictures(entry: _Entry, path: Path) -> Prompt:
    """A picture's path is counted from the prompt file's folder."""
    try:
        images = tuple(describe_picture(path.parent / file) for file in entry.pictures)
    except InputError as error:
        raise InputError(f"{path}, {entry.place}: {error.cause}", error.fix) from error
    return entry.prompt.model_copy(update={"images": images}) if images else entry.prompt


def _suite_folder() -> Path:
    """The wheel carries the suites inside the package; a checkout has them at its top."""
    package = Path(__file__).resolve().parent
    packaged = package / "builtin"
    return packaged if packaged.is_dir() else package.parents[1] / "prompts"


def _not_found(name: str, path: Path) -> InputError:
    suites = suite_names()
    alike = difflib.get_close_matches(path.stem.lower(), suites, n=1) if len(path.parts) == 1 else []
    nearest = nearest_path(path) or next(iter(alike), None)
    hint = f'Did you mean "{nearest}"?' if nearest else "Check the path; to give a prompt's text, use -p."
    return InputError(
        f'there is no prompt file or suite "{name}".', f"{hint} The suites are: {', '.join(suites)}."
    )


def _records(path: Path, encoding: str | None, field: str | None, sampled: bool) -> Iterator[Record]:
    """Each reader is imported only for a file that needs it."""
    with open_user_file(path) as file:
        data = file.read(MAX_FILE_BYTES + 1)
        is_json = _JSON_START.match(data[:_PIECE_BYTES].decode("utf-8-sig", "replace"))
        too_large = len(data) > MAX_FILE_BYTES
        if too_large or (is_json and data.count(b"\n") > MAX_LINES):
            if not (is_json and sampled):
                excess = (
                    f"is larger than {MAX_FILE_BYTES >> 20} MiB"
                    if too_large
                    else f"has more than {MAX_LINES:,} lines"
                )
                fix = "Draw" if is_json else "Split it, or save it as JSON Lines in UTF-8 and draw"
                raise InputError(f"{path} {excess}.", f"{fix} some of its prompts with --sample N.")
            yield from _streamed([io.BytesIO(data), file], path)
            return
    if data.startswith(ZIP_START):
        from ovbench.inputs.table_records import sheet_records
        from ovbench.inputs.workbook import read_sheets

        yield from sheet_records(read_sheets(data, path), path, field)
    elif _JSON_START.match(text := without_fence(as_text(data, path, encoding))):
        from ovbench.inputs.json_records import json_records

        yield from json_records(text, path)
    else:
        from ovbench.inputs.table_records import line_records

        yield from line_records(text, path, field)


def _streamed(parts: list[io.BufferedIOBase], path: Path) -> Iterator[Record]:
    from ovbench.inputs.json_records import streamed_records

    pieces = (piece for part in parts for piece in iter(partial(part.read, _PIECE_BYTES), b""))
    try:
        yield from streamed_records(codecs.iterdecode(pieces, "utf-8-sig"), path)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8, or it is damaged.", "A file of this size must be UTF-8."
        ) from error
