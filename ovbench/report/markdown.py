"""summary.md."""

import re
from collections.abc import Sequence

from ovbench.report.contents import Report
from ovbench.report.provenance import provenance, reproduction
from ovbench.report.summary import Table
from ovbench.schema.finding import Finding
from ovbench.schema.text import printable

_MARKUP = re.compile(r"[\\`*\[\]<>|~$&@]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=\s)|:(?=//)|(?<=www)\.")


def escape(text: str) -> str:
    """Text that stays text, and stays inside its cell."""
    return _MARKUP.sub(r"\\\g<0>", printable(text)).replace("\n", " ")


def markdown_table(table: Table) -> str:
    rule = ["---:" if numeric else "---" for numeric in table.numeric]
    lines = [list(map(escape, table.headings)), rule, *(list(map(escape, line)) for line in table.cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_findings(findings: Sequence[Finding]) -> str:
    return "\n".join(
        f"- **{finding.severity}** `{finding.code}`: " + escape(f"{finding.message} {finding.remedy}".strip())
        for finding in findings
    )


def summary_markdown(report: Report) -> str:
    analysed = report.analysed
    blocks = ["# ovbench results", escape(" ".join(report.conclusion))]
    if analysed.selection:
        blocks.append(escape(f"Only rows with {' and '.join(analysed.selection)}."))
    for section in report.sections:
        blocks += [f"## {section.title}", *map(markdown_table, section.tables), escape(section.legend)]
    if analysed.findings:
        blocks += ["## Findings", markdown_findings(analysed.findings)]
    blocks.append("## How it was measured")
    for name, part in analysed.parts.items():
        facts = provenance(part) | reproduction(part.record)
        lines = (f"- {escape(heading)}: {escape(fact)}" for heading, fact in facts.items())
        blocks += [f"### {escape(name)}" if name else "", "\n".join(lines)]
    return "\n\n".join(filter(None, blocks)) + "\n"
