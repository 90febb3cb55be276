"""Make the contents of the files that llm_bench writes: CSV (-r), JSON (-rj) and the texts (-od).

A `Line` is one generation, or one turn of a chat. Its `figures` have llm_bench's field names, and its
`blanks` are the fields that its task leaves empty. Iteration 0 is the warm-up.
"""

import csv
import io
import json
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ovbench.features.llm_bench.averages import field_mean, field_values, mean_throughput
from ovbench.features.llm_bench.formats import MISSING_NUMBER, Iteration, column_name
from ovbench.features.llm_bench.iterations import Heading, Line
from ovbench.schema.text import as_cell_text

_LOAD_MEMORY_FIELDS = (
    "initial_sys_mem",
    "initial_rss_mem",
    "compile_max_rss_mem",
    "compile_max_sys_mem",
    "compile_max_increase_rss_mem",
    "compile_max_increase_sys_mem",
)
_MEMORY_FIELDS = ("max_rss_mem", "max_sys_mem", "max_increase_rss_mem", "max_increase_sys_mem")
_LATENCY_FIELDS = ("first_latency", "second_avg_latency", "first_infer_latency", "second_infer_avg_latency")
_TIME_FIELDS = ("generation_time", "latency", *_LATENCY_FIELDS, "tokenization_time", "detokenization_time")
_SIZE_FIELDS = ("input_size", "infer_count", "output_size")
_CSV_COLUMNS = (
    "iteration",
    "model",
    "framework",
    "device",
    "compile_time",
    *_LOAD_MEMORY_FIELDS,
    "input_size",
    "infer_count",
    "generation_time",
    "output_size",
    "latency",
    "first_latency",
    "second_avg_latency",
    "precision",
    *_MEMORY_FIELDS,
    "prompt_idx",
    "chat_idx",
    "first_infer_latency",
    "second_infer_avg_latency",
    "num_beams",
    "batch_size",
    "tokenization_time",
    "detokenization_time",
    "result_md5",
    "start",
    "end",
)
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "avg": statistics.fmean,
    "mini": min,
    "median": lambda values: float(statistics.median(values)),
}
_LEGEND = (
    "Times are in ms unless a heading names another unit.",
    "iteration 0 warms up. The avg and mini and median rows leave it out.",
    "input_size and output_size count tokens over the batch. In a chat input_size is what the turn added.",
    "infer_count is the length of the longest output.",
    "latency is the whole call over the tokens of one sequence.",
    "1st_latency ends at the first token. In a chat it and 1st_infer_latency are divided by input_size.",
    "2nd_avg_latency is how long each sequence waited for each later token.",
    "In embedding and reranking the latencies are those of one whole call.",
    "The two infer latencies leave out scheduling and sampling.",
    "pretrain_time is how long the model took to load and compile.",
    "The rss columns are of the measuring process and need -mc. The sys columns are not measured.",
    "result_md5 hashes each output text. In a chat it hashes the templated conversation so far.",
)
_DECIMALS = 5
_NOT_ALLOWED_IN_FILE_NAMES = re.compile(r'[\\/:*?"<>|]')


def csv_report(lines: Sequence[Line]) -> str:
    """Return the CSV report: a row for each line, then the summaries of each prompt, then the legend."""
    first_line = lines[0]
    is_chat = first_line.figures.chat_idx is not None
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_csv_heading(field, is_chat=is_chat) for field in _CSV_COLUMNS)

    rows = [line.figures.model_dump() for line in lines]
    rows += _summary_rows(lines)
    for row in rows:
        values = row | first_line.blanks
        writer.writerow(_csv_cell(field, values.get(field)) for field in _CSV_COLUMNS)

    empty_cells = [""] * (len(_CSV_COLUMNS) - 1)
    for note in ("", f"Measured by ovbench for the task {first_line.task}.", *_LEGEND):
        writer.writerow([note, *empty_cells])
    return text.getvalue()


def _csv_heading(field: str, *, is_chat: bool) -> str:
    heading = column_name(field)
    if is_chat and heading.startswith("1st"):
        return heading.replace("(ms)", "(ms/token)")
    return heading


def _csv_cell(field: str, value: object) -> object:
    if value is None:
        return "NA" if field in _LATENCY_FIELDS else ""
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, str):
        return as_cell_text(value)
    if isinstance(value, float):
        return round(value, _DECIMALS)
    return value


def _summary_rows(lines: Sequence[Line]) -> Iterator[dict[str, Any]]:
    """Yield the avg, mini and median rows of each prompt or turn of a chat. They leave out the warm-up."""
    lines_by_prompt: dict[tuple[int, int], list[Line]] = defaultdict(list)
    for line in lines:
        figures = line.figures
        if figures.iteration > 0:
            lines_by_prompt[figures.chat_idx or 0, figures.prompt_idx].append(line)
    for prompt in sorted(lines_by_prompt):
        prompt_lines = lines_by_prompt[prompt]
        for name, summarize in _SUMMARIES.items():
            # As in llm_bench, the other cells are those of the first iteration.
            row = prompt_lines[0].figures.model_dump(
                exclude={"start", "end", "compile_time", *_LOAD_MEMORY_FIELDS}
            )
            row["iteration"] = name
            for field in (*_SIZE_FIELDS, *_TIME_FIELDS):
                if values := field_values(prompt_lines, field):
                    row[field] = summarize(values)
            yield row


def json_report(lines: Sequence[Line]) -> str:
    """Return the JSON report: the settings, the loading, a result for each line, and the averages."""
    first = lines[0].figures
    metadata = first.model_dump(include={*Heading.model_fields, "num_beams", "batch_size"})
    perfdata: dict[str, Any] = {
        "compile_time": first.compile_time,
        "results": [_json_result(line) for line in lines],
    }
    # llm_bench leaves these empty, and with -mc adds the same keys without the unit.
    for field in _LOAD_MEMORY_FIELDS:
        perfdata[f"{field}(MiB)"] = ""
    if first.compile_max_rss_mem:
        perfdata |= _json_memory(lines[0], _LOAD_MEMORY_FIELDS, peak_prefix="compile_max_")
    if len(lines) > 1:
        perfdata["results_averaged"] = _json_averages(lines)
    return json.dumps({"metadata": metadata, "perfdata": perfdata}, indent=4)


def _json_result(line: Line) -> dict[str, Any]:
    figures = line.figures
    result: dict[str, Any] = {"iteration": figures.iteration}
    for field in (*_SIZE_FIELDS, *_TIME_FIELDS):
        result[field] = "" if field in line.blanks else _json_number(getattr(figures, field))
    result["prompt_idx"] = figures.prompt_idx
    result["chat_idx"] = "" if figures.chat_idx is None else figures.chat_idx
    result["result_md5"] = figures.result_md5
    result["start"] = figures.start
    result["end"] = figures.end
    if figures.max_rss_mem:
        result |= _json_memory(line, _MEMORY_FIELDS, peak_prefix="max_")
    return result | _json_throughput([line])


def _json_averages(lines: Sequence[Line]) -> dict[str, float]:
    """Average the times over all prompts. The warm-ups count only where there is nothing else."""
    measured_lines = [line for line in lines if line.figures.iteration > 0]
    averaged_lines = measured_lines or lines
    averages = {}
    for field in _TIME_FIELDS:
        if field not in lines[0].blanks:
            averages[field] = _json_number(field_mean(averaged_lines, field))
    return averages | _json_throughput(averaged_lines)


def _json_memory(line: Line, fields: Sequence[str], peak_prefix: str) -> dict[str, float]:
    """Return these memory fields, and the peak as a percentage of the host's memory.

    `peak_prefix` starts the names of the peak and of its percentage: "max_" or "compile_max_". ovbench does
    not measure the "sys" fields, which are the whole system's memory, so they are written as missing.
    """
    memory = {field: _json_number(getattr(line.figures, field, None)) for field in fields}
    peak_mb = getattr(line.figures, f"{peak_prefix}rss_mem")
    percentage = 100 * peak_mb / line.host_memory_mb if line.host_memory_mb else None
    memory[f"{peak_prefix}share_rss_mem"] = _json_number(percentage)
    memory[f"{peak_prefix}share_sys_mem"] = MISSING_NUMBER
    return memory


def _json_throughput(lines: Sequence[Line]) -> dict[str, float]:
    rate = mean_throughput(lines)
    return {"second_token_throughput": _json_number(rate)} if rate else {}


def _json_number(value: float | None) -> float:
    return MISSING_NUMBER if value is None else round(value, _DECIMALS)


def text_files(lines: Sequence[Line]) -> Iterator[tuple[str, str]]:
    """Yield the name and the content of a file for each input and each output.

    A name can come again, and its later content replaces the earlier. So a chat's last turn is what stays.
    """
    for line in lines:
        figures = line.figures
        model = _model_in_file_name(figures)
        process = f"pid{os.getpid()}"
        iteration = f"_iter{figures.iteration}" if figures.iteration else ""
        turns = line.workload.prompt.turns
        if figures.chat_idx is not None:
            stem = f"{model}_c{figures.chat_idx}"
            messages = [message.model_dump(include={"role", "content"}) for message in line.messages]
            yield f"{stem}_{process}_input.json", _readable_json(turns)
            yield f"{stem}{iteration}_{process}_output.json", _readable_json(messages)
            continue
        for index, text in enumerate(line.texts):
            stem = f"{model}_p{figures.prompt_idx}"
            if figures.batch_size > 1:
                stem += f"_bs{index}"
            yield f"{stem}_{process}_input.txt", turns[0]
            yield f"{stem}{iteration}_{process}_output.txt", text


def _readable_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=4)


def _model_in_file_name(figures: Iteration) -> str:
    name = "_".join(part for part in (figures.model, figures.precision) if part)
    return _NOT_ALLOWED_IN_FILE_NAMES.sub("_", name)
