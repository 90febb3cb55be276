"""A real model that is small enough to export and run in seconds. Its output is nonsense."""

from pathlib import Path

from filelock import FileLock

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cached_tiny_llama(cache: Path) -> Path:
    """It lies in the cache because a folder's path is part of its export's key."""
    folder = cache / "sources" / "tiny-llama"
    with FileLock(cache / "tiny-llama.lock"):
        return folder if (folder / "tokenizer.json").exists() else tiny_llama(folder)


def tiny_llama(folder: Path, seed: int = 0) -> Path:
    """Write a seeded two-layer Llama with SmolLM2's tokenizer and chat template, as a Hugging Face folder.

    Like SmolLM2 it is stored as bf16, and 64 divides its layers' widths but 128 does not.
    """
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(seed)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
