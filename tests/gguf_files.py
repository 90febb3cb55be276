"""GGUF files of the tiny Llama and of SmolLM2, made from their Hugging Face folders, whole or damaged."""

import hashlib
import json
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from ovbench.models.disk import cache_root
from ovbench.models.gguf.header import read_header

TEMPLATE = "tokenizer.chat_template"
TOKENS = "tokenizer.ggml.tokens"


def cached_gguf(folder: Path, name: str, weights: str = "F16") -> Path:
    """Written once into the test cache. `weights` is a type that the gguf package makes, such as Q8_0."""
    version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    path = cache_root() / "gguf" / version / f"{name}-{weights}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            convert(folder, path.with_suffix(".partial"), weights).replace(path)
    return path


def convert(folder: Path, out: Path, weights: str = "F16") -> Path:
    config = json.loads((folder / "config.json").read_bytes())
    file_type = gguf.LlamaFileType["ALL_F32" if weights == "F32" else f"MOSTLY_{weights}"]
    metadata = {"general.architecture": "llama", "general.file_type": int(file_type)}
    tensors = {
        name: stored(values, weights if values.ndim == 2 else "F32")
        for name, values in _weights(folder, config)
    }
    return write(out, metadata | _shape(config) | _tokenizer(folder), tensors)


def edited(path: Path, out: Path, metadata=None, tensors=None, **splitting) -> Path:
    """A copy with these keys and tensors put in. None as a value takes one out."""
    return write(
        out, read_header(path).metadata | (metadata or {}), _tensors(path) | (tensors or {}), **splitting
    )


def with_few_tokens(path: Path, out: Path, count: int = 512) -> Path:
    """A copy whose tokenizer is built in a blink. The whole vocabulary takes the runtime three seconds."""
    metadata = read_header(path).metadata
    lists = {key: metadata[key][:count] for key in (TOKENS, "tokenizer.ggml.token_type")}
    merges = [
        merge
        for merge in metadata["tokenizer.ggml.merges"][:count]
        if merge.replace(" ", "") in lists[TOKENS]
    ]
    rows, kind = _tensors(path)["token_embd.weight"]
    changes = lists | {"tokenizer.ggml.merges": merges, "llama.vocab_size": count}
    return edited(path, out, changes, {"token_embd.weight": (rows[:count], kind)})


def stored(values, kind: str):
    """A tensor as `write` and `edited` take it."""
    return gguf.quantize(np.ascontiguousarray(values, np.float32), gguf.GGMLQuantizationType[kind]).view(
        np.uint8
    ), kind


def write(out: Path, metadata, tensors, **splitting) -> Path:
    """With `split_max_tensors` it writes parts, and returns the first."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(out, metadata.pop("general.architecture"), **splitting)
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(
                key, value, gguf.GGUFValueType.get_type(list(value) if type(value) is tuple else value)
            )
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
    first = writer.format_shard_names(out)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def _tensors(path):
    data = np.memmap(path, np.uint8, "r")
    return {
        one.name: (data[one.offset : one.offset + one.size_bytes].reshape(*one.shape[:-1], -1), one.type)
        for one in read_header(path).tensors
    }


def _shape(config):
    return {
        "llama.vocab_size": config["vocab_size"],
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": float(config.get("rope_parameters", config)["rope_theta"]),
        "llama.rope.dimension_count": config["hidden_size"] // config["num_attention_heads"],
    }


def _tokenizer(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    control = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = (
        gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in range(len(vocab))
    )
    special = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        TOKENS: sorted(vocab, key=vocab.get),
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        **{f"tokenizer.ggml.{key}_token_id": vocab[settings[f"{own}_token"]] for key, own in special.items()},
        "tokenizer.ggml.add_bos_token": False,
        TEMPLATE: settings.get("chat_template")
        or (folder / "chat_template.jinja").read_text(encoding="utf-8"),
    }


def _weights(folder, config):
    from safetensors import deserialize

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in sorted(deserialize((folder / "model.safetensors").read_bytes())):
        assert tensor["dtype"] == "BF16"
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        values = bits.view(np.float32).reshape(tensor["shape"])
        if count := heads.get(name.split(".")[-2]):
            # Hugging Face stores each head's rotary halves apart; GGUF interleaves them.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        yield names.get_name(name, try_suffixes=(".weight",)), values
