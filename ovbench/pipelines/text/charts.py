"""Choose the charts of generated text, and draw those of speed: along each swept axis, and by prompt.

A row sums up the trials of one workload on one case. `one_row_per_workload` keeps the row of fixed mode
where a workload ran in both modes. The charts along the tokens of an output are in `token_charts.py`.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, combinations
from typing import NamedTuple

from ovbench.analysis.catalogue import headlines, metric_of
from ovbench.analysis.row_names import case_namer, condition_marks, prompt_in_words, with_marks
from ovbench.analysis.rows import (
    SpeedRow,
    group_rows,
    is_number,
    one_row_per_workload,
    varies,
)
from ovbench.analysis.same_work import in_fair_modes
from ovbench.pipelines.text.chart_needs import asks_for_token_latency
from ovbench.pipelines.text.token_charts import repetition_chart, token_latency_chart
from ovbench.report.charts.against import trend_chart
from ovbench.report.charts.bars import MOST_BARS, Bar, Panel, bar_chart, case_colour, swatch, whisker_legend
from ovbench.report.charts.grouping import case_keys
from ovbench.report.charts.style import MODE_COLOURS, MODE_NAMES, MOST_SERIES, Chart, first_few_note
from ovbench.report.conditions import caption
from ovbench.report.subject import Subject
from ovbench.schema.axes import WORKLOAD_AXES

_WORKLOAD_KEYS = tuple(
    dict.fromkeys(["batch", "depth", "input_tokens", *(axis.key for axis in WORKLOAD_AXES)])
)
# Fewer values are as easy to read from the other charts, which hold them already.
_FEWEST_HEAT_MAP_CELLS = 7
_LEAST_FILLED_SHARE = 0.75
# Prompts whose lengths differ by this factor are worth a chart along the length.
_FAR_APART_FACTOR = 4


class _Trend(NamedTuple):
    """A chart of one figure along one axis."""

    name: str
    x_key: str
    y_key: str
    is_swept: bool


def text_charts(subject: Subject) -> Iterator[tuple[str, Chart | None]]:
    """Yield each chart with its file name. The chart is None where the result has nothing for it."""
    analysed = subject.analysed
    rows = [row for row in analysed.rows if row.readings]
    one_mode_rows = one_row_per_workload(_without_drafted_tails(rows))
    # Names in a chart leave out what its caption says, so the caption is of that chart's own rows.
    one_mode_caption = caption(analysed, one_mode_rows)
    trends = _trends(one_mode_rows)
    for trend in trends:
        chart = None
        if trend.is_swept and trend.name == "prefill_by_depth":
            # Without the cache, prefill speed is that of the context too, which is another quantity.
            at_depth = [row for row in one_mode_rows if row["cached_depth"] is not None]
            chart = trend_chart(at_depth, trend.x_key, trend.y_key, caption(analysed, at_depth))
        elif trend.is_swept:
            chart = trend_chart(one_mode_rows, trend.x_key, trend.y_key, one_mode_caption)
        yield trend.name, chart
    trend_keys = {trend.x_key for trend in trends if trend.is_swept}
    yield "heat_map", _heat_map(one_mode_rows, one_mode_caption, trend_keys)
    yield "speed", speed_chart(rows, caption(analysed, rows))

    # Imported rows have no tokens to draw.
    token_rows = [row for row in rows if row.samples]
    if varies(token_rows, "case"):
        token_rows = one_row_per_workload(token_rows)
    token_caption = caption(analysed, token_rows)
    if asks_for_token_latency(subject):
        yield "token_latency", token_latency_chart(rows, token_caption)
    yield "repetition", repetition_chart(rows, token_caption)


def _without_drafted_tails(rows: Sequence[SpeedRow]) -> list[SpeedRow]:
    """Drop the fixed rows of each workload that the ranking takes from eos mode, for speculative decoding."""
    fair_groups = in_fair_modes(group_rows(rows, "workload", "mode"))
    fair_rows = set(chain.from_iterable(fair_groups))
    return [row for row in rows if row["mode"] != "fixed" or row in fair_rows]


def _trends(rows: Sequence[SpeedRow]) -> list[_Trend]:
    lengths_vary = _lengths_vary(rows)
    depths_were_cached = varies(rows, "depth") and any(row["cached_depth"] for row in rows)
    return [
        _Trend("decode_by_input_length", "input_tokens", "decode_tok_s", lengths_vary),
        _Trend("prefill_by_input_length", "input_tokens", "prefill_tok_s", lengths_vary),
        _Trend("ttft_by_input_length", "input_tokens", "ttft_ms", lengths_vary),
        _Trend("speed_by_threads", "threads", "decode_tok_s", _threads_vary(rows)),
        _Trend("speed_by_batch", "batch", "total_tok_s", varies(rows, "batch")),
        _Trend("speed_by_depth", "depth", "decode_tok_s", varies(rows, "depth")),
        _Trend("prefill_by_depth", "depth", "prefill_tok_s", depths_were_cached),
    ]


def _lengths_vary(rows: Sequence[SpeedRow]) -> bool:
    """Tell whether input lengths were swept, or the prompts of some case are far apart in length."""
    swept_lengths = {row.workload.input_tokens for row in rows} - {None}
    if len(swept_lengths) > 1:
        return True
    without_depth = [row for row in rows if not row["depth"]]
    # Each case is judged by itself, since two tokenizers give one prompt two lengths.
    for case_rows in group_rows(without_depth, "host", "case"):
        lengths = {row["input_tokens"] for row in case_rows} - {None, 0}
        if lengths and max(lengths) >= _FAR_APART_FACTOR * min(lengths):
            return True
    return False


def _threads_vary(rows: Sequence[SpeedRow]) -> bool:
    """Tell whether some model ran with several thread counts on one host."""
    for model_rows in group_rows(rows, "host", "label"):
        thread_counts = {row["threads"] for row in model_rows} - {None}
        if len(thread_counts) > 1:
            return True
    return False


def _heat_map(rows: Sequence[SpeedRow], caption: str, trend_keys: Collection[str]) -> Chart | None:
    """Draw speed over two axes that were swept as a grid, or return None if there are no such two.

    `trend_keys` are the axes that have a chart of their own already. They are left out, unless that chart
    has too many cases to be read.
    """
    value_counts = _swept_axes(rows)
    axes = list(value_counts)
    trends_are_readable = len(group_rows(rows, "host", "case")) <= MOST_SERIES
    if trends_are_readable:
        axes = [key for key in axes if key not in trend_keys]
    pair = _fullest_grid(rows, axes, value_counts)
    if pair is None:
        return None
    from ovbench.report.charts.heat import heat_map

    def placement(key: str) -> tuple[bool, int]:
        # Names go down the side, where there is room for them. Otherwise the axis with more values does.
        has_names = not any(is_number(row.get(key)) for row in rows)
        return has_names, value_counts[key]

    x_key, y_key = sorted(pair, key=placement)
    if "batch" in pair:
        metric_key = "total_tok_s"
    elif "input_tokens" in pair:
        metric_key = "ttft_ms"
    else:
        metric_key = "decode_tok_s"
    return heat_map(rows, x_key, y_key, metric_key, caption)


def _swept_axes(rows: Sequence[SpeedRow]) -> dict[str, int]:
    """Count the values of each axis that has several, by the axis's key."""
    # Prompts that merely differ in length are no axis.
    lengths_were_set = all(row.workload.input_tokens and not row["depth"] for row in rows)
    workload_keys = [key for key in _WORKLOAD_KEYS if lengths_were_set or key != "input_tokens"]
    value_counts = {}
    for key in ["host", *case_keys(rows), *workload_keys]:
        values = {row.get(key) for row in rows} - {None}
        if len(values) > 1:
            value_counts[key] = len(values)
    return value_counts


def _fullest_grid(
    rows: Sequence[SpeedRow], axes: Sequence[str], value_counts: dict[str, int]
) -> tuple[str, str] | None:
    """Find the pair of axes with the most filled cells, among those whose grid is mostly filled."""
    cell_counts = {}
    for first, second in combinations(axes, 2):
        cells = {(row.get(first), row.get(second)) for row in rows}
        filled_cells = [cell for cell in cells if None not in cell]
        grid_size = value_counts[first] * value_counts[second]
        if len(filled_cells) >= max(_FEWEST_HEAT_MAP_CELLS, _LEAST_FILLED_SHARE * grid_size):
            cell_counts[first, second] = len(filled_cells)
    return max(cell_counts, key=lambda pair: cell_counts[pair], default=None)


def speed_chart(rows: Sequence[SpeedRow], caption: str) -> Chart | None:
    """Draw a group of bars for each prompt and case, with a bar for each mode and a panel per figure.

    Return None if there is only one row, if the cases do not all fit, or if other charts say the same.
    """
    if len(rows) < 2:
        return None
    all_groups = []
    for workload_rows in group_rows(rows, "workload"):
        all_groups += group_rows(workload_rows, "host", "case")
    modes_run = {row["mode"] for row in rows}
    modes = [mode for mode in MODE_COLOURS if mode in modes_run]
    groups = all_groups[: MOST_BARS // len(modes)]
    case_count = len(group_rows(rows, "host", "case"))
    has_thought = any(row["thinking_tokens"] and row["first_answer_ms"] for row in rows)
    # The charts of the cases and of the lengths have all but the wait for the answer.
    is_said_elsewhere = case_count > 1 and _prompts_add_nothing(rows) and not has_thought
    if case_count > len(groups) or is_said_elsewhere:
        return None

    keys = list(headlines())
    if has_thought:
        keys.append("first_answer_ms")
    if any(row["batch"] > 1 for row in rows):
        keys.append("total_tok_s")
    colours = _bar_colours(rows, by_mode=len(modes) > 1)
    panels = [_bar_panel(key, groups, colours) for key in keys]
    names = _group_names(groups, rows, with_case=case_count > 1)

    drawn_rows = list(chain.from_iterable(groups))
    legend = []
    if len(modes) > 1:
        legend += [swatch(MODE_COLOURS[mode], MODE_NAMES[mode]) for mode in modes]
    over_processes = {row["interval_basis"] == "processes" for row in drawn_rows if row["interval_basis"]}
    legend += whisker_legend(over_processes)

    # Decode speed is the first of the headline figures.
    decode_key = keys[0]
    speeds = [row[decode_key] for row in drawn_rows if row[decode_key]]
    title = f"Decode speed by prompt: {metric_of(decode_key).show_range(speeds)}"
    note = first_few_note(len(groups), len(all_groups), "prompts and cases")
    return bar_chart(title, [caption, note], names, panels, legend)


def _prompts_add_nothing(rows: Sequence[SpeedRow]) -> bool:
    """Tell whether the prompts are only those of --input-tokens, or there is one prompt in one mode."""
    only_lengths = all(row["workload"] == f"in{row.workload.input_tokens}" for row in rows)
    return only_lengths or len(group_rows(rows, "workload", "mode")) == 1


def _bar_colours(rows: Sequence[SpeedRow], *, by_mode: bool) -> dict[SpeedRow, str]:
    """Give each row its case's colour, unless colours have to tell the modes apart."""
    if by_mode:
        return {row: MODE_COLOURS[row["mode"]] for row in rows}
    cases = group_rows(rows, "host", "case")
    colours = {}
    for number, case_rows in enumerate(cases):
        for row in case_rows:
            colours[row] = case_colour(number, len(cases))
    return colours


def _bar_panel(key: str, groups: Sequence[Sequence[SpeedRow]], colours: dict[SpeedRow, str]) -> Panel:
    """Make the panel of one metric, with a bar and its interval for each row."""

    def bar(row: SpeedRow) -> Bar:
        low = row[f"{key}_low"]
        high = row[f"{key}_high"]
        return Bar(row[key], colours[row], low, high, estimated=key in row["estimates"])

    bar_groups = []
    for group in groups:
        bar_groups.append([bar(row) for row in group])
    return Panel(metric_of(key), bar_groups)


def _group_names(
    groups: Sequence[Sequence[SpeedRow]], all_rows: Sequence[SpeedRow], *, with_case: bool
) -> list[str]:
    """Name each group of bars by its prompt, with its length and any unusual conditions in brackets."""
    name_case = case_namer(all_rows, short=True)
    names = []
    for group in groups:
        row = group[0]
        name = prompt_in_words(row)
        if with_case:
            name = f"{name_case(row)}: {name}"
        marks = []
        # The name of a prompt that was made to a length says that length already.
        if row["input_tokens"] and not row.workload.input_tokens:
            marks.append(f"{row['input_tokens']:,.0f} tokens")
        marks += condition_marks(row)
        names.append(with_marks(name, marks))
    return names
