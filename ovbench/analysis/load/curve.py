"""The levels of one curve, and how a finding speaks of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ovbench.analysis.load.rows import Level, LoadRow
from ovbench.schema.finding import Finding, Severity
from ovbench.schema.text import listed


class Curve:
    def __init__(self, rows: Sequence[LoadRow], levels: Mapping[str, Level], name: str) -> None:
        self.rows = rows
        self.case = levels[rows[0]["id"]].case
        self.is_served = levels[rows[0]["id"]].is_served
        self._levels = levels
        self._prefix = f"{name}: " if name else ""

    def level(self, row: LoadRow) -> Level:
        return self._levels[row["id"]]

    def about(
        self,
        rows: Sequence[LoadRow],
        code: str,
        severity: Severity,
        message: str,
        remedy: str,
        **evidence: Any,
    ) -> Finding:
        return Finding(
            code=code,
            severity=severity,
            message=self._prefix + message,
            remedy=remedy,
            evidence=evidence,
            rows=tuple(row["id"] for row in rows),
        )


def naming(rows: Sequence[LoadRow], detail: Callable[[LoadRow], str] | None = None) -> str:
    return listed([row["level"] + (f" ({detail(row)})" if detail else "") for row in rows])
