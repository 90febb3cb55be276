"""The lines of llm_bench's log that scripts search for figures. Their wording is an interface."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ovbench.report.llm_bench.files import mean_of, mean_throughput
from ovbench.report.llm_bench.iterations import Line
from ovbench.schema.llm_bench import Iteration
from ovbench.schema.text import excerpt

_PROMPT_CHARS = 1024


def log_lines(lines: Sequence[Line]) -> list[str]:
    texts = [f"Pipeline initialization time: {line.figures.compile_time:.2f}s" for line in lines[:1]]
    texts += [f"{_prefix(line.figures)} {text}" for line in lines for text in _about_iteration(line)]
    return [f"[ INFO ] {text}" for text in (*texts, *_averages(lines))]


def _prefix(one: Iteration) -> str:
    chat = "" if one.chat_idx is None else f"[C{one.chat_idx}]"
    return f"[{one.iteration or 'warm-up'}]{chat}[P{one.prompt_idx}]"


def _units(one: Iteration) -> tuple[str, str]:
    """Of the first token and of the others."""
    per_token = f" ms/{one.batch_size}tokens" if one.batch_size > 1 else " ms/token"
    return " ms" if one.chat_idx is None else per_token, per_token


def _shown(value: float | None, unit: str, digits: int = 2) -> str:
    return "NA" if value is None else f"{value:.{digits}f}{unit}"


def _about_iteration(line: Line) -> Iterator[str]:
    one = line.figures
    first, later = _units(one)
    turns, prefill = line.workload.prompt.turns, _shown(one.first_infer_latency, "ms")
    if one.iteration == 0:
        yield f"Input text: {excerpt(turns[0 if one.chat_idx is None else one.prompt_idx], _PROMPT_CHARS)}"
    yield (
        f"Input token size: {one.input_size}, Output size: {one.output_size}, "
        f"Infer count: {one.infer_count}, Tokenization Time: {_shown(one.tokenization_time, 'ms')}, "
        f"Detokenization Time: {_shown(one.detokenization_time, 'ms')}, "
        f"Generation Time: {one.generation_time:.2f}s, "
        + (f"Prefill Time: {prefill}, " if line.workload.max_input_tokens else "")
        + f"Latency: {_shown(one.latency, later, 4)}"
    )
    yield (
        f"First token latency: {_shown(one.first_latency, first)}, "
        f"other tokens latency: {_shown(one.second_avg_latency, later)}, "
        f"len of input tokens: {one.input_size // one.batch_size} * {one.batch_size}"
    )
    yield (
        f"First infer latency: {_shown(one.first_infer_latency, first)}, "
        f"other infers latency: {_shown(one.second_infer_avg_latency, ' ms/infer')}, "
        f"inference count: {len(line.generation.step_times_ms)}"
    )
    if one.max_rss_mem:
        yield (
            f"Max rss memory cost: {one.max_rss_mem:.2f}MBytes, "
            f"rss memory increase: {_shown(one.max_increase_rss_mem, 'MBytes')}, "
        )
    yield f"Result MD5:{list(one.result_md5)}"
    if one.iteration == 0:
        yield f"Generated: {line.generation.outputs[0].text}"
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
        first, later = _units(one)
        size = f"size: {one.input_size}"
        if one.chat_idx is not None:
            turns = [line.figures.input_size for line in own if line.figures.iteration == one.iteration]
            size = f"sizes: {sum(turns)}({', '.join(map(str, turns))})"
        yield (
            f"[Average] {name[0]}[{name[1:]}] Input token {size}, "
            f"1st token latency: {_shown(mean_of(own, 'first_latency'), first)}, "
            f"2nd token latency: {_shown(mean_of(own, 'second_avg_latency'), later)}, "
            f"2nd tokens throughput: {_shown(mean_throughput(own), ' tokens/s')}"
        )
