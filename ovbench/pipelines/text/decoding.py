"""How one call generates: its settings, what it reuses of earlier calls, and what it counts."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import openvino_genai as genai

from ovbench.pipelines.text.grammar import schema_for_genai
from ovbench.pipelines.text.sizing import PagedCache, block_tokens
from ovbench.schema.case import Case, Workload
from ovbench.schema.trial import speculation_counts

Ids = tuple[int, ...]


def base_config(case: Case, max_new_tokens: int) -> Any:
    # A fresh config: keyword arguments to generate() would inherit the model's sampling defaults.
    config = genai.GenerationConfig()
    config.max_new_tokens = max_new_tokens
    if case.speculation and case.speculation.confidence:
        config.assistant_confidence_threshold = case.speculation.confidence
    elif case.speculation:
        config.num_assistant_tokens = case.speculation.tokens
        config.max_ngram_size = case.speculation.lookup_ngram or 0
    return config


def generation_config(case: Case, workload: Workload, stop_ids: set[int]) -> Any:
    config = base_config(case, workload.max_new_tokens)
    config.stop_token_ids = stop_ids
    config.num_beams = workload.beams
    # Not min_new_tokens, which masks the end token and so changes the text.
    config.ignore_eos = workload.mode == "fixed"
    if workload.mode == "eos" and workload.stop_strings:
        config.stop_strings = set(workload.stop_strings)
        config.include_stop_str_in_output = True
    if schema := workload.prompt.json_schema:
        reworded = schema_for_genai(schema, genai.__version__)
        config.structured_output_config = genai.StructuredOutputConfig(json_schema=reworded)
    sampling = workload.sampling
    config.repetition_penalty = sampling.repetition_penalty
    if sampling.temperature > 0:
        config.do_sample = True
        config.temperature = sampling.temperature
        config.top_p = sampling.top_p
        config.top_k = sampling.top_k or config.top_k
        config.rng_seed = sampling.seed
    return config


def inference_times(result: Any) -> dict[str, float]:
    """The runtime keeps one time for each step, in microseconds."""
    first, *later = list(result.perf_metrics.raw_metrics.token_infer_durations) or [0]
    times = {"first_inference_ms": first, "later_inference_ms": statistics.fmean(later or [0])}
    return {key: round(microseconds / 1000, 4) for key, microseconds in times.items() if microseconds > 0}


def grammar_ms(result: Any, attention: str | None, *, is_first: bool) -> float | None:
    """Of a call that had to compile its grammar. The first of a process also sets up the compiler."""
    metrics = result.perf_metrics
    if attention == "SDPA":
        # It has no counter, but compiles between the first inference and the first token.
        inference_ms = inference_times(result).get("first_inference_ms")
        return inference_ms and round(metrics.get_ttft().mean - inference_ms, 4)
    compiling_us = list(metrics.raw_metrics.grammar_compile_times)
    setting_up_us = sum(metrics.get_grammar_compiler_init_times().values()) * is_first
    return (max(compiling_us) + setting_up_us) / 1000 if compiling_us else None


def drafting_counts(case: Case, result: Any) -> dict[str, int]:
    if not case.speculation:
        return {}
    lengths, steps = [len(ids) for ids in result.tokens], result.perf_metrics.raw_metrics.m_batch_sizes
    counters = result.extended_perf_metrics
    if hasattr(counters, "get_num_draft_tokens"):
        drafted, accepted = counters.get_num_draft_tokens(), counters.get_num_accepted_tokens()
    elif case.speculation.draft:
        return {}
    else:
        # Prompt lookup reports nothing. Each step after the first checks a full row of candidates, padded
        # where it found too few.
        drafted = (len(steps) - 1) * len(lengths) * case.speculation.tokens
        accepted = sum(lengths) - len(lengths) * len(steps)
    counts = speculation_counts(lengths, steps, drafted, accepted)
    return {"drafted_tokens": counts[0], "accepted_tokens": counts[1]} if counts else {}


class Reuse(Protocol):
    def begin(self, ids: Ids, sequences: int) -> tuple[Ids, bool]:
        """The ids to send, and whether some of the prompt is cached."""

    def end(self, ids: Ids, generated: Sequence[int]) -> None: ...

    def forget(self) -> None: ...


class NoReuse:
    def begin(self, ids: Ids, sequences: int) -> tuple[Ids, bool]:
        return ids, False

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        pass

    def forget(self) -> None:
        pass


class PrefixReuse:
    """PagedAttention's prefix cache. The runtime reports no hits, so they are worked out from the ids."""

    def __init__(self, cache: PagedCache, device: str, run_prompts: Callable[[Sequence[Ids]], None]) -> None:
        self._blocks = cache.blocks
        self._piece_tokens = block_tokens(device) * (cache.checkpoint_blocks or 1)
        self._run_prompts = run_prompts
        self._beginnings: set[Ids] = set()

    def begin(self, ids: Ids, sequences: int) -> tuple[Ids, bool]:
        return ids, any(ids[: len(beginning)] == beginning for beginning in self._beginnings)

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        # A block or a checkpoint is found only by all that it holds. The last token was never read.
        self._beginnings.add((*ids, *generated[:-1])[: self._piece_tokens])

    def forget(self) -> None:
        # There is no call that clears this cache. But every sequence takes a block of its own, so as many
        # distinct tiny prompts as there are blocks overwrite it all, in one cheap step.
        if self._beginnings and self._blocks:
            self._run_prompts([divmod(block, 100) for block in range(self._blocks)])
            self._beginnings.clear()


class StateReuse:
    """SDPA's chat mode, which keeps the state of one sequence and takes only the ids that follow it."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._held: Ids = ()

    def begin(self, ids: Ids, sequences: int) -> tuple[Ids, bool]:
        held, self._held = self._held, ()
        if sequences == 1 and held and len(ids) > len(held) and ids[: len(held)] == held:
            return ids[len(held) :], True
        self._pipeline.finish_chat()
        if sequences == 1:
            self._pipeline.start_chat()
        return ids, False

    def end(self, ids: Ids, generated: Sequence[int]) -> None:
        self._held = (*ids, *generated)

    def forget(self) -> None:
        self._held = ()
