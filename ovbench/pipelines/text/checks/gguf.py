"""Read what a GGUF file states of its tokens, and find what OpenVINO GenAI 2026.4 silently misreads in it."""

from collections.abc import Iterator
from dataclasses import dataclass

from ovbench.models.gguf.header import wanted_bos
from ovbench.models.gguf.model import Gguf
from ovbench.pipelines.text.checks.facts import Declared
from ovbench.schema.text import excerpt

# Values of tokenizer.ggml.token_type.
_CONTROL_TOKEN = 3
_USER_DEFINED_TOKEN = 4
_TENSOR_TYPES_WITH_OFFSETS = ("Q4_1", "Q4_K")
_SUPPORTED_PRE_TOKENIZERS = ("qwen2", "smollm", "default")


@dataclass(frozen=True)
class Misreading:
    key: str
    """The setting, tensor or type that is read wrongly."""
    description: str
    """The rest of a sentence that starts with "OpenVINO GenAI"."""


def declared_in(model: Gguf) -> Declared:
    """Return the file's added and special tokens, and whether it wants a beginning-of-sequence token."""
    return Declared(
        added_tokens=added_tokens(model),
        bos_token=_token_text(model, "tokenizer.ggml.bos_token_id"),
        eos_token=_token_text(model, "tokenizer.ggml.eos_token_id"),
        adds_bos=wanted_bos(model.metadata) is not None,
    )


def _token_text(model: Gguf, key: str) -> str | None:
    """Return the text of the token whose id is the setting `key`, or None if there is no such token."""
    token_id = model.get(key, int)
    if token_id is None or not 0 <= token_id < len(model.tokens):
        return None
    return model.tokens[token_id]


def added_tokens(model: Gguf) -> dict[str, int]:
    """Return the ids of the control tokens and the user-defined ones, by their text."""
    token_types = model.get("tokenizer.ggml.token_type", tuple) or ()
    ids = {}
    for token_id, (text, token_type) in enumerate(zip(model.tokens, token_types, strict=False)):
        if token_type in (_CONTROL_TOKEN, _USER_DEFINED_TOKEN):
            ids[text] = token_id
    return ids


def misreadings(model: Gguf) -> Iterator[Misreading]:
    """Yield what GenAI ignores or rounds in a file that it does load."""
    yield from _rope_misreadings(model)
    pre_tokenizer = model.get("tokenizer.ggml.pre", str) or ""
    if pre_tokenizer not in _SUPPORTED_PRE_TOKENIZERS:
        yield Misreading(
            "tokenizer.ggml.pre",
            f'lacks the pre-tokenizer "{excerpt(pre_tokenizer)}" and splits text by a general rule, so '
            "punctuation, numbers and line breaks can become other tokens than the model was trained on",
        )
    tensor_types = {tensor.type for tensor in model.tensors}
    for tensor_type in sorted(tensor_types.intersection(_TENSOR_TYPES_WITH_OFFSETS)):
        yield Misreading(
            tensor_type,
            f"rounds the offset of each {tensor_type} block to a whole step, so the weights that run are "
            "coarser than the file's",
        )


def _rope_misreadings(model: Gguf) -> Iterator[Misreading]:
    """Yield what GenAI ignores of the rotary position embedding (RoPE).

    A key that starts with a dot is read under the name of the file's architecture.
    """
    scaling = model.get(".rope.scaling.type", str)
    factor = model.get(".rope.scaling.factor", float) or model.get(".rope.scale_linear", float) or 1
    if scaling != "none" and factor != 1:
        description = f"ignores this file's RoPE scaling ({excerpt(scaling or 'linear')}, factor {factor:g})"
        yield Misreading(
            "rope.scaling", f"{description}, so positions are wrong, the more so in long prompts"
        )
    rope_tensors = [tensor.name for tensor in model.tensors if tensor.name.startswith("rope_")]
    if rope_tensors:
        name = rope_tensors[0]
        description = f"ignores this file's RoPE scaling (the tensor {excerpt(name)})"
        yield Misreading(name, f"{description}, so positions are wrong, the more so in long prompts")
    embedding_size = model.get(".embedding_length", int) or 0
    head_count = model.get(".attention.head_count", int) or 1
    head_size = model.get(".attention.key_length", int) or embedding_size // head_count
    rotated_size = model.get(".rope.dimension_count", int)
    if rotated_size is not None and rotated_size != head_size:
        description = (
            f"applies RoPE to all {head_size} dimensions of a head, and this model to {rotated_size}"
        )
        yield Misreading("rope.dimension_count", description)
