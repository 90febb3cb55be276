"""Extend the probes' timings to the model's depth, and make the rows of an estimate.

The time of a step is a fixed part, mostly the output head, and the same time for each further layer. So is
the time to the first token. A half-width is that of a 95% interval, as a logarithm.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ovbench.analysis.comparison import compare_rows
from ovbench.analysis.rows import SpeedRow, Values
from ovbench.features.estimate.fit import Fit
from ovbench.features.estimate.probes import Depths
from ovbench.schema.axes import case_traits

SPEED_KEYS = ("ttft_ms", "decode_tok_s")
METHOD_ERROR = 0.15
"""How far an estimate without noise may lie from the real model. benchmarks/estimate.py checks it."""
# The settings that the runtime or the exporter chooses, unless the user does.
_CHOSEN_SETTINGS = ("execution_device", "threads", "attention", "kv_precision", "group_size")


class _Time(NamedTuple):
    ms: float
    half_width: float | None
    """None if fewer than two processes measured it."""


def memory_values(fit: Fit) -> Values:
    """Return the part of a row that needs no timing."""
    case = fit.case
    traits = case_traits(case)
    return {
        "label": case.label,
        "model": case.model.source,
        "weights": traits["weights"],
        "device": case.device,
        **{key: traits.get(key) for key in _CHOSEN_SETTINGS},
        "input_tokens": fit.workload.input_tokens,
        "max_new_tokens": fit.workload.max_new_tokens,
        "batch": fit.workload.batch,
        "size_mb": case.size_mb,
        "peak_rss_mb": fit.peak_bytes / 2**20,
        "least_memory_mb": fit.least_bytes / 2**20,
        "fits": fit.refusal is None,
        "max_context": fit.max_context,
    }


def speed_values(rows: Sequence[SpeedRow], depths: Depths | None) -> Values:
    """Return the speeds with their ranges, from the rows of one case's probes. What is unknown is None."""
    values: Values = {}
    if rows:
        values = {key: rows[-1][key] for key in _CHOSEN_SETTINGS}
    ttft = _time_of_model(rows, depths, "ttft_ms")
    step = _time_of_model(rows, depths, "tpot_ms")
    values |= _with_range("ttft_ms", ttft.ms if ttft else None, ttft)
    values |= _with_range("decode_tok_s", 1000 / step.ms if step else None, step)
    return values


def _with_range(key: str, figure: float | None, time: _Time | None) -> Values:
    """Return a figure and the ends of its range, which covers the noise and the method's own error."""
    low = high = None
    if figure and time and time.half_width is not None:
        factor = math.exp(math.hypot(time.half_width, math.log1p(METHOD_ERROR)))
        low = figure / factor
        high = figure * factor
    return {key: figure, f"{key}_low": low, f"{key}_high": high}


def _time_of_model(rows: Sequence[SpeedRow], depths: Depths | None, key: str) -> _Time | None:
    """Return a time of the whole model, or None if a probe lacks it, or the deep one was no slower."""
    probe_count = 2 if depths else 1
    if len(rows) < probe_count or not all(row[key] for row in rows):
        return None
    if depths is None:
        return _Time(rows[0][key], rows[0].half_width(key))

    shallow, deep = rows
    added_ms = deep[key] - shallow[key]
    if added_ms <= 0:
        return None
    whole_ms = shallow[key] + depths.stretch * added_ms
    # A machine that is slower for both probes changes the estimate by as much. An error in their ratio is
    # multiplied, the more so the less the probes differ.
    shallow_half_width = shallow.half_width(key)
    deep_half_width = deep.half_width(key)
    ratio_half_width = compare_rows([(shallow, deep)], key).half_width
    if shallow_half_width is None or deep_half_width is None or ratio_half_width is None:
        return _Time(whole_ms, None)
    level_half_width = (shallow_half_width + deep_half_width) / 2
    # The derivative of log(whole_ms) by the logarithm of the ratio, while the probes' geometric mean stays.
    leverage = depths.stretch * deep[key] / whole_ms - 1 / 2
    return _Time(whole_ms, math.hypot(level_half_width, leverage * ratio_half_width))
