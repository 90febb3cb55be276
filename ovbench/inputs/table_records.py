"""The records of a file that is read by lines: a CSV or TSV table, a sheet of a workbook, or plain text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ovbench.inputs.error_values import refuse_error_value
from ovbench.inputs.json_records import JSON_LINES_SUFFIXES, json_records
from ovbench.inputs.records import Record, field_name, shown
from ovbench.inputs.shapes import TEXT_FIELDS, may_be_used
from ovbench.inputs.sheets import Row, Sheet, with_merged_cells
from ovbench.inputs.text import format_suffix, note
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_COLUMNS, MAX_FILE_BYTES, MAX_TITLE_LINES
from ovbench.schema.text import counted

DELIMITERS = "\t;,|"
LONGEST_HEADER = 10_000
"""A longer line is not looked at for column names."""
# read_user_text refuses this character, so as a delimiter it leaves each line whole, commas and all.
_ONE_COLUMN = "\x1f"
_JSON_SUFFIXES = (".json", *JSON_LINES_SUFFIXES)
TABLE_SUFFIXES = (".csv", ".tsv")
# Read line by line, these would give prompts made of markup.
_FOREIGN_SUFFIXES = (".yaml", ".yml", ".toml", ".xml", ".html", ".htm")
_JSON_RECORD = re.compile(r'(?:\{.*)?"(?:prompt|messages|turns)"\s*:', re.IGNORECASE)
_QUOTED = re.compile(r'"(?:[^"\\]|\\.|"")*+",?')
_COLUMN_NAMES = re.compile(rf'"?\w+"?(?:[{DELIMITERS}]"?\w+"?)++', re.ASCII)
_OTHER_COLUMNS = set(TEXT_FIELDS) - {"turns", "messages", "conversations", "user"}
_SENTENCE_ENDS = (".", "?", "!", "。", "？", "！")


class NoColumnError(InputError):
    """The table has no column that is known to hold its text."""


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def check_width(cells: list[str], place: str) -> None:
    if len(cells) > MAX_COLUMNS:
        raise InputError(f"{place}: the row has more than {MAX_COLUMNS:,} cells.", "Remove the empty ones.")


def sheet_records(sheets: dict[str, Sheet], path: Path, field: str | None) -> Iterator[Record]:
    """Of the first sheet that has a header, or else of the first that is not empty."""
    tops = {}
    for name, sheet in sheets.items():
        if top := list(islice(sheet.rows, MAX_TITLE_LINES + 1)):
            tops[name] = top
    if not tops:
        return iter(())
    headers = {
        name: _choose_header(
            [_Header(number, "", _column_names(cells, field)) for number, cells in top], field
        )
        for name, top in tops.items()
    }
    name = min(tops, key=lambda each: headers[each] is None)
    if len(tops) > 1:
        note(f"{path}: of its {len(tops)} sheets, only {shown(name)} is read.")
    if not (header := headers[name]):
        number, first = tops[name][0]
        refuse_error_value(first[-1], f"{path}, line {number}", "the cell")
        if field or len(_named(first)) > 1 or not first[-1].rstrip().endswith(_SENTENCE_ENDS):
            raise _no_column(f"{path}, line {number}", ", ".join(first), field)
        header = _Header(0, "", [""] * (len(first) - 1) + ["prompt"])
    rows = _rows_below(header, chain(tops[name], sheets[name].rows), sheets[name], path)
    return _table_records(rows, header, path, field)


def _rows_below(header: _Header, rows: Iterable[Row], sheet: Sheet, path: Path) -> Iterator[Row]:
    """Give a sheet's rows with a cell for each column. A merged title or header reaches none of them."""
    merges = [merge for merge in sheet.merges if merge.first_row > header.line]
    for number, cells in with_merged_cells(rows, merges):
        if number == header.line:
            for cell in cells:
                refuse_error_value(cell, f"{path}, line {number}", "a column's name")
        elif number > header.line:
            missing = len(header.names) - len(cells)
            yield number, [*map(_unpadded, cells), *[""] * missing]


def line_records(text: str, path: Path, field: str | None) -> Iterator[Record]:
    """Of a text that does not start as JSON. If JSON follows a title or a comment, it is read as that."""
    suffix = format_suffix(path)
    top = [line for _, line in islice(_filled_lines(text), MAX_TITLE_LINES + 1)]
    if not top:
        return iter(())
    if suffix in _FOREIGN_SUFFIXES:
        raise InputError(f"{path}: {suffix} is not a prompt format.", "Save it as JSONL, JSON, CSV or text.")
    header, first_line = _find_header(text, field), next(_filled_lines(text))[0]
    plainly_table = header and (header.line == 1 or len(header.names) > 1)
    if suffix in _JSON_SUFFIXES and not plainly_table and any(line[0] in '"{[' for line in top):
        return json_records(text, path)
    if header:
        # In a text file, the lines above a lone word "prompt" may be prompts, not a title.
        if suffix not in TABLE_SUFFIXES and len(header.names) == 1 and header.line != first_line:
            raise InputError(
                f"{path}, line {header.line}: this line could be a column's header or a prompt.",
                "End the file's name in .csv if the lines above it are a title. Otherwise remove the line.",
            )
        return _table_records(_rows(text, header, path), header, path, field)
    if any(_JSON_RECORD.match(line) for line in top):
        return json_records(text, path)
    return _headerless_records(text, top, path, field)


def _headerless_records(text: str, top: list[str], path: Path, field: str | None) -> Iterator[Record]:
    where = f"{path}, line {next(_filled_lines(text))[0]}"
    named_as_table = format_suffix(path) in TABLE_SUFFIXES
    if field or _may_have_columns(top, named_as_table):
        raise _no_column(where, top[0], field)
    if named_as_table:
        header = _Header(0, _ONE_COLUMN, ["prompt"])
        return _table_records(_rows(text, header, path), header, path, field)
    if all(_QUOTED.fullmatch(line) for _, line in _filled_lines(text)):
        raise InputError(
            f"{where}: every line is in quotes, which may or may not be part of the prompts.",
            "Remove the quotes, or end the file's name in .jsonl or .csv.",
        )
    return _text_records(text, path)


def _text_records(text: str, path: Path) -> Iterator[Record]:
    for number, line in _filled_lines(text):
        refuse_error_value(line, f"{path}, line {number}", "the prompt")
        yield Record(f"line {number}", line)


def _no_column(where: str, first_line: str, field: str | None) -> NoColumnError:
    return NoColumnError(
        f"{where}: the table has no {shown(field or 'prompt')} column; it starts with {shown(first_line)}.",
        'Head the column that holds the text "prompt", or name it with --prompt-field. If every line is one '
        'whole prompt, add a first line that says "prompt".',
    )


def _may_have_columns(top: list[str], named_as_table: bool) -> bool:
    if not named_as_table:
        return bool(_COLUMN_NAMES.fullmatch(top[0])) or all("\t" in line for line in top)
    # Only a whole sentence is surely not a header or a title.
    starts_with_sentence = top[0].rstrip('"').endswith(_SENTENCE_ENDS)
    unquoted = [line for line in top if not _QUOTED.fullmatch(line)]
    divided = any(sum(delimiter in line for line in unquoted) > len(top) / 2 for delimiter in DELIMITERS)
    return divided or not starts_with_sentence


def _filled_lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which would also cut a prompt at U+2028 or a form feed.
    return ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _find_header(text: str, field: str | None) -> _Header | None:
    delimiters, readings = DELIMITERS, []
    for number, line in islice(_filled_lines(text), MAX_TITLE_LINES + 1):
        if declared := re.fullmatch(r'"?sep=([^\w"])"?[,;]*', line, re.IGNORECASE):
            delimiters = declared[1] + DELIMITERS
        elif len(written := text.split("\n", number)[number - 1]) <= LONGEST_HEADER:
            # The line as written, not stripped: a leading tab is a column.
            for delimiter in [each for each in delimiters if each in written] or [_ONE_COLUMN]:
                cells = next(csv.reader([written], delimiter=delimiter, skipinitialspace=True))
                readings.append(_Header(number, delimiter, _column_names(cells, field)))
    return _choose_header(readings, field)


def _choose_header(readings: list[_Header], field: str | None) -> _Header | None:
    """The first line that names a prompt column. A title such as "Prompts" gives way to a later one."""
    # A sentence can have the word between commas too, but a column's name is short.
    short = [
        one
        for one in readings
        if all(name == field or (len(name.split()) <= 5 and "?" not in name[:-1]) for name in one.names)
    ]
    found = [one for one in short if (field or "prompt") in one.names]
    if not found and not field:
        found = [one for one in short if _has_other_column(one, readings)]
    if found and len(_named(found[0].names)) == 1:
        return next((header for header in found if "id" in header.names), found[0])
    return found[0] if found else None


def _has_other_column(header: _Header, readings: list[_Header]) -> bool:
    """A word such as "text" is also a common value, so its line must not look like a row or follow one."""
    above = [one for one in readings if one.line < header.line]
    cells = (name for one in (*above, header) for name in one.names)
    widths = (len(_named(one.names)) for one in above if one.delimiter == header.delimiter)
    return (
        not _OTHER_COLUMNS.isdisjoint(header.names)
        and not any(cell.endswith(_SENTENCE_ENDS) for cell in cells)
        and not any(map(str.isdigit, header.names))
        and max(widths, default=0) < len(_named(header.names))
    )


def _table_records(rows: Iterable[Row], header: _Header, path: Path, field: str | None) -> Iterator[Record]:
    used_names = [name for name in header.names if name == field or may_be_used(name)]
    for name in used_names:
        if header.names.count(name) > 1:
            raise InputError(f'{path}, line {header.line}: two columns are named "{name}".', "Rename one.")
    needed = max(index for index, name in enumerate(header.names) if name) + 1
    for line, cells in rows:
        # The header comes again where two files were joined.
        repeats_header = _named(_column_names(cells, field)) == _named(header.names)
        if repeats_header and len(_named(cells)) == 1:
            raise InputError(
                f"{path}, line {line}: this line could be the header again or a prompt.",
                "Remove it if it is a header. Otherwise add an id column.",
            )
        if repeats_header or not any(cells):
            continue
        if len(cells) < needed or any(cells[needed:]):
            raise InputError(
                f"{path}, line {line}: the row has {counted(len(cells), 'cell')}, "
                f"but the header on line {header.line} has {needed}.",
                f"Give it one cell for each column, in double quotes where the text holds "
                f"{shown(header.delimiter)} or a line break."
                if header.delimiter
                else "Give each column a name.",
            )
        fields = dict(zip(header.names, cells, strict=False))
        for name in used_names:
            refuse_error_value(fields[name], f"{path}, line {line}", shown(name))
        yield Record(f"line {line}", fields)


def _column_names(cells: list[str], field: str | None) -> list[str]:
    names = [field_name(cell) for cell in cells]
    return (
        names if field or "prompt" in names else ["prompt" if name == "prompts" else name for name in names]
    )


def _unpadded(cell: str) -> str:
    """Space around a value is padding, but in a cell of several lines it is indentation."""
    return cell if "\n" in cell.strip() else cell.strip()


def _named(names: list[str]) -> list[str]:
    return [name for name in names if name]


def _rows(text: str, header: _Header, path: Path) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    below = islice(io.StringIO(text), header.line, None)
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            check_width(cells, f"{path}, line {line}")
            yield line, list(map(_unpadded, cells))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a cell opens with a quote, but does not end with the one that closes it.",
            'Put the whole cell in double quotes, and write a quote inside it as "".',
        ) from error
