"""Choose the properties and the KV cache that a pipeline is loaded with, and estimate their memory.

"PA" (PagedAttention) and "SDPA" are GenAI's two attention backends. PA keeps its KV cache in blocks of a few
tokens. A hybrid model also has layers, such as Mamba's, that keep a state of a fixed size for each sequence.
A `Demand` lists the shapes (batch, input length and output length) that a loaded model will be asked for. It
is `open_ended` if longer inputs may come too, so that the cache must be free to grow.
"""

import math
import platform
from dataclasses import dataclass

from ovbench.devices import ATTENTION, auto_properties, kind_of
from ovbench.pipelines.genai.memory import (
    CPU_BLOCK_TOKENS,
    GIB,
    kv_bytes_per_token,
    weights_need,
    worker_need,
)
from ovbench.pipelines.text.speculation import allows_prefix_cache
from ovbench.schema.backend import Demand, MemoryNeed, Shape
from ovbench.schema.case import Case, Scalar
from ovbench.schema.load import KV_CACHE_TOKENS, MAX_BATCHED_TOKENS
from ovbench.schema.model import ModelInfo

NPU_DEFAULT_PROMPT_TOKENS = 1024
NPU_DEFAULT_RESPONSE_TOKENS = 128
_NPU_LENGTH_STEP = 64
_GPU_BLOCK_TOKENS = 16
_FEWEST_CHECKPOINT_BLOCKS = 8
_MOST_CHECKPOINT_BLOCKS = 256
_SCHEDULER_STEP_TOKENS = 256
"""The most tokens in one step, by the default of GenAI's SchedulerConfig."""
# For a step of so many tokens, oneDNN has other kernels, for which a CPU repacks small matrices once more.
_SMALL_STEP_TOKENS = range(7, 81)
# Most matrices in f32 are repacked only once. "f16" is a GGUF file's, which GenAI widens.
_HELD_AS_F32 = ("fp32", "f16")
_BYTES_PER_ACTIVATION = 4


@dataclass(frozen=True)
class PagedCache:
    """The size and the settings of PagedAttention's KV cache."""

    prefix_caching: bool
    blocks: int
    """The number of blocks. 0 leaves that to the runtime."""
    states: int = 0
    """The number of a hybrid model's states. A sequence that finds none free waits, even within a batch."""
    checkpoint_blocks: int | None = None
    """A hybrid model's prefix cache keeps a state only after every so many blocks."""


def attention_candidates(case: Case) -> tuple[str, ...]:
    """Return the attention backends to try, in order. By itself, LLMPipeline falls back from PA silently."""
    if kind_of(case.device) == "NPU":
        return ("SDPA",)
    if ATTENTION in case.properties:
        return (str(case.properties[ATTENTION]),)
    if case.prefix_cache or case.speculation or case.scheduler_config:
        return ("PA",)
    if case.model.paging_loses_positions:
        return ("SDPA",)
    # OpenVINO has no PagedAttention for Apple silicon, so SDPA is the first choice there.
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        return ("SDPA",)
    return ("PA", "SDPA")


def pipeline_properties(case: Case, demand: Demand, attention: str) -> dict[str, Scalar]:
    """Return the OpenVINO properties to load with: ovbench's choices, overridden by the user's."""
    defaults: dict[str, Scalar] = {}
    if kind_of(case.device) == "NPU":
        # An NPU compiles for fixed lengths, and ends its output without an error when they are used up.
        longest_prompt = max((shape.input_tokens for shape in demand.shapes), default=0)
        longest_output = max((shape.new_tokens for shape in demand.shapes), default=0)
        defaults["MAX_PROMPT_LEN"] = _npu_length(longest_prompt, NPU_DEFAULT_PROMPT_TOKENS)
        defaults["MIN_RESPONSE_LEN"] = _npu_length(longest_output, NPU_DEFAULT_RESPONSE_TOKENS)
    else:
        defaults[ATTENTION] = attention
    defaults |= auto_properties(case.device)
    if case.speculation and not case.speculation.draft:
        defaults["prompt_lookup"] = True
    if case.threads:
        defaults["INFERENCE_NUM_THREADS"] = case.threads
    return defaults | case.properties


def compile_properties(case: Case) -> dict[str, Scalar]:
    """Return the properties for compiling a case's graph without LLMPipeline, which alone picks a backend."""
    properties = pipeline_properties(case, Demand(shapes=()), "PA")
    del properties[ATTENTION]
    return properties


def _npu_length(tokens: int, default: int) -> int:
    """Round a length up to the NPU's step, and to its default length at least."""
    rounded_up = math.ceil(tokens / _NPU_LENGTH_STEP) * _NPU_LENGTH_STEP
    return max(default, rounded_up)


def block_tokens(device: str) -> int:
    """Return the number of tokens in one block of the KV cache on this device."""
    return CPU_BLOCK_TOKENS if kind_of(device) == "CPU" else _GPU_BLOCK_TOKENS


def paged_cache(case: Case, demand: Demand, device: str) -> PagedCache:
    """Size the KV cache for the demand, unless the user gave a size.

    Without a fixed size, the runtime frees the cache after each call and regrows it inside the next.
    """
    blocks = _block_count(case, demand, device)
    caches_prefixes = _caches_prefixes(case, demand)
    layout = case.model.cache_layout
    # Only a hybrid model has both states and keys and values.
    if not (layout and layout.state_bytes and layout.values_per_token):
        return PagedCache(caches_prefixes, blocks)
    checkpoint_blocks = _checkpoint_blocks(case, device, layout.state_bytes)
    states = _state_count(case, demand, device, blocks, checkpoint_blocks)
    if not caches_prefixes:
        return PagedCache(caches_prefixes, blocks, states)
    return PagedCache(caches_prefixes, blocks, states, checkpoint_blocks)


def _caches_prefixes(case: Case, demand: Demand) -> bool:
    """Tell whether the prefix cache is on. Unless the user asked for it, it is emptied before each trial."""
    reuses_turns = demand.keep_history and allows_prefix_cache(case)
    return case.prefix_cache or reuses_turns or case.model.needs_prefix_cache


def _draft_tokens(case: Case) -> int:
    return case.speculation.tokens if case.speculation else 0


def _block_count(case: Case, demand: Demand, device: str) -> int:
    """Return the number of blocks that the user gave or the demand needs. 0 leaves it to the runtime."""
    scheduler = case.scheduler_config
    if KV_CACHE_TOKENS in case.properties:
        return math.ceil(int(case.properties[KV_CACHE_TOKENS]) / block_tokens(device))
    if scheduler and (scheduler.num_kv_blocks or scheduler.cache_size):
        return scheduler.num_kv_blocks or 0
    if demand.open_ended:
        return 0
    return _units_needed(case, demand, block_tokens(device))


def _units_needed(case: Case, demand: Demand, unit_tokens: int) -> int:
    """Count the blocks or checkpoints, of `unit_tokens` tokens each, that the largest shape needs."""
    most_units = 0
    for shape in demand.shapes:
        tokens = shape.input_tokens + shape.new_tokens + _draft_tokens(case)
        # Each sequence gets one spare.
        units_per_sequence = math.ceil(tokens / unit_tokens) + 1
        most_units = max(most_units, shape.batch * units_per_sequence)
    if _caches_prefixes(case, demand):
        # What is cached of the last request must survive while the next one is written.
        return 2 * most_units
    return most_units


def _checkpoint_blocks(case: Case, device: str, state_bytes: int) -> int:
    """Return the number of blocks between two states that a hybrid model's prefix cache keeps."""
    scheduler = case.scheduler_config
    if scheduler and scheduler.cache_interval_multiplier:
        return scheduler.cache_interval_multiplier
    # The runtime's own rule: a checkpoint is to cost about as much as one block.
    block_bytes = block_tokens(device) * kv_bytes_per_token(case, case.model, device)
    blocks = math.ceil(state_bytes / block_bytes)
    return min(max(blocks, _FEWEST_CHECKPOINT_BLOCKS), _MOST_CHECKPOINT_BLOCKS)


def _state_count(case: Case, demand: Demand, device: str, blocks: int, checkpoint_blocks: int) -> int:
    """Return the number of states to reserve for a hybrid model. 0 leaves it to the runtime."""
    scheduler = case.scheduler_config
    if scheduler and scheduler.num_linear_attention_blocks:
        return scheduler.num_linear_attention_blocks
    if demand.open_ended:
        return 0
    if _caches_prefixes(case, demand):
        for_demand = _units_needed(case, demand, checkpoint_blocks * block_tokens(device))
        for_all_blocks = math.ceil(blocks / checkpoint_blocks)
        return max(for_demand, for_all_blocks)
    # While draft tokens are verified, each token of the step has a state too.
    draft_tokens = _draft_tokens(case)
    states_per_sequence = draft_tokens + 2 if draft_tokens else 1
    sequences = max((shape.batch for shape in demand.shapes), default=0)
    # One spare state: the runtime reports the use of states or of blocks, whichever is higher, so its cache
    # usage would otherwise read 100%.
    return states_per_sequence * sequences + 1


def memory_needs(case: Case, demand: Demand) -> dict[str, MemoryNeed]:
    """Estimate the memory of a loaded case by device, since a draft model may have its own."""
    cache = paged_cache(case, demand, case.device)
    need = worker_need(case.model, case.device) + _need_to_generate(
        case, demand, cache, case.model, case.device
    )
    needs = {case.device: need + MemoryNeed(cache_bytes=_bytes_beside_blocks(case, cache))}
    if case.speculation and (draft := case.speculation.draft):
        device = case.speculation.draft_device or case.device
        draft_need = weights_need(draft, device) + _need_to_generate(case, demand, cache, draft, device)
        needs[device] = needs.get(device, MemoryNeed()) + draft_need
    return needs


def _need_to_generate(
    case: Case, demand: Demand, cache: PagedCache, model: ModelInfo, device: str
) -> MemoryNeed:
    """Estimate what generating adds to the weights of the case's model, or of its draft model."""
    blocks_bytes = cache.blocks * block_tokens(device) * kv_bytes_per_token(case, model, device)
    if device != "CPU":
        return MemoryNeed(cache_bytes=blocks_bytes)
    second_copy_bytes = 0
    if model.footprint and model.weights not in _HELD_AS_F32 and _has_small_steps(case, demand):
        second_copy_bytes = model.footprint.small_matrix_bytes
    activation_bytes = [_activation_bytes(case, demand, model, shape) for shape in demand.shapes]
    return MemoryNeed(
        weights_bytes=second_copy_bytes,
        cache_bytes=blocks_bytes,
        activation_bytes=max(activation_bytes, default=0),
    )


def _has_small_steps(case: Case, demand: Demand) -> bool:
    """Tell whether some step will take a few dozen tokens: a short prompt, a part of one, or a batch's."""
    if demand.open_ended or demand.keep_history or case.prefix_cache or _step_limit(case, demand):
        return True
    for shape in demand.shapes:
        decode_tokens = shape.batch * (1 + _draft_tokens(case))
        if _prefill_tokens(shape) in _SMALL_STEP_TOKENS or decode_tokens in _SMALL_STEP_TOKENS:
            return True
    return False


def _prefill_tokens(shape: Shape) -> int:
    return shape.batch // shape.beams * shape.input_tokens


def _step_limit(case: Case, demand: Demand) -> int | None:
    """Return the most tokens that one step takes, or None if all prompts of a batch are read at once."""
    if demand.is_load_test:
        return int(case.properties.get(MAX_BATCHED_TOKENS) or _SCHEDULER_STEP_TOKENS)
    if case.scheduler_config:
        return case.scheduler_config.max_num_batched_tokens or _SCHEDULER_STEP_TOKENS
    return None


def _activation_bytes(case: Case, demand: Demand, model: ModelInfo, shape: Shape) -> float:
    """Estimate the activations of a shape's largest step, which is its prefill."""
    if model.activations is None:
        return 0
    tokens = _prefill_tokens(shape)
    if step_limit := _step_limit(case, demand):
        tokens = min(tokens, step_limit)
    values_per_token = model.activations.per_token
    is_pageable = model.cache_layout is None or model.cache_layout.pageable
    if attention_candidates(case)[0] == "SDPA" or not is_pageable:
        values_per_token += model.activations.per_token_pair * shape.input_tokens
    return tokens * values_per_token * _BYTES_PER_ACTIVATION


def _bytes_beside_blocks(case: Case, cache: PagedCache) -> int:
    """Return the size of a whole cache that was given in GB, or else that of a hybrid model's states."""
    scheduler = case.scheduler_config
    if scheduler and scheduler.cache_size and not cache.blocks:
        return scheduler.cache_size * GIB
    layout = case.model.cache_layout
    return cache.states * layout.state_bytes if layout else 0
