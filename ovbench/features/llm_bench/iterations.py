"""Our trials as llm_bench's iterations."""

import hashlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.features.llm_bench.formats import Iteration
from ovbench.features.llm_bench.tasks import TASKS
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.schema.base import Frozen
from ovbench.schema.case import Message, Workload
from ovbench.schema.trial import Calls, Generation, Retrieval, Transcription, Trial

Render = Callable[[Sequence[Message]], str | None]
Turn = tuple[Trial, Generation | Calls]
Values = dict[str, Any]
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

    task: str
    figures: Iteration
    workload: Workload
    steps: int
    host_memory_mb: int | None
    texts: tuple[str, ...] = ()
    """One for each sequence."""
    messages: tuple[Message, ...] = ()
    """Up to and including this answer."""
    total_tok_s: float | None = None

    @property
    def blanks(self) -> dict[str, str]:
        return dict.fromkeys(TASKS[self.task].blank, "")


def prompt_id(index: int, *, chat: bool) -> str:
    return f"{_CHAT if chat else _PROMPT}{index}"


def report_lines(
    analysed: Analysed, heading: Heading, task: str, memory_mode: int, render: Render
) -> list[Line]:
    """In llm_bench's order. `memory_mode` is its -mc."""
    lines: list[Line] = []
    record = analysed.record
    for number, turns in _iterations(analysed):
        workload = record.workloads[turns[0][0].workload_id]
        with_memory = memory_mode in _MEMORY_OF_EVERY_ITERATION or (memory_mode and number == 0)
        shared = heading.model_dump() | _position(number, workload, turns)
        for (trial, payload), (values, more) in zip(
            turns, _turn_values(workload, turns, render), strict=True
        ):
            if with_memory and trial.memory:
                values["max_rss_mem"] = trial.memory.peak_rss_mb
                values["max_increase_rss_mem"] = max(trial.memory.peak_rss_mb - trial.memory.rss_before_mb, 0)
            if not lines:
                values.update(_loading(analysed.trials, with_memory=bool(memory_mode)))
            more |= {"workload": workload, "host_memory_mb": record.hosts[trial.host_id].memory_mb}
            steps = len(getattr(payload, "step_times_ms", [0]))
            lines.append(Line(task, Iteration(**shared | values), steps=steps, **more))
    return lines


def _iterations(analysed: Analysed) -> list[tuple[int, list[Turn]]]:
    """The turns of each prompt or chat, with the number of their iteration."""
    found: dict[tuple[int, int], dict[int, Turn]] = defaultdict(dict)
    position = {key: index for index, key in enumerate(analysed.record.workloads)}
    for trial in analysed.trials:
        # A process that replaces a lost one warms up too, but only the first warm-up is an iteration.
        key = (trial.repeat if trial.phase == "measured" else 0, position[trial.workload_id])
        is_whole = trial.phase == "measured" or trial.repeat == 0 or isinstance(trial.payload, Calls)
        if isinstance(trial.payload, Generation | Calls) and is_whole:
            found[key].setdefault(trial.turn, (trial, trial.payload))
    by_prompt = analysed.record.plan and analysed.record.plan.order == "by-prompt"
    order = sorted(found, key=lambda key: key[:: -1 if by_prompt else 1])
    return [(key[0], list(found[key].values())) for key in order]


def _position(number: int, workload: Workload, turns: Sequence[Turn]) -> Values:
    last_trial, last = turns[-1]
    around_ms = (last.tokenize_ms or 0) + (last.detokenize_ms or 0) if isinstance(last, Generation) else 0
    return {
        "iteration": number,
        "num_beams": workload.beams,
        "batch_size": workload.batch,
        "chat_idx" if workload.prompt.id.startswith(_CHAT) else "prompt_idx": int(workload.prompt.id[1:]),
        "start": _local_time(turns[0][0].started_at),
        "end": _local_time(last_trial.started_at, last.e2e_ms + around_ms),
    }


def _turn_values(
    workload: Workload, turns: Sequence[Turn], render: Render
) -> Iterator[tuple[Values, Values]]:
    """Fields of each turn's Iteration, and of its Line."""
    chat, messages, history_tokens = workload.prompt.id.startswith(_CHAT), workload.prompt.history, 0
    for trial, payload in turns:
        if isinstance(payload, Transcription):
            values = _transcription(payload)
            rate = values["second_avg_latency"] and 1000 / values["second_avg_latency"]
            yield values, {"texts": (payload.text,), "total_tok_s": rate}
        elif isinstance(payload, Retrieval):
            yield _retrieval(payload, is_warm_up=trial.phase == "warm-up"), {}
        elif isinstance(payload, Generation):
            messages += (
                Message(role="user", content=workload.prompt.turns[trial.turn - 1]),
                Message(role="assistant", content=payload.outputs[0].answer),
            )
            # A template that drops earlier reasoning can make the history shorter than it was.
            added = max(payload.input_tokens - history_tokens, 0)
            history_tokens = payload.input_tokens + payload.outputs[0].token_count
            texts = tuple(output.text for output in payload.outputs)
            values = {
                **({"prompt_idx": trial.turn - 1} if chat else {}),
                "input_size": added * workload.batch,
                **_timing(payload, workload.batch, first_per=(added or 1) if chat else 1),
                "result_md5": [
                    _md5(text) for text in ([render(messages)] if chat else texts) if text is not None
                ],
            }
            rate = generation_figures(payload)["total_tok_s"]
            yield values, {"texts": texts, "messages": messages, "total_tok_s": rate}


def _transcription(heard: Transcription) -> Values:
    times = heard.step_times_ms
    return {
        "input_size": 0,
        "output_size": len(times),
        "generation_time": heard.e2e_ms / 1000,
        "first_latency": next(iter(times), None),
        "second_avg_latency": (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else None,
        "result_md5": [_md5(heard.text)],
    }


def _retrieval(calls: Retrieval, *, is_warm_up: bool) -> Values:
    """A trial is many calls, and only the very first one is cold."""
    call_ms = calls.calls_ms[0] if is_warm_up else statistics.median(calls.calls_ms)
    return {
        "input_size": max(calls.item_tokens) * len(calls.item_tokens),
        "output_size": 0,
        "infer_count": 1,
        "generation_time": call_ms / 1000,
        **dict.fromkeys(("latency", "first_latency", "first_infer_latency"), call_ms),
    }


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
