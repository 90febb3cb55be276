"""What llm_bench writes: its log, and the files of -r, -rj and -od."""

import csv
import io
import json
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ovbench.features.llm_bench.formats import Iteration, column_name
from ovbench.features.llm_bench.iterations import Heading, Line
from ovbench.features.llm_bench.tasks import TASKS
from ovbench.schema.text import as_cell_text, excerpt

_LOAD_MEMORY = (
    *("initial_sys_mem", "initial_rss_mem", "compile_max_rss_mem", "compile_max_sys_mem"),
    *("compile_max_increase_rss_mem", "compile_max_increase_sys_mem"),
)
_MEMORY = ("max_rss_mem", "max_sys_mem", "max_increase_rss_mem", "max_increase_sys_mem")
_LATENCIES = ("first_latency", "second_avg_latency", "first_infer_latency", "second_infer_avg_latency")
_TIMES = ("generation_time", "latency", *_LATENCIES, "tokenization_time", "detokenization_time")
_SIZES = ("input_size", "infer_count", "output_size")
_CSV_ORDER = (
    *("iteration", "model", "framework", "device", "compile_time", *_LOAD_MEMORY),
    *("input_size", "infer_count", "generation_time", "output_size", "latency", *_LATENCIES[:2], "precision"),
    *(*_MEMORY, "prompt_idx", "chat_idx", *_LATENCIES[2:], "num_beams", "batch_size"),
    *("tokenization_time", "detokenization_time", "result_md5", "start", "end"),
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
_DIGITS = 5
_MISSING_IN_JSON = -1
_PROMPT_CHARS = 1024


def csv_report(lines: Sequence[Line]) -> str:
    iterations = [line.figures for line in lines]
    rows = [one.model_dump() for one in iterations] + list(_summary_rows(iterations))
    text = io.StringIO()
    writer = csv.writer(text)
    first_unit = "(ms)" if iterations[0].chat_idx is None else "(ms/token)"
    writer.writerow(re.sub(r"(^1st.*)\(ms\)", rf"\1{first_unit}", column_name(field)) for field in _CSV_ORDER)
    writer.writerows(
        [_cell(field, (row | lines[0].blanks).get(field)) for field in _CSV_ORDER] for row in rows
    )
    legend = ("", f"Measured by ovbench for the task {lines[0].task}.", *_LEGEND)
    writer.writerows([note, *[""] * (len(_CSV_ORDER) - 1)] for note in legend)
    return text.getvalue()


def json_report(lines: Sequence[Line]) -> str:
    first = lines[0].figures
    metadata = first.model_dump(include={*Heading.model_fields, "num_beams", "batch_size"})
    perfdata: dict[str, Any] = {
        "compile_time": first.compile_time,
        "results": [_json_result(line) for line in lines],
        # llm_bench leaves these empty, and with -mc adds the same keys without the unit.
        **{f"{key}(MiB)": "" for key in _LOAD_MEMORY},
    }
    if first.compile_max_rss_mem:
        perfdata |= _json_memory(lines[0], _LOAD_MEMORY, "compile_max_")
    if len(lines) > 1:
        measured = [line for line in lines if line.figures.iteration] or lines
        means = {
            field: _json_number(_mean(measured, field)) for field in _TIMES if field not in lines[0].blanks
        }
        perfdata["results_averaged"] = means | _json_throughput(measured)
    return json.dumps({"metadata": metadata, "perfdata": perfdata}, indent=4)


def text_files(lines: Sequence[Line]) -> Iterator[tuple[str, str]]:
    """Names and contents. Of a chat's turns, the last one's files replace those before."""
    for line in lines:
        one, process = line.figures, f"pid{os.getpid()}"
        model = re.sub(r'[\\/:*?"<>|]', "_", "_".join(filter(None, [one.model, one.precision])))
        number = f"_iter{one.iteration}" if one.iteration else ""
        if one.chat_idx is not None:
            stem, messages = f"{model}_c{one.chat_idx}", [message.model_dump() for message in line.messages]
            for name, value in (
                (f"_{process}_input", line.workload.prompt.turns),
                (f"{number}_{process}_output", messages),
            ):
                yield f"{stem}{name}.json", json.dumps(value, ensure_ascii=False, indent=4)
            continue
        for index, text in enumerate(line.texts):
            stem = f"{model}_p{one.prompt_idx}" + (f"_bs{index}" if one.batch_size > 1 else "")
            yield f"{stem}_{process}_input.txt", line.workload.prompt.turns[0]
            yield f"{stem}{number}_{process}_output.txt", text


def log_lines(lines: Sequence[Line]) -> list[str]:
    texts = [text for line in lines[:1] for text in _about_process(line)]
    for line in lines:
        one = line.figures
        chat = "" if one.chat_idx is None else f"[C{one.chat_idx}]"
        prefix = f"[{one.iteration or 'warm-up'}]{chat}[P{one.prompt_idx}]"
        texts += [f"{prefix} {text}" for text in _about_iteration(line)]
    return [f"[ INFO ] {text}" for text in (*texts, *_averages(lines))]


def _mean_throughput(lines: Sequence[Line]) -> float | None:
    """The rate of the mean time, as llm_bench has it."""
    rates = [line.total_tok_s for line in lines if line.total_tok_s]
    return statistics.harmonic_mean(rates) if rates else None


def _mean(lines: Sequence[Line], field: str) -> float | None:
    values = _known([line.figures for line in lines], field)
    return statistics.fmean(values) if values else None


def _known(iterations: Sequence[Iteration], field: str) -> list[float]:
    return [value for one in iterations if (value := getattr(one, field)) is not None]


def _summary_rows(iterations: Sequence[Iteration]) -> Iterator[dict[str, Any]]:
    by_prompt: dict[tuple[int, int], list[Iteration]] = defaultdict(list)
    for one in iterations:
        if one.iteration:
            by_prompt[one.chat_idx or 0, one.prompt_idx].append(one)
    for _, own in sorted(by_prompt.items()):
        # As in llm_bench, the other cells are those of the first iteration.
        shared = own[0].model_dump(exclude={"start", "end", "compile_time", *_LOAD_MEMORY})
        for name, summarize in _SUMMARIES.items():
            known = {field: values for field in (*_SIZES, *_TIMES) if (values := _known(own, field))}
            yield shared | {"iteration": name} | {field: summarize(values) for field, values in known.items()}


def _cell(field: str, value: object) -> object:
    if value is None:
        return "NA" if field in _LATENCIES else ""
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, str):
        return as_cell_text(value)
    return round(value, _DIGITS) if isinstance(value, float) else value


def _json_number(value: float | None) -> float:
    return _MISSING_IN_JSON if value is None else round(value, _DIGITS)


def _json_result(line: Line) -> dict[str, Any]:
    one = line.figures
    return {
        "iteration": one.iteration,
        **{field: _json_number(getattr(one, field)) for field in (*_SIZES, *_TIMES)},
        **{field: "" for field in line.blanks if field != "result_md5"},
        "prompt_idx": one.prompt_idx,
        "chat_idx": "" if one.chat_idx is None else one.chat_idx,
        "result_md5": one.result_md5,
        "start": one.start,
        "end": one.end,
        **(_json_memory(line, _MEMORY, "max_") if one.max_rss_mem else {}),
        **_json_throughput([line]),
    }


def _json_memory(line: Line, fields: Sequence[str], prefix: str) -> dict[str, float]:
    peak_mb, host_mb = getattr(line.figures, f"{prefix}rss_mem"), line.host_memory_mb
    return {field: _json_number(getattr(line.figures, field, None)) for field in fields} | {
        f"{prefix}share_rss_mem": _json_number(100 * peak_mb / host_mb if host_mb else None),
        f"{prefix}share_sys_mem": _MISSING_IN_JSON,
    }


def _json_throughput(lines: Sequence[Line]) -> dict[str, float]:
    rate = _mean_throughput(lines)
    return {"second_token_throughput": _json_number(rate)} if rate else {}


def _units(line: Line) -> tuple[str, str]:
    """Of the first token and of the others."""
    one, item = line.figures, "token" if TASKS[line.task].step == "token" else "prompt"
    per_item = f" ms/{one.batch_size}{item}s" if one.batch_size > 1 else f" ms/{item}"
    return " ms" if one.chat_idx is None else per_item, per_item


def _shown(value: float | None, unit: str, digits: int = 2) -> str:
    return "NA" if value is None else f"{value:.{digits}f}{unit}"


def _about_process(line: Line) -> Iterator[str]:
    one = line.figures
    yield (
        f"Measured by ovbench on {one.device}, use_case: {line.task}, Numbeams: {one.num_beams}, "
        f"model_Name: {one.model}"
    )
    yield f"Pipeline initialization time: {one.compile_time:.2f}s"


def _about_iteration(line: Line) -> Iterator[str]:
    one = line.figures
    first, later = _units(line)
    turns, prefill = line.workload.prompt.turns, _shown(one.first_infer_latency, "ms")
    if one.iteration == 0 and turns[0]:
        yield f"Input text: {excerpt(turns[0 if one.chat_idx is None else one.prompt_idx], _PROMPT_CHARS)}"
    parts = {
        "input_size": f"Input token size: {one.input_size}, ",
        "output_size": f"Output size: {one.output_size}, ",
        "infer_count": f"Infer count: {one.infer_count}, ",
        "tokenization_time": f"Tokenization Time: {_shown(one.tokenization_time, 'ms')}, ",
        "detokenization_time": f"Detokenization Time: {_shown(one.detokenization_time, 'ms')}, ",
        "generation_time": f"Generation Time: {one.generation_time:.2f}s, ",
        "prefill": f"Prefill Time: {prefill}, " if line.workload.max_input_tokens else "",
        "latency": f"Latency: {_shown(one.latency, later, 4)}",
    }
    yield "".join(part for field, part in parts.items() if field not in line.blanks)
    step, length = TASKS[line.task].step, line.blanks.get("input_size", one.input_size // one.batch_size)
    yield (
        f"First {step} latency: {_shown(one.first_latency, first)}, "
        f"other {step}s latency: {_shown(one.second_avg_latency, later)}, "
        f"len of input tokens: {length} * {one.batch_size}"
    )
    yield (
        f"First infer latency: {_shown(one.first_infer_latency, first)}, "
        f"other infers latency: {_shown(one.second_infer_avg_latency, ' ms/infer')}, "
        f"inference count: {line.steps}"
    )
    if one.max_rss_mem:
        yield (
            f"Max rss memory cost: {one.max_rss_mem:.2f}MBytes, "
            f"rss memory increase: {_shown(one.max_increase_rss_mem, 'MBytes')}, "
        )
    if line.texts:
        yield f"Result MD5:{list(one.result_md5)}"
    if line.texts and one.iteration == 0:
        yield f"Generated: {line.texts[0]}"
    yield f"start: {one.start}, end: {one.end}"


def _averages(lines: Sequence[Line]) -> Iterator[str]:
    measured = [line for line in lines if line.figures.iteration]
    if not measured:
        return
    yield "<<< Warm-up iteration is excluded. >>>"
    yield f"[Total] Iterations: {len(measured)}"
    by_prompt: dict[str, list[Line]] = defaultdict(list)
    for line in measured:
        by_prompt[line.workload.prompt.id].append(line)
    for name, own in by_prompt.items():
        one = own[0].figures
        first, later = _units(own[0])
        size = f"size: {one.input_size}"
        if one.chat_idx is not None:
            turns = [line.figures.input_size for line in own if line.figures.iteration == one.iteration]
            size = f"sizes: {sum(turns)}({', '.join(map(str, turns))})"
        size = "" if "input_size" in own[0].blanks else f" Input token {size},"
        step, rate = TASKS[own[0].task].step, _shown(_mean_throughput(own), " tokens/s")
        yield (
            f"[Average] {name[0]}[{name[1:]}]{size} "
            f"1st {step} latency: {_shown(_mean(own, 'first_latency'), first)}, "
            f"2nd {step} latency: {_shown(_mean(own, 'second_avg_latency'), later)}, "
            f"2nd {'tokens' if step == 'token' else step} throughput: {rate}"
        )
