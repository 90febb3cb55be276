"""Our trials as llm_bench's iterations."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.features.llm_bench.formats import Iteration
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.schema.base import Frozen
from ovbench.schema.case import Message, Workload
from ovbench.schema.trial import Generation, Trial

Render = Callable[[Sequence[Message]], str | None]
Turn = tuple[Trial, Generation]
_CHAT, _PROMPT = "C", "P"
_MEMORY_OF_EVERY_ITERATION = (2, 4)


class Heading(Frozen):
    """What every line of a report repeats."""

    model: str
    framework: str
    device: str
    precision: str


@dataclass(frozen=True)
class Line:
    """An iteration, with what the log and the text files need besides."""

    figures: Iteration
    generation: Generation
    workload: Workload
    messages: tuple[Message, ...]
    """Up to and including this answer."""
    total_tok_s: float | None
    host_memory_mb: int | None


def prompt_id(index: int, *, chat: bool) -> str:
    return f"{_CHAT if chat else _PROMPT}{index}"


def report_lines(analysed: Analysed, heading: Heading, memory_mode: int, render: Render) -> list[Line]:
    """In llm_bench's order. `memory_mode` is its -mc."""
    lines: list[Line] = []
    record = analysed.record
    for turns in _iterations(analysed):
        first = turns[0][0]
        workload = record.workloads[first.workload_id]
        with_memory = memory_mode in _MEMORY_OF_EVERY_ITERATION or (memory_mode and first.repeat == 0)
        for (trial, generation), messages, values in _turn_values(workload, turns, render):
            if with_memory and trial.memory:
                values["max_rss_mem"] = trial.memory.peak_rss_mb
                values["max_increase_rss_mem"] = max(trial.memory.peak_rss_mb - trial.memory.rss_before_mb, 0)
            if not lines:
                values.update(_loading(analysed.trials, with_memory=bool(memory_mode)))
            figures = Iteration(**heading.model_dump(), **values)
            total_tok_s = generation_figures(generation)["total_tok_s"]
            memory_mb = record.hosts[trial.host_id].memory_mb
            lines.append(Line(figures, generation, workload, messages, total_tok_s, memory_mb))
    return lines


def _iterations(analysed: Analysed) -> list[list[Turn]]:
    """The turns of each prompt or chat in each iteration."""
    found: dict[tuple[int, int], dict[int, Turn]] = defaultdict(dict)
    position = {key: index for index, key in enumerate(analysed.record.workloads)}
    for trial in analysed.trials:
        # A process that replaces a lost one warms up too, which is no iteration.
        if isinstance(trial.payload, Generation) and (trial.phase == "measured" or trial.repeat == 0):
            found[trial.repeat, position[trial.workload_id]].setdefault(trial.turn, (trial, trial.payload))
    by_prompt = analysed.record.plan and analysed.record.plan.order == "by-prompt"
    return [
        list(found[key].values()) for key in sorted(found, key=lambda key: key[:: -1 if by_prompt else 1])
    ]


def _turn_values(
    workload: Workload, turns: Sequence[Turn], render: Render
) -> Iterator[tuple[Turn, tuple[Message, ...], dict[str, Any]]]:
    chat, index = workload.prompt.id.startswith(_CHAT), int(workload.prompt.id[1:])
    messages, history_tokens = workload.prompt.history, 0
    last_trial, last = turns[-1]
    last_ms = (last.tokenize_ms or 0) + last.e2e_ms + (last.detokenize_ms or 0)
    for trial, generation in turns:
        messages += (
            Message(role="user", content=workload.prompt.turns[trial.turn - 1]),
            Message(role="assistant", content=generation.outputs[0].answer),
        )
        # A template that drops earlier reasoning can make the history shorter than it was.
        added = max(generation.input_tokens - history_tokens, 0)
        history_tokens = generation.input_tokens + generation.outputs[0].token_count
        texts = [render(messages)] if chat else [output.text for output in generation.outputs]
        values = {
            "iteration": trial.repeat,
            "num_beams": workload.beams,
            "batch_size": workload.batch,
            "prompt_idx": trial.turn - 1 if chat else index,
            "chat_idx": index if chat else None,
            "input_size": added * workload.batch,
            **_timing(generation, workload.batch, first_per=(added or 1) if chat else 1),
            "result_md5": [_md5(text) for text in texts if text is not None],
            "start": _local_time(turns[0][0].started_at),
            "end": _local_time(last_trial.started_at, last_ms),
        }
        yield (trial, generation), messages, values


def _timing(generation: Generation, batch: int, first_per: int) -> dict[str, float | None]:
    figures = generation_figures(generation)
    counts = [output.token_count for output in generation.outputs]
    return {
        "output_size": sum(counts),
        "infer_count": max(counts),
        "generation_time": generation.e2e_ms / 1000,
        "latency": generation.e2e_ms * batch / sum(counts) if sum(counts) else None,
        "first_latency": figures["ttft_ms"] and figures["ttft_ms"] / first_per,
        "second_avg_latency": figures["tpot_ms"],
        "first_infer_latency": generation.first_inference_ms and generation.first_inference_ms / first_per,
        "second_infer_avg_latency": generation.later_inference_ms,
        "tokenization_time": generation.tokenize_ms,
        "detokenization_time": generation.detokenize_ms,
    }


def _loading(trials: Sequence[Trial], *, with_memory: bool) -> dict[str, float]:
    process = next(trial.process for trial in trials if trial.process)
    if not (with_memory and (memory := process.memory)):
        return {"compile_time": process.load_s}
    return {
        "compile_time": process.load_s,
        "initial_rss_mem": memory.rss_before_mb,
        "compile_max_rss_mem": memory.peak_rss_mb,
        "compile_max_increase_rss_mem": max(memory.peak_rss_mb - memory.rss_before_mb, 0),
    }


def _md5(text: str) -> str:
    return hashlib.md5(text.encode(errors="replace"), usedforsecurity=False).hexdigest()


def _local_time(stamp: str, later_ms: float = 0) -> str:
    moment = datetime.fromisoformat(stamp) + timedelta(milliseconds=later_ms)
    return moment.astimezone().replace(tzinfo=None).isoformat(timespec="microseconds")
