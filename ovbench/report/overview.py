"""The overview, a report's main table: a line for each case, with speed, memory and quality side by side.

A case is a model with its device and settings. It has a row of figures for each workload (a prompt with its
lengths), and one of those rows, its `lead`, stands for it here. Only the time to first token (TTFT) gets a
column for each workload. With --columns, the user chooses the keys instead.

"Line" always means a line of this table, and "row" a row of the result. A case is `ranked` if it ran the
workloads that the cases share. A `CaseSummary` has the case's rows in `side.rows`, the first in `first`,
and in `leads` the row for each headline figure. Those are the figures by which cases are compared, and the
main one among them ranks the cases. `row["workload"]` is a workload's name, and `row.workload` the workload.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ovbench import registry
from ovbench.analysis.case_summaries import CaseSummary, lead_in_words
from ovbench.analysis.catalogue import all_keys, is_key, main_key, metric_of, trial_metrics
from ovbench.analysis.noise import set_aside_in_words
from ovbench.analysis.row_names import CLIENT_CLOCK, engine_name, timing_marks, with_marks
from ovbench.analysis.rows import (
    SpeedRow,
    Values,
    answering_rows,
    first_preferring_fixed,
    group_rows,
    is_number,
    one_row_per_workload,
)
from ovbench.report.part import Cell, Part
from ovbench.report.statements import joined_names
from ovbench.report.subject import Subject
from ovbench.report.tables import Table, interval_column, short_heading
from ovbench.schema.axes import trait_word
from ovbench.schema.errors import InputError
from ovbench.schema.model import LANGUAGE_KINDS, Kind
from ovbench.schema.plan import nearest_key
from ovbench.schema.text import excerpt

_MOST_TTFT_COLUMNS = 6
_MOST_ANSWER_COLUMNS = 4
_LONGEST_PROMPT_ID = 24
# Cases can differ in these although the user did not sweep them.
_IMPLICIT_SETTINGS = ("weights", "threads", "attention", "inference_precision", "kv_precision")
_MEMORY_KEYS = ("peak_rss_mb", "device_memory_mb", "size_mb")
# One of these keys in --columns gives each workload a line of its own.
_WORKLOAD_KEYS = ("input_tokens", "workload", "prompt_id")
# The following keys, and keys with the following suffixes, have one value for a whole case.
# --columns takes that value from the case's default cells, not from a row.
_CASE_KEYS = ("loops_in", "perplexity", "perplexity_change", "acc")
# These are taken from eos mode, in which a model can think to the end.
_THOUGHT_KEY_STARTS = ("first_answer_ms", "thinking_tokens", "thought")
_COMPARISON_SUFFIXES = ("_speedup", "_verdict")


@dataclass(frozen=True)
class Overview:
    table: Table
    records: list[Values]
    """The lines of overview.csv, and of the workbook's first sheet."""
    legend: str


class _TtftColumns(NamedTuple):
    headings: dict[str, str]
    """The heading of each TTFT column, by the name of its workload."""
    left_out: int
    """The number of workloads that have a TTFT but get no column."""


def checked_columns(typed: str | None) -> list[str] | None:
    """Split the text of --columns into keys and refuse unknown ones. Return None if it was not given.

    This needs no result, so that a mistake shows before measuring.
    """
    if typed is None:
        return None
    keys = [key.strip().replace("-", "_") for key in typed.split(",") if key.strip()]
    for key in keys:
        if not is_column(key):
            raise InputError(
                f'--columns: there is no column "{excerpt(key)}".',
                f"The nearest one is {nearest_key(key, _column_keys())}.",
            )
    return list(dict.fromkeys(keys))


def is_column(key: str) -> bool:
    """Tell whether --columns takes this key."""
    return is_key(key) or key in _column_keys()


def _column_keys() -> list[str]:
    keys = [*sorted(all_keys()), *_CASE_KEYS]
    for kind in registry.PIPELINES:
        keys += [main_key(kind) + suffix for suffix in _COMPARISON_SUFFIXES]
    return keys


def overview_of(subject: Subject, parts: Sequence[Part]) -> Overview | None:
    """Build the overview, to which pipelines and features add cells. Return None if no case was timed."""
    if not subject.summaries:
        return None
    ttft = _ttft_columns(subject.summaries)
    lines: list[list[Cell]] = []
    for summary, default_cells in zip(subject.summaries, _default_cells(subject, parts, ttft), strict=True):
        if subject.columns:
            lines += _requested_lines(subject, summary, default_cells, ttft)
        else:
            lines.append([_name_cell(summary), *default_cells])

    csv_columns = list(zip(*lines, strict=True))
    table_columns = csv_columns
    if not subject.columns:
        # Empty columns are dropped everywhere. A minor one, which is not `is_usual`, stays only in the CSV.
        csv_columns = [column for column in csv_columns if _has_content(column)]
        table_columns = [column for column in csv_columns if column[0].is_usual]
    legend = _legend(subject, ttft, lines, table_columns)
    return Overview(_as_table(table_columns), _as_records(csv_columns), legend)


def _has_content(column: Sequence[Cell]) -> bool:
    return any(cell.text not in ("", "-") for cell in column)


def _as_table(columns: Sequence[Sequence[Cell]]) -> Table:
    headings = []
    numeric = []
    for column in columns:
        headings.append(column[0].heading)
        numeric.append(any(_is_numeric(cell) for cell in column))
    lines = []
    for cells in zip(*columns, strict=True):
        lines.append([cell.text for cell in cells])
    return Table(headings, numeric, lines)


def _is_numeric(cell: Cell) -> bool:
    """Tell whether a cell shows a number. Of several values, such as an interval's, the first decides."""
    first_value = next(iter(cell.values.values()))
    return is_number(first_value)


def _as_records(columns: Sequence[Sequence[Cell]]) -> list[Values]:
    records = []
    for cells in zip(*columns, strict=True):
        record: Values = {}
        for cell in cells:
            record.update(cell.values)
        records.append(record)
    return records


def _ttft_columns(summaries: Sequence[CaseSummary]) -> _TtftColumns:
    """Choose the workloads that get a TTFT column: a few, evenly spaced from the shortest to the longest.

    The choice is among the workloads that the cases share, and the lead of each case that ran others.
    """
    ranked = [summary for summary in summaries if summary.ranked]
    first_case = ranked[0] if ranked else summaries[0]
    work_by_workload: dict[str, SpeedRow] = {}
    for summary in (first_case, *summaries):
        for work, row in _ttft_rows(summary).items():
            if summary is first_case or row is summary.leads.get("ttft_ms"):
                work_by_workload.setdefault(work["workload"], work)
    rows = sorted(work_by_workload.values(), key=lambda row: row["input_tokens"] or 0)

    count = min(len(rows), _MOST_TTFT_COLUMNS)
    step = max(1, (len(rows) - 1) / (_MOST_TTFT_COLUMNS - 1))
    headings = {}
    for number in range(count):
        row = rows[round(number * step)]
        headings[row["workload"]] = f"TTFT ms {_workload_name(row)}"
    return _TtftColumns(headings, left_out=len(rows) - count)


def _ttft_rows(summary: CaseSummary) -> dict[SpeedRow, SpeedRow]:
    """Return the row that gives a case's TTFT for each workload, under the row that stands for its work.

    So the same work comes under one heading, even where a case calls it otherwise, as an imported one does.
    """
    timed = summary.rows_with_figure("ttft_ms")
    lead = summary.leads.get("ttft_ms")
    row_by_work = {}
    for works in group_rows(timed, "workload"):
        # Of a workload's modes, the one that the case is ranked by comes first.
        leading = [work for work in works if timed[work] is lead]
        work = first_preferring_fixed(leading or works)
        row_by_work[work] = timed[work]
    return row_by_work


def _workload_name(row: SpeedRow) -> str:
    asked_length = row.workload.input_tokens
    # A prompt that was made to a length has a name such as "in1024".
    if row["workload"] == f"in{asked_length}":
        return f"{asked_length:,}-token"
    # Only the prompt's id is cut, since the settings after it tell the columns apart.
    settings = row["workload"].removeprefix(row["prompt_id"])
    return excerpt(row["prompt_id"], _LONGEST_PROMPT_ID) + excerpt(settings)


def _name_cell(summary: CaseSummary) -> Cell:
    marks = [] if summary.ranked else ["other prompts"]
    values = {"case": summary.first["case"], "host": summary.first["host"]}
    return Cell("case", with_marks(summary.short_name, marks), values)


def figure_cell(row: SpeedRow | None, key: str) -> Cell:
    """Make the cell for one key of a row. It shows "-" without a row or a value, and "~" for an estimate."""
    if row is None or row[key] is None:
        return Cell(short_heading(key), "-", {key: None})
    value = row[key]
    text = metric_of(key).show(value) if is_number(value) else str(value)
    if key in row["estimates"]:
        text = f"~{text}"
    return Cell(short_heading(key), text, {key: value})


def _case_cells(summary: CaseSummary, keys: Sequence[str], ttft: _TtftColumns) -> Iterator[Cell]:
    """Yield a case's cells for these keys. Memory is its highest in any row, and TTFT may fill several."""
    for key in keys:
        metric = metric_of(key)
        if key == "ttft_ms":
            yield from _ttft_cells(summary, ttft)
        elif metric.of_process and metric.unit == "MiB":
            yield figure_cell(summary.row_with_highest(key), key)
        else:
            yield figure_cell(summary.lead, key)


def _ttft_cells(summary: CaseSummary, ttft: _TtftColumns) -> Iterator[Cell]:
    row_by_workload = {work["workload"]: row for work, row in _ttft_rows(summary).items()}
    for workload, heading in ttft.headings.items():
        cell = figure_cell(row_by_workload.get(workload), "ttft_ms")
        yield Cell(heading, cell.text, {f"ttft_ms@{workload}": cell.values["ttft_ms"]})


def _has_line_per_workload(columns: Sequence[str]) -> bool:
    return any(key in _WORKLOAD_KEYS for key in columns)


def _requested_lines(
    subject: Subject, summary: CaseSummary, default_cells: Sequence[Cell], ttft: _TtftColumns
) -> Iterator[list[Cell]]:
    """Yield a case's line with the keys of --columns, or a line for each workload if a key asks for that."""
    columns = subject.columns
    case_rows = subject.analysed.rows_of_case(summary.first)
    answering_by_workload = {row["workload"]: row for row in answering_rows(case_rows)}
    whole_case_cells = _whole_case_cells(default_cells)

    rows = one_row_per_workload(summary.side.rows) if _has_line_per_workload(columns) else [None]
    for row in rows:
        line = [_name_cell(summary)]
        for key in columns:
            if key == "case":
                continue
            if key in whole_case_cells:
                line.append(whole_case_cells[key])
            elif not is_key(key):
                # No row has it, so it is a missing figure of a whole case, like a lone case's speed-up.
                line.append(figure_cell(None, key))
            elif key.startswith(_THOUGHT_KEY_STARTS):
                workload = (row or summary.lead)["workload"]
                line.append(figure_cell(answering_by_workload[workload], key))
            elif row:
                line.append(_workload_cell(row, key, summary))
            else:
                line += _case_cells(summary, [key], ttft)
        yield line


def _whole_case_cells(default_cells: Sequence[Cell]) -> dict[str, Cell]:
    """Pick out the cells that have one value for a whole case, by their keys."""
    cells = {}
    for cell in default_cells:
        for key in cell.values:
            if key in _CASE_KEYS or key.endswith(_COMPARISON_SUFFIXES):
                cells[key] = cell
    return cells


def _workload_cell(row: SpeedRow, key: str, summary: CaseSummary) -> Cell:
    """Make a cell for the line of one workload.

    A figure of a whole process, such as peak memory, is marked "shared" if that process ran other workloads.
    """
    cell = figure_cell(row, key)
    if not metric_of(key).of_process or row[key] is None:
        return cell
    same_process_rows = [other for other in summary.side.rows if other.process_ids & row.process_ids]
    workloads = {other["workload"] for other in same_process_rows}
    if len(workloads) == 1:
        return cell
    note = "Shared: of a process that ran several workloads. --isolate gives each its own."
    return cell._replace(text=f"shared {cell.text}", notes=(note,))


def _default_cells(subject: Subject, parts: Sequence[Part], ttft: _TtftColumns) -> Iterator[list[Cell]]:
    """Yield for each case the cells that follow its name where the user chose no columns."""
    summaries = subject.summaries
    kind = subject.analysed.record.kind
    has_a_server = any(summary.first["server"] for summary in summaries)
    setting_keys = [key for key in _IMPLICIT_SETTINGS if _differs_without_showing(summaries, key)]
    if has_a_server:
        setting_keys = list(dict.fromkeys(["weights", *setting_keys]))
    answer_headings = _answer_headings(subject.analysed.rows)

    main = main_key(kind)
    interval = interval_column([summary.lead for summary in summaries], main)
    interval_keys = (f"{main}_low", f"{main}_high", "interval_basis")
    baseline_ids = {id(summary.baseline) for summary in summaries if summary.baseline}

    for summary in summaries:
        cells: list[Cell] = []
        if has_a_server:
            cells += _server_cells(summary)
        cells += _case_cells(summary, setting_keys, ttft)
        cells += _answer_cells(subject.analysed.rows_of_case(summary.first), answer_headings)
        cells += _case_cells(summary, _speed_keys(kind), ttft)
        interval_values = {key: summary.lead[key] for key in interval_keys}
        cells.append(Cell(interval.heading, interval.cell(summary.lead), interval_values))
        if len(baseline_ids) > 1:
            cells.append(_baseline_cell(summary.baseline))
        if len(summaries) > 1:
            cells += _comparison_cells(summary)
        cells += _case_cells(summary, _MEMORY_KEYS, ttft)
        for part in parts:
            cells += part.overview(subject.analysed, summary)
        yield cells


def _server_cells(summary: CaseSummary) -> Iterator[Cell]:
    """Yield what runs a case, which a server's name does not tell."""
    yield Cell("engine", engine_name(summary.first), {"server": summary.first["server"]})
    # The name of a file can take half of a terminal's width, so the legend has it in place of the table.
    yield figure_cell(summary.lead, "model_file")._replace(is_usual=False)


def _answer_headings(rows: Sequence[SpeedRow]) -> dict[str, str]:
    """Head a column of the wait for the answer, for the first few workloads in which some model thought.

    The keys are the names of the workloads.
    """
    with_thought = [row for row in answering_rows(rows) if row["thinking_tokens"]]
    headings = {row["workload"]: f"answer ms {_workload_name(row)}" for row in with_thought}
    return dict(list(headings.items())[:_MOST_ANSWER_COLUMNS])


def _answer_cells(case_rows: Sequence[SpeedRow], headings: dict[str, str]) -> Iterator[Cell]:
    row_by_workload = {row["workload"]: row for row in answering_rows(case_rows)}
    note = "Answer ms: until the answer starts, in eos mode if that ran. TTFT ends where any thought starts."
    for workload, heading in headings.items():
        cell = figure_cell(row_by_workload.get(workload), "first_answer_ms")
        yield Cell(
            heading, cell.text, {f"first_answer_ms@{workload}": cell.values["first_answer_ms"]}, (note,)
        )


def _speed_keys(kind: Kind) -> list[str]:
    """Return the figures to show for a kind of model. The main one, which ranks the cases, comes last."""
    main = main_key(kind)
    keys = []
    for metric in trial_metrics(kind):
        if (metric.in_overview or metric.headline) and metric.key != main:
            keys.append(metric.key)
    # That puts it next to the column of its interval, which `_default_cells` adds.
    return [*keys, main]


def _baseline_cell(baseline: CaseSummary | None) -> Cell:
    if baseline is None:
        return Cell("baseline", "-", {"baseline": None})
    return Cell("baseline", baseline.short_name, {"baseline": baseline.first["case"]})


def _comparison_cells(summary: CaseSummary) -> Iterator[Cell]:
    """Yield the speed-up of a case over its baseline in the main figure, and the verdict on that."""
    main = main_key(summary.kind)
    speed_up: float | None = None
    verdict: str | None = None
    if comparison := summary.comparisons.get(main):
        speed_up = comparison.speed_up
        verdict = comparison.verdict
    elif summary.is_baseline:
        speed_up = 1.0
        verdict = "baseline"
    speed_up_text = f"{speed_up:.2f}x" if speed_up else "-"
    yield Cell("speed-up", speed_up_text, {f"{main}_speedup": speed_up})
    yield Cell("verdict", verdict or "-", {f"{main}_verdict": verdict})


def _differs_without_showing(summaries: Sequence[CaseSummary], key: str) -> bool:
    """Tell whether the cases differ in a setting that their names do not show."""
    with_value = [summary for summary in summaries if summary.lead[key] is not None]
    values = {summary.lead[key] for summary in with_value}
    if len(values) < 2:
        return False
    for summary in with_value:
        value_in_words = trait_word(key, summary.lead[key])
        case_name = summary.first["case"]
        if value_in_words not in case_name:
            return True
    return False


def _legend(
    subject: Subject, ttft: _TtftColumns, lines: Sequence[Sequence[Cell]], columns: Sequence[Sequence[Cell]]
) -> str:
    """Return the notes below the table. `lines` hold every cell, and `columns` those that the table shows."""
    summaries = subject.summaries
    notes = []
    if not _has_line_per_workload(subject.columns):
        has_usual_speeds = summaries[0].kind in LANGUAGE_KINDS and not subject.columns
        figures = "TPOT and decode speed" if has_usual_speeds else "The figures"
        notes.append(f"{figures} are those of {lead_in_words(summaries)}.")
    if ttft.left_out:
        shown = len(ttft.headings)
        notes.append(f"TTFT is shown for {shown} of {shown + ttft.left_out:,} workloads.")
    if any(_has_estimate(line) for line in lines):
        notes.append("~: an estimate.")
    notes += _server_notes(summaries)
    if not subject.columns:
        notes += _default_notes(summaries)
    cell_notes: list[str] = []
    for column in columns:
        for cell in column:
            cell_notes += cell.notes
    notes += dict.fromkeys(cell_notes)
    return " ".join(note for note in notes if note)


def _has_estimate(line: Sequence[Cell]) -> bool:
    # The first cell is the case's name, which may start with anything.
    return any(cell.text.startswith("~") for cell in line[1:])


def _server_notes(summaries: Sequence[CaseSummary]) -> Iterator[str]:
    """Say which file each server serves, and which cases the client's clock timed."""
    timed_by_client = []
    for summary in summaries:
        if model_file := summary.lead["model_file"]:
            yield f"{summary.short_name} serves {model_file}."
        if CLIENT_CLOCK in timing_marks(summary.first):
            timed_by_client.append(summary.short_name)
    if timed_by_client:
        names = joined_names(timed_by_client, most=None)
        yield f"The client's clock timed {names}, so HTTP and the server's queue and tokenizer are in it."
        yield "A server's speed also rests on how it was built and started, which ovbench does not see."


def _default_notes(summaries: Sequence[CaseSummary]) -> Iterator[str]:
    """Yield the caveats that apply to the default columns.

    They concern the interval, measured time that was set aside since other work disturbed it, the verdict,
    cases with other prompts, and the speed-up. Each round measures a case in a fresh process.
    """
    comparisons = []
    rows: list[SpeedRow] = []
    for summary in summaries:
        rows += summary.side.rows
        if comparison := summary.comparisons.get(main_key(summary.kind)):
            comparisons.append(comparison)

    if any(summary.lead["interval_basis"] == "single-process" for summary in summaries):
        yield "A range is that of the trials in one process; --rounds 3 gives an interval."
    if set_aside := set_aside_in_words(rows):
        yield set_aside
    if any(comparison.verdict == "inconclusive" for comparison in comparisons):
        yield "Inconclusive: these rounds cannot show a difference. More may, and so may ovbench compare."
    if not all(summary.ranked for summary in summaries):
        yield "Other prompts: it ran other texts or lengths, and its figures are those of its own first one."
    if not all(comparison.paired for comparison in comparisons):
        yield "Not all cases ran side by side, so differences between machines or times are in the speed-up."
