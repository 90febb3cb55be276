"""Temporary folders. They can hold gigabytes, so one that a killed process left is removed by the next."""

import contextlib
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from ovbench.schema.base import content_id

SCRATCH_PREFIX = ".ovbench-scratch-"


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
