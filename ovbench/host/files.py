"""Files that are written whole or not at all, and temporary folders that a kill does not leave for good."""

import contextlib
import errno
import os
import platform
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import psutil

from ovbench.schema.base import content_id

SCRATCH_PREFIX = ".ovbench-scratch-"
PATIENCE_S = 5.0


class HeldError(PermissionError):
    """Another program has the file open, and Windows lets nobody replace or remove it meanwhile."""


def patiently(path: Path, change: Callable[[], object]) -> None:
    """A virus scanner or an indexer soon lets go. Raises HeldError if `path` is still held after that."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            change()
        except PermissionError:
            if sys.platform != "win32":
                raise
            if time.monotonic() > deadline:
                why = f"{path.name} is open in another program, or is read-only"
                raise HeldError(errno.EACCES, why, str(path)) from None
            time.sleep(0.1)
        else:
            return


def rename(path: Path, target: Path) -> None:
    patiently(path, lambda: path.rename(target))


def write_atomically(path: Path, content: str | bytes) -> None:
    with open_atomically(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """A draft that replaces `path` if the block ends well."""
    # Always the same name, so that the next write removes a draft that a kill left.
    draft = path.with_name(f".{path.name}.ovbench.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        patiently(path, lambda: draft.replace(path))
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """By default in the system's folder for temporary files."""
    parent = parent or Path(tempfile.gettempdir())
    remove_abandoned_scratch(parent)
    prefix = f"{_of_this_machine()}{os.getpid()}-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def remove_abandoned_scratch(parent: Path) -> None:
    prefix = _of_this_machine()
    for folder in parent.glob(f"{prefix}*"):
        owner = re.match(r"(\d{1,9})-", folder.name.removeprefix(prefix))
        if owner and not psutil.pid_exists(int(owner[1])):
            shutil.rmtree(folder, ignore_errors=True)


def _of_this_machine() -> str:
    # On a shared disk, another machine's process ids say nothing here.
    return f"{SCRATCH_PREFIX}{content_id(platform.node())[:6]}-"
