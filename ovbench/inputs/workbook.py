"""The rows of an Excel workbook, as text."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openpyxl

from ovbench.inputs.table_records import Row
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_FILE_BYTES

# The second is how Excel stores a carriage return.
_LINE_END = re.compile(r"(?:\r|_x000D_)\n?")


def read_sheets(data: bytes, path: Path) -> dict[str, Iterator[Row]]:
    """The rows of each visible sheet that are not empty, without the empty cells at their end."""
    # They are about styles and extensions that it would lose if it saved the file.
    warnings.filterwarnings("ignore", module="openpyxl")
    with _refusing_damage(path):
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB unpacked.", "Save it as CSV.")
        # A formula and its result can only be read apart.
        results, formulas = (
            openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=only) for only in (True, False)
        )
        visible = (sheet.title for sheet in results.worksheets if sheet.sheet_state == "visible")
        return {name: _rows(results[name], formulas[name], path) for name in visible}


def _rows(results: Any, formulas: Any, path: Path) -> Iterator[Row]:
    # Some programs state a wrong size, at which reading would stop.
    results.reset_dimensions()
    formulas.reset_dimensions()
    with _refusing_damage(path):
        for number, (row, written) in enumerate(zip(results.rows, formulas.rows, strict=True), 1):
            for cell, formula in zip(row, written, strict=True):
                if formula.data_type == "f" and cell.value is None and cell.data_type != "str":
                    raise InputError(
                        f"{path}: the formula in {formula.coordinate} has no stored result.",
                        "Open the file in a spreadsheet program and save it, or make the cell text.",
                    )
            cells = ["" if cell.value is None else _LINE_END.sub("\n", str(cell.value)) for cell in row]
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield number, cells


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
