"""report.html: one file that opens offline."""

import base64
from collections.abc import Mapping

import jinja2

from ovbench.analysis.analysed import Analysed
from ovbench.report.summary import case_table, legend, provenance, timing_table
from ovbench.schema.text import printable


def render_page(analysed: Analysed, images: Mapping[str, bytes]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ovbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    rows = analysed.rows
    page = templates.get_template("page.html").render(
        tables=[case_table(rows), timing_table(rows)],
        legend=legend(rows),
        findings=analysed.findings,
        images={title: base64.b64encode(image).decode() for title, image in images.items()},
        rows=[row for row in rows if row.samples],
        facts=provenance(analysed),
    )
    return printable(page)
