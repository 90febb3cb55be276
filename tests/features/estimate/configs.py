"""Configs with the sizes of real models, and folders that hold nothing more than an estimate needs."""

import json

from ovbench.models.source import Source

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


def source_of(config):
    return Source("model", needs_export=True, config=config, files={})


def config_folder(folder, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_8B | changes), encoding="utf-8")
    (folder / "tokenizer.json").write_text("{}", encoding="utf-8")
    return folder
