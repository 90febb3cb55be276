"""What a model is, and how it was or should be exported."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ovbench.schema.address import parse_address
from ovbench.schema.base import Frozen
from ovbench.schema.errors import InputError

Weights = Literal["fp32", "fp16", "int8", "int4", "int4-npu"]
Compression = Literal["plain", "awq", "awq+scale", "gptq", "preset"]
Kind = Literal["text", "vision", "embedding", "reranking", "speech"]
KIND_NAMES: dict[Kind, str] = {
    "text": "a language model",
    "vision": "a vision-language model",
    "embedding": "an embedding model",
    "reranking": "a reranker",
    "speech": "a speech model",
}
LANGUAGE_KINDS = ("text", "vision")
Head = Literal["mtp", "eagle3", "dflash"]
"""A kind of draft head, which proposes tokens from a model's hidden states, and cannot run alone."""
HEAD_NAMES: dict[Head, str] = {"mtp": "MTP head", "eagle3": "EAGLE-3 head", "dflash": "DFlash head"}
Pooling = Literal["cls", "mean", "last_token"]
Format = Literal["ir", "gguf", "server", "transformers"]
WORKER_FORMATS = ("ir", "gguf", "transformers")
"""The formats of the models that our own worker process loads."""
SMALL_MATRIX_WEIGHTS = 2**22
"""A CPU may keep a matrix with fewer weights than this in two layouts."""
BYTES_PER_STATE_VALUE = 4


class Recipe(Frozen):
    """How to store a model's weights. None leaves a choice to the exporter.

    After an export, the recipe is stored as it was "applied": with the choices that the exporter made.
    """

    weights: Weights = "int8"
    group_size: int | None = None
    """The number of weights that share one int4 scale. -1 means one scale per output channel."""
    ratio: float | None = None
    """The share of weights that become int4; the rest stay int8."""
    symmetric: bool | None = None
    compression: str | None = None
    """The method for int4: a Compression, or another tool's mix. An applied recipe has None for "plain"."""
    calibration: str | None = None
    """A hash of the calibration text, to which methods such as AWQ fit the weights."""
    random_weights: bool = False
    protected: tuple[str, ...] = ()
    """Patterns for the layers that the export left with more bits, as optimum-intel advises for the model."""
    preset: str | None = None
    """The settings that optimum-intel used for the compression "preset", as JSON."""


class Footprint(Frozen):
    """The work that a token takes, as far as the weights tell."""

    bytes_per_token: int
    """The size of all the weights, without an embedding table unless that is the output head too."""
    layer_parameters: int
    """The number of weights in the model's layers, from which the arithmetic of a token is estimated."""
    has_experts: bool = False
    """Whether it is a mixture of experts, in which a token uses only some of the weights."""
    group_scales: int = 0
    """The number of scales and zero points, where groups of weights have their own, as in int4."""
    small_matrix_bytes: int = 0
    """The size of the layers' matrices that have fewer than SMALL_MATRIX_WEIGHTS weights."""


class CacheLayout(Frozen):
    """What a model keeps of the tokens that it has read, which decides the size of its KV cache."""

    values_per_token: int
    """The number of elements in one token's keys and values, over all layers."""
    head_size: int | None = None
    """The number of values in one attention head. In a quantized cache they share a scale."""
    precision: str | None = None
    """The type of those elements, where the model chooses it and not the device."""
    state_bytes: int = 0
    """What the linear-attention layers of a hybrid model keep for a sequence of any length."""
    pageable: bool = True
    """False where attention is written out as plain operations, which PagedAttention cannot replace."""
    needs_prefix_cache: bool = False
    """Whether it has Mamba layers, which GenAI 2026.4's PagedAttention updates only with a prefix cache."""
    paging_loses_positions: bool = False
    """Whether PagedAttention would run the graph, but with all tokens of a prompt at the same position."""


class MtpHead(Frozen):
    """The head for multi-token prediction in a model's folder. It is loaded only to draft tokens."""

    weights: str | None
    size_bytes: int
    cache_layout: CacheLayout


class Activations(Frozen):
    """How many values a model holds at the peak of a call, for each text that it reads."""

    per_token: int
    per_token_pair: int = 0
    """The values that grow with the square of the length, such as the scores of unfused attention."""
    logits_per_token: int = 0


class ModelInfo(Frozen):
    """A model's identity, read from its files. It holds no path but the one that the user typed."""

    source: str
    """The model as the user typed it: a Hub id, a path or a server's address."""
    name: str
    format: Format = "ir"
    content_hash: str | None = None
    revision: str | None = None
    """The Hub commit, where the model came from the Hub."""
    architecture: str | None = None
    kind: Kind = "text"
    weights: str | None = None
    """The format that holds most weights: fp16, int8, int4 and so on; of a GGUF file f16, q8_0, q4_k_m."""
    recipe: Recipe | None = None
    """The recipe as it was applied, with every choice filled in, where ovbench made the export."""
    compression: Recipe | None = None
    """The recipe that NNCF noted in the model, where another tool made the export."""
    size_bytes: int | None = None
    """The size of the weights, without those of `mtp_head`."""
    footprint: Footprint | None = None
    cache_layout: CacheLayout | None = None
    activations: Activations | None = None
    context_length: int | None = None
    vocab_size: int | None = None
    exporter_versions: dict[str, str] = {}
    head: Head | None = None
    """The kind of draft head that this is. None means a whole model."""
    mtp_head: MtpHead | None = None

    def as_draft(self) -> "ModelInfo":
        """Describe what is loaded where this is the draft model. That is only its MTP head, if it has one."""
        if self.mtp_head is None:
            return self
        return self.model_copy(
            update={**dict(self.mtp_head), "head": "mtp", "mtp_head": None, "footprint": None}
        )

    @property
    def runs_in_worker(self) -> bool:
        """Whether our worker process loads the model, which is true unless a server runs it.

        Only then do the worker's memory, libraries and settings say anything about the model.
        """
        return self.format in WORKER_FORMATS

    @property
    def is_on_this_machine(self) -> bool:
        """Whether it runs on the machine that measures it: in our worker, or in a local server."""
        return self.format != "server" or parse_address(self.source).is_loopback

    @property
    def needs_prefix_cache(self) -> bool:
        return bool(self.cache_layout and self.cache_layout.needs_prefix_cache)

    @property
    def paging_loses_positions(self) -> bool:
        return bool(self.cache_layout and self.cache_layout.paging_loses_positions)

    @property
    def has_random_weights(self) -> bool:
        return bool(self.recipe and self.recipe.random_weights)

    @property
    def size_mb(self) -> float | None:
        if not self.size_bytes:
            return self.size_bytes
        return self.size_bytes / 2**20


@dataclass(frozen=True)
class LocalModel:
    """A model that is ready to load, or to be asked, from this machine."""

    place: Path | str
    """An IR or Hugging Face folder, or a GGUF file; or the address of a server."""
    info: ModelInfo

    @property
    def location(self) -> str:
        """The path or the address as text, which is what a worker opens."""
        return str(self.place)

    @property
    def path(self) -> Path:
        assert isinstance(self.place, Path), "a server has no files here"
        return self.place


def require_alike(kinds: Mapping[str, Kind]) -> None:
    """Raise an InputError unless all these kinds of model can be compared with each other.

    The keys are the names of models or results. Language models are alike with or without vision.
    """
    (first_name, first_kind), *others = kinds.items()
    for name, kind in others:
        are_language_models = first_kind in LANGUAGE_KINDS and kind in LANGUAGE_KINDS
        if kind != first_kind and not are_language_models:
            raise InputError(
                f"{KIND_NAMES[first_kind]} ({first_name}) cannot be compared with "
                f"{KIND_NAMES[kind]} ({name}).",
                "Take each kind by itself.",
            )
