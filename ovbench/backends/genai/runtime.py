"""The Runtime that the worker uses by default: OpenVINO's devices and a GenAI backend."""

import contextlib
import difflib
import functools
from pathlib import Path
from typing import Any

import openvino as ov

from ovbench.backends.device_rules import ATTENTION, kind_of
from ovbench.backends.genai.backend import GenAIBackend
from ovbench.backends.library_errors import gist
from ovbench.schema.backend import Backend
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device

_DRIVER_PROPERTIES = ("GPU_DRIVER_VERSION", "NPU_DRIVER_VERSION")
_MEMORY_PROPERTIES = ("GPU_DEVICE_TOTAL_MEM_SIZE", "NPU_DEVICE_TOTAL_MEM_SIZE")


@functools.cache
def list_devices() -> list[Device]:
    core = ov.Core()
    return [_describe_device(core, name) for name in core.available_devices]


def check_case(case: Case) -> None:
    for key, value in case.properties.items():
        if key == ATTENTION:
            if value not in ("PA", "SDPA"):
                raise InputError(f"there is no attention backend {value}.", "Choose PA or SDPA.")
        # AUTO and NPU pass keys on to layers that cannot be asked before a model is compiled.
        elif kind_of(case.device) in ("CPU", "GPU"):
            _check_property(case.device, key, value)


def open_backend(case: Case, location: str) -> Backend:
    return GenAIBackend(case, Path(location))


def _check_property(device: str, key: str, value: object) -> None:
    core = ov.Core()
    supported = core.get_property(device, "SUPPORTED_PROPERTIES")
    try:
        core.set_property(device, {key: value})
    except (RuntimeError, TypeError) as error:
        if key in supported:
            raise InputError(
                f"{device} refuses {key}={value}: {gist(error)}", "Give it another value."
            ) from None
        writable = [name for name, access in supported.items() if "W" in access]
        nearest = difflib.get_close_matches(key.upper(), writable, 1, cutoff=0)
        raise InputError(f"{device} has no property {key}.", f"The nearest one is {nearest[0]}.") from None


def _describe_device(core: Any, name: str) -> Device:
    def first_of(*keys: str) -> Any:
        for key in keys:
            with contextlib.suppress(RuntimeError, TypeError):
                return core.get_property(name, key)
        return None

    driver, memory = first_of(*_DRIVER_PROPERTIES), first_of(*_MEMORY_PROPERTIES)
    plugins = list(core.get_versions(name).values())
    return Device(
        name=name,
        full_name=(first_of("FULL_DEVICE_NAME") or "").strip() or None,
        plugin_version=plugins[0].build_number if plugins else None,
        driver=str(driver) if driver else None,
        memory_mb=int(memory) >> 20 if memory else None,
        capabilities=tuple(first_of("OPTIMIZATION_CAPABILITIES") or ()),
    )
