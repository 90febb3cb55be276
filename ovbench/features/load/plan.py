"""The options that only `ovbench load` has, and the levels that follow from them.

A level, stored as a `Load`, is one amount of load. In a closed loop that is a number of users, who each ask
again once they have their answer. In an open loop, requests arrive at a rate or as a trace has them.
A mix is the workloads that a level's requests take in turn. An SLO is the user's limits on latency.
"""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ovbench.analysis.findings import SETTING_CHANGED
from ovbench.schema.base import Frozen
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.input_limits import MAX_DAYS, MAX_REQUESTS, MAX_SEQUENCES
from ovbench.schema.load import Arrival, Load, Slo
from ovbench.schema.plan import Count, Name, Seconds, Several, Share, Swept, Tokens
from ovbench.schema.text import counted

DEFAULT_CONCURRENCY = (1, 4, 16)
DEFAULT_MAX_IN_FLIGHT = 512
# An open loop has no fixed number of users, so by default the KV cache is sized for this many requests.
OPEN_LOOP_CACHE_REQUESTS = 64
_FEWEST_DEFAULT_REQUESTS = 20
_DEFAULT_REQUESTS_PER_USER = 4
_DEFAULT_ARRIVALS = 50
_MS_PER_DAY = 86_400_000
_SLO_LIMIT = re.compile(
    r"(?P<latency>ttft|first[_-]answer|tpot|e2e)(?:[_-]ms)?"
    r"(?:<=|[=:<])(?P<number>\d+(?:\.\d+)?)(?P<unit>ms|s)?"
)
InFlight = Annotated[Count, Field(le=MAX_SEQUENCES)]


def _parse_slo_limit(text: object) -> tuple[str, float]:
    """Turn a limit such as "e2e=2s" into a field of `Slo` and its value: ("e2e_ms", 2000.0)."""
    match = _SLO_LIMIT.fullmatch(str(text).replace(" ", "").lower())
    if not match or float(match["number"]) == 0:
        raise ValueError(
            "should name ttft, first_answer, tpot or e2e with a time above zero, such as ttft=500ms or e2e=2s"
        )
    limit_ms = float(match["number"])
    if match["unit"] == "s":
        limit_ms *= 1000
    latency = match["latency"].replace("-", "_")
    return f"{latency}_ms", limit_ms


class LoadPlan(Frozen):
    """What a load test is asked for beside its Plan. Each field has the name of its command-line option."""

    concurrency: Swept[InFlight] = ()
    rate: Swept[Annotated[float, Field(ge=0.001, le=100_000)]] = ()
    trace: Name | None = None
    speed: Swept[Annotated[float, Field(ge=0.001, le=100_000)]] = ()
    requests: Annotated[Count, Field(le=MAX_REQUESTS)] | None = None
    duration: Seconds | None = None
    max_in_flight: InFlight | None = None
    slo: Several[Annotated[tuple[str, float], BeforeValidator(_parse_slo_limit)]] = ()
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
        users = max(self.concurrency, default=0)
        if self.requests and self.requests < users:
            raise ValueError(
                f"--requests {self.requests} cannot keep {users} users busy.\n"
                f"It counts for a whole level: give {users} at least, and better {4 * users}."
            )
        if self.duration and not self.requests:
            for rate in self.rate:
                count = round(rate * self.duration)
                if not 1 <= count <= MAX_REQUESTS:
                    raise ValueError(
                        f"--rate {rate:g} for {self.duration:g} s makes {count:,} requests, and a level "
                        f"takes 1 to {MAX_REQUESTS:,}.\nChange --rate or --duration."
                    )
        return self

    @property
    def user_counts(self) -> tuple[int, ...]:
        """The levels of a closed loop: those given, or the default ones that --requests can keep busy."""
        if self.concurrency:
            return tuple(sorted(self.concurrency))
        if self.requests:
            return tuple(users for users in DEFAULT_CONCURRENCY if users <= self.requests)
        return DEFAULT_CONCURRENCY

    def levels(
        self, workload_ids: tuple[str, ...], timeout_s: float, seed: int, trace: Sequence[Arrival] = ()
    ) -> list[Load]:
        """Make the levels for one mix of workloads, from the lightest to the heaviest."""
        common = Load(
            workload_ids=workload_ids,
            duration_s=self.duration,
            timeout_s=timeout_s,
            seed=seed,
            slo=self._build_slo(),
        )
        if trace:
            speeds = sorted(self.speed or (1.0,))
            return [self._trace_level(common, trace, speed) for speed in speeds]
        if self.rate:
            return [self._rate_level(common, rate) for rate in sorted(self.rate)]
        return [self._closed_loop_level(common, users) for users in self.user_counts]

    def _build_slo(self) -> Slo | None:
        if not self.slo:
            return None
        fields = dict(self.slo)
        if self.attainment == "100%":
            fields["attainment"] = 1.0
        elif self.attainment:
            fields["attainment"] = self.attainment
        return Slo.model_validate(fields)

    def _closed_loop_level(self, common: Load, users: int) -> Load:
        default_requests = max(_FEWEST_DEFAULT_REQUESTS, _DEFAULT_REQUESTS_PER_USER * users)
        changes = {"requests": self._request_limit(default_requests), "concurrency": users}
        return common.model_copy(update=changes)

    def _rate_level(self, common: Load, rate: float) -> Load:
        changes = {
            "requests": self._request_limit(_DEFAULT_ARRIVALS),
            "rate": rate,
            "max_in_flight": self.max_in_flight or DEFAULT_MAX_IN_FLIGHT,
        }
        return common.model_copy(update=changes)

    def _trace_level(self, common: Load, trace: Sequence[Arrival], speed: float) -> Load:
        """Make a level of the trace's first requests, as many as --requests and --duration allow."""
        end_ms = 1000 * speed * (self.duration or math.inf)
        arrivals = tuple(arrival for arrival in trace[: self.requests] if arrival.at_ms < end_ms)
        last = arrivals[-1]
        if len(arrivals) > MAX_REQUESTS or last.at_ms / speed > MAX_DAYS * _MS_PER_DAY:
            raise InputError(
                f"{self.trace}, line {last.line}: a level ends at {MAX_REQUESTS:,} requests or "
                f"{MAX_DAYS} days, and this one comes later.",
                "Check the timestamps, or take the trace's start with --requests or --duration.",
            )
        changes = {
            "speed": speed,
            "trace": arrivals,
            "requests": len(arrivals),
            "max_in_flight": self.max_in_flight or DEFAULT_MAX_IN_FLIGHT,
        }
        return common.model_copy(update=changes)

    def _request_limit(self, default: int) -> int | None:
        """Return how many requests a level sends at most, or None if only --duration ends it."""
        if self.requests:
            return self.requests
        if self.duration:
            return None
        return default


def left_out_levels(load_plan: LoadPlan) -> list[Finding]:
    """Return a finding if --requests is too low for some of the default levels, and else none."""
    uses_defaults = not (load_plan.rate or load_plan.trace or load_plan.concurrency)
    kept = load_plan.user_counts
    if not uses_defaults or kept == DEFAULT_CONCURRENCY:
        return []
    left_out = " or ".join(str(users) for users in DEFAULT_CONCURRENCY if users not in kept)
    note = SETTING_CHANGED.with_severity("info").finding(
        f"--requests {load_plan.requests} cannot keep {left_out} users busy, so the default levels "
        f"end at {counted(kept[-1], 'user')}.",
        "Raise --requests, or leave it out.",
        key="concurrency",
        used=list(kept),
    )
    return [note]


def most_users(loads: Sequence[Load], load_plan: LoadPlan) -> int:
    """Return how many requests at once the model needs room for, over all the levels."""
    return max(_most_at_once(load, load_plan) for load in loads)


def _most_at_once(load: Load, load_plan: LoadPlan) -> int:
    """Return a closed loop's users, or the tightest limit on an open loop's requests in flight."""
    if load.concurrency:
        return load.concurrency
    limits = [limit for limit in (load.requests, load.max_in_flight) if limit]
    if not load_plan.kv_cache_tokens:
        limits.append(OPEN_LOOP_CACHE_REQUESTS)
    return min(limits)
