"""Tell a model's layers apart by what its config says of them, and cut a config down to its first layers.

A cut keeps the first layers, so every setting that counts layers from the start stays true. Two layers are of
one "kind" if no setting treats them differently.
"""

import re
from collections.abc import Hashable

from ovbench.models import config as configs
from ovbench.models.config import Config
from ovbench.models.layers import DEPTH_KEYS

LayerKind = tuple[Hashable, ...]

# No model is nearly this deep, and the search for probes would take long.
_MOST_LAYERS = 1000
# Every so many layers, the last one differs.
_INTERVAL_KEYS = (
    "decoder_sparse_step",
    "full_attention_interval",
    "global_attn_every_n_layers",
    "interleave_moe_layer_step",
    "moe_layer_interval",
    "sliding_window_pattern",
)
# Every so many layers one differs, from the layer that the second key gives, or else from the first.
_OFFSET_KEYS_BY_PERIOD_KEY = {
    "attn_layer_period": "attn_layer_offset",
    "expert_layer_period": "expert_layer_offset",
    "moe_layer_freq": "",
}
# So many layers at the start are dense, in a mixture of experts.
_FIRST_LAYERS_KEYS = ("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers")
# transformers gives these families an interval that their configs need not state.
_INTERVALS_BY_FAMILY = {
    "cohere2": 4,
    "gemma2": 2,
    "gemma3_text": 6,
    "gpt_oss": 2,
    "qwen3_5_moe_text": 4,
    "qwen3_5_text": 4,
    "qwen3_next": 4,
}
# This holds the settings of some layers under their numbers.
_BY_LAYER_KEY = "per_layer_config"
# These count layers from the end or in groups, so the first layers alone would be another model.
_UNCUTTABLE_KEYS = ("num_kv_shared_layers", "attention_types")
# The names of lists that hold the numbers of some layers, such as mlp_only_layers and full_attn_idxs.
_NAMES_LAYERS = re.compile(r"_layers$|_layer_(ids|indices)$|_idxs$")


def layer_kinds(config: Config) -> list[LayerKind]:
    """Return the kind of each layer. The list is empty for a config that cannot be cut."""
    section = language_section(config)
    depth = _depth(section)
    if depth > _MOST_LAYERS or any(section.get(key) for key in _UNCUTTABLE_KEYS):
        return []
    return [_kind_of_layer(section, index, depth) for index in range(depth)]


def cut_config(config: Config, layers: int) -> Config:
    """Return the config of a model that has only the first so many layers of this one."""
    section = language_section(config)
    depth = _depth(section)
    cut_section = dict(section)
    for key, value in section.items():
        if key in DEPTH_KEYS and value == depth:
            cut_section[key] = layers
        elif _lists_layer_numbers(key, value, depth):
            cut_section[key] = [index for index in value if index < layers]
        elif _has_an_item_per_layer(key, value, depth):
            cut_section[key] = value[:layers]
        elif key == _BY_LAYER_KEY and isinstance(value, dict):
            cut_section[key] = {number: value[number] for number in value if _as_index(number) < layers}
    return with_language_section(config, cut_section)


def with_language_section(config: Config, section: Config) -> Config:
    for key in configs.SECTION_KEYS:
        if isinstance(config.get(key), dict):
            return config | {key: section}
    return section


def language_section(config: Config) -> Config:
    """Return the part of a config that describes the language model."""
    for key in configs.SECTION_KEYS:
        section = config.get(key)
        if isinstance(section, dict):
            return section
    return config


def _depth(section: Config) -> int:
    return configs.positive_int(section, DEPTH_KEYS) or 0


def _kind_of_layer(section: Config, index: int, depth: int) -> LayerKind:
    """List what each setting says of one layer."""
    traits: list[Hashable] = []
    for key, value in section.items():
        if _lists_layer_numbers(key, value, depth):
            traits.append(index in value)
        elif _has_an_item_per_layer(key, value, depth):
            traits.append(repr(value[index]))
        elif key == _BY_LAYER_KEY and isinstance(value, dict):
            traits.append(repr([value[number] for number in value if _as_index(number) == index]))
        elif type(value) is int and value > 0:
            traits.append(_is_singled_out(section, key, index))
    if not section.get("layer_types") and not configs.positive_int(section, _INTERVAL_KEYS):
        interval = _INTERVALS_BY_FAMILY.get(configs.model_type(section) or "", 1)
        traits.append((index + 1) % interval == 0)
    return tuple(traits)


def _is_singled_out(section: Config, key: str, index: int) -> bool:
    """Tell whether the number under this key sets a layer apart from others."""
    number: int = section[key]
    if key in _INTERVAL_KEYS:
        return (index + 1) % number == 0
    if key in _OFFSET_KEYS_BY_PERIOD_KEY:
        offset = configs.positive_int(section, (_OFFSET_KEYS_BY_PERIOD_KEY[key],)) or 0
        return index % number == offset
    if key in _FIRST_LAYERS_KEYS:
        return index < number
    if key == "max_window_layers" and section.get("use_sliding_window"):
        return index < number
    return False


def _as_index(number: str) -> int:
    """Read a key such as "05". Any other counts as -1, so that it stays for transformers to judge."""
    return int(number) if number.isdecimal() else -1


def _lists_layer_numbers(key: str, value: object, depth: int) -> bool:
    if not isinstance(value, list) or not _NAMES_LAYERS.search(key):
        return False
    if not all(type(item) is int for item in value):
        return False
    # no_rope_layers has such a name too, but holds a 0 or a 1 for each layer.
    return len(value) != depth or value == list(range(depth))


def _has_an_item_per_layer(key: str, value: object, depth: int) -> bool:
    """Tell whether a setting is a list with an item for each layer, or a pattern with a letter for each."""
    if isinstance(value, str):
        return key.endswith("_pattern") and len(value) == depth
    return isinstance(value, list) and len(value) == depth and not key.endswith("token_id")
