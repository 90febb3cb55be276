"""What a reader has to know about figures that another tool measured."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.rows import Row
from ovbench.schema.finding import Finding


def imported_findings(rows: Sequence[Row]) -> Iterator[Finding]:
    yield from ()
