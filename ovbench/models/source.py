"""What the user's MODEL turned out to be, and which of its files matter."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from ovbench.models import config as configs
from ovbench.schema.address import is_address, parse_address
from ovbench.schema.base import content_id
from ovbench.schema.model import WORKER_FORMATS, Activations, Format, Kind

MODEL_XML = "openvino_model.xml"
VISION_XML = "openvino_language_model.xml"
SPEECH_XML = "openvino_decoder_model.xml"
GRAPHS = (MODEL_XML, VISION_XML, SPEECH_XML)
"""A folder has one of these. The last two have further graphs beside them."""
_ALWAYS_BESIDE = {
    VISION_XML: ("openvino_text_embeddings_model", "openvino_vision_embeddings_model"),
    SPEECH_XML: ("openvino_encoder_model",),
}
TOKENIZER_IR = tuple(f"openvino_{part}tokenizer.{suffix}" for part in ("", "de") for suffix in ("xml", "bin"))
HUB_PREFIX = "hf://"
MODEL_MAY_BE = (
    "MODEL may be a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct, a Hugging Face folder, "
    "an OpenVINO IR folder or a Hub repository of one, a .gguf file, or the http(s):// address of a server."
)
_HUB_ID = re.compile(r"(\w([\w.-]*\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_GGUF_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
SMALL_FILES = (".json", ".txt", ".model", ".tiktoken", ".jinja")
_READ_BY_LIBRARIES = re.compile(
    r"((generation|processor|preprocessor|video_preprocessor|pooling)_)?config\.json|.*\.index\.json"
    r"|(.*tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|normalizer|openvino|ovbench).*"
    r"|.*\.(model|tiktoken)"
)
_NO_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A model that was found and passed every check that needs no weights."""

    typed: str
    needs_export: bool
    config: configs.Config
    files: dict[str, int]
    """The sizes of the files that are needed, by name."""
    folder: Path | None = None
    """None for a model on the Hub or on a server."""
    hub_id: str | None = None
    revision: str | None = None
    offline_reason: str | None = None
    """Why `revision` is the cached one rather than the Hub's newest."""
    trust_remote_code: bool = False
    format: Format = "ir"
    """Once it is ready. The `files` of a GGUF model are its parts, in order."""
    calibration: str | None = None
    """The user's text for a recipe that is fitted to one."""
    kind: Kind = "text"
    counted_parameters: int | None = None
    """Of a checkpoint, by its headers or as the Hub counted them."""
    ir_weights: str | None = None
    """The format that holds most weights of an IR on the Hub."""

    @property
    def runs_in_worker(self) -> bool:
        """Whether a worker of ours will load it, as `ModelInfo.runs_in_worker` says once it is ready."""
        return self.format in WORKER_FORMATS

    @property
    def reranks_as_language_model(self) -> bool:
        return self.kind == "reranking" and configs.can_rerank_as_language_model(self.config)

    @property
    def name(self) -> str:
        return display_name(self.typed)

    @property
    def context_length(self) -> int | None:
        return configs.context_length(self.config)

    @property
    def weight_bytes(self) -> int:
        """Of a model that needs exporting. Without its weights, a low figure from its config."""
        stored = sum(self.files[name] for name in weight_files(self.files))
        return stored or configs.least_parameters(self.config) * self._stated_bytes_per_weight

    @property
    def parameters(self) -> int:
        """Of a model that needs exporting. A config may state another type than the weights have."""
        return self.counted_parameters or self.weight_bytes // self._stated_bytes_per_weight

    @property
    def _stated_bytes_per_weight(self) -> int:
        return 2 if configs.is_16_bit(self.config) else 4

    @property
    def origin(self) -> str:
        return origin_id(self.folder or self.hub_id or self.typed)

    def activations(self, *, has_fused_attention: bool = True) -> Activations | None:
        """Estimate those of an embedding model or a reranker. Only its graph tells how it attends."""
        if self.kind not in ("embedding", "reranking"):
            return None
        estimate = configs.activations(self.config, has_fused_attention=has_fused_attention)
        if estimate and self.reranks_as_language_model:
            # It scores its whole vocabulary at every position, though only two scores of the last are read.
            return estimate.model_copy(update={"logits_per_token": configs.vocab_size(self.config) or 0})
        return estimate


def origin_id(place: Path | str) -> str:
    """Identifies a folder or a Hub id without giving the path away. Hub ids ignore letter case."""
    return content_id(os.path.normcase(place.resolve()) if isinstance(place, Path) else place.lower())


def part_names(name: str) -> list[str]:
    """All files of the GGUF model that this one belongs to."""
    part = _GGUF_PART.fullmatch(name)
    count = int(part[2]) if part else 0
    return [f"{part[1]}-{number + 1:05}-of-{part[2]}.gguf" for number in range(count) if part] or [name]


def display_name(typed: str) -> str:
    if is_address(typed):
        return parse_address(typed).name
    path = Path(os.path.abspath(typed.removeprefix(HUB_PREFIX)))  # noqa: PTH100 - keep a symlink's own name
    if path.suffix == ".gguf":
        return part[1] if (part := _GGUF_PART.fullmatch(path.name)) else path.stem
    folder = path.parent if path.name in GRAPHS else path
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name or typed


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text)) and "--" not in text and ".." not in text


def graph_name(names: Iterable[str]) -> str:
    """Of the main graph, among the files of an IR folder."""
    return min(set(names) & set(GRAPHS), key=GRAPHS.index, default=MODEL_XML)


def graph_in(folder: Path) -> Path:
    return folder / graph_name(name for name in GRAPHS if (folder / name).exists())


def ir_files(names: Collection[str]) -> list[str]:
    """Those that a model needs, and that are its identity. Some may be missing from `names`."""
    graphs = {graph_name(names)}
    if always := _ALWAYS_BESIDE.get(graph_name(names)):
        stems = (name[:-4] for name in names if re.fullmatch(r"openvino_\w+_model\.(xml|bin)", name))
        graphs |= {f"{stem}.xml" for stem in (*stems, *always)}
    pairs = ((xml, xml.removesuffix("xml") + "bin") for xml in sorted(graphs))
    return [*(name for pair in pairs for name in pair), *TOKENIZER_IR]


def file_sizes(folder: Path) -> dict[str, int]:
    names = (*(path.name for path in folder.iterdir()), configs.POOLING)
    return {name: (folder / name).stat().st_size for name in names if (folder / name).is_file()}


def holds_ir(names: Collection[str]) -> bool:
    """True also for what is left of an IR, so that the error can name the missing file."""
    remains = any(name.startswith("openvino_") and name.endswith((".xml", ".bin")) for name in names)
    return graph_name(names) in names or (remains and not weight_files(names))


def weight_files(names: Collection[str]) -> list[str]:
    """The one set of weights that transformers would load. Repositories often hold several."""
    for single, shard in (
        ("model.safetensors", r"(?!consolidated|adapter)[^/]+\.safetensors"),
        ("pytorch_model.bin", r"pytorch_model[^/]+\.bin"),
    ):
        if single in names:
            return [single]
        if f"{single}.index.json" in names:
            return [name for name in names if re.fullmatch(shard, name)]
    return []


def needed_files(sizes: dict[str, int], *, trust_remote_code: bool) -> dict[str, int]:
    if holds_ir(sizes):
        large = [name for name in ir_files(sizes) if name in sizes]
        suffixes: tuple[str, ...] = SMALL_FILES
    else:
        large = weight_files(sizes)
        suffixes = (*SMALL_FILES, ".py") if trust_remote_code else SMALL_FILES
    small = [
        name for name in sizes if name.endswith(suffixes) and ("/" not in name or name == configs.POOLING)
    ]
    return {name: sizes[name] for name in (*sorted(small), *sorted(large))}


def is_ever_read(name: str) -> bool:
    """Tell a file that shapes the model from one such as data_config.json, which only lies beside it."""
    if not name.endswith(SMALL_FILES) or name in configs.EMBEDDER_FILES:
        return True
    return bool(_READ_BY_LIBRARIES.fullmatch(name))


def split_file(typed: str) -> tuple[str, str | None]:
    """ORG/REPO and the file in ORG/REPO/FILE.gguf."""
    found = re.fullmatch(r"([^/]+/[^/]+)/(.+\.gguf)", typed)
    return (found[1], found[2]) if found else (typed, None)


def gguf_models(names: Collection[str]) -> list[str]:
    """The first part of each."""
    files = (name for name in names if name.endswith(".gguf") and not _NO_MODEL.search(name))
    return sorted({part_names(name)[0] for name in files})
