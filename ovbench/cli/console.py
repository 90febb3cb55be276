"""Everything that reaches the terminal. Text from users and models is shown, never interpreted."""

import json
import os
import re
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from ovbench.schema.progress import Progress
from ovbench.schema.text import printable

PIPED_WIDTH = 100
PLAIN_STATUS_INTERVAL_S = 5.0


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() or "COLUMNS" in os.environ else PIPED_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def as_shown(text: str, *, stderr: bool = False) -> Text:
    """What the console's encoding lacks is spelled out first, so that columns and lines have their width."""
    encoding = (sys.stderr if stderr else sys.stdout).encoding or "utf-8"
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def print_json(value: object) -> None:
    # ASCII only, so that it survives any console encoding.
    print(json.dumps(value, allow_nan=False, indent=1))


def print_text(text: str, *, style: str = "", stderr: bool = False) -> None:
    """Print without re-wrapping, so that paths and commands can be pasted."""
    console(stderr=stderr).print(Text(printable(text), style=style), soft_wrap=True)


def print_table(
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
    *,
    right: Collection[str] = (),
    whole: Collection[str] = (),
    dense: bool = False,
    stderr: bool = False,
) -> None:
    """`right` names the columns of numbers. Those are never wrapped or cut, nor are those of `whole`."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0 if dense else 1, 0, 0))
    for header in headers:
        number = header in right
        table.add_column(
            as_shown(header, stderr=stderr),
            justify="right" if number else "left",
            no_wrap=number or header in whole,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(as_shown(cell, stderr=stderr) for cell in row))
    console(stderr=stderr).print(table)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Progress on stderr: one live line with an ETA on a terminal, plain lines when piped."""
    if not sys.stderr.isatty():
        yield PlainProgress()
        return
    # No refresh thread: the parent must sleep while the worker is being timed.
    with Live(
        console=console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
    ) as live:
        yield _LiveProgress(live)


class _Eta:
    """Extrapolates from the work done since this total was first seen."""

    def __init__(self) -> None:
        self._origin: tuple[float, float, float] | None = None

    def describe(self, done: float, total: float) -> str:
        now = time.monotonic()
        if self._origin is None or self._origin[2] != total or done < self._origin[1]:
            self._origin = (now, done, total)
        started, done_then, _ = self._origin
        if done == done_then:
            return f"{done / total:.0%}"
        minutes, seconds = divmod(round((now - started) / (done - done_then) * (total - done)), 60)
        return f"{done / total:.0%}, ETA {minutes}:{seconds:02}"


class PlainProgress(Progress):
    def __init__(self) -> None:
        self._eta = _Eta()
        self._last = ("", 0.0)
        self._line = ""

    def note(self, text: str) -> None:
        print_text(text, stderr=True)

    def status(self, text: str, done: float | None = None, total: float | None = None) -> None:
        suffix = f" ({self._eta.describe(done, total)})" if done is not None and total else ""
        # The same step with other numbers is repeated only now and then.
        step, now = re.sub(r"\d+", "", text), time.monotonic()
        is_due = step != self._last[0] or now - self._last[1] >= PLAIN_STATUS_INTERVAL_S
        if is_due and text + suffix != self._line:
            self._last, self._line = (step, now), text + suffix
            print_text(text + suffix, stderr=True)


class _LiveProgress(Progress):
    def __init__(self, live: Live) -> None:
        self._live = live
        self._eta = _Eta()
        self._spinner = Spinner("line")

    def note(self, text: str) -> None:
        self._live.console.print(Text(printable(text)), soft_wrap=True)

    def status(self, text: str, done: float | None = None, total: float | None = None) -> None:
        line = Table.grid(padding=(0, 1))
        label = as_shown(text, stderr=True)
        label.no_wrap, label.overflow = True, "ellipsis"
        if done is not None and total:
            line.add_row(ProgressBar(total, done, width=20), self._eta.describe(done, total), label)
        else:
            line.add_row(self._spinner, label)
        self._live.update(line, refresh=self._live.is_started)
