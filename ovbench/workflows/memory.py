"""Whether a case's weights and KV cache fit, before anything loads.

The runtime compares a cache only with all the memory that is installed, and then fills it trial by trial.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.backends.device_rules import VIRTUAL, kind_of
from ovbench.backends.genai.load_settings import block_tokens, paged_cache, token_bytes
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.load import KV_CACHE_TOKENS
from ovbench.schema.machine import Device
from ovbench.schema.text import counted

_GIB = 2**30


@dataclass(frozen=True)
class Need:
    """The least that is held. Repacked weights and activations come on top."""

    weights_bytes: float
    cache_bytes: float


def memory_needs(case: Case, demand: Demand) -> dict[str, Need]:
    """By device, since a draft model may have its own."""
    cache, given, guessing = paged_cache(case, demand, case.device), case.scheduler_config, case.speculation
    layout = case.model.cache_layout
    # Beside the blocks: a hybrid model's states, or all of a cache that was given in GB.
    other_bytes = cache.states * layout.state_bytes if layout else 0
    if given and given.cache_size and not cache.blocks:
        other_bytes = given.cache_size * _GIB
    needs = {case.device: Need(0, other_bytes)}
    models = [(case.model, case.device)]
    if guessing and guessing.draft:
        models.append((guessing.draft, guessing.draft_device or case.device))
    for model, device in models:
        # Only a CPU keeps fp32 weights as they are.
        weights = (model.size_bytes or 0) / (2 if model.weights == "fp32" and device != "CPU" else 1)
        blocks = cache.blocks * block_tokens(device) * token_bytes(case, model, device)
        before = needs.get(device, Need(0, 0))
        needs[device] = Need(before.weights_bytes + weights, before.cache_bytes + blocks)
    return needs


def why_memory_is_short(
    case: Case, demand: Demand, devices: Sequence[Device], available_bytes: int, lengths_fix: str
) -> InputError | None:
    """For a demand of one shape. `available_bytes` is of the machine's own memory."""
    (shape,) = demand.shapes
    for device, need in memory_needs(case, demand).items():
        room = _room_bytes(device, devices, available_bytes)
        if need.weights_bytes + need.cache_bytes <= room:
            continue
        cause = (
            f"the weights take {_size(need.weights_bytes)} and the KV cache {_size(need.cache_bytes)}, "
            f"but {device} has {_size(room)} of memory available."
        )
        if need.weights_bytes > room:
            return InputError(cause, "Use a smaller model or fewer bits, or free some memory.")
        if KV_CACHE_TOKENS in case.properties:
            return InputError(cause, "Lower --kv-cache-tokens.")
        tokens = shape.input_tokens + shape.new_tokens
        return InputError(
            f"for {counted(shape.batch, 'sequence')} of {tokens:,} tokens, {cause}", lengths_fix
        )
    return None


def _room_bytes(device: str, devices: Sequence[Device], available_bytes: int) -> float:
    """AUTO and HETERO may use any device that they list. A GPU that states no size refuses nothing."""
    names = [device]
    if kind_of(device) in VIRTUAL:
        names = device.partition(":")[2].split(",") if ":" in device else [each.name for each in devices]
    gpus = [each for each in devices if each.name in names and kind_of(each.name) == "GPU"]
    on_gpus = sum((each.memory_mb or float("inf")) * 2**20 for each in gpus)
    return on_gpus + (available_bytes if len(gpus) < len(names) else 0)


def _size(size_bytes: float) -> str:
    return f"{size_bytes / _GIB:,.1f} GiB" if size_bytes >= _GIB else f"{size_bytes / 2**20:,.0f} MiB"
