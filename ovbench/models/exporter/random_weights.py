"""A checkpoint of seeded random weights for a config. Only one shard of it is in memory at a time."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from ovbench.models import config as configs
from ovbench.models.source import SMALL_FILES, copy_file, file_sizes

_SHARD_BYTES = 1 << 27
# transformers initializes weights with this for training. With much more, activations would overflow 16 bits,
# and arithmetic on infinities does not take the same time as on ordinary numbers.
_STANDARD_DEVIATION = 0.02


def write_checkpoint(source: Path, folder: Path, *, vision: bool, trust_remote_code: bool) -> None:
    """Make `folder` a checkpoint with the config and tokenizer in `source`, and with random weights.

    Weights that lie in `source` are not read. `vision` asks for a vision-language model.
    """
    folder.mkdir()
    for name in file_sizes(source):
        if name.endswith((*SMALL_FILES, ".py")):
            copy_file(name, source, folder)
    settings = configs.read_json_object(folder / "config.json")
    settings.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    runs_own_code = trust_remote_code and "AutoModelForCausalLM" in settings.get("auto_map", {})
    if vision and not runs_own_code:
        model_class = transformers.AutoModelForImageTextToText
    else:
        model_class = transformers.AutoModelForCausalLM
    # On this device, tensors have shapes but take no memory.
    with torch.device("meta"):
        model = model_class.from_config(config, trust_remote_code=trust_remote_code)
    dtype = getattr(torch, configs.stored_type(settings) or "float32")
    _write_random_shards(model, dtype, folder)


def _write_random_shards(model: Any, dtype: Any, folder: Path) -> None:
    """Write a random tensor for each of the model's parameters, in shards, and the index of those."""
    generator = torch.Generator().manual_seed(0)
    shard: dict[str, Any] = {}
    files_by_tensor: dict[str, str] = {}

    def write_shard() -> None:
        file = f"model-{len(files_by_tensor):05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        files_by_tensor.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, parameter in model.named_parameters():
        # Norms should scale by about 1. Even they are random, since OpenVINO's IR stores equal tensors only
        # once, which would make the model smaller than a real one.
        is_norm = parameter.dim() == 1 and "bias" not in name
        mean = 1.0 if is_norm else 0.0
        shard[name] = torch.empty(parameter.shape, dtype=dtype)
        shard[name].normal_(mean, _STANDARD_DEVIATION, generator=generator)
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            write_shard()
    if shard:
        write_shard()
    index = json.dumps({"metadata": {}, "weight_map": files_by_tensor})
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")
