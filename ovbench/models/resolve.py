"""Find out what MODEL is, cheaply; then make it ready to load, at whatever cost."""

import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ovbench.inputs.text import nearest_path
from ovbench.models import config as configs
from ovbench.models.disk import require_space, unreadable
from ovbench.models.inspect import (
    check_graph,
    check_ir,
    fitting_method,
    inspect_ir,
    ir_kind,
    layer_weights,
    weight_format,
)
from ovbench.models.ir import Ir, read_ir
from ovbench.models.recipe import (
    MANIFEST,
    PRESET,
    as_options,
    check_recipe,
    read_calibration,
    read_manifest,
    stored_as,
    with_defaults,
)
from ovbench.models.safetensors import count_values
from ovbench.models.source import (
    GRAPHS,
    HUB_PREFIX,
    MODEL_MAY_BE,
    MODEL_XML,
    Source,
    file_sizes,
    gguf_models,
    graph_name,
    holds_ir,
    is_hub_id,
    needed_files,
    split_file,
    weight_files,
)
from ovbench.models.whisper import check_generation_config
from ovbench.schema.address import is_address, parse_address
from ovbench.schema.errors import InputError
from ovbench.schema.model import KIND_NAMES, LANGUAGE_KINDS, Kind, LocalModel, ModelInfo, Recipe
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.text import listed

_MARKERS = ("config.json", *GRAPHS)
_TOKENIZER_FILES = re.compile(r"tokenizer.*|vocab\..*|.*\.model|.*\.tiktoken")
_HUB_PAGE = re.compile(
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)(?:/(?:blob|resolve)/[^/]+/([^?#]+\.gguf))?",
    re.IGNORECASE,
)


def locate(
    source: str,
    *,
    trust_remote_code: bool = False,
    to_run: bool = True,
    random_weights: bool = False,
    any_kind: bool = False,
    to_rerank: bool = False,
) -> Source:
    """Refuse all that can be refused without weights. A path on disk wins over a Hub id.

    Without `to_run`, a GGUF file is taken even if OpenVINO GenAI cannot load it. With `random_weights`, a
    model that is to be exported needs none of its own. Without `any_kind`, it has to be a language model.
    With `to_rerank`, a language model that can rank documents is taken as a reranker.
    """
    found = _find(source, trust_remote_code, to_run)
    if found.needs_export:
        found = dataclasses.replace(found, kind=_checkpoint_kind(found, any_kind))
    if to_rerank and found.kind == "text" and configs.can_rerank_as_language_model(found.config):
        found = dataclasses.replace(found, kind="reranking")
    if not (is_language := found.kind in LANGUAGE_KINDS) and (random_weights or not any_kind):
        what = "--random-weights" if any_kind else "this"
        raise InputError(
            f"{source} is {KIND_NAMES[found.kind]}, and {what} is only for language models.",
            "`ovbench run` and `ovbench compare` measure it as it is.",
        )
    if not found.needs_export:
        return found
    config, files = found.config, found.files
    if random_weights:
        config = {key: value for key, value in config.items() if key != "quantization_config"}
        unused = weight_files(files)
        files = {name: size for name, size in files.items() if name not in unused and ".index." not in name}
    configs.check_exportable(config, source, trust_remote_code=trust_remote_code, is_language=is_language)
    if not random_weights:
        _check_weights(found)
    # Offline, the export may be all that is left of the model. It is checked when it is opened.
    if found.kind == "speech" and not found.offline_reason:
        check_generation_config(fetch(found, files.keys() & {"generation_config.json"}), source)
    # Given no vocabulary, transformers builds an empty tokenizer without complaint.
    if not any(_TOKENIZER_FILES.fullmatch(name) for name in files.keys() - {"tokenizer_config.json"}):
        raise InputError(
            f"{source} holds no tokenizer, such as tokenizer.json.",
            "Save the model's tokenizer into the same folder, with tokenizer.save_pretrained.",
        )
    return dataclasses.replace(found, files=files)


def locate_for(plan: Plan, typed: str, *, any_kind: bool = False, to_rerank: bool = False) -> Source:
    """Locate a model of the plan. `to_rerank` is for documents that the plan does not name."""
    text = read_calibration(plan.calibration, plan.encoding) if plan.calibration else None
    source = locate(
        typed,
        trust_remote_code=plan.trust_remote_code,
        random_weights=plan.random_weights,
        any_kind=any_kind,
        to_rerank=any_kind and (to_rerank or bool(plan.documents)),
    )
    # Offline, the export may be all that is left of the model. Its files are checked when it is opened.
    if source.kind == "embedding" and not source.offline_reason:
        from ovbench.models.embedder import read_embedder_settings

        names = source.files.keys() & {*configs.EMBEDDER_FILES, configs.EXPORTED_POOLING}
        read_embedder_settings(fetch(source, names), typed)
    return dataclasses.replace(source, calibration=text)


def _checkpoint_kind(source: Source, any_kind: bool) -> Kind:
    # Only its pooling file marks such an encoder as an embedder, and transformers does not download that.
    if any_kind and source.offline_reason and configs.is_masked_encoder(source.config):
        return "embedding"
    return configs.model_kind(source.config, source.files)


def _find(source: str, trust_remote_code: bool, to_run: bool) -> Source:
    if not source.strip():
        raise InputError("MODEL is empty.", MODEL_MAY_BE)
    if is_address(source):
        return _locate_server(source)
    if source.startswith(HUB_PREFIX):
        return _locate_on_hub(source, trust_remote_code)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long
        _refuse_mistyped_path(source)
        return _locate_on_hub(source, trust_remote_code)
    try:
        if not path.is_dir() and path.name not in GRAPHS:
            return _locate_file(source, path.absolute(), to_run)
        return _locate_folder(source, (path if path.is_dir() else path.parent).absolute(), trust_remote_code)
    except OSError as error:
        raise unreadable(error) from error


def check_request(source: Source, recipe: Recipe | None) -> None:
    """Refuse a recipe that is nonsense, or that an existing IR does not match. Reads no weights."""
    if recipe is None:
        return
    check_recipe(recipe)
    if source.needs_export:
        return
    if source.format != "ir":
        kind = "a GGUF file" if source.format == "gguf" else "a server"
        raise InputError(
            f"{source.name} is {kind}, whose weights are fixed, so it cannot run as {as_options(recipe)}.",
            "Drop those options, or give the original Hugging Face model.",
        )
    graph = graph_name(source.files)
    folder = fetch(source, {graph, MANIFEST} & source.files.keys())
    differs = _difference_in_origin(folder, recipe)
    # What a preset does to the graph depends on the model, so only the manifest tells.
    if recipe.compression != PRESET:
        differs = _difference(read_ir(folder / graph), recipe) or differs
    if differs:
        raise InputError(
            f"{source.typed} is already exported, {differs}, so it cannot run as {as_options(recipe)}.",
            "Drop those options to use it as it is, or give the original Hugging Face model.",
        )


def materialize(source: Source, recipe: Recipe | None, progress: Progress) -> LocalModel:
    """Download and export as needed. Without a recipe an IR is used as it is, and the rest become int8."""
    check_request(source, recipe)
    if source.offline_reason:
        revision = str(source.revision)[:7]
        progress.note(f"{source.offline_reason}; using the cached revision {revision} of {source.hub_id}")
    if source.needs_export:
        model = _exported(source, recipe or Recipe(), progress)
    elif source.format == "server":
        model = served_model(source)
    else:
        model = _existing(source, progress)
    if source.hub_id:
        from ovbench.models import hub

        hub.keep_for_offline(source)
    return _as_retriever(model, source) if source.kind in ("embedding", "reranking") else model


def _as_retriever(model: LocalModel, source: Source) -> LocalModel:
    """Add what its calls hold in memory. A language model that is to rank becomes a reranker here."""
    is_fused = "ScaledDotProductAttention" in read_ir(model.path / MODEL_XML).layer_types
    known = {"kind": source.kind, "activations": source.activations(has_fused_attention=is_fused)}
    return LocalModel(model.place, model.info.model_copy(update=known))


def fetch(source: Source, names: Iterable[str], progress: Progress | None = None) -> Path:
    """The folder that holds these files of a model, once those that it lacks are downloaded."""
    if source.folder:
        return source.folder
    from ovbench.models import hub

    return hub.download(source, names, progress or Progress())


def served_model(source: Source) -> LocalModel:
    return LocalModel(source.typed, ModelInfo(source=source.typed, name=source.name, format="server"))


def _exported(source: Source, recipe: Recipe, progress: Progress) -> LocalModel:
    from ovbench.models import cache

    if source.reranks_as_language_model:
        source = dataclasses.replace(source, kind="text")
    progress.status(f"checking {source.name}")
    request = cache.request_id(source, recipe)
    model = cache.find_export(source, request, progress)
    if not model and recipe.group_size:
        # That size may be the one that was chosen when none was asked for.
        chosen = cache.request_id(source, recipe.model_copy(update={"group_size": None}))
        model = cache.find_export(source, chosen, Progress())
        applied = model.info.recipe if model else None
        if not applied or with_defaults(applied) != with_defaults(recipe):
            model = None
    if model:
        cache.remove_abandoned()
        return model
    from ovbench.models.export import export

    return export(source, recipe, request, progress)


def _existing(source: Source, progress: Progress) -> LocalModel:
    folder = source.folder
    if folder is None:
        from ovbench.models import hub

        require_space(hub.download_need(source))
        folder = hub.download(source, source.files, progress)
    progress.status(f"checking {source.name}")
    if source.format == "gguf":
        from ovbench.models.gguf.model import inspect_gguf, read_gguf, require_loadable

        model = read_gguf(folder / next(iter(source.files)), source.typed)
        require_loadable(model, source.typed)
        return LocalModel(model.path, inspect_gguf(model, source.typed, source.revision))
    info = inspect_ir(folder, source.typed)
    return LocalModel(folder, info.model_copy(update={"revision": source.revision or info.revision}))


def _difference(model: Ir, recipe: Recipe) -> str | None:
    """How an IR differs from the parts of a recipe that were given."""
    applied = model.compression
    found = weight_format(model)
    types = {matrix.element_type for matrix in layer_weights(model)}
    partly_int4 = found == "int8" and bool(types & {"u4", "i4"})
    if found != stored_as(recipe) and not (partly_int4 and stored_as(recipe) == "int4"):
        return f"with {found or 'unknown'} weights"
    # NNCF stores symmetric weights signed, and asymmetric ones unsigned with a zero point.
    symmetric = ("i4" if stored_as(recipe) == "int4" else "i8") in types
    npu = recipe.weights == "int4-npu"
    if (npu or recipe.symmetric) not in (None, symmetric):
        return f"with {'symmetric' if symmetric else 'asymmetric'} {found} weights"
    for key, wanted in (("group_size", recipe.group_size), ("ratio", 1.0 if npu else recipe.ratio)):
        if wanted is not None and applied.get(key) not in (str(wanted), f"{wanted:g}"):
            return f"with {key.replace('_', ' ')} {applied.get(key, 'unknown')}"
    method = fitting_method(model) or "plain"
    return None if recipe.compression in (None, method) else f"with {method} compression"


def _difference_in_origin(folder: Path, recipe: Recipe) -> str | None:
    made = manifest.recipe if (manifest := read_manifest(folder)) else Recipe()
    if recipe.random_weights and not made.random_weights:
        return "with real weights"
    if recipe.compression == PRESET and made.compression != PRESET:
        return "with no record of a preset"
    if made.compression == PRESET and recipe.compression not in (None, PRESET):
        return "with preset compression"
    return None if recipe.calibration in (None, made.calibration) else "without that calibration text"


def _locate_file(typed: str, path: Path, to_run: bool) -> Source:
    from ovbench.models.gguf.header import is_gguf
    from ovbench.models.gguf.model import read_gguf, require_loadable

    if not (path.is_file() and (path.suffix == ".gguf" or is_gguf(path))):
        fix = f"Give its folder: {Path(typed).parent}" if _looks_like_model(path.parent) else MODEL_MAY_BE
        raise InputError(f"{typed} is a file, not a model folder.", fix)
    model = read_gguf(path, typed)
    if to_run:
        require_loadable(model, typed)
    files = {file.name: file.stat().st_size for file in model.parts}
    return Source(typed, False, model.config(), files, folder=path.parent, format="gguf")


def _locate_folder(typed: str, path: Path, trust_remote_code: bool) -> Source:
    sizes = file_sizes(path)
    files = needed_files(sizes, trust_remote_code=trust_remote_code)
    if holds_ir(sizes):
        model, config = check_ir(path, typed)
        return Source(typed, False, config, files, folder=path, kind=ir_kind(model, config, sizes))
    if not weight_files(sizes) and (ggufs := gguf_models(sizes)):
        named = listed((str(Path(typed, name)) for name in ggufs), 6)
        raise InputError(f"{typed} is a folder of GGUF files.", f"Give one of them: {named}")
    if "config.json" not in sizes:
        markers = (depth + name for depth in ("*/", "*/*/") for name in _MARKERS)
        below = sorted({found.parent for marker in markers for found in path.glob(marker)})
        inside = [str(Path(typed, model.relative_to(path))) for model in below[:3]]
        raise InputError(
            f"{typed} holds no model: it has neither {MODEL_XML} nor config.json.",
            f"Did you mean {' or '.join(inside)}?" if inside else MODEL_MAY_BE,
        )
    config = _read_json(path / "config.json", typed)
    parameters = count_values(path / name for name in weight_files(sizes) if name.endswith(".safetensors"))
    return Source(
        typed,
        True,
        config,
        files,
        folder=path,
        trust_remote_code=trust_remote_code,
        counted_parameters=parameters,
    )


def _locate_on_hub(typed: str, trust_remote_code: bool) -> Source:
    hub_id, file = split_file(typed.removeprefix(HUB_PREFIX))
    if not is_hub_id(hub_id):
        raise InputError(f"{hub_id} is not a Hugging Face id.", MODEL_MAY_BE)
    from ovbench.models import hub

    listing, offline_reason = hub.list_repository(hub_id)
    source = Source(
        typed,
        needs_export=not holds_ir(listing.files),
        config={},
        files=needed_files(listing.files, trust_remote_code=trust_remote_code),
        hub_id=hub_id,
        revision=listing.revision,
        offline_reason=offline_reason,
        trust_remote_code=trust_remote_code,
    )
    if file or (source.needs_export and not weight_files(listing.files) and gguf_models(listing.files)):
        files = hub.choose_gguf(hub_id, file, listing.files)
        return dataclasses.replace(source, needs_export=False, files=files, format="gguf")
    if not source.needs_export:
        folder = fetch(source, [name for name in _MARKERS if name in source.files])
        model, config = check_graph(folder, typed, listing.files)
        kind = ir_kind(model, config, listing.files)
        return dataclasses.replace(source, config=config, kind=kind, ir_weights=weight_format(model))
    if "config.json" not in source.files:
        raise InputError(f"the repository {hub_id} holds neither {MODEL_XML} nor config.json.", MODEL_MAY_BE)
    config = listing.config or _read_json(fetch(source, ["config.json"]) / "config.json", typed)
    return dataclasses.replace(source, config=config, counted_parameters=listing.parameters)


def _read_json(path: Path, typed: str) -> configs.Config:
    try:
        return configs.read_json_object(path)
    except ValueError as error:
        raise InputError(
            f"{path.name} of {typed} {error}.", "Repair it, or fetch the model again."
        ) from error


def _check_weights(source: Source) -> None:
    if not weight_files(source.files):
        raise InputError(
            f"{source.typed} holds no weights: model.safetensors, pytorch_model.bin or their shards.",
            "Give the whole model, as save_pretrained writes it. To time it without, add --random-weights.",
        )
    first = weight_files(source.files)[0]
    single = "model.safetensors" if first.endswith(".safetensors") else "pytorch_model.bin"
    if first == single or not source.folder:
        return
    shards = _read_json(source.folder / f"{single}.index.json", source.typed).get("weight_map")
    if isinstance(shards, dict) and (missing := set(map(str, shards.values())) - source.files.keys()):
        raise InputError(
            f"{source.typed} is incomplete: {min(missing)} is missing.", "Fetch the model again."
        )


def _refuse_mistyped_path(typed: str) -> None:
    """For a MODEL that is not on disk: return only if the Hub should be asked about it."""
    if re.fullmatch(r"[\w.-]{2,}:\d+(/[\w/-]*)?", typed):
        raise InputError(f"{typed} does not exist.", f"For a server, write http://{typed}.")
    path = Path(os.path.expanduser(typed))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    near = nearest_path(path)
    could_be_id = is_hub_id(typed) and not typed.endswith((".xml", ".gguf"))
    hub_id, file = split_file(typed)
    in_local_folder = len(path.parts) > 1 and os.path.isdir(path.parts[0])  # noqa: PTH112
    if could_be_id and not in_local_folder and not (near and _looks_like_model(near)):
        return
    fix = f"Did you mean {near}?" if near else MODEL_MAY_BE
    if could_be_id or (file and is_hub_id(hub_id)):
        fix += f" For the Hub model of that name, write {HUB_PREFIX}{typed}."
    raise InputError(f"{typed} does not exist.", fix)


def _looks_like_model(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in _MARKERS)  # noqa: PTH113


def _locate_server(typed: str) -> Source:
    """Checks the address, and sends nothing to it."""
    if page := _HUB_PAGE.match(typed):
        fix = (
            f"Give the file as {HUB_PREFIX}{page[1]}/{page[2]}"
            if page[2]
            else f"Give the id alone: {page[1]}"
        )
        raise InputError("MODEL is a page of the Hugging Face Hub, not a server.", fix)
    parse_address(typed)
    return Source(typed, needs_export=False, config={}, files={}, format="server")
