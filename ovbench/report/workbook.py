"""summary.xlsx. Text is only ever written as a string, so no cell is a formula or a link."""

import io
from collections.abc import Sequence
from typing import Any

from xlsxwriter import Workbook

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.rows import Values
from ovbench.report.contents import Report
from ovbench.report.provenance import provenance, reproduction
from ovbench.report.tables import columns_of, nested_as_text
from ovbench.schema.text import printable

# Excel's limits.
_MOST_ROWS = 1_048_575
_LONGEST_TEXT = 32_767
_CUT = " [cut; the CSV file has it all]"
_LEADING = (
    *("case", "host", "source", "workload", "prompt_id", "mode", "input_tokens", "output_tokens"),
    *("ttft_ms", "tpot_ms", "decode_tok_s", "total_tok_s", "latency_ms", "warnings"),
)
# Enough for a pivot table. Every cell takes time to write, and trials.csv has the rest.
_OF_A_TRIAL = (
    *("result", "host", "case", "prompt_id", "turn", "mode", "batch", "depth", "beams"),
    *("concurrency", "rate", "speed", "round", "phase", "cache", "input_tokens", "output_tokens"),
    *("ttft_ms", "decode_tok_s", "total_tok_s", "e2e_ms", "latency_ms", "outcome", "error"),
)
# A column that holds nothing but this is left out of that sheet.
_USUAL = {"turn": 1, "batch": 1, "depth": 0, "beams": 1, "cache": "cold"}
_WIDTHS = {"message": 90, "remedy": 60}


def workbook(report: Report, trials: Sequence[Values]) -> bytes:
    analysed, file = report.analysed, io.BytesIO()
    findings = [
        finding.model_dump(include={"severity", "code", "message", "remedy"}) for finding in analysed.findings
    ]
    sheets: dict[str, Sequence[Values]] = {
        "Cases": [{k: v for k, v in row.items() if k != "rows"} for row in report.standing_rows],
        "Speed": [row.values for row in analysed.rows],
        **{kind.capitalize(): [row.values for row in rows] for kind, rows in analysed.by_kind().items()},
        "Findings": findings,
        "Trials": trials[:_MOST_ROWS],
    }
    with Workbook(file, {"in_memory": True}) as book:
        if report.overview:
            _write_records(book, "Overview", report.overview.records)
        _write_summary(book, report)
        for name, records in sheets.items():
            if records:
                _write_records(book, name, records)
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


def _write_records(book: Any, name: str, records: Sequence[Values]) -> None:
    sheet = book.add_worksheet(name)
    keys = [key for key in columns_of(records) if any(record.get(key) is not None for record in records)]
    if name == "Trials":
        keys = [key for key in _OF_A_TRIAL if key in keys and not _is_as_usual(key, records)]
    elif name == "Speed":
        keys = [*(key for key in _LEADING if key in keys), *(key for key in keys if key not in _LEADING)]
    heading = book.add_format({"bold": True, "bottom": 1, "bg_color": "#EEF2F5"})
    for column, key in enumerate(keys):
        sheet.set_column(column, column, _width(key, records), book.add_format(_style(key, records)))
        sheet.write_string(0, column, key, heading)
    sheet.freeze_panes(1, 1)
    sheet.autofilter(0, 0, len(records), len(keys) - 1)
    for number, record in enumerate(records, start=1):
        for column, value in enumerate(map(record.get, keys)):
            if isinstance(value, bool):
                sheet.write_boolean(number, column, value)
            elif isinstance(value, int | float):
                sheet.write_number(number, column, value)
            elif value:
                _write_text(sheet, number, column, nested_as_text(value))


def _is_as_usual(key: str, records: Sequence[Values]) -> bool:
    return key in _USUAL and all(record.get(key) == _USUAL[key] for record in records)


def _width(key: str, records: Sequence[Values]) -> int:
    texts = [len(value) for record in records[:100] if isinstance(value := record.get(key), str)]
    # The filter's button takes some of the heading's room.
    return _WIDTHS.get(key) or min(max([len(key) + 2, *texts]), 40) + 2


def _style(key: str, records: Sequence[Values]) -> dict[str, Any]:
    if key in _WIDTHS:
        return {"text_wrap": True, "valign": "top"}
    if not any(isinstance(record.get(key), float) for record in records[:100]):
        return {}
    if not (metric := metric_of(key.partition("@")[0])).unit:
        return {"num_format": "#,##0.00##"}
    return {"num_format": "0.0#%" if metric.unit == "share" else f"#,##0.{'0' * metric.digits}".rstrip(".")}


def _write_text(sheet: Any, row: int, column: int, text: str) -> None:
    text = printable(text)
    if len(text) > _LONGEST_TEXT:
        text = text[: _LONGEST_TEXT - len(_CUT)] + _CUT
    # XlsxWriter takes a string of this shape for its own rich-text XML, and writes it unescaped.
    if text.startswith("<r>") and text.endswith("</r>"):
        text += " "
    sheet.write_string(row, column, text)
