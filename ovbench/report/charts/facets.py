"""Sort rows into panels and series by whatever differs among them, so that a chart pools nothing."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ovbench.analysis.conditions import conditions, marked
from ovbench.analysis.metrics import Metric
from ovbench.analysis.names import trait_word
from ovbench.analysis.selection import is_number
from ovbench.analysis.traits import RECIPE_KEYS
from ovbench.schema.case import NAMED_PROPERTIES

Point = Mapping[str, Any]
"""A row's values, with its properties among them."""
Panels = dict[str, dict[str, list[Point]]]
"""By the panel's title, then by the name of the series."""

_CASE_KEYS = (
    *("label", "weights", "device", "threads", "core_type", "pinning", "attention", "kv_precision"),
    *("prefix_cache", "compile_cache", "draft_model", "prompt_lookup", "assistant_tokens", "lora", "python"),
    *RECIPE_KEYS,
)
_PROPERTIES = {**NAMED_PROPERTIES, "threads": "INFERENCE_NUM_THREADS"}
# What comes with the value of a key: a device's own defaults, a model's weights, or another spelling of it.
_IMPLIED = {
    **dict.fromkeys(("device", "host"), ("threads", "attention", "kv_precision")),
    **dict.fromkeys(("prompt_lookup", "draft_model"), ("assistant_tokens",)),
    "label": ("weights", *RECIPE_KEYS, "attention", "kv_precision"),
    **{name: (key,) for key, name in _PROPERTIES.items()},
}
_WORK_KEYS = (
    *("prompt_id", "turn", "depth", "max_new_tokens", "batch", "beams"),
    *("concurrency", "rate", "text_id"),
)
_PLAIN_WORDS = {"host", "result", "case", "label", "model", "workload", "prompt_id", "source"}


def in_a_title(metric: Metric) -> str:
    return metric.title if metric.title[:2].isupper() else metric.title[0].lower() + metric.title[1:]


def case_keys(points: Iterable[Point]) -> list[str]:
    properties = dict.fromkeys(key for point in points for key in point.get("properties") or ())
    return [*_CASE_KEYS, *(name for name in properties if name not in _PROPERTIES.values())]


def is_setting(key: str, points: Sequence[Point]) -> bool:
    """Chosen by the plan, as opposed to measured."""
    return key in (*case_keys(points), *_PROPERTIES.values(), *_WORK_KEYS, "input_tokens") or not all(
        is_number(point[key]) for point in points if point.get(key) is not None
    )


def arranged(points: Sequence[Point], axes: Sequence[str], hue: str | None = None) -> Panels:
    """What differs among the cases makes series, and what differs in their work makes panels."""
    taken = {*axes, *filter(None, [hue])}
    if "case" in taken:
        taken |= {*case_keys(points), "result"}
    if "workload" in taken:
        taken |= set(_WORK_KEYS)
    if "input_tokens" in taken:
        taken |= {"prompt_id", "turn", "depth", "workload"}
    leading = [axis for axis in axes if axis in _IMPLIED]
    taken |= {key for axis in leading for key in _IMPLIED[axis] if not _splitting(points, leading, [key], ())}
    of_cases = _splitting(points, [hue] if hue else [], case_keys(points), taken)
    if "host" not in taken and len({point["host"] for point in points}) > 1:
        of_cases.append("host")
    of_work = _splitting(points, [], [*_WORK_KEYS, "mode"], taken)
    # What is left shows only where two rows would fall on one spot, as a case that was measured twice.
    spot = [*axes, *filter(None, [hue]), *of_cases, *of_work]
    of_cases += _splitting(points, spot, ["result", "case"], taken)
    of_work += _splitting(points, [*spot, *of_cases], ["workload"], taken)
    series_keys, panel_keys = ([hue], [*of_cases, *of_work]) if hue else (of_cases, of_work)
    panels: Panels = defaultdict(lambda: defaultdict(list))
    for point in points:
        panels[words(point, panel_keys)][marked(words(point, series_keys), conditions(point))].append(point)
    return panels


def words(point: Point, keys: Iterable[str]) -> str:
    keys = list(keys)
    said = ", ".join(filter(None, (_word(point, key) for key in keys)))
    return said or ("default" if keys else "")


def _word(point: Point, key: str) -> str:
    value = point.get(key)
    if key == "text_id":
        return str(point.get("text_name") or "")
    if key == "mode" and value:
        return f"{value} mode"
    return str(value or "") if key in _PLAIN_WORDS else trait_word(key, value)


def _splitting(
    points: Sequence[Point], given: Sequence[str], candidates: Iterable[str], taken: Collection[str]
) -> list[str]:
    """The candidates that tell apart points which the keys before them do not."""
    groups: list[object] = [tuple(point.get(key) for key in given) for point in points]
    found, count = [], len(set(groups))
    for key in candidates:
        finer: list[object] = [(group, point.get(key)) for group, point in zip(groups, points, strict=True)]
        if key not in taken and len(set(finer)) > count:
            groups, count = finer, len(set(finer))
            found.append(key)
    return found
