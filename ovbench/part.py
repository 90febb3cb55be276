"""What a pipeline or a feature hands to the core. The registry says where each one is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ovbench.analysis.analysed import Analysed
    from ovbench.analysis.metrics import Figures, Metric
    from ovbench.analysis.names import Values
    from ovbench.analysis.rows import SpeedRow
    from ovbench.analysis.standings import Standing
    from ovbench.report.charts.style import Chart
    from ovbench.report.contents import Asked, Report, Section
    from ovbench.report.overview import Cell
    from ovbench.schema.finding import Finding
    from ovbench.schema.record import Stored
    from ovbench.schema.trial import Trial


def _none(*_: object) -> tuple[()]:
    return ()


def _null(*_: object) -> None:
    return None


def _empty(*_: object) -> dict[str, Any]:
    return {}


@dataclass(frozen=True)
class Part:
    """Additions to the analysis and the report of a result, in the order of their use. All are optional."""

    metrics: Sequence[Metric] = ()
    overview_keys: Sequence[str] = ()
    """Of a pipeline: its metrics in the overview, which end with its first headline."""
    how_to_get: str = ""
    """For a user who asks for one of them where no row has it."""
    narrow: Callable[[Stored], Stored] = lambda stored: stored
    """Takes away the trials that no row is to be made of."""
    figures: Callable[[Trial], Figures] = _empty
    """Of a trial that it knows. A row has the middle of each."""
    row_values: Callable[[SpeedRow], Values] = _empty
    """More keys for a row of speed, or other values for those that it has."""
    findings: Callable[[Sequence[SpeedRow]], Iterable[Finding]] = _none
    """About the rows of speed that have figures."""
    analyse: Callable[[Analysed, Stored], Analysed] = lambda analysed, _: analysed
    """Adds rows of a kind of its own, and findings about them. It gets the narrowed store."""
    trials_of: Callable[[Analysed, set[str]], Iterable[Trial]] = _none
    """The trials of its own rows with these ids, for --where."""
    trial_records: Callable[[Analysed], Iterable[Values]] = _none
    """Lines for trials.csv."""
    answer: Callable[[Report], Iterable[str]] = _none
    """To the question that its options ask. It opens the conclusion, and its charts come first."""
    speed_in_words: Callable[[Analysed, Standing], Iterable[str]] = _none
    """The speed of a case in words, where there is none to compare it with."""
    output_in_words: Callable[[Analysed], Iterable[str]] = _none
    """What is wrong with the output, and why."""
    cost_in_words: Callable[[Analysed, Standing, Standing], Iterable[str]] = _none
    """What a case loses against another, as a phrase such as "3% more perplexity"."""
    extra_sentences: Callable[[Report], Iterable[str]] = _none
    """For the conclusion, where those about speed and output leave room."""
    own_conclusion: Callable[[Report], Iterable[str]] = _none
    """Sentences that take the place of all the others."""
    snippet: Callable[[Report], str | None] = lambda _: None
    """Python to show below the conclusion."""
    sections: Callable[[Report], Iterable[Section]] = _none
    overview: Callable[[Analysed, Standing], Iterable[Cell]] = _none
    """More cells for a case's line of the overview, as many for each."""
    overview_notes: Callable[[Analysed], Iterable[str]] = _none
    json: Callable[[Report], Mapping[str, Any]] = _empty
    charts: Callable[[Report], Iterable[tuple[str, Chart | None]]] = _none
    """By file name. Only this may import Matplotlib."""
    outputs: Callable[[Analysed], Iterable[Asked]] = _none
    """What the models wrote, for the page."""
    passages: Callable[[Analysed], Iterable[Asked]] = _none
    """Likewise, beside what a reference wrote."""
