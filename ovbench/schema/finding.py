"""Something that a reader of the figures has to know."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ovbench.schema.base import Frozen
from ovbench.schema.text import listed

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


def of_several(by_result: Mapping[str, Iterable[Finding]]) -> list[Finding]:
    """Each says which result it is about. One that several have, word for word, is told once."""
    alike: dict[str, list[tuple[str, Finding]]] = defaultdict(list)
    for name, findings in by_result.items():
        for finding in findings:
            alike[repr(finding.model_copy(update={"rows": bool(finding.rows)}))].append((name, finding))
    return [
        own[0][1].model_copy(
            update={
                "message": f"In {listed(list(dict(own)))}: {own[0][1].message}",
                "rows": tuple(row for _, finding in own for row in finding.rows),
            }
        )
        for own in alike.values()
    ]
