"""What each kind of device accepts. Free of OpenVINO, so that a plan can be checked anywhere."""

import re
from collections.abc import Sequence

from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device
from ovbench.schema.text import excerpt

ATTENTION = "ATTENTION_BACKEND"
_VIRTUAL = ("AUTO", "HETERO", "MULTI")


def kind_of(device: str) -> str:
    """CPU, GPU, NPU, AUTO and so on, without an index or a list of candidates."""
    return re.split(r"[.:]", device)[0]


def resolve_device(typed: str, available: Sequence[Device]) -> str:
    """The name as OpenVINO spells it. OpenVINO itself would fail late, with a library error."""
    name = typed.upper().replace(" ", "")
    virtual, _, candidates = name.partition(":")
    if name == "AUTO":
        return name
    if virtual in _VIRTUAL and candidates:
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


def why_case_is_impossible(case: Case) -> InputError | None:
    kind, attention = kind_of(case.device), case.properties.get(ATTENTION)
    if case.threads and kind in ("GPU", "NPU"):
        return InputError(f"--threads sets CPU threads, and means nothing on {case.device}.", "Leave it out.")
    if kind == "NPU" and attention == "PA":
        return InputError("an NPU has no PagedAttention.", "Leave the attention backend unset.")
    if case.prefix_cache and (kind == "NPU" or attention == "SDPA"):
        return InputError(
            "--prefix-cache needs PagedAttention, and this case would run on SDPA.",
            "Leave it out, or use a CPU or GPU with the default attention backend.",
        )
    return None


def why_workload_is_impossible(case: Case, workload: Workload) -> InputError | None:
    if kind_of(case.device) == "NPU" and workload.batch > 1:
        return InputError("an NPU runs one sequence at a time.", "Use --batch 1.")
    return None
