"""Refuse a plan that asks for too many cases or trials, before any of them is made.

Each list in a plan, such as of models or devices, is an axis. The cases are all their combinations.
"""

import math
from collections.abc import Iterable, Sized

from ovbench.schema.axes import CASE_AXES
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_CASES, MAX_TRIALS
from ovbench.schema.plan import Plan

_FIX = "Shorten a list, or split the plan."
_COUNTLESS = 10**18


def refuse_too_many(plan: Plan, workloads: int, *more_axes: Sized) -> None:
    """Raise InputError if the plan exceeds a limit.

    `workloads` is the number of prompts that each case runs. `more_axes` are lists that a command sweeps in
    addition to the plan's.
    """
    cases = _count_cases(plan, more_axes)
    if cases > MAX_CASES:
        count = f"{cases:,}" if cases < _COUNTLESS else "countless"
        raise InputError(f"the plan has {count} cases, and the limit is {MAX_CASES:,}.", _FIX)

    trials_in_one_pass = cases * workloads
    trials = trials_in_one_pass * (plan.repeats or 1) * (plan.rounds or 1)
    if trials > MAX_TRIALS:
        fix = "Lower --repeats or --rounds." if trials_in_one_pass <= MAX_TRIALS else _FIX
        raise InputError(f"the plan has {trials:,} trials, and the limit is {MAX_TRIALS:,}.", fix)


def _count_cases(plan: Plan, more_axes: Iterable[Sized]) -> int:
    """Multiply the lengths of all axes. An empty one stands for its default, which is one value."""
    axes: list[Sized] = [plan.models, *plan.set.values(), *more_axes]
    for axis in CASE_AXES:
        values = getattr(plan, axis.key)
        if isinstance(values, tuple):
            axes.append(values)
    return math.prod(len(values) or 1 for values in axes)
