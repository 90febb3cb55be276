"""Bar charts: in general, of the cases against their baseline, and of memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ovbench.analysis.catalogue import headlines, metric_of
from ovbench.analysis.metrics import Metric
from ovbench.analysis.row_names import case_namer, marked, method, some_are_warned
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.analysis.standings import Standing, lead_in_words, ranked_by
from ovbench.report.charts.style import (
    COLOURS,
    INK,
    Chart,
    axis_title,
    label,
    labels,
    new_figure,
    room_for,
    tick_format,
)
from ovbench.report.ranking import lead_statements
from ovbench.report.subject import Subject

MOST_BARS = 60
_GAP = 0.45
# An interval from two rounds can be many times the figure, and would squash every bar.
_LONGEST_WHISKER = 1.4
_VERDICT_MARKS = {"same": ", same", "inconclusive": ", inconclusive"}
WARNED = " (warning)"
"""After the name of what has a warning or an error, where others have none."""
ALL_WARNED = "All have a warning or error in the findings."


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


@dataclass(frozen=True)
class Panel:
    metric: Metric
    groups: Sequence[Sequence[Bar]]
    """The bars of each name. Every panel has as many for it."""
    title: str = ""


def swatch(colour: str, name: str) -> tuple[Any, str]:
    return Patch(color=colour), name


def whisker_key(over_processes: set[bool]) -> list[tuple[Any, str]]:
    """For the legend. The set says, of each whisker drawn, whether it is over processes."""
    meanings = {True: "95% interval", False: "range of the trials in one process"}
    said = ", or ".join(meaning for kind, meaning in meanings.items() if kind in over_processes)
    return [(Line2D([], [], color=INK, linewidth=1.2), said)] if said else []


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
    for y, bar in placed:
        if bar.value and bar.parts:
            widths = [bar.value * part / sum(bar.parts) for part in bar.parts]
            axes.barh(y, widths, 0.8, left=[0, *accumulate(widths[:-1])], color=COLOURS[: len(widths)])
    if spans := [(y, bar.low, bar.high) for y, bar in placed if bar.low and bar.high]:
        ys, lows, highs = zip(*spans, strict=True)
        axes.hlines(ys, lows, [min(high, right) for high in highs], color=INK, linewidth=1.2)
        cut = [y for y, _, high in spans if high > right]
        axes.plot([right] * len(cut), cut, ">", color=INK, markersize=4)
    texts = ["~" * bar.estimated + metric.show(bar.value) + bar.note for _, bar in placed]
    width = right - left
    for (y, bar), text in zip(placed, texts, strict=True):
        end = max(0, bar.value or 0, min(bar.high or 0, right))
        axes.text(end, y, f"  {text}", va="center", in_layout=False)
        # Room for it also on a slide, where the type is larger.
        width = max(width, (end - left) / (1 - min(0.6, (len(text) + 2) * panels / 84)))
    axes.set_xlim(left, left + width)
    ticks = MaxNLocator(max(4, 10 // panels), steps=[1, 2, 5, 10]).tick_values(left, right)
    axes.set_xticks([tick for tick in ticks if left <= tick <= right])
    axes.xaxis.set_major_formatter(tick_format(metric))
    axes.spines["bottom"].set_bounds(left, right)
    axes.set_title(label(panel.title or metric.title, 78 // panels, 2))
    unit = axis_title(metric)
    axes.set_xlabel(label(unit if panel.title else unit.partition("(")[2][:-1], 90 // panels), loc="left")
    axes.grid(axis="x")


def cases_chart(subject: Subject, caption: str) -> Chart | None:
    standings = subject.standings
    ranked = [one for one in standings if one.ranked]
    keys = (
        [key for key in headlines(ranked[0].kind) if any(key in one.leads for one in ranked)]
        if ranked
        else []
    )
    if len(ranked) < 2 or not keys:
        return None
    order = ranked_by(ranked, keys[0])
    by_need = [*(one for one in ranked if one.is_baseline), *order, *ranked]
    kept = list(dict.fromkeys(map(id, by_need)))[: room_for(len(ranked))]
    shown = [one for one in ranked if id(one) in kept]
    colours = {id(one): case_colour(number, len(standings)) for number, one in enumerate(standings)}
    is_marked = some_are_warned(one.warnings for one in shown)
    names = [one.short_name + WARNED * (is_marked and bool(one.warnings)) for one in shown]
    bases = list(dict.fromkeys(one.baseline.short_name for one in standings if one.baseline))
    notes = [
        f"For {lead_in_words(standings)}.",
        f"×: times as fast as {bases[0] if len(bases) == 1 else 'the most alike baseline'}." if bases else "",
        ALL_WARNED * all(one.warnings for one in shown),
        f"{len(shown)} of {len(ranked):,} cases: baselines, and the fastest." * (len(shown) < len(ranked)),
        "Cases that ran other prompts are left out." * (len(ranked) < len(standings)),
    ]
    rows = [row for one in shown for row in one.leads.values()]
    legend = whisker_key({row["interval_basis"] == "processes" for row in rows if row["interval_basis"]})
    panels = [
        Panel(metric_of(key), [[_standing_bar(one, key, colours[id(one)])] for one in shown]) for key in keys
    ]
    lead = next(lead_statements(subject), None)
    title = lead.title if lead else f"{metric_of(keys[0]).title} by case"
    return bar_chart(title, [caption, " ".join(filter(None, notes))], names, panels, legend)


def case_colour(number: int, cases: int) -> str:
    """As in a chart of lines. Where the colours would come round again, the names are enough."""
    return COLOURS[number if cases <= len(COLOURS) else 0]


def memory_chart(rows: Sequence[SpeedRow], caption: str) -> Chart | None:
    """The most over each case's rows, which is what a machine has to hold."""
    keys = [key for key in ("peak_rss_mb", "device_memory_mb", "load_s") if any(row[key] for row in rows)]
    if keys in ([], ["load_s"]):
        return None
    every = [
        (own[0], {key: max((row[key] for row in own if row[key]), default=None) for key in keys})
        for own in group_rows(rows, "host", "case")
    ]
    known = [number for number, (_, most) in enumerate(every) if most[keys[0]]]
    if len(known) < 2:
        return None
    known.sort(key=lambda number: every[number][1][keys[0]] or 0)
    name = case_namer(rows, short=True)
    shown = sorted(known[: room_for(len(known))])
    panels = [
        Panel(metric_of(key), [[Bar(every[at][1][key], case_colour(at, len(every)))] for at in shown])
        for key in keys
    ]
    cut = f" The smallest {len(shown)} of {len(known):,} cases." * (len(shown) < len(known))
    note = f"Of the whole process, over all its prompts.{cut}"
    names = [marked(name(every[at][0]), method(every[at][0])) for at in shown]
    least, figures = every[known[0]]
    title = f"{name(least)} needs the least memory: {figures[keys[0]]:,.0f} MiB"
    return bar_chart(title, [caption, note], names, panels)


def _standing_bar(standing: Standing, key: str, colour: str) -> Bar:
    if not (row := standing.leads.get(key)):
        return Bar(None, colour)
    gain = standing.comparisons.get(key)
    note = f" ({gain.speed_up:.2f}×{_VERDICT_MARKS.get(gain.verdict, '')})" if gain else ""
    return Bar(row[key], colour, row[f"{key}_low"], row[f"{key}_high"], note, standing.is_estimated(key))
