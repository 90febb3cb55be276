"""The figures of one level of load, as pure functions of its stored requests.

A `Load` describes the level, and a `LoadTest` holds what one round of it gave. In a closed loop, a number of
users each ask again once they have their answer. In an open loop, requests arrive on a schedule.
A step is a moment at which some of a request's tokens came. An SLO is the user's limits on latency.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from ovbench.analysis.metrics import Metric, percentile
from ovbench.pipelines.text.streams import is_one_burst
from ovbench.schema.load import Arrival, Load, LoadTest, Request, Slo

PERCENTS = (50, 90, 99)
_FEWEST_FOR_A_MEDIAN = 5
_FEWEST_FOR_A_TREND = 12
# A level can be overloaded only if it took this many times as long as its schedule of arrivals.
_OVERRUN_RATIO = 1.1
# Requests are piling up if the last third of them take this many times as long as the first third.
_GROWTH_RATIO = 1.5
_LATENCIES = {
    "ttft": "Time to first token",
    "first_answer": "Time to the answer",
    "tpot": "Time per output token",
    "itl": "Gap between steps",
    "e2e": "Whole request",
}
_STATISTICS = {
    "p50": "median",
    "p90": "90th percentile",
    "p99": "99th percentile",
    "mean": "mean",
    "max": "longest",
}


def _latency_metrics() -> Iterator[Metric]:
    for latency, title in _LATENCIES.items():
        for statistic, word in _STATISTICS.items():
            yield Metric(f"{latency}_{statistic}_ms", f"{title}, {word}", "ms", "lower", digits=2)


LOAD_METRICS = (
    Metric("kv_cache_tokens", "KV cache size", "tokens", digits=0),
    Metric("rate", "Arrival rate", "requests/s", digits=2),
    Metric("speed", "Speed of the trace", "", digits=2),
    Metric("trace_s", "From the first arrival to the last", "s"),
    Metric("shared_input_share", "Input that repeats earlier requests", "share"),
    *_latency_metrics(),
    Metric("completed", "Completed requests", digits=0),
    Metric("failed", "Failed requests", digits=0),
    Metric("dropped", "Dropped requests", digits=0),
    Metric("meets_slo", "Meets the SLO"),
    Metric("wall_s", "Duration", "s"),
    Metric("completed_rps", "Completed requests", "requests/s", "higher", digits=2),
    Metric("goodput_rps", "Requests within the SLO", "requests/s", "higher", digits=2),
    Metric("slo_attainment", "Share of requests within the SLO", "share", "higher"),
    Metric("kv_cache_peak_share", "KV cache in use, peak", "share"),
    Metric("kv_cache_mean_share", "KV cache in use, mean", "share"),
    Metric("client_cpu_share", "Client's use of one core", "share"),
)


def level_figures(load: Load, tests: Sequence[LoadTest]) -> dict[str, Any]:
    """Compute a level's figures from its pooled rounds, by row key.

    Latencies and token counts are those of the completed requests.
    """
    requests: list[Request] = []
    for test in tests:
        requests += test.requests
    completed = [request for request in requests if request.outcome == "completed"]
    dropped = [request for request in requests if request.outcome == "dropped"]
    input_lengths = [request.input_tokens for request in completed if request.input_tokens is not None]
    output_lengths = [request.output_tokens or 0 for request in completed]
    thought_lengths = [
        request.thinking_tokens for request in completed if request.thinking_tokens is not None
    ]
    wall_s = sum(test.wall_ms for test in tests) / 1000
    in_flight_s = sum(ended_ms - sent_ms for sent_ms, ended_ms in _times_in_flight(requests)) / 1000
    overloaded = None
    if load.rate and tests:
        overloaded = any(_is_overloaded(load.rate, test) for test in tests)
    return {
        "requests": len(requests),
        "completed": len(completed),
        "failed": len(requests) - len(completed) - len(dropped),
        "dropped": len(dropped),
        "wall_s": wall_s or None,
        "mean_in_flight": _per_second(in_flight_s, wall_s),
        "input_tokens": _mean(input_lengths),
        "output_tokens": _mean(output_lengths),
        "thinking_tokens": _mean(thought_lengths),
        "completed_rps": _per_second(len(completed), wall_s),
        "total_tok_s": _per_second(sum(output_lengths), wall_s),
        **_latency_figures(load, completed),
        "overloaded": overloaded,
        **_trace_figures(load),
        **_slo_figures(load, requests, wall_s, overloaded=bool(overloaded)),
        **_kv_cache_figures(tests),
        **_client_figures(tests),
    }


def latencies_ms(load: Load, request: Request) -> dict[str, float | None]:
    """Return a request's latencies by their keys, with None for any that it lacks or that cannot be told."""
    # An open loop counts from the scheduled arrival, so that a request that had to wait shows it.
    start_ms = request.due_ms
    if load.concurrency and request.sent_ms is not None:
        start_ms = request.sent_ms
    ttft_ms = None
    if request.step_times_ms and request.first_token_time != "unseen":
        ttft_ms = request.step_times_ms[0] - start_ms
    first_answer_ms = None
    if request.answered_ms is not None:
        first_answer_ms = request.answered_ms - start_ms
    elif request.thinking_tokens == 0:
        first_answer_ms = ttft_ms
    return {
        "ttft_ms": ttft_ms,
        "first_answer_ms": first_answer_ms,
        "tpot_ms": _tpot_ms(request),
        "e2e_ms": request.ended_ms - start_ms,
    }


def samples_needed(percent: int) -> int:
    """Return the fewest samples for a percentile: with fewer, not one is expected beyond it."""
    return max(_FEWEST_FOR_A_MEDIAN, math.ceil(100 / (100 - percent)))


def _tpot_ms(request: Request) -> float | None:
    """Return the mean time for each token after the first step, or None if the answer came all at once."""
    times_ms = request.step_times_ms
    sent_tokens = (request.output_tokens or 0) - request.hidden_tokens
    later_tokens = sent_tokens - (request.first_step_tokens or 1)
    if len(times_ms) < 2 or later_tokens <= 0:
        return None
    went_to_a_server = request.connect_ms is not None
    if went_to_a_server and is_one_burst(times_ms):
        return None
    return (times_ms[-1] - times_ms[0]) / later_tokens


def _per_second(amount: float, wall_s: float) -> float | None:
    return amount / wall_s if wall_s else None


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _times_in_flight(requests: Sequence[Request]) -> list[tuple[float, float]]:
    """Return the times at which each request was sent and ended, in ms, for those that were sent."""
    return [(request.sent_ms, request.ended_ms) for request in requests if request.sent_ms is not None]


def _latency_figures(load: Load, completed: Sequence[Request]) -> dict[str, Any]:
    """Give the percentiles, mean and maximum of each latency.

    `too_few_samples` lists the keys of the percentiles that rest on too few.
    """
    figures: dict[str, Any] = {}
    too_few = []
    for latency, samples in _latency_samples(load, completed).items():
        for percent in PERCENTS:
            key = f"{latency}_p{percent}_ms"
            figures[key] = percentile(samples, percent)
            if 0 < len(samples) < samples_needed(percent):
                too_few.append(key)
        figures[f"{latency}_mean_ms"] = _mean(samples)
        figures[f"{latency}_max_ms"] = max(samples, default=None)
    figures["too_few_samples"] = too_few
    return figures


def _latency_samples(load: Load, completed: Sequence[Request]) -> dict[str, list[float]]:
    """Return each latency's sorted samples in ms: one for each request, or for `itl` one for each gap."""
    samples: dict[str, list[float]] = {"ttft": [], "first_answer": [], "tpot": [], "e2e": [], "itl": []}
    for request in completed:
        for key, latency_ms in latencies_ms(load, request).items():
            if latency_ms is not None:
                samples[key.removesuffix("_ms")].append(latency_ms)
        if not request.steps_estimated:
            samples["itl"] += [later - earlier for earlier, later in pairwise(request.step_times_ms)]
    for values in samples.values():
        values.sort()
    return samples


def _trace_figures(load: Load) -> dict[str, float | None]:
    """Give the length of a replayed trace, and the share of its input that repeats earlier requests."""
    if not load.speed:
        return dict.fromkeys(("trace_s", "shared_input_share"))
    input_tokens = sum(arrival.input_tokens for arrival in load.trace)
    return {
        "trace_s": load.trace[-1].at_ms / 1000 / load.speed,
        "shared_input_share": _shared_input_tokens(load.trace) / input_tokens,
    }


def _shared_input_tokens(trace: Sequence[Arrival]) -> int:
    """Count the input tokens that an unlimited prefix cache would hold when their request arrives.

    A block of input counts only if it came before, after the same preceding blocks.
    """
    # By the hash of the preceding blocks and the block's own number. A last block may be only a part of one.
    most_tokens_seen: dict[tuple[int, int], int] = {}
    shared_tokens = 0
    for arrival in trace:
        prefix_hash = 0
        for index, block in enumerate(arrival.blocks):
            tokens_left = arrival.input_tokens - index * arrival.block_tokens
            tokens = min(arrival.block_tokens, tokens_left)
            key = (prefix_hash, block)
            tokens_seen = most_tokens_seen.get(key, 0)
            shared_tokens += min(tokens, tokens_seen)
            most_tokens_seen[key] = max(tokens, tokens_seen)
            prefix_hash = hash(key)
    return shared_tokens


def _is_overloaded(rate: float, test: LoadTest) -> bool:
    """Tell whether the requests of an open loop piled up.

    To outlast the schedule is not enough, since the last request ends after it however light the load is.
    """
    completed = [request for request in test.requests if request.outcome == "completed"]
    waits_ms = [request.ended_ms - request.due_ms for request in completed]
    schedule_ms = 1000 * len(test.requests) / rate
    if not waits_ms or test.wall_ms < _OVERRUN_RATIO * schedule_ms:
        return False
    # Most requests outlasted the whole schedule, so the rate was never kept up while others were ending.
    if statistics.median(waits_ms) > schedule_ms:
        return True
    if len(waits_ms) < _FEWEST_FOR_A_TREND:
        return False
    third = len(waits_ms) // 3
    early_wait_ms = statistics.median(waits_ms[:third])
    late_wait_ms = statistics.median(waits_ms[-third:])
    return late_wait_ms > _GROWTH_RATIO * early_wait_ms


def _slo_figures(
    load: Load, requests: Sequence[Request], wall_s: float, *, overloaded: bool
) -> dict[str, Any]:
    """Give the goodput, the share of requests within the SLO, and whether the level meets it.

    All three are None without an SLO, or if it limits a TTFT that the server did not show.
    """
    is_ttft_unknown = any(request.first_token_time == "unseen" for request in requests)
    if not load.slo or not requests or (is_ttft_unknown and load.slo.ttft_ms):
        return dict.fromkeys(("goodput_rps", "slo_attainment", "meets_slo"))
    good = [request for request in requests if _is_within_slo(load, load.slo, request)]
    attainment = len(good) / len(requests)
    return {
        "goodput_rps": _per_second(len(good), wall_s),
        "slo_attainment": attainment,
        # A rate that cannot be kept up would miss the SLO if it ran for longer.
        "meets_slo": attainment >= load.slo.attainment and not overloaded,
    }


def _is_within_slo(load: Load, slo: Slo, request: Request) -> bool:
    """Tell whether a request completed within every limit.

    An answer that came all at once has no TPOT to miss. One without a token has missed its TTFT, and one
    that only thought has missed `first_answer`.
    """
    has_tokens = bool(request.step_times_ms or request.hidden_tokens)
    if request.outcome != "completed" or not has_tokens:
        return False
    latencies = latencies_ms(load, request)
    if slo.first_answer_ms and latencies["first_answer_ms"] is None:
        return False
    return all((latencies[key] or 0) <= limit_ms for key, limit_ms in slo.limits_ms.items())


def _kv_cache_figures(tests: Sequence[LoadTest]) -> dict[str, float | None]:
    """Give the peak share of the KV cache that was in use, and its mean over time."""
    shares = []
    weighted_ms = 0.0
    for test in tests:
        for share, held_ms in _kv_cache_readings(test):
            shares.append(share)
            weighted_ms += share * held_ms
    wall_ms = sum(test.wall_ms for test in tests)
    return {
        "kv_cache_peak_share": max(shares, default=None),
        "kv_cache_mean_share": weighted_ms / wall_ms if shares and wall_ms else None,
    }


def _kv_cache_readings(test: LoadTest) -> Iterator[tuple[float, float]]:
    """Yield each reading's share of the KV cache, and the ms for which it held.

    A reading covers the time since the previous one. But the cache is empty between requests, which no
    reading shows. So that time starts no earlier than the oldest request still in flight at the reading.
    """
    in_flight = deque(sorted(_times_in_flight(test.requests)))
    previous_ms = 0.0
    for reading_ms, share in test.kv_cache_use:
        since_ms = reading_ms
        while in_flight:
            sent_ms, ended_ms = in_flight[0]
            if ended_ms >= reading_ms:
                since_ms = max(previous_ms, sent_ms)
                break
            in_flight.popleft()
        yield share, max(0.0, reading_ms - since_ms)
        previous_ms = reading_ms


def _client_figures(tests: Sequence[LoadTest]) -> dict[str, float | None]:
    """Give the delays of our own client: in reading tokens, in sending requests and in connecting."""
    lags_ms: list[float] = []
    send_delays_ms = []
    connects_ms = []
    for test in tests:
        lags_ms += test.client_lags_ms
        for request in test.requests:
            # A local model's request does not connect. It waits only for the step in progress, and that is
            # the runtime's queue and no delay of ours.
            if request.sent_ms is not None and request.connect_ms is not None:
                send_delays_ms.append(request.sent_ms - request.connect_ms - request.due_ms)
                connects_ms.append(request.connect_ms)
    return {
        "client_lag_p99_ms": percentile(lags_ms, 99),
        "send_delay_p99_ms": percentile(send_delays_ms, 99),
        "connect_p99_ms": percentile(connects_ms, 99),
    }
