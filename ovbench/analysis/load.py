"""From trials to load rows and their findings."""

from typing import Any

from ovbench.schema.finding import Finding
from ovbench.schema.record import Stored


def load_rows(stored: Stored) -> list[dict[str, Any]]:
    return []


def load_findings(stored: Stored, rows: list[dict[str, Any]]) -> list[Finding]:
    return []
