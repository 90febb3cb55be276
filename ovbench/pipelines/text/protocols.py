"""What a text backend may offer beside generating: scores, and many requests at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from ovbench.schema.backend import Demand, TurnInput
from ovbench.schema.base import Frozen
from ovbench.schema.case import Workload
from ovbench.schema.description import Description, FirstTokenTime, Forcing
from ovbench.schema.load import Cache, RequestOutcome

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


LogProbs = tuple[float | None, ...]
"""Of each scored token, in nats. None stands for a value that was not finite."""


class Span(Frozen):
    """Token ids, of which the last `scored` are to be scored. The rest, one at least, are their context."""

    ids: tuple[int, ...]
    scored: int

    @property
    def targets(self) -> tuple[int, ...]:
        return self.ids[len(self.ids) - self.scored :]


class Scorer(Protocol):
    @property
    def path(self) -> str:
        """How it gets its figures, as rows name it: echo, logits and so on."""

    def score(self, spans: Sequence[Span]) -> Sequence[LogProbs]: ...


class LogitSource(Scorer, Protocol):
    def logits(self, span: Span) -> "Iterator[NDArray[np.float32]]":
        """For each scored token the logits of the whole vocabulary, a few tokens at a time."""


@dataclass(eq=False)
class Flight:
    """A request under way, which its Submitter fills in. Times are of time.perf_counter."""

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

    def end(self, at_s: float, outcome: RequestOutcome = "completed", error: str | None = None) -> None:
        self.ended_s, self.outcome, self.error = at_s, outcome, error


@dataclass
class Gauges:
    """What a Submitter saw of itself. See LoadTest."""

    clock: Literal["runtime", "client"]
    kv_cache_use: list[tuple[float, float]] = field(default_factory=list)
    client_lags_s: list[float] = field(default_factory=list)
    forcing: Forcing = "ignore_eos"
    server_cpu_s: float | None = None


class Submitter(Protocol):
    """Serves many requests at once. It has no thread: work is done only inside `advance`."""

    spacing_s: float
    """Between the starts of a closed loop's users, so that they do not queue in the client."""

    def describe(self) -> Description: ...

    def submit(self, flight: Flight) -> None: ...

    def advance(self, wait_s: float) -> list[Flight]:
        """Work for about `wait_s` at most, and return as soon as flights have ended, with those."""

    def cancel(self, flight: Flight) -> None:
        """Give up one that has not ended. `advance` will not return it."""

    def settle(self, flights: list[Flight]) -> Gauges:
        """After a level: do what was put off so as not to be timed, and start new gauges."""


class ScoringBackend(Protocol):
    def scorer(self) -> Scorer:
        """Loads what it needs by itself, and is never part of a timing. Raises UnavailableError."""

    def logit_source(self) -> LogitSource:
        """Like `scorer`, for the figures that need the whole vocabulary."""


class BatchingBackend(Protocol):
    def submitter(self, demand: Demand) -> Submitter:
        """Stands in for `load`, where many requests are to be served at once."""
