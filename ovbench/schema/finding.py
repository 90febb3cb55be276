"""Findings, which are what a reader of the figures has to know, such as a failed trial or a noisy machine.

Each kind of finding is declared as a `Code` beside the rule that looks for it. The rule then makes a
`Finding` with `Code.about` or `Code.finding`.
"""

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
"""What a user notices, by which the manual groups the codes."""
_MARKDOWN_LINK = re.compile(r"\[([^]]*)]\([^)]*\)")
_SEVERITY_ORDER = {"error": 0, "warning": 1, "info": 2}


class Finding(Frozen):
    code: str
    """The name of its `Code`."""
    severity: Severity
    message: str
    evidence: dict[str, Any] = {}
    """The figures behind the message, for a script to read."""
    remedy: str = ""
    rows: tuple[str, ...] = ()
    """The ids of the rows that it is about, if any."""

    def with_prefix(self, prefix: str) -> Self:
        """Return a copy whose message first says whom it concerns, as in "int4: ..."."""
        return self.model_copy(update={"message": f"{prefix}: {self.message}"})

    def is_of(self, *codes: "Code") -> bool:
        """Tell whether it is of any of these kinds."""
        return any(self.code == code.name for code in codes)


@dataclass(frozen=True)
class Code:
    """A kind of finding, declared beside its rule. The manual's table is made from these."""

    name: str
    severity: Severity
    """The usual severity, which `with_severity` can change for one finding."""
    symptom: Symptom
    cause: str
    """What leads to such a finding, in Markdown for the manual."""
    cure: str
    """What to do, which the manual shows beside `cause`. It is also a finding's default remedy."""
    bends_timings: bool = True
    """Whether a warning of this kind may distort timings, so that the report names no fastest case."""
    spoils_output: bool = False
    """Whether a row with a warning of this kind has wrong output. A new one fails --fail-slower."""
    check: str | None = None
    """The name of the check of `ovbench doctor` that such a finding fails, such as "files"."""

    def __post_init__(self) -> None:
        # A copy from `with_severity` must not replace the declared code.
        CODES.setdefault(self.name, self)

    def with_severity(self, severity: Severity) -> Self:
        """Return a copy with another severity than the usual one."""
        return replace(self, severity=severity)

    @property
    def remedy(self) -> str:
        """The cure as plain text, without the manual's Markdown."""
        return _MARKDOWN_LINK.sub(r"\1", self.cure).replace("`", "")

    def finding(self, message: str, remedy: str | None = None, /, **evidence: Any) -> Finding:
        """Make a finding that is about no particular rows."""
        return self.about((), message, remedy, **evidence)

    def about(
        self, rows: Iterable[Any], message: str, remedy: str | None = None, /, **evidence: Any
    ) -> Finding:
        """Make a finding about these rows, each of which is a row of any kind or its id.

        Without a `remedy`, it gets the code's own.
        """
        if remedy is None:
            remedy = self.remedy
        row_ids = tuple(_row_id(row) for row in rows)
        return Finding(
            code=self.name,
            severity=self.severity,
            message=message,
            evidence=evidence,
            remedy=remedy,
            rows=row_ids,
        )

    def among(self, findings: Iterable[Finding]) -> list[Finding]:
        """Pick out the findings of this kind."""
        return [finding for finding in findings if finding.is_of(self)]


CODES: dict[str, Code] = {}
"""The codes by their names. It holds only those of the modules that have been imported."""


def _row_id(row: Any) -> Any:
    return row if isinstance(row, str) else row["id"]


def bends_timings(code: str) -> bool:
    """Tell whether a warning with this code casts doubt on timings. An unknown code does."""
    return code not in CODES or CODES[code].bends_timings


def spoils_output(code: str) -> bool:
    """Tell whether a warning with this code means wrong output. An unknown code does not."""
    return code in CODES and CODES[code].spoils_output


def most_important_first(findings: Iterable[Finding]) -> list[Finding]:
    """Sort by severity. Within one severity the order stays, so that a cause stands before its effects."""
    return sorted(findings, key=lambda finding: _SEVERITY_ORDER[finding.severity])


def merge_findings(by_result: Mapping[str, Iterable[Finding]]) -> list[Finding]:
    """Merge the findings of several results, which are given by the results' names.

    Each message is made to begin with its result's name. A finding that several results have, word for word,
    becomes one that names them all and has all their rows.
    """
    copies_by_content: dict[str, list[tuple[str, Finding]]] = defaultdict(list)
    for result_name, findings in by_result.items():
        for finding in findings:
            # Row ids differ between results, so it matters only whether there are any.
            without_row_ids = finding.model_copy(update={"rows": bool(finding.rows)})
            copies_by_content[repr(without_row_ids)].append((result_name, finding))
    return [_merge_copies(copies) for copies in copies_by_content.values()]


def _merge_copies(copies: list[tuple[str, Finding]]) -> Finding:
    """Make one finding of equal ones, each of which comes with the name of its result."""
    result_names = []
    row_ids: list[str] = []
    for result_name, finding in copies:
        if result_name not in result_names:
            result_names.append(result_name)
        row_ids += finding.rows
    _, first = copies[0]
    message = f"In {listed(result_names)}: {first.message}"
    return first.model_copy(update={"message": message, "rows": tuple(row_ids)})
