"""The settings of OpenVINO GenAI's SchedulerConfig, under its own names. None keeps GenAI's default."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ovbench.schema.base import Frozen

_Fraction = Annotated[float, Field(ge=0, le=1)]


class KVCrush(Frozen):
    budget: NonNegativeInt
    anchor_point_mode: Literal["RANDOM", "ZEROS", "ONES", "MEAN", "ALTERNATING"] | None = None
    rng_seed: NonNegativeInt | None = None


class AdaptiveRKV(Frozen):
    attention_mass: _Fraction | None = None
    window_size: PositiveInt | None = None


class CacheEviction(Frozen):
    start_size: PositiveInt
    recent_size: PositiveInt
    max_cache_size: PositiveInt
    aggregation_mode: Literal["SUM", "NORM_SUM", "ADAPTIVE_RKV"]
    apply_rotation: bool | None = None
    snapkv_window_size: NonNegativeInt | None = None
    kvcrush_config: KVCrush | None = None
    adaptive_rkv_config: AdaptiveRKV | None = None

    @model_validator(mode="after")
    def _refuse_nothing_to_evict(self) -> Self:
        if self.max_cache_size <= self.start_size + self.recent_size:
            raise ValueError("should have a max_cache_size above start_size plus recent_size")
        return self


class SparseAttention(Frozen):
    mode: Literal["TRISHAPE", "XATTENTION"] | None = None
    num_last_dense_tokens_in_prefill: NonNegativeInt | None = None
    num_retained_start_tokens_in_cache: NonNegativeInt | None = None
    num_retained_recent_tokens_in_cache: NonNegativeInt | None = None
    xattention_threshold: _Fraction | None = None
    xattention_block_size: PositiveInt | None = None
    xattention_stride: PositiveInt | None = None


class Scheduler(Frozen):
    max_num_batched_tokens: PositiveInt | None = None
    max_num_seqs: PositiveInt | None = None
    dynamic_split_fuse: bool | None = None
    num_kv_blocks: NonNegativeInt | None = None
    cache_size: NonNegativeInt | None = None
    """The size of the KV cache in GB."""
    num_linear_attention_blocks: NonNegativeInt | None = None
    cache_interval_multiplier: NonNegativeInt | None = None
    use_cache_eviction: bool | None = None
    cache_eviction_config: CacheEviction | None = None
    use_sparse_attention: bool | None = None
    sparse_attention_config: SparseAttention | None = None

    @property
    def evicts(self) -> bool:
        """Whether tokens are evicted from the KV cache."""
        return _is_on(self.use_cache_eviction, self.cache_eviction_config)

    @property
    def is_sparse(self) -> bool:
        """Whether sparse attention is on."""
        return _is_on(self.use_sparse_attention, self.sparse_attention_config)


def _is_on(switch: bool | None, settings: Frozen | None) -> bool:
    """Tell whether a feature is on. Where its switch is not given, having settings for it turns it on.

    OpenVINO's own llm_bench does the same. GenAI by itself would silently ignore such settings.
    """
    if switch is None:
        return settings is not None
    return switch
