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
    full, short = (case_namer((row.values for row in rows), short=short) for short in (False, True))
    by_name: dict[tuple[str, str, str], Row] = {}
    for row in rows:
        by_name.setdefault((row["workload"], row["host"], row["case"]), row)
    # A label that all have is said once.
    return listed(
        f'"{row["workload"]}"'
        + (f" on {(short if number else full)(row.values)}" if several_cases else "")
        + (f" ({detail(row)})" if detail else "")
        for number, row in enumerate(by_name.values())
    )
