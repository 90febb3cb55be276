"""The names and settings of OpenVINO's devices. OpenVINO is not imported, so a plan can be checked anywhere.

A physical device is CPU, NPU, GPU or GPU.1. A virtual one lists candidates, as in AUTO:GPU,CPU.
"""

from collections.abc import Sequence

from ovbench.schema.axes import NAMED_PROPERTIES
from ovbench.schema.case import Scalar
from ovbench.schema.description import Description
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device
from ovbench.schema.text import excerpt

# The name of the property that chooses the attention backend.
ATTENTION = NAMED_PROPERTIES["attention"]
VIRTUAL = ("AUTO", "HETERO", "MULTI")
# The properties for a reference model, whose output other models are compared with. With the runtime's
# lower default precisions, a model that rounds in the same way would score better than a more exact one.
EXACT: dict[str, Scalar] = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}


def kind_of(device: str) -> str:
    """Return CPU, GPU, NPU, AUTO and so on, without an index or a list of candidates."""
    name, _, _candidates = device.partition(":")
    kind, _, _index = name.partition(".")
    return kind


def resolve_device(typed: str, available: Sequence[Device]) -> str:
    """Return a device's name as OpenVINO spells it, and refuse one that this machine lacks.

    OpenVINO itself would fail late, with a library error.
    """
    name = typed.upper().replace(" ", "")
    virtual, _, candidates = name.partition(":")
    if name == "AUTO":
        return name
    if virtual in VIRTUAL and candidates:
        resolved = [_resolve_physical(candidate, available) for candidate in candidates.split(",")]
        return f"{virtual}:{','.join(resolved)}"
    return _resolve_physical(name, available)


def _resolve_physical(name: str, available: Sequence[Device]) -> str:
    names = [device.name for device in available]
    # A single GPU is listed as GPU, and several as GPU.0, GPU.1; both spellings mean the first.
    for spelling in (name, f"{name}.0", name.removesuffix(".0")):
        if spelling in names:
            return spelling
    kind = kind_of(name)
    hint = ""
    if kind in ("GPU", "NPU") and kind not in map(kind_of, names):
        hint = f" If this machine has an Intel {kind}, install its driver."
    raise InputError(
        f'OpenVINO finds no device "{excerpt(name)}" here. It has {", ".join(names)}.',
        f"Give --device one of those, or AUTO.{hint}",
    )


def runs_on_cpu_threads(device: str) -> bool:
    return kind_of(device) not in ("GPU", "NPU")


def ran_on_gpu(device: str, description: Description) -> bool:
    """Tell whether a loaded model runs on a GPU, also where AUTO chose that."""
    used_devices = description.execution_devices or (device,)
    return "GPU" in map(kind_of, used_devices)


def auto_properties(device: str) -> dict[str, Scalar]:
    """Return the properties that keep AUTO on one device. Any other device needs none.

    Otherwise the first trials run on the CPU while the GPU compiles, and a failing device is swapped.
    """
    if kind_of(device) != "AUTO":
        return {}
    properties: dict[str, Scalar] = {"ENABLE_RUNTIME_FALLBACK": False}
    # With both fallbacks off, AUTO takes the CPU out of its list, even where the CPU is the first choice.
    if not device.startswith("AUTO:CPU"):
        properties["ENABLE_STARTUP_FALLBACK"] = False
    return properties
