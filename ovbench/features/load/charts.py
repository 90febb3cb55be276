"""The two charts of a load test: latency against throughput as the load rises, and each level over time.

A level is one amount of load, and has one row. A curve is the levels of one case, from light to heavy.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Metric
from ovbench.analysis.row_names import condition_marks, with_marks
from ovbench.features.load.analysis import LoadRow, curve_and_case_name, curves
from ovbench.report.charts.against import series_legend
from ovbench.report.charts.placing import add_label
from ovbench.report.charts.style import (
    INK,
    LIMIT_LINE,
    MOST_SERIES,
    Chart,
    axis_title,
    cases_to_show,
    first_few_note,
    new_figure,
    series_style,
    tick_format,
)
from ovbench.report.charts.timeline import Trace, timeline_chart
from ovbench.schema.load import LoadTest, Request

_THROUGHPUT = Metric("total_tok_s", "Throughput of all requests", "tokens/s", "higher")
_WAIT = Metric("ttft_ms", "First token of each request, from when it was due", "ms", "lower")
_CACHE_USE = Metric("", "KV cache in use", "share")
_LEVEL_UNITS = {
    "concurrency": "concurrent users",
    "rate": "requests a second (/s)",
    "speed": "trace's speed (x)",
}
_MOST_TIME_BINS = 60
_MOST_LABELLED_CURVES = 4
# An SLO's limit is not drawn at this many times the highest point or more, as it would flatten the curves.
_FAR_LIMIT_RATIO = 3


def load_chart(rows: Sequence[LoadRow], caption: str) -> Chart | None:
    """Draw four panels of latency against throughput. Return None if no level produced a token."""
    rows = [row for row in rows if row["total_tok_s"]]
    if not rows:
        return None
    all_curves = curves(rows)
    shown_curves = all_curves[: cases_to_show(len(all_curves))]
    has_labels = len(shown_curves) <= _MOST_LABELLED_CURVES
    limits_ms = _slo_limits_to_draw(rows)
    legend = _legend(shown_curves, rows, has_limits=bool(limits_ms))
    notes = _notes(rows, has_labels=has_labels)
    if cut_note := first_few_note(len(shown_curves), len(all_curves), "cases"):
        notes.append(cut_note)

    peak_tok_s = max(row["total_tok_s"] for row in rows)
    title = _title(all_curves, rows)
    figure = new_figure(title, [caption, " ".join(notes)], body_in=6.0, legend=legend)
    for axes, metric in zip(figure.subplots(2, 2, sharex=True).flat, _latencies(rows), strict=True):
        for series, curve in enumerate(shown_curves):
            _draw_curve(axes, curve, metric.key, series, has_labels=has_labels)
        limit_ms = limits_ms.get(metric.key, 0)
        if limit_ms:
            axes.axhline(limit_ms, **LIMIT_LINE)
        _set_up_panel(axes, metric, peak_tok_s, highest_ms=max(_highest(rows, metric.key), limit_ms))
    return Chart(title, figure, least_body_in=4.2)


def _title(all_curves: Sequence[Sequence[LoadRow]], rows: Sequence[LoadRow]) -> str:
    """Give the highest load that met the SLO, or the peak throughput where no SLO was judged."""
    highest_within_slo = []
    for curve in all_curves:
        within_slo = [row for row in curve if row["meets_slo"]]
        if within_slo:
            highest_within_slo.append(within_slo[-1])
    if not highest_within_slo:
        if any(row["meets_slo"] is False for row in rows):
            return "No load met the SLO"
        peak_tok_s = max(row["total_tok_s"] for row in rows)
        return f"Under load, throughput reaches {_THROUGHPUT.show(peak_tok_s)} tokens/s"

    best = max(highest_within_slo, key=lambda row: row["total_tok_s"])
    throughput = f"{_THROUGHPUT.show(best['total_tok_s'])} tokens/s"
    if len(all_curves) == 1:
        return f"The highest load that met the SLO was {best['level']}, at {throughput}"
    name = curve_and_case_name(best, rows)
    return f"Within the SLO, {name} reached {best['level']}, at {throughput}"


def _latencies(rows: Sequence[LoadRow]) -> list[Metric]:
    """Choose the panels' metrics. Where a model thinks and then answers, the wait is that for the answer."""
    wait = "ttft"
    if any(row["thinking_tokens"] and row["first_answer_p50_ms"] for row in rows):
        wait = "first_answer"
    keys = (f"{wait}_p50_ms", "tpot_p50_ms", f"{wait}_p99_ms", "tpot_p99_ms")
    return [metric_of(key) for key in keys]


def _highest(rows: Sequence[LoadRow], key: str) -> float:
    return max(row[key] or 0 for row in rows)


def _slo_limits_to_draw(rows: Sequence[LoadRow]) -> dict[str, float]:
    """Return the SLO's limit for each panel's metric, if all the rows share it and it fits the panel."""
    slo = rows[0]["slo"]
    if not slo or any(row["slo"] != slo for row in rows):
        return {}
    limits_ms = {}
    for metric in _latencies(rows):
        latency, _, _ = metric.key.rsplit("_", 2)
        limit_ms = slo.get(f"{latency}_ms", 0)
        if 0 < limit_ms < _FAR_LIMIT_RATIO * _highest(rows, metric.key):
            limits_ms[metric.key] = limit_ms
    return limits_ms


def _level_units(rows: Sequence[LoadRow]) -> list[str]:
    """Name the ways in which these rows give their load: by users, by rate or by a trace's speed."""
    units = []
    for key, unit in _LEVEL_UNITS.items():
        if any(row[key] for row in rows):
            units.append(unit)
    return units


def _legend(
    shown_curves: Sequence[Sequence[LoadRow]], rows: Sequence[LoadRow], *, has_limits: bool
) -> list[tuple[Any, str]]:
    """Make the legend's entries, each a sample line and its text."""
    names = []
    for curve in shown_curves:
        first = curve[0]
        names.append(with_marks(curve_and_case_name(first, rows), condition_marks(first)))
    legend = series_legend(names)
    if any(row["meets_slo"] is False for row in rows):
        hollow_point = Line2D([], [], marker="o", linestyle="", color=INK, markerfacecolor="white")
        legend.append((hollow_point, "misses the SLO"))
    if has_limits:
        legend.append((Line2D([], [], **LIMIT_LINE), "limit of the SLO"))
    return legend


def _notes(rows: Sequence[LoadRow], *, has_labels: bool) -> list[str]:
    """Write the sentences of the caption that say how to read the points."""
    has_too_few = any(row["too_few_samples"] for row in rows)
    if has_labels:
        units = " or ".join(_level_units(rows))
        notes = [f"Points are marked with the {units}."]
        if has_too_few:
            notes.append("*: too few requests for this percentile.")
    else:
        notes = ["The load rises along each line."]
        if has_too_few:
            notes.append("Some percentiles rest on too few requests.")
    return notes


def _set_up_panel(axes: Axes, metric: Metric, peak_tok_s: float, highest_ms: float) -> None:
    is_bottom_row = "p99" in metric.key
    x_title = axis_title(_THROUGHPUT) if is_bottom_row else ""
    axes.set_title(metric.title)
    axes.set_ylabel("ms, lower is better")
    axes.set_xlabel(x_title)
    axes.set_xlim(0, 1.08 * peak_tok_s)
    axes.set_ylim(0, 1.15 * highest_ms or 1)
    axes.yaxis.set_major_formatter(tick_format(metric))
    axes.xaxis.set_major_formatter(tick_format(_THROUGHPUT))
    axes.grid()


def _draw_curve(axes: Axes, curve: Sequence[LoadRow], key: str, series: int, *, has_labels: bool) -> None:
    """Draw the latency `key` against throughput, with hollow points for the levels that miss the SLO."""
    rows = [row for row in curve if row[key]]
    style = series_style(series)
    _plot(axes, rows, key, style)
    missed = [row for row in rows if row["meets_slo"] is False]
    # The series beyond MOST_SERIES have no style of their own.
    if missed and series < MOST_SERIES:
        _plot(axes, missed, key, style | {"linestyle": "", "markerfacecolor": "white"})
    if has_labels:
        for row in rows:
            point = (row["total_tok_s"], row[key])
            add_label(axes, _point_label(row, key), point, fontsize=9, color=style["color"])


def _plot(axes: Axes, rows: Sequence[LoadRow], key: str, style: dict[str, Any]) -> None:
    throughputs = [row["total_tok_s"] for row in rows]
    latencies = [row[key] for row in rows]
    axes.plot(throughputs, latencies, **style)


def _point_label(row: LoadRow, key: str) -> str:
    if row["concurrency"]:
        label = str(row["concurrency"])
    elif row["rate"]:
        label = f"{row['rate']:g}/s"
    else:
        label = f"{row['speed']:g}x"
    if key in row["too_few_samples"]:
        label += "*"
    if row["overloaded"]:
        label += " overloaded"
    return label


def load_timeline(levels: Sequence[tuple[str, LoadTest]], caption: str) -> Chart | None:
    """Draw throughput, the wait for the first token and KV cache use over time.

    `levels` has a name and a result for each round of each level.
    """
    shown_levels = levels[:MOST_SERIES]
    panels: dict[Metric, list[Trace]] = {_THROUGHPUT: [], _WAIT: [], _CACHE_USE: []}
    for series, (_, test) in enumerate(shown_levels):
        completed = [request for request in test.requests if request.outcome == "completed"]
        answered = [request for request in completed if request.step_times_ms]
        cache_use = [(time_ms / 1000, share) for time_ms, share in test.kv_cache_use]
        panels[_THROUGHPUT].append(Trace(series, _throughput_over_time(answered, test.wall_ms)))
        panels[_WAIT].append(Trace(series, _first_token_waits(answered), joined=False))
        panels[_CACHE_USE].append(Trace(series, cache_use))
    cut_note = first_few_note(len(shown_levels), len(levels), "levels")
    captions = [caption, f"Of completed requests. {cut_note}"]
    names = [name for name, _ in shown_levels]
    return timeline_chart(
        "Under load, over time", captions, names, list(panels.items()), "Seconds from the start of the level"
    )


def _first_token_waits(requests: Sequence[Request]) -> list[tuple[float, float]]:
    """Return a point for each request: the second at which it was due, and the ms until its first token."""
    points = []
    for request in requests:
        if request.first_token_time != "unseen":
            wait_ms = request.step_times_ms[0] - request.due_ms
            points.append((request.due_ms / 1000, wait_ms))
    return points


def _throughput_over_time(requests: Sequence[Request], wall_ms: float) -> list[tuple[float, float]]:
    """Cut a level into bins of time, and return for each its middle in seconds and its tokens a second."""
    if not requests:
        return []
    step_times_s = []
    step_tokens = []
    for request in requests:
        tokens_per_step = (request.output_tokens or 0) / len(request.step_times_ms)
        for time_ms in request.step_times_ms:
            step_times_s.append(time_ms / 1000)
            step_tokens.append(tokens_per_step)
    wall_s = wall_ms / 1000
    # A bin of much less than a second would hold only a prefill, or only decoding.
    bins = min(max(round(wall_s), 1), _MOST_TIME_BINS)
    tokens, edges_s = np.histogram(step_times_s, bins, (0, wall_s), weights=step_tokens)
    middles_s = (edges_s[:-1] + edges_s[1:]) / 2
    return list(zip(middles_s, tokens / np.diff(edges_s), strict=True))
