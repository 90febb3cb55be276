"""The chart that a user describes with --x, --y and --hue.

Each option names a key of the result's rows: a setting, which the user chose, or a measured figure. A row is
one case (a model with its device and settings) on one workload (a prompt with its lengths). One worker
process usually runs all the workloads of a case.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import main_key, metric_of
from ovbench.analysis.rows import Row, SpeedRow, group_rows
from ovbench.analysis.selection import checked_key
from ovbench.report.charts.against import chart_against, with_both
from ovbench.report.charts.grouping import is_numeric, is_setting
from ovbench.report.charts.heat import heat_map
from ovbench.report.charts.style import Chart
from ovbench.report.conditions import caption
from ovbench.schema.axes import WORKLOAD_AXES
from ovbench.schema.errors import InputError

_WORKLOAD_KEYS = {
    "workload",
    "prompt_id",
    "input_tokens",
    "turn",
    "mode",
    *(axis.key for axis in WORKLOAD_AXES),
}
# --isolate gives each value of these keys a process of its own.
_ISOLATABLE_KEYS = {"workload", "prompt_id", "input_tokens"}


def described_chart(analysed: Analysed, x: str | None, y: str | None, hue: str | None) -> tuple[str, Chart]:
    """Return the file name and the chart for these keys.

    `x` defaults to the case, and `y` to the main figure. The chart is drawn from the first kind of row
    (speed, quality, load) that has values for the keys.
    """
    timed_rows = [row for row in analysed.rows if row.readings]
    rows_of_each_kind: list[Sequence[Row]] = [timed_rows, *analysed.by_kind().values()]
    all_rows = list(chain.from_iterable(rows_of_each_kind))
    x = checked_key("--x", x or "case", all_rows)
    y = checked_key("--y", y or main_key(analysed.record.kind), all_rows)
    keys = [x, y]
    if hue:
        hue = checked_key("--hue", hue, all_rows)
        keys.append(hue)

    for rows in rows_of_each_kind:
        if not with_both(rows, x, y):
            continue
        name, chart = _draw(analysed, _points(rows, keys), x, y, hue)
        if chart:
            return re.sub(r"\W", "_", name), chart
    raise InputError(
        f"no row has a value for each of {', '.join(keys)}.",
        "Choose keys that summary.csv fills in the same rows.",
    )


def _draw(
    analysed: Analysed, points: Sequence[Row], x: str, y: str, hue: str | None
) -> tuple[str, Chart | None]:
    """Return a file name and a chart, which is None if no point has all the keys that it needs.

    Settings for `x` and `y` with a measured figure for `hue` make a heat map.
    """
    if hue and not is_setting(hue, points) and is_setting(x, points) and is_setting(y, points):
        return f"{hue}_by_{y}_and_{x}", heat_map(points, x, y, hue, caption(analysed, points))
    if not is_numeric(y, points):
        raise InputError(
            f"--y {y} is not a number.",
            "Give --y a figure such as decode_tok_s, or give --hue one for a heat map.",
        )
    name = f"{y}_by_{x}_and_{hue}" if hue else f"{y}_by_{x}"
    return name, chart_against(points, x, y, hue, caption(analysed, points))


def _points(rows: Sequence[Row], keys: Sequence[str]) -> Sequence[Row]:
    """Return the rows to draw, so that a figure of a whole process is never drawn as a workload's own.

    Peak memory is such a figure. Unless a workload's figure is drawn beside it, each process gives one point.
    Raise InputError if one process ran several values of a setting among the `keys`.
    """
    process_keys = [key for key in keys if metric_of(key).of_process]
    speed_rows = [row for row in rows if isinstance(row, SpeedRow)]
    if not process_keys or not speed_rows:
        return rows
    process_key = process_keys[0]
    setting_keys = [key for key in keys if is_setting(key, rows)]
    has_workload_figure = len(process_keys) + len(setting_keys) < len(keys)

    points: list[Row] = []
    for process_rows in _group_by_process(speed_rows):
        differing_keys = _differing_keys(process_rows)
        for key in setting_keys:
            if key in differing_keys:
                raise _shared_process_error(process_key, key)
        if has_workload_figure:
            # Each workload keeps its point, which pairs its own figure with that of its whole process.
            points += process_rows
            continue
        highest = max(process_rows, key=lambda row: row[process_key] or 0)
        # The point stands for all these workloads, so it must not be named after one.
        blanks = {key: None for key in differing_keys if key in _WORKLOAD_KEYS}
        points.append(replace(highest, values=highest.values | blanks))
    return points


def _differing_keys(rows: Sequence[Row]) -> list[str]:
    first = rows[0]
    keys = []
    for key in first.values:
        if any(row[key] != first[key] for row in rows):
            keys.append(key)
    return keys


def _shared_process_error(process_key: str, setting_key: str) -> InputError:
    if setting_key in _ISOLATABLE_KEYS:
        remedy = (
            "Measure again with --isolate, which gives each prompt and input length a process of its own."
        )
    else:
        remedy = f"Measure each {setting_key} in a run of its own."
    return InputError(
        f"{process_key} is a figure of a whole process, and one process ran several values of "
        f"{setting_key}, so it is not known for each.",
        remedy,
    )


def _group_by_process(rows: Sequence[SpeedRow]) -> list[list[SpeedRow]]:
    """Group the rows that were measured in the same processes."""
    groups: list[list[SpeedRow]] = []
    for case_rows in group_rows(rows, "host", "case"):
        by_first_process = defaultdict(list)
        for row in case_rows:
            first_trial = row.readings[0].trial
            by_first_process[first_trial.process_id].append(row)
        groups += by_first_process.values()
    return groups
