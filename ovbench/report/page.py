"""report.html: one file that opens offline."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import jinja2

from ovbench.report.conditions import setting
from ovbench.report.contents import Report
from ovbench.report.part import Asked
from ovbench.report.provenance import provenance, reproduction
from ovbench.schema.text import counted, printable
from ovbench.schema.trial import UNKNOWN
from ovbench.schema.version import __version__
from ovbench.store.writer import disk_errors

ROWS_AT_A_TIME = 100
MOST_OUTPUTS = 1000
_OPEN_FINDINGS = 8
_MOST_FINDINGS = 500
_OPEN_PROMPTS = 6


@dataclass(frozen=True)
class Picture:
    title: str
    png: bytes


def page_templates() -> jinja2.Environment:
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
    templates.globals["version"] = __version__
    return templates


def is_page(path: Path, title: str) -> bool:
    """Whether we wrote that file, as a page whose title starts so."""
    if not path.is_file():
        return False
    with disk_errors(path), path.open("rb") as file:
        return f"<title>{title}".encode() in file.read(1024)


def render_page(report: Report, pictures: Sequence[Picture], notes: Sequence[str] = ()) -> str:
    analysed = report.analysed
    script = files("ovbench.report").joinpath("templates/page.js").read_text(encoding="utf-8")
    day = analysed.record.started_at[:10]
    outputs = [asked for part in report.parts for asked in part.outputs(analysed)]
    prompts, outputs_left_out = _as_many_as_fit(asked for asked in outputs if not asked.beside_reference)
    passages, _ = _as_many_as_fit(asked for asked in outputs if asked.beside_reference)
    pieces = (piece for asked in prompts for written in asked.outputs for piece in written.pieces)
    page = (
        page_templates()
        .get_template("page.html")
        .render(
            script=script,
            # The page's policy lets this one script run, and no other.
            script_hash=_base64(hashlib.sha256(script.encode()).digest()),
            title=report.title,
            columns=report.columns,
            caption=setting(analysed),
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
            marks={mark for piece in pieces for mark in piece.marks},
            passages=passages,
            open_prompts=_OPEN_PROMPTS,
            outputs_left_out=outputs_left_out,
            parts=[
                (name, provenance(result), reproduction(result.record))
                for name, result in analysed.results.items()
            ],
        )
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
