"""What a report says, in whatever form it is shown: its sections, and where its figures come from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import headlines, metric_of
from ovbench.analysis.names import marked
from ovbench.analysis.standings import Standing, standings_basis, standings_of
from ovbench.report.conclusion import conclude
from ovbench.report.tables import Table
from ovbench.schema.machine import Host
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted, listed, shell_line

_COMPARISON = "Cases compared"
_WORDS = ("case", "baseline", "!")
_MOST_IN_A_CAPTION = 3


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[Table]
    legend: str
    leads: bool = False
    """It stands before the comparison of the cases."""
    brief: "Sequence[Section] | None" = None
    """What the terminal shows in its place."""


class Report:
    def __init__(self, analysed: Analysed, baseline: str | None = None) -> None:
        self.analysed = analysed
        self.baseline_chosen = baseline is not None
        self.standings = standings_of(analysed, baseline)
        self.conclusion = conclude(self)
        self.code = next(filter(None, (part.snippet(self) for part in analysed.parts)), None)

    @cached_property
    def sections(self) -> list[Section]:
        sections = [section for part in self.analysed.parts for section in part.sections(self)]
        if len(self.standings) > 1:
            tables = standings_tables(self.analysed, self.standings)
            sections.insert(0, Section(_COMPARISON, tables, standings_legend(self.analysed, self.standings)))
        return sorted(sections, key=lambda section: not section.leads)

    @property
    def terminal_sections(self) -> list[Section]:
        """The comparison comes last, where the eye lands."""
        shown = [
            one
            for section in self.sections
            for one in ([section] if section.brief is None else section.brief)
        ]
        return sorted(shown, key=lambda section: section.title == _COMPARISON)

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
    for key in headlines():
        figure, gain = standing.figures.get(key), standing.speed_ups.get(key)
        values |= {
            key: figure and figure.value,
            f"{key}_low": figure and figure.low,
            f"{key}_high": figure and figure.high,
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


def standings_tables(analysed: Analysed, standings: Sequence[Standing]) -> list[Table]:
    """Speed; and where cases were scored, what that speed costs."""
    several_baselines = len({id(one.baseline) for one in standings if one.baseline}) > 1
    lines = [
        {
            "case": marked(one.short_name, [] if one.ranked else ["other prompts"]),
            "baseline": one.baseline.short_name if one.baseline and several_baselines else "-",
            **{heading: cell for key in headlines() for heading, cell in _standing_cells(one, key).items()},
            "!": "!" if one.warnings else "",
        }
        for one in standings
    ]
    first = next(iter(headlines().values()))
    beside = [
        {heading: line[heading] for heading in ("case", first.column, f"{first.word} speed-up")} | scores
        for line, one in zip(lines, standings, strict=True)
        if (
            scores := {
                key: cell for part in analysed.parts for key, cell in part.scores(analysed, one).items()
            }
        )
    ]
    return [_table(own) for own in (lines, beside) if own]


def standings_legend(analysed: Analysed, standings: Sequence[Standing]) -> str:
    gains = [gain for one in standings for gain in one.speed_ups.values()]
    parts = [
        standings_basis(standings),
        "Speed-up: how many times as fast as the baseline, with the verdict of its interval.",
        "It rests on the trials that pair up, so it can differ from the quotient of the figures."
        if any(_is_no_quotient(one, key) for one in standings for key in one.speed_ups)
        else "",
        f"Intervals are widened for the {compared} cases that meet a baseline."
        if (compared := sum(bool(one.baseline) for one in standings)) > 1 and any(gain.low for gain in gains)
        else "",
        "Inconclusive: the rounds cannot show a difference, and more of them may."
        if any(gain.verdict == "inconclusive" for gain in gains)
        else "",
        "Other prompts: it ran other texts or lengths; a speed-up rests only on what both sides ran."
        if not all(one.ranked for one in standings)
        else "",
        "Not all cases ran side by side, so differences between machines or times are in the speed-up."
        if not all(gain.paired for gain in gains)
        else "",
        *(note for part in analysed.parts for note in part.score_notes(analysed)),
    ]
    return " ".join(filter(None, parts))


def _is_no_quotient(standing: Standing, key: str) -> bool:
    """As where trials took turns, or some are missing."""
    own, base = standing.figures.get(key), standing.baseline and standing.baseline.figures.get(key)
    if not own or not base:
        return False
    quotient = own.value / base.value if metric_of(key).better == "higher" else base.value / own.value
    return abs(quotient - standing.speed_ups[key].times) > 0.005


def _table(lines: Sequence[dict[str, str]]) -> Table:
    headings = [heading for heading in lines[0] if any(line[heading] not in ("", "-") for line in lines)]
    numeric = [heading not in _WORDS and not heading.endswith(" verdict") for heading in headings]
    return Table(headings, numeric, [[line[heading] for heading in headings] for line in lines])


def _standing_cells(standing: Standing, key: str) -> dict[str, str]:
    word, heading = headlines()[key][:2]
    figure, gain = standing.figures.get(key), standing.speed_ups.get(key)
    return {
        heading: "~" * standing.is_estimated(key) + metric_of(key).show(figure.value if figure else None),
        f"{word} speed-up": f"{gain.times:.2f}x" if gain else "1.00x" if standing.is_baseline else "-",
        f"{word} verdict": gain.verdict if gain else "baseline" if standing.is_baseline else "-",
    }


def provenance(result: Analysed) -> dict[str, str]:
    """By heading. What an imported file does not say is left out."""
    record = result.record
    facts = {"Started": record.started_at}
    for host in record.hosts.values():
        facts[f"Host {host.name}"] = _machine(host)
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
    servers = [row for row in result.exported_rows if row.get("server")]
    facts["Servers"] = "; ".join(
        dict.fromkeys(_known([row["model"], row["server"], row.get("server_version")]) for row in servers)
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


def _machine(host: Host) -> str:
    cores = counted(host.logical_cores, "logical core") if host.logical_cores else None
    memory = f"{host.memory_mb / 1024:.0f} GiB" if host.memory_mb else None
    return _known([host.cpu, cores, memory, host.os]) or "not recorded"


def _known(facts: Iterable[str | None]) -> str:
    return ", ".join(filter(None, facts))
