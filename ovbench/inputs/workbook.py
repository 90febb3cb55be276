"""The rows of an Excel workbook, as text."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils import range_boundaries

from ovbench.inputs.error_values import without_result
from ovbench.inputs.sheets import Merge, Row, Sheet
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_FILE_BYTES

# _x000D_ is how Excel stores a carriage return.
_LINE_END = re.compile(r"(?:\r|_x000D_)\n?")
_ASKS_FOR_CALCULATION = re.compile(rb'fullCalcOnLoad="(?:1|true)"')
_WORKBOOK_PART = "xl/workbook.xml"


def read_sheets(data: bytes, path: Path) -> dict[str, Sheet]:
    """Open each visible sheet of a workbook, and return them by title. Their rows are read lazily."""
    # openpyxl warns of styles and extensions that it would lose if it saved the file, which it never does.
    warnings.filterwarnings("ignore", module="openpyxl")
    with _refusing_damage(path):
        archive = zipfile.ZipFile(io.BytesIO(data))
        unpacked_bytes = sum(part.file_size for part in archive.infolist())
        if unpacked_bytes > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB unpacked.", "Save it as CSV.")
        # openpyxl gives either the formulas or their stored results, so the workbook is opened twice.
        results = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(io.BytesIO(data), read_only=True)
        is_calculated = _is_calculated(archive)
        sheets = {}
        for sheet in results.worksheets:
            if sheet.sheet_state == "visible":
                rows = _rows(sheet, formulas[sheet.title], is_calculated, path)
                sheets[sheet.title] = Sheet(rows, _merges(sheet, path))
        return sheets


def _is_calculated(archive: zipfile.ZipFile) -> bool:
    """Tell whether the stored results of formulas were really calculated.

    A library that cannot calculate sets a flag that asks the next program to. The flag is read from the XML,
    because openpyxl would report it for any file.
    """
    if _WORKBOOK_PART not in archive.namelist():
        return True
    return not _ASKS_FOR_CALCULATION.search(archive.read(_WORKBOOK_PART))


def _rows(results: Any, formulas: Any, is_calculated: bool, path: Path) -> Iterator[Row]:
    """Yield the rows that are not empty, from two views of one sheet: its results and its formulas."""
    # Some programs state a wrong size, at which reading would stop.
    results.reset_dimensions()
    formulas.reset_dimensions()
    with _refusing_damage(path):
        row_pairs = zip(results.rows, formulas.rows, strict=True)
        for number, (result_row, formula_row) in enumerate(row_pairs, 1):
            cell_pairs = zip(result_row, formula_row, strict=True)
            cells = [_cell_text(cell, formula, is_calculated) for cell, formula in cell_pairs]
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(number, cells)


def _cell_text(cell: Any, formula: Any, is_calculated: bool) -> str:
    """Return a cell's value as text. A formula without a stored result gives a mark that is refused later.

    `formula` is the same cell in the view of the sheet that has the formulas.
    """
    if formula.data_type == "f":
        # The type "str" without a value is a formula whose result is empty text.
        stores_nothing = cell.value is None and cell.data_type != "str"
        # XlsxWriter stores 0 for every formula.
        stores_placeholder = not is_calculated and cell.data_type == "n" and cell.value == 0
        if stores_nothing or stores_placeholder:
            return without_result(formula.coordinate)
    if cell.value is None:
        return ""
    if isinstance(cell.value, datetime) and cell.value.time() == time.min:
        # A workbook stores a date as its midnight.
        return cell.value.date().isoformat()
    return _LINE_END.sub("\n", str(cell.value))


def _merges(sheet: Any, path: Path) -> Iterator[Merge]:
    """Yield the merged cells that span several rows, from the sheet's XML."""
    # openpyxl lists them only if it loads the sheet whole, with an object for every cell that they cover.
    with _refusing_damage(path), sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                if column and first_row and last_row > first_row:
                    # openpyxl counts columns from 1.
                    yield Merge(first_row, last_row, column - 1)
            element.clear()


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    """Turn any failure to read the workbook into an InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # openpyxl has no error of its own for a damaged file.
        raise InputError(
            f"{path} is a document, a zip archive or a damaged workbook.",
            'Unpack it, or save it as .xlsx or as "CSV UTF-8".',
        ) from error
