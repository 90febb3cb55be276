"""Declare every figure of generated text once, in `METRICS`, as a pure function of one stored generation.

A "step" is one pass of the model, which gives each sequence a token, or several with speculative decoding.
For a server, the steps are the chunks of its stream, and `generation.exchange` is set. The "answer" is the
output after any thought, up to the first end token. The "tail" is what fixed mode forces after that. A
metric's `span` is the part of a trial that it times: the "wait" for the first token, or the later "steps".
"""

import bisect
import functools
import itertools
import statistics
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

from ovbench.analysis.metrics import Figures, Headline, Metric, Timing, memory_metric, percentile
from ovbench.pipelines.text import repetition
from ovbench.pipelines.text.repetition_units import repetition_units, thought_and_answer_units
from ovbench.pipelines.text.streams import (
    chunks_are_not_steps,
    gaps_ms,
    hides_its_end,
    is_one_burst,
    stored_gaps_ms,
)
from ovbench.schema.trial import Generation, Trial, speculation_counts, why_steps_are_wrong

Formula = Callable[["Generated"], float | None]


def _tokens_after_first_step(generation: Generation) -> int:
    """Count the whole batch's tokens after its first step. Of beams, only the returned sequence counts."""
    all_tokens = sum(output.token_count for output in generation.outputs)
    if generation.exchange:
        # Thought that a server hides was written before its first chunk.
        all_tokens -= generation.exchange.hidden_tokens
    first_step_tokens = generation.step_tokens[0] if generation.step_tokens else 0
    return all_tokens - first_step_tokens


def _tpot_ms(generation: Generation) -> float | None:
    """Return the time per output token after the first step, or None if there is no such time."""
    times = generation.step_times_ms
    if len(times) < 2:
        return None
    lengths = [output.token_count for output in generation.outputs]
    if generation.beams == 1 and max(lengths) == len(times):
        # Every step gave a token to each running sequence, so a sequence's time ends at its own last token.
        end_times = [times[length - 1] for length in lengths]
    else:
        end_times = [times[-1]] * len(lengths)
    total_ms = sum(end_time - times[0] for end_time in end_times)
    tokens = _tokens_after_first_step(generation)
    if tokens > 0 and total_ms > 0:
        return total_ms / tokens
    return None


def _acceptance_rate(generation: Generation) -> float | None:
    """Return the share of draft tokens that were accepted, or None if none are known to have been drafted."""
    if generation.drafted_tokens is None or generation.accepted_tokens is None:
        return None
    if generation.exchange:
        # A server's counts are whole, and its chunks are not its steps.
        return generation.accepted_tokens / generation.drafted_tokens if generation.drafted_tokens else None
    lengths = [output.token_count for output in generation.outputs]
    # The counts in old results, of stored format 1, lack the last step. This completes them.
    counts = speculation_counts(
        lengths, generation.step_tokens, generation.drafted_tokens, generation.accepted_tokens
    )
    if counts is None:
        return None
    drafted, accepted = counts
    return accepted / drafted if drafted else None


def _per_second(tokens: int, duration_ms: float | None) -> float | None:
    return 1000 * tokens / duration_ms if duration_ms and tokens else None


def repetition_figures(generation: Generation) -> Figures:
    """Measure repetition in the first output, and under a prefix in its thought, answer and tail."""
    output = generation.outputs[0]
    tokens = tuple(repetition_units(output))
    answer_end = len(tokens)
    if output.end_token_at is not None and output.token_ids is not None:
        answer_end = output.end_token_at
    thought, answer = thought_and_answer_units(output, tokens[:answer_end])
    if hides_its_end(generation):
        answer = ()
    return {
        **_repetition_of(tokens, 0),
        **_with_prefix("thought_", _repetition_of(thought, 0)),
        **_with_prefix("answer_", _repetition_of(answer, len(thought))),
        **_with_prefix("tail_", _repetition_of(tokens[answer_end:], answer_end)),
    }


def _with_prefix(prefix: str, figures: Figures) -> Figures:
    return {prefix + key: value for key, value in figures.items()}


# A row's trials mostly give the same tokens, and an answer without a tail is the whole output again.
@functools.lru_cache(maxsize=8)
def _repetition_of(tokens: tuple[Hashable, ...], offset: int) -> Figures:
    """Measure repetition in a part of an output, which starts after `offset` tokens."""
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
    """A generation as the formulas see it, with what several of them need.

    Step times that contradict the call's own time or tokens are dropped, so no figure is made of them.
    """

    def __init__(self, generation: Generation, trial: Trial | None = None) -> None:
        if why_steps_are_wrong(generation):
            generation = generation.model_copy(update={"step_times_ms": (), "step_tokens": ()})
        self.generation = generation
        self.output = generation.outputs[0]
        self.times_ms = generation.step_times_ms
        self.gaps_ms = gaps_ms(generation)
        self.repetition = repetition_figures(generation)

        exchange = generation.exchange
        # Some servers hold their text back, and do not tell when the first token came.
        first_token_is_unseen = exchange and exchange.first_token_time == "unseen"
        self.ttft_ms = self.times_ms[0] if self.times_ms and not first_token_is_unseen else None
        was_held_back = exchange and is_one_burst(self.times_ms)
        self.tpot_ms = None if was_held_back else _tpot_ms(generation)

        self.peak_rss_mb: float | None = None
        self.energy_j: float | None = None
        # The worker's memory and this machine's energy are not a server's.
        if trial and not exchange:
            self.peak_rss_mb = trial.memory.peak_rss_mb if trial.memory else None
            self.energy_j = trial.energy_j


def _batch_throughput(generated: Generated) -> float | None:
    if not generated.tpot_ms:
        return None
    duration_ms = generated.times_ms[-1] - generated.times_ms[0]
    return _per_second(_tokens_after_first_step(generated.generation), duration_ms)


def _first_answer_ms(generated: Generated) -> float | None:
    """Return the time of the step that gave the answer's first token, or None if no such time is known."""
    generation = generated.generation
    output = generated.output
    if output.thinking_tokens is None or output.is_only_thought:
        return None
    exchange = generation.exchange
    if exchange and exchange.first_answer_ms is not None:
        return exchange.first_answer_ms
    if exchange and not output.answer:
        return None
    if output.thinking_tokens == 0:
        return generated.ttft_ms
    step = _step_of_token(generation, output.thinking_tokens)
    return None if step is None else generated.times_ms[step]


def _step_of_token(generation: Generation, token_index: int) -> int | None:
    """Return the index of the step that gave this token of the first sequence, or None if that is unknown."""
    step_count = len(generation.step_times_ms)
    longest = max(output.token_count for output in generation.outputs)
    if step_count >= longest:
        # Each step gave every running sequence one token.
        return token_index
    if len(generation.outputs) > 1 or not step_count:
        return None
    tokens_through_step = list(itertools.accumulate(generation.step_tokens))
    return bisect.bisect_right(tokens_through_step, token_index)


def _prefill_speed(generated: Generated) -> float | None:
    generation = generated.generation
    if generation.cache == "warm" and generation.cached_depth is None:
        return None
    read_tokens = generation.input_tokens - (generation.cached_depth or 0)
    return _per_second(read_tokens, generated.ttft_ms)


def _joules_per_token(generated: Generated) -> float | None:
    tokens = sum(output.token_count for output in generated.generation.outputs)
    return generated.energy_j / tokens if generated.energy_j and tokens else None


def _count(key: str, title: str, meaning: str, formula: Formula = lambda _: None) -> Metric:
    """Declare a number of tokens. A row has the low median of its trials, which is a whole number too."""
    return Metric(
        key, title, "tokens", digits=0, meaning=meaning, formula=formula, middle=statistics.median_low
    )


def _time(key: str, title: str, meaning: str, formula: Formula, digits: int = 2, **more: Any) -> Metric:
    return Metric(key, title, "ms", "lower", digits=digits, meaning=meaning, formula=formula, **more)


def _rate(key: str, title: str, meaning: str, formula: Formula, **more: Any) -> Metric:
    return Metric(key, title, "tokens/s", "higher", digits=1, meaning=meaning, formula=formula, **more)


def _repetition_metrics(key_prefix: str, title_suffix: str) -> Iterator[Metric]:
    """Declare the repetition metrics of one part of the output. Only the whole output's get `meaning`."""
    for metric in _REPETITION:
        key = key_prefix + metric.key
        meaning = "" if key_prefix else metric.meaning
        title = metric.title + title_suffix
        yield replace(metric, key=key, title=title, meaning=meaning, formula=_repetition_formula(key))


def _repetition_formula(key: str) -> Formula:
    return lambda generated: generated.repetition[key]


_REPETITION = (
    Metric("repeat_4gram", "Repeated 4-grams", "share", "lower", 1, "The share of 4-grams that came before."),
    Metric("distinct_1", "Distinct tokens", "share", "higher", 1, "Distinct tokens over all tokens."),
    Metric("distinct_2", "Distinct 2-grams", "share", "higher", 1, "Distinct 2-grams over all 2-grams."),
    _count("longest_run", "Longest run of one token", "The most times that one token stands in a row."),
    _count("loop_period", "Loop period", "The length of a cycle that runs to the end of the output."),
    _count("loop_start", "Loop start", "The number of tokens before that cycle begins."),
)
_REPETITION_METRICS = (
    *_repetition_metrics("", ""),
    *_repetition_metrics("thought_", " in the thought"),
    *_repetition_metrics("answer_", " in the answer"),
    *_repetition_metrics("tail_", " in the forced tail"),
)
REPETITION_KEYS = [metric.key for metric in _REPETITION_METRICS]
METRICS = (
    _count(
        "input_tokens",
        "Input length",
        "The tokens that were sent for one sequence, with the template.",
        lambda generated: generated.generation.input_tokens,
    ),
    _count(
        "cached_depth",
        "Cached context",
        "Of `input_tokens`, those that were cached to time [prefill at depth](sweeps.md#prefill-at-depth). "
        "Null in any other row.",
        lambda generated: generated.generation.cached_depth,
    ),
    _count(
        "output_tokens",
        "Output length",
        "The tokens that one sequence gave. An end token counts.",
        lambda generated: generated.output.token_count,
    ),
    _count(
        "end_token_at",
        "End of the answer",
        "The tokens up to and including the first end token or stop string. Null where none came.",
        lambda generated: generated.output.end_token_at,
    ),
    _time(
        "ttft_ms",
        "Time to first token",
        "TTFT: from the start of generation, with the prompt already tokenized, to the first token. "
        "VLMPipeline takes text, so its TTFT includes tokenizing.",
        lambda generated: generated.ttft_ms,
        digits=1,
        has_interval=True,
        span="wait",
        headline=Headline("TTFT", "starts answering soonest", "the shortest time to first token"),
    ),
    _count(
        "thinking_tokens",
        "Length of the thought",
        "The tokens that a [reasoning model](reasoning.md) wrote before its answer, with the marks around "
        "them. They are part of `output_tokens`.",
        lambda generated: generated.output.thinking_tokens,
    ),
    _time(
        "first_answer_ms",
        "Time to the answer",
        "From the start of generation to the first token after the thought. It is `ttft_ms` where there was "
        "no thought, and null where no answer came.",
        _first_answer_ms,
        digits=1,
        has_interval=True,
        span="steps",
    ),
    _time(
        "tpot_ms",
        "Time per output token",
        "TPOT: the time from the first step to the last, over the tokens that one sequence gained. "
        "Null for an output of one token. Of beams, only the returned sequence counts.",
        lambda generated: generated.tpot_ms,
        has_interval=True,
        span="steps",
        in_overview=True,
    ),
    _rate(
        "decode_tok_s",
        "Decode speed",
        "1000 / `tpot_ms`, which is the speed that one user sees.",
        lambda generated: _per_second(1, generated.tpot_ms),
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
        _batch_throughput,
        has_interval=True,
        span="steps",
    ),
    _rate(
        "prefill_tok_s",
        "Prefill speed",
        "`input_tokens`, less any `cached_depth`, over `ttft_ms`. Null where the prompt itself came from a "
        "cache, and so was not read.",
        _prefill_speed,
        has_interval=True,
        span="wait",
    ),
    _time(
        "e2e_ms",
        "Whole call",
        "The time of the whole call.",
        lambda generated: generated.generation.e2e_ms,
        digits=1,
        span="steps",
    ),
    _time(
        "itl_p50_ms",
        "Median gap between steps",
        "The median gap between two steps.",
        lambda generated: percentile(generated.gaps_ms, 50),
    ),
    _time(
        "itl_p99_ms",
        "99th percentile gap between steps",
        "The 99th percentile of those gaps, interpolated linearly.",
        lambda generated: percentile(generated.gaps_ms, 99),
    ),
    _time(
        "tokenize_ms",
        "Templating and tokenizing",
        "The time to apply the template and tokenize, which no other figure includes.",
        lambda generated: generated.generation.tokenize_ms,
    ),
    Metric(
        "acceptance_rate",
        "Draft tokens that were accepted",
        "share",
        "higher",
        meaning="Accepted over drafted tokens. Prompt lookup pads its drafts to `--assistant-tokens`, "
        "and the padding counts as drafted. Null where nothing was drafted, or where the sequences of a "
        "batch took different steps.",
        formula=lambda generated: _acceptance_rate(generated.generation),
    ),
    *_REPETITION_METRICS,
    memory_metric(
        "generation_peak_rss_mb",
        "Peak memory while generating",
        "The most memory that the worker held in a trial.",
        lambda generated: generated.peak_rss_mb,
    ),
    memory_metric(
        "device_memory_mb",
        "GPU or NPU memory",
        "What the GPU or NPU plugin reports as in use after a trial.",
        lambda generated: generated.generation.device_memory_mb,
    ),
    _time(
        "vision_ms",
        "Time for the pictures",
        "Of TTFT, the part that turned the pictures and the text into embeddings. Null without a picture.",
        lambda generated: generated.generation.vision_ms,
        span="wait",
    ),
    # This has no formula, since it needs the workload's schema. `analysis.row_values` gives it.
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
        "server, and with speculative decoding.",
        lambda generated: generated.generation.grammar_compile_ms,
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
    """Compute every metric of a generation, by its key. Memory and energy need the `trial`."""
    generated = Generated(generation, trial)
    return {metric.key: metric.formula(generated) for metric in METRICS}


def trial_figures(trial: Trial) -> Figures:
    """Compute every metric of a trial, by its key. A trial that is no generation has none."""
    if not isinstance(trial.payload, Generation):
        return {}
    return generation_figures(trial.payload, trial)


def trial_timing(trial: Trial) -> Timing | None:
    """Split a trial's time into the wait for its first token and its steps. None means that is not known."""
    generation = trial.payload
    if not isinstance(generation, Generation) or not generation.step_times_ms:
        return None
    if why_steps_are_wrong(generation) or chunks_are_not_steps(generation):
        return None
    wait_ms = generation.step_times_ms[0]
    steps_ms = stored_gaps_ms(generation)
    # Tokens that share a time stamp show no steps that could be checked for disturbances.
    if not steps_ms or min(steps_ms) <= 0:
        return Timing(wait_ms)
    return Timing(wait_ms, steps_ms)
