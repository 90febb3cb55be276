"""Say what the model in a folder of OpenVINO IR is: its identity, its weights' format and its sizes.

A recipe says how the weights were compressed. ovbench's own exports record it in a manifest file. For other
folders it is read from the note that NNCF, OpenVINO's compression library, leaves in the graph.
"""

import math
from collections import Counter
from pathlib import Path

from ovbench.models import config as configs
from ovbench.models.config import Config
from ovbench.models.disk import hash_files, unreadable
from ovbench.models.heads import graph_head
from ovbench.models.ir import DYNAMIC, Constant, Ir, read_ir
from ovbench.models.ir_checks import SETTINGS_FILES, check_ir, ir_kind
from ovbench.models.paging import loses_positions
from ovbench.models.recipe import read_manifest
from ovbench.models.source import MTP_XML, bin_name, display_name, file_sizes, graph_in, ir_files
from ovbench.schema.model import (
    BYTES_PER_STATE_VALUE,
    LANGUAGE_KINDS,
    SMALL_MATRIX_WEIGHTS,
    CacheLayout,
    Footprint,
    ModelInfo,
    MtpHead,
    Recipe,
)

# The runtime does without these, but reads them where they exist. So they are part of a model's identity.
_OPTIONAL_FILES = (
    "config.json",
    *SETTINGS_FILES,
    "chat_template.jinja",
    "chat_template.json",
    configs.TOOL_TEMPLATE,
    configs.POOLING,
    configs.EXPORTED_POOLING,
    configs.PROMPTS,
    *configs.TRANSFORMER_SETTINGS,
)
_FORMATS_BY_ELEMENT_TYPE = {
    "f32": "fp32",
    "f16": "fp16",
    "bf16": "bf16",
    "f8e4m3": "fp8",
    "f8e5m2": "fp8",
    "f4e2m1": "fp4",
    "nf4": "nf4",
    "u8": "int8",
    "i8": "int8",
    "u6": "int6",
    "u4": "int4",
    "i4": "int4",
    "u3": "int3",
    "u2": "int2",
}
_METHODS_BY_NNCF_KEY = {"awq": "awq", "scale_estimation": "scale", "gptq": "gptq", "lora_correction": "lora"}
# A tensor with no more values than this for each token of the vocabulary is a scale or a bias, not a table.
_MOST_SCALES_PER_TOKEN = 8


def inspect_ir(folder: Path, source: str) -> ModelInfo:
    """Check and identify the model in `folder`, which the user knows as `source`.

    Raise BrokenModelError if it is not whole, or if GenAI cannot run it.
    """
    model, config = check_ir(folder, source)
    manifest = read_manifest(folder)
    head = graph_head(model)
    try:
        names = file_sizes(folder)
        graph_files = ir_files(names, with_tokenizer=not head)
        optional_files = [name for name in _OPTIONAL_FILES if name in names]
        content_hash = hash_files(folder, graph_files + optional_files)
    except OSError as error:
        raise unreadable(error) from error

    if manifest:
        revision = manifest.revision
        recipe = manifest.recipe
        noted_recipe = None
    else:
        revision = None
        recipe = None
        noted_recipe = _recipe_noted_by_nncf(model)

    kind = ir_kind(model, config, names)
    footprint = None
    cache_layout = None
    if kind in LANGUAGE_KINDS:
        footprint = footprint_of(model, config)
        cache_layout = _cache_layout(graph_in(folder), model, config)

    weight_names = {name for name in graph_files if name.endswith("model.bin")}
    mtp_head = None
    if MTP_XML in graph_files:
        mtp_head = _mtp_head(folder / MTP_XML, names[bin_name(MTP_XML)], config)
        weight_names.remove(bin_name(MTP_XML))
    tokenizer = None if head else read_ir(folder / "openvino_tokenizer.xml")
    return ModelInfo(
        source=source,
        name=display_name(source),
        content_hash=content_hash,
        revision=revision,
        architecture=configs.model_type(config),
        kind=kind,
        weights=weight_format(model),
        recipe=recipe,
        compression=noted_recipe,
        size_bytes=sum(names[name] for name in weight_names),
        footprint=footprint,
        cache_layout=cache_layout,
        context_length=configs.context_length(config),
        vocab_size=_logits_width(model) or configs.vocab_size(config),
        exporter_versions=_exporter_versions(model, tokenizer),
        head=head,
        mtp_head=mtp_head,
    )


def _mtp_head(xml: Path, size_bytes: int, config: Config) -> MtpHead:
    graph = read_ir(xml)
    layout = _cache_layout(xml, graph, config)
    return MtpHead(weights=weight_format(graph), size_bytes=size_bytes, cache_layout=layout)


def layer_weights(model: Ir) -> list[Constant]:
    """Return the weight matrices of the model's layers.

    The embedding and the output head are left out, unless they are all that there is: int4 keeps them as
    int8, and in a small model with a large vocabulary they outnumber all the rest.
    """
    constants_by_place = {(constant.offset, constant.size): constant for constant in model.constants}
    matrices = [constant for constant in constants_by_place.values() if _is_weight_matrix(constant)]
    vocab_size = _logits_width(model)
    # An encoder has no logits that give its vocabulary's size, so its embedding is known by its name.
    in_layers = [
        matrix for matrix in matrices if vocab_size not in matrix.shape and "embed" not in matrix.name
    ]
    return in_layers or matrices


def weight_format(model: Ir) -> str | None:
    """Return the format that holds most of the layers' weights, such as "int4", or None if it has none."""
    elements_by_format: Counter[str] = Counter()
    for matrix in layer_weights(model):
        elements_by_format[_FORMATS_BY_ELEMENT_TYPE[matrix.element_type]] += matrix.elements
    if not elements_by_format:
        return None
    commonest_format, _ = elements_by_format.most_common(1)[0]
    return commonest_format


def footprint_of(model: Ir, config: Config) -> Footprint:
    """Work out how many bytes a language model reads for each token, and how many weights its layers have."""
    table_sizes = _vocabulary_table_sizes(model)
    bytes_per_token = model.bin_bytes
    if len(table_sizes) > 1:
        # The embedding, which comes first, is not the output head too, so a token reads only one row of it.
        bytes_per_token -= table_sizes[0]
    # Scales and zero points have a last axis of 1.
    tensors = layer_weights(model)
    matrices = [tensor for tensor in tensors if tensor.shape[-1] > 1]
    scales = [tensor for tensor in tensors if tensor.shape[-1] == 1]
    return Footprint(
        bytes_per_token=bytes_per_token,
        layer_parameters=sum(matrix.elements for matrix in matrices),
        has_experts=configs.has_experts(config),
        group_scales=sum(tensor.elements for tensor in scales),
        small_matrix_bytes=sum(matrix.size for matrix in matrices if matrix.elements < SMALL_MATRIX_WEIGHTS),
    )


def fitting_method(model: Ir) -> str | None:
    """Return how NNCF fitted the weights to a text, by its own note, as in "awq+scale".

    None means plain rounding, or no compression.
    """
    methods = [method for key, method in _METHODS_BY_NNCF_KEY.items() if model.compression.get(key) == "True"]
    return "+".join(methods) or None


def _is_weight_matrix(constant: Constant) -> bool:
    if constant.element_type not in _FORMATS_BY_ELEMENT_TYPE:
        return False
    # Norms and rotary frequencies are vectors, stored with extra axes of length 1.
    long_axes = [length for length in constant.shape if length > 1]
    return len(long_axes) >= 2


def _vocabulary_table_sizes(model: Ir) -> list[int]:
    """List the sizes in bytes of the embedding and the output head, or one size if they are tied."""
    vocab_size = _logits_width(model)
    if vocab_size is None:
        return []
    sizes_by_offset = {}
    for constant in model.constants:
        if vocab_size in constant.shape and constant.elements > _MOST_SCALES_PER_TOKEN * vocab_size:
            sizes_by_offset[constant.offset] = constant.size
    return list(sizes_by_offset.values())


def _cache_layout(xml: Path, model: Ir, config: Config) -> CacheLayout:
    """Work out the size of the model's KV cache and other state, and whether PagedAttention can run it."""
    values_per_token = 0
    values_per_sequence = 0
    head_sizes = []
    for shape in model.states.values():
        fixed_values = math.prod(length for length in shape if length != DYNAMIC)
        # Every state has a dynamic axis for the batch, and keys and values have another for the tokens.
        if shape.count(DYNAMIC) == 2:
            values_per_token += fixed_values
            head_sizes.append(shape[-1])
        elif shape.count(DYNAMIC) == 1:
            values_per_sequence += fixed_values

    precision = None
    options = model.rt_info.get("runtime_options")
    if isinstance(options, dict) and isinstance(options.get("KV_CACHE_PRECISION"), str):
        precision = options["KV_CACHE_PRECISION"]
    return CacheLayout(
        values_per_token=values_per_token,
        head_size=min((size for size in head_sizes if size > 0), default=None),
        precision=precision,
        state_bytes=BYTES_PER_STATE_VALUE * values_per_sequence,
        pageable=not values_per_token or "ScaledDotProductAttention" in model.layer_types,
        needs_prefix_cache=bool(values_per_sequence) and configs.has_mamba_layers(config),
        paging_loses_positions=loses_positions(xml, model),
    )


def _recipe_noted_by_nncf(model: Ir) -> Recipe | None:
    """Read how another tool compressed the model, or return None if NNCF left no note that we understand."""
    note = model.compression
    try:
        # As in "int4_asym".
        weights, symmetry = note["mode"].split("_")
        return Recipe(
            weights=weights,
            symmetric=symmetry == "sym",
            group_size=note["group_size"],
            ratio=note["ratio"],
            compression=fitting_method(model),
        )
    except (KeyError, AttributeError, ValueError):
        return None


def _logits_width(model: Ir) -> int | None:
    """Return the size of the vocabulary by the graph's logits, or None if it has none of a fixed width."""
    shape = model.outputs.get("logits")
    if shape and shape[-1] > 0:
        return shape[-1]
    return None


def _exporter_versions(model: Ir, tokenizer: Ir | None) -> dict[str, str]:
    """Return the versions that the two graphs note of the packages that made them, by package name."""
    optimum_notes = model.rt_info.get("optimum")
    notes = dict(optimum_notes) if isinstance(optimum_notes, dict) else {}
    notes["openvino_version"] = model.rt_info.get("Runtime_version")
    if tokenizer:
        notes["openvino_tokenizers_version"] = tokenizer.rt_info.get("openvino_tokenizers_version")
    versions = {}
    for key, value in sorted(notes.items()):
        if key.endswith("_version") and isinstance(value, str):
            package = key.removesuffix("_version").replace("_", "-")
            versions[package] = value
    return versions
