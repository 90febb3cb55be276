"""The properties and the KV cache that a pipeline is loaded with, and the memory that they take."""

import math
import platform
from dataclasses import dataclass

from ovbench.devices import ATTENTION, auto_properties, kind_of
from ovbench.pipelines.genai.memory import GIB, token_bytes, weights_bytes
from ovbench.schema.backend import Demand, MemoryNeed
from ovbench.schema.case import Case, Scalar
from ovbench.schema.load import KV_CACHE_TOKENS

NPU_DEFAULT_PROMPT_TOKENS = 1024
NPU_DEFAULT_RESPONSE_TOKENS = 128
_NPU_LENGTH_STEP = 64
_CPU_BLOCK_TOKENS = 32
_GPU_BLOCK_TOKENS = 16
_FEWEST_BLOCKS_APART, _MOST_BLOCKS_APART = 8, 256


@dataclass(frozen=True)
class PagedCache:
    prefix_caching: bool
    blocks: int
    """0 leaves the size to the runtime."""
    states: int = 0
    """Of a hybrid model. A sequence that finds none free has to wait, even within a batch."""
    checkpoint_blocks: int | None = None
    """A hybrid model's prefix cache keeps a state only after every so many blocks."""


def attention_candidates(case: Case) -> tuple[str, ...]:
    """In the order to try. Left to itself, LLMPipeline falls back from PA without telling."""
    if kind_of(case.device) == "NPU":
        return ("SDPA",)
    if ATTENTION in case.properties:
        return (str(case.properties[ATTENTION]),)
    if case.prefix_cache or case.speculation or case.scheduler_config:
        return ("PA",)
    if case.model.paging_loses_positions:
        return ("SDPA",)
    # OpenVINO has no PagedAttention for Apple silicon, so SDPA is no fall-back there.
    return ("SDPA",) if (platform.system(), platform.machine()) == ("Darwin", "arm64") else ("PA", "SDPA")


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
    ours |= auto_properties(case.device)
    if case.speculation and not case.speculation.draft:
        ours["prompt_lookup"] = True
    if case.threads:
        ours["INFERENCE_NUM_THREADS"] = case.threads
    return ours | case.properties


def block_tokens(device: str) -> int:
    return _CPU_BLOCK_TOKENS if kind_of(device) == "CPU" else _GPU_BLOCK_TOKENS


def paged_cache(case: Case, demand: Demand, device: str) -> PagedCache:
    """Without a fixed size, the runtime frees the cache after each call and regrows it inside the next."""
    block, given = block_tokens(device), case.scheduler_config
    # Unless the user asked for it, that cache is emptied before each trial.
    caching = case.prefix_cache or demand.keep_history or case.model.needs_prefix_cache
    guessed = case.speculation.tokens if case.speculation else 0

    def pieces(tokens_in_each: int) -> int:
        most = max(
            (
                each.batch * (math.ceil((each.input_tokens + each.new_tokens + guessed) / tokens_in_each) + 1)
                for each in demand.shapes
            ),
            default=0,
        )
        # With caching, the last request's must survive while the next one is written.
        return 2 * most if caching else most

    if KV_CACHE_TOKENS in case.properties:
        blocks = math.ceil(int(case.properties[KV_CACHE_TOKENS]) / block)
    elif given and (given.num_kv_blocks or given.cache_size):
        blocks = given.num_kv_blocks or 0
    else:
        blocks = 0 if demand.open_ended else pieces(block)
    layout = case.model.cache_layout
    if not (layout and layout.state_bytes and layout.values_per_token):
        return PagedCache(caching, blocks)
    # The runtime's own rule: a checkpoint is to cost about as much as one block.
    apart = math.ceil(layout.state_bytes / (block * token_bytes(case, case.model, device)))
    apart = min(max(apart, _FEWEST_BLOCKS_APART), _MOST_BLOCKS_APART)
    apart = (given and given.cache_interval_multiplier) or apart
    if given and given.num_linear_attention_blocks:
        states = given.num_linear_attention_blocks
    elif demand.open_ended:
        states = 0
    elif caching:
        states = max(pieces(apart * block), math.ceil(blocks / apart))
    else:
        # While guesses are checked, each token of the step has a state too.
        each = guessed + 2 if guessed else 1
        # The runtime's gauge shows the fuller of states and blocks, so without a spare it would read full.
        states = each * max((shape.batch for shape in demand.shapes), default=0) + 1
    return PagedCache(caching, blocks, states, apart if caching else None)


def _npu_length(tokens: int, default: int) -> int:
    return max(default, math.ceil(tokens / _NPU_LENGTH_STEP) * _NPU_LENGTH_STEP)


def memory_needs(case: Case, demand: Demand) -> dict[str, MemoryNeed]:
    """By device, since a draft model may have its own."""
    cache, given, guessing = paged_cache(case, demand, case.device), case.scheduler_config, case.speculation
    layout = case.model.cache_layout
    # Beside the blocks: a hybrid model's states, or all of a cache that was given in GB.
    other_bytes = cache.states * layout.state_bytes if layout else 0
    if given and given.cache_size and not cache.blocks:
        other_bytes = given.cache_size * GIB
    needs = {case.device: MemoryNeed(0, other_bytes)}
    models = [(case.model, case.device)]
    if guessing and guessing.draft:
        models.append((guessing.draft, guessing.draft_device or case.device))
    for model, device in models:
        weights = weights_bytes(model, device)
        blocks = cache.blocks * block_tokens(device) * token_bytes(case, model, device)
        before = needs.get(device, MemoryNeed(0, 0))
        needs[device] = MemoryNeed(before.weights_bytes + weights, before.cache_bytes + blocks)
    return needs
