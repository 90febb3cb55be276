"""Estimate the memory that a model takes, and that a device has.

This imports no OpenVINO, so that the parent process can check a plan with it. The figures for a CPU are
measured with OpenVINO 2026.4. For any other device, only what it is sure to hold is counted.
"""

from collections.abc import Sequence

from ovbench.devices import VIRTUAL, kind_of
from ovbench.schema.backend import MemoryNeed
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device
from ovbench.schema.model import CacheLayout, ModelInfo

GIB = 2**30
CPU_BLOCK_TOKENS = 32
_KV_BITS_BY_PRECISION = {"f32": 32, "f16": 16, "bf16": 16, "u8": 8, "i8": 8, "u4": 4}
# A CPU's quantized cache has a scale and a zero point in f32 for each group of values.
_BITS_PER_KV_GROUP = 64
_RUNTIME_BYTES = 165 * 2**20
_TOKENIZER_BYTES_PER_TOKEN = 600
# A CPU widens the scales and zero points of int4 to f32, and keeps the scales in two orders.
_ADDED_BYTES_PER_GROUP_SCALE = 5


def worker_need(model: ModelInfo, device: str) -> MemoryNeed:
    """Estimate a worker that has loaded this model, without its cache and its activations."""
    if device != "CPU":
        return weights_need(model, device)
    tokenizer_bytes = _TOKENIZER_BYTES_PER_TOKEN * (model.vocab_size or 0)
    return weights_need(model, device) + MemoryNeed(runtime_bytes=_RUNTIME_BYTES + tokenizer_bytes)


def weights_need(model: ModelInfo, device: str) -> MemoryNeed:
    """Estimate the weights on a device. Any device but a CPU holds fp32 weights in 16 bits."""
    stored_bytes = model.size_bytes or 0
    if device != "CPU":
        return MemoryNeed(weights_bytes=stored_bytes / 2 if model.weights == "fp32" else stored_bytes)
    footprint = model.footprint
    read_bytes = stored_bytes
    if footprint and model.kind == "text":
        # Of an embedding that is not the head too, only the rows of the tokens are ever read.
        read_bytes = footprint.bytes_per_token
    if model.format == "gguf":
        # GenAI does not map such a file. It reads all of it into memory, and widens f16 to f32.
        widening = 2 if model.weights == "f16" else 1
        return MemoryNeed(weights_bytes=widening * (stored_bytes + read_bytes))
    scale_bytes = _ADDED_BYTES_PER_GROUP_SCALE * footprint.group_scales if footprint else 0
    return MemoryNeed(weights_bytes=read_bytes + scale_bytes, mapped_bytes=read_bytes)


def kv_bytes_per_token(case: Case, model: ModelInfo, device: str) -> float:
    """Estimate what one token takes in the KV cache of the case's model, or of its draft model.

    Return 0 if the layout of the model's cache is not known. An unknown precision counts as the smallest.
    """
    layout = model.cache_layout
    if not layout:
        return 0
    default_precision = layout.precision or _default_kv_precision(case, model, device)
    shared_precision = case.properties.get("KV_CACHE_PRECISION") or default_precision
    total_bits = 0.0
    for half in ("KEY", "VALUE"):
        precision = case.properties.get(f"{half}_CACHE_PRECISION", shared_precision)
        bits_per_value: float = _KV_BITS_BY_PRECISION.get(str(precision), _KV_BITS_BY_PRECISION["u4"])
        if bits_per_value < _KV_BITS_BY_PRECISION["f16"]:
            bits_per_value += _scale_bits_per_value(half, layout, device)
        total_bits += layout.values_per_token / 2 * bits_per_value
    return total_bits / 8


def _default_kv_precision(case: Case, model: ModelInfo, device: str) -> str:
    if kind_of(device) == "GPU" and str(model.weights).startswith(("int4", "q4")):
        return "u4"
    if device == "CPU" and case.properties.get("EXECUTION_MODE_HINT") == "ACCURACY":
        return "f32"
    return "u8"


def _scale_bits_per_value(half: str, layout: CacheLayout, device: str) -> float:
    """Return what scales and zero points add to each quantized key or value, or 1 where that is not known.

    On a CPU, a group of keys is one channel of a block's tokens, and a group of values is one token's head.
    """
    group_size = CPU_BLOCK_TOKENS if half == "KEY" else layout.head_size
    if device != "CPU" or not group_size:
        return 1
    return _BITS_PER_KV_GROUP / group_size


def why_model_does_not_fit(need: MemoryNeed, device: str, room: float) -> InputError | None:
    """Return an error if the `room` on a device is too small for the model, however short its input is."""
    if need.weights_bytes + need.runtime_bytes <= room:
        return None
    sizes = f"the weights take {memory_text(need.weights_bytes)}"
    if need.weights_bytes <= room:
        sizes += f" and the runtime {memory_text(need.runtime_bytes)}"
    return InputError(
        f"{sizes}, but {device} has {memory_text(room)} of memory available.",
        "Use a smaller model or fewer bits, or free some memory.",
    )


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
