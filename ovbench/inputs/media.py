"""The files of pictures and sounds, which are known by their path and their hash."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from ovbench.host.privacy import without_home
from ovbench.inputs.text import read_bytes
from ovbench.schema.case import Media
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_MEDIA_BYTES

_COPIES = "OVBENCH_MEDIA_COPIES"


def describe_media(path: Path) -> Media:
    return Media(path=without_home(str(path)), content_hash=_hash(_content(str(path))))


def media_bytes(media: Media) -> bytes:
    path = str(Path(os.environ[_COPIES], media.content_hash)) if _COPIES in os.environ else media.path
    if _hash(content := _content(path)) != media.content_hash:
        raise InputError(
            f"{media.path} is not the file that it was when the run began.", "Leave it as it is."
        )
    return content


def use_copies(contents: Iterable[bytes], folder: Path) -> None:
    """From now on, here and in new workers."""
    for content in contents:
        (folder / _hash(content)).write_bytes(content)
    os.environ[_COPIES] = str(folder)


def _content(path: str) -> bytes:
    return read_bytes(Path(os.path.expanduser(path)), MAX_MEDIA_BYTES)  # noqa: PTH111


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
