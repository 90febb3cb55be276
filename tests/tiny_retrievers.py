"""Seeded two-layer Qwen3 rerankers and an embedder, with SmolLM2's tokenizer, which has Qwen's markers."""

import json

from filelock import FileLock

from tests.tiny_models import SMOL

ORIGINAL, CLASSIFIER, EMBEDDER = "Qwen3ForCausalLM", "Qwen3ForSequenceClassification", "Qwen3Model"


def modules(*names):
    """The content of a modules.json."""
    return [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{name}" if index else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for index, name in enumerate(names)
    ]


def write_json_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


def cached_tiny_qwen3(cache, architecture):
    """It lies in the cache because a folder's path is part of its export's key."""
    folder = cache / "sources" / f"tiny-{architecture}"
    with FileLock(cache / f"tiny-{architecture}.lock"):
        if not (folder / "tokenizer.json").exists():
            tiny_qwen3(folder, architecture)
    return folder


def tiny_qwen3(folder, architecture):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, pad_token="<|endoftext|>")
    config = transformers.Qwen3Config(
        hidden_size=64,
        intermediate_size=192,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        num_hidden_layers=2,
        vocab_size=len(tokenizer),
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        pad_token_id=tokenizer.pad_token_id,
        # Large weights, so that every token of the input shows in the output.
        initializer_range=0.2,
    )
    if architecture == CLASSIFIER:
        config.num_labels = 1
    torch.manual_seed(0)
    getattr(transformers, architecture)(config).save_pretrained(folder)
    if architecture == EMBEDDER:
        prompts = {"query": "Find This: ", "document": ""}
        files = {
            "modules.json": modules("Transformer", "Pooling", "Normalize"),
            "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode_lasttoken": True},
            "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True},
            "config_sentence_transformers.json": {"prompts": prompts, "default_prompt_name": "query"},
        }
        write_json_files(folder, files)
        tokenizer.padding_side = "left"
    tokenizer.save_pretrained(folder)
