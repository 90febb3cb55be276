"""The memory that a speech model takes. Only its weights are known beforehand."""

from collections.abc import Sequence

from ovbench.pipelines.genai.memory import SMALLER_WEIGHTS, memory_text, room_bytes, weights_bytes
from ovbench.schema.backend import Demand, MemoryNeed
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device


def memory_needs(case: Case, demand: Demand) -> dict[str, MemoryNeed]:
    """Return the memory that the model's weights need, by the name of their device."""
    return {case.device: MemoryNeed(weights_bytes(case.model, case.device), cache_bytes=0)}


def why_memory_is_short(
    case: Case, demand: Demand, devices: Sequence[Device], available_bytes: int, lengths_fix: str
) -> InputError | None:
    """Return an error if the weights do not fit into the device's memory, and otherwise None.

    `demand` and `lengths_fix` are unused here. They are in the signature that all pipelines share.
    """
    needed = weights_bytes(case.model, case.device)
    room = room_bytes(case.device, devices, available_bytes)
    if needed <= room:
        return None
    lack = f"but {case.device} has {memory_text(room)} of memory available."
    return InputError(f"the weights take {memory_text(needed)}, {lack}", SMALLER_WEIGHTS)
