"""Write summary.xlsx. Text is only ever written as a string, so no cell is a formula or a link."""

import io
from collections.abc import Iterator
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

# Excel's limits for the rows below the headings, and for the characters in a cell.
_MOST_ROWS = 1_048_575
_LONGEST_TEXT = 32_767
_CUT_MARK = " [cut; the CSV file has it all]"
# Widths are in characters. The columns with a fixed width wrap their text.
_FIXED_WIDTHS = {"message": 90, "remedy": 60}
_NARROWEST = 14
_WIDEST = 40
_FILTER_BUTTON_WIDTH = 6
_PADDING = 2
# The width and the number format of a column are chosen from its first values.
_SAMPLE_SIZE = 100
# XlsxWriter would store the time of writing, and the same report would differ from one second to the next.
_CREATED = datetime(1980, 1, 1)


def workbook(report: Report, trials: list[Values]) -> bytes:
    """Return the content of summary.xlsx. `trials` are the lines of trials.csv, cut to Excel's limit."""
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
    """Add the sheet with the conclusion, and with how each result was measured."""
    sheet = book.add_worksheet("Summary")
    sheet.set_column(0, 0, 24, book.add_format({"bold": True, "valign": "top", "text_wrap": True}))
    sheet.set_column(1, 1, 110, book.add_format({"valign": "top", "text_wrap": True}))
    for row, (heading, text) in enumerate(_summary_lines(report)):
        _write_text(sheet, row, 0, heading)
        _write_text(sheet, row, 1, text)


def _summary_lines(report: Report) -> Iterator[tuple[str, str]]:
    """Yield the heading and the text of each line. Either may be empty."""
    for number, sentence in enumerate(report.conclusion):
        heading = "Conclusion" if number == 0 else ""
        yield heading, sentence
    for condition in report.analysed.selection:
        yield "Only rows with", condition
    for name, result in report.analysed.results.items():
        yield "", ""
        if name:
            yield "Result", name
        yield from provenance(result).items()
        yield from reproduction(result.record).items()


def _write_sheet(book: Any, content: Sheet) -> None:
    """Add a table with a filter, whose headings and first column stay in view."""
    sheet = book.add_worksheet(content.name)
    heading_format = book.add_format({"bold": True, "bottom": 1, "bg_color": "#EEF2F5", "text_wrap": True})
    for column, (key, heading) in enumerate(content.headings.items()):
        sample = [record.get(key) for record in content.records[:_SAMPLE_SIZE]]
        column_format = book.add_format(_column_format(key, sample))
        sheet.set_column(column, column, _column_width(key, heading, sample), column_format)
        _write_text(sheet, 0, column, heading, heading_format)
    sheet.freeze_panes(1, 1)
    sheet.autofilter(0, 0, len(content.records), len(content.headings) - 1)

    for row, record in enumerate(content.records, start=1):
        for column, key in enumerate(content.headings):
            value = record.get(key)
            if isinstance(value, bool):
                sheet.write_boolean(row, column, value)
            elif isinstance(value, int | float):
                sheet.write_number(row, column, value)
            elif value:
                _write_text(sheet, row, column, nested_as_text(value))


def _column_width(key: str, heading: str, sample: list[Any]) -> int:
    if key in _FIXED_WIDTHS:
        return _FIXED_WIDTHS[key]
    # A heading may wrap onto two lines, so half of its length is enough.
    heading_width = len(heading) // 2 + _FILTER_BUTTON_WIDTH
    text_widths = [len(value) for value in sample if isinstance(value, str)]
    needed = max(_NARROWEST, heading_width, *text_widths)
    return min(needed, _WIDEST) + _PADDING


def _column_format(key: str, sample: list[Any]) -> dict[str, Any]:
    """Return XlsxWriter's format for a column. Figures get as many decimals as they have in the report."""
    if key in _FIXED_WIDTHS:
        return {"text_wrap": True, "valign": "top"}
    figures = [value for value in sample if isinstance(value, float)]
    if not figures:
        return {}
    # A key such as "ttft_ms@in1024" is a metric for one workload.
    metric_key, _, _ = key.partition("@")
    metric = metric_of(metric_key)
    if metric.unit == "share":
        return {"num_format": f"0{_decimal_places(metric.percent_digits)}%"}
    decimals = max(map(metric.decimals, figures))
    return {"num_format": f"#,##0{_decimal_places(decimals)}"}


def _decimal_places(count: int) -> str:
    """Return the end of a number format, such as ".00" for two decimals."""
    if count <= 0:
        return ""
    return "." + "0" * count


def _write_text(sheet: Any, row: int, column: int, text: str, style: Any = None) -> None:
    text = printable(text)
    if len(text) > _LONGEST_TEXT:
        text = text[: _LONGEST_TEXT - len(_CUT_MARK)] + _CUT_MARK
    # XlsxWriter takes a string of this shape for its own rich-text XML, and writes it unescaped.
    if text.startswith("<r>") and text.endswith("</r>"):
        text += " "
    sheet.write_string(row, column, text, style)
