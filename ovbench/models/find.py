"""Find the model that the user's MODEL names: a server, a GGUF file, a folder or a repository on the Hub.

`typed` is MODEL as the user typed it. A checkpoint is a Hugging Face model that still has to be exported to
OpenVINO's format, IR. No weights are downloaded here.
"""

import dataclasses
import os
import re
from pathlib import Path

from ovbench.host.paths import expand_home
from ovbench.inputs.text import nearest_path
from ovbench.models import config as configs
from ovbench.models.disk import unreadable
from ovbench.models.heads import graph_head
from ovbench.models.inspect import weight_format
from ovbench.models.ir_checks import check_graph, check_ir, ir_kind
from ovbench.models.safetensors import count_values
from ovbench.models.source import (
    GRAPHS,
    HUB_PREFIX,
    MODEL_MAY_BE,
    MODEL_XML,
    Source,
    file_sizes,
    gguf_models,
    holds_ir,
    is_hub_id,
    needed_files,
    split_file,
    weight_files,
)
from ovbench.schema.address import is_address, parse_address
from ovbench.schema.errors import InputError
from ovbench.schema.progress import Progress
from ovbench.schema.text import listed

# A folder with one of these files holds a model.
_MARKER_FILES = ("config.json", *GRAPHS)
_HUB_PAGE = re.compile(
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)(?:/(?:blob|resolve)/[^/]+/([^?#]+\.gguf))?",
    re.IGNORECASE,
)
_HOST_AND_PORT = re.compile(r"[\w.-]{2,}:\d+(/[\w/-]*)?")
_MOST_SUGGESTED_FILES = 6
_MOST_SUGGESTED_FOLDERS = 3


def find_model(typed: str, trust_remote_code: bool, to_run: bool) -> Source:
    """Find a model and read what describes it. A path on disk wins over a Hub id.

    `to_run` says that GenAI is to run the model, so a local GGUF file that it cannot load is refused.
    """
    if not typed.strip():
        raise InputError("MODEL is empty.", MODEL_MAY_BE)
    if is_address(typed):
        return _locate_server(typed)
    if typed.startswith(HUB_PREFIX):
        return _locate_on_hub(typed, trust_remote_code)
    path = expand_home(typed)
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long
        _refuse_mistyped_path(typed)
        return _locate_on_hub(typed, trust_remote_code)
    try:
        if path.is_dir():
            return _locate_folder(typed, path.absolute(), trust_remote_code)
        if path.name in GRAPHS:
            # The XML file of an IR stands for its folder.
            return _locate_folder(typed, path.parent.absolute(), trust_remote_code)
        return _locate_gguf_file(typed, path.absolute(), to_run)
    except OSError as error:
        raise unreadable(error) from error


def read_model_json(path: Path, typed: str) -> configs.Config:
    """Read a JSON file of a model, and refuse a damaged one with an InputError."""
    try:
        return configs.read_json_object(path)
    except ValueError as error:
        raise InputError(
            f"{path.name} of {typed} {error}.", "Repair it, or fetch the model again."
        ) from error


def _locate_server(typed: str) -> Source:
    """Check a server's address, without sending anything to it."""
    if page := _HUB_PAGE.match(typed):
        hub_id, gguf_file = page.groups()
        if gguf_file:
            fix = f"Give the file as {HUB_PREFIX}{hub_id}/{gguf_file}"
        else:
            fix = f"Give the id alone: {hub_id}"
        raise InputError("MODEL is a page of the Hugging Face Hub, not a server.", fix)
    parse_address(typed)
    return Source(typed, needs_export=False, config={}, files={}, format="server")


def _locate_gguf_file(typed: str, path: Path, to_run: bool) -> Source:
    """Read the header of a GGUF file, and refuse any other file."""
    from ovbench.models.gguf.header import is_gguf
    from ovbench.models.gguf.model import read_gguf, require_loadable

    is_gguf_file = path.is_file() and (path.suffix == ".gguf" or is_gguf(path))
    if not is_gguf_file:
        fix = f"Give its folder: {Path(typed).parent}" if _looks_like_model(path.parent) else MODEL_MAY_BE
        raise InputError(f"{typed} is a file, not a model folder.", fix)
    model = read_gguf(path, typed)
    if to_run:
        require_loadable(model, typed)
    files = {file.name: file.stat().st_size for file in model.parts}
    return Source(
        typed, needs_export=False, config=model.config(), files=files, folder=path.parent, format="gguf"
    )


def _locate_folder(typed: str, folder: Path, trust_remote_code: bool) -> Source:
    """Read a folder that holds an IR or a checkpoint, and refuse any other."""
    sizes = file_sizes(folder)
    files = needed_files(sizes, trust_remote_code=trust_remote_code)
    if holds_ir(sizes):
        model, config = check_ir(folder, typed)
        kind = ir_kind(model, config, sizes)
        return Source(
            typed,
            needs_export=False,
            config=config,
            files=files,
            folder=folder,
            kind=kind,
            head=graph_head(model),
        )

    weights = weight_files(sizes)
    if not weights and (gguf_names := gguf_models(sizes)):
        gguf_paths = [str(Path(typed, name)) for name in gguf_names]
        suggestions = listed(gguf_paths, _MOST_SUGGESTED_FILES)
        raise InputError(f"{typed} is a folder of GGUF files.", f"Give one of them: {suggestions}")
    if "config.json" not in sizes:
        raise _no_model_error(typed, folder)

    config = read_model_json(folder / "config.json", typed)
    safetensors_files = [folder / name for name in weights if name.endswith(".safetensors")]
    return Source(
        typed,
        needs_export=True,
        config=config,
        files=files,
        folder=folder,
        trust_remote_code=trust_remote_code,
        counted_parameters=count_values(safetensors_files),
    )


def _no_model_error(typed: str, folder: Path) -> InputError:
    """Make the error for a folder without a model. It suggests the models up to two levels below it."""
    model_folders: set[Path] = set()
    for subfolders in ("*/", "*/*/"):
        for name in _MARKER_FILES:
            model_folders.update(marker.parent for marker in folder.glob(subfolders + name))
    first_folders = sorted(model_folders)[:_MOST_SUGGESTED_FOLDERS]
    suggestions = [str(Path(typed, model.relative_to(folder))) for model in first_folders]
    fix = f"Did you mean {' or '.join(suggestions)}?" if suggestions else MODEL_MAY_BE
    return InputError(f"{typed} holds no model: it has neither {MODEL_XML} nor config.json.", fix)


def _locate_on_hub(typed: str, trust_remote_code: bool) -> Source:
    """List a repository, and download only what describes its model: the config, and an IR's XML.

    For a GGUF model nothing is downloaded, so its config stays empty.
    """
    hub_id, gguf_file = split_file(typed.removeprefix(HUB_PREFIX))
    if not is_hub_id(hub_id):
        raise InputError(f"{hub_id} is not a Hugging Face id.", MODEL_MAY_BE)
    from ovbench.models import hub

    listing, offline_reason = hub.list_repository(hub_id)
    is_ir = holds_ir(listing.files)
    source = Source(
        typed,
        needs_export=not is_ir,
        config={},
        files=needed_files(listing.files, trust_remote_code=trust_remote_code),
        hub_id=hub_id,
        revision=listing.revision,
        offline_reason=offline_reason,
        trust_remote_code=trust_remote_code,
    )

    holds_only_gguf = not is_ir and not weight_files(listing.files) and bool(gguf_models(listing.files))
    if gguf_file or holds_only_gguf:
        files = hub.choose_gguf(hub_id, gguf_file, listing.files)
        return dataclasses.replace(source, needs_export=False, files=files, format="gguf")

    if is_ir:
        descriptions = [name for name in _MARKER_FILES if name in source.files]
        folder = hub.download(source, descriptions, Progress())
        model, config = check_graph(folder, typed, listing.files)
        kind = ir_kind(model, config, listing.files)
        return dataclasses.replace(
            source, config=config, kind=kind, ir_weights=weight_format(model), head=graph_head(model)
        )

    if "config.json" not in source.files:
        raise InputError(f"the repository {hub_id} holds neither {MODEL_XML} nor config.json.", MODEL_MAY_BE)
    if listing.config:
        config = listing.config
    else:
        folder = hub.download(source, ["config.json"], Progress())
        config = read_model_json(folder / "config.json", typed)
    return dataclasses.replace(source, config=config, counted_parameters=listing.parameters)


def _refuse_mistyped_path(typed: str) -> None:
    """Refuse a MODEL that the caller did not find on disk. Return only if it is likely to be a Hub id."""
    if _HOST_AND_PORT.fullmatch(typed):
        raise InputError(f"{typed} does not exist.", f"For a server, write http://{typed}.")
    path = expand_home(typed)
    similar_path = nearest_path(path)
    could_be_hub_id = is_hub_id(typed) and not typed.endswith((".xml", ".gguf"))
    is_in_local_folder = len(path.parts) > 1 and os.path.isdir(path.parts[0])  # noqa: PTH112
    resembles_local_model = similar_path is not None and _looks_like_model(similar_path)
    if could_be_hub_id and not is_in_local_folder and not resembles_local_model:
        return

    fix = f"Did you mean {similar_path}?" if similar_path else MODEL_MAY_BE
    hub_id, gguf_file = split_file(typed)
    if could_be_hub_id or (gguf_file and is_hub_id(hub_id)):
        fix += f" For the Hub model of that name, write {HUB_PREFIX}{typed}."
    raise InputError(f"{typed} does not exist.", fix)


def _looks_like_model(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in _MARKER_FILES)  # noqa: PTH113
