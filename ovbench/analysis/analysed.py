"""What the analysis produces: one result, or several merged, with its rows and findings worked out.

A "feature" is an optional ability, such as quality scoring or load testing, which can add rows of its own.
A row's `place` is the names of its host and its case.
"""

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
    """The rows of speed: one for each host, case, workload and turn."""
    findings: list[Finding]
    case_names: dict[str, str]
    """The name that the rows give each of the record's cases, by the case's id."""
    merged: dict[str, "Analysed"] = field(default_factory=dict)
    """The results that this one was merged from, by the name that its rows have as `result`."""
    selection: tuple[str, ...] = ()
    """The conditions of --where by which rows were left out."""
    other_rows: list[Row] = field(default_factory=list)
    """The rows that features added, such as those of quality or load."""
    usual_baselines: frozenset[tuple[str, str]] = frozenset()
    """The (host id, case id) of each baseline that a fleet chose. Without any, the first case serves."""
    derived: dict[str, Any] = field(default_factory=dict)
    """What a feature has worked out for its part of the report, by the feature's name."""
    lost_trials: int = 0
    """The number of trials that the run stored, and its folder no longer has."""

    @property
    def stored(self) -> Stored:
        return Stored(self.record, self.trials, self.lost_trials)

    @property
    def results(self) -> dict[str, "Analysed"]:
        """The single results by their names. One that was not merged holds itself, under the name ""."""
        return self.merged or {"": self}

    def rows_of_case(self, row: Row) -> list[SpeedRow]:
        """Return the rows of speed that have the host and the case of this row."""
        return self._rows_by_case.get(row.place, [])

    @cached_property
    def _rows_by_case(self) -> dict[tuple[str, str], list[SpeedRow]]:
        groups = group_rows(self.rows, "host", "case")
        return {case_rows[0].place: case_rows for case_rows in groups}

    def with_more(self, rows: Iterable[Row], findings: Iterable[Finding]) -> "Analysed":
        """Return a copy that also has these rows and findings of a feature."""
        return replace(self, other_rows=[*self.other_rows, *rows], findings=[*self.findings, *findings])

    def by_kind(self) -> dict[str, list[Row]]:
        """Group the rows that features added by their kind."""
        return {rows[0].kind: rows for rows in group_rows(self.other_rows, "kind")}

    def of_kind(self, kind: str) -> list[Row]:
        """Return the rows of this kind that features added."""
        return [row for row in self.other_rows if row.kind == kind]

    @property
    def all_rows(self) -> list[Row]:
        return [*self.rows, *self.other_rows]

    @property
    def exported_rows(self) -> list[Row]:
        """The rows that --json shows.

        A feature's row is left out if its values were copied into rows of speed, and its case has such rows.
        """
        timed_places = {row.place for row in self.rows}
        exported: list[Row] = list(self.rows)
        for row in self.other_rows:
            is_redundant = row.is_copied_to_speed_rows and row.place in timed_places
            if not is_redundant:
                exported.append(row)
        return exported

    @property
    def exported_values(self) -> list[Values]:
        return [row.values for row in self.exported_rows]
