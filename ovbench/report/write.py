"""Write the files of a report: tables, charts, the workbook, and a page that opens offline.

A `Part` is what the code for one kind of model (a pipeline), or an optional feature, adds to a report. The
usual charts are those that a result gets without being asked, and the requested ones come from --x and --y.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ovbench.report.charts.cases import cases_chart, memory_chart
from ovbench.report.charts.style import IMAGE_FORMATS, Chart, house_style
from ovbench.report.contents import Report
from ovbench.report.markdown import summary_markdown
from ovbench.report.page import Picture, render_page
from ovbench.report.part import Part
from ovbench.report.statements import Rank
from ovbench.report.tables import to_csv, trial_records
from ovbench.report.workbook import workbook
from ovbench.schema.errors import OvbenchError
from ovbench.schema.text import excerpt
from ovbench.store.report_files import ALWAYS_WRITTEN, OVERVIEW_CSV, PLOTS, REPORT_NAMES, ReportFiles

_ANSWER_RANKS = (Rank.RECOMMENDATION, Rank.ANSWER)
_MOST_MISSING_GLYPHS_SHOWN = 20


@dataclass(frozen=True)
class Extras:
    """What `ovbench report` can add to the report that a run writes."""

    all_formats: bool = False
    """Whether to add SVG, PDF and JSON."""
    requested: Sequence[tuple[str, Chart]] = ()
    """The charts that the user asked for with --x, --y and --hue, each after its file name."""
    title: str | None = None
    """The title of the requested charts, or else of the first chart."""
    slide: bool = False
    """Whether to draw every chart in 16:9."""


@dataclass
class _ChartWriter:
    """Writes charts to files, and collects what the page needs of them."""

    files: ReportFiles
    extras: Extras
    pictures: list[Picture] = field(default_factory=list)
    missing_glyphs: set[str] = field(default_factory=set)

    def write_all(self, report: Report) -> None:
        """Write the charts that the user asked for, and then those that every such report has."""
        title = self.extras.title
        for name, chart in self.extras.requested:
            self._write(name, chart, title, is_requested=True)
        for name, usual_chart in charts_for(report):
            if usual_chart:
                is_first = not self.pictures
                self._write(name, usual_chart, title if is_first else None, is_requested=False)

    def _write(self, name: str, chart: Chart, title: str | None, *, is_requested: bool) -> None:
        if title:
            chart = chart.titled(title)
        if self.extras.slide:
            chart = chart.as_slide()
        for image_format in IMAGE_FORMATS:
            path = f"{PLOTS}/{name}.{image_format}"
            if image_format != "png" and not self.extras.all_formats:
                # An SVG or PDF left by an earlier report would disagree with the new PNG.
                self.files.remove(path)
                continue
            image = chart.render(image_format)
            # A requested chart stays when a later report does not draw it again.
            self.files.write(path, image, transient=not is_requested)
            if image_format == "png":
                self.pictures.append(Picture(chart.title, image))
                self.missing_glyphs |= chart.missing_glyphs()


def write_report(report: Report, out: Path, extras: Extras | None = None) -> list[str]:
    """Write all files of a report into the folder `out`, and return the notes that the user should see."""
    extras = extras or Extras()
    try:
        files = ReportFiles(out)
        names_to_write = REPORT_NAMES if extras.all_formats else ALWAYS_WRITTEN
        files.refuse_foreign(names_to_write)
        _write_tables(report, files, extras.all_formats)

        charts = _ChartWriter(files, extras)
        with house_style():
            charts.write_all(report)
        files.remove_stale()

        notes = []
        if charts.missing_glyphs:
            notes.append(_font_note(charts.missing_glyphs))
        files.write_page(render_page(report, charts.pictures, notes))
    except OSError as error:
        raise OvbenchError(
            f"cannot write the report to {out}: {error.strerror}.",
            "The trials are safe. `ovbench report DIR --out OTHER` writes it elsewhere.",
        ) from error
    return [*notes, *files.notes()]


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


def _write_tables(report: Report, files: ReportFiles, all_formats: bool) -> None:
    """Write the CSV, Markdown, Excel and JSON files, and remove earlier ones that this report lacks."""
    trials = trial_records(report.analysed)
    files.write("summary.csv", to_csv(report.analysed.exported_values))
    if report.overview:
        files.write(OVERVIEW_CSV, to_csv(report.overview.records))
    else:
        files.remove(OVERVIEW_CSV)
    files.write("trials.csv", to_csv(trials))
    files.write("summary.md", summary_markdown(report))
    files.write_unless_edited("summary.xlsx", workbook(report, trials))
    if all_formats:
        files.write("summary.json", json.dumps(report.as_json(files.folder), allow_nan=False) + "\n")
    else:
        files.remove("summary.json")


def _font_note(characters: set[str]) -> str:
    sample = excerpt("".join(sorted(characters)), _MOST_MISSING_GLYPHS_SHOWN)
    return (
        f'No font that the charts can use has "{sample}", so they show boxes there. For Chinese, Japanese '
        "and Korean, install Noto Sans CJK, delete fontlist-*.json from Matplotlib's cache folder, and run "
        "ovbench report again."
    )
