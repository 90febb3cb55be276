"""Bar charts in general."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ovbench.analysis.metrics import Metric
from ovbench.report.charts.placing import Place, add_label
from ovbench.report.charts.style import (
    COLOURS,
    INK,
    LIMIT_LINE,
    Chart,
    axis_title,
    label,
    labels,
    new_figure,
    tick_format,
)

MOST_BARS = 60
_GAP = 0.45
_THICKNESS = 0.8
# An interval from two rounds can be many times the figure, and would squash every bar.
_LONGEST_WHISKER = 1.2
_BEHIND_THE_BARS = 0.9
_CHARACTER_IN = 0.085
_BRIGHT = 0.55
_AFTER_THE_BAR = Place((4, 0), "left", "center")


@dataclass(frozen=True)
class Bar:
    value: float | None
    colour: str
    low: float | None = None
    high: float | None = None
    note: str = ""
    estimated: bool = False
    parts: Sequence[float] = ()
    """It is split in these proportions, which take the colours in turn."""
    text: str = ""
    """In place of its value."""


@dataclass(frozen=True)
class Panel:
    metric: Metric
    groups: Sequence[Sequence[Bar]]
    """The bars of each name. Every panel has as many for it."""
    title: str = ""
    limit: float | None = None

    @property
    def bars(self) -> list[Bar]:
        return [bar for group in self.groups for bar in group]


def swatch(colour: str, name: str) -> tuple[Any, str]:
    return Patch(color=colour), name


def whisker_key(over_processes: set[bool]) -> list[tuple[Any, str]]:
    """For the legend. The set says, of each whisker drawn, whether it is over processes."""
    meanings = {True: "95% interval", False: "range of the trials in one process"}
    said = ", or ".join(meaning for kind, meaning in meanings.items() if kind in over_processes)
    return [(Line2D([], [], color=INK, linewidth=1.2), said)] if said else []


def case_colour(number: int, cases: int) -> str:
    """As in a chart of lines. Where the colours would come round again, the names are enough."""
    return COLOURS[number if cases <= len(COLOURS) else 0]


def bar_chart(
    title: str,
    captions: Sequence[str],
    names: Sequence[str],
    panels: Sequence[Panel],
    legend: Sequence[tuple[Any, str]] = (),
) -> Chart:
    """The names stand in a column before the bars, and each figure at the end of its bar."""
    shown = labels(names, 44 if len(panels) < 3 else 34, 2)
    sizes = [len(group) for group in panels[0].groups]
    gap = _GAP if max(sizes) > 1 else 0
    # Each name gets the room of its bars, or of its lines of text.
    heights = [
        max(size + gap, 0.5 + 0.6 * len(name.split("\n"))) for size, name in zip(sizes, shown, strict=True)
    ]
    centres = [sum(heights[:number]) + height / 2 for number, height in enumerate(heights)]
    unit_in = 0.28 if sum(heights) > 8 else 0.48
    estimates = any(bar.estimated for panel in panels for bar in panel.bars)
    figure = new_figure(
        title, [*captions, "~: an estimate." * estimates], 1.05 + unit_in * sum(heights), legend
    )
    grid = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, panel in zip(grid, panels, strict=True):
        placed = [
            (centre + number - (len(group) - 1) / 2, bar)
            for centre, group in zip(centres, panel.groups, strict=True)
            for number, bar in enumerate(group)
        ]
        axes.set_ylim(sum(heights) + 0.1, -0.1)
        axes.set_yticks([])
        _scale(axes, panel, panels)
        _draw_bars(axes, placed)
        _draw_whiskers(axes, placed)
        for y, bar in placed:
            _write_value(axes, y, bar, panel.metric)
    # Plain text costs a fraction of a tick, which shows with sixty names in three formats.
    for centre, name in zip(centres, shown, strict=True):
        grid[0].text(-0.02, centre, name, transform=grid[0].get_yaxis_transform(), ha="right", va="center")
    return Chart(title, figure, 0.85 + 0.24 * sum(heights), _least_width_in(shown, panels))


def _least_width_in(names: Sequence[str], panels: Sequence[Panel]) -> float:
    longest_name = max(len(line) for name in names for line in name.split("\n"))
    longest_value = max(len(_value_text(bar, panel.metric)) for panel in panels for bar in panel.bars)
    return _CHARACTER_IN * (longest_name + len(panels) * (longest_value + 4))


def _reach(panels: Sequence[Panel]) -> tuple[float, float]:
    bars = [bar for panel in panels for bar in panel.bars]
    values = [0, *(bar.value for bar in bars if bar.value is not None)]
    longest = max(*values, *(panel.limit or 0 for panel in panels))
    high = min(max(bar.high or 0 for bar in bars), _LONGEST_WHISKER * longest)
    # A split bar has no room for its value inside.
    room = 1.1 if any(bar.parts for bar in bars) else 1.02
    lows = [bar.low for bar in bars if bar.low is not None]
    return min(values + lows), max(room * longest, 1.01 * high) or 1


def _scale(axes: Axes, panel: Panel, among: Sequence[Panel]) -> None:
    metric = panel.metric
    left, right = _reach([other for other in among if other.metric == metric])
    ticks = MaxNLocator(max(4, 10 // len(among)), steps=[1, 2, 5, 10]).tick_values(left, right)
    axes.set_xticks([tick for tick in ticks if left <= tick <= right])
    axes.set_xlim(left, right)
    axes.xaxis.set_major_formatter(tick_format(metric))
    axes.set_title(label(panel.title or metric.title, 72 // len(among), 2))
    unit = axis_title(metric)
    if not panel.title:
        unit = unit.partition("(")[2][:-1]
    axes.set_xlabel(label(unit, 84 // len(among)), loc="left")
    axes.grid(axis="x")
    if panel.limit is not None:
        axes.axvline(panel.limit, zorder=_BEHIND_THE_BARS, **LIMIT_LINE)


def _draw_bars(axes: Axes, placed: Sequence[tuple[float, Bar]]) -> None:
    if known := [(y, bar.value, bar.colour) for y, bar in placed if bar.value is not None]:
        ys, values, colours = zip(*known, strict=True)
        for patch in axes.barh(ys, values, _THICKNESS, color=colours):
            patch.set_in_layout(False)
    for y, bar in placed:
        if bar.value and bar.parts:
            widths = [bar.value * part / sum(bar.parts) for part in bar.parts]
            axes.barh(y, widths, _THICKNESS, left=[0, *accumulate(widths[:-1])], color=COLOURS[: len(widths)])


def _draw_whiskers(axes: Axes, placed: Sequence[tuple[float, Bar]]) -> None:
    """They run along the lower edge, which leaves the end of the bar to its value."""
    right = axes.get_xlim()[1]
    spans = []
    for y, bar in placed:
        if bar.low is not None and bar.high is not None:
            spans.append((y + _THICKNESS / 2 - 0.06, bar.low, bar.high))
    if not spans:
        return
    ys, lows, highs = zip(*spans, strict=True)
    axes.hlines(ys, lows, [min(high, right) for high in highs], color=INK, linewidth=1.4)
    if cut := [y for y, _, high in spans if high > right]:
        axes.plot([right] * len(cut), cut, ">", color=INK, markersize=4, clip_on=False, in_layout=False)


def _value_text(bar: Bar, metric: Metric) -> str:
    mark = "~" if bar.estimated else ""
    return mark + (bar.text or metric.show(bar.value)) + bar.note


def _write_value(axes: Axes, y: float, bar: Bar, metric: Metric) -> None:
    left, right = axes.get_xlim()
    end = max(0, bar.value or 0)
    places = [_AFTER_THE_BAR]
    # A label may not leave the frame, which keeps it on its bar only where that starts near the frame.
    if not bar.parts and end and -left < 0.02 * right:
        places.insert(0, Place((-4, 0), "right", "center", _ink_on(bar.colour)))
    add_label(axes, _value_text(bar, metric), (end, y), places, is_needed=True)


def _ink_on(colour: str) -> str:
    red, green, blue = to_rgb(colour)
    return INK if 0.3 * red + 0.59 * green + 0.11 * blue > _BRIGHT else "white"
