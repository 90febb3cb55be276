"""The backend on GenAI's LLMPipeline: token ids go in, and token ids and the runtime's step times come out.

It lives in the worker process. "PA" (PagedAttention) and "SDPA" are GenAI's two attention backends. The
`prompter` wraps the tokenizer and the chat template. A `Demand` says what the loaded model will be asked for.
In "eos" mode the model may stop at its end token, and in "fixed" mode it is forced on to the full length.
"""

import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovbench.devices import kind_of
from ovbench.pipelines.genai.loading import (
    chosen_device,
    memory_in_use_mb,
    recording_settings,
    turn_off_driver_cache,
)
from ovbench.pipelines.genai.timing import TIME_DIGITS, step_times_ms
from ovbench.pipelines.text.batching import BatchingSubmitter
from ovbench.pipelines.text.chat_mode import StateReuse, history_call, tokenizer_times_ms
from ovbench.pipelines.text.decoding import (
    base_config,
    drafting_counts,
    ended_at_trimmed_stop,
    generation_config,
    grammar_ms,
    inference_times,
)
from ovbench.pipelines.text.objects import pipeline_objects
from ovbench.pipelines.text.prompting import check_context, check_length, refuse_huge_prompt
from ovbench.pipelines.text.protocols import LogitSource, Scorer, Submitter
from ovbench.pipelines.text.reuse import NoReuse, PrefixReuse, Reuse, Start
from ovbench.pipelines.text.scoring import EchoScorer, open_logit_source
from ovbench.pipelines.text.sizing import attention_candidates, paged_cache, pipeline_properties
from ovbench.pipelines.text.text_calls import IdCollector, TextResult
from ovbench.pipelines.text.thought import divide_output
from ovbench.pipelines.text.tokenizer_files import describe_files, open_prompter
from ovbench.schema.backend import Demand, TextSink, TurnInput
from ovbench.schema.case import Case, Message, Workload
from ovbench.schema.description import Description
from ovbench.schema.errors import short_message
from ovbench.schema.trial import Generation, Output

T = TypeVar("T")
_NO_MEMORY = re.compile("than available|(failed to|cannot) allocate|out of memory|bad_alloc", re.IGNORECASE)


class GenAIBackend:
    """Holds one case's language model. It has the tokenizer from the start, and the weights after `load`."""

    def __init__(self, case: Case, path: Path) -> None:
        self._case = case
        self._path = path
        self.prompter = open_prompter(case, path)
        self._pipeline: Any = None
        self._reuse: Reuse = NoReuse()
        self._compile_ms_by_schema: dict[str, float | None] = {}
        self._description = describe_files(path, self.prompter)
        self.render = self.prompter.render
        self.encode = self.prompter.encode
        self.decode = self.prompter.decode

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        """Turn messages into token ids. Raise InputError if they do not fit, or a stop token is wrong."""
        model = self._case.model
        if workload.input_tokens or workload.depth:
            least_tokens = (workload.input_tokens or 1) + workload.depth
            check_context(workload, least_tokens, model.context_length)
        refuse_huge_prompt(self.prompter, workload, messages, model.context_length)
        prepared = self.prompter.prepare(workload, messages)
        check_length(self._case, workload, len(prepared.token_ids))
        # Called only for the errors that it raises.
        self.prompter.stop_ids(workload, model.vocab_size)
        if workload.is_conversation and prepared.text is None:
            # SDPA continues a conversation from its text.
            text = self.prompter.render(workload.formatting, messages)
            prepared = prepared.model_copy(update={"text": text})
        return prepared

    def load(self, demand: Demand) -> None:
        """Load the weights, with a KV cache that is sized for `demand`."""
        self._with_fallback(lambda attention: self._load(demand, attention))

    def describe(self) -> Description:
        return self._description

    def scorer(self) -> Scorer:
        """Return a scorer that uses the attention backend that the case generates with."""
        return self._with_fallback(self._scorer_for)

    def _scorer_for(self, attention: str) -> Scorer:
        # EchoScorer has no prefix cache, without which PA computes Mamba layers wrongly.
        if attention == "PA" and not self._case.model.needs_prefix_cache:
            return EchoScorer(self._case, self._path, self.prompter.tokenizer)
        return self.logit_source()

    def logit_source(self) -> LogitSource:
        """Return a scorer that gives whole logits by plain inference.

        A GPU would pick another KV cache precision for that than for the timed run. So the model is first
        loaded as for timing, to see which precision to ask for.
        """
        case = self._case
        key = "KV_CACHE_PRECISION"
        may_page = "PA" in attention_candidates(case) and not self._description.fallback_reason
        if may_page and key not in case.properties and kind_of(chosen_device(case.device)) == "GPU":
            self.load(Demand(shapes=(), open_ended=True))
            self._pipeline = None
            if timed_precision := self._description.effective.get(key):
                properties = case.properties | {key: timed_precision}
                case = case.model_copy(update={"properties": properties})
        return open_logit_source(case, self._path, self.prompter.tokenizer)

    def submitter(self, demand: Demand) -> Submitter:
        """Load the model to serve many requests at once. This is called in place of `load`."""
        return BatchingSubmitter(
            self._case, self._path, self.prompter, demand, self._description.stop_token_ids
        )

    def forget(self) -> None:
        """Drop what is cached of earlier prompts, so that the next one starts cold."""
        self._reuse.forget()

    def generate(self, workload: Workload, prepared: TurnInput, sink: TextSink | None = None) -> Generation:
        """Generate once and time it. `sink` gets the text as it comes, and can cancel the rest."""
        extra_stop_ids = self.prompter.stop_ids(workload, self._case.model.vocab_size)
        stop_ids = set(self._description.stop_token_ids) | extra_stop_ids
        config = generation_config(self._case, workload, stop_ids)
        start = self._reuse.begin(prepared.token_ids, workload.batch * workload.beams, prepared.text)
        stream = Stream(sink) if sink else None
        call = self._request(prepared, start, workload, config, stream)

        started = time.perf_counter()
        result = call()
        e2e_ms = 1000 * (time.perf_counter() - started)

        is_warm = start.is_warm
        encoding_ms = 0.0
        if start.history:
            # Here the runtime decides what it reads again, and counts only that.
            is_warm = result.perf_metrics.get_num_input_tokens() < len(prepared.token_ids)
            encoding_ms, decoding_ms = tokenizer_times_ms(result.perf_metrics)
            e2e_ms -= encoding_ms + decoding_ms
        step_ends_ms = step_times_ms(result.perf_metrics, left_out_ms=encoding_ms)

        self._reuse.end(prepared.token_ids, result.tokens[0])
        cancelled = bool(stream and stream.cancelled)
        started = time.perf_counter()
        texts = [self.prompter.decode(ids) for ids in result.tokens]
        detokenize_ms = 1000 * (time.perf_counter() - started)

        outputs = tuple(
            self._output(ids, text, prepared, workload, stop_ids, cancelled)
            for ids, text in zip(result.tokens, texts, strict=True)
        )
        step_tokens = tuple(result.perf_metrics.raw_metrics.m_batch_sizes)
        was_trimmed = any(_was_trimmed(output) for output in outputs)
        # A streamer never gets the last ids that GenAI held back to look for a stop string.
        was_held_back = cancelled and isinstance(result, TextResult)
        if (was_trimmed or was_held_back) and workload.beams == 1:
            step_ends_ms, step_tokens = _steps_of(outputs, step_ends_ms, step_tokens)
        # Those counts rest on the length of the output.
        drafts = {} if was_trimmed else drafting_counts(self._case, result)
        tokenize_ms = prepared.tokenize_ms
        if tokenize_ms is not None:
            tokenize_ms = round(tokenize_ms, TIME_DIGITS)
        devices = self._description.execution_devices or (self._case.device,)
        return Generation(
            input_tokens=self._input_tokens(prepared, result),
            outputs=outputs,
            step_times_ms=step_ends_ms,
            step_tokens=step_tokens,
            e2e_ms=round(e2e_ms, TIME_DIGITS),
            tokenize_ms=tokenize_ms,
            detokenize_ms=round(detokenize_ms, TIME_DIGITS),
            templated=prepared.templated,
            template_date=prepared.template_date,
            stop_token_ids=tuple(sorted(stop_ids)),
            cache="warm" if is_warm else "cold",
            streamed=sink is not None,
            beams=workload.beams,
            device_memory_mb=memory_in_use_mb(devices[0]),
            **drafts,
            **inference_times(result),
            # Only a TextResult has this.
            vision_ms=getattr(result, "vision_ms", None),
            grammar_compile_ms=self._first_compile_ms(workload.prompt.json_schema, result, step_ends_ms),
        )

    def _first_compile_ms(
        self, schema: str | None, result: Any, step_ends_ms: Sequence[float]
    ) -> float | None:
        """Return the time that this process took to compile a JSON Schema's grammar, at its first use."""
        if not schema:
            return None
        if schema not in self._compile_ms_by_schema:
            is_first = not self._compile_ms_by_schema
            compile_ms = grammar_ms(result, self._description.attention, step_ends_ms[0], is_first=is_first)
            self._compile_ms_by_schema[schema] = compile_ms
        return self._compile_ms_by_schema[schema]

    def _with_fallback(self, load: Callable[[str], T]) -> T:
        """Call `load` with the preferred attention backend. If that fails, record why, and try the other.

        The error is raised if the case allows no other, or if memory ran out.
        """
        preferred, *fallbacks = attention_candidates(self._case)
        try:
            return load(preferred)
        except RuntimeError as error:
            # If memory is short, SDPA would take it bit by bit, until the machine has none.
            if not fallbacks or _NO_MEMORY.search(str(error)):
                raise
            self._description = self._description.model_copy(update={"fallback_reason": short_message(error)})
        return load(fallbacks[0])

    def _load(self, demand: Demand, attention: str) -> None:
        """Open the pipeline with this attention backend, and describe how it was loaded."""
        driver_cache = turn_off_driver_cache(self._case.device, demand)
        properties = pipeline_properties(self._case, demand, attention)
        device = chosen_device(self._case.device)
        cache = paged_cache(self._case, demand, device) if attention == "PA" else None
        objects = pipeline_objects(self._case, demand, cache)
        cache_files_before = _modification_times(demand.compile_cache_location)
        with recording_settings() as effective:
            self._pipeline = self._open_pipeline(properties | objects)

        if cache and cache.prefix_caching:
            self._reuse = PrefixReuse(cache, effective.get("EXECUTION_DEVICES", device), self._occupy_blocks)
        elif kind_of(self._case.device) == "NPU":
            # `prepare` checks later prompts against the lengths that the NPU was compiled for.
            self._case = self._case.model_copy(update={"properties": properties})
        elif demand.keep_history and not cache and self._case.model.kind == "text":
            can_tokenize = not self._case.borrows_tokenizer
            self._reuse = StateReuse(self._pipeline, self.prompter, can_tokenize=can_tokenize)

        # A pipeline with prompt lookup reports no end tokens.
        stop_ids = self._pipeline.get_generation_config().stop_token_ids
        requested = dict(properties)
        if cache:
            requested["num_kv_blocks"] = cache.blocks
        self._description = self._description.model_copy(
            update={
                "execution_devices": tuple(effective.get("EXECUTION_DEVICES", "").split()),
                "attention": attention,
                "stop_token_ids": tuple(sorted(stop_ids)) or self._description.stop_token_ids,
                "threads": int(effective.get("INFERENCE_NUM_THREADS", 0)) or None,
                "prefix_cache": bool(cache and cache.prefix_caching),
                "requested": requested,
                "effective": effective,
                "driver_cache": driver_cache,
                "compile_cache_hit": _was_cache_hit(demand.compile_cache_location, cache_files_before),
            }
        )

    def _open_pipeline(self, settings: dict[str, Any]) -> Any:
        return genai.LLMPipeline(self._path, self.prompter.tokenizer, self._case.device, **settings)

    def _request(
        self,
        prepared: TurnInput,
        start: Start,
        workload: Workload,
        config: Any,
        stream: "Stream | None",
    ) -> Callable[[], Any]:
        """Return the call that is timed."""
        streamer = stream.write if stream else None
        if start.history:
            collector = IdCollector(self.prompter.tokenizer, streamer)
            return history_call(self._pipeline, start.history, config, collector)
        inputs = _as_inputs([start.ids_to_send] * workload.batch)
        return lambda: self._pipeline.generate(inputs, config, streamer)

    def _input_tokens(self, prepared: TurnInput, result: Any) -> int:
        return len(prepared.token_ids)

    def _occupy_blocks(self, prompts: Sequence[Sequence[int]]) -> None:
        """Generate one token for each of these tiny prompts, which overwrites the prefix cache."""
        self._pipeline.generate(_as_inputs(prompts), base_config(self._case, max_new_tokens=1))

    def _output(
        self,
        ids: list[int],
        text: str,
        prepared: TurnInput,
        workload: Workload,
        stop_ids: set[int],
        cancelled: bool,
    ) -> Output:
        """Describe one generated sequence. Its tail is what fixed mode forced after the answer's end."""
        end = self.prompter.answer_length(ids, stop_ids, workload.stop_strings)
        # Not the runtime's own reason: an NPU that runs out of room does not say "length".
        reason: Literal["stop", "length", "cancelled"] = "length"
        if workload.mode == "eos" and end is not None:
            reason = "stop"
        elif cancelled:
            reason = "cancelled"
        elif ended_at_trimmed_stop(ids, workload):
            reason = "stop"
        end_token = self.prompter.decode(ids[end - 1 : end], special_tokens=True) if end else None
        tail = None
        if end is not None and end < len(ids):
            tail = self.prompter.decode(ids[end:], special_tokens=True)
        parts = divide_output(ids[:end], stop_ids, prepared.token_ids, self.prompter.decode)
        return Output(
            token_ids=tuple(ids),
            token_count=len(ids),
            finish_reason=reason,
            end_token_at=end,
            end_token=end_token,
            text=text,
            answer=parts.answer,
            tail=tail,
            thought=parts.thought,
            thinking_tokens=parts.thinking_tokens,
        )


class Stream:
    """Passes the text that GenAI streams on to a sink, and stops the generation once that returns False."""

    def __init__(self, sink: TextSink) -> None:
        self._sink = sink
        self.cancelled = False

    def write(self, text: str) -> Any:
        if not self.cancelled:
            self.cancelled = not self._sink(text)
        return genai.StreamingStatus.STOP if self.cancelled else genai.StreamingStatus.RUNNING


def _was_trimmed(output: Output) -> bool:
    """Tell whether an output ended at a stop string whose last tokens GenAI then took off."""
    return output.finish_reason == "stop" and output.end_token_at is None


def _steps_of(
    outputs: Sequence[Output], ends_ms: tuple[float, ...], tokens: tuple[int, ...]
) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """Return the times and token counts of the steps, without the last ones whose tokens never came."""
    longest = max(output.token_count for output in outputs)
    if not longest:
        # The prompt was read all the same.
        return ends_ms[:1], (0,)
    return ends_ms[:longest], tokens[:longest]


def _modification_times(folder: str | None) -> dict[Path, int]:
    if not folder:
        return {}
    return {file: file.stat().st_mtime_ns for file in Path(folder).iterdir()}


def _was_cache_hit(folder: str | None, files_before: dict[Path, int]) -> bool | None:
    """Tell whether loading used the compile cache in `folder`. Return None if there is no such cache."""
    if not folder:
        return None
    # On a miss OpenVINO writes the cache's files, so unchanged files mean a hit.
    return bool(files_before) and files_before == _modification_times(folder)


def _as_inputs(prompts: Sequence[Sequence[int]]) -> Any:
    # PagedAttention takes a batch only with a mask.
    ids = np.array(prompts, dtype=np.int64)
    return genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(np.ones_like(ids)))
