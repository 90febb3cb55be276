"""Write a report as Markdown, for summary.md. Text from users and models never becomes markup."""

import re
from collections.abc import Iterable, Iterator, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.report.conditions import what_ran_where
from ovbench.report.contents import Report
from ovbench.report.part import Section
from ovbench.report.provenance import provenance, reproduction
from ovbench.report.tables import Table
from ovbench.schema.finding import Finding
from ovbench.schema.text import printable

_MARKUP = re.compile(
    r"[\\`*\[\]<>|~$&@]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore, unless it is between two letters or digits.
    r"|#(?=\s*$)"  # A hash that would close a heading.
    r"|:(?=//)|(?<=www)\."  # What would make a link of an address.
)
# The start of a line that would open a list or a heading. The match ends where the backslash has to go:
# after the "1" of "1.", or before #, + or -.
_BLOCK_START = re.compile(r"^(?:\d+(?=[.)](?:\s|$))|(?=[#+-]))")


def escape(text: str) -> str:
    """Escape all markup in a text, and put it on one line so that it stays inside a table's cell."""
    escaped = _MARKUP.sub(r"\\\g<0>", printable(text))
    return escaped.replace("\n", " ")


def _paragraph(text: str) -> str:
    """Escape a paragraph, so that not even a name at its start makes a heading, a list or code of it."""
    return _BLOCK_START.sub(r"\g<0>\\", escape(text).strip())


def markdown_table(table: Table) -> str:
    alignments = ["---:" if is_numeric else "---" for is_numeric in table.numeric]
    lines = [_table_line(map(escape, table.headings)), _table_line(alignments)]
    for cells in table.cells:
        lines.append(_table_line(map(escape, cells)))
    return "\n".join(lines)


def _table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown_findings(findings: Sequence[Finding]) -> str:
    """Return a list with an item for each finding."""
    items = []
    for finding in findings:
        text = f"{finding.message} {finding.remedy}".strip()
        items.append(f"- **{finding.severity}** `{finding.code}`: {escape(text)}")
    return "\n".join(items)


def _code_block(text: str) -> str:
    """Indent a text as code. A fence would not do, since the text could contain its closing mark."""
    return "    " + printable(text).replace("\n", "\n    ")


def _section_blocks(sections: Iterable[Section]) -> Iterator[str]:
    for section in sections:
        yield f"## {section.title}"
        for table in section.tables:
            yield markdown_table(table)
        yield _paragraph(section.legend)


def _provenance_blocks(analysed: Analysed) -> Iterator[str]:
    """Say how each result was measured and how to repeat it. Results have names only when merged."""
    for name, result in analysed.results.items():
        if name:
            yield f"### {escape(name)}"
        items = []
        for heading, fact in provenance(result).items():
            items.append(f"- {escape(heading)}: {escape(fact)}")
        yield "\n".join(items)
        for heading, command in reproduction(result.record).items():
            yield f"{heading}:"
            yield _code_block(command)


def summary_markdown(report: Report) -> str:
    """Return the whole text of summary.md."""
    analysed = report.analysed
    blocks = [
        "# ovbench results",
        _paragraph(report.title),
        _paragraph(what_ran_where(analysed)),
        _paragraph(" ".join(report.conclusion)),
    ]
    if report.code:
        blocks.append(_code_block(report.code))
    sections_before_findings = [section for section in report.sections if section.leads]
    sections_after_findings = [section for section in report.sections if not section.leads]
    blocks += _section_blocks(sections_before_findings)
    if analysed.findings:
        blocks += ["## Findings", markdown_findings(analysed.findings)]
    blocks += _section_blocks(sections_after_findings)
    blocks.append("## How it was measured")
    blocks += _provenance_blocks(analysed)
    return "\n\n".join(block for block in blocks if block) + "\n"
