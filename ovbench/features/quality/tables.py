"""The "Quality" section of a report: its tables of perplexity, distance and tasks, and their legend.

`rows` are quality rows, each with the scores of one case. A row's `place` is its host and its case. A
line is one row of a printed table. The overview is the report's main table, which compares the timed cases.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from ovbench.analysis.metrics import Metric
from ovbench.analysis.rows import Row, Values, any_has
from ovbench.analysis.statistics import CONFIDENCE
from ovbench.features.quality.change import Change, change_from_reference, paired_change
from ovbench.features.quality.metrics import QUALITY_METRICS
from ovbench.report.part import Section
from ovbench.report.subject import Subject
from ovbench.report.tables import Table
from ovbench.schema.quality import BUILT_IN_TEXT
from ovbench.schema.text import counted

HEADINGS = {
    "size_mb": "size MiB",
    "perplexity": "perplexity",
    "bits_per_byte": "bits /byte",
    "perplexity_change": "perplexity change",
    "kl_mean": "mean KL",
    "kl_p99": "p99 KL",
    "top1_agreement": "top-1 agrees",
    "acc": "accuracy",
    "value": "value",
    "items": "items",
}
# "value" and "items" are columns of the table of tasks, and no keys of a row.
_METRICS = {
    **QUALITY_METRICS,
    "value": Metric("value", "Value", digits=4),
    "items": Metric("items", "Items", digits=0),
}
_TOO_LONG_TO_SPELL_OUT = 1e6

_Cells = dict[str, str]
"""The figures of one line of a table as text, by the heading of their column."""


def quality_sections(subject: Subject) -> Iterator[Section]:
    """Yield the section, if anything was scored. It is a mere detail if the overview has its main figures."""
    rows = subject.analysed.of_kind("quality")
    if rows:
        tables = list(_tables(subject, rows))
        yield Section("Quality", tables, _legend(rows), is_detail=_overview_covers(subject, rows))


def format_figure(key: str, value: float | None, stderr: float | None = None) -> str:
    """Write a value of the metric `key` for a cell, such as "12.34 ±0.56", or "-" if it is null."""
    if value is None:
        return "-"

    def show(number: float) -> str:
        if value < _TOO_LONG_TO_SPELL_OUT:
            return _METRICS[key].show(number)
        return f"{number:.3g}"

    if stderr is None:
        return show(value)
    return f"{show(value)} ±{show(stderr)}"


def _overview_covers(subject: Subject, rows: Sequence[Row]) -> bool:
    """Tell whether the overview, the table that compares the timed cases, has every scored case and task."""
    timed_places = {summary.first.place for summary in subject.summaries}
    if len(timed_places) < 2:
        return False
    for row in rows:
        # The overview has the accuracy of one task.
        tasks_in_overview = 0 if row["acc"] is None else 1
        if row.place not in timed_places or len(row["tasks"]) > tasks_in_overview:
            return False
    return True


def _tables(subject: Subject, rows: Sequence[Row]) -> Iterator[Table]:
    if any_has(rows, "perplexity") or not any_has(rows, "tasks"):
        yield _perplexity_table(subject, rows)
    if compared_rows := [row for row in rows if row["reference"]]:
        yield _reference_table(compared_rows)
    if task_lines := list(_task_lines(rows)):
        cells = [_figure_cells(line, ("value", "items", "size_mb")) for line in task_lines]
        yield _table(task_lines, cells, more_name_keys=("task", "metric"))


def _perplexity_table(subject: Subject, rows: Sequence[Row]) -> Table:
    """Tabulate each case's perplexity. Without a reference, its change from the baseline is shown too."""
    base = _baseline_row(subject, rows)
    changes = [None if row is base else paired_change(row, base) for row in rows]
    has_reference = any_has(rows, "reference_perplexity")
    has_changes = any(changes)

    lines = []
    for row, change in zip(rows, changes, strict=True):
        values = row.values
        if has_reference or has_changes:
            # A perplexity's error mostly reflects the text. The paired change's interval says more.
            values = values | {"perplexity_stderr": None, "bits_per_byte_stderr": None}
        cells = _figure_cells(values, ("size_mb", "perplexity", "bits_per_byte"))
        if has_changes and not has_reference:
            cells |= _change_cells(change)
            if row is base:
                cells[HEADINGS["perplexity_change"]] = "baseline"
        cells["scored by"] = row["scoring_path"] or "-"
        lines.append(cells)
    return _table([row.values for row in rows], lines)


def _baseline_row(subject: Subject, rows: Sequence[Row]) -> Row:
    """Return the row of the case that speeds are compared with, or else the first row."""
    baseline_places = {summary.first.place for summary in subject.summaries if summary.is_baseline}
    for row in rows:
        if row.place in baseline_places:
            return row
    return rows[0]


def _reference_table(rows: Sequence[Row]) -> Table:
    """Tabulate how far each case is from the reference model."""
    lines = []
    for row in rows:
        cells = _change_cells(change_from_reference(row))
        cells |= _figure_cells(row.values, ("kl_mean", "kl_p99", "top1_agreement"))
        cells["greedy outputs"] = _greedy_summary(row)
        lines.append(cells)
    return _table([row.values for row in rows], lines)


def _greedy_summary(row: Row) -> str:
    """Say how many greedy outputs equal the reference's, such as "3 of 8 same, part at 12"."""
    outputs = row["greedy_outputs"]
    if not outputs:
        return "-"
    same_outputs = [output for output in outputs if output["parts_at"] is None]
    summary = f"{len(same_outputs)} of {len(outputs)} same"
    if position := row["greedy_first_difference"]:
        summary += f", part at {position}"
    return summary


def _task_lines(rows: Sequence[Row]) -> Iterator[Values]:
    """Yield the values of one line for each task, case and metric of that task."""
    tasks = dict.fromkeys(itertools.chain.from_iterable(row["tasks"] for row in rows))
    for task, row in itertools.product(tasks, rows):
        figures = row["tasks"].get(task, {})
        for metric, value in figures.items():
            if metric == "items" or "_stderr" in metric:
                continue
            # lm-eval names a filtered metric "metric,filter", and its error "metric_stderr,filter".
            name, comma, filter_name = metric.partition(",")
            yield row.values | {
                "value": value,
                "value_stderr": figures.get(f"{name}_stderr{comma}{filter_name}"),
                "task": task,
                "metric": metric,
                "items": figures.get("items"),
            }


def _figure_cells(values: Values, keys: Iterable[str]) -> _Cells:
    cells = {}
    for key in keys:
        cells[HEADINGS[key]] = format_figure(key, values[key], values.get(f"{key}_stderr"))
    return cells


def _change_cells(change: Change | None) -> _Cells:
    change_heading = HEADINGS["perplexity_change"]
    interval_heading = f"{CONFIDENCE:.0%} interval"
    if not change:
        return {change_heading: "-", interval_heading: "-"}
    return {change_heading: change.signed, interval_heading: change.interval}


def _table(
    line_values: Sequence[Values], line_cells: Sequence[_Cells], more_name_keys: Sequence[str] = ()
) -> Table:
    """Make a table in which each line has the names from its values, and then the figures of its cells."""
    name_keys = ["case", "weights", *more_name_keys]
    hosts = {values["host"] for values in line_values}
    if len(hosts) > 1:
        name_keys.insert(0, "host")
    figure_headings = list(line_cells[0])
    is_figure = [False] * len(name_keys) + [True] * len(figure_headings)

    lines = []
    for values, cells in zip(line_values, line_cells, strict=True):
        names = [values[key] or "-" for key in name_keys]
        lines.append([*names, *cells.values()])
    return Table(name_keys + figure_headings, is_figure, lines)


def _legend(rows: Sequence[Row]) -> str:
    """Say what was scored and against what, and explain the columns that the tables have."""
    sentences = ["A change is paired token by token. Any ± in these tables is one standard error."]

    row_by_text = {row["text_id"]: row for row in rows if row["text_id"]}
    for row in row_by_text.values():
        sentences.append(
            f"Perplexity: of {row['text_name']}, {counted(row['scored_tokens'], 'token')}, in windows of "
            f"{row['window']:,} with a stride of {row['stride']:,}."
        )
    if any(row["text_name"] == BUILT_IN_TEXT for row in row_by_text.values()):
        sentences.append(
            "That text is small: it suits comparisons between variants, not with published figures."
        )

    row_by_reference = {row["reference"]: row for row in rows if row["reference_perplexity"]}
    for reference, row in row_by_reference.items():
        perplexity = row["reference_perplexity"]
        sentences.append(f"Reference: {reference} in float32 arithmetic, with perplexity {perplexity:,.2f}.")
    if any_has(rows, "divergence_path"):
        sentences.append("KL is in nats, from plain inference with SDPA on the same device and settings.")
    if any_has(rows, "greedy_outputs"):
        sentences.append(
            "Greedy outputs: how many continuations of passages equal the reference's, and the median token "
            "at which they part."
        )
    return " ".join(sentences)
