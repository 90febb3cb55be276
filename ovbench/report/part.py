"""What a pipeline or a feature adds to a report, beside what it adds to the analysis.

Each declares one `Part`, whose functions the report calls. The other classes here are what those return.
The overview is the report's main table, with a line for each case.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.part import AnalysisPart, no_values, nothing, parts_of
from ovbench.analysis.rows import Values
from ovbench.report.statements import Statement
from ovbench.report.subject import Subject
from ovbench.report.tables import Table

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart


@dataclass(frozen=True)
class Section:
    """Tables under one title, with a legend below them."""

    title: str
    tables: list[Table]
    legend: str
    leads: bool = False
    """Whether it stands with the overview, before the findings."""
    is_detail: bool = False
    """Whether the overview has its main figures, so that the terminal shows it only with --verbose."""


class Cell(NamedTuple):
    """One cell of the overview, with the heading of its column."""

    heading: str
    text: str
    values: Values
    """The keys and values that overview.csv has for it. The first says whether the column is numeric."""
    notes: tuple[str, ...] = ()
    """Sentences for the legend about its column. A sentence that several cells have is given once."""
    is_usual: bool = True
    """Whether the table has it by default. If not, it appears only where --columns asks for it."""


@dataclass(frozen=True)
class OutputSpan:
    """A stretch of an output that the page highlights in one way."""

    text: str
    marks: tuple[str, ...]
    """Any of "end" (the end token), "tail" (what was forced after that) and "loop" (a repeating cycle)."""


@dataclass(frozen=True)
class ShownOutput:
    """One output for a prompt, as the page shows it."""

    writers: str
    """The names of the cases that gave this output."""
    remarks: list[str]
    pieces: list[OutputSpan]


@dataclass(frozen=True)
class PromptOutputs:
    """One prompt with its outputs, as the page shows it."""

    name: str
    prompt: str
    outputs: list[ShownOutput]
    beside_reference: bool = False
    """Whether it is a passage that a reference model continued too, and not a prompt that was timed."""


@dataclass(frozen=True)
class Part(AnalysisPart):
    """The functions with which a pipeline or a feature adds to a report. All are optional."""

    statements: Callable[[Subject], Iterable[Statement]] = nothing
    """Gives sentences for the conclusion. If one is an answer or a recommendation, its charts come first."""
    overview: Callable[[Analysed, CaseSummary], Iterable[Cell]] = nothing
    """Gives more cells for a case's line of the overview. Each case has to get the same number."""
    glance: Callable[[Subject], Section | None] = lambda _: None
    """Gives one table that the terminal can show in place of the overview and all this part's sections."""
    sections: Callable[[Subject], Iterable[Section]] = nothing
    charts: Callable[[Subject], Iterable[tuple[str, "Chart | None"]]] = nothing
    """Gives pairs of a file name and a chart, or None for no chart. Only this may import Matplotlib."""
    outputs: Callable[[Analysed], Iterable[PromptOutputs]] = nothing
    """Gives what the models wrote, for the page."""
    json: Callable[[Subject], Mapping[str, Any]] = no_values
    """Gives more keys for the object of --json."""


def report_parts(analysed: Analysed) -> list[Part]:
    """Return the part of the result's pipeline, and then those of its features that show something."""
    return [part for part in parts_of(analysed.stored) if isinstance(part, Part)]
