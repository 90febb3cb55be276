"""Convert the checkpoint of an EAGLE-3 head to IR.

optimum-intel has a class for these heads, but its `main_export` loads that as remote code. That would need
--trust-remote-code, and every package that the class's file mentions. So the head is loaded here.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from optimum.exporters.openvino import export_from_model
from optimum.exporters.openvino.model_patcher import LlamaEagle3ForCausalLM
from optimum.intel import OVConfig
from transformers import LlamaConfig

from ovbench.models.checkpoint import load_whole
from ovbench.models.export import Job

# OpenVINO GenAI gives the head the main model's embedding, so most checkpoints leave it out. The table from
# the model's tokens to the head's is only for training.
_UNUSED_TENSORS = ("embed_tokens.weight", "t2d")


class _EagleHead(LlamaEagle3ForCausalLM):  # type: ignore[misc]
    """optimum-intel tells a model's library by the module of its class, and cannot place one of its own."""


def eagle_config(source: Path) -> Any:
    """Load a head's config, with the architecture by which optimum-intel knows it."""
    config = LlamaConfig.from_pretrained(source)
    config.architectures = ["LlamaForCausalLMEagle3"]
    config.tie_word_embeddings = False
    return config


def convert_eagle_head(job: Job, config: Any, task: str, dtype: str, folder: Path) -> None:
    """Write the job's head into `folder`. `dtype` is that of optimum-intel's OVConfig."""
    load = functools.partial(_EagleHead.from_pretrained, job.source)
    head = load_whole(load, job.typed, job.kind, may_lack=_UNUSED_TENSORS, config=config, dtype=torch.float32)
    export_from_model(head, folder, task=task, ov_config=OVConfig(dtype=dtype), stateful=True)
