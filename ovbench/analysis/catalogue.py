"""Every key that a row can have, and the metric behind each figure."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from ovbench import registry
from ovbench.analysis.metrics import DISTURBED_SHARE, PROCESS_METRICS, SIZE, Headline, Metric
from ovbench.schema.axes import AXES
from ovbench.schema.model import Kind

_CORE_KEYS = frozenset(
    (
        *("id", "kind", "source", "result", "host", "case", "workload", "date", "openvino_version"),
        *("label", "model", "execution_device", "inference_precision", "size_mb", "properties"),
        *("server", "server_version", "served_model", "model_file", "prompt_id", "turn", "mode", *AXES),
        *("trials", "failed_trials", "processes", "interval_basis", "null_reasons", "warnings"),
        *("disturbed_share", "short_trials"),
        *("estimates", "cache", "clock", "streamed", "pipeline", "text", "answer"),
    )
)
_SETTINGS = (
    *(Metric(axis.key, axis.title, axis.unit, digits=0) for axis in AXES.values() if axis.title),
    Metric("prompt_id", "Prompt"),
    SIZE,
    DISTURBED_SHARE,
    Metric("label", "Model"),
    Metric("ratio", "Ratio of int4 weights", digits=2),
    Metric("cache_size", "KV cache size", "GB", digits=0),
)
# Not _s, which may be seconds or anything per second.
_SUFFIXES = {"_ms": "ms", "_mb": "MiB", "_tokens": "tokens"}


class _Declarations(Protocol):
    """What the catalogue reads from the part of a pipeline or a feature."""

    metrics: Sequence[Metric]
    keys: Sequence[str]


def trial_metrics(kind: Kind = "text") -> Sequence[Metric]:
    part: _Declarations = registry.pipeline_part(kind)
    return part.metrics


@functools.cache
def speed_metrics(kind: Kind = "text") -> dict[str, Metric]:
    """Give the metrics of a row of speed, in the order of its keys."""
    return _by_key((*trial_metrics(kind), *PROCESS_METRICS))


@functools.cache
def headlines(kind: Kind = "text") -> dict[str, Headline]:
    """Give the figures by which cases are ranked, compared and gated. Rates come before times."""
    ordered = sorted(trial_metrics(kind), key=lambda metric: metric.better != "higher")
    return {metric.key: metric.headline for metric in ordered if metric.headline}


def main_key(kind: Kind) -> str:
    """Name the figure by which cases are ranked first."""
    return next(iter(headlines(kind)))


@functools.cache
def metric_of(key: str) -> Metric:
    """Give the title and the unit of any key, also of one that a user chose, such as a property."""
    if found := speed_metrics().get(key) or _by_key(_SETTINGS).get(key) or all_metrics().get(key):
        return found
    figure, _, end = key.rpartition("_")
    if end in ("low", "high") and (found := speed_metrics().get(figure) or all_metrics().get(figure)):
        return replace(found, key=key, title=f"{found.title}, {end} end of its interval")
    suffix = next((suffix for suffix in _SUFFIXES if key.endswith(suffix)), "")
    words = key.removesuffix(suffix).replace("_", " ").capitalize()
    return Metric(key, key if key.isupper() else words, _SUFFIXES.get(suffix, ""), digits=2)


@functools.cache
def is_key(key: str) -> bool:
    """Tell whether any row can have this key."""
    # The cheap answers come first, since the last imports every feature.
    return key in _CORE_KEYS or key in _keys_of(speed_metrics().values()) or key in all_keys()


def all_keys() -> set[str]:
    keys = _keys_of([*PROCESS_METRICS, *all_metrics().values()]) | _CORE_KEYS
    for part in _all_parts():
        keys.update(part.keys)
    return keys


def _keys_of(metrics: Iterable[Metric]) -> set[str]:
    return {metric.key + end for metric in metrics for end in ("", "_low", "_high")}


def _all_parts() -> list[_Declarations]:
    return [*map(registry.pipeline_part, registry.PIPELINES), *registry.feature_parts()]


def all_metrics() -> dict[str, Metric]:
    return _by_key(metric for part in _all_parts() for metric in part.metrics)


def _by_key(metrics: Iterable[Metric]) -> dict[str, Metric]:
    return {metric.key: metric for metric in metrics}
