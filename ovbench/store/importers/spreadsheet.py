"""A table of figures that may have gone through a spreadsheet, in any language."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt
from ovbench.store.importers.assemble import check_count
from ovbench.suites.table_records import DELIMITERS, LONGEST_HEADER, check_width

_SPACES_AND_APOSTROPHES = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}(\{other}\d{{3}})+|(?=\{mark}\d))(\{mark}\d*)?(e[+-]?\d{{1,2}})?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, other in (".,", ",.")
}

Naming = Callable[[str], str | None]
"""From a column's heading to its field, or to None for a column that is not wanted."""


@dataclass(frozen=True)
class SheetRow:
    line: int
    cells: dict[str, str]
    """By field. A cell that was dropped from the row's end is empty."""


def sheet_tables(text: str, path: Path, field: Naming, required: set[str]) -> Iterator[list[SheetRow]]:
    """The rows under each header. A header is a row that has the required fields.

    Sorting can move rows above the first header. Unlike a title, they fill most of its columns.
    """
    if not (first := _first_header(text, field, required)):
        return
    header_line, delimiter, fields = first
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows: list[SheetRow] = []
    count = 0
    try:
        for written in filter(any, reader):
            check_width(written, f"{path}, line {reader.line_num}")
            # A leading apostrophe, or ="...", is how a spreadsheet is told to keep a cell as text.
            cells = [re.sub(r"""^(?:'|="(.*)"$)""", r"\1", cell.strip()) for cell in written]
            if required <= set(named := list(map(field, cells))):
                if twice := next((name for name in named if name and named.count(name) > 1), None):
                    raise InputError(
                        f"{path}, line {reader.line_num}: {twice} has two columns.", "Remove one."
                    )
                yield rows
                fields, rows = named, []
            elif reader.line_num > header_line or 2 * sum(map(bool, cells)) > sum(map(bool, fields)):
                check_count(count := count + 1, path)
                padded = zip(fields, [*cells, *[""] * len(fields)], strict=False)
                rows.append(SheetRow(reader.line_num, {name: cell for name, cell in padded if name}))
            if any(2 * cell.count(delimiter) > len(fields) and "\n" in cell for cell in cells):
                raise csv.Error("a quote is not closed, and swallows the rows after it")
    except csv.Error as error:
        raise InputError(f"{path}, up to line {reader.line_num}: {error}.", "Mend its quotes.") from None
    yield rows


def decimal_mark(rows: Iterable[SheetRow], fields: Sequence[str], path: Path, fix: str) -> str:
    """1,234 can be read in two ways, so the cells that can be read in only one decide for all."""
    proofs: dict[str, str] = {}
    for row in rows:
        for cell in (row.cells.get(field, "") for field in fields):
            marks = [mark for mark in _NUMBER if read_number(cell, mark) is not None]
            if len(marks) == 1:
                proofs.setdefault(marks[0], f'"{excerpt(cell)}" in line {row.line}')
    if len(proofs) > 1:
        raise InputError(f"{path} writes numbers in two ways: {proofs['.']}, but {proofs[',']}.", fix)
    return next(iter(proofs), ".")


def read_number(cell: str, mark: str) -> float | None:
    digits = _SPACES_AND_APOSTROPHES.sub("", cell)
    if not _NUMBER[mark].fullmatch(digits):
        return None
    return float(digits.replace("," if mark == "." else ".", "").replace(",", "."))


def _first_header(text: str, field: Naming, required: set[str]) -> tuple[int, str, list[str | None]] | None:
    """Its line, its delimiter and its fields."""
    words = [word for name in required for word in name.split("_")]
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) <= LONGEST_HEADER and all(word in line.lower() for word in words):
            for delimiter in DELIMITERS:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if required <= set(fields := list(map(field, cells))):
                    return number, delimiter, fields
    return None
