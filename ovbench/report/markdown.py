"""summary.md."""

import re
from collections.abc import Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.report.summary import Table, case_table, legend, provenance, timing_table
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


def summary_markdown(analysed: Analysed) -> str:
    rows = analysed.rows
    blocks = [
        "# ovbench results",
        markdown_table(case_table(rows)),
        markdown_table(timing_table(rows)),
        legend(rows),
    ]
    if analysed.findings:
        blocks += ["## Findings", markdown_findings(analysed.findings)]
    facts = (f"- {escape(heading)}: {escape(fact)}" for heading, fact in provenance(analysed).items())
    return "\n\n".join([*blocks, "## How it was measured", "\n".join(facts)]) + "\n"
