"""Every key that a row can have, and the metric behind each figure.

A `Metric` says how a figure is computed and shown. A pipeline runs one `kind` of model, such as "text", and a
feature is an optional ability, such as quality scoring. Each declares its metrics, and any other keys that it
gives to rows, in a "part" that the registry finds.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from ovbench import registry
from ovbench.analysis.metrics import DISTURBED_SHARE, PROCESS_METRICS, SIZE, Headline, Metric
from ovbench.schema.axes import AXES
from ovbench.schema.model import Kind

# The keys that are known without importing any pipeline or feature.
_CORE_KEYS = frozenset(
    (
        *("id", "kind", "source", "result", "host", "case", "workload", "date", "openvino_version"),
        *("label", "model", "execution_device", "inference_precision", "size_mb", "properties"),
        *("server", "server_version", "served_model", "model_file", "prompt_id", "turn", "mode", *AXES),
        *("trials", "failed_trials", "processes", "interval_basis", "null_reasons", "warnings"),
        *("disturbed_share", "short_trials"),
        *("estimates", "cache", "cached_depth", "clock", "streamed", "pipeline", "text", "answer"),
    )
)
_AXIS_METRICS = [Metric(axis.key, axis.title, axis.unit, digits=0) for axis in AXES.values() if axis.title]
# The titles and units of settings and a few other keys, for the axes of charts and for tables.
_SETTINGS = (
    *_AXIS_METRICS,
    Metric("prompt_id", "Prompt"),
    SIZE,
    DISTURBED_SHARE,
    Metric("label", "Model"),
    Metric("ratio", "Ratio of int4 weights", digits=2),
    Metric("cache_size", "KV cache size", "GB", digits=0),
)
# The suffix _s is left out, since it may mean seconds or anything per second.
_UNITS_BY_SUFFIX = {"_ms": "ms", "_mb": "MiB", "_tokens": "tokens"}


class _Declarations(Protocol):
    """What the catalogue reads from the part of a pipeline or a feature."""

    metrics: Sequence[Metric]
    keys: Sequence[str]


def trial_metrics(kind: Kind = "text") -> Sequence[Metric]:
    """Return the metrics that this kind's pipeline computes for each trial."""
    part: _Declarations = registry.pipeline_part(kind)
    return part.metrics


@functools.cache
def speed_metrics(kind: Kind = "text") -> dict[str, Metric]:
    """Return all metrics of a row of speed by their keys: those of a trial, and then those of a process."""
    return _by_key((*trial_metrics(kind), *PROCESS_METRICS))


@functools.cache
def headlines(kind: Kind = "text") -> dict[str, Headline]:
    """Return by key the figures by which cases are ranked, compared and gated. Rates come before times."""
    rates_first = sorted(trial_metrics(kind), key=lambda metric: metric.better != "higher")
    return {metric.key: metric.headline for metric in rates_first if metric.headline}


def main_key(kind: Kind) -> str:
    """Return the key of the figure by which cases are ranked first."""
    return next(iter(headlines(kind)))


@functools.cache
def metric_of(key: str) -> Metric:
    """Return the metric of any key, for its title and unit. One is made up for a key that is not declared."""
    # all_metrics() comes last, since it imports every feature.
    if metric := speed_metrics().get(key) or _by_key(_SETTINGS).get(key) or all_metrics().get(key):
        return metric
    figure_key, _, end = key.rpartition("_")
    if end in ("low", "high"):
        metric = speed_metrics().get(figure_key) or all_metrics().get(figure_key)
        if metric:
            return replace(metric, key=key, title=f"{metric.title}, {end} end of its interval")
    return _metric_from_spelling(key)


def _metric_from_spelling(key: str) -> Metric:
    """Make up a metric for a key that nothing declares. An OpenVINO property, in capitals, keeps its name."""
    if key.isupper():
        return Metric(key, key, digits=2)
    name = key
    unit = ""
    for suffix, unit_of_suffix in _UNITS_BY_SUFFIX.items():
        if key.endswith(suffix):
            name = key.removesuffix(suffix)
            unit = unit_of_suffix
    title = name.replace("_", " ").capitalize()
    return Metric(key, title, unit, digits=2)


@functools.cache
def is_key(key: str) -> bool:
    """Tell whether any row can have this key."""
    # The cheap answers come first, since the last imports every feature.
    return key in _CORE_KEYS or key in _keys_of(speed_metrics().values()) or key in all_keys()


def all_keys() -> set[str]:
    """Return every key that a row can have. This imports all pipelines and features."""
    keys = _keys_of([*PROCESS_METRICS, *all_metrics().values()]) | _CORE_KEYS
    for part in _all_parts():
        keys.update(part.keys)
    return keys


def _keys_of(metrics: Iterable[Metric]) -> set[str]:
    """Return the metrics' keys, with those of both ends of their intervals."""
    keys = set()
    for metric in metrics:
        keys |= {metric.key, f"{metric.key}_low", f"{metric.key}_high"}
    return keys


def _all_parts() -> list[_Declarations]:
    pipeline_parts = [registry.pipeline_part(kind) for kind in registry.PIPELINES]
    return [*pipeline_parts, *registry.feature_parts()]


def all_metrics() -> dict[str, Metric]:
    """Return by key the metrics that any pipeline or feature declares. This imports all of them."""
    metrics: dict[str, Metric] = {}
    for part in _all_parts():
        metrics |= _by_key(part.metrics)
    return metrics


def _by_key(metrics: Iterable[Metric]) -> dict[str, Metric]:
    return {metric.key: metric for metric in metrics}
