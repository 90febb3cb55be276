"""Prompts from a built-in suite, a user's file or the command line."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from ovbench.inputs.json_records import JSON_LINES_SUFFIXES, json_records
from ovbench.inputs.records import Record, all_records, checked_text, shown, to_prompt
from ovbench.inputs.table_records import (
    DELIMITERS,
    HEADERLESS,
    Header,
    filled_lines,
    find_header,
    table_records,
)
from ovbench.inputs.text import nearest_path, read_user_text
from ovbench.schema.case import Prompt
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_TITLE_LINES

_JSON_SUFFIXES = (".json", *JSON_LINES_SUFFIXES)
_TABLE_SUFFIXES = (".csv", ".tsv")
# Read line by line, these would give prompts made of markup.
_FOREIGN_SUFFIXES = (".yaml", ".yml", ".toml", ".xml", ".html", ".htm")
# Brackets and then a key, a string or nothing: "[INST] Hello" and "{name} is here" are prose.
_JSON_START = re.compile(r"""\s*+[\[{][\s\[\]{}]*+(?:["'“]|\w+\s*:\s*["']|\Z)""")
_JSON_RECORD = re.compile(r'(?:\{.*)?"(?:prompt|messages|turns)"\s*:', re.IGNORECASE)
_QUOTED = re.compile(r'"(?:[^"\\]|\\.|"")*+",?')
_COLUMN_NAMES = re.compile(rf'"?\w+"?(?:[{DELIMITERS}]"?\w+"?)++', re.ASCII)


def suite_names() -> list[str]:
    return sorted(path.stem for path in _suite_folder().glob("*.jsonl"))


def load_prompts(file_or_suite: str) -> tuple[Prompt, ...]:
    """The prompts of a suite or a file. Those without an id get p1, p2, ... by position."""
    path = _locate(file_or_suite)
    found = read_records(read_user_text(path), path)
    records = all_records(found, path, "prompts", "Add one, or name a built-in suite.")
    prompts = []
    places: dict[str, str] = {}
    for position, (place, value) in enumerate(records, 1):
        try:
            prompt = to_prompt(value, f"p{position}")
        except InputError as error:
            raise InputError(f"{path}, {place}: {error.cause}", error.fix) from error
        if prompt.id in places:
            raise InputError(
                f'{path}, {place}: the id "{prompt.id}" is already used by {places[prompt.id]}.',
                "Give each prompt an id of its own.",
            )
        places[prompt.id] = place
        prompts.append(prompt)
    return tuple(prompts)


def prompts_from_texts(texts: Sequence[str]) -> tuple[Prompt, ...]:
    """One prompt for each text, exactly as given."""
    return tuple(
        Prompt(id=f"p{position}", turns=(checked_text(text, f"prompt {position}"),))
        for position, text in enumerate(texts, 1)
    )


def _suite_folder() -> Path:
    """The wheel carries the suites inside the package; a checkout has them at its top."""
    package = Path(__file__).resolve().parent
    packaged = package / "builtin"
    return packaged if packaged.is_dir() else package.parents[1] / "prompts"


def _locate(name: str) -> Path:
    # os.path, since pathlib raises on an unknown ~user or a name that is too long.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    exists = bool(name) and os.path.exists(path)  # noqa: PTH110
    suites = suite_names()
    if name in suites or (name.lower() in suites and not exists):
        return _suite_folder() / f"{name.lower()}.jsonl"
    if exists:
        return path
    nearest = _nearest(path, suites)
    hint = f'Did you mean "{nearest}"?' if nearest else "Check the path; to give a prompt's text, use -p."
    raise InputError(
        f'there is no prompt file or suite "{name}".', f"{hint} The suites are: {', '.join(suites)}."
    )


def _nearest(path: Path, suites: list[str]) -> Path | str | None:
    if (near := nearest_path(path)) and near != path:
        return near
    alike = difflib.get_close_matches(path.stem.lower(), suites, n=1) if len(path.parts) == 1 else []
    return next(iter(alike), None)


def read_records(text: str, path: Path) -> Iterator[Record]:
    text = without_fence(text)
    suffix = path.suffix.lower()
    top = [line for _, line in islice(filled_lines(text), MAX_TITLE_LINES + 1)]
    if not top:
        return iter(())
    if _JSON_START.match(text):
        return json_records(text, path)
    if suffix in _FOREIGN_SUFFIXES:
        raise InputError(f"{path}: {suffix} is not a prompt format.", "Save it as JSONL, JSON, CSV or text.")
    header = find_header(text)
    plainly_table = header and (header.line == 1 or len(header.names) > 1)
    if suffix in _JSON_SUFFIXES and not plainly_table and any(line[0] in '"{[' for line in top):
        return json_records(text, path)
    if header:
        if suffix not in _TABLE_SUFFIXES:
            _refuse_doubtful_header(text, header, path)
        return table_records(text, header, path)
    if any(_JSON_RECORD.match(line) for line in top):
        return json_records(text, path)
    return _headerless_records(text, top, path)


def without_fence(text: str) -> str:
    """Drops the Markdown code fence around a file pasted from a chat. Line numbers stay as they were."""
    opening = re.match(r"(\s*+)```\w*+ *+(?=\n)", text)
    if opening and text.rstrip().endswith("\n```"):
        return opening[1] + text[opening.end() :].rstrip().removesuffix("```")
    return text


def _refuse_doubtful_header(text: str, header: Header, path: Path) -> None:
    """In a text file, the lines above a lone word "prompt" may be prompts, not a title."""
    if len(header.names) == 1 and header.line != next(filled_lines(text))[0]:
        raise InputError(
            f"{path}, line {header.line}: this line could be a column's header or a prompt.",
            "End the file's name in .csv if the lines above it are a title. Otherwise remove the line.",
        )


def _headerless_records(text: str, top: list[str], path: Path) -> Iterator[Record]:
    where = f"{path}, line {next(filled_lines(text))[0]}"
    named_as_table = path.suffix.lower() in _TABLE_SUFFIXES
    if _may_have_columns(top, named_as_table):
        raise InputError(
            f'{where}: the table has no "prompt" column; it starts with {shown(top[0])}.',
            'Head the column that holds the text "prompt". If every line is one whole prompt, '
            'add a first line that says "prompt".',
        )
    if named_as_table:
        return table_records(text, HEADERLESS, path)
    if all(_QUOTED.fullmatch(line) for _, line in filled_lines(text)):
        raise InputError(
            f"{where}: every line is in quotes, which may or may not be part of the prompts.",
            "Remove the quotes, or end the file's name in .jsonl or .csv.",
        )
    return (Record(f"line {number}", line) for number, line in filled_lines(text))


def _may_have_columns(top: list[str], named_as_table: bool) -> bool:
    if not named_as_table:
        return bool(_COLUMN_NAMES.fullmatch(top[0])) or all("\t" in line for line in top)
    # Only a whole sentence is surely not a header or a title.
    starts_with_sentence = top[0].rstrip('"').endswith((".", "?", "!", "。", "？", "！"))
    unquoted = [line for line in top if not _QUOTED.fullmatch(line)]
    divided = any(sum(delimiter in line for line in unquoted) > len(top) / 2 for delimiter in DELIMITERS)
    return divided or not starts_with_sentence
