"""Read llm_bench's console log, also where only a part of it was pasted, or a CI job stored it.

A process first prints its settings and its load time. Then it prints several lines for each iteration, with a
prefix such as [warm-up][P0] or [3][C0][P1]: the iteration, the chat if any, and the prompt or turn. A log may
hold several processes, one after another. It is refused if their lines are mixed.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from ovbench.features.llm_bench.checks import (
    AS_WRITTEN,
    check_count,
    check_times,
    not_generation_error,
    validated_generation,
)
from ovbench.features.llm_bench.formats import LOAD_FIELDS, MD5, PRECISION_FOLDER, Iteration, Run
from ovbench.features.llm_bench.tasks import TASKS, VISION
from ovbench.schema.errors import InputError
from ovbench.schema.model import LANGUAGE_KINDS
from ovbench.schema.text import excerpt
from ovbench.schema.trial import UNKNOWN

_MESSAGE = re.compile(r"\[ ?(?:INFO|WARNING|ERROR) ?\] *(.*)")
_PREFIX = re.compile(r"\[(warm-up|\d{1,9})\](?:\[C(\d+)\])?(?:\[P(\d+)\])? *(.*)")
_FIRST_LINE_OF_FIGURES = ("Input token size:", "Output size:")
# A pattern also matches the text after its number, so that a cut or wrapped line gives no shortened number.
_PROCESS_PATTERNS = {
    "task": r"use_case: (\w+),",
    "model": r"model_Name: (.*\S)",
    "path": r"^Model path=(.+?)(?:, openvino runtime version|$)",
    "framework": r"^(OV|PT) Config=",
    # llm_bench's log names no device, but has this phrase only if the device's name has CPU in it.
    "device": r"avoid to use the (CPU) cores|^Measured by ovbench on (\S+),",
    "num_beams": r"Numbeams: (\d+),",
    "prompts": r"prompt nums: (\d+)",
    "compile_time": r"^(?:Pipeline initialization|From pretrained) time: ([\d.]+)s",
    "compile_max_rss_mem": r"^Max RSS memory on compilation phase: ([\d.]+)MiB",
}
_ITERATION_PATTERNS = {
    "input_size": r"^Input token size: (\d+),",
    "output_size": r"Output size: (\d+),",
    "infer_count": r"Infer count: (\d+),",
    "tokenization_time": r"Tokenization Time: ([\d.]+)ms",
    "generation_time": r"Generation Time: ([\d.]+)s",
    "latency": r"Latency: ([\d.]+) ms/\d*token",
    "batch_size": r"Latency: [\d.]+ ms/(\d+)token",
    "first_latency": r"^First token latency: ([\d.]+) ms",
    "second_avg_latency": r"other tokens latency: ([\d.]+) ms",
    "max_rss_mem": r"^Max rss memory cost: ([\d.]+)MBytes",
    "result_md5": r"^Result MD5: ?\[(.*)\]",
    "start": r"^start: (\S+),",
    # These two are no fields of an Iteration. They only mark that such a line was seen.
    "latencies": r"(other) tokens latency: (?:NA|[\d.]+ ms)",
    "pictures": r"(Multimodal) Embeddings",
}
_MARKERS = ("latencies", "pictures")


class _Key(NamedTuple):
    """What the prefix of a line says: which iteration it is about. Chat and prompt are digits, or None."""

    iteration: int
    chat: str | None
    prompt: str | None


@dataclass
class _LoggedIteration:
    """What the log says of one iteration, from its first line of figures on."""

    place: str
    """Where that line stands, for error messages."""
    first_line: str
    values: dict[str, str] = field(default_factory=dict)
    """The text that each of the _ITERATION_PATTERNS has matched."""


@dataclass(eq=False)
class _Process:
    """What the log says of one process of llm_bench."""

    previous: "_Process | None" = None
    """The process before it in the log."""
    values: dict[str, str] = field(default_factory=dict)
    """The text that each of the _PROCESS_PATTERNS has matched."""
    iterations: dict[_Key, _LoggedIteration] = field(default_factory=dict)
    latest_iterations: dict[tuple[str | None, str | None], int] = field(default_factory=dict)
    """The number of the latest iteration, by chat and prompt."""


def log_runs(text: str, path: Path) -> list[Run] | None:
    """Return the iterations of a log, in a list for each process. Return None if the text is no such log."""
    if not _MESSAGE.search(text):
        return None
    processes = _split_into_processes(text, path)
    check_count(sum(len(process.iterations) for process in processes), path)
    runs = [_read_run(process, path) for process in _without_copies(processes)]
    return [run for run in runs if run]


def _messages(text: str) -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each message. Skip an immediate repeat, as from two log handlers."""
    previous_message = None
    for number, line in enumerate(text.split("\n"), start=1):
        if match := _MESSAGE.search(line):
            message = match[1].rstrip()
            if message != previous_message:
                yield number, message
            previous_message = message


def _search_patterns(patterns: dict[str, str], text: str) -> dict[str, str]:
    """Return the text that each matching pattern captures, by the pattern's name."""
    values = {}
    for name, pattern in patterns.items():
        if match := re.search(pattern, text):
            values[name] = match[match.lastindex or 0]
    return values


def _split_into_processes(text: str, path: Path) -> list[_Process]:
    """Split the log where a process starts. Any other line belongs to the latest process."""
    processes = [_Process()]
    for number, message in _messages(text):
        place = f"{path}, line {number}"
        if prefixed := _PREFIX.match(message):
            count, chat, prompt, rest = prefixed.groups()
            iteration = 0 if count == "warm-up" else int(count)
            _add_iteration_line(processes[-1], _Key(iteration, chat, prompt), rest, place)
        elif values := _search_patterns(_PROCESS_PATTERNS, message):
            # These are all printed before a process's first iteration.
            if "task" in values or processes[-1].iterations:
                processes.append(_Process(previous=processes[-1]))
            _add_process_values(processes[-1], values, place)
    return processes


def _add_process_values(process: _Process, values: dict[str, str], place: str) -> None:
    load_time = process.values.get("compile_time")
    new_load_time = values.get("compile_time")
    if load_time and new_load_time and new_load_time != load_time:
        raise _mixed_runs_error(place, "a second model is loaded before the first has run")
    process.values |= values


def _add_iteration_line(process: _Process, key: _Key, text: str, place: str) -> None:
    """Add what one line says to the iteration that its prefix names. `text` is the rest of the line."""
    # A prompt or a generated text could match one of the patterns by chance.
    if text.startswith(("Generated:", "Input text:")):
        return
    if key.prompt and text.startswith(_FIRST_LINE_OF_FIGURES):
        _begin_iteration(process, key, text, place)
    # A chat has one "start:" line for all its turns, which is taken for that of its first.
    if not key.prompt and text.startswith("start:"):
        key = key._replace(prompt="0")
    values = _search_patterns(_ITERATION_PATTERNS, text)
    if key in process.iterations:
        process.iterations[key].values |= values
    elif "latencies" in values and process.previous and key in process.previous.iterations:
        raise _mixed_runs_error(place, f"iteration {key.iteration} goes on after another run has started")


def _begin_iteration(process: _Process, key: _Key, first_line: str, place: str) -> None:
    """Add an iteration to the process, unless its first line only stands in the log again."""
    if key in process.iterations:
        if process.iterations[key].first_line != first_line:
            raise _mixed_runs_error(place, f"iteration {key.iteration} comes again with other figures")
        return
    latest = process.latest_iterations.get((key.chat, key.prompt))
    if latest is not None and key.iteration < latest:
        raise _mixed_runs_error(place, f"iteration {key.iteration} comes after iteration {latest}")
    if latest is None and process.previous:
        _check_first_of_prompt(process, process.previous, key, place)
    process.latest_iterations[key.chat, key.prompt] = key.iteration
    process.iterations[key] = _LoggedIteration(place, first_line)


def _check_first_of_prompt(process: _Process, previous: _Process, key: _Key, place: str) -> None:
    """Refuse a prompt's first iteration in this process if it may belong to the previous process."""
    if "task" in previous.values and "task" not in process.values:
        raise _mixed_runs_error(place, "these iterations are parted from the start of their run")
    if previous.latest_iterations.get((key.chat, key.prompt)) == key.iteration - 1:
        raise _mixed_runs_error(
            place, f"iteration {key.iteration} of one run comes after the start of another"
        )
    has_all_prompts = process.values.get("prompts") == str(len(process.latest_iterations))
    previous_only_started = "task" in previous.values and not previous.iterations
    if has_all_prompts and key.chat is None and previous_only_started:
        raise _mixed_runs_error(
            place, "one run has no iterations, and the next has more prompts than it states"
        )


def _mixed_runs_error(place: str, cause: str) -> InputError:
    return InputError(
        f"{place}: {cause}, so the lines of several runs are mixed, and which belongs to "
        "which cannot be told.",
        "Give each run's whole log, one after another, or its CSV or JSON report.",
    )


def _without_copies(processes: list[_Process]) -> list[_Process]:
    """Leave out each process that repeats another or a part of it, as in a log that was pasted twice."""
    original_by_line: dict[tuple[_Key, str], _Process] = {}
    copies = set()
    # The process with the most values comes first, so that an excerpt is the copy and not the original.
    for process in sorted(processes, key=_count_values, reverse=True):
        lines = [(key, logged.first_line) for key, logged in process.iterations.items()]
        original = original_by_line.get(lines[0]) if lines else None
        if original and _is_part_of(process, original):
            copies.add(process)
            continue
        for line in lines:
            original_by_line.setdefault(line, process)
    return [process for process in processes if process not in copies]


def _count_values(process: _Process) -> int:
    return len(process.values) + sum(len(logged.values) for logged in process.iterations.values())


def _is_part_of(part: _Process, whole: _Process) -> bool:
    """Tell whether `whole` has every value that `part` has."""
    for key, logged in part.iterations.items():
        if key not in whole.iterations:
            return False
        if not logged.values.items() <= whole.iterations[key].values.items():
            return False
    return part.values.items() <= whole.values.items()


def _read_run(process: _Process, path: Path) -> Run:
    """Turn the iterations of a process into the lines that its report would have."""
    task = process.values.get("task", "text_gen")
    if task not in TASKS or TASKS[task].kind not in LANGUAGE_KINDS:
        raise not_generation_error(f"{path} holds a run of {excerpt(task)}")
    settings = _settings(process)
    load_figures = {name: text for name, text in process.values.items() if name in LOAD_FIELDS}
    run: Run = []
    for count, (key, logged) in enumerate(process.iterations.items(), start=1):
        is_last = count == len(process.iterations)
        # A lone iteration without an output size is of another task, and is refused as such below.
        is_generation = bool(run) or "output_size" in logged.values
        if is_last and is_generation and "latencies" not in logged.values:
            break  # The log was cut off here.
        process_values = settings if run else settings | load_figures
        run.append(_read_iteration(key, logged, process_values, task))
    return run


def _settings(process: _Process) -> dict[str, object]:
    """Return the fields that all iterations of a process share. An iteration may state another batch size."""
    return {
        "model": process.values.get("model", UNKNOWN),
        "device": process.values.get("device", UNKNOWN),
        "framework": process.values.get("framework", "").lower(),
        "precision": _precision(process.values.get("path", "")),
        "num_beams": process.values.get("num_beams", 1),
        "batch_size": 1,
    }


def _precision(model_path: str) -> str:
    """Return the last folder on the path that names a precision, such as FP16, or else an empty text."""
    for folder in reversed(PureWindowsPath(model_path).parts):
        if PRECISION_FOLDER.fullmatch(folder):
            return folder
    return ""


def _read_iteration(
    key: _Key, logged: _LoggedIteration, process_values: dict[str, object], task: str
) -> Iteration:
    figures = {name: text for name, text in logged.values.items() if name not in _MARKERS}
    values: dict[str, object] = {
        **process_values,
        **figures,
        "iteration": key.iteration,
        "chat_idx": key.chat,
        "prompt_idx": key.prompt,
        "result_md5": MD5.findall(logged.values.get("result_md5", "")),
        "has_vision": task == VISION or "pictures" in logged.values,
    }
    line = validated_generation(values, logged.place)
    # `latency` is needed because the batch size is read from its unit.
    if "latencies" not in logged.values or (line.output_size and line.latency is None):
        raise InputError(
            f"{logged.place}: this iteration lacks a latency.", "Give whole lines, and wrap none."
        )
    check_times(line, logged.place, AS_WRITTEN, time_decimals=2, latency_decimals=4)
    return line
