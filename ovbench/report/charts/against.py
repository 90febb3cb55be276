"""One figure against another key. Whatever else differs makes panels and series, so nothing is pooled."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator
from matplotlib.transforms import ScaledTranslation

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Metric
from ovbench.analysis.row_names import case_namer, conditions, marked, prompt_in_words
from ovbench.analysis.rows import Row, is_number, varies
from ovbench.report.charts.bars import MOST_BARS, Bar, Panel, bar_chart, swatch, whisker_key
from ovbench.report.charts.placing import add_label
from ovbench.report.charts.style import (
    COLOURS,
    MOST_PANELS,
    MOST_SERIES,
    Chart,
    axis_title,
    first_of,
    grid_shape,
    label,
    new_figure,
    panel_grid,
    room_for,
    series_style,
    tick_format,
)
from ovbench.schema.axes import CASE_AXES, NAMED_PROPERTIES, RECIPE_KEYS, WORKLOAD_AXES, trait_word

Panels = dict[str, dict[str, list[Row]]]
"""By the panel's title, then by the name of the series."""
_CASE_KEYS = ("label", *(axis.key for axis in CASE_AXES))
_PROPERTIES = {**NAMED_PROPERTIES, "threads": "INFERENCE_NUM_THREADS"}
# What comes with the value of a key: a device's own defaults, a model's weights, or another spelling of it.
_IMPLIED = {
    **dict.fromkeys(("device", "host"), ("threads", "attention", "kv_precision")),
    **dict.fromkeys(("prompt_lookup", "draft_model"), ("assistant_tokens",)),
    "weights": (*RECIPE_KEYS, "attention", "kv_precision"),
    "label": ("weights", *RECIPE_KEYS, "attention", "kv_precision"),
    **{name: (key,) for key, name in _PROPERTIES.items()},
}
_WORK_KEYS = (
    "prompt_id",
    "turn",
    *(axis.key for axis in WORKLOAD_AXES),
    "concurrency",
    "rate",
    "speed",
    "text_id",
)
_PLAIN_WORDS = {"host", "result", "case", "label", "model", "source"}
_MOST_OWN_TICKS = 10
_MOST_WITH_VALUES = 4
_LOG_RANGE = 16


def in_a_title(metric: Metric) -> str:
    return metric.title if metric.title[:2].isupper() else metric.title[0].lower() + metric.title[1:]


def case_keys(points: Iterable[Row]) -> list[str]:
    properties = dict.fromkeys(key for point in points for key in point.case.properties)
    return [*_CASE_KEYS, *(name for name in properties if name not in _PROPERTIES.values())]


def is_setting(key: str, points: Sequence[Row]) -> bool:
    """Chosen by the plan, as opposed to measured."""
    return key in (*case_keys(points), *_PROPERTIES.values(), *_WORK_KEYS, "input_tokens") or not all(
        is_number(point.get(key)) for point in points if point.get(key) is not None
    )


def arranged(points: Sequence[Row], axes: Sequence[str], hue: str | None = None) -> Panels:
    """What differs among the cases makes series, and what differs in their work makes panels."""
    taken = {*axes, *filter(None, [hue])}
    if "case" in taken:
        taken |= {*case_keys(points), "result"}
    if "workload" in taken:
        taken |= set(_WORK_KEYS)
    if "input_tokens" in taken:
        taken |= {"prompt_id", "turn", "depth", "workload"}
    leading = [axis for axis in axes if axis in _IMPLIED]
    taken |= {key for axis in leading for key in _IMPLIED[axis] if not _splitting(points, leading, [key], ())}
    of_cases = _splitting(points, [hue] if hue else [], case_keys(points), taken)
    if "host" not in taken and len({point["host"] for point in points}) > 1:
        of_cases.append("host")
    of_work = _splitting(points, [], [*_WORK_KEYS, "mode"], taken)
    # What is left shows only where two rows would fall on one spot, as a case that was measured twice.
    spot = [*axes, *filter(None, [hue]), *of_cases, *of_work]
    of_cases += _splitting(points, spot, ["result", "case"], taken)
    of_work += _splitting(points, [*spot, *of_cases], ["workload"], taken)
    series_keys, panel_keys = ([hue], [*of_cases, *of_work]) if hue else (of_cases, of_work)
    panels: Panels = defaultdict(lambda: defaultdict(list))
    for point in points:
        panels[words(point, panel_keys)][marked(words(point, series_keys), conditions(point))].append(point)
    return panels


def words(point: Row, keys: Iterable[str]) -> str:
    keys = list(keys)
    said = ", ".join(filter(None, (_word(point, key) for key in keys)))
    return said or ("default" if keys else "")


def _word(point: Row, key: str) -> str:
    value = point.get(key)
    if key == "text_id":
        return str(point["text_name"] or "")
    if key in ("prompt_id", "workload"):
        return prompt_in_words(point, key)
    if key == "mode" and value:
        return f"{value} mode"
    return str(value or "") if key in _PLAIN_WORDS else trait_word(key, value)


def _splitting(
    points: Sequence[Row], given: Sequence[str], candidates: Iterable[str], taken: Collection[str]
) -> list[str]:
    """The candidates that tell apart points which the keys before them do not."""
    groups: list[object] = [tuple(point.get(key) for key in given) for point in points]
    found, count = [], len(set(groups))
    for key in candidates:
        finer: list[object] = [(group, point.get(key)) for group, point in zip(groups, points, strict=True)]
        if key not in taken and len(set(finer)) > count:
            groups, count = finer, len(set(finer))
            found.append(key)
    return found


def chart_against(points: Sequence[Row], x: str, y: str, hue: str | None, caption: str) -> Chart | None:
    points = [point for point in points if point.get(x) is not None and point.get(y) is not None]
    if not points:
        return None
    title = f"{metric_of(y).title} by {in_a_title(metric_of(x))}"
    if not all(is_number(point.get(x)) for point in points):
        return _bars(title, points, x, y, hue, caption)
    if is_setting(x, points):
        return _lines(title, arranged(points, [x], hue), x, y, caption, joined=True)
    name, series = case_namer(points, short=True), defaultdict(list)
    for point in points:
        series[marked(words(point, [hue]) if hue else name(point), conditions(point))].append(point)
    return _lines(title, {"": series}, x, y, caption, joined=False)


def trend_chart(points: Sequence[Row], x: str, y: str, caption: str) -> Chart | None:
    """With a title that gives the figures. To single out one of several series would claim a lead."""
    points = [point for point in points if point.get(x) is not None and point.get(y) is not None]
    if not (chart := chart_against(points, x, y, None, caption)):
        return None
    metric = metric_of(y)
    first, last = (pick(points, key=lambda point: point.get(x)) for pick in (min, max))
    if first is last or sum(map(len, arranged(points, [x]).values())) > 1:
        figures = metric.show_range([point.get(y) for point in points])
        return chart.titled(f"{chart.title}: {figures}" + ("" if first is last else " over all lines"))
    return chart.titled(
        f"{metric.title}: {metric.show(first.get(y))} to {metric.show(last.get(y))} {metric.unit}, "
        f"with {in_a_title(metric_of(x))} {first.get(x):,.0f} to {last.get(x):,.0f}"
    )


def series_legend(names: Sequence[str], **style: Any) -> list[tuple[Any, str]]:
    entries = [(Line2D([], [], **series_style(number) | style), name) for number, name in enumerate(names)]
    if len(names) > MOST_SERIES:
        entries[MOST_SERIES:] = [(entries[MOST_SERIES][0], f"{len(names) - MOST_SERIES:,} others")]
    return entries


def _interval_key(points: Sequence[Row], y: str) -> list[tuple[Any, str]]:
    return whisker_key({point["interval_basis"] == "processes" for point in points if point.get(f"{y}_low")})


def _estimates(points: Sequence[Row], y: str) -> str:
    return "Some figures are estimates." if any(y in (point["estimates"] or ()) for point in points) else ""


def _lines(title: str, every: Panels, x: str, y: str, caption: str, *, joined: bool) -> Chart:
    panels, metric = dict(list(every.items())[:MOST_PANELS]), metric_of(y)
    figures: dict[str, list[float]] = defaultdict(list)
    for series in panels.values():
        for name, own in series.items():
            figures[name] += [point.get(y) for point in own]
    names = list(figures)
    if len(names) > MOST_SERIES:
        names.sort(key=lambda name: -max(figures[name]) if metric.better == "higher" else min(figures[name]))
    numbers = {name: number for number, name in enumerate(names[: room_for(len(names))] if joined else names)}
    points = [p for series in panels.values() for name in series if name in numbers for p in series[name]]
    plain = {} if joined else {"linestyle": ""}
    legend = series_legend(list(numbers), **plain) if any(names) else []
    fate = "drawn" if len(numbers) < len(names) else "named"
    notes = [
        _shared_work(points, x),
        _estimates(points, y),
        first_of(len(panels), len(every), "panels"),
        f"The best {MOST_SERIES} of {len(names):,} series are {fate}." * (len(names) > MOST_SERIES),
    ]
    lines, columns = grid_shape(len(panels))
    body_in = 4.4 if len(panels) == 1 else 0.5 + 3.0 * lines
    whiskers = _interval_key(points, y)
    figure = new_figure(title, [caption, " ".join(filter(None, notes))], body_in, [*legend, *whiskers])
    grid = panel_grid(figure, len(panels), sharey=True)
    log_x = joined and len({point.get(x) for point in points}) > 2 and _spans(points, x, _LOG_RANGE)
    # With only x logarithmic, a time that grows in proportion would look as if it exploded.
    log_y = log_x and metric.better == "lower" and _spans(points, y, 4)
    _scale_y(grid[0], points, y, log_y)
    for number, (axes, (heading, series)) in enumerate(zip(grid, panels.items(), strict=True)):
        for name in sorted(series.keys() & numbers.keys(), key=numbers.__getitem__, reverse=True):
            place = numbers[name]
            drawn = _draw_series(axes, series[name], x, y, series_style(place) | plain, place)
            if len(panels) == 1 and len(numbers) <= _MOST_WITH_VALUES:
                _write_values(axes, series[name], x, y, series_style(place)["color"])
            if whiskers and joined and place < MOST_SERIES:
                _dodge(axes, drawn, place, min(len(numbers), MOST_SERIES))
        values = sorted({p.get(x) for own in series.values() for p in own})
        _scale_x(axes, values if joined else (), metric_of(x), columns, log_x)
        axes.set_title(label(heading, 108 // columns))
        if number % columns == 0:
            axes.set_ylabel(label(axis_title(metric) + ", log scale" * log_y, 28, 3))
        axes.yaxis.set_major_formatter(tick_format(metric))
        axes.grid(axis="y")
    return Chart(title, figure, least_body_in=0.4 + 2.2 * lines)


def _spans(points: Sequence[Row], key: str, factor: float) -> bool:
    values = [point.get(key) for point in points]
    return bool(0 < factor * min(values) <= max(values))


def _scale_y(axes: Axes, points: Sequence[Row], y: str, logarithmic: bool) -> None:
    values = [point.get(y) for point in points]
    top = min(max(point.get(f"{y}_high") or point.get(y) for point in points), 1.4 * max(values))
    if logarithmic:
        axes.set_yscale("log")
        axes.set_ylim(min(values) / 1.4, 1.2 * top)
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if _spans(points, y, 1000) else (1, 2, 5)))
    else:
        axes.set_ylim(min(0, 1.08 * min(values)), 1.1 * max(top, *values, 0) or 1)


def _shared_work(points: Sequence[Row], x: str) -> str:
    """Where one panel holds all, no title says what was asked."""
    if x == "prompt_id" or varies(points, "prompt_id") or not points[0]["prompt_id"]:
        return ""
    return f"For {words(points[0], ['prompt_id'])}."


def _draw_series(
    axes: Axes, points: Sequence[Row], x: str, y: str, style: dict[str, Any], number: int
) -> list[Artist]:
    points = sorted(points, key=lambda point: point.get(x))
    drawn: list[Artist] = [*axes.plot([p.get(x) for p in points], [p.get(y) for p in points], **style)]
    spans = [(p.get(x), p[f"{y}_low"], p[f"{y}_high"]) for p in points if p.get(f"{y}_low")]
    if spans and number < MOST_SERIES:
        places, lows, highs = zip(*spans, strict=True)
        drawn.append(axes.vlines(places, lows, highs, color=style["color"], linewidth=1.2))
        top = axes.get_ylim()[1]
        if cut := [place for place, _, high in spans if high > top]:
            drawn += axes.plot(cut, [top] * len(cut), "^", color=style["color"], markersize=4, clip_on=False)
    return drawn


def _write_values(axes: Axes, points: Sequence[Row], x: str, y: str, colour: str) -> None:
    for point in points if len(points) <= _MOST_OWN_TICKS else ():
        add_label(
            axes, metric_of(y).show(point.get(y)), (point.get(x), point.get(y)), color=colour, fontsize=9
        )


def _dodge(axes: Axes, drawn: Sequence[Artist], number: int, series: int) -> None:
    """Series stand a little apart, or their intervals would hide each other."""
    shift_in = (number - (series - 1) / 2) * min(0.05, 0.4 / series)
    for artist in drawn:
        artist.set_transform(axes.transData + ScaledTranslation(shift_in, 0, axes.figure.dpi_scale_trans))


def _scale_x(axes: Axes, values: Sequence[float], metric: Metric, columns: int, logarithmic: bool) -> None:
    if logarithmic:
        axes.set_xscale("log", base=2)
        axes.minorticks_off()
    if 0 < len(values) <= _MOST_OWN_TICKS:
        # Room for the values beside the outer points.
        axes.margins(x=0.08)
        # The values that were set are the ticks, but for those too close to the one before.
        places = axes.xaxis.get_transform().transform(values)
        ticks = [0]
        for index, place in enumerate(places):
            if place - places[ticks[-1]] > (places[-1] - places[0]) * columns / 22:
                ticks.append(index)
        axes.set_xticks([values[index] for index in ticks])
    axes.xaxis.set_major_formatter(tick_format(metric))
    axes.set_xlabel(label(axis_title(metric) + ", log scale" * logarithmic, 110 // columns))


def _bars(title: str, points: Sequence[Row], x: str, y: str, hue: str | None, caption: str) -> Chart:
    """Where there are too many panels or series for colours, they become part of the bars' names."""
    panels = arranged(points, [x], hue)
    series = list(dict.fromkeys(name for own in panels.values() for name in own))
    coloured = len(series) <= len(COLOURS)
    groups: dict[str, list[tuple[int, Row]]] = defaultdict(list)
    for heading, own in panels.items():
        for name, members in own.items():
            for point in members:
                group = marked(words(point, [x]), filter(None, ["" if coloured else name, heading]))
                groups[group].append((series.index(name) if coloured else 0, point))
    shown = dict(list(groups.items())[: MOST_BARS // max(map(len, groups.values())) or 1])
    bars = [
        [
            Bar(p.get(y), COLOURS[number], p.get(f"{y}_low"), p.get(f"{y}_high"))
            for number, p in own[:MOST_BARS]
        ]
        for own in shown.values()
    ]
    drawn = [point for own in shown.values() for _, point in own]
    legend = [swatch(colour, name or "the rest") for name, colour in zip(series, COLOURS, strict=False)]
    notes = [_shared_work(drawn, x), _estimates(drawn, y), first_of(len(shown), len(groups), "groups")]
    return bar_chart(
        title,
        [caption, " ".join(filter(None, notes))],
        list(shown),
        [Panel(metric_of(y), bars)],
        [*(legend if coloured and any(series) else []), *_interval_key(drawn, y)],
    )
