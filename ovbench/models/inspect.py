"""Check that an IR folder is a whole model that GenAI can run, and say what it is."""

import contextlib
import math
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from ovbench.models import config as configs
from ovbench.models.config import Config
from ovbench.models.disk import hash_files, is_lfs_pointer, unreadable
from ovbench.models.ir import Constant, Ir, read_ir
from ovbench.models.paging import loses_positions
from ovbench.models.recipe import as_options, read_manifest
from ovbench.models.source import (
    MODEL_XML,
    SPEECH_XML,
    VISION_XML,
    display_name,
    file_sizes,
    graph_in,
    graph_name,
    ir_files,
    is_hub_id,
)
from ovbench.models.whisper import check_generation_config
from ovbench.schema.errors import BrokenModelError, StatelessModelError
from ovbench.schema.model import LANGUAGE_KINDS, CacheLayout, Footprint, Kind, ModelInfo, Recipe

# The runtime does without these, but reads them where they exist.
_JSON_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
_OPTIONAL_FILES = (
    *_JSON_FILES,
    "chat_template.jinja",
    "chat_template.json",
    configs.POOLING,
    configs.EXPORTED_POOLING,
    configs.PROMPTS,
    *configs.TRANSFORMER_SETTINGS,
)
_FORMATS = {"f32": "fp32", "f16": "fp16", "f8e4m3": "fp8", "f8e5m2": "fp8", "f4e2m1": "fp4"}
_FORMATS |= {"bf16": "bf16", "nf4": "nf4", "u2": "int2", "u3": "int3", "u6": "int6"}
_FORMATS |= {"u8": "int8", "i8": "int8", "u4": "int4", "i4": "int4"}


def inspect_ir(folder: Path, source: str) -> ModelInfo:
    """Identify the model in `folder`, which the user knows as `source`. Raises BrokenModelError."""
    model, config = check_ir(folder, source)
    manifest = read_manifest(folder)
    try:
        files = ir_files(names := file_sizes(folder))
        content_hash = hash_files(folder, [*files, *(name for name in _OPTIONAL_FILES if name in names)])
    except OSError as error:
        raise unreadable(error) from error
    return ModelInfo(
        source=source,
        name=display_name(source),
        content_hash=content_hash,
        revision=manifest.revision if manifest else None,
        architecture=configs.model_type(config),
        kind=(kind := ir_kind(model, config, names)),
        weights=weight_format(model),
        recipe=manifest.recipe if manifest else None,
        compression=None if manifest else _compression(model),
        size_bytes=sum((folder / name).stat().st_size for name in files if name.endswith("model.bin")),
        footprint=footprint_of(model, config) if kind in LANGUAGE_KINDS else None,
        cache_layout=_cache_layout(folder, model, config) if kind in LANGUAGE_KINDS else None,
        context_length=configs.context_length(config),
        vocab_size=_logits_width(model) or configs.vocab_size(config),
        exporter_versions=_exporter_versions(model, read_ir(folder / "openvino_tokenizer.xml")),
    )


def check_ir(folder: Path, source: str) -> tuple[Ir, Config]:
    """The checks of `inspect_ir` alone, which read no weights."""
    try:
        sizes = file_sizes(folder)
        model, config = check_graph(folder, source, sizes)
        for xml in ir_files(sizes)[::2]:
            name = xml.removesuffix("xml") + "bin"
            needed = _read(folder, source, xml).bin_bytes
            if sizes[name] < needed:
                raise _incomplete(folder, source, name, f"is cut short: {sizes[name]:,} of {needed:,} bytes")
        for name in _JSON_FILES[1:]:
            _read_config(folder, source, name)
        if SPEECH_XML in sizes:
            check_generation_config(folder, source)
    except OSError as error:
        raise unreadable(error) from error
    return model, config


def check_graph(folder: Path, source: str, names: Collection[str]) -> tuple[Ir, Config]:
    """The checks that need only the model's XML, its config and the names of the other files."""
    if (graph := graph_name(names)) not in names:
        beside = {"openvino_text_embeddings_model.xml": VISION_XML, "openvino_encoder_model.xml": SPEECH_XML}
        raise _incomplete(
            folder, source, next((beside[one] for one in beside if one in names), graph), "is missing"
        )
    config = _read_config(folder, source, "config.json")
    if graph == SPEECH_XML and configs.model_kind(config, names) != "speech":
        raise _not_a_language_model(source, "it is an encoder-decoder model, which LLMPipeline cannot run")
    model = _read(folder, source, graph)
    if ir_kind(model, config, names) in LANGUAGE_KINDS:
        _check_language_model(folder, source, graph, model, config)
    elif graph == SPEECH_XML and "ReadValue" not in model.layer_types:
        raise StatelessModelError(
            f"{graph} in {source} is stateless: it keeps no KV cache inside, as OpenVINO GenAI needs. "
            "optimum-cli makes such a model with --disable-stateful or a task without -with-past.",
            _export_again(folder, source),
        )
    for name in ir_files(names):
        if name not in names:
            raise _incomplete(folder, source, name, "is missing")
    return model, config


def ir_kind(model: Ir, config: Config, names: Collection[str]) -> Kind:
    kind = configs.model_kind(config, names, model.outputs)
    return kind if kind not in LANGUAGE_KINDS else "vision" if graph_name(names) == VISION_XML else "text"


def _check_language_model(folder: Path, source: str, graph: str, model: Ir, config: Config) -> None:
    takes = "input_ids" if graph == MODEL_XML else "inputs_embeds"
    if takes not in model.inputs or "logits" not in model.outputs:
        raise _not_a_language_model(source, f"{graph} does not turn {takes} into logits")
    if "ReadValue" not in model.layer_types:
        if reason := configs.why_not_a_decoder(config):
            raise _not_a_language_model(source, f"it is {reason}")
        raise StatelessModelError(
            f"{graph} in {source} is stateless: it keeps no KV cache inside, as OpenVINO GenAI needs. "
            "optimum-cli makes such a model with --disable-stateful or --task text-generation.",
            _export_again(folder, source),
        )


def layer_weights(model: Ir) -> list[Constant]:
    """The matrices of the model's layers.

    The embedding and the output head are left out: int4 keeps them as int8, and in a small model with a
    large vocabulary they outnumber all the rest.
    """
    stored_once = {(constant.offset, constant.size): constant for constant in model.constants}.values()
    # Norms and rotary frequencies are vectors, stored with extra axes of length 1.
    matrices = [c for c in stored_once if c.element_type in _FORMATS and sum(n > 1 for n in c.shape) >= 2]
    vocabulary = _logits_width(model)
    # An encoder has no logits to tell its vocabulary by.
    return [one for one in matrices if vocabulary not in one.shape and "embed" not in one.name] or matrices


def weight_format(model: Ir) -> str | None:
    elements: Counter[str] = Counter()
    for matrix in layer_weights(model):
        elements[_FORMATS[matrix.element_type]] += matrix.elements
    return elements.most_common(1)[0][0] if elements else None


def footprint_of(model: Ir, config: Config) -> Footprint:
    vocabulary = _logits_width(model)
    tables = {
        c.offset: c.size
        for c in model.constants
        if vocabulary in c.shape and c.elements > 8 * (vocabulary or 0)
    }
    # Of two tables the first is the embedding, and a token reads one row of it.
    looked_up = next(iter(tables.values())) if len(tables) > 1 else 0
    return Footprint(
        bytes_per_token=model.bin_bytes - looked_up,
        # Scales and zero points have a last axis of 1.
        layer_parameters=sum(matrix.elements for matrix in layer_weights(model) if matrix.shape[-1] > 1),
        has_experts=configs.has_experts(config),
    )


def _cache_layout(folder: Path, model: Ir, config: Config) -> CacheLayout:
    # Every state has an open axis for the batch, and keys and values have another for the tokens.
    per_token, per_sequence = (
        sum(abs(math.prod(shape)) for shape in model.states.values() if shape.count(-1) == open_axes)
        for open_axes in (2, 1)
    )
    options = model.rt_info.get("runtime_options")
    precision = options.get("KV_CACHE_PRECISION") if isinstance(options, dict) else None
    return CacheLayout(
        values_per_token=per_token,
        precision=precision if isinstance(precision, str) else None,
        state_bytes=4 * per_sequence,
        pageable=not per_token or "ScaledDotProductAttention" in model.layer_types,
        needs_prefix_cache=bool(per_sequence) and configs.has_mamba_layers(config),
        paging_loses_positions=loses_positions(graph_in(folder), model),
    )


def fitting_method(model: Ir) -> str | None:
    """By NNCF's note. None is plain rounding."""
    words = {"awq": "awq", "scale_estimation": "scale", "gptq": "gptq", "lora_correction": "lora"}
    return "+".join(word for key, word in words.items() if model.compression.get(key) == "True") or None


def _compression(model: Ir) -> Recipe | None:
    noted = model.compression
    try:
        weights, kind = noted["mode"].split("_")
        return Recipe(
            weights=weights,
            symmetric=kind == "sym",
            group_size=noted["group_size"],
            ratio=noted["ratio"],
            compression=fitting_method(model),
        )
    except (KeyError, AttributeError, ValueError):
        return None


def _logits_width(model: Ir) -> int | None:
    shape = model.outputs.get("logits")
    return shape[-1] if shape and shape[-1] > 0 else None


def _exporter_versions(model: Ir, tokenizer: Ir) -> dict[str, str]:
    optimum = model.rt_info.get("optimum")
    found = dict(optimum) if isinstance(optimum, dict) else {}
    found["openvino_version"] = model.rt_info.get("Runtime_version")
    found["openvino_tokenizers_version"] = tokenizer.rt_info.get("openvino_tokenizers_version")
    return {
        key.removesuffix("_version").replace("_", "-"): value
        for key, value in sorted(found.items())
        if key.endswith("_version") and isinstance(value, str)
    }


def _read(folder: Path, source: str, name: str) -> Ir:
    try:
        return read_ir(folder / name)
    except ValueError as error:
        empty = (folder / name).stat().st_size == 0
        fault = "is empty" if empty else f"is cut short or damaged ({error})"
        raise _incomplete(folder, source, name, fault) from error


def _read_config(folder: Path, source: str, name: str) -> Config:
    try:
        return configs.read_json_object(folder / name)
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise _incomplete(folder, source, name, str(error)) from error


def _incomplete(folder: Path, source: str, name: str, fault: str) -> BrokenModelError:
    fix = _export_again(folder, source)
    if is_lfs_pointer(folder / name):
        fault, fix = "is a Git LFS pointer, not the file itself", "Run `git lfs pull` in that folder."
    return BrokenModelError(f"{source} is an incomplete export: {name} {fault}.", fix)


def _not_a_language_model(source: str, reason: str) -> BrokenModelError:
    return BrokenModelError(f"{source} is not a text-generation model: {reason}.", configs.USE_A_DECODER)


def _export_again(folder: Path, source: str) -> str:
    manifest = read_manifest(folder)
    original = manifest.hub_id if manifest else None
    with contextlib.suppress(OSError, ValueError):
        # transformers 4 wrote the id that a model was loaded from into its config.
        named = configs.read_json_object(folder / "config.json").get("_name_or_path")
        if original is None and isinstance(named, str) and "/" in named and is_hub_id(named):
            original = named
    options = as_options(manifest.recipe) if manifest else "--weights int8"
    if original and original != source:
        return f"Export it again: ovbench export {original} {options}"
    return f"Export it again, with the original's Hub id or folder as MODEL: ovbench export MODEL {options}"
