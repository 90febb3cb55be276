"""The files of a report. Only those that a list beside them proves to be ours are replaced or removed."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ovbench.host.files import write_atomically
from ovbench.schema.errors import InputError, OvbenchError

PAGE, PLOTS = "report.html", "plots"
ALWAYS_WRITTEN = ("summary.csv", "trials.csv", "summary.md", PAGE, PLOTS)
REPORT_NAMES = (*ALWAYS_WRITTEN, "summary.json", "summary.xlsx")
COMPARISON = "comparison.md"
SIGNATURE = '<meta name="generator" content="ovbench'
_LIST = ".ovbench-report"
_PASSING = "\tpassing"


@contextlib.contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot write to {folder}: {error.strerror}."
        raise OvbenchError(cause, "Make room there, or check that disk.") from error


class ReportFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Our files, and whether each is passing.
        self._ours = {line.removesuffix(_PASSING): line.endswith(_PASSING) for line in self._read_list()}
        self._stale = {name for name, passing in self._ours.items() if passing}

    def refuse_foreign(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._ours and os.path.lexists(self.folder / name):
                raise InputError(
                    f"{self.folder / name} would be written over, and is not from an earlier report.",
                    "Choose another --out, or move that away.",
                )

    def write(self, name: str, content: str | bytes, *, passing: bool = False) -> None:
        """A `passing` file is stale once a later report does not write it again."""
        self._stale.discard(name)
        if self._ours.get(name) != passing:
            self.refuse_foreign([name])
            # The list comes first, so that it is still true after a kill.
            self._write_list(self._ours | {name.partition("/")[0]: False, name: passing})
        (self.folder / name).parent.mkdir(exist_ok=True)
        write_atomically(self.folder / name, content)

    def remove(self, name: str) -> None:
        if name in self._ours:
            (self.folder / name).unlink(missing_ok=True)
            self._write_list({other: passing for other, passing in self._ours.items() if other != name})

    def remove_stale(self) -> None:
        for name in self._stale:
            self.remove(name)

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

    def _write_list(self, ours: dict[str, bool]) -> None:
        lines = (f"{name}{_PASSING * passing}\n" for name, passing in sorted(ours.items()))
        write_atomically(self.folder / _LIST, "".join(lines))
        self._ours = ours
