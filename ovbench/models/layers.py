"""Work out from a config what a language model's layers hold: their weight matrices and their cache.

Families have different keys for the same size. What a config does not tell is left out, so counts err low.
A hybrid model has attention in some layers, and in the others a state of a fixed size, as Mamba does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ovbench.models import config as configs
from ovbench.models.config import Config
from ovbench.schema.model import BYTES_PER_STATE_VALUE, CacheLayout

DEPTH_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention", "attention", "*")
_STATE_KINDS = ("linear_attention", "mamba", "conv", "M")
# In these hybrids a feed-forward part is a layer of its own, with neither attention nor a state.
_ONE_PART_KEYS = ("hybrid_override_pattern", "layers_block_type")
_DENSE_KINDS = ("mlp", "-")
_SPARSE_KINDS = ("moe", "E")
_SHARED_EXPERT_KEYS = (
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "moe_shared_expert_intermediate_size",
)
_ACTIVATION_KEYS = ("hidden_act", "mlp_hidden_act", "hidden_activation", "activation_function", "activation")


@dataclass(frozen=True)
class Matrices:
    """A number of weight matrices of one shape."""

    count: int
    inputs: int
    outputs: int
    are_experts: bool = False

    @property
    def parameters(self) -> int:
        return self.count * self.inputs * self.outputs


@dataclass(frozen=True)
class _Heads:
    """The sizes of a layer's attention."""

    queries: int
    keys: int
    """The number of heads that have keys and values, which several heads of queries may share."""
    key_size: int
    value_size: int

    @property
    def values_per_token(self) -> int:
        return self.keys * (self.key_size + self.value_size)


def least_parameters(config: Config) -> int:
    """Count the weights of the layers, the embedding and the output head, as far as the config tells."""
    # transformers may leave the key out where the embedding is the output head too.
    tables = 2 if configs.setting(config, "tie_word_embeddings") is False else 1
    in_tables = tables * table_parameters(config) + layer_table_parameters(config)
    return in_tables + parameters_of(layer_matrices(config))


def parameters_of(matrices: Sequence[Matrices]) -> int:
    return sum(group.parameters for group in matrices)


def expert_parameters(config: Config) -> int:
    return parameters_of([group for group in layer_matrices(config) if group.are_experts])


def table_parameters(config: Config) -> int:
    """Count the weights of the embedding. The output head has as many."""
    return _width(config) * (configs.vocab_size(config) or 0)


def layer_table_parameters(config: Config) -> int:
    """Count the weights of a second embedding with a part for each layer, as Gemma 3n and 4 have."""
    return (
        _size(config, "vocab_size_per_layer_input")
        * _size(config, "hidden_size_per_layer_input")
        * _depth(config)
    )


def layer_matrices(config: Config) -> list[Matrices]:
    """List the weight matrices of all layers."""
    attention_layers, state_layers = _layer_counts(config)
    matrices = _attention_matrices(config, attention_layers) + _state_matrices(config, state_layers)
    matrices += _feed_forward_matrices(config)
    return [group for group in matrices if group.parameters]


def cache_layout(config: Config) -> CacheLayout | None:
    """Work out the size of the KV cache and of a hybrid's states, or return None if the config lacks it."""
    attention_layers, state_layers = _layer_counts(config)
    heads = _heads(config)
    if heads is None or not attention_layers:
        return None
    # These layers, the last ones, read the keys and values of an earlier one.
    attention_layers = max(1, attention_layers - _size(config, "num_kv_shared_layers"))
    other_heads = [own for index, own in _other_heads(config, heads).items() if index < attention_layers]
    usual_values = (attention_layers - len(other_heads)) * heads.values_per_token
    return CacheLayout(
        values_per_token=usual_values + sum(own.values_per_token for own in other_heads),
        head_size=heads.value_size,
        state_bytes=BYTES_PER_STATE_VALUE * state_layers * _state_values(config),
        needs_prefix_cache=bool(state_layers) and configs.has_mamba_layers(config),
    )


def _size(config: Config, *keys: str) -> int:
    return configs.positive_int(config, keys) or 0


def _width(config: Config) -> int:
    return configs.hidden_size(config) or 0


def _depth(config: Config) -> int:
    return _size(config, *DEPTH_KEYS)


def _layer_counts(config: Config) -> tuple[int, int]:
    """Count the layers that have attention, and those that have a state."""
    depth = _depth(config)
    if _size(config, "mamba_d_ssm"):
        # Falcon-H1 has both in each layer.
        return depth, depth
    for key in ("layer_types", *_ONE_PART_KEYS):
        kinds = configs.setting(config, key)
        if kinds and isinstance(kinds, list | str):
            attention_layers = sum(kind in _ATTENTION_KINDS for kind in kinds)
            return attention_layers, sum(kind in _STATE_KINDS for kind in kinds)

    places = configs.setting(config, "full_attn_idxs") or configs.setting(config, "attn_layer_indices")
    if isinstance(places, list):
        attention_layers = min(len(places), depth)
    elif interval := _size(config, "full_attention_interval", "attn_layer_period"):
        attention_layers = depth // interval
    elif configs.has_mamba_layers(config):
        attention_layers = 0
    else:
        attention_layers = depth
    return attention_layers, depth - attention_layers


def _heads(config: Config) -> _Heads | None:
    queries = _size(config, *HEAD_KEYS)
    if not queries or _width(config) < queries:
        return None
    head_size = _size(config, "head_dim", "kv_channels") or _width(config) // queries
    if _size(config, "kv_lora_rank"):
        # Latent attention could keep a compressed cache, but an export keeps whole keys and values.
        key_size = _size(config, "qk_nope_head_dim") + _size(config, "qk_rope_head_dim")
        return _Heads(queries, queries, key_size, _size(config, "v_head_dim") or head_size)
    keys = _size(config, "num_key_value_heads", "multi_query_group_num", "num_kv_heads") or queries
    if configs.setting(config, "multi_query") and not configs.setting(config, "new_decoder_architecture"):
        keys = 1
    return _Heads(queries, keys, head_size, head_size)


def _other_heads(config: Config, usual: _Heads) -> dict[int, _Heads]:
    """Return by their index the layers whose heads have other sizes, as Gemma 4's global layers do."""
    settings_by_layer: dict[int, Config] = {}
    kinds = configs.setting(config, "layer_types")
    if _size(config, "global_head_dim") and isinstance(kinds, list):
        of_global_layers = {"head_dim": _size(config, "global_head_dim")}
        if configs.setting(config, "attention_k_eq_v"):
            of_global_layers["num_key_value_heads"] = _size(config, "num_global_key_value_heads")
        settings_by_layer = {
            index: of_global_layers for index, kind in enumerate(kinds) if kind == "full_attention"
        }
    # transformers saves the same in this form.
    by_number = configs.setting(config, "per_layer_config")
    if isinstance(by_number, dict):
        for number, settings in by_number.items():
            if number.isdecimal() and isinstance(settings, dict):
                settings_by_layer[int(number)] = settings

    heads_by_layer = {}
    for index, settings in settings_by_layer.items():
        size = _size(settings, "head_dim") or usual.key_size
        keys = _size(settings, "num_key_value_heads") or usual.keys
        heads_by_layer[index] = replace(usual, keys=keys, key_size=size, value_size=size)
    return heads_by_layer


def _attention_matrices(config: Config, layers: int) -> list[Matrices]:
    heads = _heads(config)
    if heads is None:
        return []
    width = _width(config)
    query_width = heads.queries * heads.key_size
    matrices = [Matrices(layers, heads.queries * heads.value_size, width)]
    if query_rank := _size(config, "q_lora_rank"):
        matrices += [Matrices(layers, width, query_rank), Matrices(layers, query_rank, query_width)]
    else:
        matrices.append(Matrices(layers, width, query_width))
    if rank := _size(config, "kv_lora_rank"):
        expanded_width = heads.keys * (_size(config, "qk_nope_head_dim") + heads.value_size)
        matrices += [Matrices(layers, width, rank), Matrices(layers, rank, expanded_width)]
    else:
        matrices.append(Matrices(2 * layers, width, heads.keys * heads.key_size))
    return matrices


def _state_matrices(config: Config, layers: int) -> list[Matrices]:
    """List the projections into and out of the layers that have a state."""
    width = _width(config)
    key_width, value_width = _linear_attention_widths(config)
    if value_width:
        inner_width = value_width
        projected_width = 2 * key_width + 2 * value_width
    elif configs.has_mamba_layers(config):
        inner_width = _mamba_width(config)
        projected_width = 2 * inner_width
    else:
        # A short convolution has two gates beside its input.
        inner_width = width
        projected_width = 3 * width
    return [Matrices(layers, width, projected_width), Matrices(layers, inner_width, width)]


def _state_values(config: Config) -> int:
    """Count the values that one layer keeps for a sequence: its state, and the window of its convolution."""
    key_width, value_width = _linear_attention_widths(config)
    if value_width:
        window = (2 * key_width + value_width) * _size(config, "linear_conv_kernel_dim")
        return window + value_width * _size(config, "linear_key_head_dim")
    if configs.has_mamba_layers(config):
        state_size = _size(config, "mamba_d_state", "ssm_state_size")
        channels = _mamba_width(config) + 2 * _size(config, "mamba_n_groups", "n_groups") * state_size
        window = channels * _size(config, "mamba_d_conv", "conv_kernel")
        return window + _mamba_width(config) * state_size
    return _width(config) * _size(config, "conv_L_cache")


def _linear_attention_widths(config: Config) -> tuple[int, int]:
    key_width = _size(config, "linear_num_key_heads") * _size(config, "linear_key_head_dim")
    value_width = _size(config, "linear_num_value_heads") * _size(config, "linear_value_head_dim")
    return key_width, value_width


def _mamba_width(config: Config) -> int:
    by_heads = _size(config, "mamba_num_heads") * _size(config, "mamba_head_dim")
    return (
        _size(config, "mamba_d_ssm") or by_heads or _width(config) * _size(config, "mamba_expand", "expand")
    )


def _feed_forward_matrices(config: Config) -> list[Matrices]:
    width = _width(config)
    stated_width = _size(config, "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner", "block_ff_dim")
    inner_width = stated_width or 4 * width
    if configs.setting(config, "block_auto_adjust_ff_dim"):
        inner_width = 2 * inner_width // 3
    is_width_stated = stated_width or _size(config, "moe_intermediate_size")
    inward = 2 if is_width_stated and _is_gated(config) else 1

    def feed_forward(count: int, inner: int, *, are_experts: bool = False) -> list[Matrices]:
        return [
            Matrices(inward * count, width, inner, are_experts),
            Matrices(count, inner, width, are_experts),
        ]

    dense_layers, sparse_layers = _feed_forward_counts(config)
    expert_width = _size(config, "moe_intermediate_size") or inner_width
    shared_width = _size(config, *_SHARED_EXPERT_KEYS)
    shared_width = shared_width or expert_width * _size(config, "n_shared_experts")
    return [
        *feed_forward(dense_layers, inner_width),
        *feed_forward(sparse_layers, shared_width),
        *feed_forward(sparse_layers * configs.expert_count(config), expert_width, are_experts=True),
    ]


def _is_gated(config: Config) -> bool:
    """Tell whether a feed-forward part has a gate. With GELU or ReLU only Gemma's has."""
    activation = "".join(str(configs.setting(config, key)) for key in _ACTIVATION_KEYS)
    is_plain = "gelu" in activation or "relu" in activation
    return not is_plain or "gemma" in str(configs.model_type(config))


def _feed_forward_counts(config: Config) -> tuple[int, int]:
    """Count the layers with a dense feed-forward part, and those with experts."""
    for key in _ONE_PART_KEYS:
        kinds = configs.setting(config, key)
        if kinds and isinstance(kinds, list | str):
            return sum(kind in _DENSE_KINDS for kind in kinds), sum(kind in _SPARSE_KINDS for kind in kinds)
    sparse_layers = _layers_with_experts(config)
    return _depth(config) - sparse_layers, sparse_layers


def _layers_with_experts(config: Config) -> int:
    if not configs.has_experts(config):
        return 0
    dense_layers = _size(config, "first_k_dense_replace", "num_dense_layers")
    dense_places = configs.setting(config, "mlp_only_layers")
    if isinstance(dense_places, list):
        dense_layers += len(dense_places)
    step = _size(config, "decoder_sparse_step", "expert_layer_period", "interleave_moe_layer_step") or 1
    return max(0, _depth(config) - dense_layers) // step
