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
from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError

MOVE_CACHE = "Free some space (`ovbench cache` lists old exports), or set OVBENCH_CACHE to a larger disk."
_WORTH_REMEMBERING_BYTES = 1 << 20


def cache_root() -> Path:
    if chosen := os.environ.get("OVBENCH_CACHE"):
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_cache_path("ovbench", appauthor=False)


def signed(name: str) -> str:
    """A name that proves itself ours, by a checksum. OVBENCH_CACHE may hold other people's files too."""
    return f"{name}.{content_id('ovbench', name)[:8]}"


def size_text(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:,.0f} MB"


def nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next((folder for folder in (path, *path.parents) if os.path.exists(folder)), path)  # noqa: PTH110


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def is_disk_full(error: Exception) -> bool:
    # Libraries in C++ and Rust give no errno, and OpenVINO's streams not even a reason.
    worded = re.search(r"No space left|not enough space|iostream (stream )?error", str(error))
    return bool(worded) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def unwritable_cache(error: OSError) -> InputError:
    fix = MOVE_CACHE if is_disk_full(error) else "Set OVBENCH_CACHE to a folder that you can write to."
    return InputError(f"cannot write to the cache, {cache_root()}: {error.strerror}.", fix)


def unreadable(error: OSError) -> InputError:
    return InputError(f"cannot read {error.filename}: {error.strerror}.", "Check its path and permissions.")


def is_lfs_pointer(path: Path) -> bool:
    """What a clone without Git LFS holds in place of a large file."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(32).startswith(b"version https://git-lfs")
    return False


@dataclass(frozen=True)
class Need:
    """Room that some work is about to take."""

    what: str
    folder: Path
    size_bytes: int
    fix: str


def require_space(*needs: Need) -> None:
    """Needs that fall on one volume add up."""
    volumes: dict[int, list[Need]] = {}
    for need in needs:
        if need.size_bytes:
            volumes.setdefault(nearest_existing(need.folder).stat().st_dev, []).append(need)
    for shared in volumes.values():
        free = free_bytes(shared[0].folder)
        if sum(need.size_bytes for need in shared) > free:
            parts = " and ".join(f"{n.what} needs {size_text(n.size_bytes)} in {n.folder}" for n in shared)
            raise InputError(
                f"too little disk space: {parts}, but {size_text(free)} is free.",
                "\n".join(need.fix for need in shared),
            )


def remember(path: Path, text: str) -> None:
    """Store something that can be worked out again, so a read-only or full cache is no error."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)


def hash_files(folder: Path, names: Iterable[str]) -> str:
    """One id for the names and bytes of these files, wherever the folder is."""
    return content_id({name: hash_file(folder / name) for name in names})


def hash_file(path: Path) -> str:
    stat = path.stat()
    if stat.st_size < _WORTH_REMEMBERING_BYTES:
        return _sha256(path)
    # ctime catches a copy that preserved the size and the modification time.
    version = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    memo = cache_root() / "hashes" / content_id(str(path.resolve()))
    with contextlib.suppress(OSError, ValueError):
        seen, digest = memo.read_text(encoding="utf-8").split("\n")
        if seen == version:
            return digest
    digest = _sha256(path)
    remember(memo, f"{version}\n{digest}")
    return digest


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
