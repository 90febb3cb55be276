"""Put a model into a folder of the user's choice, whole or not at all."""

import shutil
from pathlib import Path

from ovbench.host.scratch import SCRATCH_PREFIX, remove_abandoned_scratch, scratch_folder
from ovbench.models.disk import Need, is_disk_full, nearest_existing, require_space
from ovbench.models.export import request_id
from ovbench.models.inspect import inspect_ir
from ovbench.models.manifest import read_manifest
from ovbench.models.resolve import check_request, materialize
from ovbench.models.source import MODEL_XML, Source
from ovbench.schema.errors import BrokenModelError, InputError
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress

_MAKE_ROOM = "Free some space, or give --out a folder on a larger disk."
_CHOOSE_ANOTHER = "Give --out a new or empty folder."


def deliver(source: Source, recipe: Recipe | None, out: Path, progress: Progress) -> LocalModel:
    """Like `materialize`, into exactly `out`. A folder that already holds this very export is left alone."""
    check_request(source, recipe)
    out = out.expanduser().absolute()
    try:
        for home in (out, out.parent):
            remove_abandoned_scratch(home)
        if out.exists() and not out.is_dir():
            raise InputError(f"--out {out} is a file.", _CHOOSE_ANOTHER)
        if out.exists() and any(not path.name.startswith(SCRATCH_PREFIX) for path in out.iterdir()):
            return _already_there(source, recipe, out, progress)
        # Permission bits do not tell about read-only mounts or Windows ACLs; trying does.
        with scratch_folder(nearest_existing(out)):
            pass
    except OSError as error:
        raise _unwritable(out, error) from error
    model = materialize(source, recipe, progress)
    progress.status(f"copying {source.name} to {out}")
    try:
        _copy(model.path, out)
    except OSError as error:
        # Another command may have delivered it meanwhile.
        if (out / MODEL_XML).exists():
            return _already_there(source, recipe, out, progress)
        raise _unwritable(out, error) from error
    return LocalModel(out, model.info)


def _already_there(source: Source, recipe: Recipe | None, out: Path, progress: Progress) -> LocalModel:
    manifest = read_manifest(out)
    try:
        if source.needs_export:
            if manifest and manifest.request == request_id(source, recipe or Recipe()):
                return LocalModel(out, inspect_ir(out, source.typed))
        elif (out / MODEL_XML).exists():
            info = materialize(source, recipe, progress).info
            if inspect_ir(out, source.typed).content_hash == info.content_hash:
                return LocalModel(out, info)
    except BrokenModelError as error:
        raise InputError(
            f"--out {out} holds a damaged export.", f"Delete it. Or: {_CHOOSE_ANOTHER}"
        ) from error
    held = f"another export ({manifest.name}, {manifest.recipe.weights})" if manifest else "other files"
    raise InputError(f"--out {out} already holds {held}.", _CHOOSE_ANOTHER)


def _copy(folder: Path, out: Path) -> None:
    # The model's XML goes last: without it, no program takes a folder for a model.
    files = sorted((path for path in folder.iterdir() if path.is_file()), key=lambda p: p.name == MODEL_XML)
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
            # Copied, not linked: an edit to the user's folder must not reach the cache.
            shutil.copyfile(path, draft / path.name)
        if not fill:
            draft.rename(out)
        elif (out / MODEL_XML).exists():
            raise FileExistsError(out)
        else:
            for path in files:
                (draft / path.name).rename(out / path.name)


def _unwritable(out: Path, error: OSError) -> InputError:
    fix = _MAKE_ROOM if is_disk_full(error) else "Give a folder that you can write to."
    return InputError(f"cannot write to --out {out}: {error.strerror}.", fix)
