"""Every figure, declared once, as a pure function of one stored generation."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from ovbench.analysis import repetition
from ovbench.schema.trial import Generation, Output

Figures = dict[str, float | None]


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    digits: int = 1
    middle: Callable[[Sequence[float]], float] = statistics.median

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    def show(self, value: float | None) -> str:
        if value is None:
            return "-"
        return f"{value:.0%}" if self.unit == "share" else f"{value:,.{self.digits}f}"


def _median_rate(rates: Sequence[float]) -> float:
    """The rate of the median time, so that a row's rates and times are each other's inverse."""
    return 1 / statistics.median(1 / rate for rate in rates)


def _count(key: str, title: str) -> Metric:
    return Metric(key, title, "tokens", digits=0, middle=statistics.median_low)


def _rate(key: str, title: str) -> Metric:
    return Metric(key, title, "tokens/s", "higher", middle=_median_rate)


def _repetition_metrics(prefix: str, scope: str) -> list[Metric]:
    return [
        Metric(f"{prefix}repeat_4gram", f"Repeated 4-grams{scope}", "share", "lower"),
        Metric(f"{prefix}distinct_1", f"Distinct tokens{scope}", "share", "higher"),
        Metric(f"{prefix}distinct_2", f"Distinct 2-grams{scope}", "share", "higher"),
        _count(f"{prefix}longest_run", f"Longest run of one token{scope}"),
        _count(f"{prefix}loop_period", f"Loop period{scope}"),
        _count(f"{prefix}loop_start", f"Loop start{scope}"),
    ]


GENERATION_METRICS = (
    _count("input_tokens", "Input length"),
    _count("output_tokens", "Output length"),
    _count("end_token_at", "End of the answer"),
    Metric("ttft_ms", "Time to first token", "ms", "lower"),
    Metric("tpot_ms", "Time per output token", "ms", "lower", digits=2),
    _rate("decode_tok_s", "Decode speed"),
    _rate("total_tok_s", "Batch throughput"),
    _rate("prefill_tok_s", "Prefill speed"),
    Metric("e2e_ms", "Whole call", "ms", "lower"),
    Metric("itl_p50_ms", "Median gap between steps", "ms", "lower", digits=2),
    Metric("itl_p99_ms", "99th percentile gap between steps", "ms", "lower", digits=2),
    Metric("tokenize_ms", "Templating and tokenizing", "ms", "lower", digits=2),
    *_repetition_metrics("", ""),
    *_repetition_metrics("answer_", " in the answer"),
    *_repetition_metrics("tail_", " in the forced tail"),
)
PROCESS_METRICS = (
    Metric("load_s", "Load time", "s", "lower", digits=2),
    Metric("first_request_ttft_ms", "First token of the first request after loading", "ms", "lower"),
    Metric("peak_rss_mb", "Peak memory", "MiB", "lower", digits=0),
)
METRICS = {metric.key: metric for metric in (*GENERATION_METRICS, *PROCESS_METRICS)}


def generation_figures(generation: Generation) -> Figures:
    first = generation.outputs[0]
    return {
        "input_tokens": generation.input_tokens,
        "output_tokens": first.token_count,
        "end_token_at": first.end_token_at,
        **_timing(generation),
        **_repetition_by_part(first),
    }


def gaps_ms(generation: Generation) -> list[float]:
    return [later - earlier for earlier, later in pairwise(generation.step_times_ms)]


def percentile(values: Sequence[float], percent: int) -> float | None:
    """Interpolated linearly between the two nearest values, as NumPy's default is."""
    if len(values) < 2:
        return values[0] if values else None
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def _timing(generation: Generation) -> Figures:
    times = generation.step_times_ms
    ttft_ms = times[0] if times else None
    tpot_ms = _tpot_ms(generation)
    gaps = gaps_ms(generation)
    cached = generation.cache == "warm"
    return {
        "ttft_ms": ttft_ms,
        "tpot_ms": tpot_ms,
        "decode_tok_s": _per_second(1, tpot_ms),
        "total_tok_s": _per_second(sum(generation.step_tokens[1:]), times[-1] - times[0] if times else None),
        # Tokens that came from the cache were not processed, so a warm request has no prefill speed.
        "prefill_tok_s": None if cached else _per_second(generation.input_tokens, ttft_ms),
        "e2e_ms": generation.e2e_ms,
        "itl_p50_ms": percentile(gaps, 50),
        "itl_p99_ms": percentile(gaps, 99),
        "tokenize_ms": generation.tokenize_ms,
    }


def _tpot_ms(generation: Generation) -> float | None:
    times = generation.step_times_ms
    if len(times) < 2:
        return None
    if len(generation.outputs) == 1:
        span_ms, gained = times[-1] - times[0], sum(generation.step_tokens[1:])
    else:
        # A batch starts together and gains a token a step, so a sequence's span ends at its own last token.
        lengths = [min(output.token_count, len(times)) for output in generation.outputs]
        span_ms = sum(times[length - 1] - times[0] for length in lengths)
        gained = sum(length - 1 for length in lengths)
    return span_ms / gained if gained and span_ms > 0 else None


def _per_second(tokens: int, duration_ms: float | None) -> float | None:
    return 1000 * tokens / duration_ms if duration_ms and tokens else None


def _repetition_by_part(output: Output) -> Figures:
    tokens = output.token_ids or ()
    end = len(tokens) if output.end_token_at is None else output.end_token_at
    return {
        **_repetition("", tokens, 0),
        **_repetition("answer_", tokens[:end], 0),
        **_repetition("tail_", tokens[end:], end),
    }


def _repetition(prefix: str, tokens: repetition.Tokens, offset: int) -> Figures:
    loop = repetition.find_loop(tokens)
    return {
        f"{prefix}repeat_4gram": repetition.repeated_share(tokens),
        f"{prefix}distinct_1": repetition.distinct_share(tokens, 1),
        f"{prefix}distinct_2": repetition.distinct_share(tokens, 2),
        f"{prefix}longest_run": repetition.longest_run(tokens),
        f"{prefix}loop_period": loop.period if loop else None,
        f"{prefix}loop_start": offset + loop.start if loop else None,
    }
