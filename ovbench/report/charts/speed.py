"""Time to first token and decode speed, for each prompt and mode."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ovbench.analysis.metrics import METRICS, Metric
from ovbench.analysis.rows import Row, group_rows, varies
from ovbench.report.charts.style import INK, MODE_COLOURS, MODE_NAMES, Chart, label, new_figure

MOST_GROUPS = 60


def speed_chart(rows: Sequence[Row], subtitle: str) -> Chart:
    groups = [own for alike in group_rows(rows, "workload") for own in group_rows(alike, "host", "case")]
    if len(groups) > MOST_GROUPS:
        subtitle = f"The first {MOST_GROUPS} of {len(groups):,}. {subtitle}"
        groups = groups[:MOST_GROUPS]
    modes = [mode for mode in MODE_COLOURS if any(row["mode"] == mode for row in rows)]
    title = "Speed by prompt and mode"
    figure = new_figure(title, subtitle, 1.9 + len(groups) * (0.2 + 0.22 * len(modes)))
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key in zip(panels, ("ttft_ms", "decode_tok_s"), strict=True):
        _draw_bars(axes, groups, modes, METRICS[key])
    several_cases = varies(rows, "case")
    panels[0].set_yticks(range(len(groups)), [_group_name(own[0], several_cases) for own in groups])
    panels[0].set_ylim(len(groups) - 0.5, -0.5)
    handles = [Patch(color=MODE_COLOURS[mode], label=MODE_NAMES[mode]) for mode in modes]
    trial = Line2D(
        [], [], marker="o", markersize=3, linestyle="", color=INK, label="one trial (bars are medians)"
    )
    figure.legend(handles=[*handles, trial], loc="outside lower center", ncols=3)
    return Chart("speed", title, figure)


def _group_name(row: Row, several_cases: bool) -> str:
    warm = ", warm" if row["cache"] == "warm" else ""
    prompt = f"{label(row['workload'], 30, 1)} ({row['input_tokens']:,} tokens{warm})"
    return f"{label(row['case'], 44, 1)}\n{prompt}" if several_cases else prompt


def _draw_bars(axes: Axes, groups: Sequence[Sequence[Row]], modes: Sequence[str], metric: Metric) -> None:
    thickness = 0.76 / len(modes)
    for position, own in enumerate(groups):
        for row in own:
            y = position + (modes.index(row["mode"]) - (len(modes) - 1) / 2) * thickness
            trials = [value for sample in row.samples if (value := sample.figures[metric.key]) is not None]
            if row[metric.key] is not None:
                axes.barh(y, row[metric.key], thickness * 0.92, color=MODE_COLOURS[row["mode"]])
                axes.plot(trials, [y] * len(trials), "o", markersize=2.5, color=INK)
            # In a column of their own: beside the dots they would seem to name one trial.
            axes.text(
                1,
                y,
                metric.show(row[metric.key]),
                transform=axes.get_yaxis_transform(),
                ha="right",
                va="center",
            )
    axes.set_title(f"{metric.title}, {metric.better} is better")
    axes.set_xlabel(metric.unit)
    widest = axes.get_xlim()[1]
    axes.set_xticks([tick for tick in axes.get_xticks() if 0 <= tick <= widest])
    axes.set_xlim(0, widest * 1.15)
    axes.grid(axis="x")
    axes.tick_params(axis="y", length=0)
