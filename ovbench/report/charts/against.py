"""Charts of one measured figure against another key: as bars, as lines, or as a scatter plot.

A point is a row of the result: one case (a model with its device and settings) on one workload. `x`, `y` and
`hue` are keys of rows, and `hue` chooses the colours. A figure such as "ttft_ms" has the ends of its interval
under "ttft_ms_low" and "ttft_ms_high", which are drawn as a whisker. Whatever else differs among the points
makes panels and series, so that nothing is pooled. Names that end in `_in` are in inches.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from matplotlib.lines import Line2D

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Metric
from ovbench.analysis.row_names import case_namer, condition_marks, with_marks
from ovbench.analysis.rows import Row, varies
from ovbench.report.charts.bars import MOST_BARS, Bar, Panel, bar_chart, swatch, whisker_legend
from ovbench.report.charts.grouping import (
    Panels,
    arrange,
    is_numeric,
    is_setting,
    values_in_words,
)
from ovbench.report.charts.lines import axis_label, draw_panel, scale_x, scale_y, spans_ratio
from ovbench.report.charts.style import (
    COLOURS,
    MOST_PANELS,
    MOST_SERIES,
    Chart,
    LegendEntry,
    cases_to_show,
    first_few_note,
    grid_shape,
    join_notes,
    new_figure,
    panel_grid,
    series_style,
    tick_format,
)
from ovbench.report.charts.wrapping import wrap_label

_MOST_LABELLED_SERIES = 4
# A series has no name of its own if only a mark, such as "warm cache", sets the others apart.
_UNNAMED_SERIES = "the rest"
# The ratio of the largest value to the smallest from which an axis is logarithmic.
_LOG_X_RATIO = 16
_LOG_Y_RATIO = 4


class _ColouredPoint(NamedTuple):
    colour: str
    point: Row


def in_a_title(metric: Metric) -> str:
    """Return a metric's title for within a sentence: in lower case, unless it starts with an acronym."""
    title = metric.title
    if title[:2].isupper():
        return title
    return title[0].lower() + title[1:]


def chart_against(points: Sequence[Row], x: str, y: str, hue: str | None, caption: str) -> Chart | None:
    """Draw `y` against `x`, or return None if no point has both.

    An `x` that is no number gives bars. A number that the user set gives lines, and a number that was
    measured gives a scatter plot.
    """
    points = with_both(points, x, y)
    if not points:
        return None
    title = f"{metric_of(y).title} by {in_a_title(metric_of(x))}"
    if not is_numeric(x, points):
        return _grouped_bar_chart(title, points, x, y, hue, caption)
    if is_setting(x, points):
        return _line_chart(title, arrange(points, [x], hue), x, y, caption, joined=True)

    case_name = case_namer(points, short=True)
    series = defaultdict(list)
    for point in points:
        name = values_in_words(point, [hue]) if hue else case_name(point)
        series[with_marks(name, condition_marks(point))].append(point)
    return _line_chart(title, {"": series}, x, y, caption, joined=False)


def trend_chart(points: Sequence[Row], x: str, y: str, caption: str) -> Chart | None:
    """Draw `y` against a numeric `x` with its values in the title, or return None if no point has both.

    With several lines the title has only the range over all, since singling one out would claim a lead.
    """
    points = with_both(points, x, y)
    chart = chart_against(points, x, y, None, caption)
    if not chart:
        return None
    metric = metric_of(y)
    first = min(points, key=lambda point: point.get(x))
    last = max(points, key=lambda point: point.get(x))
    value_range = metric.show_range([point.get(y) for point in points])
    if first is last:
        return chart.titled(f"{chart.title}: {value_range}")
    line_count = sum(len(series) for series in arrange(points, [x]).values())
    if line_count > 1:
        return chart.titled(f"{chart.title}: {value_range} over all lines")
    first_value = metric.show(first.get(y))
    last_value = metric.show(last.get(y))
    x_range = f"{in_a_title(metric_of(x))} {first.get(x):,.0f} to {last.get(x):,.0f}"
    return chart.titled(f"{metric.title}: {first_value} to {last_value} {metric.unit}, with {x_range}")


def with_both(points: Sequence[Row], x: str, y: str) -> list[Row]:
    return [point for point in points if point.get(x) is not None and point.get(y) is not None]


def series_legend(names: Sequence[str], **style: Any) -> list[LegendEntry]:
    """Return a legend entry for each series. Those beyond MOST_SERIES look alike, and share one."""
    shown_names = [name or _UNNAMED_SERIES for name in names[:MOST_SERIES]]
    if len(names) > MOST_SERIES:
        shown_names.append(f"{len(names) - MOST_SERIES:,} others")
    entries = []
    for number, name in enumerate(shown_names):
        line_style = series_style(number) | style
        entries.append((Line2D([], [], **line_style), name))
    return entries


def _interval_legend(points: Sequence[Row], y: str) -> list[LegendEntry]:
    """Return the legend entry that explains the whiskers, or none if no point has an interval."""
    with_interval = [point for point in points if point.get(f"{y}_low")]
    over_processes = {point["interval_basis"] == "processes" for point in with_interval}
    return whisker_legend(over_processes)


def _estimates_note(points: Sequence[Row], y: str) -> str:
    if any(y in (point["estimates"] or ()) for point in points):
        return "Some figures are estimates."
    return ""


def _prompt_note(points: Sequence[Row], x: str) -> str:
    """Name the prompt if all points have the same one, since then no panel's title says what was asked."""
    if x == "prompt_id" or varies(points, "prompt_id") or not points[0]["prompt_id"]:
        return ""
    return f"For {values_in_words(points[0], ['prompt_id'])}."


def _line_chart(title: str, all_panels: Panels, x: str, y: str, caption: str, *, joined: bool) -> Chart:
    """Draw the first few panels, with one y axis. Unless points are `joined`, this is a scatter plot."""
    metric = metric_of(y)
    panels = dict(islice(all_panels.items(), MOST_PANELS))
    all_names = _series_names(panels, y)
    names = all_names
    if joined:
        names = all_names[: cases_to_show(len(all_names))]
    points = _points_of(panels, names)

    notes = [_prompt_note(points, x), _estimates_note(points, y)]
    notes.append(first_few_note(len(panels), len(all_panels), "panels"))
    if len(all_names) > MOST_SERIES:
        verb = "drawn" if len(names) < len(all_names) else "named"
        notes.append(f"The best {MOST_SERIES} of {len(all_names):,} series are {verb}.")
    line_style = {} if joined else {"linestyle": ""}
    # A lone series can have an empty name, and then needs no legend.
    legend = series_legend(names, **line_style) if any(all_names) else []
    interval_legend = _interval_legend(points, y)

    lines, columns = grid_shape(len(panels))
    body_in = 4.4 if len(panels) == 1 else 0.5 + 3.0 * lines
    figure = new_figure(title, [caption, join_notes(notes)], body_in, [*legend, *interval_legend])
    grid = panel_grid(figure, len(panels), sharey=True)

    x_count = len({point.get(x) for point in points})
    log_x = joined and x_count > 2 and spans_ratio(points, x, _LOG_X_RATIO)
    # With only x logarithmic, a time that grows in proportion would look as if it exploded.
    log_y = log_x and metric.better == "lower" and spans_ratio(points, y, _LOG_Y_RATIO)
    scale_y(grid[0], points, y, log_y)

    write_values = len(panels) == 1 and len(names) <= _MOST_LABELLED_SERIES
    dodge = joined and bool(interval_legend)
    for number, (heading, series) in enumerate(panels.items()):
        axes = grid[number]
        draw_panel(axes, series, names, x, y, line_style, write_values=write_values, dodge=dodge)
        tick_values = _distinct_values(series.values(), x) if joined else []
        scale_x(axes, tick_values, metric_of(x), columns, log_x)
        axes.set_title(wrap_label(heading, width=108 // columns))
        if number % columns == 0:
            axes.set_ylabel(wrap_label(axis_label(metric, log_y), width=28, lines=3))
        axes.yaxis.set_major_formatter(tick_format(metric))
        axes.grid(axis="y")
    return Chart(title, figure, least_body_in=0.4 + 2.2 * lines)


def _series_names(panels: Panels, y: str) -> list[str]:
    """Return the names of the series. Where there are too many to tell apart, the best come first."""
    values_by_name: dict[str, list[float]] = defaultdict(list)
    for series in panels.values():
        for name, points in series.items():
            values_by_name[name] += [point.get(y) for point in points]
    if len(values_by_name) <= MOST_SERIES:
        return list(values_by_name)
    if metric_of(y).better == "higher":
        return sorted(values_by_name, key=lambda name: -max(values_by_name[name]))
    return sorted(values_by_name, key=lambda name: min(values_by_name[name]))


def _points_of(panels: Panels, series_names: Iterable[str]) -> list[Row]:
    wanted = set(series_names)
    points = []
    for series in panels.values():
        for name, series_points in series.items():
            if name in wanted:
                points += series_points
    return points


def _distinct_values(series: Iterable[Sequence[Row]], key: str) -> list[float]:
    values: set[float] = set()
    for points in series:
        values.update(point.get(key) for point in points)
    return sorted(values)


def _grouped_bar_chart(
    title: str, points: Sequence[Row], x: str, y: str, hue: str | None, caption: str
) -> Chart:
    """Draw a group of bars for each value of `x`, with a colour for each series unless colours run out."""
    panels = arrange(points, [x], hue)
    colours = _series_colours(panels)
    all_groups = _bar_groups(panels, x, colours)
    largest_group = max(len(group) for group in all_groups.values())
    groups_that_fit = max(1, MOST_BARS // largest_group)
    groups = dict(islice(all_groups.items(), groups_that_fit))

    bars = []
    shown_points = []
    for group in groups.values():
        bars.append([_bar(point, y, colour) for colour, point in group[:MOST_BARS]])
        shown_points += [point for _, point in group]

    legend = []
    has_named_series = any(name for name in colours)
    if has_named_series:
        legend = [swatch(colour, name or _UNNAMED_SERIES) for name, colour in colours.items()]
    legend += _interval_legend(shown_points, y)
    notes = [
        _prompt_note(shown_points, x),
        _estimates_note(shown_points, y),
        first_few_note(len(groups), len(all_groups), "groups"),
    ]
    captions = [caption, join_notes(notes)]
    panel = Panel(metric_of(y), bars)
    return bar_chart(title, captions, list(groups), [panel], legend)


def _series_colours(panels: Panels) -> dict[str, str]:
    """Return the colour of each series by its name, or an empty dict if the colours would run out."""
    names: list[str] = []
    for series in panels.values():
        names += series.keys()
    distinct = dict.fromkeys(names)
    if len(distinct) > len(COLOURS):
        return {}
    return dict(zip(distinct, COLOURS, strict=False))


def _bar_groups(panels: Panels, x: str, colours: dict[str, str]) -> dict[str, list[_ColouredPoint]]:
    """Group points under names such as "int4 (fixed mode)": the value of `x`, and the title of their panel.

    Without `colours`, the name of the series goes into the brackets too.
    """
    groups = defaultdict(list)
    for heading, series in panels.items():
        for name, points in series.items():
            marks = [heading] if colours else [name, heading]
            marks = [mark for mark in marks if mark]
            for point in points:
                group_name = with_marks(values_in_words(point, [x]), marks)
                groups[group_name].append(_ColouredPoint(colours.get(name, COLOURS[0]), point))
    return groups


def _bar(point: Row, y: str, colour: str) -> Bar:
    return Bar(point.get(y), colour, point.get(f"{y}_low"), point.get(f"{y}_high"))
