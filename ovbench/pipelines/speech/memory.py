"""The memory that a speech model takes. Its activations are not known beforehand."""

from collections.abc import Sequence

from ovbench.pipelines.genai.memory import room_bytes, why_model_does_not_fit, worker_need
from ovbench.schema.backend import Demand, MemoryNeed
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device


def memory_needs(case: Case, demand: Demand) -> dict[str, MemoryNeed]:
    """Return the memory that the loaded model needs, by the name of its device."""
    return {case.device: worker_need(case.model, case.device)}


def why_memory_is_short(
    case: Case, demand: Demand, devices: Sequence[Device], available_bytes: int, lengths_fix: str
) -> InputError | None:
    """Return an error if the weights do not fit into the device's memory, and otherwise None.

    `demand` and `lengths_fix` are unused here. They are in the signature that all pipelines share.
    """
    room = room_bytes(case.device, devices, available_bytes)
    return why_model_does_not_fit(worker_need(case.model, case.device), case.device, room)
