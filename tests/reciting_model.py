"""A real model that thinks by rote: each token names the next, so its whole output is known."""

from itertools import pairwise
from pathlib import Path

from filelock import FileLock

from tests.tiny_models import SMOL

THOUGHT_IDS = range(30000, 30150)
"""A thought that is longer than the usual limit of 128 tokens, and has no token of the other chains."""
THINKING_TOKENS = len(THOUGHT_IDS) + 3
"""With the two tags, and the blank line after them."""
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_WIDTH = 192


def cached_reciter(cache: Path) -> Path:
    folder = cache / "sources" / "reciter"
    with FileLock(cache / "reciter.lock"):
        return folder if (folder / "tokenizer.json").exists() else _write_reciter(folder)


def _write_reciter(folder: Path) -> Path:
    """After its template it thinks in tags. A raw " alpha" gives special tokens, and " beta" a loop."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(["<|channel>", "<channel|>", "[THINK]"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE

    def ids(*texts):
        encoded = [tokenizer.encode(text) for text in texts]
        assert all(len(token) == 1 for token in encoded)
        return [token for (token,) in encoded]

    chains = [
        [*ids("\n", "<think>"), *THOUGHT_IDS, *ids("</think>", "\n\n", "Paris", "<|im_end|>", " la", " la")],
        ids(" alpha", "<|channel>", "thought", " red", "<channel|>", "Rome", "<|im_end|>"),
        ids(" beta", "[THINK]", " tick", " talk", " tick"),
    ]
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=_WIDTH,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config).requires_grad_(False)
    # The layer then adds nothing, so a token's embedding reaches the output head as it is.
    (layer,) = model.model.layers
    layer.self_attn.o_proj.weight.zero_()
    layer.mlp.down_proj.weight.zero_()
    steps = [pair for chain in chains for pair in pairwise(chain)]
    assert len(dict(steps)) == len(steps)
    for dimension, (token, next_token) in enumerate(steps):
        model.model.embed_tokens.weight[token] = 0
        model.model.embed_tokens.weight[token, dimension] = 1
        model.lm_head.weight[next_token, dimension] = 1
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
