"""The files of a report. A list beside them proves which ones ovbench wrote, and it changes no others."""

import os
from collections.abc import Iterable
from pathlib import Path

from ovbench.schema.errors import InputError
from ovbench.store.files import write_atomically

PAGE, PLOTS = "report.html", "plots"
ALWAYS_WRITTEN = ("summary.csv", "trials.csv", "summary.md", PAGE, PLOTS)
REPORT_NAMES = (*ALWAYS_WRITTEN, "summary.json", "summary.xlsx")
COMPARISON = "comparison.md"
SIGNATURE = '<meta name="generator" content="ovbench'
_LIST = ".ovbench-report"


class ReportFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ours = self._read_list()

    def refuse_foreign(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._ours and os.path.lexists(self.folder / name):
                raise InputError(
                    f"{self.folder / name} would be written over, and is not from an earlier report.",
                    "Choose another --out, or move that away.",
                )

    def write(self, name: str, content: str | bytes) -> None:
        if name not in self._ours:
            self.refuse_foreign([name])
            # The list comes first, so that it is still true after a kill.
            self._write_list(self._ours | {name, name.partition("/")[0]})
        (self.folder / name).parent.mkdir(exist_ok=True)
        write_atomically(self.folder / name, content)

    def remove(self, name: str) -> None:
        if name in self._ours:
            (self.folder / name).unlink(missing_ok=True)
            self._write_list(self._ours - {name})

    def _read_list(self) -> set[str]:
        if (self.folder / _LIST).is_file():
            return set((self.folder / _LIST).read_text(encoding="utf-8", errors="replace").splitlines())
        # A copy often lacks hidden files, and format 1 had no list. Our page is then proof of the rest.
        if not (self.folder / PAGE).is_file():
            return set()
        with (self.folder / PAGE).open("rb") as page:
            if SIGNATURE.encode() not in page.read(1024):
                return set()
        charts = (f"{PLOTS}/{path.name}" for path in (self.folder / PLOTS).glob("*"))
        return {name for name in (*REPORT_NAMES, *charts) if (self.folder / name).exists()}

    def _write_list(self, names: set[str]) -> None:
        write_atomically(self.folder / _LIST, "".join(f"{name}\n" for name in sorted(names)))
        self._ours = names
