"""The exit code of a run says whether it measured, as the released manual promises."""

import contextvars

from ovbench.cli.execute import run_and_show
from ovbench.cli.options import command_line
from ovbench.schema.plan import parse_plan


def test_an_error_in_the_output_is_shown_and_fails_no_run(run_scripted, scripted_ir, capsys):
    results = run_scripted(prompt=["stuck"])
    plan = parse_plan({"models": str(scripted_ir)})
    context = contextvars.copy_context()
    context.run(command_line.set, ("ovbench", "run"))
    exit_code = context.run(run_and_show, lambda _: results, plan, None)
    assert "error: broken-output" in capsys.readouterr().out
    assert exit_code == 0
