"""Print text, tables and progress. Text from users and models is shown as it is, never interpreted."""

import json
import os
import re
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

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
    """Make a Rich console that reads no markup. In a pipe it has a fixed width, unless COLUMNS sets one."""
    stream = sys.stderr if stderr else sys.stdout
    knows_width = stream.isatty() or "COLUMNS" in os.environ
    width = None if knows_width else PIPED_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def as_shown(text: str, *, stderr: bool = False) -> Text:
    """Return a text as it will appear, with escapes for control characters and for what the encoding lacks.

    Escaping has to come before the layout, so that columns and lines get their true width.
    """
    stream = sys.stderr if stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    encoded = printable(text).encode(encoding, "backslashreplace")
    return Text(encoded.decode(encoding))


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
    """Print a table. `dense` leaves less space between columns.

    `right` holds the headers of the numeric columns, which are aligned to the right and never wrapped or cut.
    `whole` holds the headers of text columns that are not wrapped or cut either.
    """
    right_padding = 0 if dense else 1
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, right_padding, 0, 0))
    for header in headers:
        shown_header = as_shown(header, stderr=stderr)
        if header in right:
            table.add_column(shown_header, justify="right", no_wrap=True, overflow="fold")
        else:
            table.add_column(shown_header, justify="left", no_wrap=header in whole, overflow="fold")
    for row in rows:
        cells = [as_shown(cell, stderr=stderr) for cell in row]
        table.add_row(*cells)
    console(stderr=stderr).print(table)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Show progress on stderr: one live line with an ETA on a terminal, plain lines when piped."""
    if not sys.stderr.isatty():
        yield PlainProgress()
        return
    # No refresh thread: this process must sleep while the worker process, which runs the model, is timed.
    live = Live(console=console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
    with live:
        yield _LiveProgress(live)


class _Checkpoint(NamedTuple):
    time_s: float
    done: float
    total: float


class _Eta:
    """An estimate of the time that is left, from the work done since this total was first seen."""

    def __init__(self) -> None:
        self._start: _Checkpoint | None = None

    def describe(self, done: float, total: float) -> str:
        """Return a text such as "40%, ETA 1:05". Another total, or a step back, starts the estimate anew."""
        now = time.monotonic()
        if self._start is None or self._start.total != total or done < self._start.done:
            self._start = _Checkpoint(now, done, total)
        if done == self._start.done:
            return f"{done / total:.0%}"
        seconds_per_unit = (now - self._start.time_s) / (done - self._start.done)
        seconds_left = round(seconds_per_unit * (total - done))
        minutes, seconds = divmod(seconds_left, 60)
        return f"{done / total:.0%}, ETA {minutes}:{seconds:02}"


class PlainProgress(Progress):
    """Progress as ordinary lines on stderr, for a log or a pipe."""

    def __init__(self) -> None:
        self._eta = _Eta()
        self._last_line = ""
        self._last_step = ""
        self._last_printed_s = 0.0

    def note(self, text: str) -> None:
        print_text(text, stderr=True)

    def status(self, text: str, done: float | None = None, total: float | None = None) -> None:
        """Print a new step at once. The same step with other numbers is repeated only now and then."""
        line = text
        if done is not None and total:
            line += f" ({self._eta.describe(done, total)})"
        step = re.sub(r"\d+", "", text)
        now = time.monotonic()
        is_due = step != self._last_step or now - self._last_printed_s >= PLAIN_STATUS_INTERVAL_S
        if is_due and line != self._last_line:
            self._last_line = line
            self._last_step = step
            self._last_printed_s = now
            print_text(line, stderr=True)


class _LiveProgress(Progress):
    """Progress as one line that is redrawn: with a bar where the total is known, and else a spinner."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._eta = _Eta()
        self._spinner = Spinner("line")

    def note(self, text: str) -> None:
        self._live.console.print(Text(printable(text)), soft_wrap=True)

    def status(self, text: str, done: float | None = None, total: float | None = None) -> None:
        line = Table.grid(padding=(0, 1))
        label = as_shown(text, stderr=True)
        label.no_wrap = True
        label.overflow = "ellipsis"
        if done is not None and total:
            line.add_row(ProgressBar(total, done, width=20), self._eta.describe(done, total), label)
        else:
            line.add_row(self._spinner, label)
        self._live.update(line, refresh=self._live.is_started)
