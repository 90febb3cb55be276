"""How a figure is declared, and the figures that every loaded model has."""

import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ovbench import registry
from ovbench.schema.axes import AXES
from ovbench.schema.model import Kind
from ovbench.schema.trial import Calls, Generation, Memory, Transcription, Trial, why_steps_are_wrong

Figures = dict[str, float | None]


class Headline(NamedTuple):
    """The words for a figure by which cases are ranked, compared and gated."""

    word: str
    claim: str
    best: str


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    digits: int = 1
    meaning: str = ""
    """For the manual's table."""
    formula: Callable[[Any], float | None] = lambda _: None
    """Of one sample: a pipeline's view of a trial, or the trials of a process."""
    middle: Callable[[Sequence[float]], float] = statistics.median
    """From the samples' figures to the row's. Times in ms and rates go by `typical` instead."""
    has_interval: bool = False
    headline: Headline | None = None

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    def loss(self, ratio: float) -> float:
        """The share of speed that was lost, or of waiting that was added."""
        return 1 - ratio if self.better == "higher" else ratio - 1

    def show(self, value: float | None) -> str:
        if value is None:
            return "-"
        return f"{value:.0%}" if self.unit == "share" else f"{value:,.{self.digits}f}"

    def show_range(self, values: Sequence[float]) -> str:
        """From the least to the most, with the unit."""
        ends = dict.fromkeys(self.show(pick(values, default=None)) for pick in (min, max))
        return f"{' to '.join(ends)} {self.unit}"


def memory_metric(key: str, title: str, meaning: str, formula: Callable[[Any], float | None]) -> Metric:
    return Metric(key, title, "MiB", "lower", 0, meaning, formula)


def _loading(trials: Sequence[Trial]) -> Memory | None:
    return next((trial.process.memory for trial in trials if trial.process), None)


def _first_request_ttft_ms(trials: Sequence[Trial]) -> float | None:
    if isinstance(heard := trials[0].payload, Transcription):
        return next(iter(heard.step_times_ms), None)
    first = next((trial.payload for trial in trials if isinstance(trial.payload, Generation)), None)
    return (
        first.step_times_ms[0] if first and first.step_times_ms and not why_steps_are_wrong(first) else None
    )


def cold_start_parts_s(trials: Sequence[Trial]) -> tuple[float, float, float] | None:
    """Of one process: the imports, the load, and the first request from its input to its first token."""
    process, first = trials[0].process, trials[0].payload
    if not process or process.import_s is None:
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


def _generation_increase_mb(trials: Sequence[Trial]) -> float | None:
    loading, peaks = _loading(trials), [trial.memory.peak_rss_mb for trial in trials if trial.memory]
    return max(max(peaks) - loading.rss_after_mb, 0) if loading and peaks else None


PROCESS_METRICS = (
    Metric(
        "load_s",
        "Load time",
        "s",
        "lower",
        digits=2,
        meaning="The time to load the tokenizer and the pipeline.",
        formula=lambda trials: next((trial.process.load_s for trial in trials if trial.process), None),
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
        lambda trials: next((one.memory.process_peak_rss_mb for one in reversed(trials) if one.memory), None),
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
SIZE = Metric("size_mb", "Size on disk", "MiB", "lower", 0, "The size of the model's weights on disk.")
_SETTINGS = (
    *(Metric(axis.key, axis.title, axis.unit, digits=0) for axis in AXES.values() if axis.title),
    Metric("prompt_id", "Prompt"),
    SIZE,
    Metric("label", "Model"),
    Metric("ratio", "Ratio of int4 weights", digits=2),
    Metric("cache_size", "KV cache size", "GB", digits=0),
)
# Not _s, which may be seconds or anything per second.
_SUFFIXES = {"_ms": "ms", "_mb": "MiB", "_tokens": "tokens"}


def trial_metrics(kind: Kind = "text") -> Sequence[Metric]:
    return registry.pipeline_part(kind).metrics


@functools.cache
def speed_metrics(kind: Kind = "text") -> dict[str, Metric]:
    """Those of a row of speed, in the order of its keys."""
    return _by_key((*trial_metrics(kind), *PROCESS_METRICS))


@functools.cache
def headlines(kind: Kind = "text") -> dict[str, Headline]:
    """By key, and rates before times."""
    ordered = sorted(trial_metrics(kind), key=lambda metric: metric.better != "higher")
    return {metric.key: metric.headline for metric in ordered if metric.headline}


def main_key(kind: Kind) -> str:
    """The figure by which cases are ranked first."""
    return next(iter(headlines(kind)))


@functools.cache
def metric_of(key: str) -> Metric:
    """The title and the unit of any key of a row."""
    if found := speed_metrics().get(key) or _by_key(_SETTINGS).get(key) or further_metrics().get(key):
        return found
    figure, _, end = key.rpartition("_")
    if end in ("low", "high") and (found := speed_metrics().get(figure) or further_metrics().get(figure)):
        return replace(found, key=key, title=f"{found.title}, {end} end of its interval")
    suffix = next((suffix for suffix in _SUFFIXES if key.endswith(suffix)), "")
    words = key.removesuffix(suffix).replace("_", " ").capitalize()
    return Metric(key, key if key.isupper() else words, _SUFFIXES.get(suffix, ""), digits=2)


def further_metrics() -> dict[str, Metric]:
    """Those of the features and of every pipeline, which takes importing them all."""
    parts = (*map(registry.pipeline_part, registry.PIPELINES), *registry.feature_parts())
    return _by_key(metric for part in parts for metric in part.metrics)


def _by_key(metrics: Iterable[Metric]) -> dict[str, Metric]:
    return {metric.key: metric for metric in metrics}


def percentile(values: Sequence[float], percent: int) -> float | None:
    """Interpolated linearly between the two nearest values, as NumPy's default is."""
    if not (ordered := sorted(values)):
        return None
    below, rest = divmod((len(ordered) - 1) * percent, 100)
    return (ordered[below] * (100 - rest) + ordered[below + 1] * rest) / 100 if rest else ordered[below]
