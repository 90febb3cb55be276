"""The charts of generated text: along each axis that was swept, and along the output."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ovbench.analysis.catalogue import headlines, metric_of
from ovbench.analysis.row_names import (
    case_namer,
    conditions,
    marked,
    method,
    prompt_in_words,
)
from ovbench.analysis.rows import SpeedRow, group_rows, is_number, one_mode, varies
from ovbench.pipelines.text.metrics import gaps_ms, hides_its_end, repetition_units
from ovbench.pipelines.text.repetition import repeat_flags
from ovbench.report.charts.against import case_keys, series_legend, trend_chart
from ovbench.report.charts.bars import (
    MOST_BARS,
    Bar,
    Panel,
    bar_chart,
    case_colour,
    swatch,
    whisker_key,
)
from ovbench.report.charts.style import (
    INK,
    MODE_COLOURS,
    MODE_NAMES,
    MOST_SERIES,
    SHADE,
    Chart,
    first_of,
    grid_shape,
    label,
    new_figure,
    panel_grid,
    room_for,
    series_style,
)
from ovbench.report.conditions import caption
from ovbench.report.subject import Subject
from ovbench.schema.axes import WORKLOAD_AXES

_WORK_AXES = tuple(dict.fromkeys(["batch", "depth", "input_tokens", *(axis.key for axis in WORKLOAD_AXES)]))
REPETITION_WINDOW = 16
# Fewer are read as well from the bars or lines that hold them already.
_FEWEST_CELLS = 7
_LENGTHS_FAR_APART = 4
_MOST_PROMPTS = 6
_MOST_ENDS = 3
_MOST_STACKED = 3
Curve = tuple[Any, Any]


def text_charts(subject: Subject) -> Iterator[tuple[str, Chart | None]]:
    rows = [row for row in subject.analysed.rows if row.readings]
    steady = one_mode(rows)
    # Names in a chart leave out what its caption says, so the caption is of that chart's own rows.
    line = caption(subject.analysed, steady)
    curves = {
        "decode_by_input_length": ("input_tokens", "decode_tok_s", _lengths_vary(steady)),
        "prefill_by_input_length": ("input_tokens", "prefill_tok_s", _lengths_vary(steady)),
        "ttft_by_input_length": ("input_tokens", "ttft_ms", _lengths_vary(steady)),
        "speed_by_threads": ("threads", "decode_tok_s", _threads_vary(steady)),
        "speed_by_batch": ("batch", "total_tok_s", varies(steady, "batch")),
        "speed_by_depth": ("depth", "decode_tok_s", varies(steady, "depth")),
    }
    for name, (x, y, is_varied) in curves.items():
        yield name, trend_chart(steady, x, y, line) if is_varied else None
    yield "heat_map", _two_axes(steady, line, {x for x, _, is_varied in curves.values() if is_varied})
    yield "speed", speed_chart(rows, caption(subject.analysed, rows))
    ours = [row for row in rows if row.samples]
    of_ours = caption(subject.analysed, one_mode(ours) if varies(ours, "case") else ours)
    if _is_token_latency_asked_about(subject):
        yield "token_latency", token_latency_chart(rows, of_ours)
    yield "repetition", repetition_chart(rows, of_ours)


def _is_token_latency_asked_about(subject: Subject) -> bool:
    is_a_column = any(key.startswith("itl_") for key in subject.columns)
    return is_a_column or varies(subject.analysed.rows, "max_new_tokens")


def _lengths_vary(rows: Sequence[SpeedRow]) -> bool:
    """Within a case, since two tokenizers give one prompt two lengths."""
    if len({row.workload.input_tokens for row in rows} - {None}) > 1:
        return True
    for case_rows in group_rows([row for row in rows if not row["depth"]], "host", "case"):
        lengths = {row["input_tokens"] for row in case_rows} - {None, 0}
        if lengths and max(lengths) >= _LENGTHS_FAR_APART * min(lengths):
            return True
    return False


def _threads_vary(rows: Sequence[SpeedRow]) -> bool:
    return any(len({row["threads"] for row in own} - {None}) > 1 for own in group_rows(rows, "host", "label"))


def _two_axes(points: Sequence[SpeedRow], line: str, with_curves: Collection[str]) -> Chart | None:
    """Of the pairs of axes that were swept as a grid and that no curves show, the one with the most cells."""
    # Prompts that merely differ in length are no axis.
    synthetic = all(row.workload.input_tokens and not row["depth"] for row in points)
    keys = ["host", *case_keys(points), *(key for key in _WORK_AXES if synthetic or key != "input_tokens")]
    levels = {key: count for key in keys if (count := len({point.get(key) for point in points} - {None})) > 1}
    grids = []
    is_readable_as_curves = len(group_rows(points, "host", "case")) <= MOST_SERIES
    for pair in combinations(levels, 2):
        if is_readable_as_curves and any(key in with_curves for key in pair):
            continue
        cells = {cell for point in points if None not in (cell := (point.get(pair[0]), point.get(pair[1])))}
        if len(cells) >= max(_FEWEST_CELLS, 0.75 * levels[pair[0]] * levels[pair[1]]):
            grids.append((len(cells), pair))
    if not grids:
        return None
    from ovbench.report.charts.heat import heat_map

    _, pair = max(grids, key=lambda grid: grid[0])
    # Names go down the side, where there is room for them.
    x, y = sorted(pair, key=lambda key: (not any(is_number(p.get(key)) for p in points), levels[key]))
    key = "total_tok_s" if "batch" in pair else "ttft_ms" if "input_tokens" in pair else "decode_tok_s"
    return heat_map(points, x, y, key, line)


def speed_chart(rows: Sequence[SpeedRow], caption: str) -> Chart | None:
    if len(rows) < 2:
        return None
    every = [own for alike in group_rows(rows, "workload") for own in group_rows(alike, "host", "case")]
    modes = [mode for mode in MODE_COLOURS if any(row["mode"] == mode for row in rows)]
    groups = every[: MOST_BARS // len(modes)]
    cases = len(group_rows(rows, "host", "case"))
    only_lengths = all(row["workload"] == f"in{row.workload.input_tokens}" for row in rows)
    if cases > len(groups) or (
        cases > 1 and (only_lengths or len(group_rows(rows, "workload", "mode")) == 1)
    ):
        # The charts of the cases and of the lengths say what this one would.
        return None
    name = case_namer(rows, short=True)
    names = [
        marked(f"{name(row)}: " * (cases > 1) + prompt_in_words(row), _particulars(row)) for row, *_ in groups
    ]
    keys = [*headlines(), *(["total_tok_s"] if any(row["batch"] > 1 for row in rows) else [])]
    # Colours are the cases' wherever they need not tell the modes apart.
    numbers = {id(row): at for at, own in enumerate(group_rows(rows, "host", "case")) for row in own}
    colours = {
        id(row): MODE_COLOURS[row["mode"]] if len(modes) > 1 else case_colour(numbers[id(row)], cases)
        for row in rows
    }
    panels = [
        Panel(metric_of(key), [[_row_bar(row, key, colours[id(row)]) for row in own] for own in groups])
        for key in keys
    ]
    drawn = {row["interval_basis"] == "processes" for own in groups for row in own if row["interval_basis"]}
    legend = [
        *(swatch(MODE_COLOURS[mode], MODE_NAMES[mode]) for mode in modes if len(modes) > 1),
        *whisker_key(drawn),
    ]
    note = first_of(len(groups), len(every), "prompts and cases")
    speeds = [row[keys[0]] for own in groups for row in own if row[keys[0]]]
    title = f"Decode speed by prompt: {metric_of(keys[0]).show_range(speeds)}"
    return bar_chart(title, [caption, note], names, panels, legend)


def _particulars(row: SpeedRow) -> list[str]:
    length = (
        [f"{row['input_tokens']:,.0f} tokens"]
        if row["input_tokens"] and not row.workload.input_tokens
        else []
    )
    return [*length, *conditions(row)]


def _row_bar(row: SpeedRow, key: str, colour: str) -> Bar:
    return Bar(row[key], colour, row[f"{key}_low"], row[f"{key}_high"], estimated=key in row["estimates"])


def token_latency_chart(rows: Sequence[SpeedRow], caption: str) -> Chart | None:
    timed = [row for row in rows if row.samples and gaps_ms(row.samples[0].generation)]
    tpot = metric_of("tpot_ms").show_range([row["tpot_ms"] for row in timed if row["tpot_ms"]])
    guessed = any(row.case.speculation for row in timed)
    captions = [caption, "Where a step gave several tokens, they share its time." * guessed]
    return _panels(
        f"Each token after the first takes {tpot} on average",
        captions,
        timed,
        _latency,
        "ms (median of trials)",
    )


def repetition_chart(rows: Sequence[SpeedRow], caption: str) -> Chart | None:
    rows = [row for row in rows if row.samples and row["output_tokens"] > 1]
    if not any(row["loop_period"] or row["answer_loop_period"] for row in rows):
        return None
    in_words = any(row.samples[0].generation.outputs[0].token_ids is None for row in rows)
    many = len(group_rows(rows, "host", "case")) > _MOST_STACKED
    notes = [
        "Output without token ids is counted in words." * in_words,
        "Equal curves hide each other." * many,
    ]
    captions = [caption, " ".join(filter(None, notes))]
    unit = f"% of the last {REPETITION_WINDOW} 4-grams\nthat stood earlier"
    if looping := [row for row in rows if row["answer_loop_period"]]:
        whose = f" of {case_namer(rows, short=True)(looping[0])}" if varies(rows, "case") else ""
        finding = f'the answer{whose} to "{prompt_in_words(looping[0])}" loops'
    else:
        finding = "only forced tails loop"
    return _panels(f"Repetition along the output: {finding}", captions, rows, _repetition, unit, top=104)


def _latency(row: SpeedRow) -> Curve:
    generations = [sample.generation for sample in row.samples]
    first = generations[0]
    alike = [gaps for one in generations if one.step_tokens == first.step_tokens and (gaps := gaps_ms(one))]
    # A step gives a sequence one token, or with guessing several.
    gained = np.maximum(1, np.array(first.step_tokens) / row["batch"] * bool(row.case.speculation))
    return np.cumsum(gained)[1:], np.median(alike, axis=0) / gained[1:]


def _repetition(row: SpeedRow) -> Curve:
    flags = repeat_flags(repetition_units(row.shown.outputs[0]))
    ends = np.arange(1, len(flags) + 1)
    repeated = np.convolve(flags or [False], np.ones(REPETITION_WINDOW))[: len(flags)]
    # The first three tokens end no 4-gram.
    return ends, 100 * repeated / np.clip(ends - 3, 1, REPETITION_WINDOW)


def _panels(
    title: str,
    captions: Sequence[str],
    rows: Sequence[SpeedRow],
    curve: Callable[[SpeedRow], Curve],
    unit: str,
    top: float | None = None,
) -> Chart | None:
    if not rows:
        return None
    one_case = len(group_rows(rows, "host", "case")) == 1
    rows = rows if one_case else one_mode(rows)
    name_case = case_namer(rows, short=True)

    def series(row: SpeedRow) -> str:
        return marked(MODE_NAMES[row["mode"]] if one_case else name_case(row), method(row))

    every = group_rows(rows, "workload")
    names = list(dict.fromkeys(series(row) for own in every[:_MOST_PROMPTS] for row in own))
    numbers = {name: number for number, name in enumerate(names[: room_for(len(names))])}
    groups = [kept for own in every[:_MOST_PROMPTS] if (kept := [r for r in own if series(r) in numbers])]
    legend = series_legend(list(numbers), marker="")
    if any(_ends(own) for own in groups):
        legend.append((Line2D([], [], color=INK, linestyle=":", linewidth=1.2), "end token"))
    if one_case and any(row["tail_longest_run"] for own in groups for row in own):
        legend.append((Patch(color=SHADE), "forced tail"))
    cut = f"{first_of(len(groups), len(every), 'prompts')} {first_of(len(numbers), len(names), 'cases')}"
    lines, columns = grid_shape(len(groups))
    figure = new_figure(title, [*captions, cut.strip()], 0.5 + 2.7 * lines, legend)
    grid = panel_grid(figure, len(groups), sharey=True)
    for axes, own in zip(grid, groups, strict=True):
        _draw_lines(axes, [(curve(row), numbers[series(row)]) for row in own])
        _mark_ends(axes, own, 108 // columns, shade_tail=one_case)
    for axes in grid[::columns]:
        axes.set_ylabel(unit)
    ceiling = top or max(1e-3, *(1.08 * axes.dataLim.y1 for axes in grid))
    grid[0].set_ylim(-0.02 * ceiling, ceiling)
    return Chart(title, figure, least_body_in=0.3 + 2.3 * lines)


def _draw_lines(axes: Axes, curves: Sequence[tuple[Curve, int]]) -> None:
    for order, ((positions, values), number) in enumerate(curves):
        # Equal outputs give equal curves. Of a few, the earlier is drawn wider, so that all stay visible.
        above = len(curves) - 1 - order if len(curves) <= _MOST_STACKED else 0
        width = 1.2 + 0.9 * above if number < MOST_SERIES else 0.6
        style = series_style(number)
        style.update(linewidth=width, marker="o" if len(positions) == 1 else "")
        axes.plot(positions, values, **style)


def _ends(rows: Sequence[SpeedRow]) -> list[int]:
    """Where the answers end, if there are few enough places to mark."""
    ends = sorted({row["end_token_at"] for row in rows if row["end_token_at"]})
    return ends if len(ends) <= _MOST_ENDS else []


def _mark_ends(axes: Axes, rows: Sequence[SpeedRow], width: int, *, shade_tail: bool) -> None:
    longest, ends = max(row["output_tokens"] for row in rows), _ends(rows)
    for end in ends:
        axes.axvline(end, color=INK, linestyle=":", linewidth=1.2)
    if shade_tail and ends and ends[0] < longest:
        axes.axvspan(ends[0], longest, color=SHADE, zorder=0)
    if ends:
        verb = "ends" if all(row["end_token_at"] for row in rows) else "some end"
        ending = f"{verb} at token {'/'.join(map(str, ends))}"
    elif any(row["end_token_at"] for row in rows):
        ending = "answers end at many places"
    else:
        ending = (
            "end unknown" if any(hides_its_end(r.samples[0].generation) for r in rows) else "no end token"
        )
    axes.set_title(f"{label(prompt_in_words(rows[0]), width)}\n{ending}")
    axes.set_xlim(0, longest * 1.02 + 0.5)
    axes.set_xlabel("output token")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(axis="y")
