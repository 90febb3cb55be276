"""Choose a report's charts, and write them as files.

A `Part` is what the code for one kind of model (a pipeline), or an optional feature, adds to a report. The
usual charts are those that a result gets without being asked, and the requested ones come from --x and --y.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ovbench.report.charts.cases import cases_chart, memory_chart
from ovbench.report.charts.style import IMAGE_FORMATS, Chart, house_style
from ovbench.report.contents import Report
from ovbench.report.page import Picture
from ovbench.report.part import Part
from ovbench.report.statements import Rank
from ovbench.schema.text import excerpt
from ovbench.store.report_files import PLOTS, ReportFiles

_ANSWER_RANKS = (Rank.RECOMMENDATION, Rank.ANSWER)
_MOST_MISSING_GLYPHS_SHOWN = 20


@dataclass
class ChartWriter:
    """Writes charts to files, and collects what the page needs of them."""

    files: ReportFiles
    all_formats: bool
    slide: bool
    pictures: list[Picture] = field(default_factory=list)
    missing_glyphs: set[str] = field(default_factory=set)

    def write_all(self, report: Report, requested: Sequence[tuple[str, Chart]], title: str | None) -> None:
        """Write the charts that the user asked for, and then those that every such report has."""
        with house_style():
            for name, chart in requested:
                self._write(name, chart, title, is_requested=True)
            for name, usual_chart in charts_for(report):
                if usual_chart:
                    is_first = not self.pictures
                    self._write(name, usual_chart, title if is_first else None, is_requested=False)

    def notes(self) -> list[str]:
        return [_font_note(self.missing_glyphs)] if self.missing_glyphs else []

    def _write(self, name: str, chart: Chart, title: str | None, *, is_requested: bool) -> None:
        if title:
            chart = chart.titled(title)
        if self.slide:
            chart = chart.as_slide()
        for image_format in IMAGE_FORMATS:
            path = f"{PLOTS}/{name}.{image_format}"
            if image_format != "png" and not self.all_formats:
                # An SVG or PDF left by an earlier report would disagree with the new PNG.
                self.files.remove(path)
                continue
            image = chart.render(image_format)
            # A requested chart stays when a later report does not draw it again.
            self.files.write(path, image, transient=not is_requested)
            if image_format == "png":
                self.pictures.append(Picture(chart.title, image))
                self.missing_glyphs |= chart.missing_glyphs()


def charts_for(report: Report) -> Iterator[tuple[str, Chart | None]]:
    """Yield the file name and the chart of each usual chart, with None where this result has nothing for it.

    A part whose statement answers the user's question has its charts first. Otherwise those of features
    come after the chart of cases, and before the pipeline's.
    """
    if report.sole_part:
        yield from report.sole_part.charts(report)
        return
    parts = list(reversed(report.parts))
    answering_parts = [part for part in parts if _gives_an_answer(part, report)]
    for part in answering_parts:
        yield from part.charts(report)
    yield "cases", cases_chart(report)
    for part in parts:
        if part not in answering_parts:
            yield from part.charts(report)
    # The chart of a recommendation shows the memory too.
    if all(statement.rank != Rank.RECOMMENDATION for statement in report.statements):
        timed_rows = [row for row in report.analysed.rows if row.readings]
        yield "memory", memory_chart(report.analysed, timed_rows)


def _gives_an_answer(part: Part, report: Report) -> bool:
    return any(statement.rank in _ANSWER_RANKS for statement in part.statements(report))


def _font_note(characters: set[str]) -> str:
    sample = excerpt("".join(sorted(characters)), _MOST_MISSING_GLYPHS_SHOWN)
    return (
        f'No font that the charts can use has "{sample}", so they show boxes there. For Chinese, Japanese '
        "and Korean, install Noto Sans CJK, delete fontlist-*.json from Matplotlib's cache folder, and run "
        "ovbench report again."
    )
