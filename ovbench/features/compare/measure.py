"""Measure the cases of a comparison in paired rounds, in which they take turns on the same machine."""

import functools
from collections.abc import Callable
from dataclasses import replace

from ovbench.features.compare.rounds import ComparisonRounds
from ovbench.report.results import Results, read_results
from ovbench.runner.expand import Expansion
from ovbench.runner.run import Run, RunRequest, open_run
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.plan import Plan
from ovbench.schema.record import Stored

_DEFAULT_BUDGET_S = 120.0


def measure_in_pairs(request: RunRequest, is_decided: Callable[[Stored], bool] = lambda _: False) -> Results:
    """Measure for the rounds that were asked for, or else until it is decided or the budget is spent.

    `is_decided` is called between rounds, with all that has been stored so far.
    """
    plan = with_default_budget(request.plan)
    with open_run(replace(request, plan=plan)) as run:
        _check_two_cases_are_planned(run.expansion)
        run.prepare()
        _check_two_cases_can_run(run)
        run.start_with_schedule()
        run.measure(functools.partial(ComparisonRounds, is_decided=is_decided))
    return read_results(run.folder)


def with_default_budget(plan: Plan) -> Plan:
    """Give the plan a time budget, unless it already says how much to measure."""
    if plan.rounds or plan.budget or plan.precision:
        return plan
    return plan.model_copy(update={"budget": _DEFAULT_BUDGET_S})


def _check_two_cases_are_planned(expansion: Expansion) -> None:
    if len(expansion.cases) < 2:
        raise InputError(
            "one model with one setting leaves nothing to compare.",
            "Give a second model, or a list in a load-time setting such as --threads 1,2. "
            "Lengths and batches are different work, which `ovbench run` shows side by side.",
        )


def _check_two_cases_can_run(run: Run) -> None:
    """Raise if preparing the run has left fewer than two cases, and quote why one was skipped."""
    if len(run.record.cases) >= 2:
        return
    cause = "only one case is left, so there is nothing to compare."
    if run.prepared.findings:
        finding = run.prepared.findings[0]
        raise OvbenchError(f"{cause} {finding.message}", finding.remedy)
    raise OvbenchError(cause, "Give two different models or settings.")
