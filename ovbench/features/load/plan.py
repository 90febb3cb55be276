"""What `load` is asked for beside its Plan, and the levels, prompts and cases that follow from it."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ovbench.analysis.findings import SETTING_CHANGED
from ovbench.devices import ATTENTION, kind_of
from ovbench.host.memory import available_bytes
from ovbench.pipelines.text.rules import why_memory_is_short
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.runner.expand import Expansion, Skip
from ovbench.runner.session import PreparedCase
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.base import Frozen, content_id
from ovbench.schema.case import Case, Prompt, Workload
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.finding import Finding
from ovbench.schema.input_limits import MAX_DAYS, MAX_REQUESTS, MAX_SEQUENCES
from ovbench.schema.load import KV_CACHE_TOKENS, MAX_BATCHED_TOKENS, Arrival, Load, Slo
from ovbench.schema.options import option_name
from ovbench.schema.plan import Count, Name, Plan, Seconds, Several, Share, Swept, Tokens
from ovbench.schema.text import counted

DEFAULT_CONCURRENCY = (1, 4, 16)
DEFAULT_MAX_IN_FLIGHT = 512
_FEWEST_DEFAULT_REQUESTS = 20
_DEFAULT_REQUESTS_PER_USER = 4
_DEFAULT_ARRIVALS = 50
_LIMIT = re.compile(r"(ttft|tpot|e2e)(?:[_-]ms)?(?:<=|[=:<])(\d+(?:\.\d+)?)(ms|s)?")
InFlight = Annotated[Count, Field(le=MAX_SEQUENCES)]
# An open loop has no highest concurrency to size the KV cache for.
OPEN_LOOP_CACHE_REQUESTS = 64
_NOT_WITH_A_TRACE = {
    "a trace gives each request its lengths, and its text is made up": (
        *("prompt", "prompts", "prompt_field", "sample", "input_tokens", "depth", "max_new_tokens"),
        *("system", "chat_template", "template_var", "stop_token", "stop_string", "json_schema"),
    ),
    "the gain from guessing tokens depends on the text, and a trace has none": (
        "draft_model",
        "prompt_lookup",
    ),
}


def _limit(text: object) -> tuple[str, float]:
    found = _LIMIT.fullmatch(str(text).replace(" ", "").lower())
    if not found or not float(found[2]):
        raise ValueError("should name ttft, tpot or e2e with a time above zero, such as ttft=500ms or e2e=2s")
    return f"{found[1]}_ms", float(found[2]) * (1000 if found[3] == "s" else 1)


class LoadPlan(Frozen):
    """A field has the name of its command-line option."""

    concurrency: Swept[InFlight] = ()
    rate: Swept[Annotated[float, Field(ge=0.001, le=100_000)]] = ()
    trace: Name | None = None
    speed: Swept[Annotated[float, Field(ge=0.001, le=100_000)]] = ()
    requests: Annotated[Count, Field(le=MAX_REQUESTS)] | None = None
    duration: Seconds | None = None
    max_in_flight: InFlight | None = None
    slo: Several[Annotated[tuple[str, float], BeforeValidator(_limit)]] = ()
    attainment: Share | Literal["100%"] | None = None
    kv_cache_tokens: Swept[Tokens] = ()
    max_batched_tokens: Swept[Tokens] = ()

    @model_validator(mode="after")
    def _refuse_two_loops(self) -> Self:
        if self.concurrency and self.rate:
            raise ValueError("--concurrency is a closed loop, and --rate an open one.\nGive one of them.")
        if self.trace and (self.concurrency or self.rate):
            other = "--rate" if self.rate else "--concurrency"
            raise ValueError(f"a trace has its own arrival times.\nLeave out {other}. --speed scales them.")
        if self.speed and not self.trace:
            raise ValueError("--speed scales the times of a trace.\nAdd --trace FILE, or leave it out.")
        if self.max_in_flight and not (self.rate or self.trace):
            raise ValueError("--max-in-flight limits an open loop.\nAdd --rate or --trace, or leave it out.")
        return self

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.attainment and not self.slo:
            raise ValueError("--attainment is the share of requests within --slo.\nAdd --slo ttft=500ms.")
        if len(dict(self.slo)) < len(self.slo):
            raise ValueError("--slo gives one figure two limits.\nKeep one of them.")
        if self.concurrency and self.requests and self.requests < (users := max(self.concurrency)):
            raise ValueError(
                f"--requests {self.requests} cannot keep {users} users busy.\n"
                f"It counts for a whole level: give {users} at least, and better {4 * users}."
            )
        if self.rate and self.duration and not self.requests:
            for rate in self.rate:
                if not 1 <= (count := round(rate * self.duration)) <= MAX_REQUESTS:
                    raise ValueError(
                        f"--rate {rate:g} for {self.duration:g} s makes {count:,} requests, and a level "
                        f"takes 1 to {MAX_REQUESTS:,}.\nChange --rate or --duration."
                    )
        return self

    @property
    def users(self) -> tuple[int, ...]:
        """The levels of a closed loop. Of the default ones, those that the requests can keep busy."""
        feasible = [users for users in DEFAULT_CONCURRENCY if users <= (self.requests or users)]
        return tuple(sorted(self.concurrency or feasible))

    def levels(
        self, workload_ids: tuple[str, ...], timeout_s: float, seed: int, trace: Sequence[Arrival] = ()
    ) -> list[Load]:
        """From the lightest to the heaviest."""
        share = {"attainment": 1.0 if self.attainment == "100%" else self.attainment}
        slo = Slo.model_validate(dict(self.slo) | (share if self.attainment else {})) if self.slo else None
        shared = Load(
            workload_ids=workload_ids, duration_s=self.duration, timeout_s=timeout_s, seed=seed, slo=slo
        )

        def level(default_requests: int, **loop: float) -> Load:
            requests = self.requests or (None if self.duration else default_requests)
            return shared.model_copy(update={"requests": requests, **loop})

        most = self.max_in_flight or DEFAULT_MAX_IN_FLIGHT
        if trace:
            return [
                shared.model_copy(
                    update={"speed": speed, "trace": sent, "requests": len(sent), "max_in_flight": most}
                )
                for speed in sorted(self.speed or (1.0,))
                for sent in [self._start_of(trace, speed)]
            ]
        if self.rate:
            return [level(_DEFAULT_ARRIVALS, rate=rate, max_in_flight=most) for rate in sorted(self.rate)]
        return [
            level(max(_FEWEST_DEFAULT_REQUESTS, _DEFAULT_REQUESTS_PER_USER * users), concurrency=users)
            for users in self.users
        ]

    def _start_of(self, trace: Sequence[Arrival], speed: float) -> tuple[Arrival, ...]:
        end_ms = 1000 * speed * (self.duration or math.inf)
        sent = tuple(each for each in trace[: self.requests] if each.at_ms < end_ms)
        if len(sent) > MAX_REQUESTS or sent[-1].at_ms / speed > MAX_DAYS * 86_400_000:
            raise InputError(
                f"{self.trace}, line {sent[-1].line}: a level ends at {MAX_REQUESTS:,} requests or "
                f"{MAX_DAYS} days, and this one comes later.",
                "Check the timestamps, or take the trace's start with --requests or --duration.",
            )
        return sent


def load_workloads(plan: Plan) -> list[Workload]:
    """Expand the prompts as `run` does. Without --mode, keep one mode, since the prompts share a level.

    That is `fixed`, unless `run` would measure a prompt only in `eos`, as it does under a schema.
    """
    workloads = expand_workloads(plan)
    if "mode" in plan.model_fields_set:
        return workloads
    fixed = [workload for workload in workloads if workload.mode == "fixed"]
    eos = [workload for workload in workloads if workload.mode == "eos"]
    return fixed if len(fixed) >= len(eos) else eos


def trace_workload(plan: Plan, file: str, trace: Sequence[Arrival]) -> Workload:
    """What the requests have in common: the settings, and as `filler` the text that they are made of."""
    for reason, keys in _NOT_WITH_A_TRACE.items():
        if given := [key for key in keys if key in plan.model_fields_set]:
            raise InputError(f"{reason}.", f"Leave out {option_name(given[0])}, or --trace.")
    if "mode" in plan.model_fields_set and plan.mode != "fixed":
        raise InputError("a trace fixes the length of each answer.", "Leave out --mode, or --trace.")
    (made_up,) = load_workloads(plan.model_copy(update={"input_tokens": (1,), "raw": True}))
    # By its content, so that two traces of one name never share a curve.
    prompt = Prompt(id=Path(file).name, turns=(content_id(*trace),))
    own = {"prompt": prompt, "filler": made_up.prompt.turns[0], "input_tokens": None, "max_new_tokens": 1}
    return made_up.model_copy(update=own)


def fit_case_for_trace(
    prepared: PreparedCase, file: str, trace: Sequence[Arrival], users: int
) -> PreparedCase:
    """Refuses a request that is too long, and makes room for `users` of mean length, or for the longest."""
    case, room = prepared.case, prepared.case.model.context_length or math.inf
    if over := [each for each in trace if each.input_tokens + each.output_tokens > room]:
        first, before = over[0], trace.index(over[0])
        raise TooLongError(
            f"{file}, line {first.line}: the request is {first.input_tokens:,} tokens and asks for "
            f"{first.output_tokens:,} more, but {case.label} holds {room:,}. That rules out {len(over):,} of "
            f"{counted(len(trace), 'request')}.",
            "Remove such lines, "
            + f"end before the first with --requests {before}, " * bool(before)
            + "or use a larger context.",
        )
    longest = max(trace, key=lambda each: each.input_tokens + each.output_tokens)
    mean_input = math.ceil(fmean(each.input_tokens for each in trace))
    mean_output = math.ceil(fmean(each.output_tokens for each in trace))
    shapes = (
        Shape(batch=users, input_tokens=mean_input, new_tokens=mean_output),
        Shape(input_tokens=longest.input_tokens, new_tokens=longest.output_tokens),
    )
    devices, available = prepared.interpreter.environment.devices, available_bytes()
    for shape in shapes if case.model.runs_in_worker else ():
        fix = "Give a smaller --kv-cache-tokens."
        if short := why_memory_is_short(case, Demand(shapes=(shape,)), devices, available, fix):
            raise short
    return replace(prepared, demand=prepared.demand.model_copy(update={"shapes": shapes}))


def first_turns(workloads: Sequence[Workload]) -> tuple[list[Workload], list[Finding]]:
    cut = [
        each.model_copy(update={"prompt": each.prompt.model_copy(update={"turns": each.prompt.turns[:1]})})
        for each in workloads
    ]
    conversations = {each.prompt.id for each in workloads if each.is_conversation}
    note = SETTING_CHANGED.at("info").finding(
        f"Of {counted(len(conversations), 'conversation')}, only the first turn is sent.",
        "To send a later turn, write the earlier ones with their answers as the prompt's messages.",
        key="turns",
        used=1,
    )
    return cut, [note] if conversations else []


def left_out_levels(load_plan: LoadPlan) -> list[Finding]:
    if load_plan.rate or load_plan.trace or load_plan.concurrency or load_plan.users == DEFAULT_CONCURRENCY:
        return []
    left_out = " or ".join(map(str, DEFAULT_CONCURRENCY[len(load_plan.users) :]))
    note = SETTING_CHANGED.at("info").finding(
        f"--requests {load_plan.requests} cannot keep {left_out} users busy, so the default levels "
        f"end at {counted(load_plan.users[-1], 'user')}.",
        "Raise --requests, or leave it out.",
        key="concurrency",
        used=list(load_plan.users),
    )
    return [note]


def mixes_of(workloads: Sequence[Workload]) -> list[tuple[str, ...]]:
    """The written prompts are mixed, each with its own length. Given lengths and modes are swept."""
    prompt_ids = {each.prompt.id for each in workloads}
    sweeps_length = len({(each.prompt.id, each.max_new_tokens) for each in workloads}) > len(prompt_ids)
    mixes: dict[object, list[str]] = {}
    for each in workloads:
        length = each.max_new_tokens if sweeps_length else None
        mixes.setdefault((each.input_tokens, each.depth, length, each.mode), []).append(each.id)
    return [tuple(ids) for ids in mixes.values()]


def most_users(loads: Sequence[Load], load_plan: LoadPlan) -> int:
    """The requests that there is to be room for at once."""
    usual = None if load_plan.kv_cache_tokens else OPEN_LOOP_CACHE_REQUESTS
    return max(
        load.concurrency or min(filter(None, (load.requests, load.max_in_flight, usual))) for load in loads
    )


def fit_cases_for_load(expansion: Expansion, load_plan: LoadPlan) -> None:
    """Leaves out what cannot batch, and multiplies the rest by the scheduler's axes."""
    axes = {
        key: values for key in (KV_CACHE_TOKENS, MAX_BATCHED_TOKENS) if (values := getattr(load_plan, key))
    }
    if axes and not any(case.model.runs_in_worker for case, _ in expansion.cases):
        raise InputError(
            f"{option_name(next(iter(axes)))} is for a local model.",
            "A server takes that when it is started.",
        )
    cases, expansion.cases = expansion.cases, []
    for case, workload_ids in cases:
        if reason := _why_it_cannot_batch(case):
            expansion.skips.append(Skip(case, None, reason))
            continue
        case_axes = axes if case.model.runs_in_worker else {}
        for values in itertools.product(*case_axes.values()):
            properties = case.properties | dict(zip(case_axes, values, strict=True))
            expansion.cases.append((case.model_copy(update={"properties": properties}), workload_ids))
    if not expansion.cases:
        raise expansion.skips[-1].reason


def _why_it_cannot_batch(case: Case) -> InputError | None:
    if kind_of(case.device) == "NPU":
        return InputError("an NPU runs one sequence at a time.", "Use a CPU or GPU, or `ovbench run`.")
    if case.properties.get(ATTENTION) == "SDPA":
        return InputError("continuous batching needs PagedAttention, not SDPA.", "Leave out --attention.")
    return None
