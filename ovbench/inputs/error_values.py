"""What a spreadsheet leaves in a cell in place of a formula's result."""

import re

from ovbench.schema.errors import InputError

# A spreadsheet exports error values in its user's language, as #REF!, #BEZUG! or #¿NOMBRE?.
ERROR_VALUE = r"(?:#[¡¿]?[A-ZÀ-ÞĀ-ſА-Я][A-ZÀ-ÞĀ-ſА-Я/._0]+[!?]|#N/[ABD]|#NV|#Н/Д|#GETTING_DATA|Err:5\d\d)"
_ERROR_VALUE = re.compile(ERROR_VALUE)
# No workbook or text file can hold this character, so no user's text is taken for the mark.
_NO_RESULT = "\0"


def without_result(coordinate: str) -> str:
    """Return the mark for a formula without a stored result, in the cell at a `coordinate` such as "B2"."""
    return _NO_RESULT + coordinate


def refuse_error_value(cell: str, place: str, subject: str) -> None:
    """Refuse a cell with a failed formula, or one without a stored result. `subject` names it in errors."""
    if cell.startswith(_NO_RESULT):
        raise InputError(
            f"{place}: the formula in {cell.removeprefix(_NO_RESULT)} has no stored result.",
            "Open the file in a spreadsheet program, recalculate and save it, or make the cell text.",
        )
    if _ERROR_VALUE.fullmatch(cell):
        raise InputError(
            f"{place}: {subject} is {cell}, which a spreadsheet shows for a formula that failed.",
            "Mend the formula, or remove the row. To send this very text, use a JSON file.",
        )
