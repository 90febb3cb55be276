"""The objects that a language model is loaded with: its scheduler, its draft model and its adapter."""

import sys
from typing import Any

import openvino_genai as genai

from ovbench.devices import ATTENTION
from ovbench.pipelines.genai.loading import compile_cache_settings
from ovbench.pipelines.text.sizing import PagedCache, pipeline_properties
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case
from ovbench.schema.scheduler import Scheduler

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
    objects: dict[str, Any] = {}
    if cache:
        objects["scheduler_config"] = _scheduler_config(cache, case.scheduler_config)
    objects |= compile_cache_settings(case.device, demand)
    objects |= draft_model(case, demand)
    if case.lora and demand.lora_location:
        mode = getattr(genai.AdapterConfig.Mode, f"MODE_{case.lora.mode.upper()}")
        objects["adapters"] = genai.AdapterConfig(genai.Adapter(demand.lora_location), case.lora.alpha, mode)
    return objects


def draft_model(case: Case, demand: Demand) -> dict[str, Any]:
    if not (case.speculation and demand.draft_location):
        return {}
    device = case.speculation.draft_device or case.device
    # A draft without properties takes all of the main model's, which include an adapter that is not for it.
    properties: dict[str, Any] = {}
    if case.lora:
        properties = pipeline_properties(case, demand, "PA") | {"adapters": genai.AdapterConfig()}
        properties.pop(ATTENTION, None)
    return {"draft_model": genai.draft_model(demand.draft_location, device, **properties)}


def scheduler_for(cache: PagedCache) -> Any:
    scheduler = genai.SchedulerConfig()
    # LLMPipeline's own default caches prefixes, and a repeated prompt's TTFT falls a hundredfold.
    scheduler.enable_prefix_caching = cache.prefix_caching
    scheduler.num_kv_blocks = cache.blocks
    if cache.checkpoint_blocks:
        scheduler.cache_interval_multiplier = cache.checkpoint_blocks
        scheduler.num_linear_attention_blocks = cache.states
    else:
        # A hybrid model reserves this many states. The setting above would be refused by its draft model.
        scheduler.max_num_seqs = cache.states or max(scheduler.max_num_seqs, cache.blocks)
    return scheduler


def _scheduler_config(cache: PagedCache, asked: Scheduler | None) -> Any:
    scheduler = scheduler_for(cache)
    if asked is None:
        # A bare SchedulerConfig would cut prefill into steps of 256 tokens, which LLMPipeline does not.
        scheduler.max_num_batched_tokens = sys.maxsize
        return scheduler
    for key, value in asked.model_dump(exclude_none=True, exclude={"num_kv_blocks"}).items():
        setattr(scheduler, key, _as_genai_takes(key, value))
    scheduler.use_cache_eviction, scheduler.use_sparse_attention = asked.evicts, asked.is_sparse
    return scheduler


def _as_genai_takes(key: str, value: Any) -> Any:
    if key not in _SCHEDULER_CLASSES:
        return value
    kind = getattr(genai.py_openvino_genai, _SCHEDULER_CLASSES[key])
    if isinstance(value, str):
        return getattr(kind, value)
    settings = {name: _as_genai_takes(name, inner) for name, inner in value.items()}
    # The one setting that no constructor takes.
    adaptive = settings.pop("adaptive_rkv_config", None)
    made = kind(**settings)
    if adaptive:
        made.adaptive_rkv_config = adaptive
    return made
