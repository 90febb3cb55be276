"""Where a report's figures come from, and how to make them again."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.rows import Row, SpeedRow
from ovbench.schema.machine import Host
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted, listed, shell_line

_MOST_IN_A_CAPTION = 3


def provenance(result: Analysed) -> dict[str, str]:
    """By heading. What an imported file does not say is left out."""
    record = result.record
    facts = {"Started": record.started_at}
    for host in record.hosts.values():
        facts[f"Host {host.name}"] = machine_in_words(host)
    for number, environment in enumerate(record.environments.values(), start=1):
        suffix = f" {number}" if len(record.environments) > 1 else ""
        facts[f"Versions{suffix}"] = ", ".join(
            f"{name} {version}" for name, version in environment.versions.items()
        )
        facts[f"Devices{suffix}"] = "; ".join(
            f"{device.name}: {device.full_name}" + (f", driver {device.driver}" if device.driver else "")
            for device in environment.devices
        )
        facts[f"Environment{suffix}"] = shell_line(
            f"{key}={text}" for key, text in environment.variables.items()
        )
    facts["Models"] = "; ".join(
        dict.fromkeys(
            _known([model.source, model.weights, model.revision and f"revision {model.revision[:12]}"])
            for model in (case.model for case in record.cases.values())
        )
    )
    facts["Precision"] = _precisions(result.rows)
    servers = (trial.process.description.server for trial in result.trials if trial.process)
    facts["Servers"] = "; ".join(
        dict.fromkeys(
            _known([one.model.source, one.kind, one.version, f"serving {one.model_file or one.model.name}"])
            for one in filter(None, servers)
        )
    )
    return {heading: fact for heading, fact in facts.items() if fact}


def reproduction(record: RunRecord) -> dict[str, str]:
    """The command; and the plan itself where there was none, or where it was in a file of its own."""
    ways = {"Command": shell_line(record.command)} if record.command else {}
    if record.plan and (not record.command or "sweep" in record.command[1:3]):
        settings = record.plan.model_dump(mode="json", exclude_defaults=True)
        arguments = ", ".join(f"{key}={value!r}" for key, value in settings.items())
        ways["In Python"] = f"ovbench.run(ovbench.Plan({arguments}))"
    return ways


def caption(analysed: Analysed, shown: Sequence[Row] = ()) -> str:
    """One line for a chart that is seen without its report: what the rows shown, or all, have in common."""
    rows, record = shown or analysed.exported_rows, analysed.record
    shared = [
        values.pop()
        for key in ("label", "weights", "device")
        if len(values := {row[key] for row in rows}) == 1
    ]
    if any(random := [row.case.model.has_random_weights for row in rows]):
        shared.append("random weights" if all(random) else "some with random weights")
    # Our machine and OpenVINO say nothing about a server, or about another tool's rows.
    ours = [row for row in rows if not row.is_imported]
    local = {row["host"] for row in ours if row.runs_in_worker}
    hosts = [host for host in record.hosts.values() if host.name in local]
    cpus = list(dict.fromkeys(host.cpu for host in hosts if host.cpu))
    machines = [f"hosts {listed(host.name for host in hosts)}"] if len(hosts) > 1 else []
    machines += cpus if len(cpus) <= _MOST_IN_A_CAPTION else []
    versions = dict.fromkeys(each.versions.get("openvino") for each in record.environments.values())
    runtimes = [f"OpenVINO {version.partition('-')[0]}" for version in versions if version and local]
    runtimes += dict.fromkeys(row["server"] for row in rows if row["server"] not in (None, "plain"))
    if tools := dict.fromkeys(row["source"] for row in rows if row.is_imported):
        runtimes.append(f"{'beside rows ' * bool(ours)}imported from {' and '.join(tools)}")
    only = f"only {' and '.join(analysed.selection)}" if analysed.selection else None
    return " · ".join(filter(None, [*shared, *machines, *runtimes, only]))


def machine_in_words(host: Host) -> str:
    cores = counted(host.logical_cores, "logical core") if host.logical_cores else None
    memory = f"{host.memory_mb / 1024:.0f} GiB" if host.memory_mb else None
    power = host.power_plan and f"power plan {host.power_plan}"
    return _known([host.cpu, cores, memory, host.os, power, *host.instruction_sets]) or "not recorded"


def _precisions(rows: Sequence[SpeedRow]) -> str:
    cases: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        kinds = {"inference": row["inference_precision"], "KV cache": row["kv_precision"]}
        if said := _known(precision and f"{kind} {precision}" for kind, precision in kinds.items()):
            cases[said][row["case"]] = None
    return "; ".join(said + f" ({listed(own)})" * (len(cases) > 1) for said, own in cases.items())


def _known(facts: Iterable[str | None]) -> str:
    return ", ".join(filter(None, facts))
