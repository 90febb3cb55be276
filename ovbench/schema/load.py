"""The stored types of a load test, in which a model gets many requests at once.

A test has one or more "levels" of load. `Load` is what one level asks, and `LoadTest` is what became of each
request. A "trace" is a recorded log of requests, which is played again. In place of a prompt's text, it may
have "hash ids", one for each block of tokens, which show what prompts had in common.

In a closed loop, each user sends a request once the last is answered. In an open loop, requests arrive on
a schedule, however many are unanswered.
"""

from typing import Literal

from ovbench.schema.base import Frozen, content_id
from ovbench.schema.description import FirstTokenTime, Forcing

RequestOutcome = Literal["completed", "dropped", "failed", "timeout"]
"""A dropped request was turned away for lack of room, which is no fault. A timeout counts as failed."""
Cache = Literal["cold", "warm"] | None
"""Whether the prompt could come from a prefix cache. None where a server neither lets us decide nor tells."""
# Among a Case's properties, these are for GenAI's scheduler and not for the device.
KV_CACHE_TOKENS = "kv_cache_tokens"
MAX_BATCHED_TOKENS = "max_batched_tokens"
BLOCK_TOKENS = 512
"""The number of tokens that one of a trace's hash ids stands for, unless its Arrival says otherwise."""


class Slo(Frozen):
    """A service level objective. A request is good if it completes within every limit that is set."""

    ttft_ms: float | None = None
    first_answer_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    attainment: float = 0.99
    """The share of a level's requests that must be good."""

    @property
    def limits_ms(self) -> dict[str, float]:
        """The limits that are set, by their keys."""
        return self.model_dump(exclude={"attainment"}, exclude_none=True)


class Arrival(Frozen):
    """One request of a trace."""

    line: int
    """Its line in the trace's file."""
    at_ms: float
    """The time since the trace's first request, at the speed at which it was recorded."""
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """The input's hash ids, renumbered from 0. Any tokens after these blocks are unique to the request."""
    block_tokens: int = BLOCK_TOKENS
    """How many tokens each of `blocks` stands for."""


class Load(Frozen):
    """One level: a closed loop of `concurrency` users, or an open one at a `rate` or a trace's `speed`."""

    workload_ids: tuple[str, ...]
    """Keys of the record's `workloads`. The requests take them in turn."""
    concurrency: int | None = None
    rate: float | None = None
    requests: int | None = None
    duration_s: float | None = None
    """Sending ends after `requests` or this time, whichever comes first. What was sent is waited for."""
    max_in_flight: int | None = None
    """In an open loop, an arrival that finds this many requests unanswered is dropped."""
    timeout_s: float = 600.0
    seed: int = 0
    slo: Slo | None = None
    speed: float | None = None
    """How many times as fast as it was recorded the trace is played."""
    trace: tuple[Arrival, ...] = ()
    """The level's requests, in order. Its one workload then gives only their settings."""

    @property
    def id(self) -> str:
        return content_id(self)


class Request(Frozen):
    """What became of one request. Its times are counted from the start of the level."""

    workload: int = 0
    """Its index in the Load's `workload_ids`."""
    outcome: RequestOutcome
    error: str | None = None
    due_ms: float
    """The scheduled arrival. In a closed loop, when its user was free to ask."""
    sent_ms: float | None
    """When sending began, which is after connecting. None if it was never sent."""
    connect_ms: float | None = None
    """How long connecting took."""
    ended_ms: float
    step_times_ms: tuple[float, ...] = ()
    """When each of the runtime's steps, or each of a server's chunks, brought tokens."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    first_step_tokens: int | None = None
    counts_estimated: bool = False
    """Whether the server sent no token counts, or ones that cover only part of the stream."""
    steps_estimated: bool = False
    """Whether the server's chunks were not one token each."""
    first_token_time: FirstTokenTime = None
    cache: Cache = None
    prompt_prefix: str | None = None
    """What was put before the prompt, so that the server's cache did not hold it."""
    token_ids: tuple[int, ...] | None = None
    end_token_at: int | None = None
    """The number of tokens up to and including the first end token."""
    answer: str = ""
    """The text after any thought, up to `end_token_at` where that is known."""
    cut_for_repeating: bool = False
    """Whether the server ended it because one token kept repeating."""
    thought: str = ""
    thinking_tokens: int | None = None
    """The tokens before the answer's first, as in `Output`. It is None in formats 1 and 2."""
    thinking_estimated: bool = False
    hidden_tokens: int = 0
    """The tokens that a server wrote before its first chunk, and never sent. No step holds them."""
    answered_ms: float | None = None
    """When the answer began, if there was thought before it or the first token is unseen."""

    @property
    def is_only_thought(self) -> bool:
        """Whether the model thought, and never came to an answer."""
        return bool(self.thinking_tokens) and self.answered_ms is None


class LoadTest(Frozen):
    """The payload of the trial that ran one level of load."""

    kind: Literal["load-test"] = "load-test"
    requests: tuple[Request, ...]
    wall_ms: float
    """The time until the last request ended, and in an open loop at least the span of the schedule."""
    clock: Literal["runtime", "client"] = "runtime"
    kv_cache_use: tuple[tuple[float, float], ...] = ()
    """Pairs of a time and the share of the cache that was in use up to it."""
    client_lags_ms: tuple[float, ...] = ()
    """Samples of how long the load generator itself kept a token or a request waiting."""
    length_forced_by: Forcing | None = None
    max_new_tokens: tuple[int, ...] = ()
    """The limit of each workload that was sent. It may have been raised, for a model that thinks."""
    server_cpu_s: float | None = None
    """The CPU time that a server on this machine used meanwhile, where its processes can be seen."""
