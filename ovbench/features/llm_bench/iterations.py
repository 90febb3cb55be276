"""Convert the trials that ovbench measured into the lines of llm_bench's reports.

llm_bench calls one repetition of a prompt or chat an iteration, and numbers the warm-up 0. Its reports have a
line for each turn of each iteration, so a plain prompt gives one line per iteration. `formats.Iteration` has
the fields of a line, under llm_bench's names.
"""

import hashlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from ovbench.analysis.analysed import Analysed
from ovbench.features.llm_bench.formats import Iteration
from ovbench.features.llm_bench.tasks import TASKS
from ovbench.pipelines.text.conversation import answer_message
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.schema.base import Frozen
from ovbench.schema.case import Message, Workload
from ovbench.schema.trial import Calls, Generation, Retrieval, Transcription, Trial

Render = Callable[[Sequence[Message]], str | None]
"""A function that applies the model's chat template. It returns None where it cannot."""
Fields = dict[str, Any]
"""Some of the fields of an Iteration, by name."""
_CHAT_PREFIX = "C"
_PROMPT_PREFIX = "P"
_MEMORY_MODES_FOR_EVERY_ITERATION = (2, 4)


class Heading(Frozen):
    """The fields that every line of a report repeats."""

    model: str
    framework: str
    device: str
    precision: str


@dataclass(frozen=True)
class Line:
    """One line of a report, with what the log and the text files need besides."""

    task: str
    figures: Iteration
    workload: Workload
    steps: int
    """The number of inference steps."""
    host_memory_mb: int | None
    texts: tuple[str, ...] = ()
    """The output text of each sequence of the batch."""
    messages: tuple[Message, ...] = ()
    """The conversation up to and including this answer."""
    total_tok_s: float | None = None
    """The decode throughput, in tokens/s of all the batch's sequences together."""

    @property
    def blanks(self) -> dict[str, str]:
        """An empty text for each field that llm_bench leaves empty in this task."""
        return dict.fromkeys(TASKS[self.task].blank, "")


class _Turn(NamedTuple):
    """The trial of one turn, with its payload. `Calls` is that of speech to text, embedding or reranking."""

    trial: Trial
    payload: Generation | Calls


@dataclass(frozen=True)
class _TurnResult:
    """The parts of a Line that come from the payload of a turn."""

    fields: Fields
    steps: int
    texts: tuple[str, ...] = ()
    messages: tuple[Message, ...] = ()
    total_tok_s: float | None = None


def prompt_id(index: int, *, chat: bool) -> str:
    """Name a prompt as llm_bench's log does: P0 for the first prompt, or C0 for the first chat."""
    prefix = _CHAT_PREFIX if chat else _PROMPT_PREFIX
    return f"{prefix}{index}"


def _is_chat(workload: Workload) -> bool:
    return workload.prompt.id.startswith(_CHAT_PREFIX)


def report_lines(
    analysed: Analysed, heading: Heading, task: str, memory_mode: int, render: Render
) -> list[Line]:
    """Return the lines of a result in llm_bench's order.

    `memory_mode` is the value of -mc. With 0 no memory is reported, with 1 or 3 that of loading and of the
    warm-up, and with 2 or 4 that of every iteration too.
    """
    lines: list[Line] = []
    record = analysed.record
    for number, turns in _iterations(analysed):
        workload = record.workloads[turns[0].trial.workload_id]
        with_memory = memory_mode in _MEMORY_MODES_FOR_EVERY_ITERATION or (memory_mode != 0 and number == 0)
        shared_fields = heading.model_dump() | _iteration_fields(number, workload, turns)
        for turn, result in zip(turns, _turn_results(workload, turns, render), strict=True):
            fields = shared_fields | result.fields
            if with_memory:
                fields |= _memory_fields(turn.trial)
            if not lines:
                fields |= _loading_fields(analysed.trials, with_memory=memory_mode != 0)
            line = Line(
                task=task,
                figures=Iteration(**fields),
                workload=workload,
                steps=result.steps,
                host_memory_mb=record.hosts[turn.trial.host_id].memory_mb,
                texts=result.texts,
                messages=result.messages,
                total_tok_s=result.total_tok_s,
            )
            lines.append(line)
    return lines


def _iterations(analysed: Analysed) -> list[tuple[int, list[_Turn]]]:
    """Return the number and the turns of each iteration of each prompt or chat, in the order of the plan."""
    prompt_positions = {workload_id: index for index, workload_id in enumerate(analysed.record.workloads)}
    turns_by_iteration: dict[tuple[int, int], dict[int, _Turn]] = defaultdict(dict)
    for trial in analysed.trials:
        payload = trial.payload
        is_measured = trial.phase == "measured"
        # Of a language model's warm-ups, only repeat 0 is a whole generation.
        is_whole = is_measured or trial.repeat == 0 or isinstance(payload, Calls)
        if not is_whole or not isinstance(payload, Generation | Calls):
            continue
        number = trial.repeat if is_measured else 0
        turns = turns_by_iteration[number, prompt_positions[trial.workload_id]]
        # A process that replaces a lost one warms up too, but only the first warm-up is an iteration.
        turns.setdefault(trial.turn, _Turn(trial, payload))

    keys = sorted(turns_by_iteration)
    plan = analysed.record.plan
    if plan and plan.order == "by-prompt":
        # The sort is stable, so the iterations of each prompt stay in order.
        keys.sort(key=lambda number_and_position: number_and_position[1])
    iterations = []
    for number, position in keys:
        turns = turns_by_iteration[number, position]
        iterations.append((number, list(turns.values())))
    return iterations


def _iteration_fields(number: int, workload: Workload, turns: Sequence[_Turn]) -> Fields:
    """Return the fields that all turns of an iteration share, including its start and its end."""
    last_trial, last_payload = turns[-1]
    last_turn_ms = last_payload.e2e_ms
    if isinstance(last_payload, Generation):
        last_turn_ms += (last_payload.tokenize_ms or 0) + (last_payload.detokenize_ms or 0)
    index_field = "chat_idx" if _is_chat(workload) else "prompt_idx"
    return {
        "iteration": number,
        "num_beams": workload.beams,
        "batch_size": workload.batch,
        index_field: int(workload.prompt.id[1:]),  # The number in P0 or C0.
        "start": _local_time(turns[0].trial.started_at),
        "end": _local_time(last_trial.started_at, later_ms=last_turn_ms),
    }


def _turn_results(workload: Workload, turns: Sequence[_Turn], render: Render) -> Iterator[_TurnResult]:
    """Yield the result of each turn of one iteration, and keep track of the conversation in between."""
    messages = workload.prompt.history
    history_tokens = 0
    for trial, payload in turns:
        if isinstance(payload, Transcription):
            yield _transcription_result(payload)
        elif isinstance(payload, Retrieval):
            yield _retrieval_result(payload, is_warm_up=trial.phase == "warm-up")
        elif isinstance(payload, Generation):
            first_output = payload.outputs[0]
            messages += (
                Message(role="user", content=workload.prompt.turns[trial.turn - 1]),
                answer_message(first_output),
            )
            # A template that drops earlier reasoning can make the history shorter than it was.
            added_tokens = max(payload.input_tokens - history_tokens, 0)
            history_tokens = payload.input_tokens + first_output.token_count
            yield _generation_result(payload, workload, trial.turn, added_tokens, messages, render)


def _generation_result(
    generation: Generation,
    workload: Workload,
    turn_number: int,
    added_tokens: int,
    messages: tuple[Message, ...],
    render: Render,
) -> _TurnResult:
    """Convert one generation. `added_tokens` is the length of its input without the earlier turns."""
    figures = generation_figures(generation)
    texts = tuple(output.text for output in generation.outputs)
    token_counts = [output.token_count for output in generation.outputs]
    output_size = sum(token_counts)
    latency_ms = generation.e2e_ms * workload.batch / output_size if output_size else None
    fields: Fields = {
        "input_size": added_tokens * workload.batch,
        "output_size": output_size,
        "infer_count": max(token_counts),
        "generation_time": generation.e2e_ms / 1000,
        "latency": latency_ms,
        "first_latency": figures["ttft_ms"],
        "second_avg_latency": figures["tpot_ms"],
        "first_infer_latency": generation.first_inference_ms,
        "second_infer_avg_latency": generation.later_inference_ms,
        "tokenization_time": generation.tokenize_ms,
        "detokenization_time": generation.detokenize_ms,
    }
    if _is_chat(workload):
        fields["prompt_idx"] = turn_number - 1
        # In a chat, llm_bench gives these two per input token, and hashes the whole conversation.
        for field in ("first_latency", "first_infer_latency"):
            if fields[field]:
                fields[field] /= added_tokens or 1
        conversation = render(messages)
        fields["result_md5"] = [] if conversation is None else [_md5(conversation)]
    else:
        fields["result_md5"] = [_md5(text) for text in texts]
    return _TurnResult(
        fields,
        steps=len(generation.step_times_ms),
        texts=texts,
        messages=messages,
        total_tok_s=figures["total_tok_s"],
    )


def _transcription_result(transcription: Transcription) -> _TurnResult:
    """Convert the transcription of one recording. Each of its steps gives one token."""
    times_ms = transcription.step_times_ms
    first_token_ms = times_ms[0] if times_ms else None
    later_token_ms = None
    if len(times_ms) > 1:
        later_token_ms = (times_ms[-1] - times_ms[0]) / (len(times_ms) - 1)
    fields = {
        "input_size": 0,
        "output_size": len(times_ms),
        "generation_time": transcription.e2e_ms / 1000,
        "first_latency": first_token_ms,
        "second_avg_latency": later_token_ms,
        "result_md5": [_md5(transcription.text)],
    }
    tokens_per_s = 1000 / later_token_ms if later_token_ms else None
    return _TurnResult(fields, steps=len(times_ms), texts=(transcription.text,), total_tok_s=tokens_per_s)


def _retrieval_result(retrieval: Retrieval, *, is_warm_up: bool) -> _TurnResult:
    """Convert a trial of embedding or reranking, which is many calls, into the figures of one call."""
    # Only the very first call is cold.
    call_ms = retrieval.calls_ms[0] if is_warm_up else statistics.median(retrieval.calls_ms)
    fields = {
        # This counts the padding up to the longest text.
        "input_size": max(retrieval.item_tokens) * len(retrieval.item_tokens),
        "output_size": 0,
        "infer_count": 1,
        "generation_time": call_ms / 1000,
        "latency": call_ms,
        "first_latency": call_ms,
        "first_infer_latency": call_ms,
    }
    return _TurnResult(fields, steps=1)


def _memory_fields(trial: Trial) -> Fields:
    memory = trial.memory
    if not memory:
        return {}
    return {
        "max_rss_mem": memory.peak_rss_mb,
        "max_increase_rss_mem": max(memory.peak_rss_mb - memory.rss_before_mb, 0),
    }


def _loading_fields(trials: Sequence[Trial], *, with_memory: bool) -> Fields:
    """Return the fields that say what it took the first process to load the model."""
    process = next(trial.process for trial in trials if trial.process)
    memory = process.memory
    if not with_memory or not memory:
        return {"compile_time": process.load_s}
    return {
        "compile_time": process.load_s,
        "initial_rss_mem": memory.rss_before_mb,
        "compile_max_rss_mem": memory.peak_rss_mb,
        "compile_max_increase_rss_mem": max(memory.peak_rss_mb - memory.rss_before_mb, 0),
    }


def _md5(text: str) -> str:
    return hashlib.md5(text.encode(errors="replace"), usedforsecurity=False).hexdigest()


def _local_time(timestamp: str, later_ms: float = 0) -> str:
    """Add `later_ms` to an ISO timestamp, and write it as llm_bench does: in local time, without a zone."""
    moment = datetime.fromisoformat(timestamp) + timedelta(milliseconds=later_ms)
    return moment.astimezone().replace(tzinfo=None).isoformat(timespec="microseconds")
