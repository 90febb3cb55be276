"""Word the lines of a result as llm_bench's console log, which users' scripts parse.

A `Line` is one generation, or one turn of a chat. Its `figures` have llm_bench's field names, and its
`blanks` are the fields that its task leaves empty. Iteration 0 is the warm-up.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ovbench.features.llm_bench.averages import field_mean, mean_throughput
from ovbench.features.llm_bench.iterations import Line
from ovbench.features.llm_bench.tasks import TASKS
from ovbench.schema.text import excerpt

_LONGEST_PROMPT_SHOWN = 1024


def log_lines(lines: Sequence[Line]) -> list[str]:
    """Return the whole log: the process, then each iteration, then the averages."""
    if not lines:
        return []
    messages = list(_process_messages(lines[0]))
    for line in lines:
        prefix = _prefix(line)
        messages += [f"{prefix} {message}" for message in _iteration_messages(line)]
    messages += _average_messages(lines)
    return [f"[ INFO ] {message}" for message in messages]


def _process_messages(first_line: Line) -> Iterator[str]:
    figures = first_line.figures
    yield (
        f"Measured by ovbench on {figures.device}, use_case: {first_line.task}, "
        f"Numbeams: {figures.num_beams}, model_Name: {figures.model}"
    )
    yield f"Pipeline initialization time: {figures.compile_time:.2f}s"


def _prefix(line: Line) -> str:
    """Return the prefix of a line's messages, such as [warm-up][P0], or [3][C0][P1] for a turn of a chat."""
    figures = line.figures
    iteration = figures.iteration or "warm-up"
    chat = "" if figures.chat_idx is None else f"[C{figures.chat_idx}]"
    return f"[{iteration}]{chat}[P{figures.prompt_idx}]"


def _iteration_messages(line: Line) -> Iterator[str]:
    """Yield the messages about one line. Only those of a warm-up show the input and output text."""
    figures = line.figures
    is_warm_up = figures.iteration == 0
    turns = line.workload.prompt.turns
    if is_warm_up and turns[0]:
        turn_index = 0 if figures.chat_idx is None else figures.prompt_idx
        yield f"Input text: {excerpt(turns[turn_index], _LONGEST_PROMPT_SHOWN)}"
    yield _sizes_and_times_message(line)

    first_unit = _first_latency_unit(line)
    step = TASKS[line.task].step
    input_length = "" if "input_size" in line.blanks else figures.input_size // figures.batch_size
    yield (
        f"First {step} latency: {_with_unit(figures.first_latency, first_unit)}, "
        f"other {step}s latency: {_with_unit(figures.second_avg_latency, _latency_unit(line))}, "
        f"len of input tokens: {input_length} * {figures.batch_size}"
    )
    yield (
        f"First infer latency: {_with_unit(figures.first_infer_latency, first_unit)}, "
        f"other infers latency: {_with_unit(figures.second_infer_avg_latency, ' ms/infer')}, "
        f"inference count: {line.steps}"
    )
    if figures.max_rss_mem:
        yield (
            f"Max rss memory cost: {figures.max_rss_mem:.2f}MBytes, "
            f"rss memory increase: {_with_unit(figures.max_increase_rss_mem, 'MBytes')}, "
        )
    if line.texts:
        yield f"Result MD5:{list(figures.result_md5)}"
    if line.texts and is_warm_up:
        yield f"Generated: {line.texts[0]}"
    yield f"start: {figures.start}, end: {figures.end}"


def _sizes_and_times_message(line: Line) -> str:
    figures = line.figures
    prefill = ""
    # This limit is that of --num_prefill_tokens.
    if line.workload.max_input_tokens:
        prefill = f"Prefill Time: {_with_unit(figures.first_infer_latency, 'ms')}, "
    parts_by_field = {
        "input_size": f"Input token size: {figures.input_size}, ",
        "output_size": f"Output size: {figures.output_size}, ",
        "infer_count": f"Infer count: {figures.infer_count}, ",
        "tokenization_time": f"Tokenization Time: {_with_unit(figures.tokenization_time, 'ms')}, ",
        "detokenization_time": f"Detokenization Time: {_with_unit(figures.detokenization_time, 'ms')}, ",
        "generation_time": f"Generation Time: {figures.generation_time:.2f}s, ",
        "prefill": prefill,
        "latency": f"Latency: {_with_unit(figures.latency, _latency_unit(line), digits=4)}",
    }
    return "".join(part for field, part in parts_by_field.items() if field not in line.blanks)


def _average_messages(lines: Sequence[Line]) -> Iterator[str]:
    """Yield the closing messages, with the averages of each prompt. Warm-ups alone give none."""
    measured_lines = [line for line in lines if line.figures.iteration > 0]
    if not measured_lines:
        return
    yield "<<< Warm-up iteration is excluded. >>>"
    yield f"[Total] Iterations: {len(measured_lines)}"
    lines_by_prompt: dict[str, list[Line]] = defaultdict(list)
    for line in measured_lines:
        lines_by_prompt[line.workload.prompt.id].append(line)
    for prompt_id, prompt_lines in lines_by_prompt.items():
        yield _prompt_average_message(prompt_id, prompt_lines)


def _prompt_average_message(prompt_id: str, lines: Sequence[Line]) -> str:
    """Word the averages of one prompt or chat, whose id is such as P0 or C0."""
    first_line = lines[0]
    name = f"{prompt_id[0]}[{prompt_id[1:]}]"
    step = TASKS[first_line.task].step
    throughput_of = "tokens" if step == "token" else step
    first_latency = _with_unit(field_mean(lines, "first_latency"), _first_latency_unit(first_line))
    second_latency = _with_unit(field_mean(lines, "second_avg_latency"), _latency_unit(first_line))
    throughput = _with_unit(mean_throughput(lines), " tokens/s")
    return (
        f"[Average] {name}{_input_size_phrase(lines)} "
        f"1st {step} latency: {first_latency}, "
        f"2nd {step} latency: {second_latency}, "
        f"2nd {throughput_of} throughput: {throughput}"
    )


def _input_size_phrase(lines: Sequence[Line]) -> str:
    """Word the input size of a prompt. For a chat, give the sum and each turn of its first iteration."""
    if "input_size" in lines[0].blanks:
        return ""
    first = lines[0].figures
    if first.chat_idx is None:
        return f" Input token size: {first.input_size},"
    turn_sizes = [line.figures.input_size for line in lines if line.figures.iteration == first.iteration]
    listed_sizes = ", ".join(map(str, turn_sizes))
    return f" Input token sizes: {sum(turn_sizes)}({listed_sizes}),"


def _latency_unit(line: Line) -> str:
    """Return the unit of a latency, such as " ms/token", or " ms/4tokens" for a batch of 4."""
    item = "token" if TASKS[line.task].step == "token" else "prompt"
    batch_size = line.figures.batch_size
    if batch_size > 1:
        return f" ms/{batch_size}{item}s"
    return f" ms/{item}"


def _first_latency_unit(line: Line) -> str:
    """Return the unit of the first token's latency, which only in a chat is divided by the input tokens."""
    return " ms" if line.figures.chat_idx is None else _latency_unit(line)


def _with_unit(value: float | None, unit: str, digits: int = 2) -> str:
    return "NA" if value is None else f"{value:.{digits}f}{unit}"
