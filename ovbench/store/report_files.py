"""Write the files of a report, and never replace or remove one that the user has made or edited.

The proof that a file is ours is a hash of its content. A hidden file in the folder lists the names and their
hashes, and the report's HTML page holds a copy of that list. A "foreign" file is one without such a proof.
"""

import hashlib
import html
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ovbench.host.files import HeldError, patiently, write_atomically
from ovbench.schema.errors import InputError
from ovbench.schema.text import shell_line
from ovbench.store.unhashed_reports import unhashed_report_files

PAGE = "report.html"
PLOTS = "plots"
OVERVIEW_CSV = "overview.csv"
COMPARISON = "comparison.md"
ALWAYS_WRITTEN = (OVERVIEW_CSV, "summary.csv", "trials.csv", "summary.md", PAGE, PLOTS)
REPORT_NAMES = (*ALWAYS_WRITTEN, "summary.json", "summary.xlsx")
DERIVED_NAMES = (*REPORT_NAMES, COMPARISON)

_LIST = ".ovbench-report"
_TRANSIENT = "transient"
_SIGNATURE = b'<meta name="generator" content="ovbench'
_SIGNATURE_WITHIN_BYTES = 1024
_LIST_IN_PAGE = re.compile(rb'<meta name="files" content="([^"]*)">')
_EMPTY_LIST = b'<meta name="files" content="">'
_COLUMNS_IN_PAGE = re.compile(rb'<meta name="columns" content="([\w,]*)">')
_CHART = re.compile(rf"{PLOTS}/[^/\\:]+")


@dataclass
class _Entry:
    """What the list says of one file."""

    hashes: set[str] = field(default_factory=set)
    """The hashes of the latest content, and of the one before, which a kill may have left in place."""
    transient: bool = False
    """Whether the file is to be removed once a later report does not write it again."""


class ReportFiles:
    """The report files of one folder. Names are relative to it, such as "plots/ttft.png"."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries = _read_entries(folder)
        self._stale = {name for name, entry in self._entries.items() if entry.transient}
        self.held: list[str] = []
        """The files that were left as they were, because another program has them open."""
        self._edited: list[str] = []

    def refuse_foreign(self, names: Iterable[str]) -> None:
        """Raise InputError if one of these files exists and does not hold what ovbench wrote."""
        for name in names:
            path = self.folder / name
            if not os.path.lexists(path) or self._is_ours(name):
                continue
            if name in self._entries:
                raise InputError(
                    f"{path} would be written over, and was changed after ovbench wrote it.",
                    "Rename it to keep the changes, or delete it.",
                )
            raise InputError(
                f"{path} would be written over, and is not from an earlier report.",
                "Choose another --out, or move that away.",
            )

    def write(self, name: str, content: str | bytes, *, transient: bool = False) -> None:
        """Write a file, unless a foreign one has that name, which raises InputError.

        A `transient` file is stale once a later report does not write it again.
        """
        self.refuse_foreign([name])
        self._stale.discard(name)
        path = self.folder / name
        data = content.encode() if isinstance(content, str) else content
        # The list comes first, so that it is still true after a kill.
        hashes = {_hash(data)} | self._present_hashes(name)
        self._entries[name] = _Entry(hashes, transient)
        self._write_list()
        path.parent.mkdir(exist_ok=True)
        try:
            write_atomically(path, data)
        except HeldError:
            self.held.append(name)

    def write_unless_edited(self, name: str, content: bytes) -> None:
        """Write a file, or leave a foreign one alone without an error.

        This is for a file that people go on editing, such as a workbook. An edit must not make a run fail.
        """
        if not os.path.lexists(self.folder / name) or self._is_ours(name):
            self.write(name, content)
        elif name in self._entries:
            self._edited.append(name)

    def remove(self, name: str) -> None:
        """Remove a file that ovbench wrote. One that is edited or held open stays, and is in `notes`."""
        if name not in self._entries:
            return
        path = self.folder / name
        if os.path.lexists(path) and not self._is_ours(name):
            self._edited.append(name)
            return
        try:
            patiently(path, lambda: path.unlink(missing_ok=True))
        except HeldError:
            self.held.append(name)
            return
        del self._entries[name]
        self._write_list()

    def remove_stale(self) -> None:
        """Remove the transient files of earlier reports that this one has not written again."""
        for name in sorted(self._stale):
            self.remove(name)

    def notes(self) -> list[str]:
        """Name the files that still show the figures of an earlier report."""
        command = shell_line(["ovbench", "report", str(self.folder)])
        notes = []
        for name in dict.fromkeys(self.held):
            notes.append(
                f"{name} is open in another program, and keeps its earlier figures. "
                f"Close it and run: {command}"
            )
        for name in dict.fromkeys(self._edited):
            notes.append(f"{name} was changed after ovbench wrote it, so it stays, with its earlier figures.")
        return notes

    def write_page(self, page: str) -> None:
        """Write the page with the list inside, since a copy of a folder often lacks its hidden files."""
        content = page.encode()
        entries = self._entries | {PAGE: _Entry({_hash(content)})}
        filled_list = f'<meta name="files" content="{html.escape(_as_text(entries))}">'
        self.write(PAGE, content.replace(_EMPTY_LIST, filled_list.encode(), 1))

    def _is_ours(self, name: str) -> bool:
        """Tell whether the file holds what ovbench wrote into it."""
        if name == PLOTS:
            # Each chart in it needs a proof of its own.
            return bool(self._entries) and (self.folder / PLOTS).is_dir()
        return bool(self._present_hashes(name))

    def _present_hashes(self, name: str) -> set[str]:
        """Return the file's present hash if it is listed, or all its listed hashes if the file is locked."""
        path = self.folder / name
        if name not in self._entries or not path.is_file():
            return set()
        listed = self._entries[name].hashes
        try:
            return listed & {_hash(path.read_bytes())}
        except PermissionError:
            # On Windows, a file that another program has locked against reading cannot be replaced either.
            return listed

    def _write_list(self) -> None:
        write_atomically(self.folder / _LIST, _as_text(self._entries))


def earlier_columns(folder: Path) -> list[str]:
    """Return the --columns of the report that this folder holds, or an empty list if it names none."""
    match = _COLUMNS_IN_PAGE.search(_html_head(_our_page(folder)))
    if not match:
        return []
    return match[1].decode().split(",")


def _hash(content: bytes) -> str:
    if _is_our_page(content):
        # The list in the page holds the page's own hash, so the page is hashed without the list.
        content = _LIST_IN_PAGE.sub(_EMPTY_LIST, content, count=1)
    # Git on Windows changes line ends, which is no edit.
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _as_text(entries: dict[str, _Entry]) -> str:
    """Format the list: one line for each file, with tabs between its name, its hashes and any flag."""
    lines = []
    for name, entry in sorted(entries.items()):
        words = [name, *sorted(entry.hashes)]
        if entry.transient:
            words.append(_TRANSIENT)
        lines.append("\t".join(words) + "\n")
    return "".join(lines)


def _from_text(text: str) -> dict[str, _Entry]:
    entries = {}
    for line in text.splitlines():
        name, *words = line.split("\t")
        # The list may come with somebody else's result, so it cannot name just any path.
        if name in DERIVED_NAMES or _CHART.fullmatch(name):
            entries[name] = _Entry(hashes=set(words) - {_TRANSIENT}, transient=_TRANSIENT in words)
    return entries


def _read_entries(folder: Path) -> dict[str, _Entry]:
    """Find what earlier reports wrote into the folder, by file name."""
    listed = {}
    list_file = folder / _LIST
    if list_file.is_file():
        listed = _from_text(list_file.read_text(encoding="utf-8", errors="replace"))
    page = _our_page(folder)
    # Either list may be the newer, as after a kill, or where a folder was copied over another.
    for name, entry in _entries_in_page(page).items():
        if name in listed:
            listed[name].hashes |= entry.hashes
        else:
            listed[name] = entry

    if any(entry.hashes for entry in listed.values()):
        return listed
    if not page and not listed:
        return {}
    return _entries_of_unhashed_report(folder, page, listed)


def _entries_in_page(page: bytes) -> dict[str, _Entry]:
    match = _LIST_IN_PAGE.search(_html_head(page))
    if not match:
        return {}
    escaped_list = match[1].decode(errors="replace")
    return _from_text(html.unescape(escaped_list))


def _entries_of_unhashed_report(folder: Path, page: bytes, listed: dict[str, _Entry]) -> dict[str, _Entry]:
    """Make the list for a report of an old release, which kept no hashes."""
    entries = {}
    for name, content in unhashed_report_files(folder, page, listed):
        is_transient = name in listed and listed[name].transient
        entries[name] = _Entry({_hash(content)}, is_transient)
    if page:
        entries[PAGE] = _Entry({_hash(page)})
    return entries


def _html_head(page: bytes) -> bytes:
    head, _, _ = page.partition(b"</head>")
    return head


def _our_page(folder: Path) -> bytes:
    """Return the content of the folder's page, or empty bytes if there is none that ovbench wrote."""
    if not (folder / PAGE).is_file():
        return b""
    page = (folder / PAGE).read_bytes()
    return page if _is_our_page(page) else b""


def _is_our_page(content: bytes) -> bool:
    return _SIGNATURE in content[:_SIGNATURE_WITHIN_BYTES]
