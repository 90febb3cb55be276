"""The memory that a model takes, and that a device has. Free of OpenVINO, so that a plan can be checked."""

from collections.abc import Sequence

from ovbench.devices import VIRTUAL, kind_of
from ovbench.schema.case import Case
from ovbench.schema.machine import Device
from ovbench.schema.model import ModelInfo

# Scales and zero points add a bit or more to each quantized value.
_BITS = {"f32": 32, "f16": 16, "bf16": 16, "u8": 9, "i8": 9, "u4": 5}
GIB = 2**30
SMALLER_WEIGHTS = "Use a smaller model or fewer bits, or free some memory."


def weights_bytes(model: ModelInfo, device: str) -> float:
    """Estimate the weights on a device. Only a CPU keeps fp32 weights as they are."""
    stored_bytes = model.size_bytes or 0
    if model.weights == "fp32" and device != "CPU":
        return stored_bytes / 2
    return stored_bytes


def token_bytes(case: Case, model: ModelInfo, device: str) -> float:
    """Estimate what one token takes in the KV cache of the case's model, or of its draft model."""
    if not (layout := model.cache_layout):
        return 0
    four_bits = kind_of(device) == "GPU" and str(model.weights).startswith(("int4", "q4"))
    both = case.properties.get("KV_CACHE_PRECISION") or layout.precision or ("u4" if four_bits else "u8")
    total_bits = 0.0
    for half in ("KEY", "VALUE"):
        precision = case.properties.get(f"{half}_CACHE_PRECISION", both)
        total_bits += layout.values_per_token / 2 * _BITS.get(str(precision), _BITS["u4"])
    return total_bits / 8


def room_bytes(device: str, devices: Sequence[Device], available_bytes: int) -> float:
    """AUTO and HETERO may use any device that they list. A GPU that states no size refuses nothing."""
    names = [device]
    if kind_of(device) in VIRTUAL:
        names = device.partition(":")[2].split(",") if ":" in device else [known.name for known in devices]
    gpus = [known for known in devices if known.name in names and kind_of(known.name) == "GPU"]
    on_gpus = sum((gpu.memory_mb or float("inf")) * 2**20 for gpu in gpus)
    return on_gpus + (available_bytes if len(gpus) < len(names) else 0)


def memory_text(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.1f} GiB" if size_bytes >= GIB else f"{size_bytes / 2**20:,.0f} MiB"
