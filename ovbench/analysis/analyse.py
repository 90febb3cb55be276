"""From a stored result to its rows and findings. Start reading the analysis here."""

from dataclasses import replace

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.findings import all_findings
from ovbench.analysis.names import case_names
from ovbench.analysis.part import parts_of
from ovbench.analysis.speed_rows import build_rows
from ovbench.schema.finding import most_important_first
from ovbench.schema.record import Stored
from ovbench.schema.trial import UNKNOWN


def analyse(whole: Stored) -> Analysed:
    parts = parts_of(whole)
    stored = whole
    for part in parts:
        stored = part.narrow(stored)
    rows = build_rows(stored)
    findings = all_findings(replace(stored, lost_trials=whole.lost_trials), rows, parts)
    names = case_names(whole.record.cases)
    analysed = Analysed(whole.record, whole.trials, rows, findings, names, lost_trials=whole.lost_trials)
    for part in parts:
        analysed = part.analyse(analysed, stored)
    analysed = replace(analysed, findings=most_important_first(analysed.findings))
    _add_dates_and_versions(analysed)
    _add_warnings(analysed)
    return analysed


def _add_dates_and_versions(analysed: Analysed) -> None:
    first_trials = {(trial.host_id, trial.case_id): trial for trial in reversed(analysed.trials)}
    for row in analysed.all_rows:
        first = first_trials[row.trials[0].host_id, row.case_id]
        versions = analysed.record.environments[first.environment_id].versions
        row.values["date"] = None if first.started_at == UNKNOWN else first.started_at[:10]
        row.values["openvino_version"] = versions.get("openvino") if row.runs_in_worker else None


def _add_warnings(analysed: Analysed) -> None:
    """Let a row that is copied out of its report still say that something is wrong with it."""
    warnings = {row.id: row["warnings"] for row in analysed.all_rows}
    for finding in analysed.findings:
        if finding.severity == "info":
            continue
        for row_id in finding.rows:
            if finding.code not in warnings[row_id]:
                warnings[row_id].append(finding.code)
