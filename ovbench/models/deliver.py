"""Put a model into a folder of the user's choice, whole or not at all."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ovbench.host.files import SCRATCH_PREFIX, HeldError, remove_abandoned_scratch, rename, scratch_folder
from ovbench.models.cache import request_id
from ovbench.models.disk import Need, is_disk_full, nearest_existing, require_space
from ovbench.models.inspect import inspect_ir
from ovbench.models.recipe import read_manifest
from ovbench.models.resolve import check_request, materialize
from ovbench.models.source import GRAPHS, Source, graph_in, ir_files, part_names
from ovbench.schema.errors import BrokenModelError, InputError
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress

_MAKE_ROOM = "Free some space, or give --out a folder on a larger disk."
_CHOOSE_ANOTHER = "Give --out a new or empty folder."


def deliver(source: Source, recipe: Recipe | None, out: Path, progress: Progress) -> LocalModel:
    """Like `materialize`, into exactly `out`. A folder that already holds this very export is left alone."""
    check_request(source, recipe)
    out = out.expanduser().resolve()
    try:
        if out.exists() and not out.is_dir():
            raise InputError(f"--out {out} is a file.", _CHOOSE_ANOTHER)
        if not is_free(out):
            return _already_there(source, recipe, out, progress)
        try_writing(out)
    except OSError as error:
        raise unwritable(out, error) from error
    model = materialize(source, recipe, progress)
    progress.status(f"copying {source.name} to {out}")
    try:
        with drafted(model.path, out):
            pass
    except OSError as error:
        # Another command may have delivered it meanwhile.
        if graph_in(out).exists():
            return _already_there(source, recipe, out, progress)
        raise unwritable(out, error) from error
    return LocalModel(out, model.info)


def _already_there(source: Source, recipe: Recipe | None, out: Path, progress: Progress) -> LocalModel:
    manifest = read_manifest(out)
    try:
        if source.needs_export:
            if manifest and manifest.request == request_id(source, recipe or Recipe()):
                return LocalModel(out, inspect_ir(out, source.typed))
        elif _has_the_sizes(source, out):
            info = materialize(source, recipe, progress).info
            if inspect_ir(out, source.typed).content_hash == info.content_hash:
                return LocalModel(out, info)
    except BrokenModelError as error:
        raise InputError(f"--out {out} holds a damaged export.", _CHOOSE_ANOTHER) from error
    if manifest is None:
        raise InputError(f"--out {out} already holds other files.", _CHOOSE_ANOTHER)
    raise InputError(
        f"--out {out} already holds another export ({manifest.name}, {manifest.recipe.weights}). "
        "It was made from other files, with other settings or by an older ovbench.",
        _CHOOSE_ANOTHER,
    )


def _has_the_sizes(source: Source, out: Path) -> bool:
    """Tells most other IR folders from this one without a download."""
    sizes = {path.name: path.stat().st_size for path in out.glob("openvino_*") if path.is_file()}
    return all(
        sizes.get(name) == source.files[name] for name in ir_files(source.files) if name in source.files
    )


def try_writing(out: Path) -> None:
    """Permission bits do not tell about read-only mounts or Windows ACLs; trying does."""
    with scratch_folder(nearest_existing(out)):
        pass


def is_free(out: Path) -> bool:
    """Whether there is nothing, or an empty folder, once what killed commands left is gone."""
    for home in (out, out.parent):
        remove_abandoned_scratch(home)
    if not out.is_dir():
        return not out.exists()
    return all(path.name.startswith(SCRATCH_PREFIX) for path in out.iterdir())


@contextlib.contextmanager
def drafted(model: Path, out: Path) -> Iterator[Path]:
    """A folder with a copy of an IR folder or a GGUF file. It becomes `out` if the block ends well."""
    beside = [model.with_name(name) for name in part_names(model.name)]
    files = beside if model.is_file() else [path for path in model.iterdir() if path.is_file()]
    out = out.resolve()
    # An existing folder is filled rather than replaced: it can be a mount point or the working directory.
    fill = out.exists()
    home = out if fill else out.parent
    home.mkdir(parents=True, exist_ok=True)
    size = sum(path.stat().st_size for path in files)
    with scratch_folder(home) as scratch:
        require_space(Need("the copy", out, size, _MAKE_ROOM))
        # Not the scratch folder itself, which only its owner may read.
        draft = scratch / "model"
        draft.mkdir()
        for path in files:
            # Copied, not linked: an edit to the copy must not reach the cache or the original.
            shutil.copyfile(path, draft / path.name)
        yield draft
        # Minutes may have passed since it was last looked at, and a rename replaces what it meets.
        if not is_free(out):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
        if not fill:
            rename(draft, out)
        else:
            # The model's XML goes last: without it, no program takes a folder for a model.
            for path in sorted(draft.iterdir(), key=lambda path: path.name in GRAPHS):
                rename(path, out / path.name)


def unwritable(out: Path, error: OSError) -> InputError:
    fix = _MAKE_ROOM if is_disk_full(error) else "Give a new or empty folder that you can write to."
    fix = "Run the command again; the export is kept." if isinstance(error, HeldError) else fix
    return InputError(f"cannot write to --out {out}: {error.strerror}.", fix)
