"""Decide which settings a tuning run may try.

A list that the user gave is tried, and a single value is fixed. A setting that the user left open gets its
usual values. The first case is that of the defaults, which every other is compared with.
"""

from collections.abc import Sequence

from ovbench.devices import kind_of, runs_on_cpu_threads
from ovbench.host.machine import describe_host
from ovbench.models.recipe import RECOMMENDED_COMPRESSION
from ovbench.models.resolve import locate
from ovbench.runner.expand import Expansion
from ovbench.schema.axes import NAMED_PROPERTIES
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Host
from ovbench.schema.plan import Plan, split_label
from ovbench.schema.record import Aim
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

_GROUP_SIZE = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_THREADS = "INFERENCE_NUM_THREADS"
_Values = dict[str, tuple[object, ...]]
"""The values to try, by the key of a plan or the name of an OpenVINO property."""


def with_usual_values(plan: Plan, aim: Aim, runtime: str) -> Plan:
    """Return the plan with values to try for each setting that the user left open."""
    _, model = split_label(plan.models[0])
    source = locate(model, trust_remote_code=plan.trust_remote_code)
    is_server = not source.runs_in_worker
    if is_server:
        raise InputError("a server's settings are its own.", "Give tune a model's files or its Hub id.")
    host = describe_host()
    devices = plan.device if "device" in plan.model_fields_set else _cpu_and_gpus(runtime)

    options: _Values = {"attention": ("PA", "SDPA"), "kv_precision": ("u8", "f16")}
    properties: _Values = {_GROUP_SIZE: (0, 32, 64)}
    if source.needs_export and not plan.weights:
        options["weights"] = ("int8", "int4")
        options["compression"] = (RECOMMENDED_COMPRESSION,)
    if any(runs_on_cpu_threads(device.upper()) for device in devices):
        thread_counts = _thread_counts(host)
        if len(thread_counts) > 1:
            options["threads"] = thread_counts
        options["pinning"] = (True, False)
        has_hyper_threads = (host.logical_cores or 0) > (host.physical_cores or 0)
        if has_hyper_threads and len(devices) == 1:
            properties["ENABLE_HYPER_THREADING"] = (True, False)

    changes: dict[str, object] = {key: values for key, values in options.items() if _is_left_open(key, plan)}
    changes["device"] = devices
    changes["set"] = properties | plan.set
    changes["prompt_lookup"] = (False, True) if _tries_lookup(plan, aim) else (False,)
    return plan.model_copy(update=changes)


def _cpu_and_gpus(runtime: str) -> tuple[str, ...]:
    """List the devices to try. An NPU gives no log-probabilities, so it could not win."""
    with Worker(runtime) as worker:
        devices = worker.call(calls.environment).devices
    gpus = [device.name for device in devices if kind_of(device.name) == "GPU"]
    return ("CPU", *gpus)


def _thread_counts(host: Host) -> tuple[int, ...]:
    """Return all, three quarters and half of the physical cores that may be used, without duplicates."""
    known_counts = [count for count in (host.physical_cores, host.usable_cores) if count]
    cores = min(known_counts, default=1)
    counts = [max(1, cores * quarters // 4) for quarters in (4, 3, 2)]
    return tuple(dict.fromkeys(counts))


def _is_left_open(key: str, plan: Plan) -> bool:
    """Tell whether the user gave a setting neither by its option nor as a property with --set."""
    property_name = _THREADS if key == "threads" else NAMED_PROPERTIES.get(key)
    return not getattr(plan, key) and property_name not in plan.set


def _tries_lookup(plan: Plan, aim: Aim) -> bool:
    """Tell whether to try prompt lookup. Unless the user decides, it is tried for every goal but TTFT."""
    if plan.prompt_lookup:
        return any(plan.prompt_lookup)
    return aim.goal != "ttft"


def add_cases_with_settings_unset(user_plan: Plan, expansion: Expansion) -> None:
    """For each property that the user gave a list for, also try leaving it to the runtime.

    This changes `expansion` in place. The added cases go first, so that the first has all such properties
    unset and is the defaults.
    """
    values_by_property: dict[str, Sequence[object]] = {_THREADS: user_plan.threads}
    for key, name in NAMED_PROPERTIES.items():
        values_by_property[name] = getattr(user_plan, key)
    values_by_property |= user_plan.set

    cases_by_id = {case.id: (case, workload_ids) for case, workload_ids in expansion.cases}
    for name, values in values_by_property.items():
        if len(values) < 2:
            continue
        unset_cases = {}
        for case, workload_ids in cases_by_id.values():
            unset = _without_property(case, name)
            unset_cases[unset.id] = (unset, workload_ids)
        cases_by_id = unset_cases | cases_by_id
    expansion.cases = list(cases_by_id.values())
    # Nobody asked for the impossible combinations one by one, so they are not reported.
    expansion.skips = []


def _without_property(case: Case, name: str) -> Case:
    if name == _THREADS and case.threads:
        return case.model_copy(update={"threads": None})
    properties = {key: value for key, value in case.properties.items() if key != name}
    return case.model_copy(update={"properties": properties})
