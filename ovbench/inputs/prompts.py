"""Prompts from a built-in suite, a user's file or the command line.

A file is split into records (JSON values, rows or lines) by the reader of its format. A record holds one
prompt, or a few. A suite is a set of prompts that comes with ovbench.
"""

import codecs
import difflib
import heapq
import io
import json
import os
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ovbench.host.paths import expand_home
from ovbench.inputs.bfcl import as_plain_record, is_bfcl_record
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
    """A prompt as it was read, with where it came from. Entries sort by their position."""

    position: int
    """Its number among the file's prompts, counted from 1."""
    place: str
    """Where a user finds it, such as "line 3"."""
    reading: Reading
    """The prompt, the paths of its pictures, and the names of its unused fields."""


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
    """Load the prompts of a suite or a file. Those without an id get p1, p2, ... by position.

    `field` names the field of a file's records that holds the text. `sample` draws that many prompts, and
    keeps their order. One note to the user names the fields of these prompts that are not used.
    """
    path = expand_home(file_or_suite)
    # os.path, since pathlib raises on a name that is too long.
    exists = bool(file_or_suite) and os.path.exists(path)  # noqa: PTH110
    # A suite's name may be typed in any case, unless a file is spelled that way.
    suite = file_or_suite if exists else file_or_suite.lower()
    if suite in suite_names():
        all_entries = _read_entries(_suite_records(suite), path, field=None)
    elif exists:
        if field:
            field = field_name(field)
        records = _file_records(path, encoding, field, is_sampled=bool(sample))
        all_entries = _read_entries(records, path, field)
    else:
        raise _not_found_error(file_or_suite, path)

    # Either way, one prompt more than the limit is enough to refuse the file below.
    if sample:
        entries = _draw_sample(all_entries, min(sample, MAX_RECORDS + 1), seed)
    else:
        entries = _take_all(all_entries, path)
    if not entries:
        raise InputError(f"{path} holds no prompts.", "Add one, or name a built-in suite.")
    if len(entries) > MAX_RECORDS:
        raise InputError(f"{path} holds more than {MAX_RECORDS:,} prompts.", "Draw fewer with --sample N.")
    if sample and len(entries) < sample:
        note(f"{path} has only {counted(len(entries), 'prompt')}, so --sample {sample} takes all.")
    _refuse_repeated_ids(entries, path)

    prompts = tuple(_with_pictures(entry, path) for entry in entries)
    note_unused(path, chain.from_iterable(entry.reading.unused for entry in entries))
    return prompts


def has_field(file_or_suite: str, encoding: str | None, field: str | None) -> bool:
    """Tell whether a file's prompts can be read from this field. It is False for a suite or a bad file."""
    if field is None or file_or_suite.lower() in suite_names():
        return False
    try:
        load_prompts(file_or_suite, encoding, field=field, sample=1)
    except InputError:
        return False
    return True


def prompts_from_texts(texts: Sequence[str]) -> tuple[Prompt, ...]:
    """Make one prompt of each text, exactly as it was given."""
    prompts = []
    for position, text in enumerate(texts, 1):
        turn = checked_text(text, f"prompt {position}")
        prompts.append(Prompt(id=f"p{position}", turns=(turn,)))
    return tuple(prompts)


def _read_entries(records: Iterable[Record], path: Path, field: str | None) -> Iterator[_Entry]:
    """Yield the prompts of the records. Unusable conversations are left out, and reported at the end."""
    position = 0
    unusable_count = 0
    first_problem = ""
    for place, value in records:
        try:
            for fields in plain_records(value, field):
                position += 1
                if field is None and is_bfcl_record(fields):
                    reading = read_prompt(as_plain_record(fields, path.parent), f"p{position}", field=None)
                else:
                    reading = read_prompt(fields, f"p{position}", field)
                yield _Entry(position, place, reading)
        except UnusableConversationError as error:
            unusable_count += 1
            if not first_problem:
                first_problem = f"{place}: {error.cause}"
        except InputError as error:
            raise InputError(f"{path}, {place}: {error.cause}", error.fix) from error

    if not unusable_count:
        return
    if unusable_count == position:
        raise InputError(
            f"{path} has no conversation that can be used. See {first_problem}",
            'Start each with {"from": "human", "value": "..."}.',
        )
    note(
        f"{path}: left out {unusable_count:,} of {position:,} conversations as unusable, "
        f"such as {first_problem}"
    )


def _take_all(entries: Iterable[_Entry], path: Path) -> list[_Entry]:
    """List the entries, up to one more than is allowed, and refuse too much text.

    A small file can hold much text, where many questions share a passage or a merged cell.
    """
    taken = []
    characters = 0
    for entry in islice(entries, MAX_RECORDS + 1):
        characters += entry.reading.prompt.characters
        if characters > MAX_WORKLOAD_CHARS:
            raise InputError(
                f"the prompts of {path} hold more than {MAX_WORKLOAD_CHARS:,} characters together.",
                "Draw some of them with --sample N.",
            )
        taken.append(entry)
    return taken


def _draw_sample(entries: Iterable[_Entry], count: int, seed: int) -> list[_Entry]:
    """Draw a random sample, in the file's order.

    Each entry gets a random number and the lowest are kept, so a larger sample holds the smaller one.
    """
    # Not random.sample: only random() is promised to give the same numbers in every version of Python.
    generator = random.Random(seed)
    drawn = heapq.nsmallest(count, entries, key=lambda _: generator.random())
    return sorted(drawn)


def _refuse_repeated_ids(entries: Iterable[_Entry], path: Path) -> None:
    places_by_id: dict[str, str] = {}
    for entry in entries:
        prompt_id = entry.reading.prompt.id
        if prompt_id in places_by_id:
            raise InputError(
                f'{path}, {entry.place}: the id "{prompt_id}" is already used by {places_by_id[prompt_id]}.',
                "Give each prompt an id of its own.",
            )
        places_by_id[prompt_id] = entry.place


def _with_pictures(entry: _Entry, path: Path) -> Prompt:
    """Return the entry's prompt with its pictures, whose paths are relative to the prompt file's folder."""
    prompt = entry.reading.prompt
    try:
        images = tuple(describe_picture(path.parent / file) for file in entry.reading.pictures)
    except InputError as error:
        raise InputError(f"{path}, {entry.place}: {error.cause}", error.fix) from error
    if not images:
        return prompt
    return prompt.model_copy(update={"images": images})


def _suite_folder() -> Path:
    """Return the folder of the built-in suites: inside the package in a wheel, at the top in a checkout."""
    package = Path(__file__).resolve().parent
    packaged = package / "builtin"
    return packaged if packaged.is_dir() else package.parents[1] / "prompts"


def _suite_records(suite: str) -> Iterator[Record]:
    lines = (_suite_folder() / f"{suite}.jsonl").read_bytes().splitlines()
    return (Record(place="", value=json.loads(line)) for line in lines)


def _not_found_error(name: str, path: Path) -> InputError:
    """Make the error for an unknown name. It suggests a similar file, or else a similar suite."""
    suites = suite_names()
    similar_suites = difflib.get_close_matches(path.stem.lower(), suites, n=1)
    is_bare_name = len(path.parts) == 1
    if similar_path := nearest_path(path):
        hint = f'Did you mean "{similar_path}"?'
    elif is_bare_name and similar_suites:
        hint = f'Did you mean "{similar_suites[0]}"?'
    else:
        hint = "Check the path; to give a prompt's text, use -p."
    return InputError(
        f'there is no prompt file or suite "{name}".', f"{hint} The suites are: {', '.join(suites)}."
    )


def _file_records(path: Path, encoding: str | None, field: str | None, is_sampled: bool) -> Iterator[Record]:
    """Yield the records of a workbook, of JSON, or of a table or plain text, as its content shows it to be.

    JSON that is too large to read whole is streamed, if only a sample of it is wanted. Each reader is
    imported only for a file that needs it.
    """
    with open_user_file(path) as file:
        data = file.read(MAX_FILE_BYTES + 1)
        start = data[:_PIECE_BYTES].decode("utf-8-sig", "replace")
        is_json = bool(_JSON_START.match(start))
        has_too_many_bytes = len(data) > MAX_FILE_BYTES
        if has_too_many_bytes or (is_json and data.count(b"\n") > MAX_LINES):
            if not (is_json and is_sampled):
                raise _too_large_error(path, has_too_many_bytes, is_json)
            # The start of the file has been read already, and a pipe cannot go back.
            yield from _streamed_json_records([io.BytesIO(data), file], path)
            return

    if data.startswith(ZIP_START):
        from ovbench.inputs.table_records import sheet_records
        from ovbench.inputs.workbook import read_sheets

        yield from sheet_records(read_sheets(data, path), path, field)
        return

    text = without_fence(as_text(data, path, encoding))
    if _JSON_START.match(text):
        from ovbench.inputs.json_records import json_records

        yield from json_records(text, path, encoding)
    else:
        from ovbench.inputs.table_records import line_records

        yield from line_records(text, path, field)


def _too_large_error(path: Path, has_too_many_bytes: bool, is_json: bool) -> InputError:
    if has_too_many_bytes:
        excess = f"is larger than {MAX_FILE_BYTES >> 20} MiB"
    else:
        excess = f"has more than {MAX_LINES:,} lines"
    fix = "Draw" if is_json else "Split it, or save it as JSON Lines in UTF-8 and draw"
    return InputError(f"{path} {excess}.", f"{fix} some of its prompts with --sample N.")


def _streamed_json_records(streams: list[io.BufferedIOBase], path: Path) -> Iterator[Record]:
    """Yield the records of the UTF-8 JSON that these streams hold, one stream after the other."""
    from ovbench.inputs.json_records import streamed_records

    text_pieces = codecs.iterdecode(_read_pieces(streams), "utf-8-sig")
    try:
        yield from streamed_records(text_pieces, path)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8, or it is damaged.", "A file of this size must be UTF-8."
        ) from error


def _read_pieces(streams: list[io.BufferedIOBase]) -> Iterator[bytes]:
    for stream in streams:
        while piece := stream.read(_PIECE_BYTES):
            yield piece
