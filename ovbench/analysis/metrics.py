"""How a figure is declared, and the figures that every loaded model has."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from ovbench.schema.trial import Calls, Generation, Memory, Transcription, Trial, why_steps_are_wrong

Figures = dict[str, float | None]
Span = Literal["wait", "steps"]
"""A part of a trial that can be disturbed by itself."""


class Timing(NamedTuple):
    """Where the time of a trial went."""

    wait_ms: float
    """For the first token, or for a call's whole result."""
    steps_ms: Sequence[float] = ()
    is_one_call: bool = False


_MOST_DECIMALS_OF_A_RATE = 3


class Headline(NamedTuple):
    """The words for a figure by which cases are ranked, compared and gated."""

    word: str
    claim: str
    best: str
    waits_for_the_prompt: bool = True
    """Whether a prefix cache or a client's clock changes it, as they do TTFT but not decode speed."""


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    digits: int = 1
    """The most decimals that it is shown with."""
    meaning: str = ""
    """For the manual's table."""
    formula: Callable[[Any], float | None] = lambda _: None
    """Of one sample: a pipeline's view of a trial, or the trials of a process."""
    middle: Callable[[Sequence[float]], float] = statistics.median
    """From the samples' figures to the row's. Timings go by `typical` instead."""
    has_interval: bool = False
    span: Span | None = None
    """The part of a trial that it times. Where that was disturbed, the trial does not count for it."""
    headline: Headline | None = None
    in_overview: bool = False
    of_process: bool = False
    """Whether it covers all the workloads that a process ran."""
    tolerance: float | None = None
    """How much worse this figure may get before the gate calls the output wrong. A speed has none."""
    how_to_get: str = ""
    """For a user who asks for it where no row has it."""
    percent_digits: int = 0
    """The decimals of a share, which is shown as a percentage."""

    @property
    def is_timing(self) -> bool:
        """Whether its noise grows with its size, so that it is averaged on logarithms."""
        return self.headline is not None or self.unit in ("ms", "tokens/s", "items/s")

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    def loss(self, ratio: float) -> float:
        """The share of speed that was lost, or of waiting that was added."""
        return 1 - ratio if self.better == "higher" else ratio - 1

    def show(self, value: float | None) -> str:
        if value is None:
            return "-"
        if self.unit == "share":
            return f"{value:.{self.percent_digits}%}"
        decimals = self.decimals(value)
        return f"{round(value, decimals):,.{max(0, decimals)}f}"

    def decimals(self, value: float) -> int:
        """No timing is known to a thousandth, so it gets three significant digits."""
        if not value or not (self.is_timing or self.unit == "s"):
            return self.digits
        # A large model writes less than a token a second, but no clock here is finer than a time's decimals.
        most = _MOST_DECIMALS_OF_A_RATE if self.better == "higher" else self.digits
        return min(most, -Decimal(f"{value:.2e}").adjusted() + 2)

    def show_range(self, values: Sequence[float]) -> str:
        """From the least to the most, with the unit."""
        ends = dict.fromkeys(self.show(pick(values, default=None)) for pick in (min, max))
        return f"{' to '.join(ends)} {self.unit}"


def memory_metric(key: str, title: str, meaning: str, formula: Callable[[Any], float | None]) -> Metric:
    # A worker keeps the memory that its longest workload took, even while it runs a short one.
    return Metric(key, title, "MiB", "lower", 0, meaning, formula, of_process=True)


def _loading(trials: Sequence[Trial]) -> Memory | None:
    return next((trial.process.memory for trial in trials if trial.process), None)


def _load_s(trials: Sequence[Trial]) -> float | None:
    process = next((trial.process for trial in trials if trial.process), None)
    return process.load_s if process and process.loaded_alone else None


def _first_request_ttft_ms(trials: Sequence[Trial]) -> float | None:
    if isinstance(heard := trials[0].payload, Transcription):
        return next(iter(heard.step_times_ms), None)
    first = next((trial.payload for trial in trials if isinstance(trial.payload, Generation)), None)
    return (
        first.step_times_ms[0] if first and first.step_times_ms and not why_steps_are_wrong(first) else None
    )


def cold_start_parts_s(trials: Sequence[Trial]) -> tuple[float, float, float] | None:
    """Split a process's start into its imports, its load, and its first request up to the first token."""
    process, first = trials[0].process, trials[0].payload
    if not process or process.import_s is None or not process.loaded_alone:
        return None
    if isinstance(first, Transcription) and first.step_times_ms:
        request_ms = first.step_times_ms[0]
    elif isinstance(first, Calls):
        # Without tokens, the whole result comes at once.
        request_ms = first.calls_ms[0]
    elif isinstance(first, Generation) and (ttft_ms := _first_request_ttft_ms(trials)):
        request_ms = (first.tokenize_ms or 0) + ttft_ms
    else:
        return None
    return process.import_s, process.load_s, request_ms / 1000


def _memory_of_whole_work(trials: Sequence[Trial]) -> list[Memory]:
    """A process that gave only the start of some answer never needed its full KV cache."""
    whole = {trial.workload_id for trial in trials if trial.phase == "measured"}
    if any(trial.phase == "short" and trial.workload_id not in whole for trial in trials):
        return []
    return [trial.memory for trial in trials if trial.memory]


def _peak_mb(trials: Sequence[Trial]) -> float | None:
    readings = _memory_of_whole_work(trials)
    return readings[-1].process_peak_rss_mb if readings else None


def _generation_increase_mb(trials: Sequence[Trial]) -> float | None:
    loading = _loading(trials)
    peaks = [memory.peak_rss_mb for memory in _memory_of_whole_work(trials)]
    return max(max(peaks) - loading.rss_after_mb, 0) if loading and peaks else None


_OF_A_PROCESS = (
    Metric(
        "load_s",
        "Load time",
        "s",
        "lower",
        digits=2,
        meaning="The time to load the tokenizer and the pipeline, where nothing else was loading.",
        formula=_load_s,
    ),
    Metric(
        "first_request_ttft_ms",
        "First token of the first request after loading",
        "ms",
        "lower",
        meaning="The TTFT of a process's very first request. It is slow, and no other figure includes it.",
        formula=_first_request_ttft_ms,
    ),
    Metric(
        "cold_start_s",
        "Cold start",
        "s",
        "lower",
        digits=2,
        meaning="From starting the process to its first token or result: "
        "[imports, load and first request](over-time.md#from-a-cold-start).",
        formula=lambda trials: sum(cold_start_parts_s(trials) or ()) or None,
        middle=statistics.geometric_mean,
        has_interval=True,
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
        lambda trials: memory.peak_rss_mb if (memory := _loading(trials)) else None,
    ),
    memory_metric(
        "load_rss_increase_mb",
        "Memory that loading added",
        "How much more memory the worker held after loading than before.",
        lambda trials: memory.rss_after_mb - memory.rss_before_mb if (memory := _loading(trials)) else None,
    ),
    memory_metric(
        "generation_rss_increase_mb",
        "Memory that generating added",
        "The most memory that the trials of a process added to what loading had left.",
        _generation_increase_mb,
    ),
)
PROCESS_METRICS = tuple(replace(metric, of_process=True) for metric in _OF_A_PROCESS)
DISTURBED_SHARE = Metric(
    "disturbed_share",
    "Time set aside",
    "share",
    "lower",
    meaning="The share of measured time that was set aside.",
)
SIZE = Metric("size_mb", "Size on disk", "MiB", "lower", 0, "The size of the model's weights on disk.")


def percentile(values: Sequence[float], percent: int) -> float | None:
    """Interpolated linearly between the two nearest values, as NumPy's default is."""
    if not (ordered := sorted(values)):
        return None
    below, rest = divmod((len(ordered) - 1) * percent, 100)
    return (ordered[below] * (100 - rest) + ordered[below + 1] * rest) / 100 if rest else ordered[below]
