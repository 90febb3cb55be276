"""Files that the coordinator of a fleet sent to this host, kept by their content.

received/ID.SUM       whole and verified: a folder gets here by one rename
received/ID-HOST.SUM  still arriving. Hosts may have one home directory, so each has its own
"""

import contextlib
import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, NonNegativeInt

from ovbench.host.files import rename
from ovbench.models.disk import MOVE_CACHE, Need, cache_root, hash_file, require_space, signed
from ovbench.schema.base import Frozen, content_id
from ovbench.schema.errors import InputError

# What leads out of a folder, or is no plain file, on any system that a host may run.
_BAD_PART = re.compile(r'|.*[\x00-\x1f\\:*?"<>|].*|.*[. ]|(con|prn|aux|nul|com\d|lpt\d)(\..*)?', re.I | re.S)


def _inside(name: str) -> str:
    if any(_BAD_PART.fullmatch(part) for part in name.split("/")):
        raise InputError(
            f"a file called {name!r} cannot be sent to a host.", "Give it a name that Windows takes too."
        )
    return name


class File(Frozen):
    size_bytes: NonNegativeInt
    sha256: str


class Bundle(Frozen):
    """Files that belong in one folder, such as a model's."""

    files: dict[Annotated[str, AfterValidator(_inside)], File]

    @classmethod
    def of(cls, folder: Path, names: Iterable[str]) -> Self:
        paths = {name: folder / name for name in names}
        try:
            files = {
                name: File(size_bytes=path.stat().st_size, sha256=hash_file(path))
                for name, path in paths.items()
            }
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}.", "Check that file.") from None
        return cls(files=files)

    @property
    def id(self) -> str:
        digests = {name: file.sha256 for name, file in self.files.items()}
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:32]

    @property
    def folder(self) -> Path:
        """Where this host has it, once `lacking` finds nothing."""
        return cache_root() / "received" / signed(self.id)


def lacking(bundle: Bundle, host_name: str) -> dict[str, int]:
    """The files that have yet to come, with the bytes of each that are here. If none, the folder is whole."""
    arriving = _arriving(bundle, host_name)
    if bundle.folder.exists():
        if all(_is_whole(bundle.folder / name, file) for name, file in bundle.files.items()):
            return {}
        shutil.rmtree(arriving, ignore_errors=True)
        rename(bundle.folder, arriving)
    wanted = {}
    for name, file in bundle.files.items():
        path = arriving / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or (path.stat().st_size >= file.size_bytes and not _is_whole(path, file)):
            path.write_bytes(b"")
        if (here := path.stat().st_size) < file.size_bytes or not _is_whole(path, file):
            wanted[name] = here
    if wanted:
        to_come = sum(bundle.files[name].size_bytes - here for name, here in wanted.items())
        require_space(Need("what is sent", arriving, to_come, MOVE_CACHE))
    elif bundle.folder.exists():
        shutil.rmtree(arriving)
    else:
        rename(arriving, bundle.folder)
    return wanted


def add_piece(bundle: Bundle, host_name: str, name: str, offset: int, piece: bytes) -> None:
    if name not in bundle.files or offset + len(piece) > bundle.files[name].size_bytes:
        raise InputError(f"a piece of {name!r} is no part of what is being sent.")
    # Another sweep may have completed the same bundle meanwhile. `lacking` will tell.
    with contextlib.suppress(FileNotFoundError), (_arriving(bundle, host_name) / name).open("r+b") as file:
        file.seek(offset)
        file.write(piece)


def _arriving(bundle: Bundle, host_name: str) -> Path:
    return bundle.folder.with_name(signed(f"{bundle.id}-{content_id(host_name)}"))


def _is_whole(path: Path, file: File) -> bool:
    with contextlib.suppress(OSError):
        return path.stat().st_size == file.size_bytes and hash_file(path) == file.sha256
    return False
