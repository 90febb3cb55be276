"""Write files whole or not at all, and make temporary folders that are cleaned up even after a kill."""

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
_RETRY_INTERVAL_S = 0.1


class HeldError(PermissionError):
    """Another program has the file open, and Windows lets nobody replace or remove it meanwhile."""


def patiently(path: Path, change: Callable[[], object]) -> None:
    """Call `change`, and on Windows try again for a few seconds while another program holds `path` open.

    A virus scanner or an indexer soon lets go. Raise HeldError if the file is still held after that. A
    read-only file gives the same PermissionError on Windows, and so a HeldError too.
    """
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            change()
        except PermissionError:
            if sys.platform != "win32":
                raise
            if time.monotonic() > deadline:
                reason = f"{path.name} is open in another program, or is read-only"
                raise HeldError(errno.EACCES, reason, str(path)) from None
            time.sleep(_RETRY_INTERVAL_S)
        else:
            return


def rename(path: Path, target: Path) -> None:
    """Rename a file or a folder, waiting a little if another program holds it open."""
    patiently(path, lambda: path.rename(target))


def write_atomically(path: Path, content: str | bytes) -> None:
    with open_atomically(path) as file:
        data = content.encode() if isinstance(content, str) else content
        file.write(data)


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Open a draft file for writing, which replaces `path` if the block ends without an error."""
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
    """Make a temporary folder in `parent`, which by default is the system's folder for temporary files.

    Its name holds this machine and this process's id, so that a later call can remove it after a kill.
    """
    parent = parent or Path(tempfile.gettempdir())
    remove_abandoned_scratch(parent)
    prefix = f"{_machine_prefix()}{os.getpid()}-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def remove_abandoned_scratch(parent: Path) -> None:
    """Remove the scratch folders in `parent` that were made by ended processes of this machine."""
    prefix = _machine_prefix()
    for folder in parent.glob(f"{prefix}*"):
        pid_match = re.match(r"(\d{1,9})-", folder.name.removeprefix(prefix))
        if pid_match and not psutil.pid_exists(int(pid_match[1])):
            shutil.rmtree(folder, ignore_errors=True)


def _machine_prefix() -> str:
    """Return how the names of this machine's scratch folders begin."""
    # On a shared disk, another machine's process ids say nothing here.
    machine_id = content_id(platform.node())[:6]
    return f"{SCRATCH_PREFIX}{machine_id}-"
