"""Many requests at once, on ContinuousBatchingPipeline.

Its step() holds the GIL and its reads block, so one thread admits, steps and drains. That delays nothing:
the pipeline takes in new requests only between steps.
"""

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovbench.devices import ATTENTION
from ovbench.pipelines.genai.loading import chosen_device, recording_settings, turn_off_driver_cache
from ovbench.pipelines.text.decoding import NoReuse, PrefixReuse, Reuse, generation_config
from ovbench.pipelines.text.objects import draft_model, scheduler_for
from ovbench.pipelines.text.protocols import Flight, Gauges
from ovbench.pipelines.text.sizing import block_tokens, paged_cache, pipeline_properties
from ovbench.pipelines.text.tokenizer import Prompter, TextPrompter
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case, Workload
from ovbench.schema.description import Description
from ovbench.schema.load import KV_CACHE_TOKENS, MAX_BATCHED_TOKENS

_NO_ROOM = "GenAI's scheduler found no room for it in the KV cache."


class BatchingSubmitter:
    spacing_s = 0.0

    def __init__(
        self, case: Case, path: Path, prompter: Prompter, demand: Demand, stop_token_ids: tuple[int, ...]
    ) -> None:
        self._case = case
        self._prompter = prompter
        driver_cache = turn_off_driver_cache(case.device, demand)
        properties = pipeline_properties(case, demand, "PA")
        del properties[ATTENTION]
        properties.pop(KV_CACHE_TOKENS, None)
        device = chosen_device(case.device)
        # A fixed size: a cache that is left to grow is copied in the middle of somebody's answer.
        cache = paged_cache(case, demand, device)
        scheduler = scheduler_for(cache)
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
        # Nothing is ever forgotten under load, so no prompts are run for it.
        self._reuse: Reuse = PrefixReuse(cache, device, lambda _: None) if case.prefix_cache else NoReuse()
        self._fewest_shared_tokens = block_tokens(device) * (cache.checkpoint_blocks or 1)
        self._description = Description(
            backend="genai",
            execution_devices=tuple(effective.get("EXECUTION_DEVICES", "").split()),
            attention="PA",
            threads=int(effective.get("INFERENCE_NUM_THREADS", 0)) or None,
            prefix_cache=case.prefix_cache,
            # A pipeline with prompt lookup reports none.
            stop_token_ids=tuple(sorted(self._pipeline.get_config().stop_token_ids)) or stop_token_ids,
            requested=properties
            | {
                KV_CACHE_TOKENS: cache.blocks * block_tokens(device),
                MAX_BATCHED_TOKENS: scheduler.max_num_batched_tokens,
            },
            effective=effective,
            driver_cache=driver_cache,
        )
        self._numbers = itertools.count()
        self._handles: dict[Flight, Any] = {}
        self._stop_ids: dict[tuple[str, ...], set[int]] = {}
        self._gauges = Gauges("runtime")
        self._stepped_s: float | None = None

    def describe(self) -> Description:
        return self._description

    def submit(self, flight: Flight) -> None:
        ids = flight.prepared.token_ids
        flight.sent_s, flight.input_tokens, flight.token_ids = time.perf_counter(), len(ids), []
        flight.cache = "warm" if self._reuse.begin(ids, 1)[1] else "cold"
        config = generation_config(self._case, flight.workload, self._stop_set(flight.workload))
        if isinstance(self._prompter, TextPrompter):
            prompt, config.apply_chat_template = self._prompter.as_text(flight.prepared)
        else:
            prompt = ov.Tensor(np.array([ids], dtype=np.int64))
        self._handles[flight] = self._pipeline.add_request(next(self._numbers), prompt, config)

    def advance(self, wait_s: float) -> list[Flight]:
        if not self._handles:
            self._stepped_s = None
            time.sleep(wait_s)
            return []
        if self._stepped_s:
            self._gauges.client_lags_s.append(time.perf_counter() - self._stepped_s)
        self._pipeline.step()
        now_s = self._stepped_s = time.perf_counter()
        self._gauges.kv_cache_use.append((now_s, self._pipeline.get_metrics().cache_usage / 100))
        ended = [flight for flight, handle in self._handles.items() if _drain(flight, handle, now_s)]
        # Blocks can be shared once they are read, and prompts are read in their order.
        for flight in self._handles if self._case.prefix_cache else ():
            if len(flight.step_times_s) <= 1 and len(flight.prepared.token_ids) >= self._fewest_shared_tokens:
                self._reuse.end(flight.prepared.token_ids, ())
            if not flight.step_times_s:
                break
        for flight in ended:
            del self._handles[flight]
            self._reuse.end(flight.prepared.token_ids, flight.token_ids or ())
        return ended

    def cancel(self, flight: Flight) -> None:
        self._handles.pop(flight).cancel()
        # A step that finds only cancelled requests drops all that are there, so they must not meet new ones
        # in a full cache.
        while not self._handles and self._pipeline.has_non_finished_requests():
            self._pipeline.step()

    def settle(self, flights: list[Flight]) -> Gauges:
        for flight in flights:
            if ids := flight.token_ids:
                stop_ids, stop_strings = self._stop_set(flight.workload), flight.workload.stop_strings
                flight.output_tokens = len(ids)
                flight.end_token_at = self._prompter.answer_length(ids, stop_ids, stop_strings)
                flight.answer = self._prompter.decode(ids[: flight.end_token_at])
        gauges, self._gauges, self._stepped_s = self._gauges, Gauges("runtime"), None
        return gauges

    def _stop_set(self, workload: Workload) -> set[int]:
        if workload.stop_tokens not in self._stop_ids:
            extra = self._prompter.stop_ids(workload, self._case.model.vocab_size)
            self._stop_ids[workload.stop_tokens] = {*self._description.stop_token_ids, *extra}
        return self._stop_ids[workload.stop_tokens]


def _drain(flight: Flight, handle: Any, now_s: float) -> bool:
    """Takes what the step gave this request, and says whether it has ended."""
    assert flight.token_ids is not None
    before = len(flight.token_ids)
    while handle.can_read():
        for output in handle.read().values():
            flight.token_ids += output.generated_ids
    if len(flight.token_ids) > before:
        flight.step_times_s.append(now_s)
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
