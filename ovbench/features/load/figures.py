"""The figures of one level of load, as pure functions of its stored requests."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ovbench.analysis.metrics import Metric, percentile
from ovbench.pipelines.text.metrics import is_one_burst
from ovbench.schema.load import Load, LoadTest, Request, Slo

PERCENTS = (50, 90, 99)
_FEWEST_FOR_A_MEDIAN = 5
_FEWEST_FOR_A_TREND = 12
_OVERRUN = 1.1
_GROWTH = 1.5
_LATENCIES = {
    "ttft": "Time to first token",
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
LOAD_METRICS = (
    Metric("kv_cache_tokens", "KV cache size", "tokens", digits=0),
    Metric("rate", "Arrival rate", "requests/s", digits=2),
    Metric("speed", "Speed of the trace", "", digits=2),
    Metric("trace_s", "From the first arrival to the last", "s"),
    Metric("shared_input_share", "Input that repeats earlier requests", "share"),
    *(
        Metric(f"{latency}_{statistic}_ms", f"{title}, {word}", "ms", "lower", digits=2)
        for latency, title in _LATENCIES.items()
        for statistic, word in _STATISTICS.items()
    ),
    *(Metric(key, f"{key.capitalize()} requests", digits=0) for key in ("completed", "failed", "dropped")),
    Metric("meets_slo", "Meets the SLO"),
    Metric("wall_s", "Duration", "s"),
    Metric("completed_rps", "Completed requests", "requests/s", "higher", digits=2),
    Metric("goodput_rps", "Requests within the SLO", "requests/s", "higher", digits=2),
    Metric("slo_attainment", "Share of requests within the SLO", "share", "higher"),
    Metric("kv_cache_peak_share", "KV cache in use, peak", "share"),
    Metric("kv_cache_mean_share", "KV cache in use, mean", "share"),
    Metric("client_cpu_share", "Client's use of one core", "share"),
)


def latencies_ms(load: Load, request: Request) -> dict[str, float | None]:
    """An open loop counts from the scheduled arrival, so that a request that had to wait shows it."""
    start_ms = request.due_ms if not load.concurrency or request.sent_ms is None else request.sent_ms
    times = request.step_times_ms
    gained = (request.output_tokens or 0) - (request.first_step_tokens or 1)
    # Only a server's request has connected.
    spread = len(times) > 1 and not (request.connect_ms is not None and is_one_burst(times))
    return {
        "ttft_ms": times[0] - start_ms if times and request.first_token_time != "unseen" else None,
        "tpot_ms": (times[-1] - times[0]) / gained if spread and gained > 0 else None,
        "e2e_ms": request.ended_ms - start_ms,
    }


def is_good(load: Load, slo: Slo, request: Request) -> bool:
    """An answer that came all at once has no TPOT to miss. One without a token has missed its TTFT."""
    seen = latencies_ms(load, request)
    if request.outcome != "completed" or not request.step_times_ms:
        return False
    return all((seen[key] or 0) <= limit for key, limit in slo.limits_ms.items())


def samples_needed(percent: int) -> int:
    """With fewer, not one sample is expected beyond the percentile."""
    return max(_FEWEST_FOR_A_MEDIAN, math.ceil(100 / (100 - percent)))


def level_figures(load: Load, tests: Sequence[LoadTest]) -> dict[str, Any]:
    """Rounds are pooled. Latencies and tokens are those of the completed requests."""
    requests = [request for test in tests for request in test.requests]
    completed = [request for request in requests if request.outcome == "completed"]
    dropped = sum(request.outcome == "dropped" for request in requests)
    wall_s = sum(test.wall_ms for test in tests) / 1000
    inputs = [request.input_tokens for request in completed if request.input_tokens is not None]
    outputs = [request.output_tokens or 0 for request in completed]
    busy_s = sum(each.ended_ms - each.sent_ms for each in requests if each.sent_ms is not None) / 1000

    def per_second(count: float) -> float | None:
        return count / wall_s if wall_s else None

    overloaded = any(_is_overloaded(load.rate, test) for test in tests) if load.rate and tests else None
    return {
        "requests": len(requests),
        "completed": len(completed),
        "failed": len(requests) - len(completed) - dropped,
        "dropped": dropped,
        "wall_s": wall_s or None,
        "mean_in_flight": per_second(busy_s),
        "input_tokens": statistics.fmean(inputs) if inputs else None,
        "output_tokens": statistics.fmean(outputs) if outputs else None,
        "completed_rps": per_second(len(completed)),
        "total_tok_s": per_second(sum(outputs)),
        **_percentiles(load, completed),
        "overloaded": overloaded,
        **_of_the_trace(load),
        **_against_slo(load, requests, wall_s, bool(overloaded)),
        **_kv_cache(tests),
        **_client(tests),
    }


def _of_the_trace(load: Load) -> dict[str, float | None]:
    if not load.speed:
        return dict.fromkeys(("trace_s", "shared_input_share"))
    # The most tokens of each block that have come after the same blocks, as a prefix cache needs it.
    seen: dict[tuple[int, int], int] = {}
    shared = 0
    for arrival in load.trace:
        path = 0
        for place, block in enumerate(arrival.blocks):
            tokens = min(arrival.block_tokens, arrival.input_tokens - place * arrival.block_tokens)
            shared += min(tokens, before := seen.get(key := (path, block), 0))
            seen[key], path = max(tokens, before), hash(key)
    return {
        "trace_s": load.trace[-1].at_ms / 1000 / load.speed,
        "shared_input_share": shared / sum(each.input_tokens for each in load.trace),
    }


def _is_overloaded(rate: float, test: LoadTest) -> bool:
    """Whether an open loop's requests piled up. The last one ends after the schedule, however light it is."""
    waits_ms = [each.ended_ms - each.due_ms for each in test.requests if each.outcome == "completed"]
    span_ms = 1000 * len(test.requests) / rate
    if not waits_ms or test.wall_ms < _OVERRUN * span_ms:
        return False
    # Most requests outlasted the whole schedule, so the rate was never kept up while others were ending.
    if statistics.median(waits_ms) > span_ms:
        return True
    third = len(waits_ms) // 3
    return len(waits_ms) >= _FEWEST_FOR_A_TREND and (
        statistics.median(waits_ms[-third:]) > _GROWTH * statistics.median(waits_ms[:third])
    )


def _against_slo(load: Load, requests: Sequence[Request], wall_s: float, overloaded: bool) -> dict[str, Any]:
    """A rate that cannot be kept up would miss the SLO if it ran for longer, so it does not meet it."""
    unseen = any(request.first_token_time == "unseen" for request in requests)
    if not load.slo or not requests or (unseen and load.slo.ttft_ms):
        return dict.fromkeys(("goodput_rps", "slo_attainment", "meets_slo"))
    good = sum(is_good(load, load.slo, request) for request in requests)
    return {
        "goodput_rps": good / wall_s if wall_s else None,
        "slo_attainment": good / len(requests),
        "meets_slo": good / len(requests) >= load.slo.attainment and not overloaded,
    }


def _percentiles(load: Load, completed: Sequence[Request]) -> dict[str, Any]:
    each = [latencies_ms(load, request) for request in completed]
    samples = {
        name: sorted(value for one in each if (value := one[f"{name}_ms"]) is not None)
        for name in ("ttft", "tpot", "e2e")
    }
    samples["itl"] = sorted(
        later - earlier
        for request in completed
        if not request.steps_estimated
        for earlier, later in pairwise(request.step_times_ms)
    )
    figures: dict[str, Any] = {}
    too_few = []
    for name, values in samples.items():
        for percent in PERCENTS:
            figures[key := f"{name}_p{percent}_ms"] = percentile(values, percent)
            if 0 < len(values) < samples_needed(percent):
                too_few.append(key)
        figures[f"{name}_mean_ms"] = statistics.fmean(values) if values else None
        figures[f"{name}_max_ms"] = max(values, default=None)
    return figures | {"too_few_samples": too_few}


def _kv_cache(tests: Sequence[LoadTest]) -> dict[str, float | None]:
    """The mean is over time. Between requests the cache is empty, which no reading shows."""
    peak = max((use for test in tests for _, use in test.kv_cache_use), default=None)
    area = 0.0
    for test in tests:
        # A step cannot have begun before the oldest request that was still there at its end.
        spans = iter(
            sorted((each.sent_ms, each.ended_ms) for each in test.requests if each.sent_ms is not None)
        )
        before_ms, span = 0.0, next(spans, None)
        for at_ms, use in test.kv_cache_use:
            while span and span[1] < at_ms:
                span = next(spans, None)
            area += use * max(0.0, at_ms - max(before_ms, span[0] if span else at_ms))
            before_ms = at_ms
    wall_ms = sum(test.wall_ms for test in tests)
    return {
        "kv_cache_peak_share": peak,
        "kv_cache_mean_share": area / wall_ms if peak is not None and wall_ms else None,
    }


def _client(tests: Sequence[LoadTest]) -> dict[str, float | None]:
    # In the worker nothing connects, and a request waits only for the step in progress: the runtime's queue.
    sent = [
        (each.sent_ms - each.connect_ms - each.due_ms, each.connect_ms)
        for test in tests
        for each in test.requests
        if each.sent_ms is not None and each.connect_ms is not None
    ]
    return {
        "client_lag_p99_ms": percentile([lag for test in tests for lag in test.client_lags_ms], 99),
        "send_delay_p99_ms": percentile([late_ms for late_ms, _ in sent], 99),
        "connect_p99_ms": percentile([connect_ms for _, connect_ms in sent], 99),
    }
