"""Latency against throughput, as the load rises."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Metric
from ovbench.analysis.row_names import conditions, marked
from ovbench.features.load.analysis import LoadRow, curve_name, curves
from ovbench.report.charts.against import series_legend
from ovbench.report.charts.placing import add_label
from ovbench.report.charts.style import (
    INK,
    LIMIT_LINE,
    MOST_SERIES,
    Chart,
    axis_title,
    first_of,
    new_figure,
    room_for,
    series_style,
    tick_format,
)
from ovbench.report.charts.timeline import Trace, timeline_chart
from ovbench.schema.load import LoadTest, Request

_THROUGHPUT = Metric("total_tok_s", "Throughput of all requests", "tokens/s", "higher")
_LATENCIES = [metric_of(key) for key in ("ttft_p50_ms", "tpot_p50_ms", "ttft_p99_ms", "tpot_p99_ms")]
_WAIT = Metric("ttft_ms", "First token of each request, from when it was due", "ms", "lower")
_CACHE_USE = Metric("", "KV cache in use", "share")
_MARKS = {"concurrency": "concurrent users", "rate": "requests a second (/s)", "speed": "trace's speed (x)"}
_MOST_SPANS = 60
_MOST_ANNOTATED = 4


def load_chart(rows: Sequence[LoadRow], caption: str) -> Chart | None:
    rows = [row for row in rows if row["total_tok_s"]]
    if not rows:
        return None
    marks, every = [text for key, text in _MARKS.items() if any(row[key] for row in rows)], curves(rows)
    shown = every[: room_for(len(every))]
    names = [
        marked(
            curve_name(first, rows) or first["case"],
            [*conditions(first), *(["by rate"] if len(marks) > 1 and first["rate"] else [])],
        )
        for first, *_ in shown
    ]
    annotated = len(shown) <= _MOST_ANNOTATED
    legend = series_legend(names)
    if any(row["meets_slo"] is False for row in rows):
        hollow = Line2D([], [], marker="o", linestyle="", color=INK, markerfacecolor="white")
        legend.append((hollow, "misses the SLO"))
    # One limit is drawn only where it is that of every curve.
    limits = rows[0]["slo"] if all(row["slo"] == rows[0]["slo"] for row in rows) else None
    highest = {metric.key: max(row[metric.key] or 0 for row in rows) for metric in _LATENCIES}
    # A limit far above every point would press the curves flat.
    limits = {
        key: limit
        for key, ms in highest.items()
        if 0 < (limit := (limits or {}).get(f"{key[:4]}_ms", 0)) < 3 * ms
    }
    if limits:
        legend.append((Line2D([], [], **LIMIT_LINE), "limit of the SLO"))
    levels = " or ".join(marks)
    notes = [
        f"Points are marked with the {levels}." if annotated else "The load rises along each line.",
        "*: too few requests for this percentile."
        * (annotated and any(row["too_few_samples"] for row in rows)),
        "Some percentiles rest on too few requests."
        * (not annotated and any(row["too_few_samples"] for row in rows)),
        first_of(len(shown), len(every), "cases"),
    ]
    peak = _THROUGHPUT.show(max(row["total_tok_s"] for row in rows))
    title = f"Under load, throughput reaches {peak} tokens/s"
    figure = new_figure(title, [caption, " ".join(filter(None, notes))], 6.0, legend)
    for axes, metric in zip(figure.subplots(2, 2, sharex=True).flat, _LATENCIES, strict=True):
        for number, curve in enumerate(shown):
            _draw_curve(axes, [row for row in curve if row[metric.key]], metric.key, number, annotated)
        if limit := limits.get(metric.key):
            axes.axhline(limit, **LIMIT_LINE)
        axes.set_title(metric.title)
        axes.set_ylabel("ms, lower is better")
        axes.set_xlabel(axis_title(_THROUGHPUT) if "p99" in metric.key else "")
        axes.set_xlim(0, 1.08 * max(row["total_tok_s"] for row in rows))
        axes.set_ylim(0, 1.15 * max(highest[metric.key], limit or 0) or 1)
        axes.yaxis.set_major_formatter(tick_format(metric))
        axes.xaxis.set_major_formatter(tick_format(_THROUGHPUT))
        axes.grid()
    return Chart(title, figure, least_body_in=4.2)


def _draw_curve(axes: Axes, rows: Sequence[LoadRow], key: str, number: int, annotated: bool) -> None:
    style = series_style(number)
    axes.plot([row["total_tok_s"] for row in rows], [row[key] for row in rows], **style)
    if number < MOST_SERIES and (missed := [row for row in rows if row["meets_slo"] is False]):
        hollow: dict[str, Any] = style | {"linestyle": "", "markerfacecolor": "white"}
        axes.plot([row["total_tok_s"] for row in missed], [row[key] for row in missed], **hollow)
    for row in rows if annotated else ():
        level = str(row["concurrency"] or (f"{row['rate']:g}/s" if row["rate"] else f"{row['speed']:g}x"))
        level += "*" * (key in row["too_few_samples"]) + " overloaded" * bool(row["overloaded"])
        add_label(axes, level, (row["total_tok_s"], row[key]), fontsize=9, color=style["color"])


def load_timeline(levels: Sequence[tuple[str, LoadTest]], caption: str) -> Chart | None:
    shown = levels[:MOST_SERIES]
    panels: dict[Metric, list[Trace]] = {_THROUGHPUT: [], _WAIT: [], _CACHE_USE: []}
    for number, (_, test) in enumerate(shown):
        done = [one for one in test.requests if one.outcome == "completed" and one.step_times_ms]
        waits = [
            (one.due_ms / 1000, one.step_times_ms[0] - one.due_ms)
            for one in done
            if one.first_token_time != "unseen"
        ]
        panels[_THROUGHPUT].append(Trace(number, _throughput(done, test.wall_ms)))
        panels[_WAIT].append(Trace(number, waits, joined=False))
        panels[_CACHE_USE].append(Trace(number, [(ms / 1000, share) for ms, share in test.kv_cache_use]))
    captions = [caption, f"Of completed requests. {first_of(len(shown), len(levels), 'levels')}"]
    names = [name for name, _ in shown]
    return timeline_chart(
        "Under load, over time", captions, names, list(panels.items()), "Seconds from the start of the level"
    )


def _throughput(done: Sequence[Request], wall_ms: float) -> list[tuple[float, float]]:
    times = [ms / 1000 for one in done for ms in one.step_times_ms]
    sizes = [(one.output_tokens or 0) / len(one.step_times_ms) for one in done for _ in one.step_times_ms]
    # A short span would hold only a prefill, or only decoding.
    spans = min(max(round(wall_ms / 1000), 1), _MOST_SPANS)
    tokens, edges = np.histogram(times, spans, (0, wall_ms / 1000), weights=sizes)
    return list(zip((edges[:-1] + edges[1:]) / 2, tokens / np.diff(edges), strict=True)) if done else []
