"""Where a report's figures come from, and how to make them again.

A result's `record` is its run.json: the command, the plan, the hosts, and the cases (each a model with its
device and settings). An environment is one installation of the runtime, with its devices and variables.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.rows import SpeedRow
from ovbench.schema.machine import Environment, Host
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted, listed, shell_line
from ovbench.schema.trial import Trial

_REVISION_CHARACTERS = 12


def provenance(result: Analysed) -> dict[str, str]:
    """Describe the machines, software and models of a result, as a text for each heading.

    A heading with nothing to say, as happens with an imported file, is left out.
    """
    record = result.record
    facts = {"Started": record.started_at}
    for host in record.hosts.values():
        facts[f"Host {host.name}"] = machine_in_words(host)
    for number, environment in enumerate(record.environments.values(), start=1):
        suffix = f" {number}" if len(record.environments) > 1 else ""
        versions = [f"{name} {version}" for name, version in environment.versions.items()]
        variables = [f"{name}={value}" for name, value in environment.variables.items()]
        facts[f"Versions{suffix}"] = ", ".join(versions)
        facts[f"Devices{suffix}"] = _devices(environment)
        facts[f"Environment{suffix}"] = shell_line(variables)
    facts["Models"] = _models(record)
    facts["Precision"] = _precisions(result.rows)
    facts["Servers"] = _servers(result.trials)
    return {heading: fact for heading, fact in facts.items() if fact}


def reproduction(record: RunRecord) -> dict[str, str]:
    """Return the ways to repeat a run, by their heading.

    "Command" is the command line, if there was one. "In Python" spells out the whole plan. It is given where
    there was no command, and for `ovbench sweep`, whose plan is in a file that the reader may not have.
    """
    ways = {}
    if record.command:
        ways["Command"] = shell_line(record.command)
    # The subcommand is the second word, or the third after --debug.
    needs_the_plan = not record.command or "sweep" in record.command[1:3]
    if record.plan and needs_the_plan:
        settings = record.plan.model_dump(mode="json", exclude_defaults=True)
        arguments = ", ".join(f"{key}={value!r}" for key, value in settings.items())
        ways["In Python"] = f"ovbench.run(ovbench.Plan({arguments}))"
    return ways


def machine_in_words(host: Host) -> str:
    facts = [host.cpu]
    if host.logical_cores:
        facts.append(counted(host.logical_cores, "logical core"))
    if host.memory_mb:
        facts.append(f"{host.memory_mb / 1024:.0f} GiB")
    facts.append(host.os)
    if host.power_plan:
        facts.append(f"power plan {host.power_plan}")
    facts += host.instruction_sets
    return _join_known(facts) or "not recorded"


def _devices(environment: Environment) -> str:
    texts = []
    for device in environment.devices:
        text = f"{device.name}: {device.full_name}"
        if device.driver:
            text += f", driver {device.driver}"
        texts.append(text)
    return "; ".join(texts)


def _models(record: RunRecord) -> str:
    texts = []
    for case in record.cases.values():
        model = case.model
        facts = [model.source, model.weights]
        if model.revision:
            facts.append(f"revision {model.revision[:_REVISION_CHARACTERS]}")
        texts.append(_join_known(facts))
    return "; ".join(dict.fromkeys(texts))


def _precisions(rows: Sequence[SpeedRow]) -> str:
    """Name the precisions of inference and of the KV cache, and their cases where those differ."""
    cases_by_precision: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        facts = []
        if row["inference_precision"]:
            facts.append(f"inference {row['inference_precision']}")
        if row["kv_precision"]:
            facts.append(f"KV cache {row['kv_precision']}")
        if facts:
            cases_by_precision[", ".join(facts)].append(row["case"])

    texts = []
    for precision, cases in cases_by_precision.items():
        if len(cases_by_precision) > 1:
            texts.append(f"{precision} ({listed(dict.fromkeys(cases))})")
        else:
            texts.append(precision)
    return "; ".join(texts)


def _servers(trials: Sequence[Trial]) -> str:
    texts = []
    for trial in trials:
        server = trial.process.description.server if trial.process else None
        if server:
            serving = f"serving {server.model_file or server.model.name}"
            texts.append(_join_known([server.model.source, server.kind, server.version, serving]))
    return "; ".join(dict.fromkeys(texts))


def _join_known(facts: Iterable[str | None]) -> str:
    return ", ".join(fact for fact in facts if fact)
