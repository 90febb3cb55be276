"""What a GGUF file states of its tokens, and what OpenVINO GenAI 2026.4 reads wrongly without a word."""

from collections.abc import Iterator
from dataclasses import dataclass

from ovbench.models.gguf.header import wanted_bos
from ovbench.models.gguf.model import Gguf
from ovbench.pipelines.text.checks.facts import Declared
from ovbench.schema.text import excerpt

_CONTROL, _USER_DEFINED = 3, 4
_WITH_OFFSETS = ("Q4_1", "Q4_K")
_SPLITTING_RULES = ("qwen2", "smollm", "default")


@dataclass(frozen=True)
class Misreading:
    key: str
    """The setting, tensor or type that is read wrongly."""
    what: str
    """Follows "OpenVINO GenAI"."""


def declared_in(model: Gguf) -> Declared:
    def text(key: str) -> str | None:
        token = model.get(key, int)
        return model.tokens[token] if token is not None and 0 <= token < len(model.tokens) else None

    return Declared(
        added_tokens=added_tokens(model),
        bos_token=text("tokenizer.ggml.bos_token_id"),
        eos_token=text("tokenizer.ggml.eos_token_id"),
        adds_bos=wanted_bos(model.metadata) is not None,
    )


def added_tokens(model: Gguf) -> dict[str, int]:
    pairs = zip(model.tokens, model.get("tokenizer.ggml.token_type", tuple) or (), strict=False)
    return {text: token for token, (text, kind) in enumerate(pairs) if kind in (_CONTROL, _USER_DEFINED)}


def misreadings(model: Gguf) -> Iterator[Misreading]:
    """For a model that loads."""
    scaling = model.get(".rope.scaling.type", str)
    factor = model.get(".rope.scaling.factor", float) or model.get(".rope.scale_linear", float) or 1
    if scaling != "none" and factor != 1:
        what = f"ignores this file's RoPE scaling ({excerpt(scaling or 'linear')}, factor {factor:g})"
        yield Misreading("rope.scaling", f"{what}, so positions are wrong, the more so in long prompts")
    for name in [tensor.name for tensor in model.tensors if tensor.name.startswith("rope_")][:1]:
        what = f"ignores this file's RoPE scaling (the tensor {excerpt(name)})"
        yield Misreading(name, f"{what}, so positions are wrong, the more so in long prompts")
    width = (model.get(".embedding_length", int) or 0) // (model.get(".attention.head_count", int) or 1)
    width = model.get(".attention.key_length", int) or width
    if (rotated := model.get(".rope.dimension_count", int)) not in (None, width):
        what = f"applies RoPE to all {width} dimensions of a head, and this model to {rotated}"
        yield Misreading("rope.dimension_count", what)
    if (rule := model.get("tokenizer.ggml.pre", str) or "") not in _SPLITTING_RULES:
        yield Misreading(
            "tokenizer.ggml.pre",
            f'lacks the pre-tokenizer "{excerpt(rule)}" and splits text by a general rule, so punctuation, '
            "numbers and line breaks can become other tokens than the model was trained on",
        )
    for kind in sorted({tensor.type for tensor in model.tensors}.intersection(_WITH_OFFSETS)):
        yield Misreading(
            kind,
            f"rounds the offset of each {kind} block to a whole step, so the weights that run are coarser "
            "than the file's",
        )
