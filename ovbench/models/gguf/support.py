"""What OpenVINO GenAI 2026.4 refuses in a GGUF file, and what it loads but reads wrongly.

Its own errors come late and say little ("map::at"), and it gives none for what it ignores.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ovbench.models.gguf.model import FETCH_AGAIN, Gguf
from ovbench.schema.errors import BrokenModelError, InputError
from ovbench.schema.text import excerpt, shell_line

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_LAYER_TYPES = ("F16", "Q8_0", "Q6_K", "Q4_K", "Q4_1", "Q4_0")
# The embedding, the head, norms and biases.
_OTHER_TYPES = (*_LAYER_TYPES, "F32", "BF16", "Q2_K")
_WITH_OFFSETS = ("Q4_1", "Q4_K")
_SPLITTING_RULES = ("qwen2", "smollm", "default")
_KEYS = {
    "general.file_type": int,
    ".block_count": int,
    ".embedding_length": int,
    ".attention.head_count": int,
    ".attention.layer_norm_rms_epsilon": float,
    "tokenizer.ggml.pre": str,
    "tokenizer.ggml.tokens": tuple,
    "tokenizer.ggml.token_type": tuple,
    "tokenizer.ggml.merges": tuple,
    "tokenizer.ggml.eos_token_id": int,
}
_ATTENTION = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output")
_LAYER_TENSORS = (*_ATTENTION, "ffn_norm", "ffn_gate", "ffn_up", "ffn_down")


@dataclass(frozen=True)
class Misreading:
    key: str
    """The setting, tensor or type that is read wrongly."""
    what: str
    """Follows "OpenVINO GenAI"."""


def serve_instead(model: Gguf) -> str:
    serve = shell_line(["llama-server", "-m", str(model.path), "--port", "8080"])
    return f"Serve it with llama.cpp, and give http://127.0.0.1:8080 as MODEL:\n{serve}"


def require_loadable(model: Gguf, source: str) -> None:
    kind = model.get("general.type", str) or "model"
    if kind != "model" or model.architecture == "clip":
        held = "a vision encoder" if model.architecture == "clip" else f'data of the type "{excerpt(kind)}"'
        raise InputError(f"{source} holds {held}, not a language model.", "Give the model's own GGUF file.")
    if reason := next(_contradictions(model), None):
        raise BrokenModelError(f"{source} is damaged: {reason}.", FETCH_AGAIN)
    if reason := next(_obstacles(model), None):
        raise BrokenModelError(
            f"OpenVINO GenAI cannot load {source}: {reason}.", serve_instead(model), code="gguf-unsupported"
        )
    if model.path.suffix != ".gguf":
        raise InputError(
            f"{source} is a GGUF file, which OpenVINO GenAI knows only by the ending .gguf.",
            "Rename it, or make a link with that ending.",
        )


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


def _contradictions(model: Gguf) -> Iterator[str]:
    if not model.architecture:
        yield "it names no architecture"
    if not model.tensors:
        yield "it holds no tensors"
    if twice := [name for name, count in Counter(one.name for one in model.tensors).items() if count > 1]:
        yield f"it holds {excerpt(twice[0])} twice"
    count, kinds = len(model.tokens), model.get("tokenizer.ggml.token_type", tuple)
    if count and kinds is not None and len(kinds) != count:
        yield f"it has {count:,} tokens, and types for {len(kinds):,}"
    for role in ("bos", "eos", "unknown"):
        # The runtime crashes on some of these.
        if count and not 0 <= (token := model.get(f"tokenizer.ggml.{role}_token_id", int) or 0) < count:
            yield f"its {role} token is {token:,}, but it has only {count:,} tokens"


def _obstacles(model: Gguf) -> Iterator[str]:
    if model.architecture not in _ARCHITECTURES:
        yield f'its architecture is "{excerpt(str(model.architecture))}", not {_either(_ARCHITECTURES)}'
    if (tokenizer := model.get("tokenizer.ggml.model", str)) != "gpt2":
        named = "SentencePiece" if tokenizer == "llama" else f'"{excerpt(tokenizer or "none")}"'
        yield f"its tokenizer is {named}, not byte-level BPE"
    if model.get(".expert_count", int):
        yield "it is a mixture of experts"
    in_layers = {tensor.name for tensor in model.layer_weights()}
    for tensor in model.tensors:
        if tensor.type not in (_LAYER_TYPES if tensor.name in in_layers else _OTHER_TYPES):
            yield f"it holds {tensor.type} weights, and only {_either(_LAYER_TYPES)} can be read"
    for key, kind in _KEYS.items():
        if model.get(key, kind) is None:
            yield f"its metadata lacks {key.lstrip('.')}"
    # 0 and 1 are F32 and F16, and then the runtime does not look for scales.
    if model.get("general.file_type", int) in (0, 1) and {one.type for one in model.layer_weights()} - {
        "F16"
    }:
        yield "its file_type says that it is not quantized, but it is"
    held = {tensor.name for tensor in model.tensors}
    yield from (f"it lacks the tensor {name}" for name in _needed_tensors(model) if name not in held)


def _needed_tensors(model: Gguf) -> Iterator[str]:
    yield from ("token_embd.weight", "output_norm.weight")
    for layer in range(model.get(".block_count", int) or 0):
        yield from (f"blk.{layer}.{name}.weight" for name in _LAYER_TENSORS)


def _either(names: tuple[str, ...]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
