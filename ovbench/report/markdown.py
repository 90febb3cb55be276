"""summary.md."""

import re
from collections.abc import Iterable, Iterator, Sequence

from ovbench.report.conditions import setting
from ovbench.report.contents import Report
from ovbench.report.part import Section
from ovbench.report.provenance import provenance, reproduction
from ovbench.report.tables import Table
from ovbench.schema.finding import Finding
from ovbench.schema.text import printable

_MARKUP = re.compile(r"[\\`*\[\]<>|~$&@]|(?<![^\W_])_|_(?![^\W_])|#(?=\s*$)|:(?=//)|(?<=www)\.")
_BLOCK_START = re.compile(r"^(?:\d+(?=[.)](?:\s|$))|(?=[#+-]))")


def escape(text: str) -> str:
    """Text that stays text, and stays inside its cell."""
    return _MARKUP.sub(r"\\\g<0>", printable(text)).replace("\n", " ")


def _paragraph(text: str) -> str:
    """A name at its start makes no heading, list or code of it."""
    return _BLOCK_START.sub(r"\g<0>\\", escape(text).strip())


def markdown_table(table: Table) -> str:
    rule = ["---:" if numeric else "---" for numeric in table.numeric]
    lines = [list(map(escape, table.headings)), rule, *(list(map(escape, line)) for line in table.cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_findings(findings: Sequence[Finding]) -> str:
    return "\n".join(
        f"- **{finding.severity}** `{finding.code}`: " + escape(f"{finding.message} {finding.remedy}".strip())
        for finding in findings
    )


def _code(text: str) -> str:
    """Indented code has no end mark that the text could hold."""
    return "    " + printable(text).replace("\n", "\n    ")


def _sections(sections: Iterable[Section]) -> Iterator[str]:
    for section in sections:
        yield from (f"## {section.title}", *map(markdown_table, section.tables), _paragraph(section.legend))


def summary_markdown(report: Report) -> str:
    analysed = report.analysed
    blocks = [
        "# ovbench results",
        _paragraph(report.title),
        _paragraph(setting(analysed)),
        _paragraph(" ".join(report.conclusion)),
    ]
    if report.code:
        blocks.append(_code(report.code))
    blocks += _sections(section for section in report.sections if section.leads)
    if analysed.findings:
        blocks += ["## Findings", markdown_findings(analysed.findings)]
    blocks += _sections(section for section in report.sections if not section.leads)
    blocks.append("## How it was measured")
    for name, result in analysed.results.items():
        lines = (f"- {escape(heading)}: {escape(fact)}" for heading, fact in provenance(result).items())
        blocks += [f"### {escape(name)}" if name else "", "\n".join(lines)]
        for heading, way in reproduction(result.record).items():
            blocks += [f"{heading}:", _code(way)]
    return "\n\n".join(filter(None, blocks)) + "\n"
