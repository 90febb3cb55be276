"""What can be told of a model before it is downloaded or exported."""

from typing import TYPE_CHECKING, get_args

from ovbench.models import config as configs
from ovbench.models.disk import require_space
from ovbench.models.export_size import export_size
from ovbench.models.layers import cache_layout
from ovbench.models.recipe import stored_as
from ovbench.models.resolve import fetch
from ovbench.models.source import MTP_XML, Source, bin_name
from ovbench.schema.model import LANGUAGE_KINDS, ModelInfo, Recipe, Weights
from ovbench.schema.progress import Progress

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TOKENIZER = "tokenizer.json"
_UNQUANTIZED = ("fp32", "fp16")


def is_ready_locally(source: Source, recipe: Recipe | None) -> bool:
    """Tell whether a model can be opened without a download, an export or a request to a server."""
    if not source.runs_in_worker:
        return False
    if source.needs_export:
        from ovbench.models import cache

        request = cache.request_id(source, recipe or Recipe())
        return cache.find_export(source, request, Progress()) is not None
    if source.folder:
        return True
    from ovbench.models import hub

    return hub.download_need(source).size_bytes == 0


def check_download_or_export(source: Source, recipe: Recipe | None) -> None:
    """Raise what the download or the export of a model would raise before it began."""
    if source.needs_export:
        from ovbench.models.export import check_export

        check_export(source, recipe or Recipe())
    elif source.hub_id:
        from ovbench.models import hub

        require_space(hub.download_need(source))


def estimated_model(source: Source, stand_in: ModelInfo) -> ModelInfo:
    """Copy a model's provisional description, `stand_in`, with all the sizes that decide its memory."""
    if stand_in.head == "mtp":
        # Before an export, nothing tells the head's share of the weights.
        return stand_in.model_copy(update={"size_bytes": source.files.get(bin_name(MTP_XML), 0)})
    model = _as_exported(source, stand_in) if source.needs_export else _as_stored(source, stand_in)
    if source.kind not in LANGUAGE_KINDS:
        return model.model_copy(update={"footprint": None})

    layout = cache_layout(source.config)
    if layout and model.weights in _UNQUANTIZED:
        # The exporter asks for this in the graph.
        layout = layout.model_copy(update={"precision": "f16"})
    sizes = {
        "cache_layout": layout,
        "activations": source.activations(),
        "vocab_size": configs.vocab_size(source.config),
    }
    return model.model_copy(update=sizes)


def _as_exported(source: Source, stand_in: ModelInfo) -> ModelInfo:
    recipe = stand_in.recipe or Recipe()
    size = export_size(source, recipe)
    weights = {"weights": stored_as(recipe), "size_bytes": size.size_bytes, "footprint": size.footprint}
    return stand_in.model_copy(update=weights)


def _as_stored(source: Source, stand_in: ModelInfo) -> ModelInfo:
    """Describe the weights of an IR or a GGUF model by its files. An IR counts as if it were our export."""
    names = {name for name in source.files if name.endswith(("model.bin", ".gguf"))} - {bin_name(MTP_XML)}
    size_bytes = sum(source.files[name] for name in names)
    footprint = None
    if source.ir_weights in get_args(Weights):
        recipe = Recipe(weights=source.ir_weights)
        footprint = export_size(source, recipe).footprint
    weights = {"weights": source.ir_weights, "size_bytes": size_bytes, "footprint": footprint}
    return stand_in.model_copy(update=weights)


def original_tokenizer(source: Source) -> "Tokenizer | None":
    """Open the model's tokenizer.json, which counts tokens before there is an exported tokenizer.

    None means that the file is missing or damaged.
    """
    if _TOKENIZER not in source.files:
        return None
    from tokenizers import Tokenizer

    path = fetch(source, [_TOKENIZER]) / _TOKENIZER
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception:  # The library has no exception class of its own.
        return None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
