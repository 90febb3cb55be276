"""A store with its rows and findings worked out."""

from dataclasses import dataclass

from ovbench.analysis.findings import all_findings
from ovbench.analysis.rows import Row, build_rows
from ovbench.schema.finding import Finding
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.trial import Trial


@dataclass(frozen=True)
class Analysed:
    record: RunRecord
    trials: tuple[Trial, ...]
    rows: list[Row]
    findings: list[Finding]


def analyse(stored: Stored) -> Analysed:
    rows = build_rows(stored)
    findings, by_id = all_findings(stored.record, rows), {row["id"]: row for row in rows}
    # A row that is copied out of its report still says that something is wrong with it.
    for finding in findings:
        for row_id in finding.rows if finding.severity != "info" else ():
            if finding.code not in by_id[row_id]["warnings"]:
                by_id[row_id]["warnings"].append(finding.code)
    return Analysed(stored.record, stored.trials, rows, findings)
