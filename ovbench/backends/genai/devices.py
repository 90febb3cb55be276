"""What OpenVINO says about its devices."""

import contextlib
import functools
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovbench.backends.device_rules import VIRTUAL, kind_of
from ovbench.schema.machine import Device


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
