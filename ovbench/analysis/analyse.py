"""Turn a stored result into its rows and findings. Start reading the analysis here.

A row holds the figures of one case for one workload. A "pipeline" runs one kind of model, and a "feature" is
an optional ability, such as quality scoring. A "part" is what either adds to the analysis (see part.py).
"""

from dataclasses import replace

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.findings import all_findings
from ovbench.analysis.names import case_names
from ovbench.analysis.part import parts_of
from ovbench.analysis.speed_rows import build_rows
from ovbench.schema.finding import most_important_first
from ovbench.schema.record import Stored
from ovbench.schema.trial import UNKNOWN, Trial


def analyse(whole: Stored) -> Analysed:
    """Build the rows of speed and their findings, and then let each part add other rows and findings."""
    parts = parts_of(whole)
    # A part may take away trials that no row of speed is to be made of.
    narrowed = whole
    for part in parts:
        narrowed = part.narrow(narrowed)
    rows = build_rows(narrowed)
    # A part that narrows need not carry the count of lost trials over.
    findings = all_findings(replace(narrowed, lost_trials=whole.lost_trials), rows, parts)
    analysed = Analysed(
        record=whole.record,
        trials=whole.trials,
        rows=rows,
        findings=findings,
        case_names=case_names(whole.record.cases),
        lost_trials=whole.lost_trials,
    )
    for part in parts:
        analysed = part.analyse(analysed, narrowed)
    analysed = replace(analysed, findings=most_important_first(analysed.findings))
    _add_dates_and_versions(analysed)
    _add_warnings(analysed)
    return analysed


def _add_dates_and_versions(analysed: Analysed) -> None:
    """Give each row the day and the OpenVINO release of its case's first trial on its host.

    The day is None where another tool's file gave none, and the release is None for a server.
    """
    first_trials: dict[tuple[str, str], Trial] = {}
    for trial in analysed.trials:
        first_trials.setdefault((trial.host_id, trial.case_id), trial)
    for row in analysed.all_rows:
        first = first_trials[row.trials[0].host_id, row.case_id]
        versions = analysed.record.environments[first.environment_id].versions
        day = first.started_at[: len("YYYY-MM-DD")]
        row.values["date"] = None if first.started_at == UNKNOWN else day
        row.values["openvino_version"] = versions.get("openvino") if row.runs_in_worker else None


def _add_warnings(analysed: Analysed) -> None:
    """List in each row the codes of the warnings and errors about it.

    A row that is copied out of its report then still says that something is wrong with it.
    """
    warnings_by_row = {row.id: row["warnings"] for row in analysed.all_rows}
    for finding in analysed.findings:
        if finding.severity == "info":
            continue
        for row_id in finding.rows:
            if finding.code not in warnings_by_row[row_id]:
                warnings_by_row[row_id].append(finding.code)
