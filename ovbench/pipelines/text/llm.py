"""A Backend on LLMPipeline: token ids in, token ids and the runtime's own step times out."""

import functools
import re
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovbench.devices import kind_of
from ovbench.host.files import scratch_folder
from ovbench.pipelines.genai.loading import (
    chosen_device,
    memory_in_use_mb,
    recording_settings,
    turn_off_driver_cache,
)
from ovbench.pipelines.genai.timing import TIME_DIGITS, step_times_ms
from ovbench.pipelines.text.batching import BatchingSubmitter
from ovbench.pipelines.text.decoding import (
    NoReuse,
    PrefixReuse,
    Reuse,
    StateReuse,
    base_config,
    drafting_counts,
    generation_config,
    grammar_ms,
    inference_times,
)
from ovbench.pipelines.text.objects import pipeline_objects
from ovbench.pipelines.text.prompting import check_context, check_length, refuse_huge_prompt
from ovbench.pipelines.text.protocols import LogitSource, Scorer, Submitter
from ovbench.pipelines.text.scoring import EchoScorer, open_logit_source
from ovbench.pipelines.text.sizing import attention_candidates, paged_cache, pipeline_properties
from ovbench.pipelines.text.tokenizer import Prompter, TextPrompter
from ovbench.schema.backend import Demand, TextSink, TurnInput
from ovbench.schema.case import Case, Message, Workload
from ovbench.schema.description import Description
from ovbench.schema.errors import BrokenModelError, gist
from ovbench.schema.trial import Generation, Output

T = TypeVar("T")
_NO_MEMORY = re.compile("than available|(failed to|cannot) allocate|out of memory|bad_alloc", re.IGNORECASE)


class GenAIBackend:
    def __init__(self, case: Case, path: Path) -> None:
        self._case = case
        self._path = path
        try:
            self.prompter = _prompter(case, path)
        except RuntimeError as error:
            raise BrokenModelError(
                f"the tokenizer of {case.model.source} does not load: {gist(error)}",
                "Serve it with llama-server, and give its address as MODEL."
                if case.model.format == "gguf"
                else "Export the model again with `ovbench export`.",
            ) from None
        self._pipeline: Any = None
        self._reuse: Reuse = NoReuse()
        self._grammars_ms: dict[str, float | None] = {}
        self._description = _describe_files(path, self.prompter)
        self.render, self.encode, self.decode = (
            self.prompter.render,
            self.prompter.encode,
            self.prompter.decode,
        )

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        if workload.input_tokens or workload.depth:
            check_context(
                workload, (workload.input_tokens or 1) + workload.depth, self._case.model.context_length
            )
        refuse_huge_prompt(self.prompter, workload, messages, self._case.model.context_length)
        prepared = self.prompter.prepare(workload, messages)
        check_length(self._case, workload, len(prepared.token_ids))
        self.prompter.stop_ids(workload, self._case.model.vocab_size)
        return prepared

    def load(self, demand: Demand) -> None:
        self._with_fallback(lambda attention: self._load(demand, attention))

    def describe(self) -> Description:
        return self._description

    def scorer(self) -> Scorer:
        """With the attention backend that the case generates with."""
        return self._with_fallback(
            lambda attention: (
                EchoScorer(self._case, self._path, self.prompter.tokenizer)
                if attention == "PA" and not self._case.model.needs_prefix_cache
                else self.logit_source()
            )
        )

    def logit_source(self) -> LogitSource:
        """Plain inference. A GPU is told the KV precision of the timed run, or it would take another."""
        case, key = self._case, "KV_CACHE_PRECISION"
        may_page = "PA" in attention_candidates(case) and not self._description.fallback_reason
        if may_page and key not in case.properties and kind_of(chosen_device(case.device)) == "GPU":
            self.load(Demand(shapes=(), open_ended=True))
            self._pipeline = None
            if timed := self._description.effective.get(key):
                case = case.model_copy(update={"properties": case.properties | {key: timed}})
        return open_logit_source(case, self._path, self.prompter.tokenizer)

    def submitter(self, demand: Demand) -> Submitter:
        return BatchingSubmitter(
            self._case, self._path, self.prompter, demand, self._description.stop_token_ids
        )

    def forget(self) -> None:
        self._reuse.forget()

    def generate(self, workload: Workload, prepared: TurnInput, sink: TextSink | None = None) -> Generation:
        stop_ids = set(self._description.stop_token_ids) | self.prompter.stop_ids(
            workload, self._case.model.vocab_size
        )
        config = generation_config(self._case, workload, stop_ids)
        to_send, warm = self._reuse.begin(prepared.token_ids, workload.batch * workload.beams)
        stream = Stream(sink) if sink else None
        call = self._request(prepared, to_send, workload, config, stream)

        started = time.perf_counter()
        result = call()
        e2e_ms = 1000 * (time.perf_counter() - started)

        self._reuse.end(prepared.token_ids, result.tokens[0])
        cancelled = bool(stream and stream.cancelled)
        started = time.perf_counter()
        texts = [self.prompter.decode(ids) for ids in result.tokens]
        detokenize_ms = 1000 * (time.perf_counter() - started)
        return Generation(
            input_tokens=self._input_tokens(prepared, result),
            outputs=tuple(
                self._output(ids, text, workload, stop_ids, cancelled)
                for ids, text in zip(result.tokens, texts, strict=True)
            ),
            step_times_ms=step_times_ms(result.perf_metrics),
            step_tokens=tuple(result.perf_metrics.raw_metrics.m_batch_sizes),
            e2e_ms=round(e2e_ms, TIME_DIGITS),
            tokenize_ms=prepared.tokenize_ms and round(prepared.tokenize_ms, TIME_DIGITS),
            detokenize_ms=round(detokenize_ms, TIME_DIGITS),
            templated=prepared.templated,
            template_date=prepared.template_date,
            stop_token_ids=tuple(sorted(stop_ids)),
            cache="warm" if warm else "cold",
            streamed=sink is not None,
            beams=workload.beams,
            device_memory_mb=memory_in_use_mb(
                (self._description.execution_devices or (self._case.device,))[0]
            ),
            **drafting_counts(self._case, result),
            **inference_times(result),
            vision_ms=getattr(result, "vision_ms", None),
            grammar_compile_ms=self._first_compile_ms(workload.prompt.json_schema, result),
        )

    def _first_compile_ms(self, schema: str | None, result: Any) -> float | None:
        if schema and schema not in self._grammars_ms:
            is_first = not self._grammars_ms
            self._grammars_ms[schema] = grammar_ms(result, self._description.attention, is_first=is_first)
        return self._grammars_ms.get(schema or "")

    def _with_fallback(self, load: Callable[[str], T]) -> T:
        first, *others = attention_candidates(self._case)
        try:
            return load(first)
        except RuntimeError as error:
            # SDPA would take that memory bit by bit, until the machine has none.
            if not others or _NO_MEMORY.search(str(error)):
                raise
            self._description = self._description.model_copy(update={"fallback_reason": gist(error)})
        return load(others[0])

    def _load(self, demand: Demand, attention: str) -> None:
        driver_cache = turn_off_driver_cache(self._case.device, demand)
        properties = pipeline_properties(self._case, demand, attention)
        device = chosen_device(self._case.device)
        cache = paged_cache(self._case, demand, device) if attention == "PA" else None
        objects = pipeline_objects(self._case, demand, cache)
        blobs_before = _blobs(demand.compile_cache_location)
        with recording_settings() as effective:
            self._pipeline = self._open_pipeline(properties | objects)
        if cache and cache.prefix_caching:
            self._reuse = PrefixReuse(cache, effective.get("EXECUTION_DEVICES", device), self._occupy_blocks)
        elif kind_of(self._case.device) == "NPU":
            # The lengths that it was compiled for now bind every later prompt.
            self._case = self._case.model_copy(update={"properties": properties})
        elif (
            demand.keep_history and self._case.model.kind == "text" and hasattr(self._pipeline, "start_chat")
        ):
            self._reuse = StateReuse(self._pipeline)
        self._description = self._description.model_copy(
            update={
                "execution_devices": tuple(effective.get("EXECUTION_DEVICES", "").split()),
                "attention": attention,
                # A pipeline with prompt lookup reports none.
                "stop_token_ids": tuple(sorted(self._pipeline.get_generation_config().stop_token_ids))
                or self._description.stop_token_ids,
                "threads": int(effective.get("INFERENCE_NUM_THREADS", 0)) or None,
                "prefix_cache": bool(cache and cache.prefix_caching),
                "requested": properties | ({"num_kv_blocks": cache.blocks} if cache else {}),
                "effective": effective,
                "driver_cache": driver_cache,
                # A cache that is not used is written again.
                "compile_cache_hit": bool(blobs_before)
                and blobs_before == _blobs(demand.compile_cache_location)
                if demand.compile_cache_location
                else None,
            }
        )

    def _open_pipeline(self, settings: dict[str, Any]) -> Any:
        return genai.LLMPipeline(self._path, self.prompter.tokenizer, self._case.device, **settings)

    def _request(
        self,
        prepared: TurnInput,
        ids: Sequence[int],
        workload: Workload,
        config: Any,
        stream: "Stream | None",
    ) -> Callable[[], Any]:
        """The call that is timed. `ids` are those of the prompt that the pipeline does not hold yet."""
        inputs = _as_inputs([ids] * workload.batch)
        return lambda: self._pipeline.generate(inputs, config, stream.write if stream else None)

    def _input_tokens(self, prepared: TurnInput, result: Any) -> int:
        return len(prepared.token_ids)

    def _occupy_blocks(self, prompts: Sequence[Sequence[int]]) -> None:
        self._pipeline.generate(_as_inputs(prompts), base_config(self._case, 1))

    def _output(
        self, ids: list[int], text: str, workload: Workload, stop_ids: set[int], cancelled: bool
    ) -> Output:
        end = self.prompter.answer_length(ids, stop_ids, workload.stop_strings)
        forced = end is not None and end < len(ids)
        # Not the runtime's own reason: an NPU that runs out of room does not say "length".
        reason: Literal["stop", "length", "cancelled"] = "length"
        if workload.mode == "eos" and end is not None:
            reason = "stop"
        elif cancelled:
            reason = "cancelled"
        return Output(
            token_ids=tuple(ids),
            token_count=len(ids),
            finish_reason=reason,
            end_token_at=end,
            end_token=self.prompter.decode(ids[end - 1 : end], special_tokens=True) if end else None,
            text=text,
            answer=self.prompter.decode(ids[:end]) if forced else text,
            tail=self.prompter.decode(ids[end:], special_tokens=True) if forced else None,
        )


class Stream:
    def __init__(self, sink: TextSink) -> None:
        self._sink = sink
        self.cancelled = False

    def write(self, text: str) -> Any:
        self.cancelled = self.cancelled or not self._sink(text)
        return genai.StreamingStatus.STOP if self.cancelled else genai.StreamingStatus.RUNNING


def _prompter(case: Case, path: Path) -> Prompter:
    if case.model.format == "gguf":
        return _gguf_prompter(path, case.model.content_hash)
    if case.model.kind == "vision":
        return TextPrompter(genai.Tokenizer(path), folder=path)
    return Prompter(_detokenizer(path) if case.borrows_tokenizer else genai.Tokenizer(path), folder=path)


@functools.lru_cache(maxsize=1)
def _gguf_prompter(path: Path, _content_hash: str | None) -> Prompter:
    """Kept, since it takes seconds to build. GenAI's own never adds a BOS, whatever the file says."""
    from ovbench.models.gguf.header import read_settings, wanted_bos

    return Prompter(genai.Tokenizer(path), wanted_bos(read_settings(path)))


def _detokenizer(path: Path) -> Any:
    with scratch_folder() as folder:
        for file in (*path.glob("openvino_detokenizer.*"), *path.glob("tokenizer_config.json")):
            shutil.copy(file, folder)
        return genai.Tokenizer(folder)


def _describe_files(path: Path, prompter: Prompter) -> Description:
    tokenizer = prompter.tokenizer
    bos, eos = (
        token if token >= 0 else None
        for token in (tokenizer.get_bos_token_id(), tokenizer.get_eos_token_id())
    )
    # As the pipeline will decide it: generation_config.json, or else the tokenizer. config.json is not read.
    file = path / "generation_config.json"
    stated = genai.GenerationConfig(file).stop_token_ids if file.is_file() else ()
    return Description(
        backend="genai",
        chat_template=prompter.template or None,
        bos_token_id=bos,
        eos_token_id=eos,
        stop_token_ids=tuple(sorted(stated or ([] if eos is None else [eos]))),
    )


def _blobs(folder: str | None) -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in Path(folder).iterdir()} if folder else {}


def _as_inputs(prompts: Sequence[Sequence[int]]) -> Any:
    # PagedAttention takes a batch only with a mask.
    ids = np.array(prompts, dtype=np.int64)
    return genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(np.ones_like(ids)))
