"""Write all that is derived from a store: tables, charts, and a page that opens offline."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ovbench.report.charts.cases import cases_chart, memory_chart
from ovbench.report.charts.style import IMAGE_FORMATS, Chart, house_style
from ovbench.report.contents import Report
from ovbench.report.markdown import summary_markdown
from ovbench.report.page import Picture, render_page
from ovbench.report.statements import Rank
from ovbench.report.tables import to_csv, trial_records
from ovbench.report.workbook import workbook
from ovbench.schema.errors import OvbenchError
from ovbench.schema.text import excerpt
from ovbench.store.report_files import ALWAYS_WRITTEN, OVERVIEW_CSV, PLOTS, REPORT_NAMES, ReportFiles

_ANSWERS = (Rank.RECOMMENDATION, Rank.ANSWER)


@dataclass(frozen=True)
class Extras:
    """What `ovbench report` can add to the report that a run writes."""

    all_formats: bool = False
    """SVG, PDF and JSON."""
    requested: Sequence[tuple[str, Chart]] = ()
    title: str | None = None
    slide: bool = False


@dataclass
class _Plots:
    files: ReportFiles
    formats: Sequence[str]
    pictures: list[Picture] = field(default_factory=list)
    missing_glyphs: set[str] = field(default_factory=set)

    def write(self, name: str, chart: Chart, *, requested: bool) -> None:
        """A file of an earlier report that is not drawn again would show other figures than the rest."""
        for image_format in IMAGE_FORMATS:
            path = f"{PLOTS}/{name}.{image_format}"
            if image_format not in self.formats:
                self.files.remove(path)
                continue
            image = chart.render(image_format)
            self.files.write(path, image, transient=not requested)
            if image_format == "png":
                self.pictures.append(Picture(chart.title, image))
                self.missing_glyphs |= chart.missing_glyphs()


def write_report(report: Report, out: Path, extras: Extras | None = None) -> list[str]:
    """Returns what the user should be told."""
    extras = extras or Extras()
    all_formats = extras.all_formats
    try:
        files = ReportFiles(out)
        files.refuse_foreign(REPORT_NAMES if all_formats else ALWAYS_WRITTEN)
        _write_tables(report, files, all_formats)
        plots = _Plots(files, IMAGE_FORMATS if all_formats else ("png",))
        with house_style():
            automatic = ((name, chart) for name, chart in charts_for(report) if chart)
            for number, (name, drawn) in enumerate(itertools.chain(extras.requested, automatic)):
                is_titled = extras.title and number < max(1, len(extras.requested))
                chart = drawn.titled(str(extras.title)) if is_titled else drawn
                plots.write(
                    name,
                    chart.as_slide() if extras.slide else chart,
                    requested=number < len(extras.requested),
                )
        files.remove_stale()
        notes = [_font_note(plots.missing_glyphs)] if plots.missing_glyphs else []
        files.write_page(render_page(report, plots.pictures, notes))
    except OSError as error:
        raise OvbenchError(
            f"cannot write the report to {out}: {error.strerror}.",
            "The trials are safe. `ovbench report DIR --out OTHER` writes it elsewhere.",
        ) from error
    return [*notes, *files.notes()]


def charts_for(report: Report) -> Iterator[tuple[str, Chart | None]]:
    """By file name, with None where this result has nothing for one. The conclusion's subject comes first."""
    parts = report.parts[::-1]
    answering = [part for part in parts if any(said.rank in _ANSWERS for said in part.statements(report))]
    for part in answering:
        yield from part.charts(report)
    yield "cases", cases_chart(report)
    for part in parts:
        if part not in answering:
            yield from part.charts(report)
    # The chart of a recommendation shows the memory too.
    if all(statement.rank != Rank.RECOMMENDATION for statement in report.statements):
        yield "memory", memory_chart(report.analysed, [row for row in report.analysed.rows if row.readings])


def _write_tables(report: Report, files: ReportFiles, all_formats: bool) -> None:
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
    sample = excerpt("".join(sorted(characters)), 20)
    return (
        f'No font that the charts can use has "{sample}", so they show boxes there. For Chinese, Japanese '
        "and Korean, install Noto Sans CJK, delete fontlist-*.json from Matplotlib's cache folder, and run "
        "ovbench report again."
    )
