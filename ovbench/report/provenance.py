"""Where a report's figures come from, and how to make them again."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.rows import SpeedRow
from ovbench.schema.machine import Host
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted, listed, shell_line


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
