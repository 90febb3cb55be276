"""What a pipeline or a feature adds to a report, beside what it adds to the analysis.

A pipeline is the code for one kind of model, and a feature is an optional ability such as quality scoring.
Each declares one `Part`, whose functions the report calls. The other classes here are what those return.
The overview is the report's main table, with a line for each case (a model with its device and settings).
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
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
    """Whether the section stands with the overview, before the findings (errors, warnings and notes)."""
    is_detail: bool = False
    """Whether the terminal shows the section only with --verbose, as the overview has its main figures."""


class Cell(NamedTuple):
    """One cell of the overview, with the heading of its column."""

    heading: str
    text: str
    values: Values
    """The cell's keys and values in overview.csv. The first value decides whether the column is numeric."""
    notes: tuple[str, ...] = ()
    """Sentences for the legend about its column. A sentence that several cells have is given once."""
    is_usual: bool = True
    """Whether the printed table has this column without --columns. overview.csv has it either way."""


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
    thought: Sequence[OutputSpan] = ()
    """What a reasoning model wrote before that, which the page folds away."""
    has_only_thought: bool = False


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
    """Gives sentences for the conclusion. An answer or a recommendation puts this part's charts first."""
    overview: Callable[[Analysed, CaseSummary], Iterable[Cell]] = nothing
    """Gives more cells for a case's line of the overview. Each case has to get the same number."""
    glance: Callable[[Subject], Section | None] = lambda _: None
    """Gives one table that the terminal can show in place of the overview and all this part's sections."""
    sections: Callable[[Subject], Iterable[Section]] = nothing
    charts: Callable[[Subject], Iterable[tuple[str, "Chart | None"]]] = nothing
    """Gives pairs of a file name and a chart, or None for no chart. No other one may import Matplotlib."""
    may_draw_one_row: Callable[[Subject], bool] = lambda _: True
    """Tells whether a result of a single row can have a chart of this part. False spares Matplotlib."""
    outputs: Callable[[Analysed], Iterable[PromptOutputs]] = nothing
    """Gives what the models wrote, for the page."""
    json: Callable[[Subject], Mapping[str, Any]] = no_values
    """Gives more keys for the object of --json."""
    stands_alone: Callable[[Subject], bool] = lambda _: False
    """Tells whether its sections and charts are the whole report. The rows of speed then only serve it."""


def report_parts(analysed: Analysed) -> list[Part]:
    """Return the part of the result's pipeline, and then those of its features that add to the report."""
    return [part for part in parts_of(analysed.stored) if isinstance(part, Part)]
