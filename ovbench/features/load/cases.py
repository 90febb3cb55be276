"""Adapt a run's cases to a load test: leave out those that cannot batch, and size the rest for it.

A model with `runs_in_worker` is a local one, and any other is on a server. A trace is a file with the times
and lengths of real requests.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ovbench.devices import ATTENTION, kind_of
from ovbench.features.load.plan import LoadPlan
from ovbench.host.memory import available_bytes
from ovbench.pipelines.text.rules import why_memory_is_short
from ovbench.runner.expand import Expansion, Skip
from ovbench.runner.session import PreparedCase
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.load import KV_CACHE_TOKENS, MAX_BATCHED_TOKENS, Arrival
from ovbench.schema.options import option_name
from ovbench.schema.text import counted


def fit_cases_for_load(expansion: Expansion, load_plan: LoadPlan) -> None:
    """Skip the cases that cannot batch, and give each local one a copy for every setting of the scheduler.

    This changes `expansion` in place, and raises if no case is left.
    """
    scheduler_axes = {}
    if load_plan.kv_cache_tokens:
        scheduler_axes[KV_CACHE_TOKENS] = load_plan.kv_cache_tokens
    if load_plan.max_batched_tokens:
        scheduler_axes[MAX_BATCHED_TOKENS] = load_plan.max_batched_tokens
    has_local_model = any(case.model.runs_in_worker for case, _ in expansion.cases)
    if scheduler_axes and not has_local_model:
        option = option_name(next(iter(scheduler_axes)))
        raise InputError(f"{option} is for a local model.", "A server takes that when it is started.")

    fitted_cases = []
    for case, workload_ids in expansion.cases:
        if reason := _why_it_cannot_batch(case):
            expansion.skips.append(Skip(case, None, reason))
            continue
        axes = scheduler_axes if case.model.runs_in_worker else {}
        # Without axes there is one empty combination, which keeps the case as it is.
        for values in itertools.product(*axes.values()):
            properties = case.properties | dict(zip(axes, values, strict=True))
            fitted_cases.append((case.model_copy(update={"properties": properties}), workload_ids))
    expansion.cases = fitted_cases
    if not fitted_cases:
        raise expansion.skips[-1].reason


def _why_it_cannot_batch(case: Case) -> InputError | None:
    if kind_of(case.device) == "NPU":
        return InputError("an NPU runs one sequence at a time.", "Use a CPU or GPU, or `ovbench run`.")
    if case.properties.get(ATTENTION) == "SDPA":
        return InputError("continuous batching needs PagedAttention, not SDPA.", "Leave out --attention.")
    return None


def fit_case_for_trace(
    prepared: PreparedCase, file: str, trace: Sequence[Arrival], users: int
) -> PreparedCase:
    """Return the case with room for `users` requests of the trace's mean length, or for its longest one.

    Raise if a request is too long for the model's context, or if a local model would not fit into memory.
    """
    case = prepared.case
    _refuse_too_long_requests(case, file, trace)
    longest = max(trace, key=_total_tokens)
    mean_input = math.ceil(fmean(arrival.input_tokens for arrival in trace))
    mean_output = math.ceil(fmean(arrival.output_tokens for arrival in trace))
    shapes = (
        Shape(batch=users, input_tokens=mean_input, new_tokens=mean_output),
        Shape(input_tokens=longest.input_tokens, new_tokens=longest.output_tokens),
    )
    if case.model.runs_in_worker:
        devices = prepared.interpreter.environment.devices
        available = available_bytes()
        fix = "Give a smaller --kv-cache-tokens."
        for shape in shapes:
            demand = Demand(shapes=(shape,), is_load_test=True)
            if error := why_memory_is_short(case, demand, devices, available, fix):
                raise error
    return replace(prepared, demand=prepared.demand.model_copy(update={"shapes": shapes}))


def _refuse_too_long_requests(case: Case, file: str, trace: Sequence[Arrival]) -> None:
    context_length = case.model.context_length
    if not context_length:
        return
    too_long = [arrival for arrival in trace if _total_tokens(arrival) > context_length]
    if not too_long:
        return
    first = too_long[0]
    fix = "Remove such lines, "
    if requests_before := trace.index(first):
        fix += f"end before the first with --requests {requests_before}, "
    fix += "or use a larger context."
    raise TooLongError(
        f"{file}, line {first.line}: the request is {first.input_tokens:,} tokens and asks for "
        f"{first.output_tokens:,} more, but {case.label} holds {context_length:,}. That rules out "
        f"{len(too_long):,} of {counted(len(trace), 'request')}.",
        fix,
    )


def _total_tokens(arrival: Arrival) -> int:
    return arrival.input_tokens + arrival.output_tokens
