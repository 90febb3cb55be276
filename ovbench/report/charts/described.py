"""The chart that a user describes with --x, --y and --hue."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import main_key, metric_of
from ovbench.analysis.rows import Row, SpeedRow, group_rows, is_number
from ovbench.analysis.selection import checked_key
from ovbench.report.charts.against import chart_against, is_setting
from ovbench.report.charts.heat import heat_map
from ovbench.report.charts.style import Chart
from ovbench.report.conditions import caption
from ovbench.schema.axes import WORKLOAD_AXES
from ovbench.schema.errors import InputError

_OF_THE_WORK = {
    "workload",
    "prompt_id",
    "input_tokens",
    "turn",
    "mode",
    *(axis.key for axis in WORKLOAD_AXES),
}
_ISOLATED = {"workload", "prompt_id", "input_tokens"}
_ISOLATE = "Measure again with --isolate, which gives each prompt and input length a process of its own."


def described_chart(analysed: Analysed, x: str | None, y: str | None, hue: str | None) -> tuple[str, Chart]:
    """Give the chart with its file name. Two settings with a figure for --hue make a heat map."""
    kinds: list[Sequence[Row]] = [
        [row for row in analysed.rows if row.readings],
        *analysed.by_kind().values(),
    ]
    rows = [row for kind_rows in kinds for row in kind_rows]
    x = checked_key("--x", x or "case", rows)
    y = checked_key("--y", y or main_key(analysed.record.kind), rows)
    hue = hue and checked_key("--hue", hue, rows)
    keys = [x, y, hue] if hue else [x, y]
    for kind_rows in kinds:
        if not any(row.get(x) is not None and row.get(y) is not None for row in kind_rows):
            continue
        points = _points(kind_rows, keys)
        name = f"{y}_by_{x}_and_{hue}" if hue else f"{y}_by_{x}"
        if hue and not is_setting(hue, points) and is_setting(x, points) and is_setting(y, points):
            name = f"{hue}_by_{y}_and_{x}"
            chart = heat_map(points, x, y, hue, caption(analysed, points))
        elif all(is_number(point.get(y)) for point in points if point.get(y) is not None):
            chart = chart_against(points, x, y, hue, caption(analysed, points))
        else:
            raise InputError(
                f"--y {y} is not a number.",
                "Give --y a figure such as decode_tok_s, or give --hue one for a heat map.",
            )
        if chart:
            return re.sub(r"\W", "_", name), chart
    raise InputError(
        f"no row has a value for each of {', '.join(keys)}.",
        "Choose keys that summary.csv fills in the same rows.",
    )


def _points(rows: Sequence[Row], keys: Sequence[str]) -> Sequence[Row]:
    """Give the rows to draw. A figure of a whole process is never drawn as a workload's own."""
    of_process = [key for key in keys if metric_of(key).of_process]
    timed = [row for row in rows if isinstance(row, SpeedRow)]
    if not of_process or not timed:
        return rows
    settings = [key for key in keys if is_setting(key, rows)]
    is_beside_workload_figure = len(of_process) + len(settings) < len(keys)
    points: list[Row] = []
    for sharing in _by_process(timed):
        differing = [key for key in sharing[0].values if any(row[key] != sharing[0][key] for row in sharing)]
        if shared := [key for key in settings if key in differing]:
            raise InputError(
                f"{of_process[0]} is a figure of a whole process, and one process ran several values of "
                f"{shared[0]}, so it is not known for each.",
                _ISOLATE if shared[0] in _ISOLATED else f"Measure each {shared[0]} in a run of its own.",
            )
        if is_beside_workload_figure:
            # Each point is then one workload's figure, at what its process took.
            points += sharing
            continue
        unnamed = dict.fromkeys(key for key in differing if key in _OF_THE_WORK)
        highest = max(sharing, key=lambda row: row[of_process[0]] or 0)
        points.append(replace(highest, values=highest.values | unnamed))
    return points


def _by_process(rows: Sequence[SpeedRow]) -> list[list[SpeedRow]]:
    """Group the rows that were measured in the same processes."""
    groups: list[list[SpeedRow]] = []
    for case_rows in group_rows(rows, "host", "case"):
        by_first_process = defaultdict(list)
        for row in case_rows:
            by_first_process[row.readings[0].trial.process_id].append(row)
        groups += by_first_process.values()
    return groups
