"""The load generator: when each request is due, and the one loop that sends them and waits."""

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
PROGRESS_INTERVAL_S = 1.0
# Without it, a closed loop would hammer a server that refuses at once.
PAUSE_AFTER_REFUSAL_S = 0.1
_FORGOTTEN = TurnInput(token_ids=(), templated=False)


class LoadTested(Watched):
    payload: LoadTest


def load_for_many(state: WorkerState, demand: Demand) -> Process:
    def start() -> Description:
        submitter = state.kept["submitter"] = cast(BatchingBackend, state.backend).submitter(demand)
        return submitter.describe()

    return state.watch_loading(start)


def apply_load(state: WorkerState, load: Load, mix: Mix) -> LoadTested:
    """Its pieces of text are the share that is done."""
    requests: Mix | Replay = mix
    if load.trace:
        tokenizer = cast(Tokenizing, state.backend)
        requests = state.kept["replay"] = Replay(load.trace, *mix[0], tokenizer, state.kept.get("replay"))
    generator = LoadGenerator(state.kept["submitter"], load, requests, lambda share: state.sink(str(share)))
    _, watched = state.watch(generator.run)
    return LoadTested(payload=generator.result(), **watched)


def arrivals_s(load: Load) -> tuple[list[float], float]:
    """An open loop's schedule, and the span that it fills.

    Given their number, Poisson arrivals are uniform over the span. Drawn so, the mean rate is the one that
    was asked for; twenty exponential gaps would miss it by a fifth.
    """
    if load.speed:
        times_s = [each.at_ms / 1000 / load.speed for each in load.trace]
        return times_s, times_s[-1]
    assert load.rate
    in_time = max(1, round(load.rate * load.duration_s)) if load.duration_s else MAX_REQUESTS
    count = min(load.requests or MAX_REQUESTS, in_time)
    draw, span_s = random.Random(load.seed).random, count / load.rate
    return sorted(span_s * draw() for _ in range(count)), span_s


class LoadGenerator:
    """Runs one level. `on_progress` hears the share that is done, about once a second."""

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
        starts_s = [user * submitter.spacing_s for user in range(load.concurrency or 0)]
        self._due_s, self._span_s = (starts_s, 0.0) if load.concurrency else arrivals_s(load)
        self._most = (load.requests or MAX_REQUESTS) if load.concurrency else len(self._due_s)
        self._flights: list[tuple[float, Flight]] = []
        self._deadlines_s: deque[tuple[float, Flight]] = deque()
        self._in_flight = 0
        self._started_s = 0.0

    def run(self) -> None:
        with _without_full_collections():
            self._started_s, told_s = self._clock(), 0.0
            while self._in_flight or self._more_to_send():
                self._send_what_is_due()
                wake_s = min(
                    self._due_s[0] if self._more_to_send() else math.inf,
                    self._deadlines_s[0][0] if self._deadlines_s else math.inf,
                    told_s + PROGRESS_INTERVAL_S,
                )
                for flight in self._submitter.advance(max(0.0, wake_s - self._now_s())):
                    self._on_ended(flight)
                self._cancel_timed_out()
                if self._now_s() >= told_s + PROGRESS_INTERVAL_S:
                    told_s = self._now_s()
                    self._on_progress(self._share_done())

    def result(self) -> LoadTest:
        gauges = self._submitter.settle([flight for _, flight in self._flights])
        requests = [self._request(index, *sent) for index, sent in enumerate(self._flights)]
        return LoadTest(
            requests=tuple(requests),
            wall_ms=max(_ms(self._span_s), *(request.ended_ms for request in requests)),
            clock=gauges.clock,
            kv_cache_use=tuple((self._since_start_ms(at), round(use, 4)) for at, use in gauges.kv_cache_use),
            client_lags_ms=tuple(map(_ms, gauges.client_lags_s)),
            length_forced_by=gauges.forcing if self._mix[0][0].mode == "fixed" else None,
            server_cpu_s=gauges.server_cpu_s,
        )

    def _now_s(self) -> float:
        return self._clock() - self._started_s

    def _more_to_send(self) -> bool:
        return bool(self._due_s) and len(self._flights) < self._most

    def _send_what_is_due(self) -> None:
        while self._more_to_send() and self._due_s[0] <= self._now_s():
            due_s, flight = heappop(self._due_s), Flight(*self._mix[len(self._flights) % len(self._mix)])
            self._flights.append((due_s, flight))
            if self._in_flight == self._load.max_in_flight:
                error = f"it was not sent, since --max-in-flight {self._in_flight} were still unanswered."
                flight.end(self._clock(), "dropped", error)
                flight.prepared = _FORGOTTEN
                continue
            self._in_flight += 1
            self._deadlines_s.append((self._now_s() + self._load.timeout_s, flight))
            self._submitter.submit(flight)

    def _on_ended(self, flight: Flight) -> None:
        assert flight.ended_s is not None
        self._in_flight -= 1
        # The prompts of a long trace would add up to gigabytes.
        flight.prepared = _FORGOTTEN
        if self._load.concurrency:
            pause_s = 0 if flight.outcome == "completed" else PAUSE_AFTER_REFUSAL_S
            due_s = flight.ended_s - self._started_s + pause_s
            if due_s < (self._load.duration_s or math.inf):
                heappush(self._due_s, due_s)

    def _cancel_timed_out(self) -> None:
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
        by_count = (len(self._flights) - self._in_flight) / self._most
        by_time = self._now_s() / (self._load.duration_s or math.inf) if self._load.concurrency else 0
        return min(1.0, max(by_count, by_time))

    def _since_start_ms(self, at_s: float) -> float:
        return _ms(at_s - self._started_s)

    def _request(self, index: int, due_s: float, flight: Flight) -> Request:
        assert flight.ended_s is not None
        return Request.model_validate(
            {key: value for key, value in vars(flight).items() if key in Request.model_fields}
            | {
                "workload": index % len(self._load.workload_ids),
                "due_ms": _ms(due_s),
                "sent_ms": None if flight.sent_s is None else self._since_start_ms(flight.sent_s),
                "ended_ms": self._since_start_ms(flight.ended_s),
                "step_times_ms": list(map(self._since_start_ms, flight.step_times_s)),
            }
        )


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """A walk over all that was imported takes tens of milliseconds: a gap in every stream."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
