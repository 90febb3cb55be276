"""What differed between the machines and installations of two measurements."""

from collections import defaultdict
from collections.abc import Iterable

from ovbench.schema.case import Workload
from ovbench.schema.machine import Environment, Host
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import UNKNOWN

Differences = dict[str, tuple[str, str]]
MACHINE_FACTS = {"host", "cpu", "memory", "logical cores", "usable cores"}


def setup_facts(hosts: Iterable[Host], environments: Iterable[Environment]) -> dict[str, str]:
    facts: dict[str, dict[str, None]] = defaultdict(dict)
    for host in hosts:
        described = {
            "host": None if host.name == UNKNOWN else host.name,
            "memory": host.memory_mb and f"{host.memory_mb / 1024:.0f} GiB",
            **host.model_dump(exclude={"name", "memory_mb", "limits"}),
        }
        for key, value in described.items():
            if value not in (None, ()):
                facts[key.replace("_", " ")][str(value)] = None
    for environment in environments:
        drivers = {f"{each.name} driver": each.driver for each in environment.devices if each.driver}
        names = {f"device {each.name}": each.full_name for each in environment.devices if each.full_name}
        for key, value in (environment.versions | environment.variables | drivers | names).items():
            facts[key][str(value)] = None
    return {key: ", ".join(values) for key, values in facts.items()}


def differing(one: dict[str, str], other: dict[str, str]) -> Differences:
    pairs = {key: (one.get(key, "none"), other.get(key, "none")) for key in one | other}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def setup_differences(one: RunRecord, other: RunRecord) -> Differences:
    return differing(*(setup_facts(each.hosts.values(), each.environments.values()) for each in (one, other)))


def workload_differences(ones: Iterable[Workload], others: Iterable[Workload]) -> str:
    """The names of the settings in which two sets of workloads differ."""

    def values(workloads: Iterable[Workload]) -> dict[str, set[str]]:
        seen: dict[str, set[str]] = defaultdict(set)
        for workload in workloads:
            settings = workload.model_dump(exclude={"filler"})
            for key, value in (settings.pop("formatting") | settings.pop("sampling") | settings).items():
                seen[key].add(repr(value))
        return seen

    one, other = values(ones), values(others)
    return (
        ", ".join(key.replace("_", " ") for key in one | other if one[key] != other[key])
        or "their combinations"
    )
