"""A checkpoint of seeded random weights for a config. Only one shard of it is in memory at a time."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from ovbench.models import config as configs
from ovbench.models.source import SMALL_FILES

_SHARD_BYTES = 1 << 27
# What transformers starts a training with. Much more would overflow 16 bits, and infinities take other time.
_SPREAD = 0.02


def write_checkpoint(source: Path, folder: Path, *, vision: bool, trust_remote_code: bool) -> None:
    """`source` has the config and the tokenizer. Weights that lie there are not read."""
    folder.mkdir()
    for path in source.iterdir():
        if path.is_file() and path.name.endswith((*SMALL_FILES, ".py")):
            shutil.copyfile(path, folder / path.name)
    stated = configs.read_json_object(folder / "config.json")
    stated.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(stated, indent=2), encoding="utf-8")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    own_code = trust_remote_code and "AutoModelForCausalLM" in stated.get("auto_map", {})
    kind = (
        transformers.AutoModelForImageTextToText
        if vision and not own_code
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        model = kind.from_config(config, trust_remote_code=trust_remote_code)
    dtype = getattr(torch, configs.stored_type(stated) or "float32")
    generator, shard, files = torch.Generator().manual_seed(0), dict[str, Any](), dict[str, str]()

    def flush() -> None:
        file = f"model-{len(files):05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, parameter in model.named_parameters():
        # All differ, since IR stores equal tensors once. Norms scale by about 1.
        mean = 1.0 if parameter.dim() == 1 and "bias" not in name else 0.0
        shard[name] = torch.empty(parameter.shape, dtype=dtype).normal_(mean, _SPREAD, generator=generator)
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            flush()
    if shard:
        flush()
    index = json.dumps({"metadata": {}, "weight_map": files})
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")
