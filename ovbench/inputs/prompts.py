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
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ovbench.inputs.messages import UnusableConversationError
from ovbench.inputs.pictures import describe_picture
from ovbench.inputs.records import Record, checked_text, field_name, note_unused
from ovbench.inputs.shapes import Reading, plain_records, read_prompt
from ovbench.inputs.text import ZIP_START, as_text, nearest_path, note, open_user_file, without_fence
from ovbench.schema.case import Prompt
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_FILE_BYTES, MAX_LINES, MAX_RECORDS, MAX_WORKLOAD_CHARS
from ovbench.schema.text import counted

# Brackets and then a key, a string or nothing: "[INST] Hello" and "{name} is here" are prose.
_JSON_START = re.compile(r"""\s*+[\[{][\s\[\]{}]*+(?:["'“]|\w+\s*:\s*["']|\Z)""")
_PIECE_BYTES = 4 * 2**20


class _Entry(NamedTuple):
    position: int
    place: str
    reading: Reading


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
    One note names the fields of these prompts that are not used.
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
    taken = _draw(entries, min(sample, MAX_RECORDS + 1), seed) if sample else _take_all(entries, path)
    if not taken:
        raise InputError(f"{path} holds no prompts.", "Add one, or name a built-in suite.")
    if len(taken) > MAX_RECORDS:
        raise InputError(f"{path} holds more than {MAX_RECORDS:,} prompts.", "Draw fewer with --sample N.")
    if sample and len(taken) < sample:
        note(f"{path} has only {counted(len(taken), 'prompt')}, so --sample {sample} takes all.")
    _refuse_repeated_ids(taken, path)
    prompts = tuple(_with_pictures(entry, path) for entry in taken)
    note_unused(path, chain.from_iterable(entry.reading.unused for entry in taken))
    return prompts


def has_field(file_or_suite: str, encoding: str | None, field: str | None) -> bool:
    """Tell whether a file's texts can be read from that field."""
    if field is None or file_or_suite.lower() in suite_names():
        return False
    try:
        load_prompts(file_or_suite, encoding, field=field, sample=1)
    except InputError:
        return False
    return True


def prompts_from_texts(texts: Sequence[str]) -> tuple[Prompt, ...]:
    """One prompt for each text, exactly as given."""
    return tuple(
        Prompt(id=f"p{position}", turns=(checked_text(text, f"prompt {position}"),))
        for position, text in enumerate(texts, 1)
    )


def _entries(records: Iterable[Record], path: Path, field: str | None) -> Iterator[_Entry]:
    unusable, example, position = 0, "", 0
    for place, value in records:
        try:
            for fields in plain_records(value, field):
                position += 1
                yield _Entry(position, place, read_prompt(fields, f"p{position}", field))
        except UnusableConversationError as error:
            unusable += 1
            example = example or f"{place}: {error.cause}"
        except InputError as error:
            raise InputError(f"{path}, {place}: {error.cause}", error.fix) from error
    if unusable and unusable == position:
        raise InputError(
            f"{path} has no conversation that can be used. See {example}",
            'Start each with {"from": "human", "value": "..."}.',
        )
    if unusable:
        note(f"{path}: left out {unusable:,} of {position:,} conversations as unusable, such as {example}")


def _take_all(entries: Iterable[_Entry], path: Path) -> list[_Entry]:
    """A small file can hold much text, where many questions share a passage or a merged cell."""
    taken, characters = [], 0
    for entry in islice(entries, MAX_RECORDS + 1):
        characters += sum(map(len, entry.reading.prompt.turns))
        if characters > MAX_WORKLOAD_CHARS:
            raise InputError(
                f"the prompts of {path} hold more than {MAX_WORKLOAD_CHARS:,} characters together.",
                "Draw some of them with --sample N.",
            )
        taken.append(entry)
    return taken


def _draw(entries: Iterable[_Entry], count: int, seed: int) -> list[_Entry]:
    """Those with the lowest lots, so a larger sample holds the smaller one."""
    # Of this module, only random() is promised to give the same numbers in every Python.
    lot = random.Random(seed).random
    return sorted(heapq.nsmallest(count, entries, key=lambda _: lot()))


def _refuse_repeated_ids(entries: Iterable[_Entry], path: Path) -> None:
    places: dict[str, str] = {}
    for entry in entries:
        prompt_id = entry.reading.prompt.id
        if prompt_id in places:
            raise InputError(
                f'{path}, {entry.place}: the id "{prompt_id}" is already used by {places[prompt_id]}.',
                "Give each prompt an id of its own.",
            )
        places[prompt_id] = entry.place


def _with_pictures(entry: _Entry, path: Path) -> Prompt:
    """A picture's path is counted from the prompt file's folder."""
    prompt = entry.reading.prompt
    try:
        images = tuple(describe_picture(path.parent / file) for file in entry.reading.pictures)
    except InputError as error:
        raise InputError(f"{path}, {entry.place}: {error.cause}", error.fix) from error
    return prompt.model_copy(update={"images": images}) if images else prompt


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
