"""What a text backend may offer beside generating: scoring given tokens, and serving many requests at once.

The quality evaluations use a `Scorer`. A load test uses a `Submitter`, and calls a request a `Flight`. A
"level" is one stretch of a load test, with one number of users or one rate of requests.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from ovbench.pipelines.text.thought import PROMPT_END_TOKENS
from ovbench.schema.backend import Demand, TurnInput
from ovbench.schema.base import Frozen
from ovbench.schema.case import Workload
from ovbench.schema.description import Description, FirstTokenTime, Forcing
from ovbench.schema.load import Cache, RequestOutcome

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


LogProbs = tuple[float | None, ...]
"""The log-probability of each scored token, in nats. None stands for a value that was not finite."""


class Span(Frozen):
    """Token ids, of which the last `scored` are to be scored. The rest, one at least, are their context."""

    ids: tuple[int, ...]
    scored: int

    @property
    def targets(self) -> tuple[int, ...]:
        """The ids that are to be scored."""
        return self.ids[len(self.ids) - self.scored :]


class Scorer(Protocol):
    """Gives the log-probabilities that a model assigns to given tokens."""

    @property
    def path(self) -> str:
        """The method by which it scores, as rows name it: "echo", "logits" and so on."""

    def score(self, spans: Sequence[Span]) -> Sequence[LogProbs]:
        """Return the log-probabilities of each span's targets."""


class LogitSource(Scorer, Protocol):
    """A scorer that also gives the logits of the whole vocabulary."""

    def logits(self, span: Span) -> "Iterator[NDArray[np.float32]]":
        """Yield a row of logits for each scored token, in arrays of a few rows."""


@dataclass(eq=False)
class Flight:
    """A request under way, which its Submitter fills in. Times in seconds are of `time.perf_counter`.

    It is stored as a `Request` of schema/load.py, which explains the fields.
    """

    workload: Workload
    prepared: TurnInput
    sent_s: float | None = None
    connect_ms: float | None = None
    ended_s: float | None = None
    outcome: RequestOutcome = "completed"
    error: str | None = None
    step_times_s: list[float] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None
    first_step_tokens: int | None = None
    counts_estimated: bool = False
    steps_estimated: bool = False
    first_token_time: FirstTokenTime = None
    cache: Cache = None
    prompt_prefix: str | None = None
    token_ids: list[int] | None = None
    end_token_at: int | None = None
    answer: str = ""
    cut_for_repeating: bool = False
    thought: str = ""
    thinking_tokens: int | None = None
    thinking_estimated: bool = False
    hidden_tokens: int = 0
    answered_s: float | None = None
    tokens_through_step: list[int] = field(default_factory=list)
    """How many tokens a local model had given after each step. It is not stored."""
    prompt_end_ids: tuple[int, ...] = field(init=False)
    """They show whether the prompt opens a thought, after `prepared` has been let go. They are not stored."""

    def __post_init__(self) -> None:
        self.prompt_end_ids = self.prepared.token_ids[-PROMPT_END_TOKENS:]

    def end(self, at_s: float, outcome: RequestOutcome = "completed", error: str | None = None) -> None:
        """Record when and how the request ended."""
        self.ended_s = at_s
        self.outcome = outcome
        self.error = error


@dataclass
class Gauges:
    """What a Submitter measured of itself during one level of a load test. It is stored in `LoadTest`."""

    clock: Literal["runtime", "client"]
    """Where the steps were timed: beside the runtime, or in the client of a server."""
    kv_cache_use: list[tuple[float, float]] = field(default_factory=list)
    """Pairs of a time and the share of the KV cache that was in use up to it."""
    client_lags_s: list[float] = field(default_factory=list)
    """Samples of how long the load generator itself kept a token or a request waiting."""
    forcing: Forcing = "ignore_eos"
    """How an output is forced to a fixed length."""
    server_cpu_s: float | None = None
    """The processor time that a server on this machine used."""


class Submitter(Protocol):
    """Serves many requests at once. It has no thread: work is done only inside `advance`."""

    spacing_s: float
    """The time between the starts of a closed loop's users, so that they do not queue in the client."""

    def describe(self) -> Description: ...

    def submit(self, flight: Flight) -> None:
        """Take on a request, without waiting for its answer."""

    def advance(self, wait_s: float) -> list[Flight]:
        """Work for about `wait_s` at most. Return as soon as flights have ended, and return those."""

    def cancel(self, flight: Flight) -> None:
        """Give up a flight that has not ended. `advance` will not return it."""

    def settle(self, flights: list[Flight]) -> Gauges:
        """Finish a level of load: do the work that was put off so as not to be timed.

        Return the level's gauges, and start new ones.
        """


class ScoringBackend(Protocol):
    def scorer(self) -> Scorer:
        """Return a scorer, or raise UnavailableError. It loads what it needs itself, and is never timed."""

    def logit_source(self) -> LogitSource:
        """Do as `scorer` does, for the figures that need the whole vocabulary."""


class BatchingBackend(Protocol):
    def submitter(self, demand: Demand) -> Submitter:
        """Load the model to serve many requests at once. This is called in place of `load`."""
