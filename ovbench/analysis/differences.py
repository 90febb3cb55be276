"""What differed between the machines and installations of two measurements."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ovbench.analysis.rows import Row
from ovbench.schema.axes import case_traits
from ovbench.schema.case import Workload
from ovbench.schema.machine import Environment, Host
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import UNKNOWN

Differences = dict[str, tuple[str, str]]
_SHORT_HASH = 12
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


def case_facts(rows: Sequence[Row]) -> dict[str, str]:
    """Gather all that may explain a change in the figures of these rows, which are of one case and host."""
    row = next((row for row in rows if row.process), rows[0])
    model = row.case.model
    facts = {
        "measured by": row["source"],
        "engine": _engine(row),
        "model": row["served_model"] or model.name,
        "model source": None if row.is_imported else model.source,
        "model size": model.size_mb and f"{model.size_mb:,.0f} MiB",
        "architecture of the model": model.architecture,
        "model revision": model.revision and model.revision[:_SHORT_HASH],
    }
    environments = []
    # Our own libraries and settings say nothing about a model that runs elsewhere.
    if row.runs_in_worker:
        facts["model files"] = model.content_hash and model.content_hash[:_SHORT_HASH]
        used = dict.fromkeys(trial.environment_id for row in rows for trial in row.trials)
        environments = [row.record.environments[key] for key in used]
        for key, asked in case_traits(row.case).items():
            # What the runtime chose where the row knows it, so that a changed default shows too.
            facts[key] = row.values.get(key, asked)
    for key in ("execution_device", "inference_precision", "server_version", "endpoint"):
        facts[key.replace("_", " ")] = row[key]
    known = {key: str(value) for key, value in facts.items() if value is not None}
    return setup_facts([row.host], environments) | known


def differences_in_words(differences: Differences) -> str:
    return "; ".join(f"{what}: {then} to {now}" for what, (then, now) in differences.items())


def _engine(row: Row) -> str | None:
    if row.is_imported:
        return None
    if row.runs_in_worker:
        return "OpenVINO GenAI"
    return "a server" if row["server"] in (None, "plain") else str(row["server"])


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
