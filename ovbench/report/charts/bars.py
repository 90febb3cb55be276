"""Horizontal bar charts: a column of names, and beside it a panel of bars for each metric.

A whisker is the line that shows a bar's interval. Names that end in `_in` are in inches. Heights along the
y axis are in units of the room that one bar takes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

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
    LegendEntry,
    axis_title,
    new_figure,
    tick_format,
)
from ovbench.report.charts.wrapping import wrap_label, wrap_labels

MOST_BARS = 60
_GROUP_GAP = 0.45
_THICKNESS = 0.8
# A whisker is cut off at this multiple of the longest bar. An interval from only two measurements can be
# many times its value, and would squash every bar.
_LONGEST_WHISKER = 1.2
_ZORDER_BEHIND_THE_BARS = 0.9
# The approximate width of a character.
_CHARACTER_IN = 0.085
# On a colour with more luma than this, text is dark.
_BRIGHT_LUMA = 0.55
_AFTER_THE_BAR = Place((4, 0), "left", "center")


@dataclass(frozen=True)
class Bar:
    value: float | None
    """None draws no bar, and is written as "-"."""
    colour: str
    low: float | None = None
    high: float | None = None
    """The ends of its whisker."""
    note: str = ""
    """Text to write after its value."""
    estimated: bool = False
    parts: Sequence[float] = ()
    """The proportions into which it is split. The segments take the house colours in turn."""
    text: str = ""
    """Text to write in place of its value."""


@dataclass(frozen=True)
class Panel:
    metric: Metric
    groups: Sequence[Sequence[Bar]]
    """The bars of each name of the chart. A name has the same number of bars in every panel."""
    title: str = ""
    """A title in place of the metric's."""
    limit: float | None = None
    """A value to mark with a dotted line."""

    @property
    def bars(self) -> list[Bar]:
        return list(chain.from_iterable(self.groups))


class _PlacedBar(NamedTuple):
    y: float
    bar: Bar


def swatch(colour: str, name: str) -> LegendEntry:
    return Patch(color=colour), name


def whisker_legend(over_processes: set[bool]) -> list[LegendEntry]:
    """Return the legend entry that says what the whiskers mean, or none if the set is empty.

    The set has True if some whisker is a confidence interval over several worker processes, and False if some
    whisker is only the range of the trials in one process.
    """
    meanings = []
    if True in over_processes:
        meanings.append("95% interval")
    if False in over_processes:
        meanings.append("range of the trials in one process")
    if not meanings:
        return []
    return [(Line2D([], [], color=INK, linewidth=1.2), ", or ".join(meanings))]


def case_colour(number: int, cases: int) -> str:
    """Return the colour of the case with this index among so many `cases`, the same as in a line chart.

    With more cases than colours, all get the first colour, and only their names tell them apart.
    """
    if cases > len(COLOURS):
        return COLOURS[0]
    return COLOURS[number]


def bar_chart(
    title: str,
    captions: Sequence[str],
    names: Sequence[str],
    panels: Sequence[Panel],
    legend: Sequence[LegendEntry] = (),
) -> Chart:
    """Draw panels side by side. The names stand in a column before them, and each value at its bar's end."""
    name_width = 44 if len(panels) < 3 else 34
    wrapped_names = wrap_labels(names, width=name_width, lines=2)
    heights = _group_heights(panels[0].groups, wrapped_names)
    total_height = sum(heights)
    centres = []
    for number, height in enumerate(heights):
        top = sum(heights[:number])
        centres.append(top + height / 2)

    if any(bar.estimated for bar in _all_bars(panels)):
        captions = [*captions, "~: an estimate."]
    # A chart with few bars draws them thicker.
    unit_in = 0.28 if total_height > 8 else 0.48
    figure = new_figure(title, captions, 1.05 + unit_in * total_height, legend)
    grid = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, panel in zip(grid, panels, strict=True):
        placed = _place_bars(panel, centres)
        axes.set_ylim(total_height + 0.1, -0.1)
        axes.set_yticks([])
        _set_up_x_axis(axes, panel, panels)
        _draw_bars(axes, placed)
        _draw_whiskers(axes, placed)
        for y, bar in placed:
            _write_value(axes, y, bar, panel.metric)

    # The names are plain text, which Matplotlib draws much faster than tick labels. That matters with sixty.
    first_axes = grid[0]
    for centre, name in zip(centres, wrapped_names, strict=True):
        first_axes.text(
            -0.02, centre, name, transform=first_axes.get_yaxis_transform(), ha="right", va="center"
        )
    return Chart(
        title,
        figure,
        least_body_in=0.85 + 0.24 * total_height,
        least_width_in=_least_width_in(wrapped_names, panels),
    )


def _all_bars(panels: Sequence[Panel]) -> list[Bar]:
    return list(chain.from_iterable(panel.bars for panel in panels))


def _group_heights(groups: Sequence[Sequence[Bar]], names: Sequence[str]) -> list[float]:
    """Give each name the room of its bars, or of its lines of text if those need more."""
    has_several_bars = max(map(len, groups)) > 1
    gap = _GROUP_GAP if has_several_bars else 0
    heights = []
    for group, name in zip(groups, names, strict=True):
        text_height = 0.5 + 0.6 * len(name.split("\n"))
        heights.append(max(len(group) + gap, text_height))
    return heights


def _place_bars(panel: Panel, centres: Sequence[float]) -> list[_PlacedBar]:
    """Spread the bars of each group evenly around the centre of its name."""
    placed = []
    for centre, group in zip(centres, panel.groups, strict=True):
        middle = (len(group) - 1) / 2
        for number, bar in enumerate(group):
            placed.append(_PlacedBar(centre + number - middle, bar))
    return placed


def _least_width_in(names: Sequence[str], panels: Sequence[Panel]) -> float:
    """Estimate the width that the names and the values of every panel need."""
    name_lines = "\n".join(names).split("\n")
    value_texts = []
    for panel in panels:
        value_texts += [_value_text(bar, panel.metric) for bar in panel.bars]
    name_characters = max(map(len, name_lines))
    panel_characters = max(map(len, value_texts)) + 4
    return _CHARACTER_IN * (name_characters + len(panels) * panel_characters)


def _x_limits(panels: Sequence[Panel]) -> tuple[float, float]:
    """Return the left and right ends of an axis that holds zero, the bars, the limits and most whiskers."""
    bars = _all_bars(panels)
    values = [bar.value for bar in bars if bar.value is not None]
    lows = [bar.low for bar in bars if bar.low is not None]
    limits = [panel.limit or 0 for panel in panels]
    left = min([0, *values, *lows])

    longest = max(0, *values, *limits)
    highest_end = max(bar.high or 0 for bar in bars)
    whisker_end = min(highest_end, _LONGEST_WHISKER * longest)
    # A split bar has no room for its value inside.
    margin = 1.1 if any(bar.parts for bar in bars) else 1.02
    right = max(margin * longest, 1.01 * whisker_end)
    # If all values are zero, the axis still needs a length.
    return left, right or 1


def _set_up_x_axis(axes: Axes, panel: Panel, all_panels: Sequence[Panel]) -> None:
    """Set a panel's scale, ticks and titles, and mark its limit. Panels of one metric get the same scale."""
    metric = panel.metric
    columns = len(all_panels)
    left, right = _x_limits([other for other in all_panels if other.metric == metric])
    locator = MaxNLocator(max(4, 10 // columns), steps=[1, 2, 5, 10])
    axes.set_xticks([tick for tick in locator.tick_values(left, right) if left <= tick <= right])
    axes.set_xlim(left, right)
    axes.xaxis.set_major_formatter(tick_format(metric))

    axes.set_title(wrap_label(panel.title or metric.title, width=72 // columns, lines=2))
    axis_text = axis_title(metric)
    if not panel.title:
        # The title names the metric already, so only the unit in brackets is left for the axis.
        _, _, in_brackets = axis_text.partition("(")
        axis_text = in_brackets[:-1]
    axes.set_xlabel(wrap_label(axis_text, width=84 // columns), loc="left")
    axes.grid(axis="x")
    if panel.limit is not None:
        axes.axvline(panel.limit, zorder=_ZORDER_BEHIND_THE_BARS, **LIMIT_LINE)


def _draw_bars(axes: Axes, placed: Sequence[_PlacedBar]) -> None:
    """Draw all bars in one call, and then the segments of the split ones over them."""
    with_value = [(y, bar.value, bar.colour) for y, bar in placed if bar.value is not None]
    if with_value:
        ys, values, colours = zip(*with_value, strict=True)
        for patch in axes.barh(ys, values, _THICKNESS, color=colours):
            patch.set_in_layout(False)
    for y, bar in placed:
        if bar.value and bar.parts:
            widths = [bar.value * part / sum(bar.parts) for part in bar.parts]
            starts = [0, *accumulate(widths[:-1])]
            axes.barh(y, widths, _THICKNESS, left=starts, color=COLOURS[: len(widths)])


def _draw_whiskers(axes: Axes, placed: Sequence[_PlacedBar]) -> None:
    """Draw each whisker along its bar's lower edge, which leaves the end of the bar to its value.

    A whisker that would leave the frame ends there in an arrowhead.
    """
    _, right = axes.get_xlim()
    ys = []
    starts = []
    ends = []
    cut_ys = []
    for y, bar in placed:
        if bar.low is None or bar.high is None:
            continue
        lower_edge = y + _THICKNESS / 2 - 0.06
        ys.append(lower_edge)
        starts.append(bar.low)
        ends.append(min(bar.high, right))
        if bar.high > right:
            cut_ys.append(lower_edge)
    if ys:
        axes.hlines(ys, starts, ends, color=INK, linewidth=1.4)
    if cut_ys:
        axes.plot([right] * len(cut_ys), cut_ys, ">", color=INK, markersize=4, clip_on=False, in_layout=False)


def _value_text(bar: Bar, metric: Metric) -> str:
    mark = "~" if bar.estimated else ""
    value = bar.text or metric.show(bar.value)
    return f"{mark}{value}{bar.note}"


def _write_value(axes: Axes, y: float, bar: Bar, metric: Metric) -> None:
    """Write a bar's value inside its end where it fits, and otherwise after it."""
    left, right = axes.get_xlim()
    end = max(0, bar.value or 0)
    places = [_AFTER_THE_BAR]
    # A label that is too long for its bar is refused only because it would leave the frame. So the inside is
    # offered only where bars start at about the frame's left edge.
    starts_near_the_frame = -left < 0.02 * right
    if not bar.parts and end and starts_near_the_frame:
        inside_the_bar = Place((-4, 0), "right", "center", _text_colour_on(bar.colour))
        places.insert(0, inside_the_bar)
    add_label(axes, _value_text(bar, metric), (end, y), places, is_needed=True)


def _text_colour_on(background: str) -> str:
    red, green, blue = to_rgb(background)
    luma = 0.3 * red + 0.59 * green + 0.11 * blue
    return INK if luma > _BRIGHT_LUMA else "white"
