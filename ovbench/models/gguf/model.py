"""A GGUF model, in one file or split into several, and what its metadata says."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from ovbench.models.config import Config
from ovbench.models.disk import hash_contents
from ovbench.models.gguf.header import Header, Tensor, UnreadableGgufError, read_header, wanted_bos
from ovbench.models.source import display_name, part_names
from ovbench.schema.errors import BrokenModelError, InputError
from ovbench.schema.model import CacheLayout, Footprint, ModelInfo

T = TypeVar("T")
FETCH_AGAIN = "Download or convert it again."
_CONTROL, _USER_DEFINED = 3, 4
# A file only names its rule. These are the patterns in those families' own tokenizer.json.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3, _QWEN = _WORDS.replace("DIGITS", r"\p{N}{1,3}"), _WORDS.replace("DIGITS", r"\p{N}")
_PATTERNS = {"llama-bpe": _LLAMA_3, "llama3": _LLAMA_3, "qwen2": _QWEN, "deepseek-r1-qwen": _QWEN}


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
            f"the parts of {source} hold {len(model.tensors):,} tensors, not {stated:,}.", FETCH_AGAIN
        )
    return model


def inspect_gguf(model: Gguf, source: str, revision: str | None) -> ModelInfo:
    return ModelInfo(
        source=source,
        name=display_name(source),
        format="gguf",
        content_hash=hash_contents(model.parts),
        revision=revision,
        architecture=model.architecture,
        weights=model.weights(),
        size_bytes=sum(file.stat().st_size for file in model.parts),
        footprint=model.footprint(),
        cache_layout=model.cache_layout(),
        context_length=model.get(".context_length", int) or None,
        vocab_size=model.vocab_size(),
    )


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
        with file.open("rb") as opened:
            if re.match(rb"version https://git-lfs", opened.read(32)):
                raise BrokenModelError(
                    f"{name} is a Git LFS pointer, not the file itself.", "Run `git lfs pull` in its folder."
                ) from None
        raise BrokenModelError(f"{name} {error}.", FETCH_AGAIN) from None


def added_tokens(model: Gguf) -> dict[str, int]:
    pairs = zip(model.tokens, model.get("tokenizer.ggml.token_type", tuple) or (), strict=False)
    return {text: token for token, (text, kind) in enumerate(pairs) if kind in (_CONTROL, _USER_DEFINED)}


def described_tokenizer(model: Gguf) -> Tokenizer | None:
    """None where its kind or its rule for splitting text is not known here."""
    rule = model.get("tokenizer.ggml.pre", str) or ""
    if model.get("tokenizer.ggml.model", str) != "gpt2" or rule not in (*_PATTERNS, "smollm", "gpt-2"):
        return None
    try:
        vocabulary = {text: token for token, text in enumerate(model.tokens)}
        merges = [tuple(merge.split(" ", 1)) for merge in model.get("tokenizer.ggml.merges", tuple) or ()]
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=_PATTERNS.get(rule) == _LLAMA_3))
    except Exception:  # The library raises nothing narrower.
        return None
    steps = [pre_tokenizers.Digits(individual_digits=True)] if rule == "smollm" else []
    if rule in _PATTERNS:
        steps.append(pre_tokenizers.Split(Regex(_PATTERNS[rule]), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule not in _PATTERNS))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in added_tokens(model)])
    if (bos := wanted_bos(model.metadata)) is not None:
        tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[("BOS", bos)])
    return tokenizer
