"""Find a LoRA adapter, and check that OpenVINO GenAI would apply it as PEFT does.

GenAI adds scale * B @ A to the layers whose names it finds, and passes over every other tensor and all of
PEFT's settings. An adapter that needs more than that is refused here.
"""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

from ovbench.models.disk import hash_files
from ovbench.models.ir import read_ir
from ovbench.models.safetensors import DAMAGED, read_header
from ovbench.models.source import graph_in
from ovbench.schema.case import Adapter
from ovbench.schema.errors import InputError
from ovbench.schema.model import LocalModel
from ovbench.schema.text import excerpt

_PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_NEVER_RESCALED_BY_AWQ = ("q_proj", "k_proj", "v_proj")
_MERGE = "Merge it into its model with PEFT's merge_and_unload(), and give the saved folder as MODEL."

# Any other key has to be unset, so that what a later PEFT adds is refused too.
_SUPPORTED_KEYS = {
    # Read below.
    *("r", "lora_alpha", "use_rslora", "target_modules", "exclude_modules", "layers_to_transform"),
    # Descriptions, and settings of training or loading.
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "eva_config", "runtime_config", "merge_weights"),
    # These change nothing without another key, or without a tensor that is refused.
    *("layers_pattern", "megatron_core", "qalora_group_size", "ensure_weight_tying", "fan_in_fan_out"),
}
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways, such as PiSSA, OLoRA and LoftQ, also change the model's own weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}

Layers = dict[str, tuple[int, int, int]]
"""The inputs, rank and outputs of each adapted layer, by its name."""


def locate_adapter(typed: str, alpha: float | None) -> tuple[Adapter, Path]:
    path = Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111
    file = path / _PEFT_WEIGHTS if path.is_dir() else path
    config_file = file.with_name(PEFT_CONFIG)
    try:
        config = json.loads(config_file.read_bytes()) if config_file.is_file() else {}
        _check_settings(typed, config)
        layers = _read_layers(typed, file)
        scale = _trained_scale(typed, config, layers) if config_file.is_file() else 1.0
    except OSError as error:
        problem = error.strerror
    except (*DAMAGED, ArithmeticError, re.error):
        problem = f"it or its {PEFT_CONFIG} is damaged"
    else:
        if layers:
            name = file.parent.name if file.name == _PEFT_WEIGHTS else file.stem
            content_hash = hash_files(file.parent, [file.name])
            alpha = scale if alpha is None else alpha
            return Adapter(source=typed, name=name, content_hash=content_hash, alpha=alpha), file
        problem = "it holds no LoRA tensors"
    raise _refusal(typed, problem, f"Give --lora a .safetensors file, or a folder with {_PEFT_WEIGHTS}.")


def check_adapter_fits(adapter: Adapter, file: Path, model: LocalModel) -> None:
    ir, name = read_ir(graph_in(model.path)), model.info.name
    awq = ir.compression.get("awq") == "True"
    for layer, (inputs, _, outputs) in _read_layers(adapter.source, file).items():
        # GenAI adapts every MatMul whose name holds the layer's.
        found = [matmul for matmul in ir.matmuls if layer in matmul]
        fix = "Give the model that the adapter was trained on."
        if len(found) != 1 or f".{layer}/" not in found[0]:
            problem = f"matches no layer of {name}, or several"
        elif (sizes := ir.matmuls[found[0]]) != (inputs, outputs):
            problem = f"takes {inputs} values to {outputs}, but that of {name} takes {sizes[0]} to {sizes[1]}"
        elif awq and not layer.endswith(_NEVER_RESCALED_BY_AWQ):
            problem = f"may have been rescaled by AWQ in {name}, and the adapter would not be"
            fix = f"Give an export without AWQ.\n{_MERGE}"
        elif adapter.mode == "fuse" and layer == "lm_head":
            problem = "may share its weights with the embedding, which fusing would change too"
            fix = "Choose another lora_mode."
        else:
            continue
        raise _refusal(adapter.source, f'its layer "{excerpt(layer, 120)}" {problem}', fix)


def _check_settings(typed: str, config: dict[str, Any]) -> None:
    # Another peft_type has other keys, and is the better reason.
    for key, value in sorted(config.items(), key=lambda setting: setting[0] != "peft_type"):
        if value and key not in _SUPPORTED_KEYS and value not in _SUPPORTED_VALUES.get(key, ()):
            setting = excerpt(f"{key} = {json.dumps(value, ensure_ascii=False)}", 120)
            raise _refusal(typed, f"OpenVINO GenAI would ignore {setting} in its {PEFT_CONFIG}", _MERGE)


def _read_layers(typed: str, file: Path) -> Layers:
    tensors, data_bytes = read_header(file)
    # GenAI would read on past the end.
    if any(tensor["data_offsets"][1] > data_bytes for tensor in tensors.values()):
        raise _refusal(typed, "its file is cut short", "Copy or download it again.")
    layers = {}
    for name in tensors:
        if not (match := _TENSOR.fullmatch(name)):
            raise _refusal(
                typed,
                f'OpenVINO GenAI would ignore its tensor "{excerpt(name, 120)}"',
                f"It applies only base_model.model.LAYER.lora_A.weight and lora_B.weight.\n{_MERGE}",
            )
        (rank, inputs), (outputs, _) = (
            tensors[f"base_model.model.{match[1]}.lora_{part}.weight"]["shape"] for part in "AB"
        )
        layers[match[1]] = (inputs, rank, outputs)
    return layers


def _trained_scale(typed: str, config: dict[str, Any], layers: Layers) -> float:
    for layer, (_, rank, _) in layers.items():
        if key := _contradicting_key(config, layer, rank):
            problem = f'{key} in its {PEFT_CONFIG} does not agree with the tensors of "{excerpt(layer, 120)}"'
            raise _refusal(typed, problem, f"Use the {PEFT_CONFIG} that was saved with these tensors.")
    return float(config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]))


def _contradicting_key(config: dict[str, Any], layer: str, rank: int) -> str | None:
    """PEFT loads the tensors of just the layers that its settings choose, but GenAI loads all."""

    def names_it(names: str | list[str]) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, layer))
        return any(f".{layer}".endswith(f".{name}") for name in names)

    blocks = config.get("layers_to_transform")
    blocks = [blocks] if isinstance(blocks, int) else blocks
    block = re.search(r"\.(\d+)\.", layer)
    contradictions = {
        "r": config["r"] != rank,
        "target_modules": not names_it(config.get("target_modules") or [layer]),
        "exclude_modules": names_it(config.get("exclude_modules") or []),
        "layers_to_transform": blocks and block and int(block[1]) not in blocks,
    }
    return next((key for key, contradicts in contradictions.items() if contradicts), None)


def _refusal(typed: str, problem: str | None, fix: str) -> InputError:
    return InputError(f"cannot use the LoRA adapter {typed}: {problem}.", fix)
