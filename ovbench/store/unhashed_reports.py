"""Recognise by their content the report files that old releases wrote, and that nobody has edited since.

ovbench replaces only files that it wrote, and knows them by their hashes. The releases with result formats
1 and 2 kept none. The "page" is report.html, which has the charts inside it.
"""

import base64
import io
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

# How each text file began, as a regular expression. The alternative `\r?\n\Z` is a file with only a line end.
_OPENINGS = {
    "summary.csv": rb"(result,)?id,kind,source,|\r?\n\Z",
    "trials.csv": rb"[\w,]*host,case,label,device,[\w,]*process_id,round,|\r?\n\Z",
    "overview.csv": rb"case,(result,)?host,",
    "summary.md": rb"# ovbench results\r?\n",
    "summary.json": rb'\{"results": "[^\n]*", "rows": \[[^\n]*"findings": \[[^\n]*"conclusion": ',
}
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_WORKBOOK = "summary.xlsx"
# Copying a folder gives its files new times, one after the other, so a file may be this much newer unedited.
_COPYING_S = 10


def unhashed_report_files(folder: Path, page: bytes, listed: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each file that such a report wrote, apart from its page.

    `page` is the content of the page. `listed` has the names that format 2 noted in a hidden file.
    """
    for name, opening in _OPENINGS.items():
        path = folder / name
        if path.is_file() and not _is_newer_than_page(path):
            content = path.read_bytes()
            if re.match(opening, content.removeprefix(_BYTE_ORDER_MARK)):
                yield name, content
    workbook = folder / _WORKBOOK
    if workbook.is_file():
        content = workbook.read_bytes()
        if _is_our_workbook(content):
            yield _WORKBOOK, content
    yield from _charts(folder, page, listed)


def _is_newer_than_page(path: Path) -> bool:
    """Tell whether a file is much newer than the page. The page was written last, so that means an edit."""
    page = path.with_name("report.html")
    return page.is_file() and path.stat().st_mtime > page.stat().st_mtime + _COPYING_S


def _is_our_workbook(content: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as book:
            program = book.read("docProps/app.xml")
            texts = book.read("xl/sharedStrings.xml")
    except (zipfile.BadZipFile, KeyError):
        return False
    # XlsxWriter calls itself Excel 2007. A program that saves the workbook again writes its own version.
    is_untouched = b"<AppVersion>12.0000</AppVersion>" in program
    return is_untouched and b"<t>Conclusion</t>" in texts and b"<t>Models</t>" in texts


def _charts(folder: Path, page: bytes, listed: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each chart of the report, in every format that it was saved in."""
    for png in sorted(folder.glob("plots/*.png")):
        if not png.is_file():
            continue
        # The page shows the charts of the latest report. One that was asked for earlier is only listed.
        embedded = b'base64,%s"' % base64.b64encode(png.read_bytes())
        if embedded not in page and f"plots/{png.name}" not in listed:
            continue
        for path in (png, png.with_suffix(".svg"), png.with_suffix(".pdf")):
            if not path.is_file():
                continue
            content = path.read_bytes()
            if _is_our_drawing(content):
                yield f"plots/{path.name}", content


def _is_our_drawing(content: bytes) -> bool:
    """Tell whether Matplotlib wrote this file for us.

    Matplotlib names itself in every format. It also adds a date unless told not to, and ovbench told it so.
    """
    is_dated = b"<dc:date>" in content or b"/CreationDate" in content
    return b"Matplotlib v" in content and not is_dated
