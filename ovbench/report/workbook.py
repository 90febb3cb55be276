"""summary.xlsx. Text is only ever written as a string, so no cell is a formula or a link."""

import io
from datetime import datetime
from typing import Any

from xlsxwriter import Workbook

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.rows import Values
from ovbench.report.contents import Report
from ovbench.report.provenance import provenance, reproduction
from ovbench.report.sheets import Sheet, data_sheets, overview_sheet
from ovbench.report.tables import nested_as_text
from ovbench.schema.text import printable

# Excel's limits.
_MOST_ROWS = 1_048_575
_LONGEST_TEXT = 32_767
_CUT = " [cut; the CSV file has it all]"
_WIDTHS = {"message": 90, "remedy": 60}
_NARROWEST, _WIDEST = 14, 40
_SAMPLE = 100
# XlsxWriter would store the time of writing, and the same report would differ from one second to the next.
_CREATED = datetime(1980, 1, 1)


def workbook(report: Report, trials: list[Values]) -> bytes:
    file = io.BytesIO()
    with Workbook(file, {"in_memory": True}) as book:
        book.set_properties({"created": _CREATED})
        if overview := overview_sheet(report):
            _write_sheet(book, overview)
        _write_summary(book, report)
        for sheet in data_sheets(report, trials[:_MOST_ROWS]):
            _write_sheet(book, sheet)
    return file.getvalue()


def _write_summary(book: Any, report: Report) -> None:
    sheet = book.add_worksheet("Summary")
    sheet.set_column(0, 0, 24, book.add_format({"bold": True, "valign": "top", "text_wrap": True}))
    sheet.set_column(1, 1, 110, book.add_format({"valign": "top", "text_wrap": True}))
    lines = [("" if number else "Conclusion", text) for number, text in enumerate(report.conclusion)]
    lines += [("Only rows with", condition) for condition in report.analysed.selection]
    for name, result in report.analysed.results.items():
        lines += [("", ""), *([("Result", name)] if name else [])]
        lines += (provenance(result) | reproduction(result.record)).items()
    for number, line in enumerate(lines):
        for column, text in enumerate(line):
            _write_text(sheet, number, column, text)


def _write_sheet(book: Any, content: Sheet) -> None:
    sheet = book.add_worksheet(content.name)
    bold = book.add_format({"bold": True, "bottom": 1, "bg_color": "#EEF2F5", "text_wrap": True})
    for column, (key, heading) in enumerate(content.headings.items()):
        sample = [record.get(key) for record in content.records[:_SAMPLE]]
        sheet.set_column(column, column, _width(key, heading, sample), book.add_format(_style(key, sample)))
        _write_text(sheet, 0, column, heading, bold)
    sheet.freeze_panes(1, 1)
    sheet.autofilter(0, 0, len(content.records), len(content.headings) - 1)
    for number, record in enumerate(content.records, start=1):
        for column, value in enumerate(map(record.get, content.headings)):
            if isinstance(value, bool):
                sheet.write_boolean(number, column, value)
            elif isinstance(value, int | float):
                sheet.write_number(number, column, value)
            elif value:
                _write_text(sheet, number, column, nested_as_text(value))


def _width(key: str, heading: str, sample: list[Any]) -> int:
    """A heading may take two lines, and the filter's button takes some of its room."""
    texts = [len(value) for value in sample if isinstance(value, str)]
    return _WIDTHS.get(key) or min(max(_NARROWEST, len(heading) // 2 + 6, *texts), _WIDEST) + 2


def _style(key: str, sample: list[Any]) -> dict[str, Any]:
    if key in _WIDTHS:
        return {"text_wrap": True, "valign": "top"}
    if not (figures := [value for value in sample if isinstance(value, float)]):
        return {}
    metric = metric_of(key.partition("@")[0])
    if metric.unit == "share":
        return {"num_format": f"0.{'0' * metric.percent_digits}".rstrip(".") + "%"}
    decimals = max(map(metric.decimals, figures))
    return {"num_format": f"#,##0.{'0' * decimals}".rstrip(".")}


def _write_text(sheet: Any, row: int, column: int, text: str, style: Any = None) -> None:
    text = printable(text)
    if len(text) > _LONGEST_TEXT:
        text = text[: _LONGEST_TEXT - len(_CUT)] + _CUT
    # XlsxWriter takes a string of this shape for its own rich-text XML, and writes it unescaped.
    if text.startswith("<r>") and text.endswith("</r>"):
        text += " "
    sheet.write_string(row, column, text, style)
