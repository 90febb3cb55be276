"""Results and findings on the terminal."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size

from ovbench.analysis.names import case_namer
from ovbench.analysis.rows import Row, group_rows, varies
from ovbench.cli.console import as_shown, console, print_json, print_table, print_text
from ovbench.report.contents import Report
from ovbench.report.results import Results, analysis_of
from ovbench.report.tables import Table
from ovbench.schema.finding import Finding
from ovbench.schema.text import counted, excerpt

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan"}
_MOST_LINES = 60
_MOST_FINDINGS = 30
_MOST_ANSWERS = 12
_LONGEST_NAME = 50
_WHO = ("host", "case", "timed by")


def report_and_show(results: Results, *, as_json: bool) -> None:
    write_and_show(Report(analysis_of(results)), results.folder, as_json=as_json)


def write_and_show(
    report: Report,
    folder: Path,
    *,
    as_json: bool,
    all_formats: bool = False,
    requested: Sequence[tuple[str, "Chart"]] = (),
) -> None:
    from ovbench.report.write import write_report

    # First the files: they must not depend on anyone still reading stdout.
    for note in write_report(report, folder, all_formats=all_formats, requested=requested):
        show_paragraph(f"note: {note}", stderr=True)
    if as_json:
        print_json(report.as_json(folder))
        return
    analysed = report.analysed
    numbers: dict[str, int] = {}
    for section in report.terminal_sections:
        for table in section.tables:
            _show_fitted(replace(table, cells=table.cells[:_MOST_LINES]), numbers)
            _say_what_is_left(len(table.cells) - _MOST_LINES, "row")
        show_paragraph(section.legend, style="dim")
    _show_answers(analysed.rows)
    show_findings(analysed.findings[:_MOST_FINDINGS])
    _say_what_is_left(len(analysed.findings) - _MOST_FINDINGS, "finding")
    show_paragraph("\n" + " ".join(report.conclusion), style="bold")
    if report.code:
        print_text(f"\n{report.code}")
    print_text(f"\nResults: {folder}\nReport:  {folder / 'report.html'}")
    for name, _ in requested:
        print_text(f"Chart:   {folder / 'plots' / name}.png")


def _say_what_is_left(count: int, noun: str) -> None:
    if count > 0:
        print_text(f"... and {counted(count, f'more {noun}')} in the report.")


def _show_fitted(table: Table, numbers: dict[str, int]) -> None:
    """Names that would fold again and again, or within a word, are listed once and then go by `numbers`."""
    lead = len(list(takewhile(_WHO.__contains__, table.headings)))
    names = [", ".join(line[:lead]) for line in table.cells]
    headings = [max(heading.rsplit(" ", 1), key=len) for heading in table.headings]
    columns = list(zip(headings, *table.cells, strict=True))
    if len(set(names)) == len(names):
        columns[:lead] = [tuple(" ".join(column).split()) for column in columns[:lead]]
    width = sum(1 + max(as_shown(cell).cell_len for cell in column) for column in columns)
    if lead and width > console().width:
        if new := [name for name in dict.fromkeys(names) if name not in numbers]:
            numbers |= {name: number for number, name in enumerate(new, start=len(numbers) + 1)}
            print_text("".join(f"\ncase {numbers[name]}: {name}" for name in new))
        cells = [[str(numbers[name]), *line[lead:]] for name, line in zip(names, table.cells, strict=True)]
        table = Table(["case", *table.headings[lead:]], [True, *table.numeric[lead:]], cells)
    show_table(table)


def show_table(table: Table, *, stack_headings: bool = True, stderr: bool = False) -> None:
    numeric = [heading for heading, number in zip(table.headings, table.numeric, strict=True) if number]
    # A heading of two words takes two lines, which is what makes a wide table fit.
    stacked = {heading: "\n".join(heading.rsplit(" ", int(stack_headings))) for heading in table.headings}
    print_text("", stderr=stderr)
    print_table(
        [stacked[heading] for heading in table.headings],
        table.cells,
        right=[stacked[heading] for heading in numeric],
        dense=len(stacked) > 10,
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
        for line in finding.remedy.splitlines():
            # A command is not wrapped, so that it can be pasted.
            if line.startswith("ovbench "):
                print_text(f"    {line}", stderr=stderr)
            else:
                show_paragraph(line, indent=2, stderr=stderr)


def _show_answers(rows: Sequence[Row]) -> None:
    sampled = [row for row in rows if row.samples]
    name_case, answers = case_namer((row.values for row in rows), short=True), {}
    for asked in group_rows(sampled, "prompt_id", "turn"):
        firsts = [own[0] for own in group_rows(asked, "host", "case")]
        differ = varies(firsts, "answer")
        for row in firsts if differ else firsts[:1]:
            name = (
                f"{name_case(row.values) if differ else 'each case'}, " * (len(firsts) > 1) + row["workload"]
            )
            answers[as_shown(name).plain] = excerpt(row["answer"], 200) or "(no text)"
    width = max(map(cell_len, answers), default=0)
    # Otherwise no room is left for the text, which the report has.
    if 0 < len(answers) <= _MOST_ANSWERS and width <= _LONGEST_NAME:
        print_text("")
        for name, answer in answers.items():
            line = as_shown(f"{set_cell_size(name, width)}  {answer}")
            console().print(line, no_wrap=True, overflow="ellipsis")
