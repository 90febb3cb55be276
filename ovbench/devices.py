"""The names of devices. Free of OpenVINO, so that a plan can be checked anywhere."""

from collections.abc import Sequence

from ovbench.schema.axes import NAMED_PROPERTIES
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device
from ovbench.schema.text import excerpt

ATTENTION = NAMED_PROPERTIES["attention"]
VIRTUAL = ("AUTO", "HETERO", "MULTI")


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
