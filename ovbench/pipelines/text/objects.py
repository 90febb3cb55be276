"""Build the GenAI objects that a language model is loaded with: scheduler, draft model and LoRA adapter.

A `Demand` says what the loaded model will be asked for, and where its draft model and adapter are. A hybrid
model also has linear-attention layers, which keep a "state" of a fixed size for each sequence. Its prefix
cache keeps a copy of that state, a "checkpoint", after every `checkpoint_blocks` blocks of the KV cache.
"""

import sys
from typing import Any

import openvino_genai as genai

from ovbench.devices import ATTENTION
from ovbench.pipelines.genai.loading import compile_cache_settings
from ovbench.pipelines.text.sizing import PagedCache, pipeline_properties
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case
from ovbench.schema.scheduler import Scheduler

# The GenAI class of each scheduler setting whose value is an enum or an object.
_SCHEDULER_CLASSES = {
    "cache_eviction_config": "CacheEvictionConfig",
    "aggregation_mode": "AggregationMode",
    "kvcrush_config": "KVCrushConfig",
    "anchor_point_mode": "KVCrushAnchorPointMode",
    "adaptive_rkv_config": "AdaptiveRKVConfig",
    "sparse_attention_config": "SparseAttentionConfig",
    "mode": "SparseAttentionMode",
}


def pipeline_objects(case: Case, demand: Demand, cache: PagedCache | None) -> dict[str, Any]:
    """Return the pipeline's keyword arguments, but for `pipeline_properties`. `cache` is None under SDPA."""
    objects: dict[str, Any] = {}
    if cache:
        objects["scheduler_config"] = _llm_pipeline_scheduler(cache, case.scheduler_config)
    objects |= compile_cache_settings(case.device, demand)
    objects |= draft_model(case, demand)
    if case.lora and demand.lora_location:
        mode = getattr(genai.AdapterConfig.Mode, f"MODE_{case.lora.mode.upper()}")
        objects["adapters"] = genai.AdapterConfig(genai.Adapter(demand.lora_location), case.lora.alpha, mode)
    return objects


def draft_model(case: Case, demand: Demand) -> dict[str, Any]:
    """Return the keyword argument that gives a pipeline its draft model, or an empty dict without one."""
    if not (case.speculation and demand.draft_location):
        return {}
    device = case.speculation.draft_device or case.device
    # A draft model without properties inherits the main model's, and so a LoRA adapter that does not fit it.
    properties: dict[str, Any] = {}
    if case.lora:
        properties = pipeline_properties(case, demand, "PA") | {"adapters": genai.AdapterConfig()}
        # Choosing the attention backend is for the main pipeline.
        properties.pop(ATTENTION, None)
    return {"draft_model": genai.draft_model(demand.draft_location, device, **properties)}


def scheduler_for_cache(cache: PagedCache) -> Any:
    """Return GenAI's default SchedulerConfig, with the size and the settings of this cache."""
    scheduler = genai.SchedulerConfig()
    # Always set, since LLMPipeline's default caches prefixes, which cuts a repeated TTFT a hundredfold.
    scheduler.enable_prefix_caching = cache.prefix_caching
    scheduler.num_kv_blocks = cache.blocks
    if cache.checkpoint_blocks:
        scheduler.cache_interval_multiplier = cache.checkpoint_blocks
        scheduler.num_linear_attention_blocks = cache.states
    else:
        # A hybrid model with a sized cache reserves `max_num_seqs` states. A draft model that is no hybrid
        # would refuse `num_linear_attention_blocks`. For other models, the limit is raised so that it never
        # binds: no more sequences can run than there are blocks.
        scheduler.max_num_seqs = cache.states or max(scheduler.max_num_seqs, cache.blocks)
    return scheduler


def _llm_pipeline_scheduler(cache: PagedCache, user_settings: Scheduler | None) -> Any:
    """Return the SchedulerConfig for LLMPipeline, with the user's settings over ours.

    With any such settings, the others have the defaults of a bare SchedulerConfig, as in a user's script.
    """
    scheduler = scheduler_for_cache(cache)
    if user_settings is None:
        # A bare SchedulerConfig would cut prefill into steps of 256 tokens, which LLMPipeline does not.
        # Its own value, the largest size_t, would leave a hybrid model without a prefix cache only one state.
        scheduler.max_num_batched_tokens = sys.maxsize
        return scheduler
    # `cache.blocks` already has the user's number of blocks.
    settings = user_settings.model_dump(exclude_none=True, exclude={"num_kv_blocks"})
    for key, value in settings.items():
        setattr(scheduler, key, _to_genai_value(key, value))
    scheduler.use_cache_eviction = user_settings.evicts
    scheduler.use_sparse_attention = user_settings.is_sparse
    return scheduler


def _to_genai_value(key: str, value: Any) -> Any:
    """Convert a scheduler setting for GenAI: a name becomes an enum's member, and a dict an object."""
    if key not in _SCHEDULER_CLASSES:
        return value
    genai_class = getattr(genai.py_openvino_genai, _SCHEDULER_CLASSES[key])
    if isinstance(value, str):
        return getattr(genai_class, value)
    settings = {name: _to_genai_value(name, inner) for name, inner in value.items()}
    # The one setting that no constructor takes.
    adaptive_config = settings.pop("adaptive_rkv_config", None)
    config = genai_class(**settings)
    if adaptive_config:
        config.adaptive_rkv_config = adaptive_config
    return config
