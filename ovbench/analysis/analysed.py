"""A store with its rows and findings worked out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ovbench.analysis.findings import all_findings
from ovbench.analysis.llm_bench_words import in_the_words_of
from ovbench.analysis.load.findings import load_findings
from ovbench.analysis.load.rows import load_rows
from ovbench.analysis.names import case_names
from ovbench.analysis.quality import put_beside_speed, quality_rows
from ovbench.analysis.quality_findings import quality_findings
from ovbench.analysis.rows import Row, build_rows
from ovbench.analysis.tuning.verdict import Tuned, tuning_findings, verdict, without_the_search
from ovbench.schema.case import Case
from ovbench.schema.finding import Finding, most_important_first
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.text import counted
from ovbench.schema.trial import Trial


@dataclass(frozen=True)
class Analysed:
    record: RunRecord
    trials: tuple[Trial, ...]
    rows: list[Row]
    """Of speed. Where a case was scored, they hold its quality too."""
    findings: list[Finding]
    quality: list[dict[str, Any]]
    """One for each host and case that was scored."""
    loads: list[dict[str, Any]]
    case_names: dict[str, str]
    """What the rows call each of the record's cases."""
    merged: dict[str, "Analysed"] = field(default_factory=dict)
    """The results that this one was merged from, by the name that its rows have as `result`."""
    selection: tuple[str, ...] = ()
    """The conditions by which rows were left out."""
    tuned: Tuned | None = None
    lost_trials: int = 0

    @property
    def parts(self) -> dict[str, "Analysed"]:
        return self.merged or {"": self}

    def part_of(self, row: Mapping[str, Any]) -> "Analysed":
        """The one result that a row was measured in."""
        return self.merged[row["result"]] if self.merged else self

    def case_of(self, row: Mapping[str, Any]) -> Case:
        return self.part_of(row)._cases_by_name[row["case"]]

    @cached_property
    def _cases_by_name(self) -> dict[str, Case]:
        return {name: self.record.cases[key] for key, name in self.case_names.items()}

    @property
    def of_every_kind(self) -> list[dict[str, Any]]:
        return [*(row.values for row in self.rows), *self.quality, *self.loads]

    @property
    def all_rows(self) -> list[dict[str, Any]]:
        """As in --json. A case's quality has a row of its own only where it has no speed."""
        timed = {_place(row.values) for row in self.rows}
        alone = [row for row in self.quality if _place(row) not in timed]
        return [*(row.values for row in self.rows), *alone, *self.loads]


def analyse(whole: Stored) -> Analysed:
    stored = without_the_search(whole)
    rows, quality, loads = build_rows(stored), quality_rows(stored), load_rows(stored)
    tuned = verdict(whole, rows)
    findings = most_important_first(
        [
            *tuning_findings(tuned, whole.record),
            *_incomplete(whole),
            *all_findings(stored.record, rows),
            *put_beside_speed(quality, quality_findings(stored, quality), rows),
            *load_findings(stored, loads),
        ]
    )
    findings = in_the_words_of(whole.record.command, findings)
    by_id = {row["id"]: row for row in (*(row.values for row in rows), *quality, *loads)}
    # A row that is copied out of its report still says that something is wrong with it.
    for finding in findings:
        for row_id in finding.rows if finding.severity != "info" else ():
            if finding.code not in by_id[row_id]["warnings"]:
                by_id[row_id]["warnings"].append(finding.code)
    return Analysed(
        whole.record,
        whole.trials,
        rows,
        findings,
        quality,
        loads,
        case_names(whole.record.cases),
        tuned=tuned,
        lost_trials=whole.lost_trials,
    )


def _incomplete(stored: Stored) -> Iterator[Finding]:
    record = stored.record
    remedy = (
        "Give the same command with --resume and this folder as --out." if record.plan else "Run it again."
    )
    if stored.lost_trials:
        message = (
            f"trials.jsonl has lost {counted(stored.lost_trials, 'trial')}, so rows are missing or rest on "
            "fewer trials than were measured."
        )
        remedy = f"Restore that file from a copy. Or: {remedy}"
    elif record.status in ("running", "interrupted"):
        message = "This run did not finish, so rows may be missing or rest on fewer trials than planned."
    else:
        return
    evidence = {"status": record.status, "lost_trials": stored.lost_trials}
    yield Finding(
        code="incomplete-run", severity="warning", message=message, evidence=evidence, remedy=remedy
    )


def _place(row: Mapping[str, Any]) -> tuple[str | None, str, str]:
    return row.get("result"), row["host"], row["case"]
