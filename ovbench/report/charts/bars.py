"""Horizontal bars with intervals. Names and figures stand in columns beside them, so both stay readable."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ovbench.analysis.metrics import Metric
from ovbench.report.charts.style import INK, Chart, axis_title, label, labels, new_figure, tick_format

MOST_BARS = 60
_GAP = 0.45
# An interval from two rounds can be many times the figure, and would squash every bar.
_LONGEST_WHISKER = 1.4


@dataclass(frozen=True)
class Bar:
    value: float | None
    colour: str
    low: float | None = None
    high: float | None = None
    note: str = ""
    estimated: bool = False


@dataclass(frozen=True)
class Panel:
    metric: Metric
    groups: Sequence[Sequence[Bar]]
    """The bars of each name. Every panel has as many for it."""
    title: str = ""


def swatch(colour: str, name: str) -> tuple[Any, str]:
    return Patch(color=colour), name


def whisker_key(over_processes: set[bool]) -> list[tuple[Any, str]]:
    """For the legend. The set says, of each interval drawn, whether it is over processes."""
    if not over_processes:
        return []
    wording: dict[tuple[bool, ...], str] = {(True,): "", (False,): " in one process (too narrow)"}
    scope = wording.get(tuple(over_processes), "; some in one process (too narrow)")
    return [(Line2D([], [], color=INK, linewidth=1.2), f"95% interval{scope}")]


def bar_chart(
    title: str,
    captions: Sequence[str],
    names: Sequence[str],
    panels: Sequence[Panel],
    legend: Sequence[tuple[Any, str]] = (),
) -> Chart:
    shown = labels(names, 44 if len(panels) < 3 else 34, 2)
    sizes = [len(group) for group in panels[0].groups]
    gap = _GAP if max(sizes) > 1 else 0
    # Each name gets the room of its bars, or of its lines of text.
    heights = [
        max(size + gap, 0.5 + 0.6 * len(name.split("\n"))) for size, name in zip(sizes, shown, strict=True)
    ]
    centres = [sum(heights[:number]) + height / 2 for number, height in enumerate(heights)]
    unit_in = 0.24 if sum(heights) > 14 else 0.34
    estimates = any(bar.estimated for panel in panels for group in panel.groups for bar in group)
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
        same_scale = [other for other in panels if other.metric == panel.metric]
        _draw(axes, panel, placed, _reach(same_scale), len(panels))
        axes.set_ylim(sum(heights) + 0.1, -0.1)
        axes.set_yticks([])
    # Plain text costs a fraction of a tick, which shows with sixty names in three formats.
    for centre, name in zip(centres, shown, strict=True):
        grid[0].text(-0.02, centre, name, transform=grid[0].get_yaxis_transform(), ha="right", va="center")
    return Chart(title, figure)


def _reach(panels: Sequence[Panel]) -> tuple[float, float]:
    bars = [bar for panel in panels for group in panel.groups for bar in group]
    values = [0, *(bar.value for bar in bars if bar.value is not None)]
    high = min(max(bar.high or 0 for bar in bars), _LONGEST_WHISKER * max(values))
    return min(values), max(*values, high) or 1


def _draw(
    axes: Axes, panel: Panel, placed: Sequence[tuple[float, Bar]], reach: tuple[float, float], panels: int
) -> None:
    metric, (left, right) = panel.metric, reach
    known = [(y, bar.value, bar.colour) for y, bar in placed if bar.value is not None]
    if known:
        ys, values, colours = zip(*known, strict=True)
        for patch in axes.barh(ys, values, 0.8, color=colours):
            patch.set_in_layout(False)
    if spans := [(y, bar.low, bar.high) for y, bar in placed if bar.low and bar.high]:
        ys, lows, highs = zip(*spans, strict=True)
        axes.hlines(ys, lows, [min(high, right) for high in highs], color=INK, linewidth=1.2)
        cut = [y for y, _, high in spans if high > right]
        axes.plot([right] * len(cut), cut, ">", color=INK, markersize=4)
    texts = ["~" * bar.estimated + metric.show(bar.value) + bar.note for _, bar in placed]
    for (y, _), text in zip(placed, texts, strict=True):
        axes.text(1, y, text, transform=axes.get_yaxis_transform(), ha="right", va="center", in_layout=False)
    text_share = min(0.6, (max(map(len, texts)) + 2) * panels / 82)
    axes.set_xlim(left, left + (right - left) / (1 - text_share))
    ticks = MaxNLocator(max(2, 9 // panels), steps=[1, 2, 5, 10]).tick_values(left, right)
    axes.set_xticks([tick for tick in ticks if left <= tick <= right])
    axes.xaxis.set_major_formatter(tick_format(metric))
    axes.spines["bottom"].set_bounds(left, right)
    axes.set_title(label(panel.title or metric.title, 78 // panels, 2))
    unit = axis_title(metric)
    axes.set_xlabel(label(unit if panel.title else unit.partition("(")[2][:-1], 90 // panels), loc="left")
    axes.grid(axis="x")
