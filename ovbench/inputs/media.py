"""The files of pictures and sounds, which are known by their path and their hash."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from ovbench.host.paths import expand_home
from ovbench.host.privacy import without_home
from ovbench.inputs.text import read_bytes
from ovbench.schema.case import Media
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_MEDIA_BYTES

_COPIES_VARIABLE = "OVBENCH_MEDIA_COPIES"


def describe_media(path: Path) -> Media:
    """Read a file, and return the path and the hash by which it is known from then on."""
    return Media(path=without_home(str(path)), content_hash=_hash(_content(str(path))))


def media_bytes(media: Media) -> bytes:
    """Read a file, or its copy after `use_copies`. Refuse it if it has changed since it was described."""
    if _COPIES_VARIABLE in os.environ:
        path = str(Path(os.environ[_COPIES_VARIABLE], media.content_hash))
    else:
        path = media.path
    content = _content(path)
    if _hash(content) != media.content_hash:
        raise InputError(
            f"{media.path} is not the file that it was when the run began.", "Leave it as it is."
        )
    return content


def use_copies(contents: Iterable[bytes], folder: Path) -> None:
    """Write these files into a folder under their hashes, and have `media_bytes` read only from there.

    That holds from now on, in this process and in the processes that it starts. It is for a machine that was
    sent the files by another one, and does not have them at their paths.
    """
    for content in contents:
        (folder / _hash(content)).write_bytes(content)
    os.environ[_COPIES_VARIABLE] = str(folder)


def _content(path: str) -> bytes:
    return read_bytes(expand_home(path), MAX_MEDIA_BYTES)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
