"""Results and findings on the terminal."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size

from ovbench.analysis.gate import Decision
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import SpeedRow, group_rows, varies
from ovbench.cli.console import as_shown, console, print_json, print_table, print_text
from ovbench.report.contents import Report
from ovbench.report.part import Section
from ovbench.report.results import Results, analysis_of, columns_for
from ovbench.report.tables import Table
from ovbench.schema.finding import Finding
from ovbench.schema.text import counted, excerpt

if TYPE_CHECKING:
    from ovbench.report.write import Extras

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan"}
_MOST_LINES = 60
_MOST_FINDINGS = 30
_MOST_ANSWERS = 12
_LONGEST_NAME = 50
_MOST_LEADING = 4
_WHO = ("host", "case", "timed by")


def report_and_show(
    results: Results, *, as_json: bool, columns: Sequence[str] | None = None, verbose: bool = False
) -> None:
    report = Report(analysis_of(results), columns=columns_for(results.folder, columns))
    write_and_show(report, results.folder, as_json=as_json, verbose=verbose)


def write_and_show(
    report: Report,
    folder: Path,
    *,
    as_json: bool,
    verbose: bool = False,
    extras: "Extras | None" = None,
) -> None:
    from ovbench.report.write import write_report

    # First the files: they must not depend on anyone still reading stdout.
    for note in write_report(report, folder, extras):
        show_paragraph(f"note: {note}", stderr=True)
    if as_json:
        print_json(report.as_json(folder))
        return
    if report.glance and not verbose:
        _show_at_a_glance(report, report.glance)
    else:
        _show_in_full(report, verbose=verbose)
    show_paragraph("\n" + " ".join(report.conclusion), style="bold")
    if report.code:
        print_text(f"\n{report.code}")
    print_text(f"\nResults: {folder}\nReport:  {folder / 'report.html'}")
    for name, _ in extras.requested if extras else ():
        print_text(f"Chart:   {folder / 'plots' / name}.png")


def _show_at_a_glance(report: Report, glance: Section) -> None:
    _show_sections([glance])
    _show_answers(report.analysed.rows)
    findings = _first_of_each_kind(report.analysed.findings)
    if findings:
        print_text("")
    for finding in findings:
        if finding.severity != "info":
            _show_briefly(finding)
    if notes := [finding.code for finding in findings if finding.severity == "info"]:
        show_paragraph(f"Notes, which --verbose and the report explain: {', '.join(notes)}.", style="dim")


def _show_briefly(finding: Finding) -> None:
    advice, *further_lines = finding.remedy.splitlines() or [""]
    text = f"{finding.severity}: {finding.code}: {finding.message} {advice}"
    show_paragraph(text, style=_SEVERITY_STYLES[finding.severity].removeprefix("bold "))
    _show_remedy(further_lines)


def _show_in_full(report: Report, *, verbose: bool) -> None:
    analysed = report.analysed
    _show_sections([section for section in report.sections if verbose or not section.is_detail])
    if verbose or len(report.summaries) < 2:
        _show_answers(analysed.rows)
    findings = analysed.findings if verbose else _first_of_each_kind(analysed.findings)
    show_findings(findings[:_MOST_FINDINGS])
    _say_what_is_left(len(analysed.findings) - len(findings[:_MOST_FINDINGS]), "finding")


def _show_sections(sections: Sequence[Section]) -> None:
    numbers: dict[str, int] = {}
    for section in sections:
        for table in section.tables:
            _show_fitted(replace(table, cells=table.cells[:_MOST_LINES]), numbers)
            _say_what_is_left(len(table.cells) - _MOST_LINES, "row")
        show_paragraph(section.legend, style="dim")


def _first_of_each_kind(findings: Sequence[Finding]) -> list[Finding]:
    """Each error may have a cure of its own, so all of those stay."""
    kinds: dict[object, Finding] = {}
    for number, finding in enumerate(findings):
        kinds.setdefault(number if finding.severity == "error" else finding.code, finding)
    return list(kinds.values())


def _say_what_is_left(count: int, noun: str) -> None:
    if count > 0:
        print_text(f"... and {counted(count, f'more {noun}')} in the report.")


def _show_fitted(table: Table, numbers: dict[str, int]) -> None:
    """Names that would leave no room for the figures are listed once, and then go by `numbers`."""
    lead = len(list(takewhile(_WHO.__contains__, table.headings)))
    names = [", ".join(line[:lead]) for line in table.cells]
    widths, room = _widths(table, stack_headings=True), console().width
    if sum(widths) + len(widths) > room and sum(widths[:lead]) > room / 3:
        if new := [name for name in dict.fromkeys(names) if name not in numbers]:
            numbers |= {name: number for number, name in enumerate(new, start=len(numbers) + 1)}
            print_text("".join(f"\ncase {numbers[name]}: {name}" for name in new))
        cells = [[str(numbers[name]), *line[lead:]] for name, line in zip(names, table.cells, strict=True)]
        table = Table(["case", *table.headings[lead:]], [False, *table.numeric[lead:]], cells)
    show_table(table)


def _heading_lines(heading: str, is_stacked: bool) -> list[str]:
    if "\n" in heading or not is_stacked:
        return heading.split("\n")
    return heading.rsplit(" ", 1)


def _widths(table: Table, *, stack_headings: bool) -> list[int]:
    return [
        max(as_shown(text).cell_len for text in (*_heading_lines(heading, stack_headings), *cells))
        for heading, *cells in zip(table.headings, *table.cells, strict=True)
    ]


def show_table(table: Table, *, stack_headings: bool = True, stderr: bool = False) -> None:
    """One that is too wide goes on in a second, with its first columns again. No figure is ever cut."""
    lead = list(range(len(list(takewhile(operator.not_, table.numeric[:_MOST_LEADING])))))
    room = console(stderr=stderr).width
    # Long text can be wrapped.
    widths = [min(width, room // 3) for width in _widths(table, stack_headings=stack_headings)]
    parts = [lead.copy()]
    for column in range(len(lead), len(widths)):
        if len(parts[-1]) > len(lead) and sum(widths[at] + 1 for at in (*parts[-1], column)) > room + 1:
            parts.append(lead.copy())
        parts[-1].append(column)
    for part in parts:
        # A heading of two words takes two lines, which is what makes a wide table fit.
        stacked = {at: "\n".join(_heading_lines(table.headings[at], stack_headings)) for at in part}
        print_text("", stderr=stderr)
        print_table(
            list(stacked.values()),
            [[line[at] for at in part] for line in table.cells],
            right=[stacked[at] for at in part if table.numeric[at]],
            whole=[stacked[at] for at in part if at not in lead and widths[at] < room // 3],
            dense=len(part) > 10 or sum(widths[at] + 2 for at in part) > room,
            stderr=stderr,
        )


def show_paragraph(text: str, *, style: str = "", indent: int = 0, stderr: bool = False) -> None:
    terminal = console(stderr=stderr)
    for line in as_shown(text, stderr=stderr).wrap(terminal, terminal.width - indent):
        print_text(" " * indent + line.plain.rstrip(), style=style, stderr=stderr)


def show_findings(findings: Sequence[Finding], *, stderr: bool = False) -> None:
    for finding in findings:
        print_text(
            f"\n{finding.severity}: {finding.code}", style=_SEVERITY_STYLES[finding.severity], stderr=stderr
        )
        show_paragraph(finding.message, indent=2, stderr=stderr)
        _show_remedy(finding.remedy.splitlines(), stderr=stderr)


def _show_remedy(lines: Sequence[str], *, stderr: bool = False) -> None:
    for line in lines:
        # A command is not wrapped, so that it can be pasted.
        if line.startswith("ovbench "):
            print_text(f"    {line}", stderr=stderr)
        else:
            show_paragraph(line, indent=2, stderr=stderr)


def _show_answers(rows: Sequence[SpeedRow]) -> None:
    sampled = [row for row in rows if row["answer"] is not None]
    name_case, answers = case_namer(rows, short=True), {}
    for asked in group_rows(sampled, "prompt_id", "turn"):
        firsts = [own[0] for own in group_rows(asked, "host", "case")]
        differ = varies(firsts, "answer")
        for row in firsts if differ else firsts[:1]:
            name = row["workload"]
            if len(firsts) > 1:
                writer = name_case(row) if differ else "each case"
                name = f"{writer}, {name}"
            answers[as_shown(name).plain] = excerpt(row["answer"], 200) or "(no text)"
    width = max(map(cell_len, answers), default=0)
    # Otherwise no room is left for the text, which the report has.
    if 0 < len(answers) <= _MOST_ANSWERS and width <= _LONGEST_NAME:
        print_text("")
        for name, answer in answers.items():
            line = as_shown(f"{set_cell_size(name, width)}  {answer}")
            console().print(line, no_wrap=True, overflow="ellipsis")


def show_gate(decision: Decision) -> None:
    show_paragraph(f"\n{decision.heading}", style="bold" if decision.passed else "bold red")
    for reason in decision.reasons:
        show_paragraph(reason, indent=2)
    for sentence in decision.coverage:
        show_paragraph(sentence, style="dim")
