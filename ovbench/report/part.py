"""What a pipeline or a feature adds to a report, beside what it adds to the analysis."""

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
    title: str
    tables: list[Table]
    legend: str
    leads: bool = False
    """It stands with the overview, before the findings."""
    is_detail: bool = False
    """The overview has its main figures, so the terminal shows it only with --verbose."""


class Cell(NamedTuple):
    heading: str
    text: str
    values: Values
    """What overview.csv has for it."""
    notes: tuple[str, ...] = ()
    """What the legend has to say about its column. A sentence that several cells have is given once."""
    is_usual: bool = True
    """If not, the table has it only where --columns asks for it."""


@dataclass(frozen=True)
class Piece:
    text: str
    marks: tuple[str, ...]
    """Of end, tail and loop."""


@dataclass(frozen=True)
class Written:
    writers: str
    remarks: list[str]
    pieces: list[Piece]


@dataclass(frozen=True)
class Asked:
    name: str
    prompt: str
    outputs: list[Written]
    beside_reference: bool = False
    """Whether it is a passage that a reference continued too, and not a prompt that was timed."""


@dataclass(frozen=True)
class Part(AnalysisPart):
    """All of these are optional."""

    statements: Callable[[Subject], Iterable[Statement]] = nothing
    """For the conclusion. The charts of a part that gives an answer come first."""
    overview: Callable[[Analysed, CaseSummary], Iterable[Cell]] = nothing
    """Gives more cells for a case's line of the overview, as many for each case."""
    glance: Callable[[Subject], Section | None] = lambda _: None
    """Gives a table that can take the place of all its own sections on the terminal, and of the overview."""
    sections: Callable[[Subject], Iterable[Section]] = nothing
    charts: Callable[[Subject], Iterable[tuple[str, "Chart | None"]]] = nothing
    """Gives them by file name. Only this may import Matplotlib."""
    outputs: Callable[[Analysed], Iterable[Asked]] = nothing
    """Gives what the models wrote, for the page."""
    json: Callable[[Subject], Mapping[str, Any]] = no_values


def report_parts(analysed: Analysed) -> list[Part]:
    return [part for part in parts_of(analysed.stored) if isinstance(part, Part)]
