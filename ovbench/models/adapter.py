"""LoRA adapters."""

import json
import math
import os
from pathlib import Path

from ovbench.models.disk import hash_files
from ovbench.schema.case import Adapter
from ovbench.schema.errors import InputError

_PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_LONGEST_HEADER_BYTES = 100_000_000


def locate_adapter(typed: str, alpha: float | None) -> tuple[Adapter, Path]:
    path = Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111
    file = path / _PEFT_WEIGHTS if path.is_dir() else path
    try:
        with file.open("rb") as stream:
            header = stream.read(min(int.from_bytes(stream.read(8), "little"), _LONGEST_HEADER_BYTES))
        has_lora_tensors = any("lora" in name.lower() for name in json.loads(header))
        alpha = _trained_scale(file.with_name(PEFT_CONFIG)) if alpha is None else alpha
    except OSError as error:
        problem = error.strerror
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError):
        problem = f"it or its {PEFT_CONFIG} is damaged"
    else:
        if has_lora_tensors:
            name = file.parent.name if file.name == _PEFT_WEIGHTS else file.stem
            return Adapter(
                source=typed, name=name, content_hash=hash_files(file.parent, [file.name]), alpha=alpha
            ), file
        problem = "it holds no LoRA tensors"
    raise InputError(
        f"cannot use the LoRA adapter {typed}: {problem}.",
        f"Give --lora a .safetensors file, or a folder with {_PEFT_WEIGHTS}.",
    )


def _trained_scale(config_file: Path) -> float:
    """GenAI reads only the tensors, so the scale that PEFT trained with has to be passed to it."""
    if not config_file.is_file():
        return 1.0
    config = json.loads(config_file.read_bytes())
    return float(config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]))
