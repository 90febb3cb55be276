"""From a Plan's workloads and cases to those that a load test can use."""

import itertools
from collections.abc import Sequence

from ovbench.backends.device_rules import ATTENTION, kind_of
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.load import KV_CACHE_TOKENS, MAX_BATCHED_TOKENS, Load
from ovbench.schema.load_plan import DEFAULT_CONCURRENCY, LoadPlan
from ovbench.schema.plan import option_name
from ovbench.schema.text import counted
from ovbench.workflows.outline import Outline, Skip

# An open loop has no highest concurrency to size the KV cache for.
OPEN_LOOP_CACHE_REQUESTS = 64


def first_turns(workloads: Sequence[Workload]) -> tuple[list[Workload], list[Finding]]:
    cut = [
        each.model_copy(update={"prompt": each.prompt.model_copy(update={"turns": each.prompt.turns[:1]})})
        for each in workloads
    ]
    conversations = {each.prompt.id for each in workloads if each.is_conversation}
    note = Finding(
        code="setting-changed",
        severity="info",
        message=f"Of {counted(len(conversations), 'conversation')}, only the first turn is sent.",
        evidence={"key": "turns", "used": 1},
        remedy="To send a later turn, write the earlier ones with their answers as the prompt's messages.",
    )
    return cut, [note] if conversations else []


def left_out_levels(load_plan: LoadPlan) -> list[Finding]:
    if load_plan.rate or load_plan.concurrency or load_plan.users == DEFAULT_CONCURRENCY:
        return []
    left_out = " or ".join(map(str, DEFAULT_CONCURRENCY[len(load_plan.users) :]))
    note = Finding(
        code="setting-changed",
        severity="info",
        message=f"--requests {load_plan.requests} cannot keep {left_out} users busy, so the default levels "
        f"end at {counted(load_plan.users[-1], 'user')}.",
        evidence={"key": "concurrency", "used": list(load_plan.users)},
        remedy="Raise --requests, or leave it out.",
    )
    return [note]


def mixes_of(workloads: Sequence[Workload]) -> list[tuple[str, ...]]:
    """The written prompts are mixed. Lengths and modes are swept, as everywhere."""
    mixes: dict[object, list[str]] = {}
    for each in workloads:
        mixes.setdefault((each.input_tokens, each.depth, each.max_new_tokens, each.mode), []).append(each.id)
    return [tuple(ids) for ids in mixes.values()]


def most_users(loads: Sequence[Load], load_plan: LoadPlan) -> int:
    """The requests that there is to be room for at once."""
    usual = None if load_plan.kv_cache_tokens else OPEN_LOOP_CACHE_REQUESTS
    return max(
        load.concurrency or min(filter(None, (load.requests, load.max_in_flight, usual))) for load in loads
    )


def fit_cases_for_load(outline: Outline, load_plan: LoadPlan) -> None:
    """Leaves out what cannot batch, and multiplies the rest by the scheduler's axes."""
    axes = {
        key: values for key in (KV_CACHE_TOKENS, MAX_BATCHED_TOKENS) if (values := getattr(load_plan, key))
    }
    if axes and all(case.model.format == "server" for case, _ in outline.cases):
        raise InputError(
            f"{option_name(next(iter(axes)))} is for a local model.",
            "A server takes that when it is started.",
        )
    cases, outline.cases = outline.cases, []
    for case, workload_ids in cases:
        if reason := _why_it_cannot_batch(case):
            outline.skips.append(Skip(case, None, reason))
            continue
        own = {} if case.model.format == "server" else axes
        for values in itertools.product(*own.values()):
            properties = case.properties | dict(zip(own, values, strict=True))
            outline.cases.append((case.model_copy(update={"properties": properties}), workload_ids))
    if not outline.cases:
        raise outline.skips[-1].reason


def _why_it_cannot_batch(case: Case) -> InputError | None:
    if kind_of(case.device) == "NPU":
        return InputError("an NPU runs one sequence at a time.", "Use a CPU or GPU, or `ovbench run`.")
    if case.properties.get(ATTENTION) == "SDPA":
        return InputError("continuous batching needs PagedAttention, not SDPA.", "Leave out --attention.")
    return None
