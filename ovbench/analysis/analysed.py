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
    return Analysed(stored.record, stored.trials, rows, all_findings(stored.record, rows))
