"""The pipeline's properties that are no plain values, or that name a place on this machine."""

import sys
from typing import Any

import openvino_genai as genai

from ovbench.backends.device_rules import ATTENTION
from ovbench.backends.genai.load_settings import PagedCache, pipeline_properties
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case, Scheduler


def pipeline_objects(case: Case, demand: Demand, cache: PagedCache | None) -> dict[str, Any]:
    objects: dict[str, Any] = {}
    if cache:
        objects["scheduler_config"] = _scheduler_config(cache, case.scheduler_config)
    if demand.compile_cache_location:
        objects["CACHE_DIR"] = demand.compile_cache_location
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
    own: dict[str, Any] = {}
    if case.lora:
        own = pipeline_properties(case, demand, "PA") | {"adapters": genai.AdapterConfig()}
        own.pop(ATTENTION, None)
    return {"draft_model": genai.draft_model(demand.draft_location, device, **own)}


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
    else:
        for key, value in asked.model_dump(exclude_none=True, exclude={"num_kv_blocks"}).items():
            setattr(scheduler, key, value)
    return scheduler
