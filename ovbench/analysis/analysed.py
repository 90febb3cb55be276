"""One result, or several together, with the rows and findings worked out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ovbench import registry
from ovbench.analysis.findings import all_findings
from ovbench.analysis.names import Values, case_names, host_names, with_turn, workload_names
from ovbench.analysis.rows import SpeedRow, build_rows, group_rows
from ovbench.part import Part
from ovbench.schema.base import content_id
from ovbench.schema.case import Case
from ovbench.schema.finding import Finding, most_important_first, of_several
from ovbench.schema.model import require_alike
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.trial import UNKNOWN, Trial


@dataclass(frozen=True)
class Analysed:
    record: RunRecord
    trials: tuple[Trial, ...]
    rows: list[SpeedRow]
    """Of speed. Where a case was scored, they hold its quality too."""
    findings: list[Finding]
    case_names: dict[str, str]
    """What the rows call each of the record's cases."""
    merged: dict[str, "Analysed"] = field(default_factory=dict)
    """The results that this one was merged from, by the name that its rows have as `result`."""
    selection: tuple[str, ...] = ()
    """The conditions by which rows were left out."""
    other_rows: list[Values] = field(default_factory=list)
    """Those that features added, each with its `kind`."""
    derived: dict[str, Any] = field(default_factory=dict)
    """What a feature has worked out for its part of the report, by the feature's name."""
    lost_trials: int = 0

    @cached_property
    def parts(self) -> list[Part]:
        return registry.parts(Stored(self.record, self.trials))

    @property
    def results(self) -> dict[str, "Analysed"]:
        return self.merged or {"": self}

    def result_of(self, row: Mapping[str, Any]) -> "Analysed":
        """The one result that a row was measured in."""
        return self.merged[row["result"]] if self.merged else self

    def case_of(self, row: Mapping[str, Any]) -> Case:
        return self.result_of(row)._cases_by_name[row["case"]]

    @cached_property
    def _cases_by_name(self) -> dict[str, Case]:
        return {name: self.record.cases[key] for key, name in self.case_names.items()}

    def rows_of_case(self, row: Mapping[str, Any]) -> list[SpeedRow]:
        """Those of speed with the host and the case of this one."""
        return self._rows_by_case[row["host"], row["case"]]

    @cached_property
    def _rows_by_case(self) -> dict[tuple[str, str], list[SpeedRow]]:
        return {(own[0]["host"], own[0]["case"]): own for own in group_rows(self.rows, "host", "case")}

    def with_more(self, rows: Iterable[Values], findings: Iterable[Finding]) -> "Analysed":
        return replace(self, other_rows=[*self.other_rows, *rows], findings=[*self.findings, *findings])

    def by_kind(self) -> dict[str, list[Values]]:
        return {kind: self.of_kind(kind) for kind in dict.fromkeys(row["kind"] for row in self.other_rows)}

    def of_kind(self, kind: str) -> list[Values]:
        return [row for row in self.other_rows if row["kind"] == kind]

    @property
    def all_rows(self) -> list[dict[str, Any]]:
        return [*(row.values for row in self.rows), *self.other_rows]

    @property
    def exported_rows(self) -> list[dict[str, Any]]:
        """As in --json. A case's quality has a row of its own only where it has no speed."""
        timed = {_place(row.values) for row in self.rows}
        others = [row for row in self.other_rows if row["kind"] != "quality" or _place(row) not in timed]
        return [*(row.values for row in self.rows), *others]


def analyse(whole: Stored) -> Analysed:
    stored, parts = whole, registry.parts(whole)
    for part in parts:
        stored = part.narrow(stored)
    rows = build_rows(stored)
    findings = all_findings(replace(stored, lost_trials=whole.lost_trials), rows, parts)
    names = case_names(whole.record.cases)
    analysed = Analysed(whole.record, whole.trials, rows, findings, names, lost_trials=whole.lost_trials)
    for part in parts:
        analysed = part.analyse(analysed, stored)
    _add_dates_and_versions(analysed)
    by_id = {row["id"]: row for row in analysed.all_rows}
    findings = most_important_first(analysed.findings)
    # A row that is copied out of its report still says that something is wrong with it.
    for finding in findings:
        for row_id in finding.rows if finding.severity != "info" else ():
            if finding.code not in by_id[row_id]["warnings"]:
                by_id[row_id]["warnings"].append(finding.code)
    return replace(analysed, findings=findings)


def _add_dates_and_versions(analysed: Analysed) -> None:
    record = analysed.record
    firsts = {
        (record.hosts[trial.host_id].name, analysed.case_names[trial.case_id]): trial
        for trial in reversed(analysed.trials)
    }
    for row in analysed.all_rows:
        first = firsts[row["host"], row["case"]]
        is_local = record.cases[first.case_id].model.format != "server"
        version = record.environments[first.environment_id].versions.get("openvino")
        row["date"] = None if first.started_at == UNKNOWN else first.started_at[:10]
        row["openvino_version"] = version if is_local else None


def _place(row: Mapping[str, Any]) -> tuple[str | None, str, str]:
    return row.get("result"), row["host"], row["case"]


def analyse_together(stores: Mapping[str, Stored]) -> Analysed:
    """By the names that a reader knows them by. Their rows stand side by side, and none is pooled."""
    if len(stores) == 1:
        return analyse(*stores.values())
    require_alike({name: stored.record.kind for name, stored in stores.items()})
    records = [stored.record for stored in stores.values()]
    hosts = host_names({host.id: host for record in records for host in record.hosts.values()})
    results = {name: analyse(_with_host_names(stored, hosts)) for name, stored in stores.items()}
    results = _with_distinct_ids(_with_distinct_cases(results))
    _name_workloads(results.values())
    others = [row for one in results.values() for row in one.other_rows]
    findings = of_several({name: one.findings for name, one in results.items()})
    return Analysed(
        _joined([one.record for one in results.values()]),
        tuple(trial for one in results.values() for trial in one.trials),
        [row for one in results.values() for row in one.rows],
        most_important_first(findings),
        {key: name for one in results.values() for key, name in one.case_names.items()},
        merged=results,
        other_rows=sorted(others, key=lambda row: row["kind"] != "quality"),
        lost_trials=sum(one.lost_trials for one in results.values()),
    )


def _with_host_names(stored: Stored, names: Mapping[str, str]) -> Stored:
    record = stored.record
    hosts = {key: host.model_copy(update={"name": names[host.id]}) for key, host in record.hosts.items()}
    return replace(stored, record=record.model_copy(update={"hosts": hosts}))


def _with_distinct_cases(results: Mapping[str, Analysed]) -> dict[str, Analysed]:
    """Cases are named by the settings in which they differ; one that was measured twice, by its result."""
    cases = {
        result: {name: one.record.cases[key] for key, name in one.case_names.items()}
        for result, one in results.items()
    }
    ids = {result: {name: case.id for name, case in own.items()} for result, own in cases.items()}
    shared = case_names({ids[result][name]: own[name] for result, own in cases.items() for name in own})
    measured: dict[tuple[str, ...], set[tuple[str, str]]] = defaultdict(set)
    for result, one in results.items():
        for row in one.all_rows:
            key = ids[result][row["case"]]
            # Another tool's files state few settings, so its cases of one label are known by their file.
            alike = (row["host"], key) if row["source"] == "ovbench" else (row["source"], row["label"])
            measured[row["kind"], *alike].add((result, key))
    twice = {pair for pairs in measured.values() if len(dict(pairs)) > 1 for pair in pairs}
    renamed = {}
    for result, one in results.items():
        new = {
            old: shared[key] + (f" [{result}]" if (result, key) in twice else "")
            for old, key in ids[result].items()
        }
        for row in one.all_rows:
            row.update(case=new[row["case"]], result=result)
            if "curve" in row:
                row["curve"] = content_id(result, row["curve"])
            if row.get("reference") in new:
                row["reference"] = new[row["reference"]]
        renamed[result] = replace(one, case_names={key: new[old] for key, old in one.case_names.items()})
    return renamed


def _with_distinct_ids(results: Mapping[str, Analysed]) -> dict[str, Analysed]:
    """A row keeps its id, unless a copy of its result that was resumed elsewhere has the same."""
    uses = Counter(row["id"] for one in results.values() for row in one.all_rows)
    distinct = {}
    for result, one in results.items():
        new = {row["id"]: content_id(result, row["id"]) for row in one.all_rows if uses[row["id"]] > 1}
        for row in one.all_rows:
            row["id"] = new.get(row["id"], row["id"])
        distinct[result] = replace(one, findings=[_pointing(finding, new) for finding in one.findings])
    return distinct


def _pointing(finding: Finding, new: Mapping[str, str]) -> Finding:
    return finding.model_copy(update={"rows": tuple(new.get(old, old) for old in finding.rows)})


def _name_workloads(results: Iterable[Analysed]) -> None:
    rows = [row for one in results for row in one.rows]
    names = workload_names({row.workload.id: row.workload for row in rows})
    for row in rows:
        row.values["workload"] = with_turn(names[row.workload.id], row.workload, row["turn"])


def _joined(records: list[RunRecord]) -> RunRecord:
    """For look-ups by id. What belongs to one run, such as its command, stays with that one."""
    tables = {
        table: {key: value for record in records for key, value in getattr(record, table).items()}
        for table in ("hosts", "environments", "cases", "workloads", "exams", "loads")
    }
    return RunRecord(
        status=next((record.status for record in records if record.status != "complete"), "complete"),
        started_at=min(record.started_at for record in records),
        **tables,
    )
