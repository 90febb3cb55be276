"""Show a report on the terminal: its tables, sample answers, findings and conclusion.

A finding is an error, a warning or a note about a result, with a remedy. A case is a model with its
device and settings. A report's `glance` is a single short table that can stand for all its sections. Widths
are in terminal columns.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size

from ovbench.analysis.gate import Decision
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import SpeedRow, group_rows, varies
from ovbench.cli.advice import for_running_command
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
_LONGEST_ANSWER = 200
_MOST_REPEATED_COLUMNS = 4
_MOST_PADDED_COLUMNS = 10
# The first columns of a table, which say whose figures a line has.
_NAME_HEADINGS = ("host", "case", "timed by")


def report_and_show(
    results: Results, *, as_json: bool, columns: Sequence[str] | None = None, verbose: bool = False
) -> None:
    """Write the report of a run into its own folder, and print it."""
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
    """Write a report's files into a folder, and print it as text or as JSON."""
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
    if extras:
        for name, _ in extras.requested:
            print_text(f"Chart:   {folder / 'plots' / name}.png")


def _show_at_a_glance(report: Report, glance: Section) -> None:
    """Print one table, the answers, a paragraph for each error or warning, and only the codes of notes."""
    _show_sections([glance])
    _show_answers(report.analysed.rows)
    findings = _first_of_each_code(report.analysed.findings)
    if findings:
        print_text("")
    note_codes = []
    for finding in findings:
        if finding.severity == "info":
            note_codes.append(finding.code)
        else:
            _show_briefly(finding)
    if note_codes:
        show_paragraph(
            f"Notes, which --verbose and the report explain: {', '.join(note_codes)}.", style="dim"
        )


def _show_briefly(finding: Finding) -> None:
    """Print a finding and the first line of its remedy as one paragraph, and then any further lines."""
    advice, *further_lines = for_running_command(finding.remedy).splitlines() or [""]
    text = f"{finding.severity}: {finding.code}: {finding.message} {advice}"
    colour = _SEVERITY_STYLES[finding.severity].removeprefix("bold ")
    show_paragraph(text, style=colour)
    _show_remedy(further_lines)


def _show_in_full(report: Report, *, verbose: bool) -> None:
    """Print the sections and the findings. Without `verbose`, details and repeated findings are left out."""
    analysed = report.analysed
    sections = report.sections
    findings = analysed.findings
    if not verbose:
        sections = [section for section in sections if not section.is_detail]
        findings = _first_of_each_code(findings)
    _show_sections(sections)
    if verbose or (len(report.summaries) < 2 and not report.sole_part):
        _show_answers(analysed.rows)
    shown_findings = findings[:_MOST_FINDINGS]
    show_findings(shown_findings)
    _show_omitted_count(len(analysed.findings) - len(shown_findings), "finding")


def _show_sections(sections: Sequence[Section]) -> None:
    case_numbers: dict[str, int] = {}
    for section in sections:
        for table in section.tables:
            shortened = replace(table, cells=table.cells[:_MOST_LINES])
            _show_table_of_cases(shortened, case_numbers)
            _show_omitted_count(len(table.cells) - _MOST_LINES, "row")
        show_paragraph(section.legend, style="dim")


def _first_of_each_code(findings: Sequence[Finding]) -> list[Finding]:
    """Keep the first warning or note of each code. Each error may have its own remedy, so all those stay."""
    kept = []
    seen_codes = set()
    for finding in findings:
        if finding.severity == "error":
            kept.append(finding)
        elif finding.code not in seen_codes:
            seen_codes.add(finding.code)
            kept.append(finding)
    return kept


def _show_omitted_count(count: int, noun: str) -> None:
    if count > 0:
        print_text(f"... and {counted(count, f'more {noun}')} in the report.")


def _show_table_of_cases(table: Table, case_numbers: dict[str, int]) -> None:
    """Print a table, with numbers for the cases if their names would leave no room for the figures.

    Each name is listed with its number once. `case_numbers` holds the numbers from earlier tables, by name,
    and gets the new ones.
    """
    name_columns = _count_leading(heading in _NAME_HEADINGS for heading in table.headings)
    widths = _column_widths(table, stack_headings=True)
    room = console().width
    gaps = len(widths)
    is_too_wide = sum(widths) + gaps > room
    has_long_names = sum(widths[:name_columns]) > room / 3
    if not (is_too_wide and has_long_names):
        show_table(table)
        return

    new_names = ""
    lines = []
    for line in table.cells:
        name = ", ".join(line[:name_columns])
        if name not in case_numbers:
            case_numbers[name] = len(case_numbers) + 1
            new_names += f"\ncase {case_numbers[name]}: {name}"
        lines.append([str(case_numbers[name]), *line[name_columns:]])
    if new_names:
        print_text(new_names)
    headings = ["case", *table.headings[name_columns:]]
    numeric = [False, *table.numeric[name_columns:]]
    show_table(Table(headings, numeric, lines))


def _count_leading(conditions: Iterable[bool]) -> int:
    """Count how many conditions hold before the first one that does not."""
    count = 0
    for holds in conditions:
        if not holds:
            break
        count += 1
    return count


def _heading_lines(heading: str, is_stacked: bool) -> list[str]:
    """Split a heading into lines. Stacking moves its last word down, so that a wide table fits."""
    if "\n" in heading or not is_stacked:
        return heading.split("\n")
    return heading.rsplit(" ", 1)


def _column_widths(table: Table, *, stack_headings: bool) -> list[int]:
    widths = []
    for heading, *cells in zip(table.headings, *table.cells, strict=True):
        texts = [*_heading_lines(heading, stack_headings), *cells]
        widths.append(max(as_shown(text).cell_len for text in texts))
    return widths


def show_table(table: Table, *, stack_headings: bool = True, stderr: bool = False) -> None:
    """Print a table so that no figure is ever cut.

    A table that is too wide continues in another below it, which repeats the first few columns of text.
    """
    repeated = _count_leading(not is_numeric for is_numeric in table.numeric[:_MOST_REPEATED_COLUMNS])
    room = console(stderr=stderr).width
    # A column of text that is wider than this gets wrapped. `print_table` never wraps a numeric one.
    widest = room // 3
    widths = [min(width, widest) for width in _column_widths(table, stack_headings=stack_headings)]
    headings = ["\n".join(_heading_lines(heading, stack_headings)) for heading in table.headings]

    for columns in _split_columns(widths, repeated, room):
        lines = []
        for line in table.cells:
            lines.append([line[column] for column in columns])
        unwrapped_headings = [headings[column] for column in columns[repeated:] if widths[column] < widest]
        padded_width = sum(widths[column] + 2 for column in columns)
        print_text("", stderr=stderr)
        print_table(
            [headings[column] for column in columns],
            lines,
            right=[headings[column] for column in columns if table.numeric[column]],
            whole=unwrapped_headings,
            dense=len(columns) > _MOST_PADDED_COLUMNS or padded_width > room,
            stderr=stderr,
        )


def _split_columns(widths: Sequence[int], repeated: int, room: int) -> list[list[int]]:
    """Split columns into tables that each fit the width `room`, and return each table's column indices.

    The first `repeated` columns are in every table. Each has at least one more, even if that overflows.
    """
    tables = []
    columns = list(range(repeated))
    for column in range(repeated, len(widths)):
        # With one space between each two columns.
        width_with_column = sum(widths[index] + 1 for index in columns) + widths[column]
        if len(columns) > repeated and width_with_column > room:
            tables.append(columns)
            columns = list(range(repeated))
        columns.append(column)
    tables.append(columns)
    return tables


def show_paragraph(text: str, *, style: str = "", indent: int = 0, stderr: bool = False) -> None:
    """Print a text wrapped to the width of the terminal, with escapes for what it cannot show."""
    terminal = console(stderr=stderr)
    for line in as_shown(text, stderr=stderr).wrap(terminal, terminal.width - indent):
        print_text(" " * indent + line.plain.rstrip(), style=style, stderr=stderr)


def show_findings(findings: Sequence[Finding], *, stderr: bool = False) -> None:
    for finding in findings:
        style = _SEVERITY_STYLES[finding.severity]
        print_text(f"\n{finding.severity}: {finding.code}", style=style, stderr=stderr)
        show_paragraph(finding.message, indent=2, stderr=stderr)
        remedy = for_running_command(finding.remedy)
        _show_remedy(remedy.splitlines(), stderr=stderr)


def _show_remedy(lines: Sequence[str], *, stderr: bool = False) -> None:
    for line in lines:
        # The commands in remedies are ours. `print_text` does not wrap one, so that it can be pasted.
        if line.startswith("ovbench "):
            print_text(f"    {line}", stderr=stderr)
        else:
            show_paragraph(line, indent=2, stderr=stderr)


def show_advice(lead: str, command: str) -> None:
    """Print a command that can be pasted, after a few words on what it is for."""
    show_paragraph(lead)
    _show_remedy([command])


def _show_answers(rows: Sequence[SpeedRow]) -> None:
    """Print the start of each answer on a line, unless there are too many or their names leave no room."""
    answers = _answers_by_name(rows)
    if not answers or len(answers) > _MOST_ANSWERS:
        return
    name_width = max(map(cell_len, answers))
    if name_width > _LONGEST_NAME:
        return
    print_text("")
    for name, answer in answers.items():
        line = as_shown(f"{set_cell_size(name, name_width)}  {answer}")
        console().print(line, no_wrap=True, overflow="ellipsis")


def _answers_by_name(rows: Sequence[SpeedRow]) -> dict[str, str]:
    """Return an excerpt of each case's answer to each prompt. An answer that all cases gave is there once."""
    case_name = case_namer(rows, short=True)
    answered = [row for row in rows if row["answer"] is not None]
    answers = {}
    for prompt_rows in group_rows(answered, "prompt_id", "turn", "thinking"):
        first_rows = [_row_to_quote(case_rows) for case_rows in group_rows(prompt_rows, "host", "case")]
        first = first_rows[0]
        if len(first_rows) == 1:
            rows_by_name = {first["workload"]: first}
        elif varies(first_rows, "answer"):
            rows_by_name = {f"{case_name(row)}, {row['workload']}": row for row in first_rows}
        else:
            rows_by_name = {f"each case, {first['workload']}": first}
        for name, row in rows_by_name.items():
            answers[as_shown(name).plain] = excerpt(_answer_in_words(row), _LONGEST_ANSWER)
    return answers


def _row_to_quote(case_rows: Sequence[SpeedRow]) -> SpeedRow:
    """Return the first row that got past any thought, since in fixed mode a reasoning model seldom does."""
    for row in case_rows:
        if row["answer"] or not row["thinking_tokens"]:
            return row
    return case_rows[0]


def _answer_in_words(row: SpeedRow) -> str:
    if row["answer"]:
        return str(row["answer"])
    if row["thinking_tokens"]:
        return f"(only thought) {row['thought'] or ''}"
    return "(no text)"


def show_gate(decision: Decision) -> None:
    """Print whether a regression check passed, why, and what it covered."""
    style = "bold" if decision.passed else "bold red"
    show_paragraph(f"\n{decision.heading}", style=style)
    for reason in decision.reasons:
        show_paragraph(reason, indent=2)
    for sentence in decision.coverage:
        show_paragraph(sentence, style="dim")
