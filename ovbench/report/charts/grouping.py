"""Sort the points of a chart into panels and series, so that unlike measurements are never pooled.

A point is a row: the figures of one case (a model with its device and settings) for one workload (a prompt
with its lengths). A key names one of a row's values.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ovbench.analysis.row_names import condition_marks, prompt_in_words, with_marks
from ovbench.analysis.rows import Row, is_number
from ovbench.schema.axes import CASE_AXES, NAMED_PROPERTIES, RECIPE_KEYS, WORKLOAD_AXES, trait_word

Panels = dict[str, dict[str, list[Row]]]
"""Points by the title of their panel, and then by the name of their series."""

_CASE_KEYS = ("label", *(axis.key for axis in CASE_AXES))
_WORKLOAD_KEYS = (
    "prompt_id",
    "turn",
    # This comes before the limit on tokens, which it may raise.
    "thinking",
    *(axis.key for axis in WORKLOAD_AXES),
    "concurrency",
    "rate",
    "speed",
    "text_id",
)
# Our own keys that stand for an OpenVINO property, with the name of that property.
_PROPERTY_BY_KEY = {**NAMED_PROPERTIES, "threads": "INFERENCE_NUM_THREADS"}
# The keys that may change merely because another key does: a device brings its own defaults, and a model its
# weights. They split the points only where they also vary by themselves.
_IMPLIED_KEYS = {
    "device": ("threads", "attention", "kv_precision"),
    "host": ("threads", "attention", "kv_precision"),
    "prompt_lookup": ("assistant_tokens",),
    "draft_model": ("assistant_tokens",),
    "thinking": ("max_new_tokens",),
    "weights": (*RECIPE_KEYS, "attention", "kv_precision"),
    "label": ("weights", *RECIPE_KEYS, "attention", "kv_precision"),
    **{name: (key,) for key, name in _PROPERTY_BY_KEY.items()},
}
# The values of these keys are names, which need no word around them.
_NAME_KEYS = {"host", "result", "case", "label", "model", "source"}


def case_keys(points: Iterable[Row]) -> list[str]:
    """Return the keys in which cases can differ, including the OpenVINO properties that these points set."""
    properties: list[str] = []
    for point in points:
        properties += point.case.properties
    unnamed = [name for name in dict.fromkeys(properties) if name not in _PROPERTY_BY_KEY.values()]
    return [*_CASE_KEYS, *unnamed]


def is_setting(key: str, points: Sequence[Row]) -> bool:
    """Tell whether a key is set, as opposed to measured. Any key with non-numeric values counts as set."""
    if key in (*case_keys(points), *_PROPERTY_BY_KEY.values(), *_WORKLOAD_KEYS, "input_tokens"):
        return True
    return not is_numeric(key, points)


def is_numeric(key: str, points: Iterable[Row]) -> bool:
    """Tell whether every value that the points have for a key is a number."""
    return all(is_number(point.get(key)) for point in points if point.get(key) is not None)


def arrange(points: Sequence[Row], axis_keys: Sequence[str], hue: str | None = None) -> Panels:
    """Group points by whatever differs among them and is not shown on an axis.

    What differs among the cases makes series, and what differs among their workloads makes panels.
    With `hue`, that key alone makes the series, and all other differences make panels.
    """
    hue_keys = [hue] if hue else []
    shown = _keys_already_shown(points, axis_keys, hue_keys)

    # The keys that split the points, among those of cases and among those of workloads.
    case_splits = _distinguishing_keys(points, case_keys(points), after=hue_keys, skip=shown)
    hosts = {point["host"] for point in points}
    if "host" not in shown and len(hosts) > 1:
        case_splits.append("host")
    workload_splits = _distinguishing_keys(points, [*_WORKLOAD_KEYS, "mode"], skip=shown)

    # The names of the result, the case and the workload split only points that would still fall on one spot,
    # as those of a case that was measured twice do.
    spot_keys = [*axis_keys, *hue_keys, *case_splits, *workload_splits]
    case_splits += _distinguishing_keys(points, ["result", "case"], after=spot_keys, skip=shown)
    workload_splits += _distinguishing_keys(
        points, ["workload"], after=[*spot_keys, *case_splits], skip=shown
    )

    if hue:
        series_keys = hue_keys
        panel_keys = [*case_splits, *workload_splits]
    else:
        series_keys = case_splits
        panel_keys = workload_splits
    panels: Panels = defaultdict(lambda: defaultdict(list))
    for point in points:
        title = values_in_words(point, panel_keys)
        series = with_marks(values_in_words(point, series_keys), condition_marks(point))
        panels[title][series].append(point)
    return panels


def _keys_already_shown(points: Sequence[Row], axis_keys: Sequence[str], hue_keys: Sequence[str]) -> set[str]:
    """Return the keys of the axes and the hue, and the keys whose values follow from those."""
    shown = {*axis_keys, *hue_keys}
    if "case" in shown:
        shown |= {*case_keys(points), "result"}
    if "workload" in shown:
        shown |= set(_WORKLOAD_KEYS)
    if "input_tokens" in shown:
        shown |= {"prompt_id", "turn", "depth", "workload"}
    implying_keys = [key for key in axis_keys if key in _IMPLIED_KEYS]
    for implying in implying_keys:
        for implied in _IMPLIED_KEYS[implying]:
            varies_by_itself = _distinguishing_keys(points, [implied], after=implying_keys)
            if not varies_by_itself:
                shown.add(implied)
    return shown


def _distinguishing_keys(
    points: Sequence[Row], candidates: Iterable[str], *, after: Sequence[str] = (), skip: Collection[str] = ()
) -> list[str]:
    """Return the candidate keys that split the points further, without those in `skip`.

    A key does so if it differs between two points that agree in the keys of `after`, and in every candidate
    chosen before it.
    """
    # For each point, its values for the keys so far. Points with equal tuples form one group.
    groups = [tuple(map(point.get, after)) for point in points]
    group_count = len(set(groups))
    distinguishing = []
    for key in candidates:
        if key in skip:
            continue
        finer_groups = [(*group, point.get(key)) for group, point in zip(groups, points, strict=True)]
        finer_count = len(set(finer_groups))
        if finer_count > group_count:
            groups = finer_groups
            group_count = finer_count
            distinguishing.append(key)
    return distinguishing


def values_in_words(point: Row, keys: Sequence[str]) -> str:
    """Name a point by its values for some keys, as in "int4, 8 threads", or as "default" if it has none."""
    if not keys:
        return ""
    words = [_value_in_words(point, key) for key in keys]
    return ", ".join(word for word in words if word) or "default"


def _value_in_words(point: Row, key: str) -> str:
    value = point.get(key)
    if key == "text_id":
        return str(point["text_name"] or "")
    if key in ("prompt_id", "workload"):
        return prompt_in_words(point, key)
    if key == "mode" and value:
        return f"{value} mode"
    if key in _NAME_KEYS:
        return str(value or "")
    return trait_word(key, value)
