"""From the MODEL that the user typed to a model that is ready to load, in two steps.

`locate` is cheap: it finds the model, and gives a `Source` that has passed every check that needs no weights.
`materialize` downloads and exports it. A checkpoint is a Hugging Face model that has yet to be exported to
OpenVINO's format, IR. A recipe says how the export stores its weights.
"""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

from ovbench.models import config as configs
from ovbench.models.disk import require_space
from ovbench.models.find import find_model, read_model_json
from ovbench.models.heads import OLDER_DFLASH_EXPORT, checkpoint_head
from ovbench.models.inspect import inspect_ir
from ovbench.models.ir import read_ir
from ovbench.models.mismatch import graph_difference, manifest_difference
from ovbench.models.recipe import MANIFEST, PRESET, as_options, check_recipe, read_calibration, with_defaults
from ovbench.models.source import MODEL_XML, Source, graph_name, weight_files
from ovbench.models.whisper import check_generation_config
from ovbench.schema.errors import InputError
from ovbench.schema.model import HEAD_NAMES, KIND_NAMES, LANGUAGE_KINDS, Kind, LocalModel, ModelInfo, Recipe
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress

_TOKENIZER_FILES = re.compile(r"tokenizer.*|vocab\..*|.*\.model|.*\.tiktoken")


def locate(
    typed: str,
    *,
    trust_remote_code: bool = False,
    to_run: bool = True,
    random_weights: bool = False,
    any_kind: bool = False,
    to_rerank: bool = False,
    may_be_head: bool = False,
) -> Source:
    """Find the model that the user typed, and refuse all that can be refused without its weights.

    A path on disk wins over a Hub id. Without `to_run`, a GGUF file is taken even if OpenVINO GenAI cannot
    load it. With `random_weights`, a checkpoint needs no weight files. `any_kind` allows embedding, reranking
    and speech models beside language models. With `to_rerank`, a language model that can rank documents is
    taken as a reranker. `may_be_head` allows a draft head, which cannot run alone.
    """
    source = find_model(typed, trust_remote_code, to_run)
    if source.needs_export:
        head = checkpoint_head(source.config)
        kind = "text" if head else _checkpoint_kind(source, any_kind)
        source = dataclasses.replace(source, kind=kind, head=head)
    if source.head and not may_be_head:
        raise InputError(
            f"{typed} is the {HEAD_NAMES[source.head]} of another model, and cannot run alone.",
            "Give that model as MODEL, and this as --draft-model.",
        )
    if to_rerank and source.kind == "text" and configs.can_rerank_as_language_model(source.config):
        source = dataclasses.replace(source, kind="reranking")
    if source.kind not in LANGUAGE_KINDS and (random_weights or not any_kind):
        feature = "--random-weights" if any_kind else "this"
        raise InputError(
            f"{typed} is {KIND_NAMES[source.kind]}, and {feature} is only for language models.",
            "`ovbench run` and `ovbench compare` measure it as it is.",
        )
    if source.needs_export:
        return _checked_checkpoint(source, random_weights)
    return source


def locate_for(
    plan: Plan, typed: str, *, any_kind: bool = False, to_rerank: bool = False, may_be_head: bool = False
) -> Source:
    """Locate a model with the plan's options, and give it the plan's calibration text.

    With `any_kind`, the model is wanted as a reranker if the plan has --documents, or if the caller has
    documents from elsewhere and sets `to_rerank`.
    """
    calibration_text = read_calibration(plan.calibration, plan.encoding) if plan.calibration else None
    source = locate(
        typed,
        trust_remote_code=plan.trust_remote_code,
        random_weights=plan.random_weights,
        any_kind=any_kind,
        to_rerank=any_kind and (to_rerank or bool(plan.documents)),
        may_be_head=may_be_head,
    )
    # Offline, the export may be all that is left of the model. Its files are checked when it is opened.
    if source.kind == "embedding" and not source.offline_reason:
        from ovbench.models.embedder import read_embedder_settings

        settings_files = source.files.keys() & {*configs.EMBEDDER_FILES, configs.EXPORTED_POOLING}
        # This refuses settings that GenAI cannot follow.
        read_embedder_settings(fetch(source, settings_files), typed)
    return dataclasses.replace(source, calibration=calibration_text)


def check_request(source: Source, recipe: Recipe | None) -> None:
    """Refuse a recipe that makes no sense, or that a ready-made model does not match. No weights are read."""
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
    difference = manifest_difference(folder, recipe)
    # What a preset does to the graph depends on the model, so only the manifest tells.
    if recipe.compression != PRESET:
        difference = graph_difference(read_ir(folder / graph), recipe) or difference
    if difference:
        raise InputError(
            f"{source.typed} is already exported, {difference}, so it cannot run as {as_options(recipe)}.",
            "Drop those options to use it as it is, or give the original Hugging Face model.",
        )


def materialize(source: Source, recipe: Recipe | None, progress: Progress) -> LocalModel:
    """Download and export a model as needed, and return it ready to load.

    Without a recipe, a checkpoint is exported as int8 and any other model is used as it is.
    """
    check_request(source, recipe)
    if source.offline_reason:
        revision = str(source.revision)[:7]
        progress.note(f"{source.offline_reason}; using the cached revision {revision} of {source.hub_id}")
    if source.needs_export:
        model = _cached_or_new_export(source, recipe or Recipe(), progress)
    elif source.format == "server":
        model = served_model(source)
    else:
        model = _open_ir_or_gguf(source, progress)
    if source.hub_id:
        from ovbench.models import hub

        hub.keep_for_offline(source)
    return completed_by_source(model, source)


def completed_by_source(model: LocalModel, source: Source) -> LocalModel:
    """Add to a model's description what only its source tells, such as the size of its activations."""
    if source.kind in ("embedding", "reranking"):
        return _as_retrieval_model(model, source)
    layout = model.info.cache_layout
    activations = source.activations(has_fused_attention=layout is None or layout.pageable)
    return LocalModel(model.place, model.info.model_copy(update={"activations": activations}))


def fetch(source: Source, names: Iterable[str], progress: Progress | None = None) -> Path:
    """Return the folder that holds these files of a model, after downloading those that it lacks."""
    if source.folder:
        return source.folder
    from ovbench.models import hub

    return hub.download(source, names, progress or Progress())


def served_model(source: Source) -> LocalModel:
    """Describe a server's model by its address alone, without asking the server."""
    return LocalModel(source.typed, ModelInfo(source=source.typed, name=source.name, format="server"))


def _checkpoint_kind(source: Source, any_kind: bool) -> Kind:
    """Tell whether a checkpoint is a language model, an embedding model or another kind."""
    # Only a pooling file marks a masked-LM encoder as an embedder. transformers does not download that file,
    # so the cached copy that is used offline may lack it.
    if any_kind and source.offline_reason and configs.is_masked_encoder(source.config):
        return "embedding"
    return configs.model_kind(source.config, source.files)


def _checked_checkpoint(source: Source, random_weights: bool) -> Source:
    """Refuse a checkpoint that cannot be exported, and return it with only the files that are needed."""
    config = source.config
    files = source.files
    if source.head == "dflash":
        raise InputError(
            f"{source.typed} is a DFlash head, and OpenVINO GenAI 2026.4 cannot run what the installed "
            "optimum-intel makes of one.",
            OLDER_DFLASH_EXPORT,
        )
    if random_weights and source.head:
        raise InputError(
            f"{source.typed} is a draft head, and one with random weights would draft nothing of use.",
            "Leave out --random-weights.",
        )
    if random_weights:
        config = {key: value for key, value in config.items() if key != "quantization_config"}
        files = _without_weights(files)
    configs.check_exportable(
        config,
        source.typed,
        trust_remote_code=source.trust_remote_code,
        is_language=source.kind in LANGUAGE_KINDS,
    )
    if not random_weights:
        _check_weight_files(source)
    # Offline, the export may be all that is left of the model. It is checked when it is opened.
    if source.kind == "speech" and not source.offline_reason:
        folder = fetch(source, files.keys() & {"generation_config.json"})
        check_generation_config(folder, source.typed)
    # Given no vocabulary, transformers builds an empty tokenizer without complaint.
    other_names = files.keys() - {"tokenizer_config.json"}
    has_tokenizer = any(_TOKENIZER_FILES.fullmatch(name) for name in other_names)
    if not has_tokenizer and not source.head:
        raise InputError(
            f"{source.typed} holds no tokenizer, such as tokenizer.json.",
            "Save the model's tokenizer into the same folder, with tokenizer.save_pretrained.",
        )
    return dataclasses.replace(source, files=files)


def _without_weights(sizes: dict[str, int]) -> dict[str, int]:
    """Leave the weights and the index of their shards out of a checkpoint's files."""
    weights = weight_files(sizes)
    return {name: size for name, size in sizes.items() if name not in weights and ".index." not in name}


def _check_weight_files(source: Source) -> None:
    """Refuse a checkpoint without weights, or a local one that lacks a shard which its index lists."""
    weights = weight_files(source.files)
    if not weights:
        raise InputError(
            f"{source.typed} holds no weights: model.safetensors, pytorch_model.bin or their shards.",
            "Give the whole model, as save_pretrained writes it. To time it without, add --random-weights.",
        )
    unsharded_name = "model.safetensors" if weights[0].endswith(".safetensors") else "pytorch_model.bin"
    if weights[0] == unsharded_name or not source.folder:
        return
    index = read_model_json(source.folder / f"{unsharded_name}.index.json", source.typed)
    shards_by_tensor = index.get("weight_map")
    if not isinstance(shards_by_tensor, dict):
        return
    shards = {str(shard) for shard in shards_by_tensor.values()}
    if missing := shards - source.files.keys():
        raise InputError(
            f"{source.typed} is incomplete: {min(missing)} is missing.", "Fetch the model again."
        )


def _cached_or_new_export(source: Source, recipe: Recipe, progress: Progress) -> LocalModel:
    """Return the cache's export of a checkpoint with this recipe, and make it first if there is none."""
    from ovbench.models import cache

    if source.reranks_as_language_model:
        # It is exported like any language model. `_as_retrieval_model` makes it a reranker afterwards.
        source = dataclasses.replace(source, kind="text")
    progress.status(f"checking {source.name}")
    request = cache.request_id(source, recipe)
    model = cache.find_export(source, request, progress)
    if not model and recipe.group_size:
        model = _export_with_same_group_size(source, recipe)
    if model:
        cache.remove_abandoned()
        return model
    from ovbench.models.export import export

    return export(source, recipe, request, progress)


def _export_with_same_group_size(source: Source, recipe: Recipe) -> LocalModel | None:
    """Find a cached export whose group size was left to the exporter, and came out as this recipe's."""
    from ovbench.models import cache

    request = cache.request_id(source, recipe.model_copy(update={"group_size": None}))
    model = cache.find_export(source, request, Progress())
    if model and model.info.recipe and with_defaults(model.info.recipe) == with_defaults(recipe):
        return model
    return None


def _open_ir_or_gguf(source: Source, progress: Progress) -> LocalModel:
    """Download a model that needs no export, if it is on the Hub, and check and identify it."""
    folder = source.folder
    if folder is None:
        from ovbench.models import hub

        require_space(hub.download_need(source))
        folder = hub.download(source, source.files, progress)
    progress.status(f"checking {source.name}")
    if source.format == "gguf":
        from ovbench.models.gguf.model import inspect_gguf, read_gguf, require_loadable

        first_part = next(iter(source.files))
        model = read_gguf(folder / first_part, source.typed)
        require_loadable(model, source.typed)
        return LocalModel(model.path, inspect_gguf(model, source.typed, source.revision))
    info = inspect_ir(folder, source.typed)
    revision = source.revision or info.revision
    return LocalModel(folder, info.model_copy(update={"revision": revision}))


def _as_retrieval_model(model: LocalModel, source: Source) -> LocalModel:
    """Add to an embedding model or a reranker an estimate of its activations, which take memory in a call.

    A language model that is to rank documents gets the kind of a reranker here.
    """
    layer_types = read_ir(model.path / MODEL_XML).layer_types
    activations = source.activations(has_fused_attention="ScaledDotProductAttention" in layer_types)
    info = model.info.model_copy(update={"kind": source.kind, "activations": activations})
    return LocalModel(model.place, info)
