"""Analyse several results as one. Their rows stand side by side, and none is pooled.

Each result is analysed by itself. Its hosts, cases and workloads are then renamed, so that a name means the
same in all results and no two rows share one. A case's `Identity` is its model and the settings that were
asked for, and its "traits" are its values on all axes that can be swept.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ovbench.analysis.analyse import analyse
from ovbench.analysis.analysed import Analysed
from ovbench.analysis.identity import Identity, identities, identity_names
from ovbench.analysis.names import host_names, with_turn, workload_names
from ovbench.analysis.rows import Row, SpeedRow
from ovbench.schema.axes import case_traits
from ovbench.schema.base import content_id
from ovbench.schema.case import Case
from ovbench.schema.finding import Finding, merge_findings, most_important_first
from ovbench.schema.machine import Host
from ovbench.schema.model import require_alike
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.trial import Trial


class _ResultCase(NamedTuple):
    """One case in one of the results."""

    result_name: str
    case_id: str


def analyse_together(stores: Mapping[str, Stored]) -> Analysed:
    """Analyse results, which are given under the names that a reader knows them by."""
    if len(stores) == 1:
        return analyse(*stores.values())
    require_alike({name: stored.record.kind for name, stored in stores.items()})
    hosts: dict[str, Host] = {}
    for stored in stores.values():
        hosts |= {host.id: host for host in stored.record.hosts.values()}
    names_of_hosts = host_names(hosts)
    results = {name: analyse(_with_host_names(stored, names_of_hosts)) for name, stored in stores.items()}
    results = _with_distinct_cases(results)
    results = _with_distinct_ids(results)
    merged = _concatenated(results)
    _name_workloads(merged.rows)
    return merged


def _concatenated(results: dict[str, Analysed]) -> Analysed:
    trials: list[Trial] = []
    rows: list[SpeedRow] = []
    other_rows: list[Row] = []
    case_names: dict[str, str] = {}
    for result in results.values():
        trials += result.trials
        rows += result.rows
        other_rows += result.other_rows
        case_names |= result.case_names
    # Rows whose values are copied into the rows of speed, as quality scores are, come first.
    other_rows.sort(key=lambda row: not row.is_copied_to_speed_rows)
    findings = merge_findings({name: result.findings for name, result in results.items()})
    return Analysed(
        record=_joined_record([result.record for result in results.values()]),
        trials=tuple(trials),
        rows=rows,
        findings=most_important_first(findings),
        case_names=case_names,
        merged=results,
        other_rows=other_rows,
        lost_trials=sum(result.lost_trials for result in results.values()),
    )


def _with_host_names(stored: Stored, names: Mapping[str, str]) -> Stored:
    """Copy a result with its hosts renamed. `names` has the new names by the hosts' ids."""
    hosts = {}
    for key, host in stored.record.hosts.items():
        hosts[key] = host.model_copy(update={"name": names[host.id]})
    record = stored.record.model_copy(update={"hosts": hosts})
    return replace(stored, record=record)


def _with_distinct_cases(results: Mapping[str, Analysed]) -> dict[str, Analysed]:
    """Name cases by the settings in which they differ, and a case that was measured twice by its result too.

    The rows are renamed in place.
    """
    # A case has the same shared key in every result that holds it.
    shared_keys: dict[_ResultCase, str] = {}
    cases_by_shared_key: dict[str, tuple[Identity, Case]] = {}
    for result_name, result in results.items():
        for case_id, identity in identities(result.record).items():
            case = result.record.cases[case_id]
            # An identity holds the model's source only where one label was given to several models.
            source = dict(identity.settings).get("model")
            # All traits count, so that a case with other weights in its files is told apart by those.
            shared_key = content_id(identity.model, source, case_traits(case))
            shared_keys[_ResultCase(result_name, case_id)] = shared_key
            cases_by_shared_key[shared_key] = (identity, case)
    shared_names = identity_names(cases_by_shared_key)
    measured_twice = _measured_twice(results, shared_keys)

    renamed = {}
    for result_name, result in results.items():
        case_names = {}
        for case_id in result.record.cases:
            result_case = _ResultCase(result_name, case_id)
            case_names[case_id] = shared_names[shared_keys[result_case]]
            if result_case in measured_twice:
                case_names[case_id] += f" [{result_name}]"
        for row in result.all_rows:
            row.rename_for_merge(result_name, case_names[row.case_id])
        renamed[result_name] = replace(result, case_names=case_names)
    return renamed


def _measured_twice(
    results: Mapping[str, Analysed], shared_keys: Mapping[_ResultCase, str]
) -> set[_ResultCase]:
    """Return the cases whose rows would have the same name as rows of another result."""
    namesakes: dict[tuple[str, str, str], set[_ResultCase]] = defaultdict(set)
    for result_name, result in results.items():
        for row in result.all_rows:
            result_case = _ResultCase(result_name, row.case_id)
            if row.is_imported:
                # Another tool's files state few settings, so its cases of one label are known by their file.
                namesakes[row.kind, row["source"], row["label"]].add(result_case)
            else:
                namesakes[row.kind, row["host"], shared_keys[result_case]].add(result_case)
    twice = set()
    for result_cases in namesakes.values():
        result_names = {result_case.result_name for result_case in result_cases}
        if len(result_names) > 1:
            twice |= result_cases
    return twice


def _with_distinct_ids(results: Mapping[str, Analysed]) -> dict[str, Analysed]:
    """Give a new id to each row whose id occurs twice, and point the findings at the new ids.

    That happens where a result is merged with a copy of itself that was resumed elsewhere.
    """
    uses: Counter[str] = Counter()
    for result in results.values():
        uses.update(row.id for row in result.all_rows)
    distinct = {}
    for name, result in results.items():
        new_ids = {row.id: content_id(name, row.id) for row in result.all_rows if uses[row.id] > 1}
        for row in result.all_rows:
            row.id = new_ids.get(row.id, row.id)
            row.values["id"] = row.id
        findings = [_with_new_row_ids(finding, new_ids) for finding in result.findings]
        distinct[name] = replace(result, findings=findings)
    return distinct


def _with_new_row_ids(finding: Finding, new_ids: Mapping[str, str]) -> Finding:
    row_ids = tuple(new_ids.get(row_id, row_id) for row_id in finding.rows)
    return finding.model_copy(update={"rows": row_ids})


def _name_workloads(rows: Sequence[SpeedRow]) -> None:
    """Rename the rows' workloads in place, by what tells them apart among all results."""
    names = workload_names({row.workload.id: row.workload for row in rows})
    for row in rows:
        row.values["workload"] = with_turn(names[row.workload.id], row.workload, row["turn"])


def _joined_record(records: list[RunRecord]) -> RunRecord:
    """Join the dict fields of several runs' records, such as their hosts and cases.

    What belongs to one run, such as its command, is left out. The status is the first that is not "complete".
    """
    tables: dict[str, Any] = {}
    for field_name, definition in RunRecord.model_fields.items():
        if isinstance(definition.default, dict):
            tables[field_name] = {}
            for record in records:
                tables[field_name] |= getattr(record, field_name)
    unfinished = [record.status for record in records if record.status != "complete"]
    status = unfinished[0] if unfinished else "complete"
    started_at = min(record.started_at for record in records)
    return RunRecord(status=status, started_at=started_at, **tables)
