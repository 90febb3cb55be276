"""A sheet of a workbook, and how a merged cell reaches each of its rows."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Row(NamedTuple):
    number: int
    """Its line in the file or the sheet, counted from 1."""
    cells: list[str]


class Merge(NamedTuple):
    """A cell that spans several rows. If it spans several columns too, it counts for the first."""

    first_row: int
    last_row: int
    column: int
    """The index of its column, counted from 0."""


class Sheet(NamedTuple):
    rows: Iterator[Row]
    """The rows that are not empty. Empty cells at the end of a row are left out."""
    merges: Iterator[Merge]


def with_merged_cells(rows: Iterable[Row], merges: Iterable[Merge]) -> Iterator[Row]:
    """Repeat the text of each merged cell in all rows that it spans, as a person reads the sheet.

    A workbook stores that text only in the first row. The rows' lists of cells are changed in place.
    """
    waiting_merges = deque(sorted(merges))
    # The last row and the text of each merged cell that has begun.
    spans_by_column: dict[int, tuple[int, str]] = {}
    for number, cells in rows:
        while waiting_merges and waiting_merges[0].first_row <= number:
            merge = waiting_merges.popleft()
            has_text = merge.first_row == number and merge.column < len(cells)
            text = cells[merge.column] if has_text else ""
            spans_by_column[merge.column] = (merge.last_row, text)
        for column, (last_row, text) in list(spans_by_column.items()):
            if last_row < number:
                del spans_by_column[column]
            else:
                missing_cells = column + 1 - len(cells)
                cells.extend([""] * missing_cells)
                cells[column] = text
        yield Row(number, cells)
