"""Bar charts: in general, of the cases against their baseline, and of memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ovbench.analysis.metrics import Metric, headlines, metric_of
from ovbench.analysis.names import case_namer, marked, method
from ovbench.analysis.rows import Row, group_rows
from ovbench.analysis.standings import Standing, standings_basis
from ovbench.report.charts.style import (
    COLOURS,
    INK,
    MUTED,
    Chart,
    axis_title,
    label,
    labels,
    new_figure,
    room_for,
    tick_format,
)

MOST_BARS = 60
_GAP = 0.45
# An interval from two rounds can be many times the figure, and would squash every bar.
_LONGEST_WHISKER = 1.4
_VERDICT_MARKS = {"same": "\u200a=", "inconclusive": " ?\u200a"}
WARNED = "!: has a warning or error in the findings."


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
    """Names and figures stand in columns beside the bars, so that both stay readable."""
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


def cases_chart(standings: Sequence[Standing], caption: str) -> Chart | None:
    ranked = [one for one in standings if one.ranked]
    if len(ranked) < 2:
        return None
    keys = [key for key in headlines() if any(key in one.figures for one in ranked)]
    speeds = {id(one): figure.value for one in ranked if (figure := one.figures.get("decode_tok_s"))}
    ranked.sort(key=lambda one: -speeds.get(id(one), 0))
    baselines_first = sorted(ranked, key=lambda one: not one.is_baseline)
    kept = {id(one) for one in baselines_first[: room_for(len(ranked))]}
    shown = [one for one in ranked if id(one) in kept]
    names = [one.short_name + " !" * bool(one.warnings) for one in shown]
    bases = list(dict.fromkeys(one.baseline.short_name for one in standings if one.baseline))
    verdicts = {gain.verdict for one in shown for gain in one.speed_ups.values()}
    notes = [
        standings_basis(standings),
        f"×: times as fast as the {'most alike ' * (len(bases) > 1)}baseline.",
        "?: the rounds cannot show a difference." * ("inconclusive" in verdicts),
        "=: the same speed." * ("same" in verdicts),
        WARNED * any(one.warnings for one in shown),
        f"{len(shown)} of {len(ranked):,} cases: baselines, then the fastest." * (len(shown) < len(ranked)),
        "Cases that ran other prompts are left out." * (len(ranked) < len(standings)),
    ]
    drawn = {figure.over_processes for one in shown for figure in one.figures.values() if figure.low}
    legend = [swatch(MUTED, f"baseline: {bases[0]}" if len(bases) == 1 else "baselines"), *whisker_key(drawn)]
    panels = [Panel(metric_of(key), [[_standing_bar(one, key)] for one in shown]) for key in keys]
    captions = [caption, " ".join(filter(None, notes))]
    return bar_chart("Speed of each case", captions, names, panels, legend) if panels else None


def memory_chart(rows: Sequence[Row], caption: str) -> Chart | None:
    """The most over each case's rows, which is what a machine has to hold."""
    keys = [key for key in ("peak_rss_mb", "device_memory_mb", "load_s") if any(row[key] for row in rows)]
    if keys in ([], ["load_s"]):
        return None
    every = [
        (own[0].values, {key: max((row[key] for row in own if row[key]), default=None) for key in keys})
        for own in group_rows(rows, "host", "case")
    ]
    known = sorted((case for case in every if any(case[1].values())), key=lambda case: case[1][keys[0]] or 0)
    name = case_namer((row.values for row in rows), short=len(every) > 1)
    shown = known[: room_for(len(known))]
    panels = [Panel(metric_of(key), [[Bar(most[key], COLOURS[2])] for _, most in shown]) for key in keys]
    cut = f" The smallest {len(shown)} of {len(known):,} cases." * (len(shown) < len(known))
    note = f"Of the whole process, over all its prompts.{cut}"
    names = [marked(name(first), method(first)) for first, _ in shown]
    return bar_chart("Memory and load time" if "load_s" in keys else "Memory", [caption, note], names, panels)


def _standing_bar(standing: Standing, key: str) -> Bar:
    colour = MUTED if standing.is_baseline else COLOURS[0]
    if not (figure := standing.figures.get(key)):
        return Bar(None, colour)
    gain = standing.speed_ups.get(key)
    times = f"{gain.times:.2f}×" if gain else "1.00×" * standing.is_baseline
    mark = _VERDICT_MARKS.get(gain.verdict if gain else "", " \u2007")
    # Padded with spaces as wide as a digit, so that the columns line up.
    note = f"{times:\u2007>7}{mark}"
    return Bar(figure.value, colour, figure.low, figure.high, note, standing.is_estimated(key))
