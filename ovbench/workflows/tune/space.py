"""The candidates: a Plan's cases, and each of them with any searched setting left to the runtime."""

from collections.abc import Iterable

from ovbench.analysis.rows import Row
from ovbench.analysis.traits import spelling
from ovbench.analysis.tuning.candidates import Changes
from ovbench.backends.device_rules import kind_of, runs_on_cpu_threads
from ovbench.host.machine import describe_host
from ovbench.models.resolve import locate
from ovbench.schema.case import NAMED_PROPERTIES, Case
from ovbench.schema.errors import InputError
from ovbench.schema.plan import Plan, split_label
from ovbench.schema.tuning import Aim
from ovbench.worker.supervisor import Worker
from ovbench.workflows.outline import Outline

BUDGET_S = 600.0
THROUGHPUT_BATCH = 8
_GROUP_SIZE = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_THREADS = "INFERENCE_NUM_THREADS"


def with_workload_defaults(plan: Plan, aim: Aim) -> Plan:
    if aim.goal != "ttft" and min(plan.max_new_tokens) < 2:
        raise InputError("a single token has no decode speed.", "Raise --max-new-tokens, or use --goal ttft.")
    batched = aim.goal == "throughput" and "batch" not in plan.model_fields_set
    # Prompt lookup guesses a forced tail far better than any answer.
    chosen = {"mode": "eos", "quality": True, "budget": plan.budget or BUDGET_S}
    return plan.model_copy(update=chosen | ({"batch": (THROUGHPUT_BATCH,)} if batched else {}))


def widened(plan: Plan, aim: Aim, runtime: str) -> Plan:
    """With values to try for each setting that the user left open."""
    source = locate(split_label(plan.models[0])[1], trust_remote_code=plan.trust_remote_code)
    if source.format == "server":
        raise InputError("a server's settings are its own.", "Give tune a model's files or its Hub id.")
    host, devices = describe_host(), plan.device if "device" in plan.model_fields_set else _devices(runtime)
    usual: dict[str, tuple[object, ...]] = {"attention": ("PA", "SDPA"), "kv_precision": ("u8", "f16")}
    properties: dict[str, tuple[object, ...]] = {_GROUP_SIZE: (0, 32, 64)}
    if source.needs_export:
        usual["weights"] = ("int8", "int4")
    if any(runs_on_cpu_threads(device.upper()) for device in devices):
        cores = min(filter(None, (host.physical_cores, host.usable_cores)), default=1)
        usual["threads"] = tuple(dict.fromkeys(max(1, cores * quarters // 4) for quarters in (4, 3, 2)))
        usual["pinning"] = (True, False)
        if len(devices) == 1 and (host.logical_cores or 0) > (host.physical_cores or 0):
            properties["ENABLE_HYPER_THREADING"] = (True, False)
    names = {**NAMED_PROPERTIES, "threads": _THREADS}
    axes = {
        key: values
        for key, values in usual.items()
        if not getattr(plan, key) and names.get(key) not in plan.set and len(values) > 1
    }
    lookup = any(plan.prompt_lookup) if plan.prompt_lookup else aim.goal != "ttft"
    return plan.model_copy(
        update={
            **axes,
            "device": devices,
            "set": properties | plan.set,
            "prompt_lookup": (False, True) if lookup else (False,),
        }
    )


def leave_settings_open(plan: Plan, outline: Outline) -> None:
    """One value fixes a setting. A list is tried beside the runtime's choice. The defaults come first."""
    lists = {name: getattr(plan, key) for key, name in NAMED_PROPERTIES.items()} | plan.set
    cases = {case.id: (case, workloads) for case, workloads in outline.cases}
    for name in [name for name, values in {_THREADS: plan.threads, **lists}.items() if len(values) > 1]:
        opened = ((_without(case, name), workloads) for case, workloads in cases.values())
        cases = {case.id: (case, workloads) for case, workloads in opened} | cases
    # Nobody asked for the impossible combinations one by one.
    outline.cases, outline.skips = list(cases.values()), []


def restated_defaults(row: Row, space: Iterable[Changes]) -> set[Changes]:
    """The candidates that ask this row's device for what it chose by itself, and so have a plainer twin."""
    if not (ran := row.description):
        return set()
    chosen = ran.effective | {key: ran.effective.get(name) for key, name in NAMED_PROPERTIES.items()}
    chosen = {**chosen, "threads": row["threads"], "attention": row["attention"]}
    return {
        changes
        for changes in space
        if any(key in chosen and spelling(value) == spelling(chosen[key]) for key, value in changes)
    }


def _devices(runtime: str) -> tuple[str, ...]:
    """An NPU gives no log-probabilities, so it could not win."""
    with Worker(runtime) as worker:
        return ("CPU", *(one.name for one in worker.environment().devices if kind_of(one.name) == "GPU"))


def _without(case: Case, name: str) -> Case:
    if name == _THREADS and case.threads:
        return case.model_copy(update={"threads": None})
    properties = {key: value for key, value in case.properties.items() if key != name}
    return case.model_copy(update={"properties": properties})
