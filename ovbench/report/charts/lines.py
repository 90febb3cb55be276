"""Draw one panel of a line chart or a scatter plot: its scales, its series and their intervals.

A point is a row of the result, and `x` and `y` are keys of rows. A figure such as "ttft_ms" has the ends of
its interval under "ttft_ms_low" and "ttft_ms_high". A whisker is the line that shows such an interval.
"""

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator
from matplotlib.transforms import ScaledTranslation

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Metric
from ovbench.analysis.rows import Row
from ovbench.report.charts.placing import add_label
from ovbench.report.charts.style import MOST_SERIES, axis_title, series_style, tick_format
from ovbench.report.charts.wrapping import wrap_label

# With up to so many points, each gets a tick and has its value written beside it.
_MOST_LABELLED_POINTS = 10
# So many tick labels fit side by side across all the panels of a chart.
_TICKS_ACROSS_THE_FIGURE = 22
_RATIO_FOR_TICKS_AT_DECADES = 1000
# A whisker is cut off at about this multiple of the highest value.
_HIGHEST_WHISKER = 1.4


def spans_ratio(points: Sequence[Row], key: str, ratio: float) -> bool:
    """Tell whether all values are positive, and the largest is at least `ratio` times the smallest."""
    values = [point.get(key) for point in points]
    return bool(0 < ratio * min(values) <= max(values))


def axis_label(metric: Metric, logarithmic: bool) -> str:
    if logarithmic:
        return f"{axis_title(metric)}, log scale"
    return axis_title(metric)


def scale_y(axes: Axes, points: Sequence[Row], y: str, logarithmic: bool) -> None:
    """Set the limits of the y axis, so that it holds every value and all but very long intervals."""
    values = [point.get(y) for point in points]
    highest_end = max(point.get(f"{y}_high") or point.get(y) for point in points)
    top = min(highest_end, _HIGHEST_WHISKER * max(values))
    if logarithmic:
        axes.set_yscale("log")
        axes.set_ylim(min(values) / 1.4, 1.2 * top)
        multiples = (1,) if spans_ratio(points, y, _RATIO_FOR_TICKS_AT_DECADES) else (1, 2, 5)
        axes.yaxis.set_major_locator(LogLocator(subs=multiples))
    else:
        lower_limit = min(0, 1.08 * min(values))
        upper_limit = 1.1 * max(top, *values, 0)
        axes.set_ylim(lower_limit, upper_limit or 1)


def scale_x(axes: Axes, values: Sequence[float], metric: Metric, columns: int, logarithmic: bool) -> None:
    """Set up the x axis of one panel in a grid with so many `columns`.

    `values` are the sorted x values that the user chose, and become the ticks if they are few. A scatter plot
    has none.
    """
    if logarithmic:
        axes.set_xscale("log", base=2)
        axes.minorticks_off()
    if 0 < len(values) <= _MOST_LABELLED_POINTS:
        # Room for the values beside the outer points.
        axes.margins(x=0.08)
        axes.set_xticks(_spaced_ticks(axes, values, columns))
    axes.xaxis.set_major_formatter(tick_format(metric))
    axes.set_xlabel(wrap_label(axis_label(metric, logarithmic), width=110 // columns))


def _spaced_ticks(axes: Axes, values: Sequence[float], columns: int) -> list[float]:
    """Return the sorted values without those that would stand too close to the tick before them."""
    positions = axes.xaxis.get_transform().transform(values)
    least_gap = (positions[-1] - positions[0]) * columns / _TICKS_ACROSS_THE_FIGURE
    ticks = [values[0]]
    last_position = positions[0]
    for value, position in zip(values, positions, strict=True):
        if position - last_position > least_gap:
            ticks.append(value)
            last_position = position
    return ticks


def draw_panel(
    axes: Axes,
    series: dict[str, list[Row]],
    names: Sequence[str],
    x: str,
    y: str,
    line_style: dict[str, str],
    *,
    write_values: bool,
    dodge: bool,
) -> None:
    """Draw a panel's series. The place of a name in `names` gives it the same style in every panel.

    `line_style` overrides that style. `dodge` shifts the series apart, to keep their whiskers visible.
    `write_values` puts each value beside its point, in series that have few points.
    """
    # The first series is drawn last, so that it lies on top.
    for number in reversed(range(len(names))):
        points = series.get(names[number])
        if not points:
            continue
        style = series_style(number) | line_style
        # The later series are all thin and grey, and get no whiskers.
        has_own_style = number < MOST_SERIES
        artists = _draw_series(axes, points, x, y, style, with_intervals=has_own_style)
        if write_values and len(points) <= _MOST_LABELLED_POINTS:
            for point in points:
                text = metric_of(y).show(point.get(y))
                add_label(axes, text, (point.get(x), point.get(y)), color=style["color"], fontsize=9)
        if dodge and has_own_style:
            _dodge(axes, artists, number, min(len(names), MOST_SERIES))


def _draw_series(
    axes: Axes, points: Sequence[Row], x: str, y: str, style: dict[str, Any], *, with_intervals: bool
) -> list[Artist]:
    """Draw one series and return what was drawn. An interval that leaves the frame ends in an arrowhead."""
    points = sorted(points, key=lambda point: point.get(x))
    xs = [point.get(x) for point in points]
    ys = [point.get(y) for point in points]
    artists: list[Artist] = list(axes.plot(xs, ys, **style))

    whiskered = [point for point in points if point.get(f"{y}_low")]
    if not (with_intervals and whiskered):
        return artists
    whisker_xs = [point.get(x) for point in whiskered]
    lows = [point[f"{y}_low"] for point in whiskered]
    highs = [point[f"{y}_high"] for point in whiskered]
    artists.append(axes.vlines(whisker_xs, lows, highs, color=style["color"], linewidth=1.2))

    _, top = axes.get_ylim()
    cut_xs = [point.get(x) for point in whiskered if point[f"{y}_high"] > top]
    if cut_xs:
        tops = [top] * len(cut_xs)
        artists += axes.plot(cut_xs, tops, "^", color=style["color"], markersize=4, clip_on=False)
    return artists


def _dodge(axes: Axes, artists: Sequence[Artist], number: int, series_count: int) -> None:
    """Shift a series a little sideways, or the intervals of several would hide each other."""
    # In inches, so that the shift is the same on any scale.
    step_in = min(0.05, 0.4 / series_count)
    steps_from_middle = number - (series_count - 1) / 2
    shift = ScaledTranslation(steps_from_middle * step_in, 0, axes.figure.dpi_scale_trans)
    for artist in artists:
        artist.set_transform(axes.transData + shift)
