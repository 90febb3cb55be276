"""Which cases are loaded at the same time, so that they can take turns."""

from collections import defaultdict
from collections.abc import Sequence

from ovbench.devices import VIRTUAL, kind_of
from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.session import PreparedCase
from ovbench.schema.address import parse_address
from ovbench.schema.backend import MemoryNeed
from ovbench.schema.machine import Device

# Measured: a worker holds about three times its weights, once they are repacked, on top of the runtime.
_MEMORY_PER_WEIGHT_BYTE, _RUNTIME_BYTES = 3, 300 * 2**20
_DEVICE_MEMORY_PER_WEIGHT_BYTE = 1.5
# Among more, a case waits so long for its turn that little is gained.
_MOST_TOGETHER = 8


def groups_of(cases: Sequence[PreparedCase], free_bytes: int, share: float) -> list[list[PreparedCase]]:
    """Fill one group after another, in the given order, within this share of each kind of memory."""
    # A case's conversations have a process of their own, which is never loaded beside its other one.
    by_kind: dict[bool, list[list[PreparedCase]]] = defaultdict(list)
    for prepared in cases:
        groups = by_kind[prepared.demand.keep_history]
        if groups and _can_be_together([*groups[-1], prepared], free_bytes, share):
            groups[-1].append(prepared)
        else:
            groups.append([prepared])
    return [group for groups in by_kind.values() for group in groups]


def _can_be_together(cases: Sequence[PreparedCase], free_bytes: int, share: float) -> bool:
    if len(cases) > _MOST_TOGETHER or _would_make_a_server_swap(cases):
        return False
    needs: list[tuple[str, MemoryNeed]] = []
    for prepared in cases:
        needs += pipeline_for(prepared.case.model.kind).memory_needs(prepared.case, prepared.demand).items()
    held_bytes = sum(_MEMORY_PER_WEIGHT_BYTE * need.weights_bytes + need.cache_bytes for _, need in needs)
    if held_bytes + _RUNTIME_BYTES * len(cases) >= share * free_bytes:
        return False
    devices = {device for prepared in cases for device in prepared.interpreter.environment.devices}
    return all(_fits(device, needs, share) for device in devices)


def _fits(device: Device, needs: Sequence[tuple[str, MemoryNeed]], share: float) -> bool:
    """A GPU that is too full does not fail, but moves weights to the host and gets slow."""
    if kind_of(device.name) == "CPU" or not device.memory_mb:
        return True
    # AUTO and HETERO may have chosen this device.
    there = [need for name, need in needs if name == device.name or kind_of(name) in VIRTUAL]
    taken_bytes = sum(
        _DEVICE_MEMORY_PER_WEIGHT_BYTE * need.weights_bytes + need.cache_bytes for need in there
    )
    return len(there) < 2 or taken_bytes <= share * device.memory_mb * 2**20


def _would_make_a_server_swap(cases: Sequence[PreparedCase]) -> bool:
    """A server that holds one model at a time would load the other for every turn."""
    models_by_server = defaultdict(set)
    for prepared in cases:
        if not prepared.case.model.runs_in_worker:
            address = parse_address(prepared.case.model.source)
            models_by_server[address.origin].add(address.model)
    return any(len(models) > 1 for models in models_by_server.values())
