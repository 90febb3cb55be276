"""OpenVINO's devices, their caches of compiled models, and the settings that a pipeline reports."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.devices import VIRTUAL, kind_of
from ovbench.schema.backend import Demand
from ovbench.schema.machine import Device

_LOG_LEVEL, _INFO = "OPENVINO_LOG_LEVEL", "2"
_SETTING = re.compile(r"^ {2,}([A-Z][A-Z0-9_]+): (\S.*?)\s*$", re.MULTILINE)
# To fuse or fix a LoRA adapter, GenAI first compiles small models of its own. A tokenizer is one too.
_HELPER_MODEL = re.compile(
    r"^Model: (?:Infer Request Signature Cache|OV Tokenizer|OV Detokenizer).*?(?=^Model: |\Z)",
    re.MULTILINE | re.DOTALL,
)
_UNINFORMATIVE = {"SUPPORTED_PROPERTIES", "NETWORK_NAME", "LOG_LEVEL", "PERF_COUNT"}
_STDOUT = 1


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
    """Before anything opens a GPU, whose driver reads this once. See `compile_cache_settings` for an NPU."""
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


def compile_cache_settings(device: str, demand: Demand) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if demand.compile_cache_location:
        settings["CACHE_DIR"] = demand.compile_cache_location
    if demand.without_driver_cache and kind_of(device) == "NPU":
        settings["NPU_BYPASS_UMD_CACHING"] = True
    return settings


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
