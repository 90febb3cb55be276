"""Multiply a plan's thread counts and OpenVINO properties for each device, and check them.

An axis is an option with a list of values to sweep. Some axes, such as --pinning, stand for a property.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ovbench.devices import runs_on_cpu_threads
from ovbench.schema.axes import CASE_AXES
from ovbench.schema.case import Case, Scalar
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import Plan
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker


class DeviceSettings(NamedTuple):
    threads: int | None
    """The number of threads, or None to leave that to the runtime."""
    properties: dict[str, Scalar]


def settings_for_device(plan: Plan, device: str, all_devices: Sequence[str]) -> list[DeviceSettings]:
    """List every combination of thread count and properties that the plan asks of one device."""
    # In a sweep over CPU and GPU, the settings for cores are meant for the CPU.
    sweep_has_cpu = any(runs_on_cpu_threads(other) for other in all_devices)
    takes_cpu_settings = runs_on_cpu_threads(device) or not sweep_has_cpu

    thread_counts: Sequence[int | None] = (None,)
    if takes_cpu_settings and plan.threads:
        thread_counts = plan.threads
    property_values = _property_values(plan, with_cpu_settings=takes_cpu_settings)

    settings = []
    for threads in thread_counts:
        for values in itertools.product(*property_values.values()):
            properties = dict(zip(property_values, values, strict=True))
            settings.append(DeviceSettings(threads, properties))
    return settings


def _property_values(plan: Plan, *, with_cpu_settings: bool) -> dict[str, Sequence[Scalar]]:
    """Return the values to try for each OpenVINO property, from options such as --pinning and from --set."""
    property_values: dict[str, Sequence[Scalar]] = {}
    for axis in CASE_AXES:
        if not axis.property or (axis.only_cpu and not with_cpu_settings):
            continue
        if values := getattr(plan, axis.key):
            property_values[axis.property] = [axis.openvino_values.get(value, value) for value in values]
    property_values.update(plan.set)
    return property_values


def refuse_unusable_properties(settings: Mapping[str, Sequence[DeviceSettings]], worker: Worker) -> None:
    """Raise InputError for a property's value that none of its devices takes. `settings` is by device.

    Such a value is a mistake. A value that only some devices refuse will fail just the runs on those devices.
    """
    devices_by_property: dict[tuple[str, Scalar], list[str]] = defaultdict(list)
    for device, combinations in settings.items():
        for combination in combinations:
            for key, value in combination.properties.items():
                if device not in devices_by_property[key, value]:
                    devices_by_property[key, value].append(device)

    any_model = ModelInfo(source="", name="")
    for (key, value), devices in devices_by_property.items():
        refusals = []
        for device in devices:
            case = Case(label="", model=any_model, device=device, properties={key: value})
            try:
                worker.call(calls.check_case, case)
            except InputError as refusal:
                refusals.append(refusal)
        if len(refusals) == len(devices):
            raise refusals[0]
