"""Serve the many requests of a load test at once, on GenAI's ContinuousBatchingPipeline.

Its step() holds the GIL and its reads block, so one thread admits, steps and drains. That delays nothing:
the pipeline takes in new requests only between steps. A `Flight` is one request under way, and the
`prompter` wraps the tokenizer. A `TextPrompter` is that of a vision-language model, which takes only text.
"""

import bisect
import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovbench.devices import ATTENTION
from ovbench.pipelines.genai.loading import chosen_device, recording_settings, turn_off_driver_cache
from ovbench.pipelines.text.decoding import generation_config
from ovbench.pipelines.text.objects import draft_model, scheduler_for_cache
from ovbench.pipelines.text.protocols import Flight, Gauges
from ovbench.pipelines.text.reuse import NoReuse, PrefixReuse, Reuse
from ovbench.pipelines.text.sizing import block_tokens, paged_cache, pipeline_properties
from ovbench.pipelines.text.thought import divide_output
from ovbench.pipelines.text.tokenizer import Prompter, TextPrompter
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case, Workload
from ovbench.schema.description import Description
from ovbench.schema.load import KV_CACHE_TOKENS, MAX_BATCHED_TOKENS

_NO_ROOM = "GenAI's scheduler found no room for it in the KV cache."


class BatchingSubmitter:
    """The `Submitter` of a local model. Creating it loads the model."""

    spacing_s = 0.0

    def __init__(
        self, case: Case, path: Path, prompter: Prompter, demand: Demand, stop_token_ids: tuple[int, ...]
    ) -> None:
        """`stop_token_ids` are those in the model's files, for a pipeline that reports none."""
        self._case = case
        self._prompter = prompter
        driver_cache = turn_off_driver_cache(case.device, demand)
        properties = pipeline_properties(case, demand, "PA")
        # ContinuousBatchingPipeline always pages, and its scheduler takes the limits on tokens.
        del properties[ATTENTION]
        properties.pop(KV_CACHE_TOKENS, None)
        device = chosen_device(case.device)
        # A fixed size: a cache that is left to grow is copied in the middle of somebody's answer.
        cache = paged_cache(case, demand, device)
        scheduler = scheduler_for_cache(cache)
        scheduler.max_num_batched_tokens = properties.pop(
            MAX_BATCHED_TOKENS, scheduler.max_num_batched_tokens
        )
        with recording_settings() as effective:
            self._pipeline = genai.ContinuousBatchingPipeline(
                path, prompter.tokenizer, scheduler, case.device, **properties, **draft_model(case, demand)
            )
        if isinstance(prompter, TextPrompter):
            prompter.share(self._pipeline.get_tokenizer())

        device = effective.get("EXECUTION_DEVICES", device)
        # A load test never calls `forget`, so PrefixReuse needs no way to run prompts.
        self._reuse: Reuse = PrefixReuse(cache, device, lambda _: None) if case.prefix_cache else NoReuse()
        self._fewest_shared_tokens = block_tokens(device) * (cache.checkpoint_blocks or 1)

        # A pipeline with prompt lookup reports no end tokens.
        reported_stop_ids = tuple(sorted(self._pipeline.get_config().stop_token_ids))
        token_limits = {
            KV_CACHE_TOKENS: cache.blocks * block_tokens(device),
            MAX_BATCHED_TOKENS: scheduler.max_num_batched_tokens,
        }
        self._description = Description(
            backend="genai",
            execution_devices=tuple(effective.get("EXECUTION_DEVICES", "").split()),
            attention="PA",
            threads=int(effective.get("INFERENCE_NUM_THREADS", 0)) or None,
            prefix_cache=case.prefix_cache,
            stop_token_ids=reported_stop_ids or stop_token_ids,
            requested=properties | token_limits,
            effective=effective,
            driver_cache=driver_cache,
        )
        self._request_ids = itertools.count()
        self._handles: dict[Flight, Any] = {}
        """GenAI's handle for each request under way, in the order of their arrival."""
        self._stop_ids_by_tokens: dict[tuple[str, ...], set[int]] = {}
        self._gauges = Gauges("runtime")
        self._last_step_s: float | None = None

    def describe(self) -> Description:
        return self._description

    def submit(self, flight: Flight) -> None:
        """Add a request to the pipeline, which takes it in at a later step."""
        ids = flight.prepared.token_ids
        flight.sent_s = time.perf_counter()
        flight.input_tokens = len(ids)
        flight.token_ids = []
        flight.cache = "warm" if self._reuse.begin(ids, sequences=1).is_warm else "cold"
        config = generation_config(self._case, flight.workload, self._stop_ids(flight.workload))
        if isinstance(self._prompter, TextPrompter):
            prompt, config.apply_chat_template = self._prompter.as_text(flight.prepared)
        else:
            prompt = ov.Tensor(np.array([ids], dtype=np.int64))
        self._handles[flight] = self._pipeline.add_request(next(self._request_ids), prompt, config)

    def advance(self, wait_s: float) -> list[Flight]:
        """Run one step, and return the flights that ended in it. With none under way, sleep for `wait_s`."""
        if not self._handles:
            self._last_step_s = None
            time.sleep(wait_s)
            return []
        if self._last_step_s:
            self._gauges.client_lags_s.append(time.perf_counter() - self._last_step_s)
        self._pipeline.step()
        now_s = time.perf_counter()
        self._last_step_s = now_s
        cache_share = self._pipeline.get_metrics().cache_usage / 100
        self._gauges.kv_cache_use.append((now_s, cache_share))

        ended = []
        for flight, handle in self._handles.items():
            has_ended = _drain(flight, handle, now_s)
            if has_ended:
                ended.append(flight)
        if self._case.prefix_cache:
            self._note_cached_prompts()
        for flight in ended:
            del self._handles[flight]
            self._reuse.end(flight.prepared.token_ids, flight.token_ids or ())
        return ended

    def _note_cached_prompts(self) -> None:
        """Note the prompts that the pipeline has just read, since their blocks can be shared from now on."""
        for flight in self._handles:
            prompt_ids = flight.prepared.token_ids
            if len(flight.step_times_s) <= 1 and len(prompt_ids) >= self._fewest_shared_tokens:
                self._reuse.end(prompt_ids, ())
            # Prompts are read in their order, so those after one without a token are still waiting.
            if not flight.step_times_s:
                break

    def cancel(self, flight: Flight) -> None:
        self._handles.pop(flight).cancel()
        # Step the cancelled requests out now. If they still filled the cache when new requests came, that
        # step would find only cancelled ones to run, and would drop the new ones too.
        while not self._handles and self._pipeline.has_non_finished_requests():
            self._pipeline.step()

    def settle(self, flights: list[Flight]) -> Gauges:
        """Decode the answers, which was put off so as not to be timed. Return the gauges, and start anew."""
        for flight in flights:
            ids = flight.token_ids
            if not ids:
                continue
            stop_ids = self._stop_ids(flight.workload)
            flight.output_tokens = len(ids)
            flight.end_token_at = self._prompter.answer_length(ids, stop_ids, flight.workload.stop_strings)
            self._divide(flight, ids[: flight.end_token_at], stop_ids)
        gauges = self._gauges
        self._gauges = Gauges("runtime")
        self._last_step_s = None
        return gauges

    def _divide(self, flight: Flight, ids: list[int], stop_ids: set[int]) -> None:
        """Tell a flight's thought from its answer. `ids` are its tokens through the first end token."""
        parts = divide_output(ids, stop_ids, flight.prompt_end_ids, self._prompter.decode)
        flight.thought = parts.thought
        flight.answer = parts.answer
        flight.thinking_tokens = parts.thinking_tokens
        answered_after_thought = 0 < parts.thinking_tokens < len(ids)
        if answered_after_thought:
            step = bisect.bisect_right(flight.tokens_through_step, parts.thinking_tokens)
            flight.answered_s = flight.step_times_s[step]

    def _stop_ids(self, workload: Workload) -> set[int]:
        """Return the model's end tokens together with the workload's own."""
        if workload.stop_tokens not in self._stop_ids_by_tokens:
            extra_ids = self._prompter.stop_ids(workload, self._case.model.vocab_size)
            self._stop_ids_by_tokens[workload.stop_tokens] = {*self._description.stop_token_ids, *extra_ids}
        return self._stop_ids_by_tokens[workload.stop_tokens]


def _drain(flight: Flight, handle: Any, now_s: float) -> bool:
    """Move the tokens that the last step gave a request into its flight. Return whether it has ended."""
    assert flight.token_ids is not None
    count_before = len(flight.token_ids)
    while handle.can_read():
        for output in handle.read().values():
            flight.token_ids += output.generated_ids
    if len(flight.token_ids) > count_before:
        flight.step_times_s.append(now_s)
        flight.tokens_through_step.append(len(flight.token_ids))
        flight.first_step_tokens = flight.first_step_tokens or len(flight.token_ids)
    status = handle.get_status()
    if status == genai.GenerationStatus.RUNNING:
        return False
    # No exception tells of a request that did not fit, and it may have had tokens already.
    if status == genai.GenerationStatus.IGNORED:
        flight.end(now_s, "dropped", _NO_ROOM)
    else:
        flight.end(now_s)
    return True
