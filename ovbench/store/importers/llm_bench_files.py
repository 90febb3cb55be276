"""The lines of llm_bench's CSV and JSON reports."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ovbench.schema.errors import InputError
from ovbench.schema.llm_bench import CSV_COLUMNS, Iteration
from ovbench.schema.text import excerpt
from ovbench.store.importers.assemble import AS_WRITTEN, check_count, validated
from ovbench.store.importers.llm_bench_runs import Run, split_into_runs
from ovbench.store.importers.spreadsheet import SheetRow, decimal_mark, read_number, sheet_tables

_TIMES = ("generation_time", "latency", "first_latency", "second_avg_latency")
_NUMBERS = (
    *("iteration", "num_beams", "batch_size", "prompt_idx", "chat_idx", "input_size", "output_size"),
    *(*_TIMES, "infer_count", "tokenization_time", "compile_time", "max_rss_mem", "compile_max_rss_mem"),
)
_TEXTS = ("model", "framework", "device", "precision", "start")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_SUMMARIES = {"avg", "mini", "median"}
_MD5 = re.compile(r"[0-9a-f]{32}")
_UNDO = (
    "A spreadsheet that expects another decimal mark does that. Give the report as llm_bench wrote it, or "
    "import it into the spreadsheet with the point as the decimal mark."
)


def json_run(report: Mapping[str, Any], path: Path) -> Run:
    match report:
        case {"metadata": dict(metadata), "perfdata": {"results": list(results), **process}}:
            pass
        case _:
            raise InputError(f"{path} lacks the metadata or the results of an llm_bench report.", AS_WRITTEN)
    loading = {key: process.get(key) for key in ("compile_time", "compile_max_rss_mem")}
    check_count(len(results), path)
    run = []
    for number, result in enumerate(results, start=1):
        place = f"{path}, result {number}"
        if not isinstance(result, dict):
            raise InputError(f"{place} is no object.", AS_WRITTEN)
        values = metadata | result | (loading if number == 1 else {})
        wanted = {key: values.get(key) for key in (*_NUMBERS, *_TEXTS, "result_md5")}
        run.append(validated(Iteration, {k: v for k, v in wanted.items() if v not in (None, "", -1)}, place))
        _check_times(run[-1], place, AS_WRITTEN)
    return run


def csv_runs(text: str, path: Path) -> list[Run] | None:
    """None if the text has no header of llm_bench. Reports that were joined give a run each."""
    tables = list(sheet_tables(text, path, _field, required={"iteration", "generation_time"}))
    lines = []
    for table in tables:
        rows = [row for row in table if _is_iteration(row, path)]
        mark = decimal_mark(rows, _NUMBERS, path, _UNDO)
        lines += [_iteration(row, mark, f"{path}, line {row.line}") for row in rows]
    return split_into_runs(lines, path) if tables else None


def _column(field: str) -> str:
    return CSV_COLUMNS.get(field, field)


def _plain(heading: str) -> str:
    # Chats have "ms/token" for "ms", and older releases "MB" for the same MiB.
    return re.sub(r"[^a-z0-9]", "", heading.lower().replace("/token", "").replace("(mb)", "(mib)"))


_FIELDS = {_plain(_column(field)): field for field in (*_NUMBERS, *_TEXTS, "result_md5")}


def _field(heading: str) -> str | None:
    return _FIELDS.get(_plain(heading))


def _is_iteration(row: SheetRow, path: Path) -> bool:
    """Averages are worked out again, and the legend and notes have no figures."""
    first = row.cells["iteration"]
    if re.fullmatch(r"\d+([.,]0*)?", first):
        return True
    timed = sum(row.cells.get(field, "")[:1].isdigit() for field in ("input_size", *_TIMES)) > 1
    if first.lower() not in _SUMMARIES and (
        (timed and row.cells.get("model")) or re.match(r"\d+[,;\t]", first)
    ):
        raise InputError(
            f'{path}, line {row.line}: the iteration is "{excerpt(first)}", which is no number.',
            "Mend that cell or remove the row. Each value needs a cell of its own.",
        )
    return False


def _iteration(row: SheetRow, mark: str, place: str) -> Iteration:
    values: dict[str, object] = {field: row.cells[field] for field in _TEXTS if row.cells.get(field)}
    values["result_md5"] = _MD5.findall(row.cells.get("result_md5", "").lower())
    for field in _NUMBERS:
        if (cell := row.cells.get(field, "")).lower() not in _MISSING:
            number = read_number(cell, mark)
            if number is None:
                raise InputError(
                    f'{place}: {_column(field)} is "{excerpt(cell)}", which is no number.',
                    f"Put the bare number back. Has it become a date? {_UNDO}",
                )
            if number != -1:
                values[field] = number
    line = validated(Iteration, values, place, _column)
    times = [time for field in _TIMES if (time := getattr(line, field))]
    if len(times) > 2 and all(time.is_integer() and time > 1000 for time in times):
        raise InputError(f"{place}: the times have lost their decimal marks.", _UNDO)
    _check_times(line, place, _UNDO, [row.cells.get(field, "").partition(mark)[2] for field in _TIMES[:2]])
    return line


def _check_times(line: Iteration, place: str, fix: str, decimals: Sequence[str] = ()) -> None:
    """The columns repeat each other, so a cell that was damaged or shifted shows."""
    outputs, whole_ms = line.outputs, 1000 * line.generation_time
    whole_step, latency_step = (10.0 ** -len(digits) for digits in decimals or ("00000", "00000"))
    slack_ms = 0.01 * whole_ms + (1000 * whole_step + outputs * latency_step) / 2
    first_ms = (line.first_latency or 0) * (1 if line.chat_idx is None else line.input_size or 1)
    if line.input_size % line.batch_size:
        problem = f"{line.input_size} input tokens cannot be a batch of {line.batch_size}"
    elif line.latency and abs(line.latency * outputs - whole_ms) > slack_ms:
        problem = f"{outputs:g} tokens at {line.latency:g} ms do not take {line.generation_time:g} s"
    elif first_ms + (line.second_avg_latency or 0) * (line.steps - 1) > 2 * (whole_ms + slack_ms):
        problem = f"its first and second token latencies do not fit into {line.generation_time:g} s"
    else:
        return
    raise InputError(f"{place} contradicts itself: {problem}.", fix)
