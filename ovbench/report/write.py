"""Write all that is derived from a store: tables, charts, and a page that opens offline."""

import base64
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path

import jinja2

from ovbench.report.charts.bars import cases_chart
from ovbench.report.charts.style import IMAGE_FORMATS, Chart, house_style
from ovbench.report.contents import Asked, Report, caption, provenance, reproduction
from ovbench.report.markdown import summary_markdown
from ovbench.report.tables import to_csv, trial_records
from ovbench.schema.errors import OvbenchError
from ovbench.schema.text import counted, excerpt, printable
from ovbench.schema.trial import UNKNOWN
from ovbench.schema.version import __version__
from ovbench.store.writer import ALWAYS_WRITTEN, PAGE, PLOTS, REPORT_NAMES, ReportFiles

ROWS_AT_A_TIME = 100
MOST_OUTPUTS = 1000
_OPEN_FINDINGS = 8
_MOST_FINDINGS = 500
_OPEN_PROMPTS = 6


@dataclass(frozen=True)
class Picture:
    title: str
    png: bytes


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


def write_report(
    report: Report, out: Path, *, all_formats: bool = False, requested: Sequence[tuple[str, Chart]] = ()
) -> list[str]:
    """Returns what the user should be told. `all_formats` adds SVG, PDF, JSON and the workbook."""
    try:
        files = ReportFiles(out)
        files.refuse_foreign(REPORT_NAMES if all_formats else ALWAYS_WRITTEN)
        _write_tables(report, files, all_formats)
        plots = _Plots(files, IMAGE_FORMATS if all_formats else ("png",))
        with house_style():
            for name, chart in requested:
                plots.write(name, chart, requested=True)
            for name, drawn in charts_for(report):
                if drawn:
                    plots.write(name, drawn, requested=False)
        files.remove_stale()
        notes = [_font_note(plots.missing_glyphs)] if plots.missing_glyphs else []
        files.write(PAGE, render_page(report, plots.pictures, notes))
    except OSError as error:
        raise OvbenchError(
            f"cannot write the report to {out}: {error.strerror}.",
            "The trials are safe. `ovbench report DIR --out OTHER` writes it elsewhere.",
        ) from error
    return notes


def charts_for(report: Report) -> Iterator[tuple[str, Chart | None]]:
    """By file name, with None where this result has nothing for one. Those across the cases come first."""
    analysed = report.analysed
    timed = [row.values for row in analysed.rows if row.readings]
    yield "cases", cases_chart(report.standings, caption(analysed, timed))
    for part in reversed(analysed.parts):
        yield from part.charts(report)


def _write_tables(report: Report, files: ReportFiles, all_formats: bool) -> None:
    trials = trial_records(report.analysed)
    files.write("summary.csv", to_csv(report.analysed.exported_rows))
    files.write("trials.csv", to_csv(trials))
    files.write("summary.md", summary_markdown(report))
    if not all_formats:
        for name in ("summary.json", "summary.xlsx"):
            files.remove(name)
        return
    from ovbench.report.workbook import workbook

    files.write("summary.json", json.dumps(report.as_json(files.folder), allow_nan=False) + "\n")
    files.write("summary.xlsx", workbook(report, trials))


def _font_note(characters: set[str]) -> str:
    sample = excerpt("".join(sorted(characters)), 20)
    return (
        f'No font that the charts can use has "{sample}", so they show boxes there. For Chinese, Japanese '
        "and Korean, install Noto Sans CJK, delete fontlist-*.json from Matplotlib's cache folder, and run "
        "`ovbench report` again."
    )


def render_page(report: Report, pictures: Sequence[Picture], notes: Sequence[str] = ()) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ovbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "base64": _base64,
        "counted": counted,
        "printable_cells": lambda lines: [list(map(printable, line)) for line in lines],
    }
    analysed = report.analysed
    script = files("ovbench.report").joinpath("templates/page.js").read_text(encoding="utf-8")
    day = analysed.record.started_at[:10]
    prompts, outputs_left_out = _as_many_as_fit(
        one for part in analysed.parts for one in part.outputs(analysed)
    )
    page = templates.get_template("page.html").render(
        version=__version__,
        script=script,
        # The page's policy lets this one script run, and no other.
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        caption=caption(analysed),
        day=counted(len(analysed.merged), "result") if analysed.merged else day * (day != UNKNOWN),
        conclusion=report.conclusion,
        code=report.code,
        findings=analysed.findings[:_MOST_FINDINGS],
        findings_left_out=len(analysed.findings[_MOST_FINDINGS:]),
        open_findings=_OPEN_FINDINGS,
        sections=report.sections,
        rows_at_a_time=ROWS_AT_A_TIME,
        pictures=pictures,
        notes=notes,
        prompts=prompts,
        passages=_as_many_as_fit(one for part in analysed.parts for one in part.passages(analysed))[0],
        open_prompts=_OPEN_PROMPTS,
        outputs_left_out=outputs_left_out,
        parts=[
            (name, provenance(result), reproduction(result.record))
            for name, result in analysed.results.items()
        ],
    )
    return printable(page)


def _as_many_as_fit(prompts: Iterable[Asked]) -> tuple[list[Asked], int]:
    """With the number of outputs that were left out."""
    shown, count = [], 0
    for asked in prompts:
        if count < MOST_OUTPUTS:
            shown.append(replace(asked, outputs=asked.outputs[: MOST_OUTPUTS - count]))
        count += len(asked.outputs)
    return shown, max(0, count - MOST_OUTPUTS)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
