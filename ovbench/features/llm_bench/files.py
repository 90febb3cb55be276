"""Reading llm_bench's CSV and JSON reports, also after a spreadsheet or `cat` has had them."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.features.llm_bench.formats import (
    AS_WRITTEN,
    Iteration,
    Run,
    check_count,
    column_name,
    iso_time,
    no_generation,
    validated,
)
from ovbench.features.llm_bench.tasks import VISION
from ovbench.inputs.table_records import DELIMITERS, LONGEST_HEADER, check_width
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt
from ovbench.schema.trial import UNKNOWN

_TIMES = ("generation_time", "latency", "first_latency", "second_avg_latency")
_NUMBERS = (
    *("iteration", "num_beams", "batch_size", "prompt_idx", "chat_idx", "input_size", "output_size"),
    *(*_TIMES, "infer_count", "tokenization_time", "compile_time", "max_rss_mem", "compile_max_rss_mem"),
)
_TEXTS = ("model", "framework", "device", "precision", "start")
_READ = (*_NUMBERS, *_TEXTS, "result_md5")
_IN_EVERY_HEADER = {"iteration", "generation_time"}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_SUMMARIES = {"avg", "mini", "median"}
MD5 = re.compile(r"[0-9a-f]{32}")
_UNDO = (
    "A spreadsheet that expects another decimal mark does that. Give the report as llm_bench wrote it, or "
    "import it into the spreadsheet with the point as the decimal mark."
)
_SPACES_AND_APOSTROPHES = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}(\{other}\d{{3}})+|(?=\{mark}\d))(\{mark}\d*)?(e[+-]?\d{{1,2}})?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, other in (".,", ",.")
}


@dataclass(frozen=True)
class _Row:
    line: int
    cells: dict[str, str]
    """By field. A cell that was dropped from the row's end is empty."""


def generation_of(values: Mapping[str, object], place: str, name: Callable[[str], str] = str) -> Iteration:
    """All tasks share their columns, and only the empty ones tell them apart."""
    for field, task in (("input_size", "speech to text"), ("output_size", "embedding or reranking")):
        if field not in values:
            raise no_generation(f"{place}: {field} is missing, as in {task}")
    line = validated(Iteration, values, place, name)
    if line.output_size and line.latency is None and line.first_latency is None:
        raise no_generation(f"{place}: the latencies are missing, as in text to speech")
    return line


def json_runs(report: Mapping[str, Any], path: Path) -> list[Run]:
    """Read one report. It holds one run, unless the results of others were added to it."""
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
        values = metadata | result | (loading if result == results[0] else {})
        stated = {key: values[key] for key in _READ if values.get(key) not in (None, "", -1)}
        run.append(generation_of(stated, place))
        check_times(run[-1], place, AS_WRITTEN)
    return _split_into_runs(run, path)


def csv_runs(text: str, path: Path) -> list[Run] | None:
    """None if the text has no header of llm_bench. Reports that were joined give a run each."""
    if not (header := _first_header(text)):
        return None
    lines = []
    for table in _tables(text, path, *header):
        rows = [row for row in table if _is_iteration(row, path)]
        mark = _decimal_mark(rows, path)
        vision = _is_of_vision([row.cells["iteration"] for row in table])
        lines += [_iteration(row, mark, f"{path}, line {row.line}", has_vision=vision) for row in rows]
    return _split_into_runs(lines, path)


def _is_of_vision(first_cells: Sequence[str]) -> bool:
    """llm_bench's legend explains input_size only for language models. Ours names the task."""
    explained = {cell.partition(":")[0] for cell in first_cells}
    named = any(cell.endswith(f" {VISION}.") for cell in first_cells)
    return named or ("tokenization_time" in explained and "input_size" not in explained)


def _plain(heading: str) -> str:
    # Chats have "ms/token" for "ms", and older releases "MB" for the same MiB.
    return re.sub(r"[^a-z0-9]", "", heading.lower().replace("/token", "").replace("(mb)", "(mib)"))


_FIELDS = {_plain(column_name(field)): field for field in _READ}


def _field(heading: str) -> str | None:
    return _FIELDS.get(_plain(heading))


def _is_iteration(row: _Row, path: Path) -> bool:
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


def _iteration(row: _Row, mark: str, place: str, *, has_vision: bool) -> Iteration:
    values: dict[str, object] = {field: row.cells[field] for field in _TEXTS if row.cells.get(field)}
    values["has_vision"] = has_vision
    values["result_md5"] = MD5.findall(row.cells.get("result_md5", "").lower())
    for field in _NUMBERS:
        if (cell := row.cells.get(field, "")).lower() not in _MISSING:
            number = read_number(cell, mark)
            if number is None:
                raise InputError(
                    f'{place}: {column_name(field)} is "{excerpt(cell)}", which is no number.',
                    f"Put the bare number back. Has it become a date? {_UNDO}",
                )
            if number != -1:
                values[field] = number
    line = generation_of(values, place, column_name)
    times = [time for field in _TIMES if (time := getattr(line, field))]
    if len(times) > 2 and all(time.is_integer() and time > 1000 for time in times):
        raise InputError(f"{place}: the times have lost their decimal marks.", _UNDO)
    check_times(line, place, _UNDO, [row.cells.get(field, "").partition(mark)[2] for field in _TIMES[:2]])
    return line


def check_times(line: Iteration, place: str, fix: str, decimals: Sequence[str] = ()) -> None:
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


def _tables(
    text: str, path: Path, header_line: int, delimiter: str, fields: list[str | None]
) -> Iterator[list[_Row]]:
    """The rows under each header.

    Sorting can move rows above the first header. Unlike a title, they fill most of its columns.
    """
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    count = 0
    try:
        for written in filter(any, reader):
            check_width(written, f"{path}, line {reader.line_num}")
            # A leading apostrophe, or ="...", is how a spreadsheet is told to keep a cell as text.
            cells = [re.sub(r"""^(?:'|="(.*)"$)""", r"\1", cell.strip()) for cell in written]
            if set(named := list(map(_field, cells))) >= _IN_EVERY_HEADER:
                if twice := next((name for name in named if name and named.count(name) > 1), None):
                    raise InputError(
                        f"{path}, line {reader.line_num}: {twice} has two columns.", "Remove one."
                    )
                yield rows
                fields, rows = named, []
            elif reader.line_num > header_line or 2 * sum(map(bool, cells)) > sum(map(bool, fields)):
                check_count(count := count + 1, path)
                padded = zip(fields, [*cells, *[""] * len(fields)], strict=False)
                rows.append(_Row(reader.line_num, {name: cell for name, cell in padded if name}))
            if any(2 * cell.count(delimiter) > len(fields) and "\n" in cell for cell in cells):
                raise csv.Error("a quote is not closed, and swallows the rows after it")
    except csv.Error as error:
        raise InputError(f"{path}, up to line {reader.line_num}: {error}.", "Mend its quotes.") from None
    yield rows


def _decimal_mark(rows: Iterable[_Row], path: Path) -> str:
    """1,234 can be read in two ways, so the cells that can be read in only one decide for all."""
    proofs: dict[str, str] = {}
    for row in rows:
        for cell in (row.cells.get(field, "") for field in _NUMBERS):
            marks = [mark for mark in _NUMBER if read_number(cell, mark) is not None]
            if len(marks) == 1:
                proofs.setdefault(marks[0], f'"{excerpt(cell)}" in line {row.line}')
    if len(proofs) > 1:
        raise InputError(f"{path} writes numbers in two ways: {proofs['.']}, but {proofs[',']}.", _UNDO)
    return next(iter(proofs), ".")


def read_number(cell: str, mark: str) -> float | None:
    digits = _SPACES_AND_APOSTROPHES.sub("", cell)
    if not _NUMBER[mark].fullmatch(digits):
        return None
    return float(digits.replace("," if mark == "." else ".", "").replace(",", "."))


def _first_header(text: str) -> tuple[int, str, list[str | None]] | None:
    """Its line, its delimiter and its fields."""
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) <= LONGEST_HEADER and "iteration" in line.lower():
            for delimiter in DELIMITERS:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if set(fields := list(map(_field, cells))) >= _IN_EVERY_HEADER:
                    return number, delimiter, fields
    return None


def _split_into_runs(lines: Iterable[Iteration], path: Path) -> list[Run]:
    """In the order in which they ran, as far as that is known, since the first case is the baseline."""
    alike: dict[tuple[object, ...], list[Iteration]] = defaultdict(list)
    for line in dict.fromkeys(lines):
        settings = (line.model, line.framework, line.device, line.precision, line.batch_size, line.num_beams)
        alike[settings].append(line)
    runs = [sorted(run, key=_moment) for own in alike.values() for run in _runs(own, path)]
    return sorted(runs, key=lambda run: iso_time(run[0].start))


def _runs(lines: Run, path: Path) -> list[Run]:
    loads = sum(bool(line.compile_time) for line in lines)
    if loads <= 1 and len({(_question(line), line.iteration) for line in lines}) == len(lines):
        return [lines]
    dated = all(iso_time(line.start) != UNKNOWN for line in lines)
    if dated and (runs := _one_after_another(sorted(lines, key=_moment))) and loads in (0, len(runs)):
        return runs
    # Runs on several machines overlap in time. Their load times show where each begins in the file.
    if len(runs := _one_after_another(lines)) == loads > 0:
        return runs
    raise InputError(
        f"{path} joins several runs of {excerpt(lines[0].model)}, and which row belongs to which cannot be "
        "told: rows were sorted or edited, and their start times do not settle it.",
        "Join the reports again, as llm_bench wrote them.",
    )


def _one_after_another(lines: Sequence[Iteration]) -> list[Run]:
    """Empty unless each run counts every prompt's iterations up from the same first one."""
    first = min(line.iteration for line in lines)
    runs: list[Run] = []
    reached: dict[object, int] = {}
    for line in lines:
        question = _question(line)
        if not runs or line.compile_time or line.iteration <= reached.get(question, -1):
            runs.append([])
            reached = {}
        if question not in reached and line.iteration != first:
            return []
        reached[question] = line.iteration
        runs[-1].append(line)
    return runs


def _question(line: Iteration) -> tuple[int | None, ...]:
    # Only its length tells the first prompts of two files apart. That of a chat's turn may vary.
    return line.chat_idx, line.prompt_idx, line.input_size if line.chat_idx is None else None


def _moment(line: Iteration) -> tuple[str, int, bool, int, int]:
    # The turns of a chat have one start.
    return iso_time(line.start), line.iteration, not line.compile_time, line.chat_idx or 0, line.prompt_idx
