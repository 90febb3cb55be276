"""Find a LoRA adapter, and check that OpenVINO GenAI would apply it as PEFT does.

GenAI adds scale * B @ A to the layers whose names it finds, and passes over every other tensor and all of
PEFT's settings. An adapter that needs more than that is refused here. `typed` is the adapter's path as the
user gave it, for messages.
"""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from ovbench.host.paths import expand_home
from ovbench.models.disk import hash_files
from ovbench.models.ir import read_ir
from ovbench.models.safetensors import DAMAGED, read_header
from ovbench.models.source import graph_in
from ovbench.schema.case import Adapter
from ovbench.schema.errors import InputError
from ovbench.schema.model import LocalModel
from ovbench.schema.text import excerpt

_PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_CONFIG = "adapter_config.json"
_TENSOR_NAME = re.compile(r"base_model\.model\.(?P<layer>.+)\.lora_[AB]\.weight")
_LONGEST_QUOTE = 120
_NEVER_RESCALED_BY_AWQ = ("q_proj", "k_proj", "v_proj")
_MERGE_INSTEAD = "Merge it into its model with PEFT's merge_and_unload(), and give the saved folder as MODEL."

# Keys of adapter_config.json that may have any value. Any other key has to be unset or to have one of its
# _SUPPORTED_VALUES, so that what a later PEFT adds is refused too.
_SUPPORTED_KEYS = {
    # Read below.
    "r",
    "lora_alpha",
    "use_rslora",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    # Descriptions, and settings of training or loading.
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "task_type",
    "inference_mode",
    "lora_dropout",
    "eva_config",
    "runtime_config",
    "merge_weights",
    # These take effect only together with another key, or with a tensor that is refused anyway.
    "layers_pattern",
    "megatron_core",
    "qalora_group_size",
    "ensure_weight_tying",
    "fan_in_fan_out",
}
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways, such as PiSSA, OLoRA and LoftQ, also change the model's own weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


class _LayerShape(NamedTuple):
    """The sizes of one adapted layer. A is rank by inputs, and B is outputs by rank."""

    inputs: int
    rank: int
    outputs: int


def locate_adapter(typed: str, alpha: float | None) -> tuple[Adapter, Path]:
    """Check the adapter at a path that the user typed, and return its description and its weights' file.

    `alpha` is the scale to apply it with. None means the scale that it was trained with, or 1 if it has no
    adapter_config.json.
    """
    path = expand_home(typed).absolute()
    file = path / _PEFT_WEIGHTS if path.is_dir() else path
    config_file = file.with_name(PEFT_CONFIG)
    try:
        has_config = config_file.is_file()
        config = _read_config(typed, config_file) if has_config else {}
        _check_settings(typed, config)
        layers = _read_layers(typed, file)
        trained_scale = 1.0
        if has_config:
            _check_config_matches_layers(typed, config, layers)
            trained_scale = _trained_scale(config)
    except OSError as error:
        problem = error.strerror
    except (*DAMAGED, ArithmeticError, re.error):
        problem = f"it or its {PEFT_CONFIG} is damaged"
    else:
        if layers:
            name = file.parent.name if file.name == _PEFT_WEIGHTS else file.stem
            content_hash = hash_files(file.parent, [file.name])
            scale = trained_scale if alpha is None else alpha
            return Adapter(source=typed, name=name, content_hash=content_hash, alpha=scale), file
        problem = "it holds no LoRA tensors"
    raise _refusal(typed, problem, f"Give --lora a .safetensors file, or a folder with {_PEFT_WEIGHTS}.")


def _read_config(typed: str, file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise _refusal(typed, f"its {PEFT_CONFIG} is not valid JSON ({error})", "Repair it.") from None


def check_adapter_fits(adapter: Adapter, file: Path, model: LocalModel) -> None:
    """Refuse an adapter with a layer that GenAI would not apply rightly to this exported model."""
    graph = read_ir(graph_in(model.path))
    model_name = model.info.name
    used_awq = graph.compression.get("awq") == "True"
    use_own_model = "Give the model that the adapter was trained on."
    for layer, shape in _read_layers(adapter.source, file).items():
        # GenAI adapts every MatMul whose name contains the layer's name. That must be just the layer's own,
        # whose name has the form PREFIX.LAYER/OPERATION.
        matmuls = [matmul for matmul in graph.matmuls if layer in matmul]
        if len(matmuls) != 1 or f".{layer}/" not in matmuls[0]:
            problem = f"matches no layer of {model_name}, or several"
            raise _layer_refusal(adapter, layer, problem, use_own_model)
        widths = graph.matmuls[matmuls[0]]
        if widths.inputs != shape.inputs or widths.outputs != shape.outputs:
            problem = (
                f"takes {shape.inputs} values to {shape.outputs}, "
                f"but that of {model_name} takes {widths.inputs} to {widths.outputs}"
            )
            raise _layer_refusal(adapter, layer, problem, use_own_model)
        if used_awq and not layer.endswith(_NEVER_RESCALED_BY_AWQ):
            problem = f"may have been rescaled by AWQ in {model_name}, and the adapter would not be"
            raise _layer_refusal(adapter, layer, problem, f"Give an export without AWQ.\n{_MERGE_INSTEAD}")
        if adapter.mode == "fuse" and layer == "lm_head":
            problem = "may share its weights with the embedding, which fusing would change too"
            raise _layer_refusal(adapter, layer, problem, "Choose another lora_mode.")


def _check_settings(typed: str, config: dict[str, Any]) -> None:
    """Refuse a setting of PEFT's that GenAI would ignore."""
    # "peft_type" is checked first. An adapter that is no LoRA has unknown keys too, but its type says more.
    for key in sorted(config.keys(), key=lambda key: key != "peft_type"):
        value = config[key]
        if value and key not in _SUPPORTED_KEYS and value not in _SUPPORTED_VALUES.get(key, ()):
            setting = excerpt(f"{key} = {json.dumps(value, ensure_ascii=False)}", _LONGEST_QUOTE)
            raise _refusal(
                typed, f"OpenVINO GenAI would ignore {setting} in its {PEFT_CONFIG}", _MERGE_INSTEAD
            )


def _read_layers(typed: str, file: Path) -> dict[str, _LayerShape]:
    """Return the shape of each adapted layer by its name. Refuse a cut-off file, and any other tensor."""
    tensors, data_bytes = read_header(file)
    # GenAI would read past the end of a cut-off file.
    if any(tensor["data_offsets"][1] > data_bytes for tensor in tensors.values()):
        raise _refusal(typed, "its file is cut short", "Copy or download it again.")
    layers = {}
    for name in tensors:
        match = _TENSOR_NAME.fullmatch(name)
        if not match:
            raise _refusal(
                typed,
                f'OpenVINO GenAI would ignore its tensor "{excerpt(name, _LONGEST_QUOTE)}"',
                f"It applies only base_model.model.LAYER.lora_A.weight and lora_B.weight.\n{_MERGE_INSTEAD}",
            )
        layer = match["layer"]
        rank, inputs = tensors[f"base_model.model.{layer}.lora_A.weight"]["shape"]
        outputs, _ = tensors[f"base_model.model.{layer}.lora_B.weight"]["shape"]
        layers[layer] = _LayerShape(inputs, rank, outputs)
    return layers


def _trained_scale(config: dict[str, Any]) -> float:
    """Return the factor by which PEFT multiplies B @ A."""
    rank = config["r"]
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return float(config["lora_alpha"] / divisor)


def _check_config_matches_layers(typed: str, config: dict[str, Any], layers: dict[str, _LayerShape]) -> None:
    for layer, shape in layers.items():
        if key := _contradicting_key(config, layer, shape.rank):
            layer_name = excerpt(layer, _LONGEST_QUOTE)
            problem = f'{key} in its {PEFT_CONFIG} does not agree with the tensors of "{layer_name}"'
            raise _refusal(typed, problem, f"Use the {PEFT_CONFIG} that was saved with these tensors.")


def _contradicting_key(config: dict[str, Any], layer: str, rank: int) -> str | None:
    """Return the key of the config that gives this layer another rank or leaves it out, or else None.

    PEFT loads the tensors of just the layers that its settings choose, but GenAI loads all.
    """
    is_targeted = _selects_layer(config.get("target_modules") or [layer], layer)
    is_excluded = _selects_layer(config.get("exclude_modules") or [], layer)
    chosen_blocks = config.get("layers_to_transform")
    if isinstance(chosen_blocks, int):
        chosen_blocks = [chosen_blocks]
    block_number = re.search(r"\.(\d+)\.", layer)
    is_in_other_block = chosen_blocks and block_number and int(block_number[1]) not in chosen_blocks

    if config["r"] != rank:
        return "r"
    if not is_targeted:
        return "target_modules"
    if is_excluded:
        return "exclude_modules"
    if is_in_other_block:
        return "layers_to_transform"
    return None


def _selects_layer(modules: str | list[str], layer: str) -> bool:
    """Match a layer as PEFT does: a string is a regex for its whole name, and a list holds name suffixes."""
    if isinstance(modules, str):
        return modules == "all-linear" or bool(re.fullmatch(modules, layer))
    return any(f".{layer}".endswith(f".{name}") for name in modules)


def _layer_refusal(adapter: Adapter, layer: str, problem: str, fix: str) -> InputError:
    return _refusal(adapter.source, f'its layer "{excerpt(layer, _LONGEST_QUOTE)}" {problem}', fix)


def _refusal(typed: str, problem: str | None, fix: str) -> InputError:
    return InputError(f"cannot use the LoRA adapter {typed}: {problem}.", fix)
