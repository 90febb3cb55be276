"""From trials to quality rows and their findings."""

from typing import Any

from ovbench.analysis.rows import Row
from ovbench.schema.finding import Finding
from ovbench.schema.record import Stored


def quality_rows(stored: Stored) -> list[dict[str, Any]]:
    return []


def quality_findings(stored: Stored, rows: list[dict[str, Any]]) -> list[Finding]:
    return []


def put_beside_speed(
    quality: list[dict[str, Any]], findings: list[Finding], rows: list[Row]
) -> list[Finding]:
    return findings
