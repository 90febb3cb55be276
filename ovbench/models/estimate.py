"""What can be told of a model before it is downloaded or exported. Every figure errs on the small side."""

from typing import TYPE_CHECKING

from ovbench.models import config as configs
from ovbench.models.disk import require_space
from ovbench.models.recipe import stored_as
from ovbench.models.resolve import fetch
from ovbench.models.source import MTP_XML, Source, bin_name
from ovbench.schema.model import CacheLayout, ModelInfo, Recipe
from ovbench.schema.progress import Progress

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BYTES_PER_WEIGHT = {"fp32": 4.0, "fp16": 2.0, "int8": 1.0, "int4": 0.5}
_TOKENIZER = "tokenizer.json"
_ATTENTION_LAYERS = ("full_attention", "sliding_attention")
# Settings of models in which some layers keep a compressed cache, share one, or keep none.
_SMALLER_CACHE_KEYS = ("kv_lora_rank", "num_kv_shared_layers", "full_attention_interval", "full_attn_idxs")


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
    model = with_estimated_weights(source, stand_in)
    return model.model_copy(update={"cache_layout": estimated_cache_layout(source)})


def with_estimated_weights(source: Source, stand_in: ModelInfo) -> ModelInfo:
    """Copy a model's provisional description, `stand_in`, with the size and format its weights will have."""
    mtp_bytes = source.files.get(bin_name(MTP_XML), 0)
    if stand_in.head == "mtp":
        # Before an export, nothing tells the head's share of the weights.
        return stand_in.model_copy(update={"size_bytes": mtp_bytes})
    if source.needs_export:
        weights = stored_as(stand_in.recipe or Recipe())
        size_bytes = int(source.parameters * _BYTES_PER_WEIGHT[weights])
        return stand_in.model_copy(update={"size_bytes": size_bytes, "weights": weights})
    size_bytes = sum(source.files.values()) - mtp_bytes
    return stand_in.model_copy(update={"size_bytes": size_bytes, "weights": source.ir_weights})


def estimated_cache_layout(source: Source) -> CacheLayout | None:
    """Work out the size of the KV cache from the config.

    None means that some layers have no ordinary attention, or that the config lacks a size.
    """
    text_config = source.config.get("text_config")
    config = text_config if isinstance(text_config, dict) else source.config
    if configs.has_mamba_layers(config) or any(config.get(key) for key in _SMALLER_CACHE_KEYS):
        return None
    layer_types = config.get("layer_types") or []
    if not isinstance(layer_types, list) or any(kind not in _ATTENTION_LAYERS for kind in layer_types):
        return None
    sizes = {key: size for key, size in config.items() if type(size) is int and size > 0}
    if not sizes.keys() >= {"num_hidden_layers", "num_key_value_heads", "num_attention_heads", "hidden_size"}:
        return None
    head_size = sizes.get("head_dim", sizes["hidden_size"] // sizes["num_attention_heads"])
    keys_per_token = sizes["num_hidden_layers"] * sizes["num_key_value_heads"] * head_size
    # The cache holds as many values as keys.
    return CacheLayout(values_per_token=2 * keys_per_token)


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
