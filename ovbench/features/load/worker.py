"""The load generator, which runs in the worker: when each request is due, and the loop that sends them.

A level, stored as a `Load`, is one amount of load. In a closed loop, a number of users each ask again once
they have their answer. In an open loop, requests arrive on a schedule. A `Flight` is a request under way, and
a `Submitter` hands flights to a local model or to a server.
"""

import contextlib
import gc
import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from typing import cast

from ovbench.features.load.replay import Replay
from ovbench.pipelines.text.protocols import BatchingBackend, Flight, Submitter
from ovbench.schema.backend import Demand, Tokenizing, TurnInput
from ovbench.schema.case import Workload
from ovbench.schema.description import Description
from ovbench.schema.input_limits import MAX_REQUESTS
from ovbench.schema.load import Load, LoadTest, Request
from ovbench.schema.trial import Process
from ovbench.worker.calls import Watched, WorkerState

Mix = Sequence[tuple[Workload, TurnInput]]
"""The workloads that a level's requests take in turn, each with its prepared prompt."""
PROGRESS_INTERVAL_S = 1.0
# Without this pause, a closed loop would hammer a server that refuses at once.
PAUSE_AFTER_REFUSAL_S = 0.1
# This replaces the prompt of a flight that has ended, since a long trace's prompts add up to gigabytes.
_NO_PROMPT = TurnInput(token_ids=(), templated=False)


class LoadTested(Watched):
    """The result of a level, with what was watched around it, such as memory and CPU use."""

    payload: LoadTest


def load_for_many(state: WorkerState, demand: Demand) -> Process:
    """Load the model to serve many requests at once, and keep its submitter for `apply_load`."""

    def start() -> Description:
        submitter = cast(BatchingBackend, state.backend).submitter(demand)
        state.kept["submitter"] = submitter
        return submitter.describe()

    return state.watch_loading(start)


def apply_load(state: WorkerState, load: Load, mix: Mix) -> LoadTested:
    """Run one level. Meanwhile, send the parent the share that is done, as text."""
    requests: Mix | Replay = mix
    if load.trace:
        tokenizer = cast(Tokenizing, state.backend)
        workload, sample = mix[0]
        requests = Replay(load.trace, workload, sample, tokenizer, earlier=state.kept.get("replay"))
        state.kept["replay"] = requests
    generator = LoadGenerator(state.kept["submitter"], load, requests, lambda share: state.sink(str(share)))
    _, watched = state.watch(generator.run)
    return LoadTested(payload=generator.result(), **watched)


def arrivals_s(load: Load) -> tuple[list[float], float]:
    """Return the sorted times at which an open loop's requests are due, and the span that they fill.

    Given their number, Poisson arrivals are uniform over the span. Drawn so, the mean rate is the one that
    was asked for; twenty exponential gaps would miss it by a fifth.
    """
    if load.speed:
        times_s = [arrival.at_ms / 1000 / load.speed for arrival in load.trace]
        return times_s, times_s[-1]
    assert load.rate
    most_in_time = MAX_REQUESTS
    if load.duration_s:
        most_in_time = max(1, round(load.rate * load.duration_s))
    count = min(load.requests or MAX_REQUESTS, most_in_time)
    span_s = count / load.rate
    rng = random.Random(load.seed)
    times_s = sorted(span_s * rng.random() for _ in range(count))
    return times_s, span_s


class LoadGenerator:
    """Sends the requests of one level and waits for them. Call `run`, and then `result`.

    `on_progress` is called about once a second with the share that is done.
    """

    def __init__(
        self,
        submitter: Submitter,
        load: Load,
        mix: Mix | Replay,
        on_progress: Callable[[float], object],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._submitter = submitter
        self._load = load
        self._mix = mix
        self._on_progress = on_progress
        self._clock = clock
        # `_due_s` is a heap of the times at which the next requests are due, from the level's start.
        if load.concurrency:
            self._due_s = [user * submitter.spacing_s for user in range(load.concurrency)]
            self._span_s = 0.0
            self._most_requests = load.requests or MAX_REQUESTS
        else:
            self._due_s, self._span_s = arrivals_s(load)
            self._most_requests = len(self._due_s)
        self._flights: list[tuple[float, Flight]] = []
        """Every request so far, with the time at which it was due."""
        self._deadlines_s: deque[tuple[float, Flight]] = deque()
        """The requests that were sent, with the times at which they are given up, earliest first."""
        self._in_flight = 0
        self._started_s = 0.0

    def run(self) -> None:
        """Send each request when it is due, and return once all have ended."""
        with _without_full_collections():
            self._started_s = self._clock()
            next_progress_s = PROGRESS_INTERVAL_S
            while self._in_flight or self._more_to_send():
                self._send_what_is_due()
                wake_s = min(self._next_event_s(), next_progress_s)
                wait_s = max(0.0, wake_s - self._now_s())
                for flight in self._submitter.advance(wait_s):
                    self._on_ended(flight)
                self._cancel_timed_out()
                if self._now_s() >= next_progress_s:
                    next_progress_s = self._now_s() + PROGRESS_INTERVAL_S
                    self._on_progress(self._share_done())

    def result(self) -> LoadTest:
        """Turn the flights and the submitter's own readings into what is stored."""
        gauges = self._submitter.settle([flight for _, flight in self._flights])
        requests = []
        for index, (due_s, flight) in enumerate(self._flights):
            requests.append(self._stored_request(index, due_s, flight))
        kv_cache_use = []
        for clock_s, share in gauges.kv_cache_use:
            kv_cache_use.append((self._since_start_ms(clock_s), round(share, 4)))
        last_end_ms = max(request.ended_ms for request in requests)
        first_workload, _ = self._mix[0]
        length_forced_by = gauges.forcing if first_workload.mode == "fixed" else None
        first_flights = self._flights[: len(self._load.workload_ids)]
        limits = [flight.workload.max_new_tokens for _, flight in first_flights]
        return LoadTest(
            requests=tuple(requests),
            wall_ms=max(_ms(self._span_s), last_end_ms),
            clock=gauges.clock,
            kv_cache_use=tuple(kv_cache_use),
            client_lags_ms=tuple(map(_ms, gauges.client_lags_s)),
            length_forced_by=length_forced_by,
            max_new_tokens=() if self._load.trace else tuple(limits),
            server_cpu_s=gauges.server_cpu_s,
        )

    def _now_s(self) -> float:
        """Return the time since the level's start."""
        return self._clock() - self._started_s

    def _more_to_send(self) -> bool:
        return bool(self._due_s) and len(self._flights) < self._most_requests

    def _next_event_s(self) -> float:
        """Return the time at which the next request is due or times out, or infinity if none will."""
        event_s = math.inf
        if self._more_to_send():
            event_s = self._due_s[0]
        if self._deadlines_s:
            deadline_s, _ = self._deadlines_s[0]
            event_s = min(event_s, deadline_s)
        return event_s

    def _send_what_is_due(self) -> None:
        """Submit the requests that are due, or drop them while too many others are in flight."""
        while self._more_to_send() and self._due_s[0] <= self._now_s():
            due_s = heappop(self._due_s)
            workload, prompt = self._mix[len(self._flights) % len(self._mix)]
            flight = Flight(workload, prompt)
            self._flights.append((due_s, flight))
            if self._in_flight == self._load.max_in_flight:
                error = f"it was not sent, since --max-in-flight {self._in_flight} were still unanswered."
                flight.end(self._clock(), "dropped", error)
                flight.prepared = _NO_PROMPT
                continue
            self._in_flight += 1
            self._deadlines_s.append((self._now_s() + self._load.timeout_s, flight))
            self._submitter.submit(flight)

    def _on_ended(self, flight: Flight) -> None:
        """Count a flight as ended. In a closed loop, its user's next request becomes due."""
        assert flight.ended_s is not None
        self._in_flight -= 1
        flight.prepared = _NO_PROMPT
        if not self._load.concurrency:
            return
        due_s = flight.ended_s - self._started_s
        if flight.outcome != "completed":
            due_s += PAUSE_AFTER_REFUSAL_S
        if due_s < (self._load.duration_s or math.inf):
            heappush(self._due_s, due_s)

    def _cancel_timed_out(self) -> None:
        """Give up the flights that are past their deadline, and forget the deadlines of ended ones."""
        while self._deadlines_s:
            deadline_s, flight = self._deadlines_s[0]
            if flight.ended_s is None:
                if self._now_s() < deadline_s:
                    return
                self._submitter.cancel(flight)
                flight.end(self._clock(), "timeout", f"no whole answer within {self._load.timeout_s:g} s.")
                self._on_ended(flight)
            self._deadlines_s.popleft()

    def _share_done(self) -> float:
        """Estimate the progress by the requests that have ended, or by time if a closed loop ends on that."""
        ended = len(self._flights) - self._in_flight
        share = ended / self._most_requests
        if self._load.concurrency and self._load.duration_s:
            share = max(share, self._now_s() / self._load.duration_s)
        return min(1.0, share)

    def _since_start_ms(self, clock_s: float) -> float:
        return _ms(clock_s - self._started_s)

    def _stored_request(self, index: int, due_s: float, flight: Flight) -> Request:
        """Turn the level's flight number `index` into a Request, with times in ms from the level's start."""
        assert flight.ended_s is not None
        sent_ms = None
        if flight.sent_s is not None:
            sent_ms = self._since_start_ms(flight.sent_s)
        answered_ms = None
        if flight.answered_s is not None:
            answered_ms = self._since_start_ms(flight.answered_s)
        fields = {name: value for name, value in vars(flight).items() if name in Request.model_fields}
        fields |= {
            "workload": index % len(self._load.workload_ids),
            "due_ms": _ms(due_s),
            "sent_ms": sent_ms,
            "answered_ms": answered_ms,
            "ended_ms": self._since_start_ms(flight.ended_s),
            "step_times_ms": [self._since_start_ms(clock_s) for clock_s in flight.step_times_s],
        }
        return Request.model_validate(fields)


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """Keep the garbage collector away from the objects that exist already.

    A walk over all that was imported takes tens of milliseconds, which would be a gap in every stream.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
