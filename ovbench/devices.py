"""The names and settings of devices. Free of OpenVINO, so that a plan can be checked anywhere."""

from collections.abc import Sequence

from ovbench.schema.axes import NAMED_PROPERTIES
from ovbench.schema.case import Scalar
from ovbench.schema.description import Description
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device
from ovbench.schema.text import excerpt

ATTENTION = NAMED_PROPERTIES["attention"]
VIRTUAL = ("AUTO", "HETERO", "MULTI")
# With the runtime's defaults, a case that shared their rounding would look better than one without it.
EXACT: dict[str, Scalar] = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}


def kind_of(device: str) -> str:
    """CPU, GPU, NPU, AUTO and so on, without an index or a list of candidates."""
    return device.partition(":")[0].partition(".")[0]


def resolve_device(typed: str, available: Sequence[Device]) -> str:
    """The name as OpenVINO spells it. OpenVINO itself would fail late, with a library error."""
    name = typed.upper().replace(" ", "")
    virtual, _, candidates = name.partition(":")
    if name == "AUTO":
        return name
    if virtual in VIRTUAL and candidates:
        return f"{virtual}:" + ",".join(_physical(one, available) for one in candidates.split(","))
    return _physical(name, available)


def _physical(name: str, available: Sequence[Device]) -> str:
    names = [device.name for device in available]
    # A single GPU is listed as GPU, and several as GPU.0, GPU.1; both spellings mean the first.
    for spelling in (name, f"{name}.0", name.removesuffix(".0")):
        if spelling in names:
            return spelling
    missing_driver = kind_of(name) in ("GPU", "NPU") and kind_of(name) not in map(kind_of, names)
    hint = f" If this machine has an Intel {kind_of(name)}, install its driver." if missing_driver else ""
    raise InputError(
        f'OpenVINO finds no device "{excerpt(name)}" here. It has {", ".join(names)}.',
        f"Give --device one of those, or AUTO.{hint}",
    )


def runs_on_cpu_threads(device: str) -> bool:
    return kind_of(device) not in ("GPU", "NPU")


def ran_on_gpu(device: str, description: Description) -> bool:
    """Also by AUTO's choice."""
    return "GPU" in map(kind_of, description.execution_devices or (device,))


def auto_properties(device: str) -> dict[str, Scalar]:
    """Otherwise the first trials run on the CPU while the GPU compiles, and a failing device is swapped."""
    if kind_of(device) != "AUTO":
        return {}
    # With both off, AUTO takes the CPU out of its list.
    stages = ("RUNTIME",) if device.startswith("AUTO:CPU") else ("RUNTIME", "STARTUP")
    return {f"ENABLE_{stage}_FALLBACK": False for stage in stages}
