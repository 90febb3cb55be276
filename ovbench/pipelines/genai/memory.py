"""Estimate the memory that a model takes, and that a device has.

This imports no OpenVINO, so that the parent process can check a plan with it.
"""

from collections.abc import Sequence

from ovbench.devices import VIRTUAL, kind_of
from ovbench.schema.case import Case
from ovbench.schema.machine import Device
from ovbench.schema.model import ModelInfo

# Scales and zero points add a bit or more to each quantized value.
_KV_BITS_BY_PRECISION = {"f32": 32, "f16": 16, "bf16": 16, "u8": 9, "i8": 9, "u4": 5}
GIB = 2**30
SMALLER_WEIGHTS = "Use a smaller model or fewer bits, or free some memory."


def weights_bytes(model: ModelInfo, device: str) -> float:
    """Estimate the weights on a device. Any device but a CPU holds fp32 weights in 16 bits."""
    stored_bytes = model.size_bytes or 0
    if model.weights == "fp32" and device != "CPU":
        return stored_bytes / 2
    return stored_bytes


def kv_bytes_per_token(case: Case, model: ModelInfo, device: str) -> float:
    """Estimate what one token takes in the KV cache of the case's model, or of its draft model.

    Return 0 if the layout of the model's cache is not known. An unknown precision counts as the smallest.
    """
    layout = model.cache_layout
    if not layout:
        return 0
    has_4_bit_weights = str(model.weights).startswith(("int4", "q4"))
    device_default = "u4" if kind_of(device) == "GPU" and has_4_bit_weights else "u8"
    shared_precision = case.properties.get("KV_CACHE_PRECISION") or layout.precision or device_default
    total_bits = 0.0
    for half in ("KEY", "VALUE"):
        precision = case.properties.get(f"{half}_CACHE_PRECISION", shared_precision)
        bits_per_value = _KV_BITS_BY_PRECISION.get(str(precision), _KV_BITS_BY_PRECISION["u4"])
        total_bits += layout.values_per_token / 2 * bits_per_value
    return total_bits / 8


def room_bytes(device: str, devices: Sequence[Device], available_bytes: int) -> float:
    """Return the memory that a model on `device` can use.

    `devices` are those of this machine, and `available_bytes` is its free main memory, which every device
    but a GPU uses. A GPU that states no size counts as infinite, so that nothing is refused for it.
    """
    names = _usable_device_names(device, devices)
    gpus = [known for known in devices if known.name in names and kind_of(known.name) == "GPU"]
    gpu_bytes = sum((gpu.memory_mb or float("inf")) * 2**20 for gpu in gpus)
    uses_main_memory = len(gpus) < len(names)
    if uses_main_memory:
        return gpu_bytes + available_bytes
    return gpu_bytes


def _usable_device_names(device: str, devices: Sequence[Device]) -> list[str]:
    """Name the real devices behind `device`. AUTO and HETERO may use any that they list, or else all."""
    if kind_of(device) not in VIRTUAL:
        return [device]
    if ":" in device:
        listed = device.partition(":")[2]
        return listed.split(",")
    return [known.name for known in devices]


def memory_text(size_bytes: float) -> str:
    """Format a size in GiB, or in MiB if it is less than one GiB."""
    if size_bytes >= GIB:
        return f"{size_bytes / GIB:,.1f} GiB"
    return f"{size_bytes / 2**20:,.0f} MiB"
