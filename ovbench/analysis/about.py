"""Findings about rows."""

from collections.abc import Callable, Sequence
from typing import Any

from ovbench.analysis.conditions import case_namer
from ovbench.analysis.rows import Row, varies
from ovbench.schema.finding import Finding, Severity
from ovbench.schema.text import listed


def about(
    rows: Sequence[Row], code: str, severity: Severity, message: str, remedy: str, **evidence: Any
) -> Finding:
    ids = tuple(row["id"] for row in rows)
    return Finding(code=code, severity=severity, message=message, remedy=remedy, evidence=evidence, rows=ids)


def naming(rows: Sequence[Row], detail: Callable[[Row], str] | None = None) -> str:
    several_cases = varies(rows, "case") or varies(rows, "host")
    name = case_namer(row.values for row in rows)
    by_name: dict[str, Row] = {}
    for row in rows:
        by_name.setdefault(f'"{row["workload"]}"' + (f" on {name(row.values)}" if several_cases else ""), row)
    return listed(said + (f" ({detail(row)})" if detail else "") for said, row in by_name.items())
