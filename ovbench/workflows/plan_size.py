"""Refuse a plan that is too large, by the lengths of its lists and before they are multiplied out."""

import math
from collections.abc import Sized

from ovbench.schema.case import NAMED_PROPERTIES
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_CASES, MAX_TRIALS
from ovbench.schema.plan import Plan

_CASE_AXES = (
    *("models", "weights", "device", "threads", "prefix_cache", "compile_cache", "python"),
    *("draft_model", "prompt_lookup", "assistant_tokens", "lora", *NAMED_PROPERTIES),
)
_FIX = "Shorten a list, or split the plan."


def refuse_too_many(plan: Plan, workloads: int, *more_axes: Sized) -> None:
    axes = (*(getattr(plan, key) for key in _CASE_AXES), *plan.set.values(), *more_axes)
    cases = math.prod(len(axis) or 1 for axis in axes)
    if cases > MAX_CASES:
        count = f"{cases:,}" if cases < 10**18 else "countless"
        raise InputError(f"the plan has {count} cases, and the limit is {MAX_CASES:,}.", _FIX)
    if (trials := cases * workloads * (plan.repeats or 1) * (plan.rounds or 1)) > MAX_TRIALS:
        raise InputError(
            f"the plan has {trials:,} trials, and the limit is {MAX_TRIALS:,}.",
            "Lower --repeats or --rounds." if cases * workloads <= MAX_TRIALS else _FIX,
        )
