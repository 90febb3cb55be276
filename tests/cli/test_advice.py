"""Advice that is shared with `ovbench run` is fitted to the running command."""

import contextvars

import pytest

from ovbench.cli.advice import for_running_command
from ovbench.cli.main import _report_error
from ovbench.cli.options import command_line
from ovbench.cli.show import show_findings
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding

FEWER_TOKENS = "Lower --batch, --beams or --max-new-tokens, or shorten the prompts."


def during(command, function, argument):
    context = contextvars.copy_context()
    context.run(command_line.set, ("ovbench", command))
    return context.run(function, argument)


@pytest.mark.parametrize(
    ("command", "advice", "fitted"),
    [
        ("run", FEWER_TOKENS, FEWER_TOKENS),
        ("report", "Add --rounds.", "Add --rounds."),
        ("profile", FEWER_TOKENS, "Lower --batch, or shorten the prompts."),
        ("estimate", FEWER_TOKENS, "Lower --batch or --max-new-tokens, or shorten the prompts."),
        ("profile", "Lower --input-tokens or --max-new-tokens.", "Lower --input-tokens."),
        ("estimate", "Use --batch 1 and --beams 1.", "Use --batch 1."),
        ("estimate", "Use `ovbench run --random-weights`.", "Use `ovbench run --random-weights`."),
        ("estimate", "Give pip --find-links.", "Give pip --find-links."),
        ("profile", "Use --raw.", "Use --raw.\nThis command lacks --raw, which `ovbench run` has."),
    ],
)
def test_advice_offers_only_what_the_command_has(command, advice, fitted):
    assert during(command, for_running_command, advice) == fitted


def test_an_error_is_shown_with_fitted_advice(capsys):
    assert during("profile", _report_error, InputError("too long.", FEWER_TOKENS)) == 2
    assert capsys.readouterr().err == "error: too long.\nLower --batch, or shorten the prompts.\n"


def test_a_finding_is_shown_with_fitted_advice(capsys):
    finding = Finding(code="does-not-fit", severity="warning", message="Too large.", remedy=FEWER_TOKENS)
    during("estimate", show_findings, [finding])
    assert "  Lower --batch or --max-new-tokens, or shorten the prompts.\n" in capsys.readouterr().out
