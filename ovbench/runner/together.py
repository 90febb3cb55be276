"""Which cases are loaded at the same time, so that they can take turns."""

from collections import defaultdict
from collections.abc import Sequence

from ovbench.devices import VIRTUAL, kind_of
from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.session import PreparedCase
from ovbench.schema.address import parse_address
from ovbench.schema.backend import MemoryNeed

# Measured: a worker holds about three times its weights, once they are repacked, on top of the runtime.
_MEMORY_PER_WEIGHT_BYTE, _RUNTIME_BYTES = 3, 300 * 2**20
_DEVICE_MEMORY_PER_WEIGHT_BYTE = 1.5
# Among more, a case waits so long for its turn that little is gained.
_MOST_TOGETHER = 8


def groups_of(cases: Sequence[PreparedCase], room_bytes: float, *, isolate: bool) -> list[list[PreparedCase]]:
    """Fill one group after another, in the given order."""
    # A case's conversations have a process of their own, and with --isolate so has each prompt.
    by_work: dict[tuple[bool, str], list[list[PreparedCase]]] = defaultdict(list)
    for prepared in cases:
        prompt_id = next(iter(prepared.workloads.values())).prompt.id if isolate else ""
        groups = by_work[prepared.demand.keep_history, prompt_id]
        if groups and _can_be_together([*groups[-1], prepared], room_bytes):
            groups[-1].append(prepared)
        else:
            groups.append([prepared])
    return [group for groups in by_work.values() for group in groups]


def _can_be_together(cases: Sequence[PreparedCase], room_bytes: float) -> bool:
    if len(cases) > _MOST_TOGETHER or _would_make_a_server_swap(cases):
        return False
    needs: list[tuple[str, MemoryNeed]] = []
    for prepared in cases:
        needs += pipeline_for(prepared.case.model.kind).memory_needs(prepared.case, prepared.demand).items()
    held_bytes = sum(_MEMORY_PER_WEIGHT_BYTE * need.weights_bytes + need.cache_bytes for _, need in needs)
    return held_bytes + _RUNTIME_BYTES * len(cases) < room_bytes and _fit_their_devices(cases, needs)


def _fit_their_devices(cases: Sequence[PreparedCase], needs: Sequence[tuple[str, MemoryNeed]]) -> bool:
    devices = {device for prepared in cases for device in prepared.interpreter.environment.devices}
    for device in devices:
        if kind_of(device.name) == "CPU":
            continue
        # AUTO and HETERO may have chosen this device.
        there = [need for name, need in needs if name == device.name or kind_of(name) in VIRTUAL]
        taken_bytes = sum(
            _DEVICE_MEMORY_PER_WEIGHT_BYTE * need.weights_bytes + need.cache_bytes for need in there
        )
        if device.memory_mb and taken_bytes > device.memory_mb * 2**20:
            return False
    return True


def _would_make_a_server_swap(cases: Sequence[PreparedCase]) -> bool:
    """A server that holds one model at a time would load the other for every turn."""
    models_by_server = defaultdict(set)
    for prepared in cases:
        if not prepared.case.model.runs_in_worker:
            address = parse_address(prepared.case.model.source)
            models_by_server[address.origin].add(address.model)
    return any(len(models) > 1 for models in models_by_server.values())
