"""Charts of measured values over time: a panel for each metric, one above the other, with one time axis.

A series, such as one model, has the same style in every panel. Names that end in `_in` are in inches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.lines import Line2D

from ovbench.analysis.metrics import Metric
from ovbench.report.charts.against import series_legend
from ovbench.report.charts.placing import Place, add_label
from ovbench.report.charts.style import FAINT, INK, Chart, axis_title, new_figure, series_style, tick_format
from ovbench.report.charts.wrapping import wrap_labels

_MOST_MARKED_POINTS = 60
_LONGEST_MARK = 18
_UPWARDS = (Place((0, 3), "center", "bottom"), Place((2, 3), "left", "bottom"))
_FIRST_PANEL_IN = 2.4
_FURTHER_PANEL_IN = 1.5
_STEP_LINE: dict[str, Any] = {"color": INK, "linestyle": ":", "linewidth": 1.4}


@dataclass(frozen=True)
class Trace:
    """The values of one series in one panel."""

    series: int
    """The index of its name among the chart's names, which gives it its style."""
    points: Sequence[tuple[Any, float]]
    """Pairs of a time and a value. A time is in seconds, or is a datetime."""
    steps: Sequence[Any] = ()
    """The times at which its values stepped to a new, lasting level. Each gets a vertical line."""
    joined: bool = True
    """Whether a line joins its points."""


def timeline_chart(
    title: str,
    captions: Sequence[str],
    names: Sequence[str],
    panels: Sequence[tuple[Metric, Sequence[Trace]]],
    time_title: str,
    marks: Sequence[tuple[Any, str]] = (),
) -> Chart | None:
    """Draw the panels that have points, or return None if none has.

    `names` are those of the series. The first panel gets the most room, and shows the `marks`, which are
    pairs of a time and a text.
    """
    filled_panels = []
    all_traces = []
    for metric, traces in panels:
        filled = [trace for trace in traces if trace.points]
        if filled:
            filled_panels.append((metric, filled))
            all_traces += filled
    if not filled_panels:
        return None

    legend = series_legend(names) if len(names) > 1 else []
    if any(trace.steps for trace in all_traces):
        legend.append((Line2D([], [], **_STEP_LINE), "a lasting step"))
    panel_count = len(filled_panels)
    heights_in = [_FURTHER_PANEL_IN] * panel_count
    heights_in[0] = _FIRST_PANEL_IN
    figure = new_figure(title, captions, 0.5 + sum(heights_in), legend)
    grid = figure.subplots(panel_count, 1, sharex=True, squeeze=False, height_ratios=heights_in)[:, 0]
    for axes, (metric, traces) in zip(grid, filled_panels, strict=True):
        _draw_panel(axes, metric, traces)
    _write_marks(grid[0], marks)

    bottom_axes = grid[-1]
    bottom_axes.set_xlabel(time_title)
    first_time, _ = all_traces[0].points[0]
    if isinstance(first_time, datetime):
        locator = AutoDateLocator()  # type: ignore[no-untyped-call]
        bottom_axes.xaxis.set_major_locator(locator)
        bottom_axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    else:
        bottom_axes.set_xlim(left=0)
    return Chart(title, figure, least_body_in=1.0 + 1.0 * panel_count)


def _draw_panel(axes: Axes, metric: Metric, traces: Sequence[Trace]) -> None:
    all_values: list[float] = []
    step_times: set[Any] = set()
    for trace in traces:
        times, values = zip(*trace.points, strict=True)
        axes.plot(times, values, **_trace_style(trace))
        all_values += values
        step_times.update(trace.steps)
    for time in step_times:
        axes.axvline(time, **_STEP_LINE)
    axes.set_title(axis_title(metric))
    top = 1.12 * max(all_values)
    axes.set_ylim(0, top or 1)
    axes.yaxis.set_major_formatter(tick_format(metric))
    axes.grid()


def _trace_style(trace: Trace) -> dict[str, Any]:
    """Return the style of a trace. With many points, a line has no markers, and loose points shrink."""
    if len(trace.points) <= _MOST_MARKED_POINTS:
        marker_size = 4
    elif trace.joined:
        marker_size = 0
    else:
        marker_size = 2
    line_width = 1.3 if trace.joined else 0.0
    return series_style(trace.series) | {"markersize": marker_size, "linewidth": line_width}


def _write_marks(axes: Axes, marks: Sequence[tuple[Any, str]]) -> None:
    """Write each text upwards from its time on the axis, where there is room."""
    short_texts = wrap_labels([text for _, text in marks], width=_LONGEST_MARK, lines=1)
    for (time, _), text in zip(marks, short_texts, strict=True):
        foot = (axes.convert_xunits(time), 0)  # type: ignore[no-untyped-call]
        add_label(axes, text, foot, _UPWARDS, rotation=90, fontsize=7, color=FAINT)
