"""Help with loading a model: OpenVINO's devices, their compile caches, and the settings that they choose.

A `Demand` says what a loaded model will be asked for, and which caches its loading may use.
"""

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

_LOG_LEVEL_VARIABLE = "OPENVINO_LOG_LEVEL"
_INFO_LEVEL = "2"
# An indented line of the log, such as "  INFERENCE_NUM_THREADS: 8".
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
    """Return this process's one `openvino.Core`."""
    return ov.Core()


def list_devices() -> list[Device]:
    return [_describe_device(name) for name in core().available_devices]


def chosen_device(device: str) -> str:
    """Return the real device that a virtual one, such as AUTO, picks. A real one is returned as it is.

    A KV cache is sized in its device's blocks before the model loads, so AUTO is asked with a trivial model.
    """
    if kind_of(device) not in VIRTUAL:
        return device
    parameter = ops.parameter([1], np.float32)
    trivial_model = ov.Model([ops.relu(parameter)], [parameter])
    # AUTO would otherwise start on the CPU while its real choice compiles.
    settings = {"ENABLE_STARTUP_FALLBACK": False} if kind_of(device) == "AUTO" else {}
    compiled = core().compile_model(trivial_model, device, settings)
    return str(compiled.get_property("EXECUTION_DEVICES")[0])


def turn_off_driver_cache(device: str, demand: Demand) -> Literal["off"] | None:
    """Turn off the GPU driver's cache of kernels if `demand` asks for that, and return "off" if so.

    Call this before anything opens a GPU, whose driver reads the setting once. An NPU's cache is turned off
    by `compile_cache_settings`.
    """
    if not demand.without_driver_cache or kind_of(device) == "CPU":
        return None
    os.environ["NEO_CACHE_PERSISTENT"] = "0"
    return "off"


def memory_in_use_mb(device: str) -> float | None:
    """Return the MiB in use on a GPU or NPU. Return None for another device, or if it does not say."""
    if kind_of(device) == "GPU":
        statistics = _first_property(device, "GPU_MEMORY_STATISTICS") or {}
        used_bytes = sum(dict(statistics).values())
    elif kind_of(device) == "NPU":
        used_bytes = _first_property(device, "NPU_DEVICE_ALLOC_MEM_SIZE")
    else:
        return None
    # A loaded model always takes some memory, so zero means that the plugin does not know.
    return round(used_bytes / 2**20, 1) if used_bytes else None


def _first_property(device: str, *keys: str) -> Any:
    """Return the value of the first of these properties that the device has, or None."""
    for key in keys:
        with contextlib.suppress(RuntimeError, TypeError):
            return core().get_property(device, key)
    return None


def _describe_device(name: str) -> Device:
    driver = _first_property(name, "GPU_DRIVER_VERSION", "NPU_DRIVER_VERSION")
    memory_bytes = _first_property(name, "GPU_DEVICE_TOTAL_MEM_SIZE", "NPU_DEVICE_TOTAL_MEM_SIZE")
    plugins = list(core().get_versions(name).values())
    full_name = _first_property(name, "FULL_DEVICE_NAME") or ""
    capabilities = _first_property(name, "OPTIMIZATION_CAPABILITIES") or ()
    return Device(
        name=name,
        full_name=full_name.strip() or None,
        plugin_version=plugins[0].build_number if plugins else None,
        driver=str(driver) if driver else None,
        memory_mb=int(memory_bytes) // 2**20 if memory_bytes else None,
        capabilities=tuple(capabilities),
    )


def compile_cache_settings(device: str, demand: Demand) -> dict[str, Any]:
    """Return the properties that name OpenVINO's compile cache, and that bypass an NPU driver's own."""
    settings: dict[str, Any] = {}
    if demand.compile_cache_location:
        settings["CACHE_DIR"] = demand.compile_cache_location
    if demand.without_driver_cache and kind_of(device) == "NPU":
        settings["NPU_BYPASS_UMD_CACHING"] = True
    return settings


@contextmanager
def recording_settings() -> Iterator[dict[str, str]]:
    """Capture the settings that the device really chose, which LLMPipeline only prints while it loads.

    The runtime's log is turned on, and the process's stdout goes to a file, for as long as the block runs.
    The dict is filled when the block ends. It stays empty if the runtime printed nothing.
    """
    settings: dict[str, str] = {}
    old_level = os.environ.get(_LOG_LEVEL_VARIABLE)
    old_stdout = os.dup(_STDOUT)
    with tempfile.TemporaryFile() as log_file:
        os.environ[_LOG_LEVEL_VARIABLE] = _INFO_LEVEL
        os.dup2(log_file.fileno(), _STDOUT)
        try:
            yield settings
        finally:
            os.dup2(old_stdout, _STDOUT)
            os.close(old_stdout)
            if old_level is None:
                del os.environ[_LOG_LEVEL_VARIABLE]
            else:
                os.environ[_LOG_LEVEL_VARIABLE] = old_level
        log_file.seek(0)
        log = log_file.read().decode(errors="replace")
    main_model_log = _HELPER_MODEL.sub("", log)
    for key, value in _SETTING.findall(main_model_log):
        if key not in _UNINFORMATIVE:
            settings.setdefault(key, value)
