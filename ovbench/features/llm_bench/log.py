"""Reading llm_bench's console log, also as a part of it was pasted or a CI job stored it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from ovbench.features.llm_bench.files import MD5, check_times, generation_of
from ovbench.features.llm_bench.formats import (
    AS_WRITTEN,
    PRECISION_FOLDER,
    Run,
    check_count,
    no_generation,
)
from ovbench.features.llm_bench.tasks import TASKS, VISION
from ovbench.schema.errors import InputError
from ovbench.schema.model import LANGUAGE_KINDS
from ovbench.schema.text import excerpt
from ovbench.schema.trial import UNKNOWN

_MESSAGE = re.compile(r"\[ ?(?:INFO|WARNING|ERROR) ?\] *(.*)")
_PREFIX = re.compile(r"\[(warm-up|\d{1,9})\](?:\[C(\d+)\])?(?:\[P(\d+)\])? *(.*)")
_FIGURES = ("Input token size:", "Output size:")
# Each pattern takes what follows its number, so that a line that was cut or wrapped gives no wrong one.
_OF_A_PROCESS = {
    "task": r"use_case: (\w+),",
    "model": r"model_Name: (.*\S)",
    "path": r"^Model path=(.+?)(?:, openvino runtime version|$)",
    "framework": r"^(OV|PT) Config=",
    # Its log names no device, but says this only if the device's name has CPU in it.
    "device": r"avoid to use the (CPU) cores|^Measured by ovbench on (\S+),",
    "num_beams": r"Numbeams: (\d+),",
    "prompts": r"prompt nums: (\d+)",
    "compile_time": r"^(?:Pipeline initialization|From pretrained) time: ([\d.]+)s",
    "compile_max_rss_mem": r"^Max RSS memory on compilation phase: ([\d.]+)MiB",
}
_OF_AN_ITERATION = {
    "input_size": r"^Input token size: (\d+),",
    "output_size": r"Output size: (\d+),",
    "infer_count": r"Infer count: (\d+),",
    "tokenization_time": r"Tokenization Time: ([\d.]+)ms",
    "generation_time": r"Generation Time: ([\d.]+)s",
    "latency": r"Latency: ([\d.]+) ms/\d*token",
    "batch_size": r"Latency: [\d.]+ ms/(\d+)token",
    "first_latency": r"^First token latency: ([\d.]+) ms",
    "second_avg_latency": r"other tokens latency: ([\d.]+) ms",
    "latencies": r"(other) tokens latency: (?:NA|[\d.]+ ms)",
    "pictures": r"(Multimodal) Embeddings",
    "max_rss_mem": r"^Max rss memory cost: ([\d.]+)MBytes",
    "result_md5": r"^Result MD5: ?\[(.*)\]",
    "start": r"^start: (\S+),",
}


_Key = tuple[int, str | None, str | None]
"""An iteration's number, its chat and its prompt."""


@dataclass
class _Logged:
    """One iteration, from the line of its figures on."""

    place: str
    figures: str
    said: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class _Process:
    earlier: "_Process | None" = None
    """The one before it in the log."""
    stated: dict[str, str] = field(default_factory=dict)
    iterations: dict[_Key, _Logged] = field(default_factory=dict)
    reached: dict[tuple[str | None, str | None], int] = field(default_factory=dict)
    """The latest iteration of each chat and prompt."""


def log_runs(text: str, path: Path) -> list[Run] | None:
    """None if the text has no line of such a log."""
    if not _MESSAGE.search(text):
        return None
    processes = _processes(text, path)
    check_count(sum(len(process.iterations) for process in processes), path)
    return [run for process in _without_copies(processes) if (run := _run(process, path))]


def _messages(text: str) -> Iterator[tuple[int, str]]:
    """Yield each message with its line, and only once where two log handlers have each written it."""
    previous = None
    for number, line in enumerate(text.split("\n"), start=1):
        if found := _MESSAGE.search(line):
            message = found[1].rstrip()
            if message != previous:
                yield number, message
            previous = message


def _processes(text: str, path: Path) -> list[_Process]:
    """Split the log where a process starts. Only their order tells whose the other lines are."""
    processes = [_Process()]
    for number, message in _messages(text):
        place = f"{path}, line {number}"
        if prefixed := _PREFIX.match(message):
            iteration = 0 if prefixed[1] == "warm-up" else int(prefixed[1])
            key = (iteration, prefixed[2], prefixed[3])
            _add_to_iteration(processes[-1], key, prefixed[4], place)
        elif stated := _found(_OF_A_PROCESS, message):
            # These are all printed before a process's first iteration.
            if "task" in stated or processes[-1].iterations:
                processes.append(_Process(earlier=processes[-1]))
            _add_to_start(processes[-1], stated, place)
    return processes


def _add_to_start(process: _Process, stated: dict[str, str], place: str) -> None:
    load_time = process.stated.get("compile_time")
    if load_time and stated.get("compile_time", load_time) != load_time:
        raise _mixed(place, "a second model is loaded before the first has run")
    process.stated |= stated


def _add_to_iteration(process: _Process, key: _Key, text: str, place: str) -> None:
    iteration, chat, prompt = key
    # A model's text may look like anything.
    if text.startswith(("Generated:", "Input text:")):
        return
    if text.startswith(_FIGURES) and prompt:
        _begin_iteration(process, key, text, place)
    # A chat has one start, which is that of its first turn.
    if not prompt and text.startswith("start:"):
        key = (iteration, chat, "0")
    said = _found(_OF_AN_ITERATION, text)
    if key in process.iterations:
        process.iterations[key].said |= said
    elif "latencies" in said and process.earlier and key in process.earlier.iterations:
        raise _mixed(place, f"iteration {iteration} goes on after another run has started")


def _begin_iteration(process: _Process, key: _Key, figures: str, place: str) -> None:
    """Add an iteration, unless its line only stands in the log again."""
    iteration, chat, prompt = key
    if key in process.iterations:
        if process.iterations[key].figures != figures:
            raise _mixed(place, f"iteration {iteration} comes again with other figures")
        return
    reached = process.reached.get((chat, prompt))
    if reached is not None and iteration < reached:
        raise _mixed(place, f"iteration {iteration} comes after iteration {reached}")
    if reached is None and process.earlier:
        _check_first_of_prompt(process, process.earlier, key, place)
    process.reached[chat, prompt] = iteration
    process.iterations[key] = _Logged(place, figures)


def _check_first_of_prompt(process: _Process, earlier: _Process, key: _Key, place: str) -> None:
    """Refuse a prompt's first iteration in this process if it may belong to the earlier one."""
    iteration, chat, prompt = key
    if "task" in earlier.stated and "task" not in process.stated:
        raise _mixed(place, "these iterations are parted from the start of their run")
    if earlier.reached.get((chat, prompt)) == iteration - 1:
        raise _mixed(place, f"iteration {iteration} of one run comes after the start of another")
    has_all_prompts = process.stated.get("prompts") == str(len(process.reached))
    if has_all_prompts and chat is None and "task" in earlier.stated and not earlier.iterations:
        raise _mixed(place, "one run has no iterations, and the next has more prompts than it states")


def _mixed(place: str, cause: str) -> InputError:
    return InputError(
        f"{place}: {cause}, so the lines of several runs are mixed, and which belongs to "
        "which cannot be told.",
        "Give each run's whole log, one after another, or its CSV or JSON report.",
    )


def _without_copies(processes: list[_Process]) -> list[_Process]:
    """Leave out each process that repeats another or a part of it, as in a log that was pasted twice."""
    holders: dict[tuple[_Key, str], _Process] = {}
    copies = set()
    for process in sorted(processes, key=_facts, reverse=True):
        lines = [(key, logged.figures) for key, logged in process.iterations.items()]
        holder = holders.get(lines[0]) if lines else None
        if holder and _is_part_of(process, holder):
            copies.add(process)
            continue
        for line in lines:
            holders.setdefault(line, process)
    return [process for process in processes if process not in copies]


def _facts(process: _Process) -> int:
    return len(process.stated) + sum(len(logged.said) for logged in process.iterations.values())


def _is_part_of(part: _Process, whole: _Process) -> bool:
    for key, logged in part.iterations.items():
        if key not in whole.iterations or not logged.said.items() <= whole.iterations[key].said.items():
            return False
    return part.stated.items() <= whole.stated.items()


def _found(patterns: dict[str, str], text: str) -> dict[str, str]:
    matches = {name: re.search(pattern, text) for name, pattern in patterns.items()}
    return {name: match[match.lastindex or 0] for name, match in matches.items() if match}


def _run(process: _Process, path: Path) -> Run:
    stated, task = process.stated, process.stated.get("task", "text_gen")
    if task not in TASKS or TASKS[task].kind not in LANGUAGE_KINDS:
        raise no_generation(f"{path} holds a run of {excerpt(task)}")
    precisions = filter(PRECISION_FOLDER.fullmatch, reversed(PureWindowsPath(stated.get("path", "")).parts))
    shared: dict[str, object] = {
        **{key: stated.get(key, UNKNOWN) for key in ("model", "device")},
        "framework": stated.get("framework", "").lower(),
        "precision": next(precisions, ""),
        "num_beams": stated.get("num_beams", 1),
        "batch_size": 1,
    }
    loading: dict[str, object] = {
        key: stated[key] for key in ("compile_time", "compile_max_rss_mem") if key in stated
    }
    run: Run = []
    for count, ((iteration, chat, prompt), logged) in enumerate(process.iterations.items(), start=1):
        said = logged.said
        place = logged.place
        if "latencies" not in said and count == len(process.iterations) and (run or "output_size" in said):
            break  # The log was cut off here.
        values: dict[str, object] = {
            **shared,
            **({} if run else loading),
            **{key: value for key, value in said.items() if key not in ("latencies", "pictures")},
            "iteration": iteration,
            "chat_idx": chat,
            "prompt_idx": prompt,
            "result_md5": MD5.findall(said.get("result_md5", "")),
            "has_vision": task == VISION or "pictures" in said,
        }
        run.append(line := generation_of(values, place))
        # The batch is read from the unit of `latency`.
        if "latencies" not in said or (line.output_size and line.latency is None):
            raise InputError(f"{place}: this iteration lacks a latency.", "Give whole lines, and wrap none.")
        check_times(line, place, AS_WRITTEN, ("00", "0000"))
    return run
