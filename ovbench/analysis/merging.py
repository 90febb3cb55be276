"""Several results as one. Their rows stand side by side, and none is pooled."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ovbench.analysis.analyse import analyse
from ovbench.analysis.analysed import Analysed
from ovbench.analysis.identity import Identity, identities, identity_names
from ovbench.analysis.names import host_names, with_turn, workload_names
from ovbench.analysis.rows import SpeedRow
from ovbench.schema.axes import case_traits
from ovbench.schema.base import content_id
from ovbench.schema.case import Case
from ovbench.schema.finding import Finding, most_important_first, of_several
from ovbench.schema.model import require_alike
from ovbench.schema.record import RunRecord, Stored


def analyse_together(stores: Mapping[str, Stored]) -> Analysed:
    """Analyse results, which are given by the names that a reader knows them by."""
    if len(stores) == 1:
        return analyse(*stores.values())
    require_alike({name: stored.record.kind for name, stored in stores.items()})
    hosts = host_names({host.id: host for stored in stores.values() for host in stored.record.hosts.values()})
    results = {name: analyse(_with_host_names(stored, hosts)) for name, stored in stores.items()}
    results = _with_distinct_ids(_with_distinct_cases(results))
    rows = [row for result in results.values() for row in result.rows]
    _name_workloads(rows)
    other_rows = [row for result in results.values() for row in result.other_rows]
    findings = of_several({name: result.findings for name, result in results.items()})
    return Analysed(
        _joined([result.record for result in results.values()]),
        tuple(trial for result in results.values() for trial in result.trials),
        rows,
        most_important_first(findings),
        {key: name for result in results.values() for key, name in result.case_names.items()},
        merged=results,
        other_rows=sorted(other_rows, key=lambda row: not row.stands_in_speed_rows),
        lost_trials=sum(result.lost_trials for result in results.values()),
    )


def _with_host_names(stored: Stored, names: Mapping[str, str]) -> Stored:
    record = stored.record
    hosts = {key: host.model_copy(update={"name": names[host.id]}) for key, host in record.hosts.items()}
    return replace(stored, record=record.model_copy(update={"hosts": hosts}))


def _with_distinct_cases(results: Mapping[str, Analysed]) -> dict[str, Analysed]:
    """Name cases by the settings in which they differ, and a case that was measured twice by its result."""
    cases: dict[str, tuple[Identity, Case]] = {}
    keys: dict[tuple[str, str], str] = {}
    for name, result in results.items():
        for case_id, identity in identities(result.record).items():
            case = result.record.cases[case_id]
            # With other weights in its files, a case is told apart by those.
            key = content_id(identity.model, dict(identity.settings).get("model"), case_traits(case))
            cases[key] = identity, case
            keys[name, case_id] = key
    shared_names = identity_names(cases)
    measured_twice = _measured_twice(results, keys)
    renamed = {}
    for name, result in results.items():
        names = {}
        for case_id in result.record.cases:
            names[case_id] = shared_names[keys[name, case_id]]
            if (name, case_id) in measured_twice:
                names[case_id] += f" [{name}]"
        for row in result.all_rows:
            row.join(name, names[row.case_id])
        renamed[name] = replace(result, case_names=names)
    return renamed


def _measured_twice(
    results: Mapping[str, Analysed], keys: Mapping[tuple[str, str], str]
) -> set[tuple[str, str]]:
    """Find the results and case ids whose rows would share a name with those of another result."""
    places: dict[tuple[str, ...], set[tuple[str, str]]] = defaultdict(set)
    for name, result in results.items():
        for row in result.all_rows:
            if row.is_imported:
                # Another tool's files state few settings, so its cases of one label are known by their file.
                places[row.kind, row["source"], row["label"]].add((name, row.case_id))
            else:
                places[row.kind, row["host"], keys[name, row.case_id]].add((name, row.case_id))
    twice = set()
    for found in places.values():
        if len({name for name, _ in found}) > 1:
            twice |= found
    return twice


def _with_distinct_ids(results: Mapping[str, Analysed]) -> dict[str, Analysed]:
    """Let a row keep its id, unless a copy of its result that was resumed elsewhere has the same."""
    uses = Counter(row.id for result in results.values() for row in result.all_rows)
    distinct = {}
    for name, result in results.items():
        new_ids = {row.id: content_id(name, row.id) for row in result.all_rows if uses[row.id] > 1}
        for row in result.all_rows:
            row.id = row.values["id"] = new_ids.get(row.id, row.id)
        distinct[name] = replace(
            result, findings=[_pointing(finding, new_ids) for finding in result.findings]
        )
    return distinct


def _pointing(finding: Finding, new_ids: Mapping[str, str]) -> Finding:
    return finding.model_copy(update={"rows": tuple(new_ids.get(old, old) for old in finding.rows)})


def _name_workloads(rows: Sequence[SpeedRow]) -> None:
    names = workload_names({row.workload.id: row.workload for row in rows})
    for row in rows:
        row.values["workload"] = with_turn(names[row.workload.id], row.workload, row["turn"])


def _joined(records: list[RunRecord]) -> RunRecord:
    """Join the tables of several runs. What belongs to one run, such as its command, stays with that one."""
    tables = {}
    for table, definition in RunRecord.model_fields.items():
        if isinstance(definition.default, dict):
            tables[table] = dict(item for record in records for item in getattr(record, table).items())
    unfinished = [record.status for record in records if record.status != "complete"]
    return RunRecord(
        status=unfinished[0] if unfinished else "complete",
        started_at=min(record.started_at for record in records),
        **tables,
    )
