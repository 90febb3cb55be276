"""The limits on how many cases and trials a plan may ask for."""

import math
from collections.abc import Sized

from ovbench.schema.axes import CASE_AXES
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_CASES, MAX_TRIALS
from ovbench.schema.plan import Plan

_FIX = "Shorten a list, or split the plan."


def refuse_too_many(plan: Plan, workloads: int, *more_axes: Sized) -> None:
    lists = (values for axis in CASE_AXES if isinstance(values := getattr(plan, axis.key), tuple))
    axes = (plan.models, *lists, *plan.set.values(), *more_axes)
    cases = math.prod(len(axis) or 1 for axis in axes)
    if cases > MAX_CASES:
        count = f"{cases:,}" if cases < 10**18 else "countless"
        raise InputError(f"the plan has {count} cases, and the limit is {MAX_CASES:,}.", _FIX)
    if (trials := cases * workloads * (plan.repeats or 1) * (plan.rounds or 1)) > MAX_TRIALS:
        raise InputError(
            f"the plan has {trials:,} trials, and the limit is {MAX_TRIALS:,}.",
            "Lower --repeats or --rounds." if cases * workloads <= MAX_TRIALS else _FIX,
        )
