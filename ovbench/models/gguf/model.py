"""A GGUF model, in one file or several: what it is, and whether OpenVINO GenAI 2026.4 can load it.

GenAI's own errors come late and say little ("map::at"), so what it would refuse is refused here first.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ovbench.models.config import Config
from ovbench.models.disk import hash_file, is_lfs_pointer
from ovbench.models.gguf.header import Header, Tensor, UnreadableGgufError, read_header
from ovbench.models.source import display_name, part_names
from ovbench.schema.base import content_id
from ovbench.schema.errors import BrokenModelError, InputError, UnsupportedGgufError
from ovbench.schema.model import CacheLayout, Footprint, ModelInfo
from ovbench.schema.text import excerpt, shell_line

T = TypeVar("T")
_FETCH_AGAIN = "Download or convert it again."
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_LAYER_TYPES = ("F16", "Q8_0", "Q6_K", "Q4_K", "Q4_1", "Q4_0")
# The embedding, the head, norms and biases.
_OTHER_TYPES = (*_LAYER_TYPES, "F32", "BF16", "Q2_K")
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
class Gguf:
    parts: dict[Path, Header]
    """In order. The first holds the metadata."""

    @property
    def path(self) -> Path:
        return next(iter(self.parts))

    @property
    def metadata(self) -> dict[str, Any]:
        return self.parts[self.path].metadata

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for header in self.parts.values() for tensor in header.tensors]

    @property
    def architecture(self) -> str | None:
        return self.get("general.architecture", str)

    @property
    def tokens(self) -> tuple[str, ...]:
        tokens = self.get("tokenizer.ggml.tokens", tuple)
        return tokens if tokens and isinstance(tokens[0], str) else ()

    def get(self, key: str, kind: type[T]) -> T | None:
        """A key that starts with a dot is the architecture's. A value of another type counts as absent."""
        value = self.metadata.get(f"{self.architecture}{key}" if key.startswith(".") else key)
        return value if type(value) is kind else None

    def config(self) -> Config:
        """Under the names that config.json uses."""
        return {
            "model_type": self.architecture,
            "max_position_embeddings": self.get(".context_length", int),
            "hidden_size": self.get(".embedding_length", int),
            "vocab_size": self.vocab_size(),
        }

    def vocab_size(self) -> int | None:
        rows = (
            tensor.shape[0] for tensor in self.tensors if tensor.name == "token_embd.weight" and tensor.shape
        )
        return next(rows, len(self.tokens) or None)

    def layer_weights(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.name.startswith("blk.") and len(tensor.shape) > 1]

    def footprint(self) -> Footprint:
        sizes = {tensor.name: tensor.size_bytes or 0 for tensor in self.tensors}
        looked_up = sizes.get("token_embd.weight", 0) if "output.weight" in sizes else 0
        return Footprint(
            bytes_per_token=sum(sizes.values()) - looked_up,
            layer_parameters=sum(tensor.elements for tensor in self.layer_weights()),
            has_experts=(self.get(".expert_count", int) or 1) > 1,
        )

    def cache_layout(self) -> CacheLayout:
        projections = (t for t in self.layer_weights() if t.name.endswith(("attn_k.weight", "attn_v.weight")))
        # GenAI asks for an f16 cache where the file's type is F32 or F16.
        return CacheLayout(
            values_per_token=sum(tensor.shape[0] for tensor in projections),
            precision="f16" if self.get("general.file_type", int) in (0, 1) else None,
        )

    def weights(self) -> str | None:
        """The type that holds most weights; for a mixture such as Q4_K_M, the name that the file gives it."""
        from gguf.constants import LlamaFileType

        elements: Counter[str] = Counter()
        for tensor in self.layer_weights():
            elements[tensor.type] += tensor.elements
        number = self.get("general.file_type", int)
        stated = next((kind.name.partition("_")[2] for kind in LlamaFileType if kind == number), "")
        # Converters copy the key, so it counts only where tensors of its type are there.
        if any(stated.startswith(f"{kind}_") for kind in elements):
            return stated.lower()
        return elements.most_common(1)[0][0].lower() if elements else None


def read_gguf(path: Path, source: str) -> Gguf:
    """The model that `path`, which the user knows as `source`, is the whole or a part of."""
    files = [path.with_name(name) for name in part_names(path.name)]
    model = Gguf({file: _header(file, source if len(files) == 1 else file.name) for file in files})
    count = model.get("split.count", int) or 1
    if count != len(files):
        raise BrokenModelError(
            f"{source} says that the model has {count} parts, but its name does not.",
            f"Give the parts their names again, ending in -00001-of-{count:05}.gguf and so on.",
        )
    if (stated := model.get("split.tensors.count", int)) not in (None, len(model.tensors)):
        raise BrokenModelError(
            f"the parts of {source} hold {len(model.tensors):,} tensors, not {stated:,}.", _FETCH_AGAIN
        )
    return model


def inspect_gguf(model: Gguf, source: str, revision: str | None) -> ModelInfo:
    return ModelInfo(
        source=source,
        name=display_name(source),
        format="gguf",
        content_hash=content_id([hash_file(file) for file in model.parts]),
        revision=revision,
        architecture=model.architecture,
        weights=model.weights(),
        size_bytes=sum(file.stat().st_size for file in model.parts),
        footprint=model.footprint(),
        cache_layout=model.cache_layout(),
        context_length=model.get(".context_length", int) or None,
        vocab_size=model.vocab_size(),
    )


def require_loadable(model: Gguf, source: str) -> None:
    kind = model.get("general.type", str) or "model"
    if kind != "model" or model.architecture == "clip":
        held = "a vision encoder" if model.architecture == "clip" else f'data of the type "{excerpt(kind)}"'
        raise InputError(f"{source} holds {held}, not a language model.", "Give the model's own GGUF file.")
    if reason := next(_contradictions(model), None):
        raise BrokenModelError(f"{source} is damaged: {reason}.", _FETCH_AGAIN)
    if reason := next(_obstacles(model), None):
        raise UnsupportedGgufError(f"OpenVINO GenAI cannot load {source}: {reason}.", serve_instead(model))
    if model.path.suffix != ".gguf":
        raise InputError(
            f"{source} is a GGUF file, which OpenVINO GenAI knows only by the ending .gguf.",
            "Rename it, or make a link with that ending.",
        )


def serve_instead(model: Gguf) -> str:
    serve = shell_line(["llama-server", "-m", str(model.path), "--port", "8080"])
    return f"Serve it with llama.cpp, and give http://127.0.0.1:8080 as MODEL:\n{serve}"


def _header(file: Path, name: str) -> Header:
    try:
        return read_header(file)
    except FileNotFoundError:
        raise BrokenModelError(
            f"the model is split into parts, and {name} is missing.", "Put all parts into one folder."
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}.", "Check its permissions.") from error
    except UnreadableGgufError as error:
        if is_lfs_pointer(file):
            cause = f"{name} is a Git LFS pointer, not the file itself."
            raise BrokenModelError(cause, "Run `git lfs pull` in its folder.") from None
        raise BrokenModelError(f"{name} {error}.", _FETCH_AGAIN) from None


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
    if model.get("general.file_type", int) in (0, 1) and any(t.type != "F16" for t in model.layer_weights()):
        yield "its file_type says that it is not quantized, but it is"
    held, layers = {tensor.name for tensor in model.tensors}, range(model.get(".block_count", int) or 0)
    in_blocks = (f"blk.{layer}.{name}" for layer in layers for name in _LAYER_TENSORS)
    needed = (f"{name}.weight" for name in itertools.chain(("token_embd", "output_norm"), in_blocks))
    yield from (f"it lacks the tensor {name}" for name in needed if name not in held)


def _either(names: tuple[str, ...]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
