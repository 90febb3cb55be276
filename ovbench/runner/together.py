"""Decide which cases are loaded at the same time, each in its own process, so that they can take turns.

Cases that take turns trial by trial meet the same state of the machine, but they all have to fit in memory.
A case is a model with its settings. `runs_in_worker` is false for a model on a server.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ovbench.devices import VIRTUAL, kind_of
from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.session import PreparedCase
from ovbench.schema.address import parse_address
from ovbench.schema.backend import MemoryNeed
from ovbench.schema.machine import Device

# Not measured: this leaves room for what a GPU holds beside the weights and the cache.
_SPARE_PER_WEIGHT_BYTE = 0.5
# In a larger group, a case waits so long for its turn that little is gained.
_MOST_TOGETHER = 8


class _Placement(NamedTuple):
    """What one case holds on one device."""

    device_name: str
    need: MemoryNeed


def groups_of(cases: Sequence[PreparedCase], free_bytes: int, share: float) -> list[list[PreparedCase]]:
    """Divide the cases into groups to be loaded together, filling one after another in the given order.

    A group of several stays within `share` of the machine's `free_bytes`, and of each device's own memory.
    """
    # A case has one process for conversations (`keep_history`) and one for single prompts. The two are never
    # loaded together.
    groups_by_keep_history: dict[bool, list[list[PreparedCase]]] = defaultdict(list)
    for prepared in cases:
        groups = groups_by_keep_history[prepared.demand.keep_history]
        if groups and _can_be_together([*groups[-1], prepared], free_bytes, share):
            groups[-1].append(prepared)
        else:
            groups.append([prepared])

    all_groups = []
    for groups in groups_by_keep_history.values():
        all_groups += groups
    return all_groups


def _can_be_together(cases: Sequence[PreparedCase], free_bytes: int, share: float) -> bool:
    if len(cases) > _MOST_TOGETHER or _would_make_a_server_swap(cases):
        return False
    placements = []
    devices: set[Device] = set()
    for prepared in cases:
        pipeline = pipeline_for(prepared.case.model.kind)
        for device_name, need in pipeline.memory_needs(prepared.case, prepared.demand).items():
            placements.append(_Placement(device_name, need))
        devices.update(prepared.interpreter.environment.devices)

    if sum(_main_memory_bytes(prepared) for prepared in cases) >= share * free_bytes:
        return False
    return all(_fit_on_device(placements, device, share) for device in devices)


def _main_memory_bytes(prepared: PreparedCase) -> float:
    """Estimate a worker's peak. Another device counts as a CPU, since its use of main memory is unknown."""
    case = prepared.case
    speculation = case.speculation and case.speculation.model_copy(update={"draft_device": None})
    on_cpu = case.model_copy(update={"device": "CPU", "speculation": speculation})
    needs = pipeline_for(case.model.kind).memory_needs(on_cpu, prepared.demand)
    return sum(need.total_bytes for need in needs.values())


def _fit_on_device(placements: Sequence[_Placement], device: Device, share: float) -> bool:
    """Tell whether the models on a device stay within this share of its own memory. A single one always does.

    A GPU that is too full does not fail, but moves weights to the host and gets slow.
    """
    if kind_of(device.name) == "CPU" or not device.memory_mb:
        return True
    needs = []
    for device_name, need in placements:
        # AUTO and HETERO may have chosen this device.
        if device_name == device.name or kind_of(device_name) in VIRTUAL:
            needs.append(need)
    if len(needs) < 2:
        return True
    spare_bytes = _SPARE_PER_WEIGHT_BYTE * sum(need.weights_bytes for need in needs)
    return sum(need.total_bytes for need in needs) + spare_bytes <= share * device.memory_mb * 2**20


def _would_make_a_server_swap(cases: Sequence[PreparedCase]) -> bool:
    """Tell whether the cases ask one server for different models.

    A server that holds one model at a time would have to load the other for every turn.
    """
    models_by_server = defaultdict(set)
    for prepared in cases:
        if not prepared.case.model.runs_in_worker:
            address = parse_address(prepared.case.model.source)
            models_by_server[address.origin].add(address.model)
    return any(len(models) > 1 for models in models_by_server.values())
