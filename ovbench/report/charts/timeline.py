"""Figures over time, in panels that share the time axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.lines import Line2D

from ovbench.analysis.metrics import Metric
from ovbench.report.charts.against import series_legend
from ovbench.report.charts.placing import Place, add_label
from ovbench.report.charts.style import (
    FAINT,
    INK,
    Chart,
    axis_title,
    labels,
    new_figure,
    series_style,
    tick_format,
)

_MOST_MARKED_POINTS = 60
_LONGEST_MARK = 18
_UPWARDS = (Place((0, 3), "center", "bottom"), Place((2, 3), "left", "bottom"))
_STEP: dict[str, Any] = {"color": INK, "linestyle": ":", "linewidth": 1.4}


@dataclass(frozen=True)
class Trace:
    series: int
    """The place of its name."""
    points: Sequence[tuple[Any, float]]
    """Each has seconds or a date."""
    steps: Sequence[Any] = ()
    joined: bool = True


def timeline_chart(
    title: str,
    captions: Sequence[str],
    names: Sequence[str],
    panels: Sequence[tuple[Metric, Sequence[Trace]]],
    time_title: str,
    marks: Sequence[tuple[Any, str]] = (),
) -> Chart | None:
    """A panel without points is left out. The first one gets the most room, and the `marks` of times."""
    panels = [(metric, own) for metric, traces in panels if (own := [one for one in traces if one.points])]
    if not panels:
        return None
    legend = series_legend(names) if len(names) > 1 else []
    if any(trace.steps for _, traces in panels for trace in traces):
        legend.append((Line2D([], [], **_STEP), "a lasting step"))
    heights = [2.4] + [1.5] * (len(panels) - 1)
    figure = new_figure(title, captions, 0.5 + sum(heights), legend)
    grid = figure.subplots(len(panels), 1, sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (metric, traces) in zip(grid, panels, strict=True):
        for trace in traces:
            size = 4 if len(trace.points) <= _MOST_MARKED_POINTS else 0 if trace.joined else 2
            style = series_style(trace.series) | {"markersize": size, "linewidth": 1.3 * trace.joined}
            axes.plot(*zip(*trace.points, strict=True), **style)
        for time in {time for trace in traces for time in trace.steps}:
            axes.axvline(time, **_STEP)
        axes.set_title(axis_title(metric))
        axes.set_ylim(0, 1.12 * max(value for trace in traces for _, value in trace.points) or 1)
        axes.yaxis.set_major_formatter(tick_format(metric))
        axes.grid()
    texts = labels([name for _, name in marks], _LONGEST_MARK, 1)
    for (time, _), text in zip(marks, texts, strict=True):
        add_label(
            grid[0], text, (grid[0].convert_xunits(time), 0), _UPWARDS, rotation=90, fontsize=7, color=FAINT
        )
    grid[-1].set_xlabel(time_title)
    if isinstance(panels[0][1][0].points[0][0], datetime):
        grid[-1].xaxis.set_major_locator(dates := AutoDateLocator())  # type: ignore[no-untyped-call]
        grid[-1].xaxis.set_major_formatter(ConciseDateFormatter(dates))  # type: ignore[no-untyped-call]
    else:
        grid[-1].set_xlim(left=0)
    return Chart(title, figure, least_body_in=1.0 + 1.0 * len(panels))
