"""Read a trace file, in JSON Lines or as a table, into the fields of each request's line.

A trace lists the times and lengths of real requests, one on each line.
"""

import contextlib
import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path

from ovbench.inputs.text import as_text, note, open_user_file, without_fence
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_FILE_BYTES, MAX_LINES, MAX_TITLE_LINES

# The names that a request's time, input length and output length go by.
TIME = ("timestamp", "timestamp_ms", "timestamp_s")
INPUT = ("input_length", "ContextTokens", "input_tokens", "Request tokens")
OUTPUT = ("output_length", "GeneratedTokens", "output_tokens", "Response tokens")
FORMAT_REMEDY = (
    "Give a trace as Mooncake, Bailian, Azure or BurstGPT publish it, or JSON Lines or a CSV with "
    "timestamp_s, input_tokens and output_tokens."
)
"""The remedy for a file that cannot be read as a trace."""
_KNOWN = (*TIME, *INPUT, *OUTPUT, "hash_ids", "NumImages", "parent_chat_id", "type")
_DELIMITERS = ",;\t|"
# A comment has a space after its #. A spreadsheet's errors, such as #DIV/0! or ####, have none.
_BLANK_OR_COMMENT = re.compile(r'[\s,;"]*+$|[\s"]*+#(\s|$)')
Fields = dict[str, str]
"""A line's values by their known names. A null in JSON is an empty text, like an empty cell."""


def _letters(name: str) -> str:
    """Reduce a field's name to lower-case letters and digits, so that its spelling does not matter."""
    return re.sub(r"[\W_]", "", name.lower())


_NAMES = {_letters(name): name for name in _KNOWN}


class TraceLines:
    """The lines of a trace. Each iteration over it yields the number and the fields of every request's."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        numbered = enumerate(_first_lines(path, encoding), start=1)
        self._lines = [(number, line) for number, line in numbered if not _BLANK_OR_COMMENT.match(line)]
        opening_lines = self._lines[:MAX_TITLE_LINES]
        self._is_json = any(line.lstrip().startswith("{") for _, line in opening_lines)
        self._delimiter = ""
        if not self._is_json:
            self._delimiter = self._skip_to_header()

    def __iter__(self) -> Iterator[tuple[int, Fields]]:
        header: list[str | None] = []
        for number, line in self._lines:
            with at_line(self._path, number):
                if self._is_json:
                    fields = _json_fields(line)
                else:
                    cells = _cells(line, self._delimiter)
                    # Files that were joined have a header each, and may differ in their columns.
                    if new_header := _header(cells):
                        header = new_header
                        continue
                    fields = _row_fields(cells, header)
            yield number, fields

    def names(self) -> set[str]:
        """Return the known fields that the file has. Those of a table are its first header's."""
        names: set[str] = set()
        for _, fields in self:
            names.update(fields)
            if not self._is_json:
                break
        return names

    def _skip_to_header(self) -> str:
        """Drop any title above a table's header, and return the table's delimiter."""
        for index, (number, line) in enumerate(self._lines[: MAX_TITLE_LINES + 1]):
            for delimiter in _DELIMITERS:
                with at_line(self._path, number):
                    header = _header(_cells(line, delimiter))
                if header:
                    del self._lines[:index]
                    return delimiter
        raise InputError(
            f"{self._path} has neither a JSON object on each line nor a trace's columns.", FORMAT_REMEDY
        )


@contextlib.contextmanager
def at_line(path: Path, number: int) -> Iterator[None]:
    """Put the file and the line before the cause of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}, line {number}: {error.cause}", error.fix) from None


def _first_lines(path: Path, encoding: str | None) -> list[str]:
    """Read a file's lines up to the limits on size and number, with a note if it has more.

    A larger file is not refused: Azure's week of traffic is a gigabyte, and only its start is replayed.
    """
    with open_user_file(path) as file:
        start = file.read(MAX_FILE_BYTES)
        has_more = bool(file.read(1))
    if start.count(b"\n") > MAX_LINES:
        rest = start.split(b"\n", MAX_LINES)[-1]
        end = len(start) - len(rest)
        # UTF-16 and UTF-32 can be cut only between their units.
        start = start[: end - end % 4]
        has_more = True
    lines = without_fence(as_text(start, path, encoding)).split("\n")
    if has_more:
        # The last line may have been cut in the middle.
        del lines[-1]
        note(
            f"{path} has more than {MAX_FILE_BYTES >> 20} MiB or {MAX_LINES:,} lines, so only "
            f"{len(lines):,} lines of it are read."
        )
    return lines


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"this is no row of a table: {error}.", FORMAT_REMEDY) from None
    return [cell.strip() for cell in cells]


def _header(cells: list[str]) -> list[str | None] | None:
    """Return each column's known name, with None for the others. Return None if the cells are no header."""
    if any(map(str.isdigit, cells)):
        return None
    header = [_NAMES.get(_letters(cell)) for cell in cells]
    known = [name for name in header if name]
    if len(known) < 2:
        return None
    for name in known:
        if known.count(name) > 1:
            raise InputError(f"two columns are named {name}.", "Rename one.")
    return header


def _row_fields(cells: list[str], header: list[str | None]) -> Fields:
    """Pair a row's cells with the known columns. Cells that are missing at its end count as empty."""
    if any(cells[len(header) :]):
        raise InputError("the row has more cells than the header.", "Write numbers without commas.")
    padded = cells + [""] * len(header)
    return {name: cell for name, cell in zip(header, padded, strict=False) if name}


def _json_fields(line: str) -> Fields:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise InputError("this is not one whole JSON object.", FORMAT_REMEDY)
    fields = {}
    for key, value in record.items():
        if name := _NAMES.get(_letters(key)):
            fields[name] = "" if value is None else str(value)
    return fields
