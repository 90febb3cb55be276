"""OpenVINO's devices, the objects that a pipeline is loaded with, and the settings that it reports."""

import contextlib
import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

from ovbench.devices import ATTENTION, VIRTUAL, kind_of
from ovbench.pipelines.text.sizing import PagedCache, pipeline_properties
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case
from ovbench.schema.machine import Device
from ovbench.schema.scheduler import Scheduler

_LOG_LEVEL, _INFO = "OPENVINO_LOG_LEVEL", "2"
_SETTING = re.compile(r"^ {2,}([A-Z][A-Z0-9_]+): (\S.*?)\s*$", re.MULTILINE)
# To fuse or fix a LoRA adapter, GenAI first compiles small models of its own. A tokenizer is one too.
_HELPER_MODEL = re.compile(
    r"^Model: (?:Infer Request Signature Cache|OV Tokenizer|OV Detokenizer).*?(?=^Model: |\Z)",
    re.MULTILINE | re.DOTALL,
)
_UNINFORMATIVE = {"SUPPORTED_PROPERTIES", "NETWORK_NAME", "LOG_LEVEL", "PERF_COUNT"}
_STDOUT = 1
_SCHEDULER_CLASSES = {
    "cache_eviction_config": "CacheEvictionConfig",
    "aggregation_mode": "AggregationMode",
    "kvcrush_config": "KVCrushConfig",
    "anchor_point_mode": "KVCrushAnchorPointMode",
    "adaptive_rkv_config": "AdaptiveRKVConfig",
    "sparse_attention_config": "SparseAttentionConfig",
    "mode": "SparseAttentionMode",
}


@functools.cache
def core() -> Any:
    return ov.Core()


def list_devices() -> list[Device]:
    return [_describe(name) for name in core().available_devices]


def chosen_device(device: str) -> str:
    """A cache is sized in its device's blocks before the model loads, so AUTO is asked with an empty one."""
    if kind_of(device) not in VIRTUAL:
        return device
    given = ops.parameter([1], np.float32)
    settings = {"ENABLE_STARTUP_FALLBACK": False} if kind_of(device) == "AUTO" else {}
    compiled = core().compile_model(ov.Model([ops.relu(given)], [given]), device, settings)
    return str(compiled.get_property("EXECUTION_DEVICES")[0])


def turn_off_driver_cache(device: str, demand: Demand) -> Literal["off"] | None:
    """Before anything opens a GPU, whose driver reads this once. An NPU's is among `pipeline_objects`."""
    if not demand.without_driver_cache or kind_of(device) == "CPU":
        return None
    os.environ["NEO_CACHE_PERSISTENT"] = "0"
    return "off"


def memory_in_use_mb(device: str) -> float | None:
    if kind_of(device) == "GPU":
        used = sum(dict(_first_of(device, "GPU_MEMORY_STATISTICS") or {}).values())
    else:
        used = _first_of(device, "NPU_DEVICE_ALLOC_MEM_SIZE") if kind_of(device) == "NPU" else None
    # A loaded model cannot take none, so zero means that the plugin does not know.
    return round(used / 2**20, 1) if used else None


def _first_of(device: str, *keys: str) -> Any:
    for key in keys:
        with contextlib.suppress(RuntimeError, TypeError):
            return core().get_property(device, key)
    return None


def _describe(name: str) -> Device:
    driver = _first_of(name, "GPU_DRIVER_VERSION", "NPU_DRIVER_VERSION")
    memory = _first_of(name, "GPU_DEVICE_TOTAL_MEM_SIZE", "NPU_DEVICE_TOTAL_MEM_SIZE")
    plugins = list(core().get_versions(name).values())
    return Device(
        name=name,
        full_name=(_first_of(name, "FULL_DEVICE_NAME") or "").strip() or None,
        plugin_version=plugins[0].build_number if plugins else None,
        driver=str(driver) if driver else None,
        memory_mb=int(memory) >> 20 if memory else None,
        capabilities=tuple(_first_of(name, "OPTIMIZATION_CAPABILITIES") or ()),
    )


def pipeline_objects(case: Case, demand: Demand, cache: PagedCache | None) -> dict[str, Any]:
    objects: dict[str, Any] = {}
    if cache:
        objects["scheduler_config"] = _scheduler_config(cache, case.scheduler_config)
    if demand.compile_cache_location:
        objects["CACHE_DIR"] = demand.compile_cache_location
    if demand.without_driver_cache and kind_of(case.device) == "NPU":
        objects["NPU_BYPASS_UMD_CACHING"] = True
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


@contextmanager
def recording_settings() -> Iterator[dict[str, str]]:
    """The settings that the device really chose, which LLMPipeline only prints while it loads.

    The dict is filled when the block ends. It stays empty if the runtime printed nothing.
    """
    settings: dict[str, str] = {}
    level, stdout = os.environ.get(_LOG_LEVEL), os.dup(_STDOUT)
    with tempfile.TemporaryFile() as printed:
        os.environ[_LOG_LEVEL] = _INFO
        os.dup2(printed.fileno(), _STDOUT)
        try:
            yield settings
        finally:
            os.dup2(stdout, _STDOUT)
            os.close(stdout)
            if level is None:
                del os.environ[_LOG_LEVEL]
            else:
                os.environ[_LOG_LEVEL] = level
        printed.seek(0)
        for key, value in _SETTING.findall(_HELPER_MODEL.sub("", printed.read().decode(errors="replace"))):
            if key not in _UNINFORMATIVE:
                settings.setdefault(key, value)
