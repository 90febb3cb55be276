"""What the commands that measure do once they have a Plan: run it and report, or show a dry run.

A Plan is the checked description of a run. Its cases are each a model with a device and settings. In a round
each case gets a fresh process, which repeats every workload (a prompt with its lengths) so many times.
"""

from collections.abc import Callable, Mapping, Sequence

from ovbench.cli.console import print_json, print_table, print_text, progress_display
from ovbench.cli.options import OutputOptions, PlanningOptions, TableOptions, command_line
from ovbench.cli.show import report_and_show, show_findings, show_paragraph
from ovbench.report.overview import checked_columns
from ovbench.report.results import Results
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.plan import Plan
from ovbench.schema.text import counted, listed

_MOST_CASES_SHOWN = 200
_MOST_UNCHECKED_NAMED = 5


def execute_and_show(
    plan: Plan, planning: PlanningOptions | None, output: OutputOptions | None, table: TableOptions | None
) -> int:
    """Run a plan on this machine, or with --dry-run only forecast it. Return the exit code."""
    planning = planning or PlanningOptions()
    if planning.dry_run:
        _show_forecast(plan, output or OutputOptions(), resume=planning.resume)
        return 0
    return run_and_show(execute, plan, output, table, resume=planning.resume)


def run_and_show(
    runner: Callable[[RunRequest], Results],
    plan: Plan,
    output: OutputOptions | None,
    table: TableOptions | None = None,
    *,
    resume: bool = False,
) -> int:
    """Let `runner` carry out a plan, and write and print the report.

    Return the exit code, which is 1 if the run did not finish, or a trial failed or was lost.
    """
    output = output or OutputOptions()
    table = table or TableOptions()
    columns = checked_columns(table.columns)
    with progress_display() as progress:
        results = runner(RunRequest(plan, output.out, resume, command_line.get(), progress))
    report_and_show(results, as_json=output.json, columns=columns, verbose=table.verbose)
    return 0 if results.ok else 1


def _show_forecast(plan: Plan, output: OutputOptions, *, resume: bool) -> None:
    """Print the cases that a run would have, its schedule and its estimated time."""
    from ovbench.runner.dry_run import ESTIMATE_BASIS, forecast

    with progress_display() as progress:
        expected = forecast(RunRequest(plan, output.out, resume, progress=progress))
    if output.json:
        findings = [finding.model_dump(mode="json") for finding in expected.findings]
        print_json(vars(expected) | {"findings": findings, "estimate_basis": ESTIMATE_BASIS})
        return

    _show_cases(expected.cases)
    cases = counted(len(expected.cases), "case")
    if expected.rounds:
        rounds = counted(expected.rounds, "round")
    else:
        rounds = f"rounds of {_duration(expected.round_s)}"
    print_text(f"\n{cases}, {rounds}, {counted(expected.repeats, 'repeat')} in each.")
    if not (plan.rounds or plan.repeats or plan.duration):
        print_text("The run may choose other numbers, by how long its trials take and how well they agree.")
    show_paragraph(f"Estimated time: {_duration(expected.estimated_s)} ({ESTIMATE_BASIS}).")
    if expected.unchecked:
        names = listed(expected.unchecked, _MOST_UNCHECKED_NAMED)
        show_paragraph(
            f"Not opened, and checked only by an estimate: {names}. "
            "The run can still refuse a prompt or a case that is near a limit."
        )
    show_findings(expected.findings)


def _show_cases(cases: Sequence[Mapping[str, object]]) -> None:
    keys = ["case", "weights", "device", "workloads"]
    lines = []
    for case in cases[:_MOST_CASES_SHOWN]:
        lines.append([str(case[key] or "as it is") for key in keys])
    print_table(keys, lines, right=["workloads"])
    if len(cases) > len(lines):
        print_text(f"... and {len(cases) - len(lines):,} more; --json lists all.")


def _duration(seconds: float) -> str:
    if seconds < 2 * 60:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"
