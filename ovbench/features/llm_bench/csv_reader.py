"""Read the CSV report that llm_bench writes with -r, even one that was edited or joined to others.

A report has a header, a row for each iteration, rows of averages, and a legend in its first column. A "field"
is the name that a column has in `formats.Iteration`. The row of an iteration becomes an `Iteration`, also
called a line of the report, and a `Run` is the lines of one process.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbench.features.llm_bench.checks import check_count, check_times, validated_generation
from ovbench.features.llm_bench.formats import (
    IMPORTED_FIELDS,
    MD5,
    MISSING_NUMBER,
    NUMBER_FIELDS,
    TEXT_FIELDS,
    TIME_FIELDS,
    Iteration,
    Run,
    column_name,
)
from ovbench.features.llm_bench.joined_reports import split_into_runs
from ovbench.features.llm_bench.tasks import VISION
from ovbench.inputs.table_records import DELIMITERS, LONGEST_HEADER, check_width
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt

_FIELDS_OF_EVERY_HEADER = {"iteration", "generation_time"}
_MISSING_CELLS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_SUMMARY_ROW_NAMES = {"avg", "mini", "median"}
_DECIMAL_MARK_FIX = (
    "A spreadsheet that expects another decimal mark does that. Give the report as llm_bench wrote it, or "
    "import it into the spreadsheet with the point as the decimal mark."
)
# Some locales group thousands with these.
_SPACES_AND_APOSTROPHES = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
# A leading apostrophe, or ="...", is how a spreadsheet is told to keep a cell as text.
_TEXT_MARKER = re.compile(r"""^(?:'|="(.*)"$)""")


def _number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    whole_part = rf"\d+|[1-9]\d{{0,2}}(\{thousands_mark}\d{{3}})+|(?=\{decimal_mark}\d)"
    fraction = rf"\{decimal_mark}\d*"
    exponent = r"e[+-]?\d{1,2}"
    return re.compile(rf"[+-]?({whole_part})({fraction})?({exponent})?", re.IGNORECASE | re.ASCII)


def _normalize_heading(heading: str) -> str:
    # Chats have "ms/token" for "ms", and older releases "MB" for the same MiB.
    with_usual_unit = heading.lower().replace("/token", "").replace("(mb)", "(mib)")
    return re.sub(r"[^a-z0-9]", "", with_usual_unit)


_NUMBER_BY_DECIMAL_MARK = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_FIELD_BY_HEADING = {_normalize_heading(column_name(field)): field for field in IMPORTED_FIELDS}


@dataclass(frozen=True)
class _Header:
    line_number: int
    delimiter: str
    fields: list[str | None]
    """The field of each column, or None for a column that is not read."""


@dataclass(frozen=True)
class _Row:
    line_number: int
    cells: dict[str, str]
    """The text of each cell, by its field. A cell that was dropped from the row's end is empty."""

    def cell(self, field: str) -> str:
        """Return the text of a cell, which is empty if the table has no such column."""
        return self.cells.get(field, "")


def csv_runs(text: str, path: Path) -> list[Run] | None:
    """Return the lines of a report, in a list for each process. Reports that were joined give a list each.

    Return None if the text has no header of llm_bench.
    """
    header = _first_header(text)
    if header is None:
        return None
    lines = []
    for table in _tables(text, path, header):
        rows = [row for row in table if _is_iteration(row, path)]
        decimal_mark = _decimal_mark(rows, path)
        has_vision = _is_of_vision_task(table)
        for row in rows:
            place = f"{path}, line {row.line_number}"
            lines.append(_read_iteration(row, decimal_mark, place, has_vision=has_vision))
    return split_into_runs(lines, path)


def _first_header(text: str) -> _Header | None:
    """Find the first line that is a header of llm_bench with one of the usual delimiters."""
    for number, line in enumerate(text.split("\n"), start=1):
        if len(line) > LONGEST_HEADER or "iteration" not in line.lower():
            continue
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            fields = _header_fields(cells)
            if fields:
                return _Header(number, delimiter, fields)
    return None


def _header_fields(cells: Sequence[str]) -> list[str | None] | None:
    """Return the field of each column if these cells are a header, and otherwise None."""
    fields = [_FIELD_BY_HEADING.get(_normalize_heading(cell)) for cell in cells]
    return fields if _FIELDS_OF_EVERY_HEADER.issubset(fields) else None


def _tables(text: str, path: Path, first_header: _Header) -> Iterator[list[_Row]]:
    """Yield the rows above the first header, and then the rows under each header.

    Sorting in a spreadsheet can move rows above the first header. Such a row is told from a title because it
    fills most of the columns.
    """
    reader = csv.reader(io.StringIO(text), delimiter=first_header.delimiter, skipinitialspace=True)
    fields = first_header.fields
    rows: list[_Row] = []
    row_count = 0
    try:
        for raw_cells in reader:
            if not any(raw_cells):
                continue
            place = f"{path}, line {reader.line_num}"
            check_width(raw_cells, place)
            cells = [_TEXT_MARKER.sub(r"\1", cell.strip()) for cell in raw_cells]
            if new_fields := _header_fields(cells):
                _check_columns_are_unique(new_fields, place)
                yield rows
                fields = new_fields
                rows = []
            elif reader.line_num > first_header.line_number or _fills_most_columns(cells, fields):
                row_count += 1
                check_count(row_count, path)
                rows.append(_Row(reader.line_num, _cells_by_field(cells, fields)))
            _check_quotes_are_closed(cells, first_header.delimiter, len(fields))
    except csv.Error as error:
        raise InputError(f"{path}, up to line {reader.line_num}: {error}.", "Mend its quotes.") from None
    yield rows


def _check_columns_are_unique(fields: Sequence[str | None], place: str) -> None:
    for field in fields:
        if field and fields.count(field) > 1:
            raise InputError(f"{place}: {field} has two columns.", "Remove one.")


def _fills_most_columns(cells: Sequence[str], fields: Sequence[str | None]) -> bool:
    filled_cells = [cell for cell in cells if cell]
    read_columns = [field for field in fields if field]
    return len(filled_cells) > len(read_columns) / 2


def _cells_by_field(cells: list[str], fields: Sequence[str | None]) -> dict[str, str]:
    padded_cells = cells + [""] * len(fields)
    return {field: cell for field, cell in zip(fields, padded_cells, strict=False) if field}


def _check_quotes_are_closed(cells: Sequence[str], delimiter: str, column_count: int) -> None:
    """Raise a csv.Error for a cell that holds a line break and the delimiters of more than half a row."""
    for cell in cells:
        if "\n" in cell and cell.count(delimiter) > column_count / 2:
            raise csv.Error("a quote is not closed, and swallows the rows after it")


def _is_iteration(row: _Row, path: Path) -> bool:
    """Tell whether a row is a numbered iteration, and refuse one that looks like a damaged iteration.

    Rows of averages are left out because they are worked out again. The legend and notes have no figures.
    """
    iteration_cell = row.cells["iteration"]
    if re.fullmatch(r"\d+([.,]0*)?", iteration_cell):
        return True
    if iteration_cell.lower() in _SUMMARY_ROW_NAMES:
        return False
    numeric_fields = [field for field in ("input_size", *TIME_FIELDS) if row.cell(field)[:1].isdigit()]
    has_figures = len(numeric_fields) > 1 and row.cell("model")
    is_whole_row_in_one_cell = re.match(r"\d+[,;\t]", iteration_cell)
    if has_figures or is_whole_row_in_one_cell:
        raise InputError(
            f'{path}, line {row.line_number}: the iteration is "{excerpt(iteration_cell)}", '
            "which is no number.",
            "Mend that cell or remove the row. Each value needs a cell of its own.",
        )
    return False


def _is_of_vision_task(table: Sequence[_Row]) -> bool:
    """Tell from a report's legend whether a vision task ran.

    The legend of ovbench names the task. That of llm_bench explains input_size only for language models.
    """
    first_cells = [row.cells["iteration"] for row in table]
    if any(cell.endswith(f" {VISION}.") for cell in first_cells):
        return True
    explained_fields = {cell.partition(":")[0] for cell in first_cells}
    return "tokenization_time" in explained_fields and "input_size" not in explained_fields


def _decimal_mark(rows: Iterable[_Row], path: Path) -> str:
    """Tell whether a table writes its decimals with "." or with ",".

    A cell such as 1,234 is ambiguous, so the unambiguous cells decide. Without any, the mark is ".".
    """
    example_by_mark: dict[str, str] = {}
    for row in rows:
        for field in NUMBER_FIELDS:
            cell = row.cell(field)
            marks = [mark for mark in _NUMBER_BY_DECIMAL_MARK if read_number(cell, mark) is not None]
            if len(marks) == 1:
                example_by_mark.setdefault(marks[0], f'"{excerpt(cell)}" in line {row.line_number}')
    if len(example_by_mark) > 1:
        raise InputError(
            f"{path} writes numbers in two ways: {example_by_mark['.']}, but {example_by_mark[',']}.",
            _DECIMAL_MARK_FIX,
        )
    return "," if "," in example_by_mark else "."


def read_number(cell: str, decimal_mark: str) -> float | None:
    """Read a number whose thousands may be grouped, or return None if the cell is no number in this style."""
    number = _SPACES_AND_APOSTROPHES.sub("", cell)
    if not _NUMBER_BY_DECIMAL_MARK[decimal_mark].fullmatch(number):
        return None
    thousands_mark = "," if decimal_mark == "." else "."
    return float(number.replace(thousands_mark, "").replace(decimal_mark, "."))


def _read_iteration(row: _Row, decimal_mark: str, place: str, *, has_vision: bool) -> Iteration:
    """Turn a row into an Iteration, and refuse it if a spreadsheet has damaged its numbers."""
    values: dict[str, object] = {field: row.cell(field) for field in TEXT_FIELDS if row.cell(field)}
    values["has_vision"] = has_vision
    values["result_md5"] = MD5.findall(row.cell("result_md5").lower())
    values |= _read_numbers(row, decimal_mark, place)
    line = validated_generation(values, place, column_name)
    if _has_lost_decimal_marks(line):
        raise InputError(f"{place}: the times have lost their decimal marks.", _DECIMAL_MARK_FIX)
    check_times(
        line,
        place,
        _DECIMAL_MARK_FIX,
        time_decimals=_count_decimals(row.cell("generation_time"), decimal_mark),
        latency_decimals=_count_decimals(row.cell("latency"), decimal_mark),
    )
    return line


def _read_numbers(row: _Row, decimal_mark: str, place: str) -> dict[str, float]:
    """Return the numbers of a row by their fields, without those that are marked as missing."""
    numbers = {}
    for field in NUMBER_FIELDS:
        cell = row.cell(field)
        if cell.lower() in _MISSING_CELLS:
            continue
        number = read_number(cell, decimal_mark)
        if number is None:
            raise InputError(
                f'{place}: {column_name(field)} is "{excerpt(cell)}", which is no number.',
                f"Put the bare number back. Has it become a date? {_DECIMAL_MARK_FIX}",
            )
        if number != MISSING_NUMBER:
            numbers[field] = number
    return numbers


def _has_lost_decimal_marks(line: Iteration) -> bool:
    """Tell whether three or more times are all large whole numbers, as when 12.345 is read as 12,345."""
    times = [getattr(line, field) for field in TIME_FIELDS]
    known_times = [time for time in times if time]
    return len(known_times) > 2 and all(time.is_integer() and time > 1000 for time in known_times)


def _count_decimals(cell: str, decimal_mark: str) -> int:
    _, _, decimals = cell.partition(decimal_mark)
    return len(decimals)
