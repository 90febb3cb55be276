"""Every figure, declared once, as a pure function of one stored generation."""

import functools
import operator
import re
import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from ovbench.analysis import repetition
from ovbench.schema.guessing import guess_counts
from ovbench.schema.trial import Generation, Output, Trial

Figures = dict[str, float | None]

# Words and single marks. Scripts that put no space between words go by the character.
_UNSPACED = "\\u0e00-\\u0eff\\u1000-\\u109f\\u1780-\\u17ff\\u3040-\\u30ff\\u3400-\\u9fff"
_TEXT_UNIT = re.compile(rf"[^\W_{_UNSPACED}]{{1,32}}|\S|\n")
# No model takes a step in this time, but a client reads a buffered chunk in it.
_BURST_GAP_MS, _FEWEST_STEPS_OF_A_BURST = 0.25, 8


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
    Metric("acceptance_rate", "Guessed tokens that were accepted", "share", "higher"),
    *_repetition_metrics("", ""),
    *_repetition_metrics("answer_", " in the answer"),
    *_repetition_metrics("tail_", " in the forced tail"),
)
RESOURCE_METRICS = (
    Metric("generation_peak_rss_mb", "Peak memory while generating", "MiB", "lower", digits=0),
    Metric("device_memory_mb", "GPU or NPU memory", "MiB", "lower", digits=0),
    Metric("joules_per_token", "Processor energy per output token", "J", "lower", digits=3),
)
TRIAL_METRICS = (*GENERATION_METRICS, *RESOURCE_METRICS)
PROCESS_METRICS = (
    Metric("load_s", "Load time", "s", "lower", digits=2),
    Metric("first_request_ttft_ms", "First token of the first request after loading", "ms", "lower"),
    Metric("peak_rss_mb", "Peak memory", "MiB", "lower", digits=0),
    Metric("load_peak_rss_mb", "Peak memory while loading", "MiB", "lower", digits=0),
    Metric("load_rss_increase_mb", "Memory that loading added", "MiB", "lower", digits=0),
    Metric("generation_rss_increase_mb", "Memory that generating added", "MiB", "lower", digits=0),
)
METRICS = {metric.key: metric for metric in (*TRIAL_METRICS, *PROCESS_METRICS)}


def trial_figures(trial: Trial, generation: Generation) -> Figures:
    if generation.exchange:
        # The worker's memory and this machine's energy are not the server's.
        return generation_figures(generation) | {metric.key: None for metric in RESOURCE_METRICS}
    tokens = sum(output.token_count for output in generation.outputs)
    return {
        **generation_figures(generation),
        "generation_peak_rss_mb": trial.memory.peak_rss_mb if trial.memory else None,
        "device_memory_mb": generation.device_memory_mb,
        "joules_per_token": trial.energy_j / tokens if trial.energy_j and tokens else None,
    }


def generation_figures(generation: Generation) -> Figures:
    first = generation.outputs[0]
    return {
        "input_tokens": generation.input_tokens,
        "output_tokens": first.token_count,
        "end_token_at": first.end_token_at,
        **_timing(generation),
        "acceptance_rate": _acceptance_rate(generation),
        **repetition_figures(generation),
    }


def gaps_ms(generation: Generation) -> list[float]:
    """None are known where a server's chunks were not its steps."""
    return [] if _chunks_are_not_steps(generation) else _intervals_ms(generation)


def estimated_keys(generation: Generation) -> set[str]:
    if not generation.exchange:
        return set()
    keys = set()
    if generation.exchange.counts_estimated:
        keys |= {"input_tokens", "output_tokens", "end_token_at", "prefill_tok_s"}
    # The speeds need only the first token's time and the last one's.
    shared_out = generation.exchange.steps_estimated and generation.exchange.first_token_time != "marked"
    if generation.exchange.counts_estimated or shared_out or came_in_bursts(generation):
        keys |= {"tpot_ms", "decode_tok_s", "total_tok_s"}
    # What the template puts before a prompt's number may still be cached.
    untold = generation.exchange.prompt_prefix and generation.exchange.cached_tokens is None
    return keys | ({"prefill_tok_s"} if generation.cache is None or untold else set())


def came_in_bursts(generation: Generation) -> bool:
    """Something between the model and us held chunks back, and passed them on together."""
    intervals = _intervals_ms(generation) if generation.exchange else []
    return len(intervals) >= _FEWEST_STEPS_OF_A_BURST and statistics.median(intervals) < _BURST_GAP_MS


def is_one_burst(times_ms: Sequence[float]) -> bool:
    """A whole answer was held back, so these times tell how fast we read it and nothing of the model."""
    gaps = len(times_ms) - 1
    return gaps >= _FEWEST_STEPS_OF_A_BURST and times_ms[-1] - times_ms[0] < gaps * _BURST_GAP_MS


def hides_its_end(generation: Generation) -> bool:
    """A server that is made to go on does not tell where the answer would have ended."""
    forced = generation.exchange and generation.exchange.length_forced_by not in (None, "none")
    return bool(forced) and generation.outputs[0].end_token_at is None


def repetition_units(output: Output) -> repetition.Tokens:
    """The token ids, or where a server sent none, the words of the text."""
    if output.token_ids is not None:
        return output.token_ids
    words = _TEXT_UNIT.findall(output.text)
    # The limit may have cut the last word, which would hide a loop that runs to the end.
    cut = output.finish_reason != "stop" and not repetition.find_loop(words)
    return words[:-1] if cut and repetition.find_loop(words[:-1]) else words


def _chunks_are_not_steps(generation: Generation) -> bool:
    return bool(generation.exchange and generation.exchange.steps_estimated) or came_in_bursts(generation)


def _intervals_ms(generation: Generation) -> list[float]:
    return list(map(operator.sub, generation.step_times_ms[1:], generation.step_times_ms))


def percentile(values: Sequence[float], percent: int) -> float | None:
    """Interpolated linearly between the two nearest values, as NumPy's default is."""
    if not (ordered := sorted(values)):
        return None
    below, rest = divmod((len(ordered) - 1) * percent, 100)
    return (ordered[below] * (100 - rest) + ordered[below + 1] * rest) / 100 if rest else ordered[below]


def _timing(generation: Generation) -> Figures:
    times = generation.step_times_ms
    unseen = generation.exchange and generation.exchange.first_token_time == "unseen"
    ttft_ms = times[0] if times and not unseen else None
    tpot_ms = None if generation.exchange and is_one_burst(times) else _tpot_ms(generation)
    gaps = gaps_ms(generation)
    cached = generation.cache == "warm"
    return {
        "ttft_ms": ttft_ms,
        "tpot_ms": tpot_ms,
        "decode_tok_s": _per_second(1, tpot_ms),
        "total_tok_s": _per_second(_gained(generation), times[-1] - times[0] if tpot_ms else None),
        # Tokens that came from the cache were not processed, so a warm request has no prefill speed.
        "prefill_tok_s": None if cached else _per_second(generation.input_tokens, ttft_ms),
        "e2e_ms": generation.e2e_ms,
        "itl_p50_ms": percentile(gaps, 50),
        "itl_p99_ms": percentile(gaps, 99),
        "tokenize_ms": generation.tokenize_ms,
    }


def _gained(generation: Generation) -> int:
    """Tokens after the first step, over the whole batch. Of beams, only the returned sequence counts."""
    return sum(output.token_count for output in generation.outputs) - sum(generation.step_tokens[:1])


def _tpot_ms(generation: Generation) -> float | None:
    times, lengths = generation.step_times_ms, [output.token_count for output in generation.outputs]
    if len(times) < 2:
        return None
    # Where every step gives a token to each running sequence, a sequence's span ends at its own last token.
    in_step = generation.beams == 1 and max(lengths) == len(times)
    span_ms = sum(times[length - 1 if in_step else -1] - times[0] for length in lengths)
    gained = _gained(generation)
    return span_ms / gained if gained > 0 and span_ms > 0 else None


def _acceptance_rate(generation: Generation) -> float | None:
    """The counts of format 1 lack the last step."""
    if generation.drafted_tokens is None or generation.accepted_tokens is None:
        return None
    lengths = [output.token_count for output in generation.outputs]
    counts = guess_counts(
        lengths, generation.step_tokens, generation.drafted_tokens, generation.accepted_tokens
    )
    return counts[1] / counts[0] if counts and counts[0] else None


def _per_second(tokens: int, duration_ms: float | None) -> float | None:
    return 1000 * tokens / duration_ms if duration_ms and tokens else None


def repetition_figures(generation: Generation) -> Figures:
    output, end_is_unknown = generation.outputs[0], hides_its_end(generation)
    tokens = tuple(repetition_units(output))
    end = len(tokens) if output.end_token_at is None or output.token_ids is None else output.end_token_at
    return {
        **_repetition("", tokens, 0),
        **_repetition("answer_", () if end_is_unknown else tokens[:end], 0),
        **_repetition("tail_", tokens[end:], end),
    }


def _repetition(prefix: str, tokens: tuple[Hashable, ...], offset: int) -> Figures:
    figures = _repetition_of(tokens, offset)
    return {prefix + key: value for key, value in figures.items()}


# A row's trials mostly give the same tokens, and an answer without a tail is the whole output again.
@functools.lru_cache(maxsize=8)
def _repetition_of(tokens: tuple[Hashable, ...], offset: int) -> Figures:
    loop = repetition.find_loop(tokens)
    return {
        "repeat_4gram": repetition.repeated_share(tokens),
        "distinct_1": repetition.distinct_share(tokens, 1),
        "distinct_2": repetition.distinct_share(tokens, 2),
        "longest_run": repetition.longest_run(tokens),
        "loop_period": loop.period if loop else None,
        "loop_start": offset + loop.start if loop else None,
    }
