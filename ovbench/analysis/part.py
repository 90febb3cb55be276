"""The hooks through which a pipeline or a feature adds to the analysis.

A pipeline runs one kind of model, and a feature is an optional ability, such as quality scoring. Each
declares its hooks in one `AnalysisPart`, and registry.py says where that is. analyse.py calls them.
"""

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
    """Return no items. This is the default of a hook that yields some."""
    return ()


def no_values(*_: object) -> dict[str, Any]:
    """Return no values. This is the default of a hook that gives a dict."""
    return {}


@dataclass(frozen=True)
class AnalysisPart:
    """The hooks of one pipeline or feature. All are optional, and they are used in this order."""

    metrics: Sequence[Metric] = ()
    """The figures that it gives to rows."""
    keys: Sequence[str] = ()
    """The other keys that it gives to rows."""
    narrow: Callable[[Stored], Stored] = lambda stored: stored
    """Returns the result without the trials that no row of speed is to be made of."""
    timing: Callable[[Trial], Timing | None] = lambda _: None
    """Splits a trial's time into the wait for its first token and its steps, to leave out disturbed ones.

    It gives None for a trial that cannot be split. Only a pipeline's is used.
    """
    figures: Callable[[Trial], Figures] = no_values
    """Returns a trial's figures, or none for a kind of trial that is not its own. A row has their average."""
    row_values: Callable[[SpeedRow], Values] = no_values
    """Returns more values for a row of speed, which may replace those that it has."""
    findings: Callable[[Sequence[SpeedRow]], Iterable[Finding]] = nothing
    """Returns its findings about the rows of speed that have figures."""
    analyse: Callable[[Analysed, Stored], Analysed] = lambda analysed, _: analysed
    """Adds whatever needs the whole result, such as rows of another kind. It gets what `narrow` left."""


def parts_of(stored: Stored) -> list[AnalysisPart]:
    """Return the part of the result's pipeline, and then those of the features that it needs."""
    return [registry.pipeline_part(stored.record.kind), *registry.feature_parts(stored.contents)]
