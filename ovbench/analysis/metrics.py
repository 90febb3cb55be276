"""How a figure is declared (`Metric`), and the figures of a worker process, which every loaded model has.

The figures of a single trial, such as TTFT, are declared by the pipeline, which is the code for one kind of
model. Every function here that takes `trials` gets all the trials of one process, in the order in which they
ran. The "gate" is the check behind --fail-slower.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from ovbench.schema.trial import Calls, Generation, Memory, Process, Transcription, Trial, why_steps_are_wrong

Figures = dict[str, float | None]
"""Figures by their metrics' keys. None stands for one that is unknown."""
Span = Literal["wait", "steps"]
"""A part of a trial that can be disturbed by itself: the wait for the first token, or the later steps."""

_MOST_DECIMALS_OF_A_RATE = 3


class Timing(NamedTuple):
    """Where the time of a trial went."""

    wait_ms: float
    """The time until the first token, or until a call's whole result."""
    steps_ms: Sequence[float] = ()
    """The time that each later decoding step took."""
    is_one_call: bool = False
    """Whether it is timed only as a whole, as an embedding or a transcription is."""


class Headline(NamedTuple):
    """The words for a figure by which cases are ranked, compared and gated."""

    word: str
    """Its name within a sentence, such as "decode speed"."""
    claim: str
    """What is said of a case that surely leads, such as "generates fastest"."""
    best: str
    """Its best value in words, such as "the highest decode speed"."""
    waits_for_the_prompt: bool = True
    """Whether a prefix cache or a client's clock changes it, as they do TTFT but not decode speed."""


@dataclass(frozen=True)
class Metric:
    """One figure of a row: how it is computed, averaged, compared and shown."""

    key: str
    title: str
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    digits: int = 1
    """The most decimals that it is shown with."""
    meaning: str = ""
    """Its description in the manual's table."""
    formula: Callable[[Any], float | None] = lambda _: None
    """Computes it from one trial, in the form its pipeline chooses, or from all the trials of one process."""
    middle: Callable[[Sequence[float]], float] = statistics.median
    """Averages the trials' figures into the row's. Timings take a geometric mean over processes instead."""
    has_interval: bool = False
    """Whether a row gets its confidence interval as KEY_low and KEY_high. A headline figure always does."""
    span: Span | None = None
    """The part of a trial that it times. Where that was disturbed, the trial does not count for it."""
    headline: Headline | None = None
    """Set for a figure by which cases are ranked, compared and gated."""
    in_overview: bool = False
    """Whether the overview of cases shows it beside the headline figures."""
    of_process: bool = False
    """Whether it covers all the workloads that a process ran."""
    tolerance: float | None = None
    """How much worse this figure may get before the gate calls the output wrong. A speed has none."""
    how_to_get: str = ""
    """A hint for a user who asks for it where no row has it."""
    percent_digits: int = 0
    """The decimals of a share, which is shown as a percentage."""

    @property
    def is_timing(self) -> bool:
        """Whether its noise grows with its size, so that it is averaged on logarithms."""
        return self.headline is not None or self.unit in ("ms", "tokens/s", "items/s")

    @property
    def heading(self) -> str:
        """The title with the unit, for a column or an axis."""
        return f"{self.title} ({self.unit})" if self.unit else self.title

    def loss(self, ratio: float) -> float:
        """Turn a ratio of new to old into the share of speed that was lost, or of waiting that was added."""
        return 1 - ratio if self.better == "higher" else ratio - 1

    def show(self, value: float | None) -> str:
        """Format a value for a table, without its unit. A share is shown as a percentage."""
        if value is None:
            return "-"
        if self.unit == "share":
            return f"{value:.{self.percent_digits}%}"
        decimals = self.decimals(value)
        return f"{round(value, decimals):,.{max(0, decimals)}f}"

    def decimals(self, value: float) -> int:
        """Return the decimals to round a value to. They are negative for tens, hundreds and so on.

        No timing is known to a thousandth, so a timing gets at most three significant digits.
        """
        is_time_or_rate = self.is_timing or self.unit == "s"
        if not value or not is_time_or_rate:
            return self.digits
        # A rate may need more decimals than `digits`, since a large model writes less than a token a second.
        # A time does not, since no clock here is finer than that.
        most = _MOST_DECIMALS_OF_A_RATE if self.better == "higher" else self.digits
        # The exponent is taken after rounding to three digits, so that 99.96 counts as 100.
        exponent = Decimal(f"{value:.2e}").adjusted()
        for_three_digits = 2 - exponent
        return min(most, for_three_digits)

    def show_range(self, values: Sequence[float]) -> str:
        """Format the least and the most of these values with the unit, or one value if they look alike."""
        least = self.show(min(values, default=None))
        most = self.show(max(values, default=None))
        if least == most:
            return f"{least} {self.unit}"
        return f"{least} to {most} {self.unit}"


def memory_metric(key: str, title: str, meaning: str, formula: Callable[[Any], float | None]) -> Metric:
    """Declare a figure of memory, in MiB."""
    # A worker keeps the memory that its longest workload took, even while it runs a short one.
    return Metric(key, title, "MiB", "lower", digits=0, meaning=meaning, formula=formula, of_process=True)


def process_of(trials: Sequence[Trial]) -> Process | None:
    """Return the record of how a process loaded its model, which is stored with one of its trials."""
    for trial in trials:
        if trial.process:
            return trial.process
    return None


def _load_s(trials: Sequence[Trial]) -> float | None:
    process = process_of(trials)
    if process and process.loaded_alone:
        return process.load_s
    return None


def _first_request_ttft_ms(trials: Sequence[Trial]) -> float | None:
    """Return the time to the first token of a process's first request.

    Return None for a model that writes no tokens, and where the step times are missing or contradictory.
    """
    first = trials[0].payload
    if isinstance(first, Transcription):
        return first.step_times_ms[0] if first.step_times_ms else None
    for trial in trials:
        generation = trial.payload
        if isinstance(generation, Generation):
            if generation.context_ms:
                # The first request was the one that read this trial's context.
                return None
            if not generation.step_times_ms or why_steps_are_wrong(generation):
                return None
            return generation.step_times_ms[0]
    return None


def cold_start_parts_s(trials: Sequence[Trial]) -> tuple[float, float, float] | None:
    """Split a process's start into its imports, its load, and its first request up to the first token.

    Return None if a part is unknown, or if another model was loading at the same time.
    """
    process = trials[0].process
    if not process or process.import_s is None or not process.loaded_alone:
        return None
    first = trials[0].payload
    if isinstance(first, Transcription) and first.step_times_ms:
        request_ms = first.step_times_ms[0]
    elif isinstance(first, Calls):
        # Without tokens, the whole result comes at once.
        request_ms = first.calls_ms[0]
    elif isinstance(first, Generation):
        ttft_ms = _first_request_ttft_ms(trials)
        if not ttft_ms:
            return None
        request_ms = (first.tokenize_ms or 0) + ttft_ms
    else:
        return None
    return process.import_s, process.load_s, request_ms / 1000


def _cold_start_s(trials: Sequence[Trial]) -> float | None:
    parts_s = cold_start_parts_s(trials)
    if parts_s is None:
        return None
    return sum(parts_s) or None


def _memory_while_loading(trials: Sequence[Trial]) -> Memory | None:
    process = process_of(trials)
    return process.memory if process else None


def _memory_of_trials(trials: Sequence[Trial]) -> list[Memory]:
    """Return the memory readings of a process's trials, or none if they would understate its need.

    A "short" trial generates only the start of an answer. A process that ran some workload only in those
    never needed its full KV cache.
    """
    run_in_full = {trial.workload_id for trial in trials if trial.phase == "measured"}
    run_in_short = {trial.workload_id for trial in trials if trial.phase == "short"}
    if run_in_short - run_in_full:
        return []
    return [trial.memory for trial in trials if trial.memory]


def _peak_mb(trials: Sequence[Trial]) -> float | None:
    readings = _memory_of_trials(trials)
    return readings[-1].process_peak_rss_mb if readings else None


def _load_peak_mb(trials: Sequence[Trial]) -> float | None:
    loading = _memory_while_loading(trials)
    return loading.peak_rss_mb if loading else None


def _load_increase_mb(trials: Sequence[Trial]) -> float | None:
    loading = _memory_while_loading(trials)
    if not loading:
        return None
    return loading.rss_after_mb - loading.rss_before_mb


def _generation_increase_mb(trials: Sequence[Trial]) -> float | None:
    loading = _memory_while_loading(trials)
    readings = _memory_of_trials(trials)
    if not loading or not readings:
        return None
    peak_mb = max(memory.peak_rss_mb for memory in readings)
    return max(peak_mb - loading.rss_after_mb, 0)


PROCESS_METRICS = (
    Metric(
        "load_s",
        "Load time",
        "s",
        "lower",
        digits=2,
        meaning="The time to load the tokenizer and the pipeline, where nothing else was loading.",
        formula=_load_s,
        of_process=True,
    ),
    Metric(
        "first_request_ttft_ms",
        "First token of the first request after loading",
        "ms",
        "lower",
        meaning="The TTFT of a process's very first request. It is slow, and no other figure includes it.",
        formula=_first_request_ttft_ms,
        of_process=True,
    ),
    Metric(
        "cold_start_s",
        "Cold start",
        "s",
        "lower",
        digits=2,
        meaning="From starting the process to its first token or result: "
        "[imports, load and first request](over-time.md#from-a-cold-start).",
        formula=_cold_start_s,
        middle=statistics.geometric_mean,
        has_interval=True,
        of_process=True,
    ),
    memory_metric(
        "peak_rss_mb",
        "Peak memory",
        "The most memory that the worker process ever held.",
        _peak_mb,
    ),
    memory_metric(
        "load_peak_rss_mb",
        "Peak memory while loading",
        "The most memory that the worker held while it loaded the model.",
        _load_peak_mb,
    ),
    memory_metric(
        "load_rss_increase_mb",
        "Memory that loading added",
        "How much more memory the worker held after loading than before.",
        _load_increase_mb,
    ),
    memory_metric(
        "generation_rss_increase_mb",
        "Memory that generating added",
        "The most memory that the trials of a process added to what loading had left.",
        _generation_increase_mb,
    ),
)
DISTURBED_SHARE = Metric(
    "disturbed_share",
    "Time set aside",
    "share",
    "lower",
    meaning="The share of measured time that was set aside.",
)
SIZE = Metric(
    "size_mb",
    "Size on disk",
    "MiB",
    "lower",
    digits=0,
    meaning="The size of the model's weights on disk. An MTP head counts only where it drafts.",
)


def percentile(values: Sequence[float], percent: int) -> float | None:
    """Return a percentile, interpolated linearly as NumPy's default is, or None if there are no values."""
    ordered = sorted(values)
    if not ordered:
        return None
    index, hundredths = divmod((len(ordered) - 1) * percent, 100)
    if not hundredths:
        return ordered[index]
    # The percentile lies between two values, so many hundredths of the way from the lower to the upper.
    lower = ordered[index]
    upper = ordered[index + 1]
    lower_weight = 100 - hundredths
    return (lower * lower_weight + upper * hundredths) / 100
