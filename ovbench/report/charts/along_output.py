"""What happens token by token, with the end of the answer marked: latency, and repetition."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ovbench.analysis.metrics import gaps_ms
from ovbench.analysis.repetition import repeat_flags
from ovbench.analysis.rows import Row, group_rows, varies
from ovbench.report.charts.style import (
    COLOURS,
    INK,
    MODE_COLOURS,
    MODE_NAMES,
    SHADE,
    Chart,
    label,
    new_figure,
)
from ovbench.report.summary import case_labeller

MOST_PANELS = 12
REPETITION_WINDOW = 16

Curve = tuple[Any, Any]


def token_latency_chart(rows: Sequence[Row], subtitle: str) -> Chart:
    return _panels(
        "token_latency",
        "Latency of each token after the first",
        subtitle,
        rows,
        _latency,
        "ms (median of trials)",
    )


def repetition_chart(rows: Sequence[Row], subtitle: str) -> Chart:
    unit = f"% of the last {REPETITION_WINDOW} 4-grams\nthat stood earlier"
    return _panels("repetition", "Repetition along the output", subtitle, rows, _repetition, unit, top=104)


def _latency(row: Row) -> Curve:
    generations = [sample.generation for sample in row.samples]
    first = generations[0]
    alike = [gaps_ms(one) for one in generations if one.step_tokens == first.step_tokens]
    positions = (
        np.cumsum(first.step_tokens)[1:] if row["batch"] == 1 else np.arange(2, len(first.step_tokens) + 1)
    )
    return positions, np.median(alike, axis=0)


def _repetition(row: Row) -> Curve:
    flags = repeat_flags(row.samples[0].generation.outputs[0].token_ids or ())
    ends = np.arange(1, len(flags) + 1)
    repeated = np.convolve(flags or [False], np.ones(REPETITION_WINDOW))[: len(flags)]
    # The first three tokens end no 4-gram.
    return ends, 100 * repeated / np.clip(ends - 3, 1, REPETITION_WINDOW)


def _panels(
    name: str,
    title: str,
    subtitle: str,
    rows: Sequence[Row],
    curve: Callable[[Row], Curve],
    unit: str,
    top: float | None = None,
) -> Chart:
    by = "case" if varies(rows, "case") else "mode"
    if by == "case":
        # One line a case. Fixed mode holds the other mode's tokens too.
        mode = "fixed" if any(row["mode"] == "fixed" for row in rows) else "eos"
        name_case = case_labeller(rows)
        cases = {own[0]["case"]: name_case(own[0]) for own in group_rows(rows, "case")}
        series = {case: (cases[case], colour) for case, colour in zip(cases, COLOURS, strict=False)}
        rows = [row for row in rows if row["mode"] == mode and row["case"] in series]
        if len(cases) > len(series):
            subtitle = f"The first {len(series)} of {len(cases):,} cases. {subtitle}"
    else:
        series = {row["mode"]: (MODE_NAMES[row["mode"]], MODE_COLOURS[row["mode"]]) for row in rows}
    groups = group_rows(rows, "workload")
    if len(groups) > MOST_PANELS:
        subtitle = f"The first {MOST_PANELS} of {len(groups):,} prompts. {subtitle}"
        groups = groups[:MOST_PANELS]
    columns = 2 if len(groups) == 4 else min(3, len(groups))
    lines = math.ceil(len(groups) / columns)
    figure = new_figure(title, subtitle, 1.6 + 2.6 * lines)
    grid = figure.subplots(lines, columns, sharey=True, squeeze=False)
    for axes, own in zip(grid.flat, groups, strict=False):
        _draw_panel(axes, own, [series[row[by]][1] for row in own], curve, shade_tail=by == "mode")
    for axes in grid.flat[len(groups) :]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel(unit)
    ceiling = top or max(axes.dataLim.y1 for axes in grid.flat[: len(groups)]) * 1.08
    if math.isfinite(ceiling) and ceiling > 0:
        grid[0, 0].set_ylim(-0.02 * ceiling, ceiling)
    handles: list[Any] = [
        Line2D([], [], color=colour, label=label(text, 40)) for text, colour in series.values()
    ]
    if any(row["end_token_at"] for row in rows):
        handles.append(Line2D([], [], color=INK, linestyle="--", linewidth=1, label="end token"))
    if any(row["tail_longest_run"] for row in rows) and by == "mode":
        handles.append(Patch(color=SHADE, label="forced tail"))
    figure.legend(handles=handles, loc="outside lower center", ncols=4 if len(series) <= 2 else 3)
    return Chart(name, title, figure)


def _draw_panel(
    axes: Axes,
    rows: Sequence[Row],
    colours: Sequence[str],
    curve: Callable[[Row], Curve],
    *,
    shade_tail: bool,
) -> None:
    for order, (row, colour) in enumerate(zip(rows, colours, strict=True)):
        positions, values = curve(row)
        # Equal outputs give equal curves. The first is drawn wider, so that both stay visible.
        width = 2.6 if shade_tail and order == 0 and len(rows) > 1 else 1.3
        axes.plot(positions, values, color=colour, linewidth=width, marker="o" if len(positions) == 1 else "")
    longest = max(row["output_tokens"] for row in rows)
    ends = sorted({row["end_token_at"] for row in rows if row["end_token_at"]})
    for end in ends:
        axes.axvline(end, color=INK, linestyle="--", linewidth=1)
    if shade_tail and ends and ends[0] < longest:
        axes.axvspan(ends[0], longest, color=SHADE, zorder=0)
    ending = f"ends at token {'/'.join(map(str, ends[:3]))}" if ends else "no end token"
    axes.set_title(f"{label(rows[0]['workload'], 36)}\n{ending}")
    axes.set_xlim(0, longest * 1.02 + 0.5)
    axes.set_xlabel("output token")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(axis="y")
