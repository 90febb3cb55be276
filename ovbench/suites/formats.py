"""Which format a prompt file has. Content decides, since extensions are often wrong."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_TITLE_LINES
from ovbench.suites.json_records import JSON_LINES_SUFFIXES, json_records
from ovbench.suites.records import Record, shown
from ovbench.suites.table_records import (
    DELIMITERS,
    HEADERLESS,
    Header,
    filled_lines,
    find_header,
    table_records,
)

_JSON_SUFFIXES = (".json", *JSON_LINES_SUFFIXES)
_TABLE_SUFFIXES = (".csv", ".tsv")
# Read line by line, these would give prompts made of markup.
_FOREIGN_SUFFIXES = (".yaml", ".yml", ".toml", ".xml", ".html", ".htm")

# Brackets and then a key, a string or nothing: "[INST] Hello" and "{name} is here" are prose.
_JSON_START = re.compile(r"""\s*+[\[{][\s\[\]{}]*+(?:["'“]|\w+\s*:\s*["']|\Z)""")
_JSON_RECORD = re.compile(r'(?:\{.*)?"(?:prompt|messages|turns)"\s*:', re.IGNORECASE)
_QUOTED = re.compile(r'"(?:[^"\\]|\\.|"")*+",?')
_COLUMN_NAMES = re.compile(rf'"?\w+"?(?:[{DELIMITERS}]"?\w+"?)++', re.ASCII)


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
