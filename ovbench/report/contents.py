"""What a report says, in whatever form it is shown: its sections, and where its figures come from."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import headlines
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.standings import Standing, standings_of
from ovbench.report.conclusion import conclude
from ovbench.report.overview import overview_of
from ovbench.report.tables import Table
from ovbench.schema.machine import Host
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted, listed, shell_line

OVERVIEW = "Overview"
_MOST_IN_A_CAPTION = 3


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[Table]
    legend: str
    leads: bool = False
    """It stands with the overview, before the findings."""
    is_detail: bool = False
    """The overview has its main figures, so the terminal shows it only with --verbose."""


class Report:
    def __init__(self, analysed: Analysed, baseline: str | None = None, columns: Sequence[str] = ()) -> None:
        self.analysed = analysed
        self.baseline_chosen = baseline is not None
        self.standings = standings_of(analysed, baseline)
        self.overview = overview_of(analysed, self.standings, columns)
        self.conclusion = conclude(self)
        self.code = next(filter(None, (part.snippet(self) for part in analysed.parts)), None)

    @cached_property
    def sections(self) -> list[Section]:
        sections = [section for part in self.analysed.parts for section in part.sections(self)]
        if self.overview:
            sections.insert(0, Section(OVERVIEW, [self.overview.table], self.overview.legend, leads=True))
        return sorted(sections, key=lambda section: not section.leads)

    def as_json(self, folder: object) -> dict[str, Any]:
        return {
            "results": str(folder),
            "rows": self.analysed.exported_rows,
            "findings": [finding.model_dump(mode="json") for finding in self.analysed.findings],
            "conclusion": self.conclusion,
            "standings": self.standing_rows,
            **{key: value for part in self.analysed.parts for key, value in part.json(self).items()},
        }

    @property
    def standing_rows(self) -> list[dict[str, Any]]:
        return [_standing_row(standing) for standing in self.standings]


def _standing_row(standing: Standing) -> dict[str, Any]:
    base = standing.baseline
    values = {
        **{key: standing.first[key] for key in ("host", "case", "label", "source")},
        "ranked": standing.ranked,
        "baseline_host": base and base.first["host"],
        "baseline": base and base.first["case"],
    }
    for key in headlines(standing.kind):
        row, gain = standing.leads.get(key), standing.speed_ups.get(key)
        values |= {
            **{name: row and row[name] for name in (key, f"{key}_low", f"{key}_high")},
            f"{key}_speedup": gain and gain.times,
            f"{key}_speedup_low": gain and gain.low,
            f"{key}_speedup_high": gain and gain.high,
            f"{key}_verdict": gain and gain.verdict,
        }
    return values | {"rows": [row["id"] for row in standing.side.rows]}


@dataclass(frozen=True)
class Piece:
    text: str
    marks: tuple[str, ...]
    """Of end, tail and loop."""


@dataclass(frozen=True)
class Written:
    writers: str
    remarks: list[str]
    pieces: list[Piece]


@dataclass(frozen=True)
class Asked:
    name: str
    prompt: str
    outputs: list[Written]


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


def caption(analysed: Analysed, shown: Sequence[Mapping[str, Any]] = ()) -> str:
    """One line for a chart that is seen without its report: what the rows shown, or all, have in common."""
    rows, record = shown or analysed.exported_rows, analysed.record
    shared = [
        values.pop()
        for key in ("label", "weights", "device")
        if len(values := {row[key] for row in rows}) == 1
    ]
    if any(random := [analysed.case_of(row).model.has_random_weights for row in rows]):
        shared.append("random weights" if all(random) else "some with random weights")
    # Our machine and OpenVINO say nothing about a server, or about another tool's rows.
    ours = [row for row in rows if row["source"] == "ovbench"]
    local = {row["host"] for row in ours if analysed.case_of(row).model.format != "server"}
    hosts = [host for host in record.hosts.values() if host.name in local]
    cpus = list(dict.fromkeys(host.cpu for host in hosts if host.cpu))
    machines = [f"hosts {listed(host.name for host in hosts)}"] if len(hosts) > 1 else []
    machines += cpus if len(cpus) <= _MOST_IN_A_CAPTION else []
    versions = dict.fromkeys(each.versions.get("openvino") for each in record.environments.values())
    runtimes = [f"OpenVINO {version.partition('-')[0]}" for version in versions if version and local]
    runtimes += dict.fromkeys(row["server"] for row in rows if row.get("server") not in (None, "plain"))
    if tools := dict.fromkeys(row["source"] for row in rows if row["source"] != "ovbench"):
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
