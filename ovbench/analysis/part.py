"""What a pipeline or a feature adds to the analysis. The registry says where each one is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ovbench import registry
from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import Figures, Metric, Timing
from ovbench.analysis.rows import SpeedRow, Values
from ovbench.schema.finding import Finding
from ovbench.schema.record import Stored
from ovbench.schema.trial import Trial


def nothing(*_: object) -> tuple[()]:
    return ()


def no_values(*_: object) -> dict[str, Any]:
    return {}


@dataclass(frozen=True)
class AnalysisPart:
    """All of these are optional, and they are used in this order."""

    metrics: Sequence[Metric] = ()
    keys: Sequence[str] = ()
    """The other keys that it gives to rows."""
    narrow: Callable[[Stored], Stored] = lambda stored: stored
    """Takes away the trials that no row is to be made of."""
    timing: Callable[[Trial], Timing | None] = lambda _: None
    """Says where the time of a trial went, so that what was disturbed can be set aside."""
    figures: Callable[[Trial], Figures] = no_values
    """Gives the figures of a trial that it knows. A row has the middle of each."""
    row_values: Callable[[SpeedRow], Values] = no_values
    """Gives a row of speed more keys, or other values for those that it has."""
    findings: Callable[[Sequence[SpeedRow]], Iterable[Finding]] = nothing
    """Judges the rows of speed that have figures."""
    analyse: Callable[[Analysed, Stored], Analysed] = lambda analysed, _: analysed
    """Adds whatever needs the whole result, such as rows of another kind. It gets the narrowed store."""


def parts_of(stored: Stored) -> list[AnalysisPart]:
    """Give the part of the result's pipeline, and then those of the features that it needs."""
    return [registry.pipeline_part(stored.record.kind), *registry.feature_parts(stored.contents)]
