"""Something that a reader of the figures has to know, and how its kinds are declared."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from ovbench.schema.base import Frozen
from ovbench.schema.text import listed

Severity = Literal["info", "warning", "error"]
Symptom = Literal[
    "repeats", "empty", "gibberish", "worse", "fails", "figures", "serving", "quality", "imported"
]
_LINK = re.compile(r"\[([^]]*)]\([^)]*\)")
_RANK = {"error": 0, "warning": 1, "info": 2}


class Finding(Frozen):
    code: str
    severity: Severity
    message: str
    evidence: dict[str, Any] = {}
    remedy: str = ""
    rows: tuple[str, ...] = ()
    """Ids of the rows concerned."""

    def is_of(self, *codes: "Code") -> bool:
        return any(self.code == code.name for code in codes)


@dataclass(frozen=True)
class Code:
    """A kind of finding, declared beside its rule. The manual's table is made from these."""

    name: str
    severity: Severity
    """The usual one."""
    symptom: Symptom
    cause: str
    cure: str
    """With `cause`, for the manual. It is also the remedy of a finding that brings no better one."""
    bends_timings: bool = True
    """Whether a warning of this kind stands in the way of naming the fastest case."""
    spoils_output: bool = False
    """Whether a row with a warning of this kind has wrong output, which a gate lets no change bring."""
    check: str | None = None
    """The check of `doctor` that it fails."""

    def __post_init__(self) -> None:
        CODES.setdefault(self.name, self)

    def at(self, severity: Severity) -> Self:
        """With another severity than the usual one."""
        return replace(self, severity=severity)

    @property
    def remedy(self) -> str:
        """The cure as plain text, without the manual's Markdown."""
        return _LINK.sub(r"\1", self.cure).replace("`", "")

    def finding(self, message: str, remedy: str | None = None, /, **evidence: Any) -> Finding:
        return self.about((), message, remedy, **evidence)

    def about(
        self, rows: Iterable[Any], message: str, remedy: str | None = None, /, **evidence: Any
    ) -> Finding:
        """Make a finding about these rows, each of which is a row of any kind or its id."""
        return Finding(
            code=self.name,
            severity=self.severity,
            message=message,
            evidence=evidence,
            remedy=self.remedy if remedy is None else remedy,
            rows=tuple(row if isinstance(row, str) else row["id"] for row in rows),
        )

    def among(self, findings: Iterable[Finding]) -> list[Finding]:
        """Pick out the findings of this kind."""
        return [finding for finding in findings if finding.is_of(self)]


CODES: dict[str, Code] = {}
"""Those of the modules that have been imported."""


def bends_timings(code: str) -> bool:
    return code not in CODES or CODES[code].bends_timings


def spoils_output(code: str) -> bool:
    return code in CODES and CODES[code].spoils_output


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
