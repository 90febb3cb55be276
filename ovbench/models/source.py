"""What the user's MODEL turned out to be, and which of its files matter.

IR is OpenVINO's format, in which a graph is an .xml file with its weights in a .bin file. A checkpoint is a
Hugging Face model that has yet to be exported to IR. `typed` is the MODEL argument as the user typed it.
`names` are always the names of a model's files, and `sizes` their sizes in bytes, by name.
"""

import os
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ovbench.models import config as configs
from ovbench.models.layers import least_parameters
from ovbench.schema.address import is_address, parse_address
from ovbench.schema.base import content_id
from ovbench.schema.model import WORKER_FORMATS, Activations, Format, Head, Kind

MODEL_XML = "openvino_model.xml"
VISION_XML = "openvino_language_model.xml"
SPEECH_XML = "openvino_decoder_model.xml"
GRAPHS = (MODEL_XML, VISION_XML, SPEECH_XML)
"""An IR folder has one of these as its main graph. Vision and speech models have side graphs as well."""
MTP_XML = "openvino_mtp_model.xml"
"""The side graph of a head for multi-token prediction."""
_REQUIRED_SIDE_GRAPHS = {
    VISION_XML: ("openvino_text_embeddings_model.xml", "openvino_vision_embeddings_model.xml"),
    SPEECH_XML: ("openvino_encoder_model.xml",),
}
_GRAPH_FILE = re.compile(r"(openvino_\w+_model)\.(xml|bin)")
TOKENIZER_IR = (
    "openvino_tokenizer.xml",
    "openvino_tokenizer.bin",
    "openvino_detokenizer.xml",
    "openvino_detokenizer.bin",
)
HUB_PREFIX = "hf://"
MODEL_MAY_BE = (
    "MODEL may be a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct, a Hugging Face folder, "
    "an OpenVINO IR folder or a Hub repository of one, a .gguf file, or the http(s):// address of a server."
)
_HUB_ID = re.compile(r"(\w([\w.-]*\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_GGUF_PART = re.compile(r"(?P<model>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
SMALL_FILES = (".json", ".txt", ".model", ".tiktoken", ".jinja")
"""The suffixes of a model's settings and of its tokenizer's files."""
_READ_BY_LIBRARIES = re.compile(
    r"((generation|processor|preprocessor|video_preprocessor|pooling)_)?config\.json|.*\.index\.json"
    r"|(.*tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|normalizer|openvino|ovbench).*"
    r"|.*\.(model|tiktoken)"
)
# GGUF files with these words hold a vision projector or an importance matrix, and no model.
_AUXILIARY_GGUF = re.compile(r"mmproj|imatrix", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A model that was found and passed every check that needs no weights."""

    typed: str
    """The model as the user named it."""
    needs_export: bool
    config: configs.Config
    files: dict[str, int]
    """The sizes of the files that are needed, by name."""
    folder: Path | None = None
    """The local folder of its files. It is None for a model on the Hub or on a server."""
    hub_id: str | None = None
    revision: str | None = None
    offline_reason: str | None = None
    """Why `revision` is the cached one rather than the Hub's newest."""
    trust_remote_code: bool = False
    format: Format = "ir"
    """The format that it has once it is ready. The `files` of a GGUF model are its parts, in order."""
    calibration: str | None = None
    """The user's calibration text, for a compression that fits the weights to a text."""
    kind: Kind = "text"
    counted_parameters: int | None = None
    """A checkpoint's parameter count, from its safetensors headers or from the Hub."""
    ir_weights: str | None = None
    """For an IR on the Hub, the format that most of its weights have, such as "int4"."""
    head: Head | None = None
    """The kind of draft head that this is. None means a whole model."""
    cut_from: "Source | None" = None
    """The model of which this has only some layers. It is exported as that is, and cleared with it."""

    @property
    def runs_in_worker(self) -> bool:
        """Whether ovbench loads the model in its own worker process, as it does for all but a server."""
        return self.format in WORKER_FORMATS

    @property
    def reranks_as_language_model(self) -> bool:
        """Whether it is a language model that ranks documents by its scores for "yes" and "no"."""
        return self.kind == "reranking" and configs.can_rerank_as_language_model(self.config)

    @property
    def name(self) -> str:
        return display_name(self.typed)

    @property
    def context_length(self) -> int | None:
        return configs.context_length(self.config)

    @property
    def weight_bytes(self) -> int:
        """The size of a checkpoint's weights. Without their files, it is a low estimate from the config."""
        stored_bytes = sum(self.files[name] for name in weight_files(self.files))
        return stored_bytes or least_parameters(self.config) * self._stated_bytes_per_weight

    @property
    def parameters(self) -> int:
        """A checkpoint's parameter count.

        It is worked out from the size only if nothing was counted, since a config may state a wrong dtype.
        """
        return self.counted_parameters or self.weight_bytes // self._stated_bytes_per_weight

    @property
    def _stated_bytes_per_weight(self) -> int:
        return 2 if configs.is_16_bit(self.config) else 4

    @property
    def origin(self) -> str:
        """A hash of the place that the model comes from."""
        if self.cut_from:
            return self.cut_from.origin
        return origin_id(self.folder or self.hub_id or self.typed)

    def activations(self, *, has_fused_attention: bool = True) -> Activations | None:
        """Estimate the values that the model holds while it reads its input.

        Only the model's graph tells whether its attention is fused, so the caller has to say. None means
        a speech model, or a config that gives no width.
        """
        if self.kind == "speech":
            return None
        estimate = configs.activations(self.config, has_fused_attention=has_fused_attention)
        if estimate and self.reranks_as_language_model:
            # It makes logits for its whole vocabulary at every position, though only two are read.
            vocab_size = configs.vocab_size(self.config) or 0
            return estimate.model_copy(update={"logits_per_token": vocab_size})
        return estimate


def origin_id(place: Path | str) -> str:
    """Return a hash that identifies a folder or a Hub id, without giving the path away."""
    if isinstance(place, Path):
        return content_id(os.path.normcase(place.resolve()))
    # Hub ids ignore letter case.
    return content_id(place.lower())


def part_names(name: str) -> list[str]:
    """List all files of the GGUF model that this file belongs to. Most models are a single file."""
    part = _GGUF_PART.fullmatch(name)
    if not part or int(part["count"]) == 0:
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['model']}-{number:05}-of-{part['count']}.gguf" for number in numbers]


def display_name(typed: str) -> str:
    """Return a model's short name for tables and messages, from its path, Hub id or server address."""
    if is_address(typed):
        return parse_address(typed).name
    path = Path(os.path.abspath(typed.removeprefix(HUB_PREFIX)))  # noqa: PTH100 - keep a symlink's own name
    if path.suffix == ".gguf":
        part = _GGUF_PART.fullmatch(path.name)
        return part["model"] if part else path.stem
    folder = path.parent if path.name in GRAPHS else path
    # The Hub's cache keeps a model in models--ORG--NAME/snapshots/COMMIT.
    repository = folder.parent.parent.name
    if folder.parent.name == "snapshots" and repository.startswith("models--"):
        _, _, name = repository.rpartition("--")
        return name
    return folder.name or typed


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text)) and "--" not in text and ".." not in text


def graph_name(names: Collection[str]) -> str:
    """Return the name of the main graph among the files of an IR folder, or the usual one if it has none."""
    for graph in GRAPHS:
        if graph in names:
            return graph
    return MODEL_XML


def graph_in(folder: Path) -> Path:
    """Return the path of the main graph in an IR folder, or the usual path if it has none."""
    present = [name for name in GRAPHS if (folder / name).exists()]
    return folder / graph_name(present)


def bin_name(xml_name: str) -> str:
    """Return the name of the file that holds a graph's weights."""
    return xml_name.removesuffix("xml") + "bin"


def ir_graphs(names: Collection[str], *, with_tokenizer: bool = True) -> list[str]:
    """List the .xml files that an IR needs, with its tokenizer's last. Some may be missing from `names`."""
    main_graph = graph_name(names)
    graphs = {main_graph}
    if main_graph in _REQUIRED_SIDE_GRAPHS:
        graphs.update(_REQUIRED_SIDE_GRAPHS[main_graph])
        # Some families have more side graphs. A graph counts as needed if its .xml or its .bin is there.
        for name in names:
            if match := _GRAPH_FILE.fullmatch(name):
                graphs.add(f"{match[1]}.xml")
    if not with_tokenizer:
        return sorted(graphs)
    tokenizer_graphs = [name for name in TOKENIZER_IR if name.endswith(".xml")]
    return sorted(graphs) + tokenizer_graphs


def ir_files(names: Collection[str], *, with_tokenizer: bool = True) -> list[str]:
    """List the .xml and .bin files that an IR needs, and that identify it. `names` may lack some."""
    files = []
    for xml_name in ir_graphs(names, with_tokenizer=with_tokenizer):
        files += [xml_name, bin_name(xml_name)]
    return files


def file_sizes(folder: Path) -> dict[str, int]:
    """Return the sizes of a folder's files by name. Of its subfolders, only those that are read count."""
    names = [path.name for path in folder.iterdir()]
    names += configs.IN_SUBFOLDERS
    return {name: (folder / name).stat().st_size for name in names if (folder / name).is_file()}


def copy_file(name: str, source: Path, target: Path) -> None:
    """Copy one of the files that `file_sizes` names, which may lie in a subfolder, to another folder."""
    (target / name).parent.mkdir(exist_ok=True)
    shutil.copyfile(source / name, target / name)


def holds_ir(names: Collection[str]) -> bool:
    """Tell whether the files are an IR. An incomplete one counts, so that an error can say what it lacks."""
    if graph_name(names) in names:
        return True
    has_ir_file = any(name.startswith("openvino_") and name.endswith((".xml", ".bin")) for name in names)
    return has_ir_file and not weight_files(names)


def weight_files(names: Collection[str]) -> list[str]:
    """List the weight files that transformers would load. Many checkpoints hold theirs in several formats."""
    for single_file, shard_pattern in (
        ("model.safetensors", r"(?!consolidated|adapter)[^/]+\.safetensors"),
        ("pytorch_model.bin", r"pytorch_model[^/]+\.bin"),
    ):
        if single_file in names:
            return [single_file]
        if f"{single_file}.index.json" in names:
            return [name for name in names if re.fullmatch(shard_pattern, name)]
    return []


def needed_files(sizes: dict[str, int], *, trust_remote_code: bool) -> dict[str, int]:
    """Keep the sizes of only the files that an IR or a checkpoint needs, with the small files first."""
    suffixes: tuple[str, ...] = SMALL_FILES
    if holds_ir(sizes):
        large_files = [name for name in ir_files(sizes) if name in sizes]
    else:
        large_files = weight_files(sizes)
        if trust_remote_code:
            suffixes += (".py",)
    within_reach = [name for name in sizes if "/" not in name or name in configs.IN_SUBFOLDERS]
    small_files = [name for name in within_reach if name.endswith(suffixes)]
    return {name: sizes[name] for name in sorted(small_files) + sorted(large_files)}


def is_ever_read(name: str) -> bool:
    """Tell whether exporting or loading a model may read this file. Neither reads data_config.json, say."""
    if not name.endswith(SMALL_FILES) or name in (*configs.EMBEDDER_FILES, configs.TOOL_TEMPLATE):
        return True
    return bool(_READ_BY_LIBRARIES.fullmatch(name))


def split_file(typed: str) -> tuple[str, str | None]:
    """Split ORG/REPO/FILE.gguf into the Hub id and the file. Other text comes back whole, with None."""
    match = re.fullmatch(r"([^/]+/[^/]+)/(.+\.gguf)", typed)
    if not match:
        return typed, None
    return match[1], match[2]


def gguf_models(names: Collection[str]) -> list[str]:
    """List the GGUF models among the files, each by the name of its first part."""
    files = [name for name in names if name.endswith(".gguf") and not _AUXILIARY_GGUF.search(name)]
    first_parts = {part_names(name)[0] for name in files}
    return sorted(first_parts)
