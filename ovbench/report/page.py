"""Render report.html: one file that opens offline, with its styles, script and charts inside."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import jinja2

from ovbench.analysis.analysed import Analysed
from ovbench.report.conditions import what_ran_where
from ovbench.report.contents import Report
from ovbench.report.part import PromptOutputs
from ovbench.report.provenance import provenance, reproduction
from ovbench.schema.text import counted, printable
from ovbench.schema.trial import UNKNOWN
from ovbench.schema.version import __version__
from ovbench.store.writer import disk_errors

# A table starts with so many rows, and the page's script adds more on request.
ROWS_AT_A_TIME = 100
MOST_OUTPUTS = 1000
_MOST_FINDINGS = 500
# So many findings and prompts are shown at first, and the rest are folded.
_OPEN_FINDINGS = 8
_OPEN_PROMPTS = 6
_TITLE_WITHIN_BYTES = 1024


@dataclass(frozen=True)
class Picture:
    """A chart that has been rendered for a page."""

    title: str
    png: bytes


def page_templates() -> jinja2.Environment:
    """Return the Jinja environment for ovbench/report/templates. It escapes every value."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ovbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"base64": _base64, "counted": counted, "printable_cells": _printable_cells}
    templates.globals["version"] = __version__
    return templates


def is_page(path: Path, title: str) -> bool:
    """Tell whether a file is one of our pages, by whether its title starts with `title`."""
    if not path.is_file():
        return False
    with disk_errors(path), path.open("rb") as file:
        return f"<title>{title}".encode() in file.read(_TITLE_WITHIN_BYTES)


def render_page(report: Report, pictures: Sequence[Picture], notes: Sequence[str] = ()) -> str:
    """Return the HTML of report.html. `notes` are about the charts, and stand above them."""
    analysed = report.analysed
    script = files("ovbench.report").joinpath("templates/page.js").read_text(encoding="utf-8")

    all_prompts: list[PromptOutputs] = []
    for part in report.parts:
        all_prompts += part.outputs(analysed)
    timed_prompts = [prompt for prompt in all_prompts if not prompt.beside_reference]
    prompts, outputs_left_out = _limit_outputs(timed_prompts)
    # A passage is a text that both the cases and a reference model continued, to compare their quality.
    all_passages = [prompt for prompt in all_prompts if prompt.beside_reference]
    passages, _ = _limit_outputs(all_passages)

    # For the section "How it was measured": each result's name, its facts, and how to repeat it.
    methods = []
    for name, result in analysed.results.items():
        methods.append((name, provenance(result), reproduction(result.record)))

    template = page_templates().get_template("page.html")
    page = template.render(
        script=script,
        # The page's Content Security Policy lets this one script run, and no other.
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        title=report.title,
        columns=report.columns,
        caption=what_ran_where(analysed),
        day=_day_or_result_count(analysed),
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
        marks=_marks_used(prompts),
        passages=passages,
        open_prompts=_OPEN_PROMPTS,
        outputs_left_out=outputs_left_out,
        methods=methods,
    )
    return printable(page)


def _day_or_result_count(analysed: Analysed) -> str:
    """Return the day on which the run started, if that is known. Merged results give their number instead."""
    if analysed.merged:
        return counted(len(analysed.merged), "result")
    day = analysed.record.started_at[: len("YYYY-MM-DD")]
    return "" if day == UNKNOWN else day


def _limit_outputs(prompts: Iterable[PromptOutputs]) -> tuple[list[PromptOutputs], int]:
    """Return the prompts cut to MOST_OUTPUTS outputs in all, and the number of outputs that were left out."""
    shown = []
    output_count = 0
    for prompt in prompts:
        room = MOST_OUTPUTS - output_count
        if room > 0:
            shown.append(replace(prompt, outputs=prompt.outputs[:room]))
        output_count += len(prompt.outputs)
    return shown, max(0, output_count - MOST_OUTPUTS)


def _marks_used(prompts: Iterable[PromptOutputs]) -> set[str]:
    """Return the kinds of highlighting in the outputs, such as "loop", which the page has to explain."""
    marks: set[str] = set()
    for prompt in prompts:
        for output in prompt.outputs:
            for piece in (*output.thought, *output.pieces):
                marks.update(piece.marks)
    return marks


def _printable_cells(lines: Iterable[Iterable[str]]) -> list[list[str]]:
    return [list(map(printable, cells)) for cells in lines]


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
