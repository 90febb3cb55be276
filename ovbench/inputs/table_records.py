"""The records of a file that is read by lines: a CSV or TSV table, a sheet of a workbook, or plain text.

A record is a row as a dict by column name, or a line of text, with the place where a user finds it. `field`
is the column that --prompt-field names, if any.

A table's header may have title lines above it. So each of the first lines is split with each likely
delimiter, which gives the candidates for the header, and one of those is chosen.
"""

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
_ONE_COLUMN = "\x1f"
"""A delimiter that leaves each line whole, commas and all, since `read_user_text` refuses this character."""
_SENTENCE_ENDS = (".", "?", "!", "。", "？", "！")
# As in sep=; which tells Excel the delimiter.
_DELIMITER_DECLARATION = re.compile(r'"?sep=([^\w"])"?[,;]*', re.IGNORECASE)
# The names, such as "question", by which a column is taken to hold the prompts.
_TEXT_COLUMNS = set(TEXT_FIELDS) - {"turns", "messages", "conversations", "user"}
_MOST_WORDS_IN_A_NAME = 5
TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", *JSON_LINES_SUFFIXES)
# Read line by line, these would give prompts made of markup.
_MARKUP_SUFFIXES = (".yaml", ".yml", ".toml", ".xml", ".html", ".htm")
_JSON_RECORD = re.compile(r'(?:\{.*)?"(?:prompt|messages|turns)"\s*:', re.IGNORECASE)
_QUOTED_LINE = re.compile(r'"(?:[^"\\]|\\.|"")*+",?')
_COLUMN_NAMES = re.compile(rf'"?\w+"?(?:[{DELIMITERS}]"?\w+"?)++', re.ASCII)


class NoColumnError(InputError):
    """The table has no column that is known to hold its text."""


class _Header(NamedTuple):
    line: int
    """Its number, counted from 1. It is 0 for the header that is made up for a table without one."""
    delimiter: str
    """What divides the cells. It is empty for a sheet of a workbook."""
    names: list[str]


def check_width(cells: list[str], place: str) -> None:
    """Refuse a row that has too many cells."""
    if len(cells) > MAX_COLUMNS:
        raise InputError(f"{place}: the row has more than {MAX_COLUMNS:,} cells.", "Remove the empty ones.")


def sheet_records(sheets: dict[str, Sheet], path: Path, field: str | None) -> Iterator[Record]:
    """Return the records of the first sheet that has a header, or else of the first that is not empty."""
    top_rows_by_title = {}
    for title, sheet in sheets.items():
        top_rows = list(islice(sheet.rows, MAX_TITLE_LINES + 1))
        if top_rows:
            top_rows_by_title[title] = top_rows
    if not top_rows_by_title:
        return iter(())

    title, header = _choose_sheet(top_rows_by_title, field)
    if len(top_rows_by_title) > 1:
        note(f"{path}: of its {len(top_rows_by_title)} sheets, only {shown(title)} is read.")
    sheet = sheets[title]
    top_rows = top_rows_by_title[title]
    if header is None:
        header = _implied_sheet_header(top_rows[0], path, field)
    # The top rows have been taken out of the sheet's iterator.
    all_rows = chain(top_rows, sheet.rows)
    return _table_records(_sheet_rows_below(header, all_rows, sheet, path), header, path, field)


def _choose_sheet(top_rows_by_title: dict[str, list[Row]], field: str | None) -> tuple[str, _Header | None]:
    """Return the title and header of the first sheet that has a header, or else the first title and None."""
    for title, top_rows in top_rows_by_title.items():
        candidates = [_Header(row.number, "", _column_names(row.cells, field)) for row in top_rows]
        if header := _choose_header(candidates, field):
            return title, header
    first_title = next(iter(top_rows_by_title))
    return first_title, None


def _implied_sheet_header(first_row: Row, path: Path, field: str | None) -> _Header:
    """Make up a header for a sheet whose first row is one sentence, and refuse any other headerless sheet.

    The sentence's column is then taken to hold the prompts.
    """
    place = f"{path}, line {first_row.number}"
    cells = first_row.cells
    refuse_error_value(cells[-1], place, "the cell")
    is_lone_sentence = len(_non_empty(cells)) <= 1 and cells[-1].rstrip().endswith(_SENTENCE_ENDS)
    if field or not is_lone_sentence:
        raise _no_column_error(place, ", ".join(cells), field)
    empty_columns = [""] * (len(cells) - 1)
    return _Header(line=0, delimiter="", names=[*empty_columns, "prompt"])


def _sheet_rows_below(header: _Header, rows: Iterable[Row], sheet: Sheet, path: Path) -> Iterator[Row]:
    """Yield a sheet's rows below the header, with a cell for each column.

    A merged cell is repeated in each of its rows, unless it begins in a title or in the header.
    """
    merges = [merge for merge in sheet.merges if merge.first_row > header.line]
    for number, cells in with_merged_cells(rows, merges):
        if number == header.line:
            for cell in cells:
                refuse_error_value(cell, f"{path}, line {number}", "a column's name")
        elif number > header.line:
            values = [_unpadded(cell) for cell in cells]
            missing_cells = [""] * (len(header.names) - len(cells))
            yield Row(number, values + missing_cells)


def line_records(text: str, path: Path, field: str | None) -> Iterator[Record]:
    """Return the records of a text that does not start as JSON: a table, or a prompt on each line.

    If JSON follows a title or a comment, the text is read as JSON after all.
    """
    suffix = format_suffix(path)
    top_lines = [line for _, line in islice(_filled_lines(text), MAX_TITLE_LINES + 1)]
    if not top_lines:
        return iter(())
    if suffix in _MARKUP_SUFFIXES:
        raise InputError(f"{path}: {suffix} is not a prompt format.", "Save it as JSONL, JSON, CSV or text.")

    header = _find_header(text, field)
    is_plainly_table = header is not None and (header.line == 1 or len(header.names) > 1)
    has_json_line = any(line.startswith(('"', "{", "[")) for line in top_lines)
    if suffix in _JSON_SUFFIXES and has_json_line and not is_plainly_table:
        return json_records(text, path)
    if header:
        # In a text file, the lines above a lone word "prompt" may be prompts, not a title.
        has_lines_above = header.line != _first_line_number(text)
        if suffix not in TABLE_SUFFIXES and len(header.names) == 1 and has_lines_above:
            raise InputError(
                f"{path}, line {header.line}: this line could be a column's header or a prompt.",
                "End the file's name in .csv if the lines above it are a title. Otherwise remove the line.",
            )
        return _table_records(_csv_rows_below(header, text, path), header, path, field)
    if any(_JSON_RECORD.match(line) for line in top_lines):
        return json_records(text, path)
    return _headerless_records(text, top_lines, path, field)


def _headerless_records(text: str, top_lines: list[str], path: Path, field: str | None) -> Iterator[Record]:
    """Read a text without a header as a single column of prompts. Refuse it where that is in doubt."""
    place = f"{path}, line {_first_line_number(text)}"
    is_named_as_table = format_suffix(path) in TABLE_SUFFIXES
    if field or _may_have_columns(top_lines, is_named_as_table):
        raise _no_column_error(place, top_lines[0], field)
    if is_named_as_table:
        header = _Header(line=0, delimiter=_ONE_COLUMN, names=["prompt"])
        return _table_records(_csv_rows_below(header, text, path), header, path, field)
    if all(_QUOTED_LINE.fullmatch(line) for _, line in _filled_lines(text)):
        raise InputError(
            f"{place}: every line is in quotes, which may or may not be part of the prompts.",
            "Remove the quotes, or end the file's name in .jsonl or .csv.",
        )
    return _text_records(text, path)


def _text_records(text: str, path: Path) -> Iterator[Record]:
    for number, line in _filled_lines(text):
        refuse_error_value(line, f"{path}, line {number}", "the prompt")
        yield Record(f"line {number}", line)


def _first_line_number(text: str) -> int:
    """Return the number of the first line that is not blank."""
    number, _ = next(_filled_lines(text))
    return number


def _no_column_error(place: str, first_line: str, field: str | None) -> NoColumnError:
    return NoColumnError(
        f"{place}: the table has no {shown(field or 'prompt')} column; it starts with {shown(first_line)}.",
        'Head the column that holds the text "prompt", or name it with --prompt-field. If every line is one '
        'whole prompt, add a first line that says "prompt".',
    )


def _may_have_columns(top_lines: list[str], is_named_as_table: bool) -> bool:
    """Tell whether a text may have several columns or an unknown header, so that lines are not prompts.

    A .csv or .tsv file is suspected more readily: if it does not start with a sentence, or if most of its
    first lines hold the same delimiter.
    """
    first_line = top_lines[0]
    if not is_named_as_table:
        return bool(_COLUMN_NAMES.fullmatch(first_line)) or all("\t" in line for line in top_lines)
    # Only a whole sentence is surely not a header or a title.
    if not first_line.rstrip('"').endswith(_SENTENCE_ENDS):
        return True
    unquoted_lines = [line for line in top_lines if not _QUOTED_LINE.fullmatch(line)]
    for delimiter in DELIMITERS:
        divided_lines = [line for line in unquoted_lines if delimiter in line]
        if len(divided_lines) > len(top_lines) / 2:
            return True
    return False


def _table_records(rows: Iterable[Row], header: _Header, path: Path, field: str | None) -> Iterator[Record]:
    """Check each row against the header, and yield it as a dict. Skip empty rows and repeated headers."""
    used_names = [name for name in header.names if name == field or may_be_used(name)]
    for name in used_names:
        if header.names.count(name) > 1:
            raise InputError(f'{path}, line {header.line}: two columns are named "{name}".', "Rename one.")
    # Columns without a name at the end of the header do not count.
    last_named_index = max(index for index, name in enumerate(header.names) if name)
    width = last_named_index + 1

    for line, cells in rows:
        place = f"{path}, line {line}"
        # The header comes again where two files were joined.
        repeats_header = _non_empty(_column_names(cells, field)) == _non_empty(header.names)
        if repeats_header and len(_non_empty(cells)) == 1:
            raise InputError(
                f"{place}: this line could be the header again or a prompt.",
                "Remove it if it is a header. Otherwise add an id column.",
            )
        if repeats_header or not any(cells):
            continue
        if len(cells) < width or any(cells[width:]):
            raise _wrong_width_error(place, len(cells), header, width)
        fields = dict(zip(header.names, cells, strict=False))
        for name in used_names:
            refuse_error_value(fields[name], place, shown(name))
        yield Record(f"line {line}", fields)


def _wrong_width_error(place: str, cell_count: int, header: _Header, width: int) -> InputError:
    if header.delimiter:
        fix = (
            "Give it one cell for each column, in double quotes where the text holds "
            f"{shown(header.delimiter)} or a line break."
        )
    else:
        fix = "Give each column a name."
    return InputError(
        f"{place}: the row has {counted(cell_count, 'cell')}, "
        f"but the header on line {header.line} has {width}.",
        fix,
    )


def _unpadded(cell: str) -> str:
    """Strip the space around a value, except in a cell of several lines, where it is indentation."""
    return cell if "\n" in cell.strip() else cell.strip()


def _csv_rows_below(header: _Header, text: str, path: Path) -> Iterator[Row]:
    """Yield the rows below the header. A row of several lines has the number of its first."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    lines_below = islice(io.StringIO(text), header.line, None)
    reader = csv.reader(lines_below, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            check_width(cells, f"{path}, line {line}")
            yield Row(line, [_unpadded(cell) for cell in cells])
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a cell opens with a quote, but does not end with the one that closes it.",
            'Put the whole cell in double quotes, and write a quote inside it as "".',
        ) from error


def _find_header(text: str, field: str | None) -> _Header | None:
    """Find the header among the first lines of a text, or return None if it has none."""
    delimiters = DELIMITERS
    candidates = []
    for number, line in islice(_filled_lines(text), MAX_TITLE_LINES + 1):
        if declaration := _DELIMITER_DECLARATION.fullmatch(line):
            delimiters = declaration[1] + DELIMITERS
            continue
        # A leading tab is a column, so the line is needed as it was written.
        unstripped_line = text.split("\n", number)[number - 1]
        if len(unstripped_line) > LONGEST_HEADER:
            continue
        delimiters_in_line = [delimiter for delimiter in delimiters if delimiter in unstripped_line]
        for delimiter in delimiters_in_line or [_ONE_COLUMN]:
            cells = next(csv.reader([unstripped_line], delimiter=delimiter, skipinitialspace=True))
            candidates.append(_Header(number, delimiter, _column_names(cells, field)))
    return _choose_header(candidates, field)


def _choose_header(candidates: list[_Header], field: str | None) -> _Header | None:
    """Return the first candidate that names the column of the prompts, or None if none does.

    A candidate with a single name may be a title such as "Prompts". It gives way to one with an id column.
    """
    # A sentence can have the word "prompt" between commas too, but the names in a header are all short.
    plausible = [candidate for candidate in candidates if _has_only_short_names(candidate, field)]
    wanted_name = field or "prompt"
    headers = [candidate for candidate in plausible if wanted_name in candidate.names]
    if not headers and not field:
        headers = [candidate for candidate in plausible if _names_a_text_column(candidate, candidates)]
    if not headers:
        return None
    if len(_non_empty(headers[0].names)) == 1:
        for header in headers:
            if "id" in header.names:
                return header
    return headers[0]


def _column_names(cells: list[str], field: str | None) -> list[str]:
    """Read cells as column names. Without `field` or a "prompt" column, "prompts" becomes "prompt"."""
    names = [field_name(cell) for cell in cells]
    if field or "prompt" in names:
        return names
    return ["prompt" if name == "prompts" else name for name in names]


def _filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each line that is not blank."""
    # Not splitlines(), which would also cut a prompt at U+2028 or a form feed.
    for number, line in enumerate(text.split("\n"), 1):
        if stripped := line.strip():
            yield number, stripped


def _non_empty(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell]


def _has_only_short_names(candidate: _Header, field: str | None) -> bool:
    """Tell whether each name but the user's own `field` has few words, and no question mark inside."""
    for name in candidate.names:
        is_prose = len(name.split()) > _MOST_WORDS_IN_A_NAME or "?" in name[:-1]
        if is_prose and name != field:
            return False
    return True


def _names_a_text_column(candidate: _Header, all_candidates: list[_Header]) -> bool:
    """Tell whether a line is a header with a column such as "question" or "text".

    Such a word is also a common value, so its line must not look like a row of data or follow one.
    """
    if _TEXT_COLUMNS.isdisjoint(candidate.names):
        return False
    if any(name.isdigit() for name in candidate.names):
        return False
    lines_above = [other for other in all_candidates if other.line < candidate.line]
    for line in [*lines_above, candidate]:
        if any(name.endswith(_SENTENCE_ENDS) for name in line.names):
            return False
    # A title has fewer cells than the header below it.
    width = len(_non_empty(candidate.names))
    for line in lines_above:
        if line.delimiter == candidate.delimiter and len(_non_empty(line.names)) >= width:
            return False
    return True
