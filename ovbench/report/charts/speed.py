"""Time to first token and decode speed, for each prompt and mode."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ovbench.analysis.metrics import METRICS, Metric
from ovbench.analysis.rows import Row, group_rows, varies
from ovbench.report.charts.style import INK, MODE_COLOURS, MODE_NAMES, Chart, label, new_figure
from ovbench.report.summary import case_labeller

MOST_GROUPS = 60


def speed_chart(rows: Sequence[Row], subtitle: str) -> Chart:
    groups = [own for alike in group_rows(rows, "workload") for own in group_rows(alike, "host", "case")]
    if len(groups) > MOST_GROUPS:
        subtitle = f"The first {MOST_GROUPS} of {len(groups):,}. {subtitle}"
        groups = groups[:MOST_GROUPS]
    modes = [mode for mode in MODE_COLOURS if any(row["mode"] == mode for row in rows)]
    title = "Speed by prompt and mode"
    several_cases, name_case = varies(rows, "case"), case_labeller(rows)
    names = [_group_name(own[0], name_case(own[0]) if several_cases else "") for own in groups]
    name_lines = 1 + max(name.count("\n") for name in names)
    figure = new_figure(
        title, subtitle, 1.9 + len(groups) * (0.2 + max(0.22 * len(modes), 0.17 * name_lines))
    )
    keys = ["ttft_ms", "decode_tok_s", *(["total_tok_s"] if any(row["batch"] > 1 for row in rows) else [])]
    panels = figure.subplots(1, len(keys), sharey=True)
    for axes, key in zip(panels, keys, strict=True):
        _draw_bars(axes, groups, modes, METRICS[key])
    panels[0].set_yticks(range(len(groups)), names)
    panels[0].set_ylim(len(groups) - 0.5, -0.5)
    handles = [Patch(color=MODE_COLOURS[mode], label=MODE_NAMES[mode]) for mode in modes]
    trial = Line2D(
        [], [], marker="o", markersize=3, linestyle="", color=INK, label="one trial (bars are medians)"
    )
    figure.legend(handles=[*handles, trial], loc="outside lower center", ncols=3)
    return Chart("speed", title, figure)


def _group_name(row: Row, case: str) -> str:
    warm = ", warm" if row["cache"] == "warm" else ""
    prompt = f"{row['workload']} ({row['input_tokens']:,} tokens{warm})"
    return "\n".join(label(text, 40) for text in (case, prompt) if text)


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
    axes.set_title(metric.title)
    axes.set_xlabel(f"{metric.unit}, {metric.better} is better")
    widest = axes.get_xlim()[1]
    axes.set_xticks([tick for tick in axes.get_xticks() if 0 <= tick <= widest])
    axes.set_xlim(0, widest * 1.2)
    axes.grid(axis="x")
    axes.tick_params(axis="y", length=0)
