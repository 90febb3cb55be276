"""One line of trials.jsonl: the raw record from which every figure is derived."""

from typing import Annotated, Literal

from pydantic import Field

from ovbench.schema.base import Frozen

Phase = Literal["warm-up", "measured"]


class Output(Frozen):
    """One generated sequence."""

    token_ids: tuple[int, ...] | None
    token_count: int
    finish_reason: Literal["stop", "length", "cancelled"]
    end_token_at: int | None = None
    """Tokens up to and including the first end token, or the one that completed a stop string."""
    text: str
    """The whole output as an application would show it, without special tokens."""
    answer: str
    """The text up to `end_token_at`."""
    tail: str | None = None
    """What was forced after the end token, with special tokens spelled out."""


class Generation(Frozen):
    kind: Literal["generation"] = "generation"
    input_tokens: int
    outputs: tuple[Output, ...]
    step_times_ms: tuple[float, ...]
    """When each step's tokens were there, counted from the start of generation."""
    step_tokens: tuple[int, ...]
    """Tokens that each step gave, over the whole batch."""
    e2e_ms: float
    tokenize_ms: float | None = None
    templated: bool = False
    stop_token_ids: tuple[int, ...] | None = None
    clock: Literal["runtime", "client"] = "runtime"
    cache: Literal["cold", "warm"] = "cold"
    streamed: bool = False


class Failure(Frozen):
    kind: Literal["failure"] = "failure"
    cause: Literal["error", "crash", "timeout"]
    stage: Literal["load", "warm-up", "generate"]
    message: str


class Memory(Frozen):
    """Of the worker process, in units of 2**20 bytes."""

    rss_before_mb: float
    rss_after_mb: float
    process_peak_rss_mb: float | None = None
    """The most that the process has held since it started."""


class Trial(Frozen):
    case_id: str
    workload_id: str
    turn: int = 1
    host_id: str
    environment_id: str
    process_id: str
    round: int = 1
    repeat: int = 1
    phase: Phase = "measured"
    started_at: str
    memory: Memory | None = None
    payload: Annotated[Generation | Failure, Field(discriminator="kind")]
