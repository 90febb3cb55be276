"""Reading llm_bench's console log, also as a part of it was pasted or a CI job stored it."""

import re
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
_PREFIX = re.compile(r"\[(warm-up|\d+)\](?:\[C(\d+)\])?(?:\[P(\d+)\])? *(.*)")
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


@dataclass
class _Process:
    stated: dict[str, str] = field(default_factory=dict)
    iterations: dict[tuple[str | None, ...], tuple[int, dict[str, str]]] = field(default_factory=dict)
    """By iteration, chat and prompt: the line at which it begins, and what is said of it."""


def log_runs(text: str, path: Path) -> list[Run] | None:
    """None if the text has no line of such a log."""
    if not _MESSAGE.search(text):
        return None
    processes = _processes(text)
    check_count(sum(len(one.iterations) for one in processes), path)
    return [run for one in processes if (run := _run(one, path))]


def _processes(text: str) -> list[_Process]:
    processes = [_Process()]
    for number, line in enumerate(text.split("\n"), start=1):
        if not (message := _MESSAGE.search(line)):
            continue
        if not (prefixed := _PREFIX.match(message[1])):
            stated = _found(_OF_A_PROCESS, message[1])
            # These are all printed before a process's first iteration.
            if "task" in stated or (stated and processes[-1].iterations):
                processes.append(_Process())
            processes[-1].stated |= stated
            continue
        key, said = prefixed.groups()[:3], prefixed[4]
        if said.startswith(_FIGURES) and key[2]:
            if key in processes[-1].iterations:
                processes.append(_Process())
            processes[-1].iterations[key] = (number, {})
        own = processes[-1].iterations
        # A model's text may look like anything.
        if key in own and not said.startswith(("Generated:", "Input text:")):
            own[key][1].update(_found(_OF_AN_ITERATION, said))
        # A chat has one start, which is that of its first turn.
        elif not key[2] and (first := own.get((*key[:2], "0"))) and said.startswith("start:"):
            first[1].update(_found(_OF_AN_ITERATION, said))
    return processes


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
    for count, ((iteration, chat, prompt), (number, said)) in enumerate(process.iterations.items(), start=1):
        place = f"{path}, line {number}"
        if "latencies" not in said and count == len(process.iterations) and (run or "output_size" in said):
            break  # The log was cut off here.
        values: dict[str, object] = {
            **shared,
            **({} if run else loading),
            **{key: value for key, value in said.items() if key not in ("latencies", "pictures")},
            "iteration": 0 if iteration == "warm-up" else iteration,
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
