"""One result, or several together, with the rows and findings worked out."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ovbench.analysis.rows import Row, SpeedRow, Values, group_rows
from ovbench.schema.finding import Finding
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.trial import Trial


@dataclass(frozen=True)
class Analysed:
    record: RunRecord
    trials: tuple[Trial, ...]
    rows: list[SpeedRow]
    findings: list[Finding]
    case_names: dict[str, str]
    """What the rows call each of the record's cases."""
    merged: dict[str, "Analysed"] = field(default_factory=dict)
    """The results that this one was merged from, by the name that its rows have as `result`."""
    selection: tuple[str, ...] = ()
    """The conditions by which rows were left out."""
    other_rows: list[Row] = field(default_factory=list)
    """The rows that features added."""
    usual_baselines: frozenset[tuple[str, str]] = frozenset()
    """The ids of the hosts and cases that the others are compared with, where that is not just the first."""
    derived: dict[str, Any] = field(default_factory=dict)
    """What a feature has worked out for its part of the report, by the feature's name."""
    lost_trials: int = 0

    @property
    def stored(self) -> Stored:
        return Stored(self.record, self.trials, self.lost_trials)

    @property
    def results(self) -> dict[str, "Analysed"]:
        return self.merged or {"": self}

    def rows_of_case(self, row: Row) -> list[SpeedRow]:
        """Give the rows of speed that have the host and the case of this row."""
        return self._rows_by_case.get(row.place, [])

    @cached_property
    def _rows_by_case(self) -> dict[tuple[str, str], list[SpeedRow]]:
        return {case_rows[0].place: case_rows for case_rows in group_rows(self.rows, "host", "case")}

    def with_more(self, rows: Iterable[Row], findings: Iterable[Finding]) -> "Analysed":
        return replace(self, other_rows=[*self.other_rows, *rows], findings=[*self.findings, *findings])

    def by_kind(self) -> dict[str, list[Row]]:
        return {rows[0].kind: rows for rows in group_rows(self.other_rows, "kind")}

    def of_kind(self, kind: str) -> list[Row]:
        return [row for row in self.other_rows if row.kind == kind]

    @property
    def all_rows(self) -> list[Row]:
        return [*self.rows, *self.other_rows]

    @property
    def exported_rows(self) -> list[Row]:
        """The rows of --json. One that stands in the rows of speed is left out where its case has such."""
        timed = {row.place for row in self.rows}
        others = [row for row in self.other_rows if not (row.stands_in_speed_rows and row.place in timed)]
        return [*self.rows, *others]

    @property
    def exported_values(self) -> list[Values]:
        return [row.values for row in self.exported_rows]
