"""Heat maps: one figure over two settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Metric
from ovbench.analysis.row_names import some_are_warned
from ovbench.analysis.rows import Row, is_number
from ovbench.report.charts.against import arranged, in_a_title
from ovbench.report.charts.style import (
    INK,
    Chart,
    axis_title,
    first_of,
    grid_shape,
    label,
    labels,
    new_figure,
    panel_grid,
    room_for,
    tick_format,
)

_MOST_COLUMNS, _MOST_CELLS, _MOST_MAPS = 16, 160, 6
# Colours that were stretched over a few percent would make noise look like a difference.
_LEAST_RANGE = 1.5


def heat_map(points: Sequence[Row], x: str, y: str, key: str, caption: str) -> Chart | None:
    points = [point for point in points if all(point.get(name) is not None for name in (x, y, key))]
    if not points:
        return None
    metric = metric_of(key)
    every = {
        ", ".join(filter(None, [series, heading])): own
        for heading, panel in arranged(points, [x, y]).items()
        for series, own in panel.items()
    }
    all_xs, all_ys = _levels(points, x), _levels(points, y)
    xs, ys = all_xs[:_MOST_COLUMNS], all_ys[: room_for(len(all_ys))]
    room = min(_MOST_MAPS, _MOST_CELLS // (len(xs) * len(ys))) or 1
    maps = dict(list(every.items())[:room])
    names = labels([str(level) for level in ys], 40, 2)
    wide = len(xs) > 3 or max(map(len, maps)) > 40
    most_columns = 1 if len(xs) > 6 or max(map(len, names)) > 20 else 2 if wide else 3
    lines, columns = grid_shape(len(maps), most_columns)
    drawn = [point for own in maps.values() for point in own]
    is_marked = some_are_warned(point["warnings"] for point in drawn)
    notes = [
        "Brighter is better." * bool(metric.better),
        "!: has a warning or error." if is_marked else "",
        first_of(len(maps), len(every), "panels"),
        first_of(len(xs), len(all_xs), "columns") or first_of(len(ys), len(all_ys), "lines"),
    ]
    title = f"{metric.title} by {in_a_title(metric_of(y))} and {in_a_title(metric_of(x))}"
    line_in = 0.5 if len(ys) < 8 else 0.38 if any("\n" in name for name in names) else 0.26
    body_in = max(3.0, lines * (1.1 + line_in * len(ys)))
    figure = new_figure(title, [caption, " ".join(filter(None, notes))], body_in)
    grid = panel_grid(figure, len(maps), most_columns)
    lowest, highest = (pick(point.get(key) for point in drawn) for pick in (min, max))
    if metric.better == "lower":
        scale = Normalize(lowest, max(highest, lowest * _LEAST_RANGE))
    else:
        scale = Normalize(min(lowest, highest / _LEAST_RANGE), highest)
    for number, (axes, (heading, own)) in enumerate(zip(grid, maps.items(), strict=True)):
        cells = {
            (ys.index(p.get(y)), xs.index(p.get(x))): p for p in own if p.get(x) in xs and p.get(y) in ys
        }
        mesh = _draw(axes, cells, (len(ys), len(xs)), metric, scale, is_marked)
        axes.set_xticks(range(len(xs)), labels(list(map(str, xs)), max(6, 80 // columns // len(xs)), 3))
        axes.set_yticks(*((range(len(ys)), names) if number % columns == 0 else ([], [])))
        axes.set_xlabel(axis_title(metric_of(x)))
        axes.set_ylabel(label(axis_title(metric_of(y)), 24) * (number % columns == 0))
        axes.set_title(label(heading, 84 // columns))
    bar = figure.colorbar(mesh, ax=grid, format=tick_format(metric), shrink=min(1, 4 / body_in), pad=0.02)
    bar.set_label(label(axis_title(metric), 30))
    return Chart(title, figure, least_body_in=0.7 * body_in)


def _levels(points: Sequence[Row], key: str) -> list[Any]:
    levels = list(dict.fromkeys(point.get(key) for point in points))
    return sorted(levels) if all(map(is_number, levels)) else levels


def _draw(
    axes: Axes,
    cells: dict[tuple[int, int], Row],
    shape: tuple[int, int],
    metric: Metric,
    scale: Normalize,
    is_marked: bool,
) -> Any:
    values = np.full(shape, np.nan)
    reverse = metric.better == "lower"
    for (line, column), point in cells.items():
        value = values[line, column] = point.get(metric.key)
        bright = (scale(value) > 0.5) != reverse
        text = metric.show(value) + " !" * (is_marked and bool(point["warnings"]))
        axes.text(
            column, line, text, ha="center", va="center", color=INK if bright else "white", in_layout=False
        )
    edges = [np.arange(count + 1) - 0.5 for count in reversed(shape)]
    mesh = axes.pcolormesh(*edges, values, cmap="cividis_r" if reverse else "cividis", norm=scale, ec="white")
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return mesh
