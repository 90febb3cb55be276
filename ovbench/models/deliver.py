"""Put a model into a folder of the user's choice, `out`, whole or not at all.

The model is first copied into a temporary scratch folder, and then renamed. A manifest is the file in which
an export records what it was made from, and its `request` is a hash of that model and of the export options.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ovbench.host.files import SCRATCH_PREFIX, HeldError, remove_abandoned_scratch, rename, scratch_folder
from ovbench.host.paths import expand_home
from ovbench.models.cache import request_id
from ovbench.models.config import TOOL_TEMPLATE
from ovbench.models.disk import Need, is_disk_full, nearest_existing, require_space
from ovbench.models.inspect import inspect_ir
from ovbench.models.recipe import read_manifest
from ovbench.models.resolve import check_request, completed_by_source, materialize
from ovbench.models.source import GRAPHS, Source, copy_file, graph_in, ir_files, part_names
from ovbench.schema.errors import BrokenModelError, InputError
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress

_MAKE_ROOM = "Free some space, or give --out a folder on a larger disk."
_CHOOSE_ANOTHER = "Give --out a new or empty folder."


def deliver(source: Source, recipe: Recipe | None, out: Path, progress: Progress) -> LocalModel:
    """Download and export a model as needed, and copy it into `out`.

    A folder that already holds this very export is left alone.
    """
    check_request(source, recipe)
    out = expand_home(out).resolve()
    try:
        if out.exists() and not out.is_dir():
            raise InputError(f"--out {out} is a file.", _CHOOSE_ANOTHER)
        if not is_free(out):
            return _open_earlier_delivery(source, recipe, out, progress)
        try_writing(out)
    except OSError as error:
        raise unwritable(out, error) from error
    model = materialize(source, recipe, progress)
    progress.status(f"copying {source.name} to {out}")
    try:
        with staged_copy(model.path, out):
            pass
    except OSError as error:
        # Another command may have delivered it meanwhile.
        if graph_in(out).exists():
            return _open_earlier_delivery(source, recipe, out, progress)
        raise unwritable(out, error) from error
    return LocalModel(out, model.info)


def _open_earlier_delivery(
    source: Source, recipe: Recipe | None, out: Path, progress: Progress
) -> LocalModel:
    """Return the model in `out` if it is the one that was asked for, and refuse the folder otherwise."""
    manifest = read_manifest(out)
    try:
        if source.needs_export:
            if manifest and manifest.request == request_id(source, recipe or Recipe()):
                return completed_by_source(LocalModel(out, inspect_ir(out, source.typed)), source)
        elif _has_same_file_sizes(source, out):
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


def _has_same_file_sizes(source: Source, out: Path) -> bool:
    """Compare the sizes of an IR's files with those in `out`, to rule out most models without a download."""
    out_sizes = {path.name: path.stat().st_size for path in out.glob("openvino_*") if path.is_file()}
    names = [name for name in ir_files(source.files) if name in source.files]
    return all(out_sizes.get(name) == source.files[name] for name in names)


def try_writing(out: Path) -> None:
    """Raise OSError unless `out` can be written. Permission bits miss read-only mounts and Windows ACLs."""
    with scratch_folder(nearest_existing(out)):
        pass


def is_free(out: Path) -> bool:
    """Tell whether `out` is absent or an empty folder, after removing what killed commands left there.

    The scratch folder of a running command does not count as content.
    """
    remove_abandoned_scratch(out)
    remove_abandoned_scratch(out.parent)
    if not out.is_dir():
        return not out.exists()
    return all(path.name.startswith(SCRATCH_PREFIX) for path in out.iterdir())


@contextlib.contextmanager
def staged_copy(model: Path, out: Path) -> Iterator[Path]:
    """Copy an IR folder or a GGUF model into a temporary folder, and yield that folder for editing.

    Its files appear in `out` if the block ends without an error.
    """
    if model.is_file():
        files = [model.with_name(name) for name in part_names(model.name)]
    else:
        files = [path for path in model.iterdir() if path.is_file()]
    has_tool_template = model.is_dir() and (model / TOOL_TEMPLATE).is_file()
    out = out.resolve()
    # An existing folder is filled rather than replaced: it can be a mount point or the working directory.
    out_exists = out.exists()
    scratch_parent = out if out_exists else out.parent
    scratch_parent.mkdir(parents=True, exist_ok=True)
    size_bytes = sum(path.stat().st_size for path in files)
    with scratch_folder(scratch_parent) as scratch:
        require_space(Need("the copy", out, size_bytes, _MAKE_ROOM))
        # Not the scratch folder itself, which only its owner may read.
        staged = scratch / "model"
        staged.mkdir()
        for path in files:
            # Copied, not linked: an edit to the copy must not reach the cache or the original.
            shutil.copyfile(path, staged / path.name)
        if has_tool_template:
            copy_file(TOOL_TEMPLATE, model, staged)
        yield staged
        # Minutes may have passed since `out` was checked, and a rename would replace files that came since.
        if not is_free(out):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
        if not out_exists:
            rename(staged, out)
        else:
            # The model's XML goes last: without it, no program takes a folder for a model.
            for path in sorted(staged.iterdir(), key=lambda path: path.name in GRAPHS):
                rename(path, out / path.name)


def unwritable(out: Path, error: OSError) -> InputError:
    """Make the error for a failure to write to `out`."""
    if isinstance(error, HeldError):
        fix = "Run the command again; the export is kept."
    elif is_disk_full(error):
        fix = _MAKE_ROOM
    else:
        fix = "Give a new or empty folder that you can write to."
    return InputError(f"cannot write to --out {out}: {error.strerror}.", fix)
