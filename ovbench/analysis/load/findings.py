"""What a reader of load rows has to know."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.load.capacity import LIMITS
from ovbench.analysis.load.curve import Curve
from ovbench.analysis.load.distortions import DISTORTIONS
from ovbench.analysis.load.faults import FAULTS
from ovbench.analysis.load.figures import samples_needed
from ovbench.analysis.load.rows import LoadRow, curve_name, curves, levels_of
from ovbench.schema.finding import Finding
from ovbench.schema.record import Stored
from ovbench.schema.text import counted


def load_findings(stored: Stored, rows: list[LoadRow]) -> list[Finding]:
    if not rows:
        return []
    levels = {level.id: level for level in levels_of(stored)}
    found = []
    for own in curves(rows):
        curve = Curve(own, levels, curve_name(own[0], rows))
        found += [finding for rule in (*FAULTS, *DISTORTIONS, *LIMITS) for finding in rule(curve)]
    return [*found, *_too_few(rows)]


def _too_few(rows: Sequence[LoadRow]) -> Iterator[Finding]:
    if hit := [row for row in rows if row["too_few_samples"]]:
        fewest = counted(min(row["completed"] for row in hit), "completed request")
        yield Finding(
            code="few-requests",
            severity="info",
            message=f"With as few as {fewest}, the percentiles marked * rest on one or two of them. "
            f"A median takes {samples_needed(50)} at least, and a p99 {samples_needed(99)}.",
            evidence={"completed": [row["completed"] for row in hit]},
            remedy="Raise --requests or --duration.",
            rows=tuple(row["id"] for row in hit),
        )
