"""Write the files of a report: tables, charts, the workbook, and a page that opens offline."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ovbench.analysis.part import nothing
from ovbench.report.contents import Report
from ovbench.report.markdown import summary_markdown
from ovbench.report.page import Picture, render_page
from ovbench.report.tables import to_csv, trial_records
from ovbench.report.workbook import workbook
from ovbench.schema.errors import OvbenchError
from ovbench.store.report_files import ALWAYS_WRITTEN, OVERVIEW_CSV, REPORT_NAMES, ReportFiles

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart


@dataclass(frozen=True)
class Extras:
    """What `ovbench report` can add to the report that a run writes."""

    all_formats: bool = False
    """Whether to add SVG, PDF and JSON."""
    requested: Sequence[tuple[str, "Chart"]] = ()
    """The charts that the user asked for with --x, --y and --hue, each after its file name."""
    title: str | None = None
    """The title of the requested charts, or else of the first chart."""
    slide: bool = False
    """Whether to draw every chart in 16:9."""


def write_report(report: Report, out: Path, extras: Extras | None = None) -> list[str]:
    """Write all files of a report into the folder `out`, and return the notes that the user should see."""
    extras = extras or Extras()
    try:
        files = ReportFiles(out)
        names_to_write = REPORT_NAMES if extras.all_formats else ALWAYS_WRITTEN
        files.refuse_foreign(names_to_write)
        _write_tables(report, files, extras.all_formats)

        pictures, notes = _write_charts(report, files, extras)
        files.remove_stale()
        files.write_page(render_page(report, pictures, notes))
    except OSError as error:
        raise OvbenchError(
            f"cannot write the report to {out}: {error.strerror}.",
            "The trials are safe. `ovbench report DIR --out OTHER` writes it elsewhere.",
        ) from error
    return [*notes, *files.notes()]


def _write_charts(report: Report, files: ReportFiles, extras: Extras) -> tuple[list[Picture], list[str]]:
    """Write the charts, and return the page's pictures and the notes on them."""
    # Importing Matplotlib takes a tenth of a short run, so a report with nothing to draw goes without.
    if not (extras.requested or may_have_charts(report)):
        return [], []
    from ovbench.report.chart_files import ChartWriter

    charts = ChartWriter(files, all_formats=extras.all_formats, slide=extras.slide)
    charts.write_all(report, extras.requested, extras.title)
    return charts.pictures, charts.notes()


def may_have_charts(report: Report) -> bool:
    """Tell whether there are rows to put side by side, or a part may draw the only one."""
    if len(report.analysed.rows) > 1:
        return True
    drawing_parts = [part for part in report.parts if part.charts is not nothing]
    return any(part.may_draw_one_row(report) for part in drawing_parts)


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
