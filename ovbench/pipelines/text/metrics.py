"""Every figure of generated text, declared once, as a pure function of one stored generation."""

import functools
import operator
import re
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ovbench.analysis.metrics import Figures, Headline, Metric, Timing, memory_metric, percentile
from ovbench.pipelines.text import repetition
from ovbench.schema.trial import Generation, Output, Trial, speculation_counts, why_steps_are_wrong

# Words and single marks. Scripts that put no space between words go by the character.
_UNSPACED = "\\u0e00-\\u0eff\\u1000-\\u109f\\u1780-\\u17ff\\u3040-\\u30ff\\u3400-\\u9fff"
_TEXT_UNIT = re.compile(rf"[^\W_{_UNSPACED}]{{1,32}}|\S|\n")
_UNSPACED_RUN = re.compile(rf"([^\W_]{{1,16}}?)\1{{{repetition.MIN_LOOP_TOKENS - 1},}}")
# No model takes a step in this time, but a client reads a buffered chunk in it.
_BURST_GAP_MS, _FEWEST_STEPS_OF_A_BURST = 0.25, 8

Formula = Callable[["Generated"], float | None]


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
    """A server was made to go on, and no token ids show where the answer would have ended."""
    forced = generation.exchange and generation.exchange.length_forced_by not in (None, "none")
    return bool(forced) and generation.outputs[0].end_token_at is None and generation.stop_token_ids is None


def repetition_units(output: Output) -> repetition.Tokens:
    """The token ids, or where a server sent none, the words of the text."""
    if output.token_ids is not None:
        return output.token_ids
    words = _words(output.text)
    # The limit may have cut the last word, which would hide a loop that runs to the end.
    cut = output.finish_reason != "stop" and not repetition.find_loop(words)
    return words[:-1] if cut and repetition.find_loop(words[:-1]) else words


def _words(text: str) -> list[str]:
    """Split a text into words and marks, and a run such as GGGGGGGG into its repeats."""
    words, position = [], 0
    for run in _UNSPACED_RUN.finditer(text):
        words += _TEXT_UNIT.findall(text[position : run.start()])
        words += _TEXT_UNIT.findall(run[1]) * (len(run[0]) // len(run[1]))
        position = run.end()
    return words + _TEXT_UNIT.findall(text[position:])


def _chunks_are_not_steps(generation: Generation) -> bool:
    return bool(generation.exchange and generation.exchange.steps_estimated) or came_in_bursts(generation)


def _intervals_ms(generation: Generation) -> list[float]:
    return list(map(operator.sub, generation.step_times_ms[1:], generation.step_times_ms))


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
    counts = speculation_counts(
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


class Generated:
    """A generation as the formulas see it, with what several of them need."""

    def __init__(self, generation: Generation, trial: Trial | None = None) -> None:
        if why_steps_are_wrong(generation):
            generation = generation.model_copy(update={"step_times_ms": (), "step_tokens": ()})
        self.generation = generation
        self.output = generation.outputs[0]
        self.times_ms, exchange = generation.step_times_ms, generation.exchange
        unseen = exchange and exchange.first_token_time == "unseen"
        self.ttft_ms = self.times_ms[0] if self.times_ms and not unseen else None
        self.tpot_ms = None if exchange and is_one_burst(self.times_ms) else _tpot_ms(generation)
        self.gaps_ms = gaps_ms(generation)
        self.repetition = repetition_figures(generation)
        # The worker's memory and this machine's energy are not a server's.
        self.memory = trial.memory if trial and not exchange else None
        self.energy_j = trial.energy_j if trial and not exchange else None


def _count(key: str, title: str, meaning: str, formula: Formula) -> Metric:
    return Metric(key, title, "tokens", None, 0, meaning, formula, statistics.median_low)


def _time(key: str, title: str, meaning: str, formula: Formula, digits: int = 2, **more: Any) -> Metric:
    return Metric(key, title, "ms", "lower", digits, meaning, formula, **more)


def _rate(key: str, title: str, meaning: str, formula: Formula, **more: Any) -> Metric:
    return Metric(key, title, "tokens/s", "higher", 1, meaning, formula, **more)


def _of_repetition(prefix: str, scope: str) -> Iterator[Metric]:
    for metric in _REPETITION:
        key = prefix + metric.key
        yield replace(
            metric,
            key=key,
            title=metric.title + scope,
            meaning="" if prefix else metric.meaning,
            formula=lambda one, key=key: one.repetition[key],  # type: ignore[misc]
        )


def _joules_per_token(one: Generated) -> float | None:
    tokens = sum(output.token_count for output in one.generation.outputs)
    return one.energy_j / tokens if one.energy_j and tokens else None


_REPETITION = (
    Metric("repeat_4gram", "Repeated 4-grams", "share", "lower", 1, "The share of 4-grams that came before."),
    Metric("distinct_1", "Distinct tokens", "share", "higher", 1, "Distinct tokens over all tokens."),
    Metric("distinct_2", "Distinct 2-grams", "share", "higher", 1, "Distinct 2-grams over all 2-grams."),
    *(
        Metric(key, title, "tokens", None, 0, meaning, middle=statistics.median_low)
        for key, title, meaning in (
            ("longest_run", "Longest run of one token", "The most times that one token stands in a row."),
            ("loop_period", "Loop period", "The length of a cycle that runs to the end of the output."),
            ("loop_start", "Loop start", "The number of tokens before that cycle begins."),
        )
    ),
)
REPETITION_KEYS = [prefix + metric.key for prefix in ("", "answer_", "tail_") for metric in _REPETITION]
METRICS = (
    _count(
        "input_tokens",
        "Input length",
        "The tokens that were sent for one sequence, with the template.",
        lambda one: one.generation.input_tokens,
    ),
    _count(
        "output_tokens",
        "Output length",
        "The tokens that one sequence gave. An end token counts.",
        lambda one: one.output.token_count,
    ),
    _count(
        "end_token_at",
        "End of the answer",
        "The tokens up to and including the first end token or stop string. Null where none came.",
        lambda one: one.output.end_token_at,
    ),
    _time(
        "ttft_ms",
        "Time to first token",
        "TTFT: from the start of generation, with the prompt already tokenized, to the first token. "
        "VLMPipeline takes text, so its TTFT includes tokenizing.",
        lambda one: one.ttft_ms,
        digits=1,
        has_interval=True,
        span="wait",
        headline=Headline("TTFT", "starts answering soonest", "the shortest time to first token"),
    ),
    _time(
        "tpot_ms",
        "Time per output token",
        "TPOT: the time from the first step to the last, over the tokens that one sequence gained. "
        "Null for an output of one token. Of beams, only the returned sequence counts.",
        lambda one: one.tpot_ms,
        has_interval=True,
        span="steps",
        in_overview=True,
    ),
    _rate(
        "decode_tok_s",
        "Decode speed",
        "1000 / `tpot_ms`, which is the speed that one user sees.",
        lambda one: _per_second(1, one.tpot_ms),
        has_interval=True,
        span="steps",
        headline=Headline(
            "decode speed", "generates fastest", "the highest decode speed", waits_for_the_prompt=False
        ),
    ),
    _rate(
        "total_tok_s",
        "Batch throughput",
        "The tokens that the whole batch gained after its first step, per second.",
        lambda one: _per_second(_gained(one.generation), one.tpot_ms and one.times_ms[-1] - one.times_ms[0]),
        has_interval=True,
        span="steps",
    ),
    _rate(
        "prefill_tok_s",
        "Prefill speed",
        "`input_tokens` over `ttft_ms`. Null where the prompt came from a cache, and so was not read.",
        lambda one: (
            None if one.generation.cache == "warm" else _per_second(one.generation.input_tokens, one.ttft_ms)
        ),
        has_interval=True,
        span="wait",
    ),
    _time(
        "e2e_ms",
        "Whole call",
        "The time of the whole call.",
        lambda one: one.generation.e2e_ms,
        digits=1,
        span="steps",
    ),
    _time(
        "itl_p50_ms",
        "Median gap between steps",
        "The median gap between two steps.",
        lambda one: percentile(one.gaps_ms, 50),
    ),
    _time(
        "itl_p99_ms",
        "99th percentile gap between steps",
        "The 99th percentile of those gaps, interpolated linearly.",
        lambda one: percentile(one.gaps_ms, 99),
    ),
    _time(
        "tokenize_ms",
        "Templating and tokenizing",
        "The time to apply the template and tokenize, which no other figure includes.",
        lambda one: one.generation.tokenize_ms,
    ),
    Metric(
        "acceptance_rate",
        "Guessed tokens that were accepted",
        "share",
        "higher",
        meaning="Accepted over guessed tokens. Prompt lookup pads its guesses to `--assistant-tokens`, "
        "and the padding counts as guessed. Null where nothing was guessed, or where the sequences of a "
        "batch took different steps.",
        formula=lambda one: _acceptance_rate(one.generation),
    ),
    *_of_repetition("", ""),
    *_of_repetition("answer_", " in the answer"),
    *_of_repetition("tail_", " in the forced tail"),
    memory_metric(
        "generation_peak_rss_mb",
        "Peak memory while generating",
        "The most memory that the worker held in a trial.",
        lambda one: one.memory and one.memory.peak_rss_mb,
    ),
    memory_metric(
        "device_memory_mb",
        "GPU or NPU memory",
        "What the GPU or NPU plugin reports as in use after a trial.",
        lambda one: one.generation.device_memory_mb,
    ),
    _time(
        "vision_ms",
        "Time for the pictures",
        "Of TTFT, the part that turned the pictures and the text into embeddings. Null without a picture.",
        lambda one: one.generation.vision_ms,
        span="wait",
    ),
    Metric(
        "valid_share",
        "Valid answers",
        "share",
        "higher",
        meaning="The share of answers that are JSON and follow [their schema](structured-output.md).",
        tolerance=0.1,
    ),
    _time(
        "grammar_compile_ms",
        "First compiling of the grammar",
        "What a schema's first use in a process took to compile it, which TTFT does not include. Null for a "
        "server, and with guessing.",
        lambda one: one.generation.grammar_compile_ms,
        digits=1,
    ),
    Metric(
        "joules_per_token",
        "Processor energy per output token",
        "J",
        "lower",
        digits=3,
        meaning="The RAPL energy of all processor packages during the call, over its output tokens. It "
        "includes idle power and other processes, but no discrete GPU. Only Linux tells it, usually to root.",
        formula=_joules_per_token,
    ),
)


def generation_figures(generation: Generation, trial: Trial | None = None) -> Figures:
    generated = Generated(generation, trial)
    return {metric.key: metric.formula(generated) for metric in METRICS}


def trial_figures(trial: Trial) -> Figures:
    return generation_figures(trial.payload, trial) if isinstance(trial.payload, Generation) else {}


def trial_timing(trial: Trial) -> Timing | None:
    generation = trial.payload
    if not isinstance(generation, Generation) or not generation.step_times_ms:
        return None
    if why_steps_are_wrong(generation) or _chunks_are_not_steps(generation):
        return None
    steps_ms = _intervals_ms(generation)
    # Tokens with one stamp are no steps that could be judged.
    return Timing(generation.step_times_ms[0], steps_ms if min(steps_ms, default=0) > 0 else ())
