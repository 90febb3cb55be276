"""Build GenAI's settings for one generation, and read the counters in its result."""

import statistics
from collections.abc import Sequence
from typing import Any

import openvino_genai as genai

from ovbench.pipelines.genai.timing import TIME_DIGITS
from ovbench.pipelines.text.grammar import schema_for_genai
from ovbench.schema.case import Case, Workload
from ovbench.schema.trial import speculation_counts


def base_config(case: Case, max_new_tokens: int) -> Any:
    """Return a greedy GenerationConfig with the case's settings for speculative decoding."""
    # A fresh config: keyword arguments to generate() would inherit the model's sampling defaults.
    config = genai.GenerationConfig()
    config.max_new_tokens = max_new_tokens
    if case.speculation and case.speculation.confidence:
        config.assistant_confidence_threshold = case.speculation.confidence
    elif case.speculation:
        config.num_assistant_tokens = case.speculation.tokens
        config.max_ngram_size = case.speculation.lookup_ngram or 0
    if case.speculation and case.speculation.tree_depth:
        config.tree_depth = case.speculation.tree_depth
        config.branching_factor = case.speculation.branching_factor or 1
    return config


def generation_config(case: Case, workload: Workload, stop_ids: set[int]) -> Any:
    """Return the GenerationConfig of a workload. In fixed mode it runs on past any end token."""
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


def ended_at_trimmed_stop(ids: Sequence[int], workload: Workload) -> bool:
    """Tell whether generated ids that hold no end token and no stop string have ended at one all the same.

    GenAI takes the spaces and line breaks off the end of a stop string, even when told to include it.
    """
    may_be_trimmed = any(stop.endswith((" ", "\n")) for stop in workload.stop_strings)
    return workload.mode == "eos" and may_be_trimmed and len(ids) < workload.max_new_tokens


def inference_times(result: Any) -> dict[str, float]:
    """Return the inference time of the first step and the mean of the later ones, as fields of Generation.

    A time that the runtime does not report is left out.
    """
    durations_us = list(result.perf_metrics.raw_metrics.token_infer_durations)
    first_us = durations_us[0] if durations_us else 0
    later_us = statistics.fmean(durations_us[1:] or [0])
    times = {}
    if first_us > 0:
        times["first_inference_ms"] = round(first_us / 1000, TIME_DIGITS)
    if later_us > 0:
        times["later_inference_ms"] = round(later_us / 1000, TIME_DIGITS)
    return times


def grammar_ms(result: Any, attention: str | None, ttft_ms: float, *, is_first: bool) -> float | None:
    """Return the time that a call took to compile its JSON Schema's grammar, or None if that is unknown.

    `attention` is GenAI's attention backend, "PA" or "SDPA". `is_first` marks the first such call of a
    process, which also sets up the compiler.
    """
    metrics = result.perf_metrics
    if attention == "SDPA":
        # This backend has no counter for it, but compiles between the first inference and the first token.
        inference_ms = inference_times(result).get("first_inference_ms")
        if inference_ms is None:
            return None
        return round(ttft_ms - inference_ms, TIME_DIGITS)
    compile_times_us = list(metrics.raw_metrics.grammar_compile_times)
    if not compile_times_us:
        return None
    total_us: float = max(compile_times_us)
    if is_first:
        total_us += sum(metrics.get_grammar_compiler_init_times().values())
    return total_us / 1000


def drafting_counts(case: Case, result: Any) -> dict[str, int]:
    """Count the draft tokens of speculative decoding and the accepted ones, as fields of Generation.

    The dict is empty without speculative decoding, or if the counts cannot be known.
    """
    if not case.speculation:
        return {}
    lengths = [len(ids) for ids in result.tokens]
    step_tokens = result.perf_metrics.raw_metrics.m_batch_sizes
    counters = result.extended_perf_metrics
    if case.speculation.head == "dflash":
        # Its counters stay at 0.
        drafted = drafted_in_blocks(step_tokens, case.speculation.tokens)
        accepted = sum(lengths) - len(step_tokens)
    elif hasattr(counters, "get_num_draft_tokens"):
        drafted = counters.get_num_draft_tokens()
        accepted = counters.get_num_accepted_tokens()
    elif case.speculation.draft:
        return {}
    else:
        # Prompt lookup reports nothing. Each step after the first checks a full row of candidates, padded
        # where it found too few. Each step also gives a sequence one token that was no draft.
        drafted = (len(step_tokens) - 1) * len(lengths) * case.speculation.tokens
        accepted = sum(lengths) - len(lengths) * len(step_tokens)
    # The runtime's counts lack the last step.
    completed_counts = speculation_counts(lengths, step_tokens, drafted, accepted)
    if completed_counts is None:
        return {}
    drafted, accepted = completed_counts
    return {"drafted_tokens": drafted, "accepted_tokens": accepted}


def drafted_in_blocks(step_tokens: Sequence[int], block_tokens: int) -> int:
    """Count a DFlash head's draft tokens: a block for each step after the first, up to the last token."""
    drafted = 0
    remaining = sum(step_tokens[1:])
    for tokens in step_tokens[1:]:
        drafted += min(block_tokens, remaining - 1)
        remaining -= tokens
    return drafted
