"""Where the cache is, whether there is room in it, and the hashes of files, which it remembers."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from ovbench.host.files import write_atomically
from ovbench.host.paths import expand_home
from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError

MOVE_CACHE = "Free some space (`ovbench cache` lists old exports), or set OVBENCH_CACHE to a larger disk."
# A smaller file is hashed anew each time.
_WORTH_REMEMBERING_BYTES = 1 << 20


def cache_root() -> Path:
    if chosen := os.environ.get("OVBENCH_CACHE"):
        root = expand_home(chosen)
        return root.absolute()
    return platformdirs.user_cache_path("ovbench", appauthor=False)


def signed(name: str) -> str:
    """Append a checksum to a file's name, which proves that ovbench made the file and may remove it.

    The folder that OVBENCH_CACHE names may hold the user's files too.
    """
    return f"{name}.{content_id('ovbench', name)[:8]}"


def size_text(size_bytes: float) -> str:
    if size_bytes >= 1e9:
        return f"{size_bytes / 1e9:,.1f} GB"
    return f"{size_bytes / 1e6:,.0f} MB"


def nearest_existing(path: Path) -> Path:
    """Return the path if it exists, or else the nearest folder above it that does."""
    path = path.absolute()
    for candidate in (path, *path.parents):
        if os.path.exists(candidate):  # noqa: PTH110
            return candidate
    return path


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def is_disk_full(error: Exception) -> bool:
    # Libraries in C++ and Rust give no errno, and OpenVINO's streams not even a reason.
    if re.search(r"No space left|not enough space|iostream (stream )?error", str(error)):
        return True
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def unwritable_cache(error: OSError) -> InputError:
    fix = MOVE_CACHE if is_disk_full(error) else "Set OVBENCH_CACHE to a folder that you can write to."
    return InputError(f"cannot write to the cache, {cache_root()}: {error.strerror}.", fix)


def unreadable(error: OSError) -> InputError:
    return InputError(f"cannot read {error.filename}: {error.strerror}.", "Check its path and permissions.")


def is_lfs_pointer(path: Path) -> bool:
    """Tell whether a file is the stub that a clone without Git LFS holds in place of a large file."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(32).startswith(b"version https://git-lfs")
    return False


@dataclass(frozen=True)
class Need:
    """The disk space that some work is about to take."""

    work: str
    """What messages call the work, as in "the download"."""
    folder: Path
    size_bytes: int
    fix: str
    """The advice for a user who lacks the space."""


def require_space(*needs: Need) -> None:
    """Refuse work for which the disk has too little room. Needs that fall on one volume add up."""
    needs_by_volume: dict[int, list[Need]] = {}
    for need in needs:
        if need.size_bytes:
            volume = nearest_existing(need.folder).stat().st_dev
            needs_by_volume.setdefault(volume, []).append(need)
    for volume_needs in needs_by_volume.values():
        free = free_bytes(volume_needs[0].folder)
        if sum(need.size_bytes for need in volume_needs) <= free:
            continue
        demands = [
            f"{need.work} needs {size_text(need.size_bytes)} in {need.folder}" for need in volume_needs
        ]
        raise InputError(
            f"too little disk space: {' and '.join(demands)}, but {size_text(free)} is free.",
            "\n".join(need.fix for need in volume_needs),
        )


def remember(path: Path, text: str) -> None:
    """Write a file into the cache, and ignore a failure. It is for text that can be worked out again."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)


def hash_files(folder: Path, names: Iterable[str]) -> str:
    """Return one id for the names and bytes of these files, which is the same wherever the folder is."""
    return content_id({name: hash_file(folder / name) for name in names})


def hash_file(path: Path) -> str:
    """Return a file's SHA-256. That of a large file is kept in the cache until the file changes."""
    stat = path.stat()
    if stat.st_size < _WORTH_REMEMBERING_BYTES:
        return _sha256(path)
    # ctime catches a copy that preserved the size and the modification time.
    version = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    memo_file = cache_root() / "hashes" / content_id(str(path.resolve()))
    with contextlib.suppress(OSError, ValueError):
        hashed_version, digest = memo_file.read_text(encoding="utf-8").split("\n")
        if hashed_version == version:
            return digest
    digest = _sha256(path)
    remember(memo_file, f"{version}\n{digest}")
    return digest


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
