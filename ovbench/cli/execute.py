"""What the commands that measure do once they have a Plan."""

from collections.abc import Callable

from ovbench.cli.console import print_json, print_table, print_text, progress_display
from ovbench.cli.options import OutputOptions, PlanningOptions, TableOptions, command_line
from ovbench.cli.show import report_and_show, show_findings, show_paragraph
from ovbench.report.overview import checked_columns
from ovbench.report.results import Results
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.plan import Plan
from ovbench.schema.text import counted, listed

_MOST_CASES_SHOWN = 200


def execute_and_show(
    plan: Plan, planning: PlanningOptions | None, output: OutputOptions | None, table: TableOptions | None
) -> int:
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
    output, table = output or OutputOptions(), table or TableOptions()
    columns = checked_columns(table.columns)
    with progress_display() as progress:
        results = runner(RunRequest(plan, output.out, resume, command_line.get(), progress))
    report_and_show(results, as_json=output.json, columns=columns, verbose=table.verbose)
    return 0 if results.ok else 1


def _show_forecast(plan: Plan, output: OutputOptions, *, resume: bool) -> None:
    from ovbench.runner.dry_run import ESTIMATE_BASIS, forecast

    with progress_display() as progress:
        ahead = forecast(RunRequest(plan, output.out, resume, progress=progress))
    if output.json:
        findings = [finding.model_dump(mode="json") for finding in ahead.findings]
        print_json(vars(ahead) | {"findings": findings, "estimate_basis": ESTIMATE_BASIS})
        return
    shown = ahead.cases[:_MOST_CASES_SHOWN]
    keys = ["case", "weights", "device", "workloads"]
    print_table(keys, [[str(case[key] or "as it is") for key in keys] for case in shown], right=["workloads"])
    if len(ahead.cases) > len(shown):
        print_text(f"... and {len(ahead.cases) - len(shown):,} more; --json lists all.")
    rounds = counted(ahead.rounds, "round") if ahead.rounds else f"rounds of {_duration(ahead.round_s)}"
    print_text(
        f"\n{counted(len(ahead.cases), 'case')}, {rounds}, {counted(ahead.repeats, 'repeat')} in each."
    )
    if not (plan.rounds or plan.repeats or plan.duration):
        print_text("The run may choose other numbers, by how long its trials take and how well they agree.")
    show_paragraph(f"Estimated time: {_duration(ahead.estimated_s)} ({ESTIMATE_BASIS}).")
    if ahead.unchecked:
        show_paragraph(
            f"Not opened, and checked only by an estimate: {listed(ahead.unchecked, 5)}. "
            "The run can still refuse a prompt or a case that is near a limit."
        )
    show_findings(ahead.findings)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
