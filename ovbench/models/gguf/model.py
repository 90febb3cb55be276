"""A GGUF model, in one file or several: what it is, and whether OpenVINO GenAI 2026.4 can load it.

GenAI's own errors come late and say little ("map::at"), so what it would refuse is refused here first.
"""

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
from ovbench.schema.model import SMALL_MATRIX_WEIGHTS, CacheLayout, Footprint, ModelInfo
from ovbench.schema.text import excerpt, shell_line

T = TypeVar("T")
_FETCH_AGAIN = "Download or convert it again."
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
# The types that GenAI can read for the matrices of layers.
_LAYER_TYPES = ("F16", "Q8_0", "Q6_K", "Q4_K", "Q4_1", "Q4_0")
# The types that it can read for the embedding, the output head, norms and biases.
_OTHER_TYPES = (*_LAYER_TYPES, "F32", "BF16", "Q2_K")
# The values of general.file_type for F32 and F16.
_UNQUANTIZED_FILE_TYPES = (0, 1)
# The metadata that GenAI needs, with the type of each value. The architecture goes before a leading dot.
_REQUIRED_KEYS = {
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
    """A GGUF model, as the headers of its files describe it."""

    parts: dict[Path, Header]
    """The header of each of its files, in order. The first holds the metadata."""

    @property
    def path(self) -> Path:
        """The path of its first file."""
        return next(iter(self.parts))

    @property
    def metadata(self) -> dict[str, Any]:
        return self.parts[self.path].metadata

    @property
    def tensors(self) -> list[Tensor]:
        tensors: list[Tensor] = []
        for header in self.parts.values():
            tensors += header.tensors
        return tensors

    @property
    def architecture(self) -> str | None:
        return self.get("general.architecture", str)

    @property
    def tokens(self) -> tuple[str, ...]:
        """The texts of its vocabulary, by id. They are empty if the file has no list of them."""
        tokens = self.get("tokenizer.ggml.tokens", tuple)
        return tokens if tokens and isinstance(tokens[0], str) else ()

    def get(self, key: str, kind: type[T]) -> T | None:
        """Return a value of the metadata, or None if it is absent or of another type than `kind`.

        A key that starts with a dot is the architecture's: ".block_count" may be "llama.block_count".
        """
        if key.startswith("."):
            key = f"{self.architecture}{key}"
        value = self.metadata.get(key)
        return value if type(value) is kind else None

    def config(self) -> Config:
        """Return its main settings under the names that a Hugging Face config.json uses."""
        return {
            "model_type": self.architecture,
            "max_position_embeddings": self.get(".context_length", int),
            "hidden_size": self.get(".embedding_length", int),
            "vocab_size": self.vocab_size(),
        }

    def vocab_size(self) -> int | None:
        """Return the rows of the embedding, or else the number of tokens, or None if it has neither."""
        for tensor in self.tensors:
            if tensor.name == "token_embd.weight" and tensor.shape:
                return tensor.shape[0]
        return len(self.tokens) or None

    def layer_weights(self) -> list[Tensor]:
        """Return the matrices of its layers, without the embedding and the output head."""
        return [tensor for tensor in self.tensors if tensor.name.startswith("blk.") and len(tensor.shape) > 1]

    def footprint(self) -> Footprint:
        """Work out how many bytes it reads for each token, and how many weights its layers have."""
        sizes = {tensor.name: tensor.size_bytes or 0 for tensor in self.tensors}
        bytes_per_token = sum(sizes.values())
        if "output.weight" in sizes:
            # The embedding is then not the output head too, and a token reads only one row of it.
            bytes_per_token -= sizes.get("token_embd.weight", 0)
        expert_count = self.get(".expert_count", int) or 1
        small_matrices = [tensor for tensor in self.layer_weights() if tensor.elements < SMALL_MATRIX_WEIGHTS]
        return Footprint(
            bytes_per_token=bytes_per_token,
            layer_parameters=sum(tensor.elements for tensor in self.layer_weights()),
            has_experts=expert_count > 1,
            small_matrix_bytes=sum(tensor.size_bytes or 0 for tensor in small_matrices),
        )

    def cache_layout(self) -> CacheLayout:
        """Work out its KV cache from the widths of the projections that make keys and values."""
        values_per_token = 0
        for tensor in self.layer_weights():
            if tensor.name.endswith(("attn_k.weight", "attn_v.weight")):
                values_per_token += tensor.shape[0]
        # GenAI asks for an f16 cache where the file's type is F32 or F16.
        precision = "f16" if self.get("general.file_type", int) in _UNQUANTIZED_FILE_TYPES else None
        heads = self.get(".attention.head_count", int) or 0
        head_size = self.get(".attention.value_length", int)
        if not head_size and heads > 0:
            head_size = (self.get(".embedding_length", int) or 0) // heads
        return CacheLayout(
            values_per_token=values_per_token, head_size=head_size or None, precision=precision
        )

    def weights(self) -> str | None:
        """Name the type that holds most of the layers' weights, as in "q8_0", or return None without layers.

        A mixture such as "q4_k_m" gets the name that the file gives it.
        """
        elements_by_type: Counter[str] = Counter()
        for tensor in self.layer_weights():
            elements_by_type[tensor.type] += tensor.elements
        if not elements_by_type:
            return None
        stated_type = _file_type_name(self.get("general.file_type", int))
        # Converters copy general.file_type from their input, so believe it only if a tensor has that type.
        if any(stated_type.startswith(f"{tensor_type}_") for tensor_type in elements_by_type):
            return stated_type.lower()
        commonest_type, _ = elements_by_type.most_common(1)[0]
        return commonest_type.lower()


def read_gguf(path: Path, source: str) -> Gguf:
    """Read the headers of the model whose file, or one of whose parts, is `path`.

    `source` is the model as the user named it, for messages.
    """
    files = [path.with_name(name) for name in part_names(path.name)]
    headers = {}
    for file in files:
        shown_name = source if len(files) == 1 else file.name
        headers[file] = _read_part(file, shown_name)
    model = Gguf(headers)

    stated_parts = model.get("split.count", int) or 1
    if stated_parts != len(files):
        raise BrokenModelError(
            f"{source} says that the model has {stated_parts} parts, but its name does not.",
            f"Give the parts their names again, ending in -00001-of-{stated_parts:05}.gguf and so on.",
        )
    stated_tensors = model.get("split.tensors.count", int)
    if stated_tensors not in (None, len(model.tensors)):
        raise BrokenModelError(
            f"the parts of {source} hold {len(model.tensors):,} tensors, not {stated_tensors:,}.",
            _FETCH_AGAIN,
        )
    return model


def inspect_gguf(model: Gguf, source: str, revision: str | None) -> ModelInfo:
    """Identify a model, which takes hashing its files. `revision` is its commit on the Hub, if it has one."""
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
    """Refuse a file that is no language model, is damaged, or is one that OpenVINO GenAI cannot load."""
    if content := _content_other_than_a_model(model):
        raise InputError(
            f"{source} holds {content}, not a language model.", "Give the model's own GGUF file."
        )
    if reason := _damage(model):
        raise BrokenModelError(f"{source} is damaged: {reason}.", _FETCH_AGAIN)
    if reason := _unsupported_feature(model) or _missing_piece(model):
        raise UnsupportedGgufError(f"OpenVINO GenAI cannot load {source}: {reason}.", serve_instead(model))
    if model.path.suffix != ".gguf":
        raise InputError(
            f"{source} is a GGUF file, which OpenVINO GenAI knows only by the ending .gguf.",
            "Rename it, or make a link with that ending.",
        )


def serve_instead(model: Gguf) -> str:
    """Return the advice to run this model in llama.cpp's server, with the command for that."""
    serve = shell_line(["llama-server", "-m", str(model.path), "--port", "8080"])
    return f"Serve it with llama.cpp, and give http://127.0.0.1:8080 as MODEL:\n{serve}"


def _file_type_name(number: int | None) -> str:
    """Return the name for a value of general.file_type, such as "Q4_K_M", or "" for an unknown one."""
    from gguf.constants import LlamaFileType

    for file_type in LlamaFileType:
        if file_type == number:
            # The library's names are like MOSTLY_Q4_K_M and ALL_F32.
            _, _, name = file_type.name.partition("_")
            return name
    return ""


def _read_part(file: Path, name: str) -> Header:
    """Read one file's header, and word any failure for the user, who knows the file as `name`."""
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


def _content_other_than_a_model(model: Gguf) -> str | None:
    """Say what the file holds in place of a language model, or return None if it holds one."""
    if model.architecture == "clip":
        return "a vision encoder"
    content_type = model.get("general.type", str)
    if content_type and content_type != "model":
        return f'data of the type "{excerpt(content_type)}"'
    return None


def _damage(model: Gguf) -> str | None:
    """Say the first way in which the file is empty or contradicts itself, or return None."""
    if not model.architecture:
        return "it names no architecture"
    if not model.tensors:
        return "it holds no tensors"
    for name, count in Counter(tensor.name for tensor in model.tensors).items():
        if count > 1:
            return f"it holds {excerpt(name)} twice"

    token_count = len(model.tokens)
    if not token_count:
        return None
    token_types = model.get("tokenizer.ggml.token_type", tuple)
    if token_types is not None and len(token_types) != token_count:
        return f"it has {token_count:,} tokens, and types for {len(token_types):,}"
    for role in ("bos", "eos", "unknown"):
        token = model.get(f"tokenizer.ggml.{role}_token_id", int) or 0
        # GenAI crashes on some ids that lie outside the vocabulary.
        if not 0 <= token < token_count:
            return f"its {role} token is {token:,}, but it has only {token_count:,} tokens"
    return None


def _unsupported_feature(model: Gguf) -> str | None:
    """Name the first thing in the model that GenAI has no support for, or return None."""
    if model.architecture not in _ARCHITECTURES:
        return f'its architecture is "{excerpt(str(model.architecture))}", not {_either(_ARCHITECTURES)}'
    tokenizer = model.get("tokenizer.ggml.model", str)
    # GGUF calls byte-level BPE "gpt2", and SentencePiece "llama".
    if tokenizer != "gpt2":
        tokenizer_name = "SentencePiece" if tokenizer == "llama" else f'"{excerpt(tokenizer or "none")}"'
        return f"its tokenizer is {tokenizer_name}, not byte-level BPE"
    if model.get(".expert_count", int):
        return "it is a mixture of experts"
    layer_matrix_names = {tensor.name for tensor in model.layer_weights()}
    for tensor in model.tensors:
        readable_types = _LAYER_TYPES if tensor.name in layer_matrix_names else _OTHER_TYPES
        if tensor.type not in readable_types:
            return f"it holds {tensor.type} weights, and only {_either(_LAYER_TYPES)} can be read"
    return None


def _missing_piece(model: Gguf) -> str | None:
    """Name the first key or tensor that GenAI needs and that is missing or misstated, or return None."""
    for key, value_type in _REQUIRED_KEYS.items():
        if model.get(key, value_type) is None:
            return f"its metadata lacks {key.lstrip('.')}"
    # In a file that claims to be F32 or F16, GenAI does not look for the scales of quantized weights.
    claims_unquantized = model.get("general.file_type", int) in _UNQUANTIZED_FILE_TYPES
    if claims_unquantized and any(tensor.type != "F16" for tensor in model.layer_weights()):
        return "its file_type says that it is not quantized, but it is"
    tensor_names = {tensor.name for tensor in model.tensors}
    for name in _required_tensors(model):
        if name not in tensor_names:
            return f"it lacks the tensor {name}"
    return None


def _required_tensors(model: Gguf) -> Iterator[str]:
    """Yield the names of the tensors that GenAI reads. It is lazy, as a damaged file may claim any count."""
    yield "token_embd.weight"
    yield "output_norm.weight"
    layer_count = model.get(".block_count", int) or 0
    for layer in range(layer_count):
        for name in _LAYER_TENSORS:
            yield f"blk.{layer}.{name}.weight"


def _either(names: tuple[str, ...]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
