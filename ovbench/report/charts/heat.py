"""Heat maps: one measured figure over two settings.

A point is a row of the result, and `x`, `y` and `key` are keys of rows. A map has a column for each value of
`x`, and a line for each value of `y`. Points that differ in anything else go into separate maps, which share
one colour scale. Names that end in `_in` are in inches.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Metric
from ovbench.analysis.row_names import some_are_warned
from ovbench.analysis.rows import Row, is_number
from ovbench.report.charts.against import in_a_title
from ovbench.report.charts.grouping import arrange
from ovbench.report.charts.style import (
    INK,
    Chart,
    axis_title,
    cases_to_show,
    first_few_note,
    grid_shape,
    join_notes,
    new_figure,
    panel_grid,
    tick_format,
)
from ovbench.report.charts.wrapping import wrap_label, wrap_labels

_MOST_COLUMNS = 16
_MOST_CELLS = 160
_MOST_MAPS = 6
# The least ratio between the ends of the colour scale.
# Colours that were stretched over a few percent would make noise look like a difference.
_LEAST_COLOUR_RATIO = 1.5


def heat_map(points: Sequence[Row], x: str, y: str, key: str, caption: str) -> Chart | None:
    """Draw the figure `key` over the settings `x` and `y`, or return None if no point has all three."""
    points = [point for point in points if None not in (point.get(x), point.get(y), point.get(key))]
    if not points:
        return None
    metric = metric_of(key)
    all_xs = _levels(points, x)
    all_ys = _levels(points, y)
    xs = all_xs[:_MOST_COLUMNS]
    ys = all_ys[: cases_to_show(len(all_ys))]

    all_maps = _points_by_map(points, x, y)
    maps_that_fit = min(_MOST_MAPS, _MOST_CELLS // (len(xs) * len(ys)))
    maps = dict(islice(all_maps.items(), max(1, maps_that_fit)))
    shown_points = list(chain.from_iterable(maps.values()))
    # A mark on every cell would tell none apart, so cells are marked only if some have no warning.
    mark_warnings = some_are_warned(point["warnings"] for point in shown_points)

    notes = []
    if metric.better:
        notes.append("Brighter is better.")
    if mark_warnings:
        notes.append("!: has a warning or error.")
    notes.append(first_few_note(len(maps), len(all_maps), "panels"))
    columns_note = first_few_note(len(xs), len(all_xs), "columns")
    lines_note = first_few_note(len(ys), len(all_ys), "lines")
    notes.append(columns_note or lines_note)
    title = f"{metric.title} by {in_a_title(metric_of(y))} and {in_a_title(metric_of(x))}"

    y_names = wrap_labels([str(level) for level in ys], width=40, lines=2)
    most_columns = _most_maps_side_by_side(len(xs), y_names, maps.keys())
    grid_lines, grid_columns = grid_shape(len(maps), most_columns)
    map_in = 1.1 + _cell_height_in(y_names) * len(ys)
    body_in = max(3.0, grid_lines * map_in)
    figure = new_figure(title, [caption, join_notes(notes)], body_in)
    grid = panel_grid(figure, len(maps), most_columns)

    cell_characters = max(6, 80 // grid_columns // len(xs))
    x_names = wrap_labels([str(level) for level in xs], width=cell_characters, lines=3)
    scale = _colour_scale(shown_points, key)
    for number, (heading, map_points) in enumerate(maps.items()):
        axes = grid[number]
        cells = {}
        for point in map_points:
            if point.get(x) in xs and point.get(y) in ys:
                line = ys.index(point.get(y))
                column = xs.index(point.get(x))
                cells[line, column] = point
        mesh = _draw_map(axes, cells, (len(ys), len(xs)), metric, scale, mark_warnings)
        axes.set_title(wrap_label(heading, width=84 // grid_columns))
        axes.set_xticks(range(len(xs)), x_names)
        axes.set_xlabel(axis_title(metric_of(x)))
        if number % grid_columns == 0:
            axes.set_yticks(range(len(ys)), y_names)
            axes.set_ylabel(wrap_label(axis_title(metric_of(y)), width=24))
        else:
            axes.set_yticks([], [])

    # All maps have the same scale, so the last one's mesh serves for the colour bar.
    colour_bar = figure.colorbar(
        mesh, ax=grid, format=tick_format(metric), shrink=min(1, 4 / body_in), pad=0.02
    )
    colour_bar.set_label(wrap_label(axis_title(metric), width=30))
    return Chart(title, figure, least_body_in=0.7 * body_in)


def _levels(points: Sequence[Row], key: str) -> list[Any]:
    """Return the distinct values of a key: numbers in rising order, and others in the order of the points."""
    levels = list(dict.fromkeys(point.get(key) for point in points))
    if all(map(is_number, levels)):
        return sorted(levels)
    return levels


def _points_by_map(points: Sequence[Row], x: str, y: str) -> dict[str, list[Row]]:
    """Group the points by the title of their map. What would be a series in a line chart gets a map too."""
    maps = {}
    for heading, series in arrange(points, [x, y]).items():
        for name, series_points in series.items():
            title = ", ".join(words for words in (name, heading) if words)
            maps[title] = series_points
    return maps


def _most_maps_side_by_side(x_count: int, y_names: Sequence[str], titles: Iterable[str]) -> int:
    if x_count > 6 or max(map(len, y_names)) > 20:
        return 1
    if x_count > 3 or max(map(len, titles)) > 40:
        return 2
    return 3


def _cell_height_in(y_names: Sequence[str]) -> float:
    if len(y_names) < 8:
        return 0.5
    has_wrapped_name = any("\n" in name for name in y_names)
    return 0.38 if has_wrapped_name else 0.26


def _colour_scale(points: Sequence[Row], key: str) -> Normalize:
    """Return the scale from the lowest value to the highest, widened at its bad end if it is too narrow."""
    values = [point.get(key) for point in points]
    lowest = min(values)
    highest = max(values)
    if metric_of(key).better == "lower":
        return Normalize(lowest, max(highest, lowest * _LEAST_COLOUR_RATIO))
    return Normalize(min(lowest, highest / _LEAST_COLOUR_RATIO), highest)


def _draw_map(
    axes: Axes,
    cells: dict[tuple[int, int], Row],
    shape: tuple[int, int],
    metric: Metric,
    scale: Normalize,
    mark_warnings: bool,
) -> Any:
    """Draw one map with its values, and return its mesh. `cells` and `shape` go by line and then column."""
    lower_is_better = metric.better == "lower"
    values = np.full(shape, np.nan)
    for (line, column), point in cells.items():
        value = point.get(metric.key)
        values[line, column] = value
        text = metric.show(value)
        if mark_warnings and point["warnings"]:
            text += " !"
        is_high = scale(value) > 0.5
        is_bright = not is_high if lower_is_better else is_high
        colour = INK if is_bright else "white"
        axes.text(column, line, text, ha="center", va="center", color=colour, in_layout=False)

    line_count, column_count = shape
    x_edges = np.arange(column_count + 1) - 0.5
    y_edges = np.arange(line_count + 1) - 0.5
    colour_map = "cividis_r" if lower_is_better else "cividis"
    mesh = axes.pcolormesh(x_edges, y_edges, values, cmap=colour_map, norm=scale, ec="white")
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return mesh
