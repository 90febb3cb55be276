"""Draw what happens along the tokens of an output: the time that each took, and how much they repeat.

Both charts have a panel for each prompt, with a line for each mode of one case, or else for each case. A row
sums up the trials of one workload on one case, and its `samples` are those that ovbench generated itself. The
"tail" is what fixed mode forces after the answer's end token.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.row_names import case_namer, prompt_in_words, timing_marks, with_marks
from ovbench.analysis.rows import SpeedRow, group_rows, one_row_per_workload, varies
from ovbench.pipelines.text.chart_needs import any_output_loops
from ovbench.pipelines.text.repetition import repeat_flags
from ovbench.pipelines.text.repetition_units import repetition_units
from ovbench.pipelines.text.streams import gaps_ms, hides_its_end
from ovbench.report.charts.against import series_legend
from ovbench.report.charts.style import (
    INK,
    MODE_NAMES,
    MOST_SERIES,
    SHADE,
    Chart,
    cases_to_show,
    first_few_note,
    grid_shape,
    new_figure,
    panel_grid,
    series_style,
)
from ovbench.report.charts.wrapping import wrap_label

REPETITION_WINDOW = 16
_TOKENS_BEFORE_FIRST_4GRAM = 3
_MOST_PROMPTS = 6
_MOST_MARKED_ENDS = 3
# Up to this many equal curves are kept visible by their widths.
_MOST_STACKED_CURVES = 3
# The panels that stand side by side share this width for their titles.
_TITLE_CHARACTERS_ACROSS = 108


class _Curve(NamedTuple):
    """The points of one line, as two arrays."""

    token_positions: Any
    values: Any


def token_latency_chart(rows: Sequence[SpeedRow], caption: str) -> Chart | None:
    """Draw the time of each token after the first. Return None if no row has the times of its steps."""
    timed = [row for row in rows if row.samples and gaps_ms(row.samples[0].generation)]
    tpot = metric_of("tpot_ms").show_range([row["tpot_ms"] for row in timed if row["tpot_ms"]])
    note = ""
    if any(row.case.speculation for row in timed):
        note = "Where a step gave several tokens, they share its time."
    title = f"Each token after the first takes {tpot} on average"
    return _chart_by_prompt(title, [caption, note], timed, _latency_curve, "ms (median of trials)")


def repetition_chart(rows: Sequence[SpeedRow], caption: str) -> Chart | None:
    """Draw the share of recent 4-grams that are repeats. Return None if no output loops."""
    rows = [row for row in rows if row.samples and row["output_tokens"] > 1]
    if not any_output_loops(rows):
        return None
    notes = []
    if any(row.samples[0].generation.outputs[0].token_ids is None for row in rows):
        notes.append("Output without token ids is counted in words.")
    if len(group_rows(rows, "host", "case")) > _MOST_STACKED_CURVES:
        notes.append("Equal curves hide each other.")
    title = f"Repetition along the output: {_what_loops(rows)}"
    y_label = f"% of the last {REPETITION_WINDOW} 4-grams\nthat stood earlier"
    return _chart_by_prompt(title, [caption, " ".join(notes)], rows, _repetition_curve, y_label, y_max=104)


def _what_loops(rows: Sequence[SpeedRow]) -> str:
    looping = [row for row in rows if row["answer_loop_period"]]
    if not looping:
        return "only forced tails loop"
    answer = "the answer"
    if varies(rows, "case"):
        name_case = case_namer(rows, short=True)
        answer += f" of {name_case(looping[0])}"
    return f'{answer} to "{prompt_in_words(looping[0])}" loops'


def _latency_curve(row: SpeedRow) -> _Curve:
    """Return the time per token at each step: the median of the trials whose steps match the first's."""
    step_tokens = row.samples[0].generation.step_tokens
    gaps_by_trial = []
    for sample in row.samples:
        if sample.generation.step_tokens == step_tokens and (gaps := gaps_ms(sample.generation)):
            gaps_by_trial.append(gaps)
    # A step gives a sequence one token, or with speculative decoding several.
    tokens_per_step = np.ones(len(step_tokens))
    if row.case.speculation:
        tokens_per_step = np.maximum(1, np.array(step_tokens) / row["batch"])
    positions = np.cumsum(tokens_per_step)
    median_gaps_ms = np.median(gaps_by_trial, axis=0)
    return _Curve(positions[1:], median_gaps_ms / tokens_per_step[1:])


def _repetition_curve(row: SpeedRow) -> _Curve:
    """Return at each token the percentage of the 4-grams in a sliding window that had occurred before."""
    flags = repeat_flags(repetition_units(row.shown.outputs[0]))
    positions = np.arange(1, len(flags) + 1)
    # np.convolve refuses an empty list.
    repeats_in_window = np.convolve(flags or [False], np.ones(REPETITION_WINDOW))[: len(flags)]
    ngrams_in_window = np.clip(positions - _TOKENS_BEFORE_FIRST_4GRAM, 1, REPETITION_WINDOW)
    return _Curve(positions, 100 * repeats_in_window / ngrams_in_window)


def _chart_by_prompt(
    title: str,
    captions: Sequence[str],
    rows: Sequence[SpeedRow],
    curve_of: Callable[[SpeedRow], _Curve],
    y_label: str,
    y_max: float | None = None,
) -> Chart | None:
    """Draw a panel for each of the first prompts, with each row's curve. Without `y_max`, the data set it."""
    if not rows:
        return None
    is_one_case = len(group_rows(rows, "host", "case")) == 1
    if not is_one_case:
        rows = one_row_per_workload(rows)
    name_case = case_namer(rows, short=True)

    def series_name(row: SpeedRow) -> str:
        name = MODE_NAMES[row["mode"]] if is_one_case else name_case(row)
        return with_marks(name, timing_marks(row))

    all_prompts = group_rows(rows, "workload")
    first_prompts = all_prompts[:_MOST_PROMPTS]
    all_series = list(dict.fromkeys(series_name(row) for row in chain.from_iterable(first_prompts)))
    drawn_series = all_series[: cases_to_show(len(all_series))]
    panels = []
    for prompt_rows in first_prompts:
        if drawn_rows := [row for row in prompt_rows if series_name(row) in drawn_series]:
            panels.append(drawn_rows)

    legend = _legend(drawn_series, panels, shade_tail=is_one_case)
    prompts_note = first_few_note(len(panels), len(all_prompts), "prompts")
    cases_note = first_few_note(len(drawn_series), len(all_series), "cases")
    left_out_note = f"{prompts_note} {cases_note}".strip()
    panels_down, panels_across = grid_shape(len(panels))
    height_in = 0.5 + 2.7 * panels_down
    figure = new_figure(title, [*captions, left_out_note], height_in, legend)
    grid = panel_grid(figure, len(panels), sharey=True)
    for axes, panel_rows in zip(grid, panels, strict=True):
        for order, row in enumerate(panel_rows):
            series = drawn_series.index(series_name(row))
            _draw_curve(axes, curve_of(row), series, order, len(panel_rows))
        _annotate_panel(axes, panel_rows, _TITLE_CHARACTERS_ACROSS // panels_across, shade_tail=is_one_case)
    for axes in grid[::panels_across]:
        axes.set_ylabel(y_label)
    if y_max is None:
        tops_with_headroom = [1.08 * axes.dataLim.y1 for axes in grid]
        y_max = max(1e-3, *tops_with_headroom)
    grid[0].set_ylim(-0.02 * y_max, y_max)
    return Chart(title, figure, least_body_in=0.3 + 2.3 * panels_down)


def _legend(
    series_names: list[str], panels: Sequence[Sequence[SpeedRow]], *, shade_tail: bool
) -> list[tuple[Any, str]]:
    legend = series_legend(series_names, marker="")
    if any(_marked_ends(panel_rows) for panel_rows in panels):
        legend.append((Line2D([], [], color=INK, linestyle=":", linewidth=1.2), "end token"))
    # Every tail, and only a tail, has `tail_longest_run`.
    if shade_tail and any(row["tail_longest_run"] for row in chain.from_iterable(panels)):
        legend.append((Patch(color=SHADE), "forced tail"))
    return legend


def _draw_curve(axes: Axes, curve: _Curve, series: int, order: int, curve_count: int) -> None:
    """Draw a curve in the style of series number `series`. `order` is its place among the panel's curves."""
    width = 1.2
    if series >= MOST_SERIES:
        width = 0.6
    elif curve_count <= _MOST_STACKED_CURVES:
        # Equal outputs give equal curves. Of a few, the earlier is drawn wider, so that all stay visible.
        curves_on_top = curve_count - 1 - order
        width += 0.9 * curves_on_top
    marker = "o" if len(curve.token_positions) == 1 else ""
    style = series_style(series)
    style.update(linewidth=width, marker=marker)
    axes.plot(curve.token_positions, curve.values, **style)


def _marked_ends(rows: Sequence[SpeedRow]) -> list[int]:
    """List the positions at which the answers end, or none if there are too many to mark."""
    ends = sorted({row["end_token_at"] for row in rows if row["end_token_at"]})
    return ends if len(ends) <= _MOST_MARKED_ENDS else []


def _annotate_panel(axes: Axes, rows: Sequence[SpeedRow], title_width: int, *, shade_tail: bool) -> None:
    """Mark where the answers end, and give the panel its title and its axis of tokens."""
    longest = max(row["output_tokens"] for row in rows)
    ends = _marked_ends(rows)
    for end in ends:
        axes.axvline(end, color=INK, linestyle=":", linewidth=1.2)
    if shade_tail and ends and ends[0] < longest:
        axes.axvspan(ends[0], longest, color=SHADE, zorder=0)
    prompt = wrap_label(prompt_in_words(rows[0]), title_width)
    axes.set_title(f"{prompt}\n{_ends_in_words(rows)}")
    axes.set_xlim(0, longest * 1.02 + 0.5)
    axes.set_xlabel("output token")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(axis="y")


def _ends_in_words(rows: Sequence[SpeedRow]) -> str:
    if ends := _marked_ends(rows):
        verb = "ends" if all(row["end_token_at"] for row in rows) else "some end"
        positions = "/".join(str(end) for end in ends)
        return f"{verb} at token {positions}"
    if any(row["end_token_at"] for row in rows):
        return "answers end at many places"
    if any(hides_its_end(row.samples[0].generation) for row in rows):
        return "end unknown"
    return "no end token"
