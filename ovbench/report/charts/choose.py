"""Which charts a result deserves, by the axes that vary in it; and the one that a user describes."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.rows import Row, group_rows, one_mode
from ovbench.analysis.selection import checked_key, flat, is_number
from ovbench.report.charts.against import chart_against
from ovbench.report.charts.along_output import repetition_chart, token_latency_chart
from ovbench.report.charts.facets import Point, case_keys, is_setting
from ovbench.report.charts.heat import heat_map
from ovbench.report.charts.load import load_chart
from ovbench.report.charts.quality import quality_chart
from ovbench.report.charts.speed import cases_chart, memory_chart, speed_chart
from ovbench.report.charts.style import Chart
from ovbench.report.contents import Report
from ovbench.report.provenance import caption
from ovbench.schema.errors import InputError

_WORK_AXES = ("batch", "depth", "input_tokens", "max_new_tokens", "beams")


def charts_for(report: Report) -> Iterator[tuple[str, Chart | None]]:
    """Every kind by its file name, with None where this result has nothing for it."""
    analysed, standings = report.analysed, report.standings
    rows = [row for row in analysed.rows if row.readings]
    steady = one_mode(rows)
    points = [flat(row.values) for row in steady]

    def along(x: str, y: str, varied: bool, line: str) -> Chart | None:
        return chart_against(points, x, y, None, line) if varied else None

    def swept(key: str) -> bool:
        return len({point[key] for point in points}) > 1

    makers: dict[str, Callable[[str], Chart | None]] = {
        "cases": partial(cases_chart, standings),
        "quality": partial(quality_chart, analysed, standings, "perplexity"),
        "quality_kl": partial(quality_chart, analysed, standings, "kl_mean"),
        "quality_accuracy": partial(quality_chart, analysed, standings, "acc"),
        "load": partial(load_chart, analysed.loads),
        "ttft_by_input_length": partial(along, "input_tokens", "ttft_ms", _lengths_vary(steady)),
        "speed_by_threads": partial(along, "threads", "decode_tok_s", _threads_vary(steady)),
        "speed_by_batch": partial(along, "batch", "total_tok_s", swept("batch")),
        "speed_by_depth": partial(along, "depth", "decode_tok_s", swept("depth")),
        "heat_map": partial(_two_axes, steady, points),
        "speed": partial(speed_chart, rows),
        "token_latency": partial(token_latency_chart, rows),
        "repetition": partial(repetition_chart, rows),
        "memory": partial(memory_chart, rows),
    }
    # Names in a chart leave out what its caption says, so the caption is of that chart's own rows.
    sampled = [row.values for row in rows if row.samples]
    shown = {"quality": analysed.quality, "load": analysed.loads, "token": sampled, "repetition": sampled}
    for name, make in makers.items():
        yield name, make(caption(analysed, shown.get(name.partition("_")[0], points)))


def described_chart(analysed: Analysed, x: str | None, y: str | None, hue: str | None) -> tuple[str, Chart]:
    """Of --x, --y and --hue. Two settings with a figure for --hue make a heat map."""
    kinds = [[row.values for row in analysed.rows if row.readings], analysed.quality, analysed.loads]
    kinds = [[flat(row) for row in rows] for rows in kinds]
    every = [point for points in kinds for point in points]
    x = checked_key("--x", x or "case", every)
    y = checked_key("--y", y or "decode_tok_s", every)
    hue = hue and checked_key("--hue", hue, every)
    name = f"{y}_by_{x}" + (f"_and_{hue}" if hue else "")
    for points in kinds:
        if not any(point.get(x) is not None and point.get(y) is not None for point in points):
            continue
        if hue and not is_setting(hue, points) and is_setting(x, points) and is_setting(y, points):
            name, chart = f"{hue}_by_{y}_and_{x}", heat_map(points, x, y, hue, caption(analysed, points))
        elif all(is_number(point[y]) for point in points if point.get(y) is not None):
            chart = chart_against(points, x, y, hue, caption(analysed, points))
        else:
            raise InputError(
                f"--y {y} is not a number.",
                "Give --y a figure such as decode_tok_s, or give --hue one for a heat map.",
            )
        if chart:
            return re.sub(r"\W", "_", name), chart
    raise InputError(
        f"no row has a value for each of {', '.join(filter(None, [x, y, hue]))}.",
        "Choose keys that summary.csv fills in the same rows.",
    )


def _lengths_vary(rows: Sequence[Row]) -> bool:
    """Within a case, since two tokenizers give one prompt two lengths."""
    if len({row.workload.input_tokens for row in rows} - {None}) > 1:
        return True
    by_case = [{row["input_tokens"] for row in own} - {None, 0} for own in group_rows(rows, "host", "case")]
    return any(lengths and max(lengths) >= 2 * min(lengths) for lengths in by_case)


def _threads_vary(rows: Sequence[Row]) -> bool:
    return any(len({row["threads"] for row in own} - {None}) > 1 for own in group_rows(rows, "host", "label"))


def _two_axes(rows: Sequence[Row], points: Sequence[Point], line: str) -> Chart | None:
    """Of the pairs of axes that were swept as a grid, the one with the most cells."""
    # Prompts that merely differ in length are no axis.
    synthetic = all(row.workload.input_tokens and not row["depth"] for row in rows)
    keys = ["host", *case_keys(points), *(key for key in _WORK_AXES if synthetic or key != "input_tokens")]
    levels = {key: count for key in keys if (count := len({point.get(key) for point in points} - {None})) > 1}
    grids = []
    for pair in combinations(levels, 2):
        cells = {cell for point in points if None not in (cell := (point.get(pair[0]), point.get(pair[1])))}
        if len(cells) >= 0.75 * levels[pair[0]] * levels[pair[1]]:
            grids.append((len(cells), pair))
    if not grids:
        return None
    _, pair = max(grids, key=lambda grid: grid[0])
    # Names go down the side, where there is room for them.
    x, y = sorted(pair, key=lambda key: (not any(is_number(p.get(key)) for p in points), levels[key]))
    key = "total_tok_s" if "batch" in pair else "ttft_ms" if "input_tokens" in pair else "decode_tok_s"
    return heat_map(points, x, y, key, line)
