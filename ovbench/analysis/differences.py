"""Tell what differed between two measurements: their machines, installations, models and settings.

Each measurement is described by "facts", which are texts under readable names, such as "cpu" or "openvino".
A row `runs_in_worker` unless a server ran its model, and `is_imported` if another tool measured it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ovbench.analysis.rows import Row
from ovbench.schema.axes import case_traits
from ovbench.schema.case import Workload
from ovbench.schema.machine import Environment, Host
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import UNKNOWN

Differences = dict[str, tuple[str, str]]
"""The earlier and the later value of each fact that differs, by its name."""
MACHINE_FACTS = {"host", "cpu", "memory", "logical cores", "usable cores"}
"""The names of the facts that differ if a measurement was made on another machine."""
_SHORT_HASH_LENGTH = 12
# The facts that say which model it was, the most readable first. Another model changes most of them at once.
_MODEL_FACTS = ("model", "model source", "model revision", "model files", "model size")
# These explain a change of speed best, so they are said first.
_LEADING_FACTS = ("measured by", "engine", "weights", *_MODEL_FACTS)


def setup_facts(hosts: Iterable[Host], environments: Iterable[Environment]) -> dict[str, str]:
    """Return the facts of these hosts and Python installations. Differing values are joined by commas."""
    all_facts = [*map(_host_facts, hosts), *map(_environment_facts, environments)]
    values_by_name: dict[str, list[str]] = defaultdict(list)
    for facts in all_facts:
        for name, value in facts.items():
            if value not in values_by_name[name]:
                values_by_name[name].append(value)
    return {name: ", ".join(values) for name, values in values_by_name.items()}


def _host_facts(host: Host) -> dict[str, str]:
    facts = {}
    if host.name != UNKNOWN:
        facts["host"] = host.name
    if host.memory_mb is not None:
        facts["memory"] = f"{host.memory_mb / 1024:.0f} GiB"
    for key, value in host.model_dump(exclude={"name", "memory_mb", "limits"}).items():
        if value not in (None, ()):
            facts[key.replace("_", " ")] = str(value)
    return facts


def _environment_facts(environment: Environment) -> dict[str, str]:
    devices = environment.devices
    drivers = {f"{device.name} driver": device.driver for device in devices if device.driver}
    full_names = {f"device {device.name}": device.full_name for device in devices if device.full_name}
    return environment.versions | environment.variables | drivers | full_names


def case_facts(rows: Sequence[Row]) -> dict[str, str]:
    """Return all that may explain a change in the figures of these rows, which are of one case and host."""
    # What the runtime chose is known only where the model was loaded, which gives the row a `process`.
    rows_with_process = [row for row in rows if row.process]
    row = (rows_with_process or rows)[0]
    model = row.case.model
    facts = {
        "measured by": row["source"],
        "engine": _engine(row),
        "model": row["served_model"] or model.name,
        "model source": None if row.is_imported else model.source,
        "model size": f"{model.size_mb:,.0f} MiB" if model.size_mb else model.size_mb,
        "architecture of the model": model.architecture,
        "model revision": _shortened(model.revision),
    }
    environments = []
    # Our own libraries and settings say nothing about a model that runs elsewhere.
    if row.runs_in_worker:
        facts["model files"] = _shortened(model.content_hash)
        environments = [row.record.environments[key] for key in _environment_ids(rows)]
        for key, asked in case_traits(row.case).items():
            # What the runtime chose where the row knows it, so that a changed default shows too.
            facts[key] = row.values.get(key, asked)
    for key in ("execution_device", "inference_precision", "server_version", "endpoint"):
        facts[key.replace("_", " ")] = row[key]
    known = {name: str(value) for name, value in facts.items() if value is not None}
    return setup_facts([row.host], environments) | known


def _engine(row: Row) -> str | None:
    """Name the software that ran the model. It is unknown for a row that another tool measured."""
    if row.is_imported:
        return None
    if row.runs_in_worker:
        return "OpenVINO GenAI"
    # A "plain" server is one whose software was not recognised.
    if row["server"] in (None, "plain"):
        return "a server"
    return str(row["server"])


def _shortened(digest: str | None) -> str | None:
    return None if digest is None else digest[:_SHORT_HASH_LENGTH]


def _environment_ids(rows: Sequence[Row]) -> list[str]:
    """Return the ids of the environments that these rows' trials ran in, each once."""
    ids = []
    for row in rows:
        ids += [trial.environment_id for trial in row.trials]
    return list(dict.fromkeys(ids))


def differing_facts(earlier: dict[str, str], later: dict[str, str]) -> Differences:
    """Return the facts that differ. One that a side lacks has the value "none" there."""
    differences = {}
    for name in earlier | later:
        then = earlier.get(name, "none")
        now = later.get(name, "none")
        if then != now:
            differences[name] = (then, now)
    return differences


def differences_in_words(differences: Differences) -> str:
    """List the differences, the most telling first, as in "weights: int8 to int4; threads: 4 to 8".

    A change of model is said once, by its most readable fact.
    """
    changes = {name: f"{then} to {now}" for name, (then, now) in differences.items()}
    model_changes = {name: changes.pop(name) for name in _MODEL_FACTS if name in changes}
    if model_changes:
        name, *other_names = model_changes
        changes[name] = model_changes[name]
        # A new name alone does not show whether the files are other ones.
        if "model size" in other_names:
            changes[name] += f" ({model_changes['model size']})"
        elif "model files" in other_names:
            changes[name] += " (other files)"
    leading = {name: changes.pop(name) for name in _LEADING_FACTS if name in changes}
    return "; ".join(f"{name}: {change}" for name, change in (leading | changes).items())


def setup_differences(earlier: RunRecord, later: RunRecord) -> Differences:
    """Return what differs between the hosts and the installations of two runs."""
    earlier_facts = setup_facts(earlier.hosts.values(), earlier.environments.values())
    later_facts = setup_facts(later.hosts.values(), later.environments.values())
    return differing_facts(earlier_facts, later_facts)


def workload_differences(earlier: Iterable[Workload], later: Iterable[Workload]) -> str:
    """Name the settings in which two unequal sets of workloads differ.

    If each setting takes the same values in both, the answer is "their combinations".
    """
    earlier_values = _values_by_setting(earlier)
    later_values = _values_by_setting(later)
    names = []
    for key in earlier_values | later_values:
        if earlier_values[key] != later_values[key]:
            names.append(key.replace("_", " "))
    return ", ".join(names) or "their combinations"


def settings_never_alike(some: Iterable[Workload], others: Iterable[Workload]) -> list[str]:
    """Name the settings of which two sets of workloads have no value in common."""
    values = _values_by_setting(some)
    other_values = _values_by_setting(others)
    keys = [key for key in values | other_values if values[key].isdisjoint(other_values[key])]
    return [key.replace("_", " ") for key in keys]


def _values_by_setting(workloads: Iterable[Workload]) -> defaultdict[str, set[str]]:
    """Return the values that each setting takes, with those of formatting and sampling as settings too."""
    values = defaultdict(set)
    for workload in workloads:
        settings = workload.model_dump(exclude={"filler"})
        formatting = settings.pop("formatting")
        sampling = settings.pop("sampling")
        for key, value in (formatting | sampling | settings).items():
            values[key].add(repr(value))
    return values
