"""The folders of finished exports, shared by every command of this user.

exports/NAME       whole and verified: a folder gets here by one rename
staging/NAME.SUM   work in progress, or what a killed command left
locks/NAME         held by whoever may touch those two
logs/NAME.SUM.log  the exporter's output
overlays/NAME.SUM  another release of transformers, for the exporter
received/NAME.SUM  a model that another machine of a fleet sent here to be measured

An export's NAME holds its request, which is a hash of the model and the recipe, and a hash of the exporter's
versions. NAME.SUM is a signed name: SUM is a checksum of NAME, which proves that ovbench made the file.

Only what is proved ours is removed: an export by a manifest that gives its name, the rest by a signed name.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from filelock import FileLock, Timeout

from ovbench.host.files import remove_abandoned_scratch, rename
from ovbench.host.paths import expand_home
from ovbench.models.config import EMBEDDER_FILES
from ovbench.models.disk import cache_root, hash_files, signed, size_text, unreadable, unwritable_cache
from ovbench.models.heads import has_mtp_head
from ovbench.models.inspect import inspect_ir
from ovbench.models.recipe import Manifest, as_options, read_manifest, with_defaults
from ovbench.models.source import HUB_PREFIX, Source, origin_id
from ovbench.schema.base import content_id
from ovbench.schema.errors import BrokenModelError, InputError, OvbenchError
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress
from ovbench.schema.text import counted

_PACKAGES = ("optimum-intel", "optimum", "transformers", "torch", "nncf", "openvino", "openvino-tokenizers")
# Raise this when a change to the exporter alters what an export holds, or refuses what it once made.
# It is part of the request, so that older exports are passed over even where no exporter is installed.
_EXPORT_PROCEDURE_VERSION = 3


@dataclass(frozen=True)
class Entry:
    """One export in the cache."""

    folder: Path
    manifest: Manifest
    size_bytes: int
    created: datetime

    @property
    def model(self) -> str:
        return self.manifest.hub_id or self.manifest.name

    def as_json(self) -> dict[str, object]:
        return {
            "model": self.model,
            "revision": self.manifest.revision,
            "recipe": self.manifest.recipe.model_dump(mode="json"),
            "size_bytes": self.size_bytes,
            "exported": self.created.isoformat(timespec="seconds"),
            "path": str(self.folder),
        }

    def as_row(self) -> list[str]:
        """Return the cells of its line in `ovbench cache`: the model, recipe, revision, size and date."""
        options = as_options(self.manifest.recipe).removeprefix("--weights ")
        revision = self.manifest.revision or "local"
        created = f"{self.created.astimezone():%Y-%m-%d %H:%M}"
        return [self.model, options, revision[:7], size_text(self.size_bytes), created]


def request_id(source: Source, recipe: Recipe) -> str:
    """Return a hash that is the same for requests that give the same export, with the same exporter."""
    try:
        content = hash_files(source.folder, source.files) if source.folder else source.revision
    except OSError as error:
        raise unreadable(error) from error
    runs_own_code = source.trust_remote_code and bool(source.config.get("auto_map"))
    # An export gets copies of these files. A cached download that is used offline may lack some, and an
    # export made from it must not be reused once they are there.
    if source.kind == "embedding":
        content = content_id(content, sorted(source.files.keys() & EMBEDDER_FILES))
    # Older exports hold an MTP head as int8, whatever their recipe says.
    if has_mtp_head(source):
        content = content_id(content, "the recipe covers the MTP head")
    return content_id(_EXPORT_PROCEDURE_VERSION, source.origin, content, with_defaults(recipe), runs_own_code)


def installed_exporter() -> str | None:
    """Return a hash of the versions of the packages that shape an export, or None if one is not installed."""
    try:
        versions = [metadata.version(package) for package in _PACKAGES]
    except metadata.PackageNotFoundError:
        return None
    return content_id(versions)[:6]


def find_export(source: Source, request: str, progress: Progress) -> LocalModel | None:
    """Open the newest sound export for a request, or return None if there is none.

    It must have been made by the installed versions of the exporter. If none is installed, any will do.
    """
    exporter = installed_exporter() or "*"
    folders = (cache_root() / "exports").glob(f"*-{request}-{exporter}")
    # Another command may be clearing them.
    with contextlib.suppress(OSError):
        newest_first = sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True)
        for folder in newest_first:
            with contextlib.suppress(InputError):
                return open_export(folder, source, progress)
    return None


def open_export(folder: Path, source: Source, progress: Progress) -> LocalModel:
    """Check and identify an export, and repeat to the user the notes from when it was made."""
    manifest = read_manifest(folder)
    if manifest is None:
        raise BrokenModelError(f"{folder} does not say how it was made.")
    info = inspect_ir(folder, source.typed)
    for note in manifest.notes:
        progress.note(f"{source.name}: {note}")
    return LocalModel(folder, info)


def log_path(folder: Path) -> Path:
    return cache_root() / "logs" / f"{signed(folder.name)}.log"


def entry_folder(model_name: str, weights: str, request: str, exporter: str) -> Path:
    # Short and ASCII, for Windows' path limit and for native libraries.
    slug = re.sub(r"[^A-Za-z0-9.]+", "-", model_name)[:40].strip("-.") or "model"
    return cache_root() / "exports" / f"{slug}-{weights}-{request}-{exporter}"


@contextlib.contextmanager
def reserve(folder: Path, progress: Progress) -> Iterator[Path]:
    """Wait for the sole right to change an export's folder, and hold it during the block.

    Yield the export's path under staging/. It does not exist yet, and is removed when the block ends.
    """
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


def entries() -> list[Entry]:
    """List the exports that ovbench made in the cache, newest first."""
    exports = []
    for folder in cache_root().glob("exports/*"):
        # Another command may be clearing it.
        with contextlib.suppress(OSError):
            if folder.is_symlink():
                continue
            manifest = read_manifest(folder)
            if manifest and _is_our_export(folder, manifest):
                created = datetime.fromtimestamp(folder.stat().st_mtime, UTC)
                exports.append(Entry(folder, manifest, _folder_bytes(folder), created))
    return sorted(exports, key=lambda entry: entry.created, reverse=True)


def clear(model: str | None, progress: Progress) -> list[Entry]:
    """Remove the exports of one model, or all of them, and return what was removed."""
    chosen = [entry for entry in entries() if model is None or _is_export_of(entry, model)]
    if model is not None and not chosen:
        raise InputError(f"the cache holds no export of {model}.", "`ovbench cache` lists what it holds.")
    for entry in chosen:
        with reserve(entry.folder, progress) as staging:
            try:
                # Renamed first, so that no command ever sees half of it. That works on a full disk too.
                rename(entry.folder, staging)
            except FileNotFoundError:
                continue
            except OSError as error:
                cause = f"cannot remove {entry.folder}: {error.strerror}."
                raise OvbenchError(cause, "End any program that is using it, and try again.") from error
            log_path(entry.folder).unlink(missing_ok=True)
    if model is None:
        _remove_leftovers()
    return chosen


def remove_abandoned() -> None:
    """Remove the unfinished work of killed commands. A cache that cannot be written to is no error here."""
    remove_abandoned_scratch(cache_root())
    # The system frees a lock when its holder dies, however it dies.
    for name, staging in _signed_paths("staging").items():
        with contextlib.suppress(Timeout, OSError), _lock(name).acquire(blocking=False):
            shutil.rmtree(staging, ignore_errors=True)


def received_folders() -> list[Path]:
    """List the folders of the models that fleets have sent to this machine."""
    return list(_signed_paths("received").values())


def received_bytes() -> int:
    """Return the size of the models that fleets have sent to this machine."""
    return sum(map(_folder_bytes, received_folders()))


def total_text(exports: Sequence[Entry], received_bytes: int) -> str:
    """Sum up what the cache holds, as in "2 exports (1.2 GB) and 300 MB that fleets sent"."""
    text = "no exports"
    if exports:
        size = size_text(sum(entry.size_bytes for entry in exports))
        text = f"{counted(len(exports), 'export')} ({size})"
    if received_bytes:
        text += f" and {size_text(received_bytes)} that fleets sent"
    return text


def _is_our_export(folder: Path, manifest: Manifest) -> bool:
    """Tell whether a folder has the name that its manifest implies, unlike a copy that a user made.

    The name ends in the six digits of `installed_exporter`, which the manifest does not record.
    """
    name_start = entry_folder(manifest.name, manifest.recipe.weights, manifest.request, exporter="").name
    return bool(re.fullmatch(re.escape(name_start) + "[0-9a-f]{6}", folder.name))


def _is_export_of(entry: Entry, model: str) -> bool:
    """Tell whether `model` is this export's own folder, or the Hub id, path or name of its original."""
    path = expand_home(model)
    origins = (origin_id(model.removeprefix(HUB_PREFIX)), origin_id(path))
    if entry.manifest.origin in origins or entry.manifest.name.lower() == model.lower():
        return True
    return model == entry.folder.name or Path(model).resolve() == entry.folder.resolve()


def _lock(name: str) -> FileLock:
    return FileLock(cache_root() / "locks" / name)


def _remove_leftovers() -> None:
    """Remove unfinished work, the logs of exports that are not running, received models and overlays."""
    with contextlib.suppress(OSError):
        remove_abandoned()
        for name, log in _signed_paths("logs", ".log").items():
            if name not in _signed_paths("staging"):
                log.unlink()
        for folder in (*received_folders(), *_signed_paths("overlays").values()):
            shutil.rmtree(folder, ignore_errors=True)


def _signed_paths(subfolder: str, suffix: str = "") -> dict[str, Path]:
    """Return the paths called NAME.SUM and then `suffix` in one folder of the cache, by their NAME."""
    paths_by_name = {}
    for path in cache_root().glob(f"{subfolder}/*"):
        name, _, _ = path.name.removesuffix(suffix).rpartition(".")
        if path.name == signed(name) + suffix:
            paths_by_name[name] = path
    return paths_by_name


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
