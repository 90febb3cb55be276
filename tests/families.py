"""Tiny random models of today's families, with their real graphs and SmolLM2's tokenizer."""

from pathlib import Path

from filelock import FileLock

from tests.tiny_models import SMOL

_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
# Large weights make each token depend on the ones before it. The rotation is no family's default.
_ROPE = {"rope_type": "default", "rope_theta": 77.0}
_BASE = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
    **_IDS,
}
_WINDOW = {"head_dim": 16, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SECTIONS = {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_QWEN_IDS = {"image_token_id": 3, "video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOKENS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
TEXT = {
    "dense": {
        "llama": {},
        "qwen3": {"head_dim": 32},
        "gemma3_text": _WINDOW,
        "gemma4_text": _WINDOW | {"global_head_dim": 32, "hidden_size_per_layer_input": 0},
        "phi3": {},
        "mistral": {},
        "smollm3": {},
        "glm4": {"head_dim": 16},
        "gemma": {"head_dim": 16},
        "exaone4": {"sliding_window": 64, "layer_types": _WINDOW["layer_types"], "rope_parameters": _ROPE},
    },
    "experts": {
        "qwen3_moe": _EXPERTS | {"head_dim": 16},
        "mixtral": _LOCAL_EXPERTS,
        "gpt_oss": _WINDOW | _LOCAL_EXPERTS,
        "granitemoe": _LOCAL_EXPERTS,
    },
    "hybrid": {
        "lfm2": {"layer_types": ["conv", "full_attention"]},
        "granitemoehybrid": {
            "layer_types": ["mamba", "attention"],
            "shared_intermediate_size": 128,
            "num_local_experts": 0,
            "mamba_n_heads": 8,
            "mamba_d_state": 16,
        },
        "qwen3_next": _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 32, "rope_parameters": _ROPE},
        "qwen3_5_text": _LINEAR,
    },
}
# The text model, the rest of the config, the image processor, and the tokens that become ids 3 to 6.
VISION = {
    "gemma3": (
        _WINDOW,
        {"mm_tokens_per_image": 4, "image_token_index": 3, "boi_token_index": 5, "eoi_token_index": 6}
        | {"vision_config": _TOWER},
        ("Gemma3ImageProcessor", {"size": {"height": 28, "width": 28}}),
        ("<image_soft_token>", "<unused>", "<start_of_image>", "<end_of_image>"),
    ),
    "gemma4": (
        _WINDOW
        | {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 49152},
        {"image_token_id": 3, "video_token_id": 4, "boi_token_id": 5, "eoi_token_id": 6}
        | {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 16}},
        ("Gemma4ImageProcessor", {}),
        ("<|image|>", "<|video|>", "<|image>", "<image|>"),
    ),
    "qwen3_5": (
        _LINEAR,
        _QWEN_IDS | {"vision_config": _QWEN_TOWER},
        ("Qwen2VLImageProcessor", {"patch_size": 16}),
        _QWEN_TOKENS,
    ),
    "qwen3_vl": (
        _SECTIONS,
        _QWEN_IDS | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
        ("Qwen2VLImageProcessor", {"patch_size": 16}),
        _QWEN_TOKENS,
    ),
    "qwen2_5_vl": (
        _SECTIONS,
        _QWEN_IDS | {"vision_config": _QWEN_TOWER | {"fullatt_block_indexes": [0]}},
        ("Qwen2VLImageProcessor", {}),
        _QWEN_TOKENS,
    ),
    "llava": (
        {"model_type": "llama"},
        {"image_token_index": 3, "vision_feature_layer": -1, "vision_config": _TOWER},
        ("CLIPImageProcessor", {"size": {"shortest_edge": 28}, "crop_size": 28}),
        ("<image>",),
    ),
}
KINDS = {name: kind for kind, own in TEXT.items() for name in own} | dict.fromkeys(VISION, "vision-language")


def tiny_family(cache: Path, name: str) -> Path:
    """A Hugging Face folder. It lies in the cache because a folder's path is part of its export's key."""
    folder = cache / "sources" / name
    with FileLock(cache / f"{name}.lock"):
        if not (folder / "tokenizer.json").exists():
            write_family(name, folder)
    return folder


def greedy_ids(folder: Path, prompt: str, count: int) -> tuple[list[int], list[int]]:
    """The ids of a question, and what transformers makes of them at f32."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    model, ids = _auto_class(folder.name).from_pretrained(folder, dtype=torch.float32), list(asked.input_ids)
    with torch.inference_mode():
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    assert len(set(ids[-count:])) > 2, "a model that only repeats itself would agree with a wrong export too"
    return ids[:-count], ids[-count:]


def _auto_class(name):
    import transformers

    return transformers.AutoModelForImageTextToText if name in VISION else transformers.AutoModelForCausalLM


def write_family(name, folder, **changes):
    """`changes` are to the settings of its text model."""
    import torch
    import transformers

    text, rest, processor, tokens = VISION.get(name) or (TEXT[KINDS[name]][name], None, None, ())
    text = _BASE | text | changes
    settings = {"text_config": text, "tie_word_embeddings": False, **rest} if rest else text
    torch.manual_seed(0)
    model = _auto_class(name).from_config(transformers.AutoConfig.for_model(name, **settings))
    model.generation_config.update(**_IDS)
    model.save_pretrained(folder)
    if processor:
        getattr(transformers, processor[0])(**processor[1]).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(folder)
    for old, new in zip(tokenizer.convert_ids_to_tokens([3, 4, 5, 6]), tokens, strict=False):
        for file in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
            file.write_text(
                file.read_text(encoding="utf-8").replace(f'"{old}"', f'"{new}"'), encoding="utf-8"
            )
