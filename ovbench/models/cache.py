"""The folders of finished exports, shared by every command of this user.

exports/NAME       whole and verified: a folder gets here by one rename
staging/NAME.SUM   work in progress, or what a killed command left
locks/NAME         held by whoever may touch those two
logs/NAME.SUM.log  the exporter's output

Only what is proved ours is removed: an export by a manifest that gives its name, the rest by a signed name.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from ovbench.host.scratch import remove_abandoned_scratch
from ovbench.models.disk import (
    cache_root,
    folder_bytes,
    signed,
    signed_paths,
    unwritable_cache,
)
from ovbench.models.recipe import Manifest, read_manifest
from ovbench.models.source import HUB_PREFIX, origin_id
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.progress import Progress


@dataclass(frozen=True)
class Entry:
    folder: Path
    manifest: Manifest
    size_bytes: int
    created: datetime

    @property
    def model(self) -> str:
        return self.manifest.hub_id or self.manifest.name


def entry_folder(model_name: str, weights: str, request: str, exporter: str) -> Path:
    # Short and ASCII, for Windows' path limit and for native libraries.
    slug = re.sub(r"[^A-Za-z0-9.]+", "-", model_name)[:40].strip("-.") or "model"
    return cache_root() / "exports" / f"{slug}-{weights}-{request}-{exporter}"


def find(request: str, exporter: str | None) -> list[Path]:
    """The exports of this request by this exporter, or by any for None. Newest first."""
    found = (cache_root() / "exports").glob(f"*-{request}-{exporter or '*'}")
    try:
        return sorted(found, key=lambda folder: folder.stat().st_mtime, reverse=True)
    except OSError:
        return []


def log_path(folder: Path) -> Path:
    return cache_root() / "logs" / f"{signed(folder.name)}.log"


@contextlib.contextmanager
def reserve(folder: Path, progress: Progress) -> Iterator[Path]:
    """Wait for the sole right to make this entry, and give an empty folder to make it in."""
    with _held(folder, progress) as staging:
        try:
            staging.mkdir()
        except OSError as error:
            raise unwritable_cache(error) from error
        yield staging


@contextlib.contextmanager
def _held(folder: Path, progress: Progress) -> Iterator[Path]:
    """Gives the entry's place in staging, which is free before and after."""
    staging = cache_root() / "staging" / signed(folder.name)
    with contextlib.ExitStack() as stack:
        try:
            for part in ("exports", "staging", "locks", "logs"):
                (cache_root() / part).mkdir(parents=True, exist_ok=True)
            remove_abandoned()
            try:
                stack.enter_context(_lock(folder.name).acquire(blocking=False))
            except Timeout:
                progress.status("waiting for another ovbench that is making the same export")
                stack.enter_context(_lock(folder.name).acquire())
            shutil.rmtree(staging, ignore_errors=True)
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
        except OSError as error:
            raise unwritable_cache(error) from error
        yield staging


def publish(made: Path, folder: Path) -> None:
    """Only inside `reserve`. A damaged predecessor goes to the staging folder and is removed with it."""
    if folder.exists():
        folder.rename(made.with_name("replaced"))
    made.rename(folder)


def entries() -> list[Entry]:
    """Newest first."""
    found = []
    for folder in cache_root().glob("exports/*"):
        # Another command may be clearing it.
        with contextlib.suppress(OSError):
            manifest = None if folder.is_symlink() else read_manifest(folder)
            if manifest and _made_here(folder, manifest):
                created = datetime.fromtimestamp(folder.stat().st_mtime, UTC)
                found.append(Entry(folder, manifest, folder_bytes(folder), created))
    return sorted(found, key=lambda entry: entry.created, reverse=True)


def _made_here(folder: Path, manifest: Manifest) -> bool:
    """A user's copy of an export has the manifest too, but another name."""
    named = entry_folder(manifest.name, manifest.recipe.weights, manifest.request, "").name
    return bool(re.fullmatch(re.escape(named) + "[0-9a-f]{6}", folder.name))


def clear(model: str | None, progress: Progress) -> list[Entry]:
    """Remove the exports of one model, or all of them, and return what was removed."""
    chosen = [entry for entry in entries() if model is None or _is_of(entry, model)]
    if model is not None and not chosen:
        raise InputError(f"the cache holds no export of {model}.", "`ovbench cache` lists what it holds.")
    for entry in chosen:
        with _held(entry.folder, progress) as staging:
            try:
                # Renamed first, so that no command ever sees half of it. That works on a full disk too.
                entry.folder.rename(staging)
            except FileNotFoundError:
                continue
            except OSError as error:
                cause = f"cannot remove {entry.folder}: {error.strerror}."
                raise OvbenchError(cause, "End any program that is using it, and try again.") from error
            log_path(entry.folder).unlink(missing_ok=True)
    if model is None:
        _remove_leftovers()
    return chosen


def _is_of(entry: Entry, model: str) -> bool:
    origins = (origin_id(model.removeprefix(HUB_PREFIX)), origin_id(Path(model).expanduser()))
    if entry.manifest.origin in origins or entry.manifest.name.lower() == model.lower():
        return True
    return model == entry.folder.name or Path(model).resolve() == entry.folder.resolve()


def _lock(name: str) -> FileLock:
    return FileLock(cache_root() / "locks" / name)


def remove_abandoned() -> None:
    """What killed commands left. A cache that cannot be written to is no error here."""
    remove_abandoned_scratch(cache_root())
    # The system frees a lock when its holder dies, however it dies.
    for name, staging in signed_paths("staging").items():
        with contextlib.suppress(Timeout, OSError), _lock(name).acquire(blocking=False):
            shutil.rmtree(staging, ignore_errors=True)


def _remove_leftovers() -> None:
    with contextlib.suppress(OSError):
        remove_abandoned()
        for name, log in signed_paths("logs", ".log").items():
            if name not in signed_paths("staging"):
                log.unlink()
        for folder in received_folders():
            shutil.rmtree(folder, ignore_errors=True)


def received_folders() -> list[Path]:
    return list(signed_paths("received").values())
