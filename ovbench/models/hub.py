"""Ask the Hugging Face Hub what a repository holds, and download from it. Slow to import.

No error of huggingface_hub is quoted or chained: its text can hold the token, or a mirror's or proxy's login.
Any Exception is caught, since the library lets its HTTP client's errors through, and its releases use
different clients. A snapshot is the folder in which the library's cache keeps the files of one commit.
"""

import contextlib
import difflib
import errno
import functools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ovbench.host.children import NO_TELEMETRY
from ovbench.models.config import Config
from ovbench.models.disk import Need, cache_root, is_disk_full, remember, size_text
from ovbench.models.source import (
    HUB_PREFIX,
    Source,
    file_sizes,
    gguf_models,
    holds_ir,
    is_ever_read,
    origin_id,
    part_names,
    weight_files,
)
from ovbench.schema.base import Frozen
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.progress import Progress
from ovbench.schema.text import listed

# How long to wait for the Hub's answer. With a cached copy at hand, a long wait is not worth it.
PATIENCE_CACHED_S = 5.0
PATIENCE_S = 30.0
_STATUS_INTERVAL_S = 1.0
_MOST_LISTED = 12
# Parts of the names of GGUF files that are likely to load, the closest to the original model first.
_PREFERRED_GGUF_TYPES = ("q8_0", "-f16", ".f16", "fp16", "q6_k", "q4_0")
_MOVE_HUB_CACHE = "Free some space, or set HF_HUB_CACHE to a folder on a larger disk."
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"

# huggingface_hub reads its variables when it is imported.
os.environ.update(NO_TELEMETRY)

try:
    from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_download
    from huggingface_hub.file_download import repo_folder_name
    from huggingface_hub.utils.tqdm import tqdm
except ValueError:
    raise InputError(
        "huggingface_hub cannot read HF_ENDPOINT or another of its variables.",
        "Check those that start with HF_. In a login, write / as %2F, ? as %3F and # as %23.",
    ) from None


class Listing(Frozen):
    """What one commit of a repository holds. It is stored after a model was used, for use offline."""

    revision: str
    files: dict[str, int]
    """The sizes of its files, by name."""
    config: Config | None = None
    """Its config.json, if that was read before."""
    parameters: int | None = None
    """The number of its weights, as the Hub counted them."""


def list_repository(hub_id: str) -> tuple[Listing, str | None]:
    """Return the listing of a repository's newest commit, and None.

    If the Hub is switched off, unreachable or refuses, return a cached commit's listing and the reason, or
    raise if nothing is cached.
    """
    cached = _cached_listing(hub_id)
    if constants.HF_HUB_OFFLINE:
        if cached is None:
            raise _not_cached_error(hub_id, "HF_HUB_OFFLINE is set")
        return cached, "HF_HUB_OFFLINE is set"
    timeout_s = PATIENCE_CACHED_S if cached else PATIENCE_S
    try:
        with _without_library_log():
            listing = _fetch_listing(hub_id, timeout_s)
    except Exception as error:
        # A refusal falls back too: a firewall says 403, and a repository can be withdrawn.
        refusal = _refusal(hub_id, error)
        outcome = "refused access" if refusal else "did not answer"
        reason = f"the Hub {outcome} ({_safe_summary(error)})"
        if cached is None:
            raise refusal or _not_cached_error(hub_id, reason) from None
        return cached, reason
    if cached and cached.revision == listing.revision:
        listing = listing.model_copy(update={"config": cached.config})
    return listing, None


def keep_for_offline(source: Source) -> None:
    """Store the listing of this model's commit, as the one to use when the Hub cannot be reached.

    Call it once the model is ready, so that a newer commit that failed to export never hides a working one.
    """
    assert source.hub_id is not None
    assert source.revision is not None
    files = source.files
    config = source.config or None
    # One repository can hold several GGUF models, and they are used one at a time.
    earlier = _stored_listing(source.hub_id)
    if earlier and earlier.revision == source.revision:
        files = earlier.files | files
        config = config or earlier.config
    listing = Listing(
        revision=source.revision, files=files, config=config, parameters=source.counted_parameters
    )
    remember(_listing_path(source.hub_id), listing.model_dump_json())


def download_need(source: Source) -> Need:
    """Return the disk space that the model's files will take, without those that are cached already."""
    size_bytes = sum(_absent_files(source, source.files).values())
    return Need("the download", Path(constants.HF_HUB_CACHE), size_bytes, _MOVE_HUB_CACHE)


def download(source: Source, names: Iterable[str], progress: Progress) -> Path:
    """Fetch those of the files that are not cached, and return the folder that holds them.

    For a model that was found offline nothing is fetched, and the lack of a file that matters is an error.
    """
    assert source.hub_id is not None
    absent_files = _absent_files(source, names)
    if source.offline_reason:
        # The snapshot may be from another program, which fetched only the files that it reads.
        lacking = [name for name in absent_files if is_ever_read(name)]
        if lacking:
            raise _not_cached_error(f"{lacking[-1]} of {source.hub_id}", source.offline_reason)
        return _snapshot_folder(source)

    total_bytes = sum(absent_files.values())
    status = f"downloading {source.name} ({size_text(total_bytes)})"
    show_progress = functools.partial(progress.status, status, total=total_bytes or None)
    done_bytes = 0
    # One by one in this thread: Ctrl-C would wait for snapshot_download's pool to finish its files.
    for name, size in absent_files.items():
        try:
            with _without_library_log():
                bar_class = _progress_bar_class(show_progress, done_bytes, size)
                hf_hub_download(source.hub_id, name, revision=source.revision, tqdm_class=bar_class)
        except Exception as error:
            raise _download_failure(source.hub_id, name, error) from None
        done_bytes += size
        show_progress(done_bytes)
    return _snapshot_folder(source)


def choose_gguf(hub_id: str, wanted: str | None, sizes: dict[str, int]) -> dict[str, int]:
    """Return the sizes, by name, of the parts of the `wanted` GGUF model, or of the repository's only one."""
    models = gguf_models(sizes)
    if wanted is None and len(models) > 1:
        raise InputError(
            f"the repository {hub_id} holds {len(models)} GGUF models: {listed(models, _MOST_LISTED)}.",
            f"Name one, as in {HUB_PREFIX}{hub_id}/{_suggested_gguf(models)}",
        )
    parts = part_names(wanted or models[0])
    missing = [name for name in parts if name not in sizes]
    if missing:
        other_models = set(models) - {parts[0]}
        similar = difflib.get_close_matches(missing[0], other_models, n=1, cutoff=0)
        fix = (
            f"Did you mean {HUB_PREFIX}{hub_id}/{similar[0]}?" if similar else "Check the repository's name."
        )
        raise InputError(f"the repository {hub_id} has no file {missing[0]}.", fix)
    return {name: sizes[name] for name in parts}


def _suggested_gguf(models: list[str]) -> str:
    for weight_type in _PREFERRED_GGUF_TYPES:
        for name in models:
            if weight_type in name.lower():
                return name
    return models[0]


def _absent_files(source: Source, names: Iterable[str]) -> dict[str, int]:
    """Return the sizes, by name, of those of the files that are not in the Hub's cache."""
    folder = _snapshot_folder(source)
    return {name: source.files[name] for name in names if not (folder / name).is_file()}


def _not_cached_error(subject: str, reason: str) -> InputError:
    fix = "Unset HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "Check the network and HF_ENDPOINT"
    return InputError(
        f"{subject} is not cached, and {reason}.", f"{fix}, or give a folder that holds the model."
    )


def _fetch_listing(hub_id: str, timeout_s: float) -> Listing:
    """Ask the Hub for the newest commit of a repository, and for the sizes of its files."""
    api = HfApi()
    info = api.model_info(hub_id, files_metadata=True, timeout=timeout_s)
    if info.sha is None:
        raise ValueError("its reply names no commit")
    sizes = {file.rfilename: file.size for file in info.siblings or ()}
    if None in sizes.values():
        # Some mirrors give sizes only in the tree.
        tree = api.list_repo_tree(hub_id, revision=info.sha)
        sizes |= {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    files = {name: size or 0 for name, size in sizes.items()}
    parameters = info.safetensors.total if info.safetensors else None
    return Listing(revision=info.sha, files=files, parameters=parameters)


def _snapshot_folder(source: Source) -> Path:
    """Return where huggingface_hub keeps that commit's files. A file appears there only once it is whole."""
    return _snapshots_root(str(source.hub_id)) / str(source.revision)


def _snapshots_root(hub_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=hub_id, repo_type="model"), "snapshots")


def _listing_path(hub_id: str) -> Path:
    return cache_root() / "listings" / f"{origin_id(hub_id)}.json"


def _cached_listing(hub_id: str) -> Listing | None:
    """List the commit that ovbench last used, with any files that came since.

    Without one, list a commit that another program downloaded. None means that there is neither.
    """
    stored = _stored_listing(hub_id)
    downloaded = _downloaded_listing(hub_id)
    if stored and downloaded and stored.revision == downloaded.revision:
        return stored.model_copy(update={"files": downloaded.files | stored.files})
    return stored or downloaded


def _stored_listing(hub_id: str) -> Listing | None:
    """Read what `keep_for_offline` stored, or return None if that is missing or damaged."""
    try:
        return Listing.model_validate_json(_listing_path(hub_id).read_bytes())
    except (OSError, ValueError):
        return None


def _downloaded_listing(hub_id: str) -> Listing | None:
    """List the latest snapshot with a model in it, whichever program downloaded it, or return None."""
    with contextlib.suppress(OSError):
        folders = [path for path in _snapshots_root(hub_id).iterdir() if path.is_dir()]
        for folder in sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True):
            sizes = file_sizes(folder)
            # transformers may fetch converted weights, and nothing else, from a commit of their own.
            has_checkpoint = "config.json" in sizes and weight_files(sizes)
            has_ir = holds_ir(sizes) and any(name.endswith("model.bin") for name in sizes)
            if has_checkpoint or has_ir or gguf_models(sizes):
                return Listing(revision=folder.name, files=sizes)
    return None


def _refusal(hub_id: str, error: BaseException | None) -> InputError | None:
    """Make the error for a Hub that answered and said no. Return None for any other failure."""
    # hf_hub_download wraps some refusals in an error that blames the connection.
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    if error is None:
        return None
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{hub_id} is gated: its publisher decides who may download it.",
            f"Ask for access at https://huggingface.co/{hub_id}, then {_LOG_IN}.",
        )
    status = error.response.status_code
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return InputError(
            f"{hub_id} was not found: it is neither a folder here nor a model on the Hugging Face Hub.",
            f"Check the spelling. If the model is private, {_LOG_IN}.",
        )
    if status in (401, 403):
        return InputError(
            f"the Hub refused access to {hub_id} (HTTP {status}).",
            f"Check the spelling, and that any mirror or proxy allows it. If it is private, {_LOG_IN}.",
        )
    return None


def _download_failure(hub_id: str, name: str, error: Exception) -> OvbenchError:
    if refusal := _refusal(hub_id, error):
        return refusal
    if is_disk_full(error):
        cause = f"the disk of {constants.HF_HUB_CACHE} filled up while {name} of {hub_id} was downloading."
        return InputError(cause, _MOVE_HUB_CACHE)
    if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        cause = f"cannot write to the Hugging Face cache, {constants.HF_HUB_CACHE}."
        return InputError(cause, "Set HF_HUB_CACHE to a folder that you can write to.")
    return OvbenchError(
        f"the download of {name} from {hub_id} broke off ({_safe_summary(error)}).",
        "Check the network and run the command again; the files that arrived whole are kept.",
    )


def _safe_summary(error: Exception) -> str:
    """Name an error by its HTTP status or its type, since its text can hold credentials."""
    if isinstance(error, errors.HfHubHTTPError):
        return f"HTTP {error.response.status_code}"
    # An ImportError is quoted, since it names a package to install, as for a SOCKS proxy.
    return str(error) if isinstance(error, ImportError) else type(error).__name__


@contextlib.contextmanager
def _without_library_log() -> Iterator[None]:
    """Silence the library, which logs each retry to stderr with its whole address. We report the outcome."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _progress_bar_class(
    show_progress: Callable[[float], None], earlier_bytes: int, file_bytes: int
) -> type[tqdm]:
    """Make a progress bar for one file that draws nothing, and passes the bytes so far to `show_progress`.

    That count includes `earlier_bytes`, the size of the files before this one. The bar is a real tqdm, so
    that it has whichever methods a release of the library calls.
    """
    bars: list[tqdm] = []
    last_shown_s = float("-inf")

    class Bar(tqdm):
        monitor_interval = 0

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]
            bars.append(self)
            self.update(0)

        def update(self, n: float | None = 1) -> None:
            nonlocal last_shown_s
            self.n += n
            if time.monotonic() - last_shown_s >= _STATUS_INTERVAL_S:
                last_shown_s = time.monotonic()
                # The Hub's Xet storage can have two bars for one file: bytes received, and bytes written.
                received_bytes = max(bar.n for bar in bars)
                show_progress(earlier_bytes + min(received_bytes, file_bytes))

    return Bar
