"""Writing files so that each is whole or absent."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ovbench.schema.errors import OvbenchError


def write_atomically(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{path.name}.ovbench.draft")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def append_whole(path: Path, line: bytes) -> None:
    """Half a line is taken back: with room again, another host's trial would be joined to it."""
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


@contextlib.contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot write to {folder}: {error.strerror}."
        raise OvbenchError(cause, "Make room there, or check that disk.") from error
