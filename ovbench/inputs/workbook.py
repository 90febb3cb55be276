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

# The second is how Excel stores a carriage return.
_LINE_END = re.compile(r"(?:\r|_x000D_)\n?")
_ASKS_FOR_CALCULATION = re.compile(rb'fullCalcOnLoad="(?:1|true)"')
_WORKBOOK_PART = "xl/workbook.xml"


def read_sheets(data: bytes, path: Path) -> dict[str, Sheet]:
    """Open each visible sheet."""
    # They are about styles and extensions that it would lose if it saved the file.
    warnings.filterwarnings("ignore", module="openpyxl")
    with _refusing_damage(path):
        archive = zipfile.ZipFile(io.BytesIO(data))
        if sum(part.file_size for part in archive.infolist()) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB unpacked.", "Save it as CSV.")
        # A formula and its result can only be read apart.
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
    """A library that cannot calculate asks the next program to. openpyxl would report that for any file."""
    if _WORKBOOK_PART not in archive.namelist():
        return True
    return not _ASKS_FOR_CALCULATION.search(archive.read(_WORKBOOK_PART))


def _rows(results: Any, formulas: Any, is_calculated: bool, path: Path) -> Iterator[Row]:
    # Some programs state a wrong size, at which reading would stop.
    results.reset_dimensions()
    formulas.reset_dimensions()
    with _refusing_damage(path):
        for number, (row, written) in enumerate(zip(results.rows, formulas.rows, strict=True), 1):
            cells = [_text(cell, formula, is_calculated) for cell, formula in zip(row, written, strict=True)]
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield number, cells


def _text(cell: Any, formula: Any, is_calculated: bool) -> str:
    if formula.data_type == "f":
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
    # openpyxl lists them only if it loads the sheet whole, with an object for every cell that they cover.
    with _refusing_damage(path), sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                if column and first_row and last_row > first_row:
                    yield Merge(first_row, last_row, column - 1)
            element.clear()


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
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
