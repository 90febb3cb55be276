"""The sizes of the models whose exports and peak memory were measured, as a config gives them."""


def _sizes(width, inner_width, layers, heads, key_heads, **settings):
    return {
        "hidden_act": "silu",
        "vocab_size": 49_152,
        "tie_word_embeddings": True,
        "hidden_size": width,
        "intermediate_size": inner_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        **settings,
    }


SMOL_135M = _sizes(576, 1536, layers=30, heads=9, key_heads=3)
SMOL_360M = _sizes(960, 2560, layers=32, heads=15, key_heads=5)
SMOL_1_7B = _sizes(2048, 8192, layers=24, heads=32, key_heads=32)
SMOL_3B = _sizes(2048, 11_008, layers=36, heads=16, key_heads=4, vocab_size=128_256)
# A Qwen3 and a Qwen3-MoE with random weights.
UNTIED = _sizes(2560, 9728, layers=2, heads=32, key_heads=8, head_dim=128, tie_word_embeddings=False)
EXPERTS = _sizes(1024, 3072, layers=4, heads=16, key_heads=4, tie_word_embeddings=False) | {
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
}
