"""Receive on a host the files that the coordinator of a fleet sends, and keep them by their content.

A bundle is the files of one folder. The coordinator asks what is `lacking` of it, sends that with
`add_piece`, and asks again. In the cache, a bundle is named by its id and a checksum of the name:

    received/ID.SUM       whole and verified: a folder gets here by one rename
    received/ID-HOST.SUM  still arriving. Hosts may share a home directory, so each has its own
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

# A part of a path that leads out of a folder, or is no plain file, on any system that a host may run.
_BAD_PART = re.compile(
    r"|"  # empty
    r'.*[\x00-\x1f\\:*?"<>|].*|'  # with a character that Windows forbids
    r".*[. ]|"  # ending in a dot or a space, as ".." does
    r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?",  # a device on Windows
    re.IGNORECASE | re.DOTALL,
)


def _checked_name(name: str) -> str:
    """Return a file's relative path as it is, or refuse one that could leave its folder on some system."""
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

    files: dict[Annotated[str, AfterValidator(_checked_name)], File]
    """The size and the hash of each file, by its path within the folder."""

    @classmethod
    def of(cls, folder: Path, names: Iterable[str]) -> Self:
        """Describe these files of a folder on the coordinator."""
        files = {}
        try:
            for name in names:
                path = folder / name
                files[name] = File(size_bytes=path.stat().st_size, sha256=hash_file(path))
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}.", "Check that file.") from None
        return cls(files=files)

    @property
    def id(self) -> str:
        """Return a hash of the files' names and contents."""
        digests = {name: file.sha256 for name, file in self.files.items()}
        canonical = json.dumps(digests, sort_keys=True)
        return hashlib.sha256(canonical.encode()).hexdigest()[:32]

    @property
    def folder(self) -> Path:
        """Return where this host has the files, once `lacking` finds nothing."""
        return cache_root() / "received" / signed(self.id)


def lacking(bundle: Bundle, host_name: str) -> dict[str, int]:
    """Find the files that have yet to come, with the number of bytes of each that are here already.

    If there are none, the bundle is verified and lies in `bundle.folder` afterwards.
    """
    arriving = _arriving_folder(bundle, host_name)
    if bundle.folder.exists():
        if all(_is_whole(bundle.folder / name, file) for name, file in bundle.files.items()):
            return {}
        # It was damaged after it had arrived. The files that are still good need not come again.
        shutil.rmtree(arriving, ignore_errors=True)
        rename(bundle.folder, arriving)

    wanted = {}
    missing_bytes = 0
    for name, file in bundle.files.items():
        path = arriving / name
        _make_ready_for_pieces(path, file)
        if not _is_whole(path, file):
            wanted[name] = path.stat().st_size
            missing_bytes += file.size_bytes - wanted[name]

    if wanted:
        require_space(Need("what is sent", arriving, missing_bytes, MOVE_CACHE))
    elif bundle.folder.exists():
        # Another host with the same home directory has completed it meanwhile.
        shutil.rmtree(arriving)
    else:
        rename(arriving, bundle.folder)
    return wanted


def _make_ready_for_pieces(path: Path, file: File) -> None:
    """Create the file if it is missing. Truncate it if it has its full size but the wrong content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.write_bytes(b"")
        return
    has_full_size = path.stat().st_size >= file.size_bytes
    if has_full_size and not _is_whole(path, file):
        path.write_bytes(b"")


def add_piece(bundle: Bundle, host_name: str, name: str, offset: int, piece: bytes) -> None:
    """Write a piece of one of the bundle's files, which `lacking` has asked for."""
    if name not in bundle.files or offset + len(piece) > bundle.files[name].size_bytes:
        raise InputError(f"a piece of {name!r} is no part of what is being sent.")
    path = _arriving_folder(bundle, host_name) / name
    # Another sweep may have completed the same bundle meanwhile. `lacking` will tell.
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        file.seek(offset)
        file.write(piece)


def _arriving_folder(bundle: Bundle, host_name: str) -> Path:
    return bundle.folder.with_name(signed(f"{bundle.id}-{content_id(host_name)}"))


def _is_whole(path: Path, file: File) -> bool:
    try:
        return path.stat().st_size == file.size_bytes and hash_file(path) == file.sha256
    except OSError:
        return False
