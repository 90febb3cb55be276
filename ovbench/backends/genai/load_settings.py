"""The properties that a pipeline is loaded with, for each kind of device."""

import math
from dataclasses import dataclass

from ovbench.backends.device_rules import ATTENTION, kind_of
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case, Scalar

NPU_DEFAULT_PROMPT_TOKENS = 1024
NPU_DEFAULT_RESPONSE_TOKENS = 128
_NPU_LENGTH_STEP = 64
_CPU_BLOCK_TOKENS = 32
_GPU_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class PagedCache:
    prefix_caching: bool
    blocks: int
    """0 leaves the size to the runtime."""


def attention_candidates(case: Case) -> tuple[str, ...]:
    """In the order to try. Left to itself, LLMPipeline falls back from PA without telling."""
    if kind_of(case.device) == "NPU":
        return ("SDPA",)
    if ATTENTION in case.properties:
        return (str(case.properties[ATTENTION]),)
    return ("PA",) if case.prefix_cache or case.speculation or case.scheduler_config else ("PA", "SDPA")


def pipeline_properties(case: Case, demand: Demand, attention: str) -> dict[str, Scalar]:
    """Our choices, then the user's over them."""
    ours: dict[str, Scalar] = {}
    kind = kind_of(case.device)
    if kind == "NPU":
        # An NPU compiles for fixed lengths, and ends its output without an error when they are used up.
        longest_prompt = max((shape.input_tokens for shape in demand.shapes), default=0)
        longest_output = max((shape.new_tokens for shape in demand.shapes), default=0)
        ours["MAX_PROMPT_LEN"] = _npu_length(longest_prompt, NPU_DEFAULT_PROMPT_TOKENS)
        ours["MIN_RESPONSE_LEN"] = _npu_length(longest_output, NPU_DEFAULT_RESPONSE_TOKENS)
    else:
        ours[ATTENTION] = attention
    if kind == "AUTO":
        # Otherwise the first trials run on the CPU while the GPU compiles, and a failing device is swapped.
        ours |= {"ENABLE_STARTUP_FALLBACK": False, "ENABLE_RUNTIME_FALLBACK": False}
    if case.speculation and not case.speculation.draft:
        ours["prompt_lookup"] = True
    if case.threads:
        ours["INFERENCE_NUM_THREADS"] = case.threads
    return ours | case.properties


def block_tokens(device: str) -> int:
    return _CPU_BLOCK_TOKENS if kind_of(device) == "CPU" else _GPU_BLOCK_TOKENS


def paged_cache(case: Case, demand: Demand) -> PagedCache:
    """Without a fixed size, the runtime frees the cache after each call and regrows it inside the next."""
    block = block_tokens(case.device)
    caching = case.prefix_cache or demand.keep_history
    if (given := case.scheduler_config) and (given.num_kv_blocks or given.cache_size):
        return PagedCache(caching, given.num_kv_blocks or 0)
    if demand.open_ended:
        return PagedCache(caching, blocks=0)
    guessed = case.speculation.tokens if case.speculation else 0
    blocks = max(
        (
            shape.batch * (math.ceil((shape.input_tokens + shape.new_tokens + guessed) / block) + 1)
            for shape in demand.shapes
        ),
        default=0,
    )
    # With caching, the last request's blocks must survive while the next one is written.
    return PagedCache(caching, 2 * blocks if caching else blocks)


def _npu_length(tokens: int, default: int) -> int:
    return max(default, math.ceil(tokens / _NPU_LENGTH_STEP) * _NPU_LENGTH_STEP)
