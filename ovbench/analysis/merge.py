"""Several results as one. Rows stand side by side under names that tell them apart; none is pooled."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ovbench.analysis.analysed import Analysed, analyse
from ovbench.analysis.names import case_names, host_names, with_turn, workload_names
from ovbench.schema.base import content_id
from ovbench.schema.finding import Finding, most_important_first, of_several
from ovbench.schema.record import RunRecord, Stored


def analyse_together(stores: Mapping[str, Stored]) -> Analysed:
    """The stores are given by the names that a reader knows them by."""
    if len(stores) == 1:
        return analyse(*stores.values())
    records = [stored.record for stored in stores.values()]
    hosts = host_names({host.id: host for record in records for host in record.hosts.values()})
    parts = {name: analyse(_with_host_names(stored, hosts)) for name, stored in stores.items()}
    parts = _with_distinct_ids(_with_distinct_cases(parts))
    _name_workloads(parts.values())
    findings = of_several({name: part.findings for name, part in parts.items()})
    return Analysed(
        _joined([part.record for part in parts.values()]),
        tuple(trial for part in parts.values() for trial in part.trials),
        [row for part in parts.values() for row in part.rows],
        most_important_first(findings),
        [row for part in parts.values() for row in part.quality],
        [row for part in parts.values() for row in part.loads],
        {key: name for part in parts.values() for key, name in part.case_names.items()},
        merged=parts,
        lost_trials=sum(part.lost_trials for part in parts.values()),
    )


def _with_host_names(stored: Stored, names: Mapping[str, str]) -> Stored:
    record = stored.record
    hosts = {key: host.model_copy(update={"name": names[host.id]}) for key, host in record.hosts.items()}
    return replace(stored, record=record.model_copy(update={"hosts": hosts}))


def _with_distinct_cases(parts: Mapping[str, Analysed]) -> dict[str, Analysed]:
    """Cases are named by the settings in which they differ; one that was measured twice, by its result."""
    cases = {
        result: {name: part.record.cases[key] for key, name in part.case_names.items()}
        for result, part in parts.items()
    }
    ids = {result: {name: case.id for name, case in own.items()} for result, own in cases.items()}
    shared = case_names({ids[result][name]: own[name] for result, own in cases.items() for name in own})
    measured: dict[tuple[str, ...], set[tuple[str, str]]] = defaultdict(set)
    for result, part in parts.items():
        for row in part.of_every_kind:
            key = ids[result][row["case"]]
            # Another tool's files state few settings, so its cases of one label are known by their file.
            alike = (row["host"], key) if row["source"] == "ovbench" else (row["source"], row["label"])
            measured[row["kind"], *alike].add((result, key))
    twice = {pair for pairs in measured.values() if len(dict(pairs)) > 1 for pair in pairs}
    renamed = {}
    for result, part in parts.items():
        new = {
            old: shared[key] + (f" [{result}]" if (result, key) in twice else "")
            for old, key in ids[result].items()
        }
        for row in part.of_every_kind:
            row.update(case=new[row["case"]], result=result)
            if "curve" in row:
                row["curve"] = content_id(result, row["curve"])
            if row.get("reference") in new:
                row["reference"] = new[row["reference"]]
        renamed[result] = replace(part, case_names={key: new[old] for key, old in part.case_names.items()})
    return renamed


def _with_distinct_ids(parts: Mapping[str, Analysed]) -> dict[str, Analysed]:
    """A row keeps its id, unless a copy of its result that was resumed elsewhere has the same."""
    uses = Counter(row["id"] for part in parts.values() for row in part.of_every_kind)
    distinct = {}
    for result, part in parts.items():
        new = {row["id"]: content_id(result, row["id"]) for row in part.of_every_kind if uses[row["id"]] > 1}
        for row in part.of_every_kind:
            row["id"] = new.get(row["id"], row["id"])
        distinct[result] = replace(part, findings=[_pointing(finding, new) for finding in part.findings])
    return distinct


def _pointing(finding: Finding, new: Mapping[str, str]) -> Finding:
    return finding.model_copy(update={"rows": tuple(new.get(old, old) for old in finding.rows)})


def _name_workloads(parts: Iterable[Analysed]) -> None:
    rows = [row for part in parts for row in part.rows]
    names = workload_names({row.workload.id: row.workload for row in rows})
    for row in rows:
        row.values["workload"] = with_turn(names[row.workload.id], row.workload, row["turn"])


def _joined(records: list[RunRecord]) -> RunRecord:
    """For look-ups by id. What belongs to one run, such as its command, stays with that part."""
    tables = {
        table: {key: value for record in records for key, value in getattr(record, table).items()}
        for table in ("hosts", "environments", "cases", "workloads", "exams", "loads")
    }
    return RunRecord(
        status=next((record.status for record in records if record.status != "complete"), "complete"),
        started_at=min(record.started_at for record in records),
        **tables,
    )
