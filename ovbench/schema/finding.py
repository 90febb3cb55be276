"""Something that a reader of the figures has to know."""

from collections.abc import Iterable
from typing import Any, Literal

from ovbench.schema.base import Frozen

Severity = Literal["info", "warning", "error"]
_RANK = {"error": 0, "warning": 1, "info": 2}


class Finding(Frozen):
    code: str
    severity: Severity
    message: str
    evidence: dict[str, Any] = {}
    remedy: str = ""
    rows: tuple[str, ...] = ()
    """Ids of the rows concerned."""


def most_important_first(findings: Iterable[Finding]) -> list[Finding]:
    """By severity; within one, the order stays, so that a cause stands before its effects."""
    return sorted(findings, key=lambda finding: _RANK[finding.severity])
