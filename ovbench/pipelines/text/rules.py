"""Decide which cases and workloads cannot run, and why.

Each `why_` function returns the error to show, or None if it finds nothing wrong. This imports no OpenVINO,
so that a plan can be checked anywhere. "PA" (PagedAttention) and "SDPA" are GenAI's two attention backends.
A model's `needs_prefix_cache` says that it has Mamba layers. A `Demand` lists the shapes (batch, input length
and output length) that a loaded model will be asked for.
"""

from collections.abc import Iterator, Sequence

from ovbench.devices import ATTENTION, kind_of, runs_on_cpu_threads
from ovbench.pipelines.genai.memory import memory_text, room_bytes, why_model_does_not_fit
from ovbench.pipelines.text.prompting import check_length
from ovbench.pipelines.text.sizing import attention_candidates, memory_needs
from ovbench.pipelines.text.speculation import (
    speculation_conflict,
    why_head_cannot_draft,
    why_models_cannot_speculate,
)
from ovbench.schema.backend import Demand, MemoryNeed
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.load import KV_CACHE_TOKENS
from ovbench.schema.machine import Device
from ovbench.schema.model import ModelInfo
from ovbench.schema.text import counted

_INTEGER_PRECISIONS = ("u", "i")
"""The first letters of u8, i8 and their like."""
_NEED_PAGED_ATTENTION = (
    "--attention PA, --prefix-cache, speculative decoding, scheduler settings and `ovbench load` need that."
)


def why_case_is_impossible(case: Case) -> InputError | None:
    """Check a case by its settings alone, before its model is exported."""
    if conflict := _settings_conflict(case):
        return InputError(conflict, "Change one of these settings.")
    return None


def _settings_conflict(case: Case) -> str | None:
    """Describe the first pair of the case's settings that do not go together, or return None."""
    on_npu = kind_of(case.device) == "NPU"
    attention = case.properties.get(ATTENTION)
    uses_sdpa = on_npu or attention == "SDPA"
    kv_precision = str(case.properties.get("KV_CACHE_PRECISION")).lower()
    if case.threads and not runs_on_cpu_threads(case.device):
        return f"--threads means nothing on {case.device}."
    if on_npu and attention == "PA":
        return "an NPU has no PagedAttention."
    if on_npu and kv_precision.startswith(_INTEGER_PRECISIONS):
        return "an NPU's KV cache has no scales, so whole numbers in it would give wrong tokens."
    if case.prefix_cache and uses_sdpa:
        return "--prefix-cache needs PagedAttention, not SDPA."
    if case.speculation and (conflict := speculation_conflict(case, case.speculation)):
        return conflict
    if case.lora and case.model.format == "gguf":
        return "OpenVINO GenAI would silently ignore a LoRA adapter on a GGUF file."
    if case.scheduler_config and uses_sdpa:
        return "scheduler settings need PagedAttention, not SDPA."
    if case.speculation and case.speculation.lookup_ngram and on_npu:
        return "an NPU has no prompt lookup."
    return None


def why_workload_is_impossible(case: Case, workload: Workload, input_tokens: int | None) -> InputError | None:
    """Check whether a case can run a workload. If `input_tokens` is None, the length is not checked."""
    if input_tokens is not None:
        try:
            check_length(case, workload, input_tokens)
        except InputError as error:
            return error
    if workload.batch * workload.beams > 1 and (batch_error := _why_only_one_sequence(case)):
        return batch_error
    if case.model.format == "server" and workload.formatting.chat_template:
        return InputError(
            "a server applies its own chat template.",
            "Start it with that file, and leave out --chat-template.",
        )
    if workload.beams > 1 and (beam_error := _why_beams_are_impossible(case, workload)):
        return beam_error
    layout = case.model.cache_layout
    if layout and layout.state_bytes and case.prefix_cache and workload.depth and workload.batch > 1:
        return InputError(
            "OpenVINO GenAI computes a hybrid model wrongly where a batch goes on from one cached state.",
            "Use --batch 1, or leave out --prefix-cache or --depth.",
        )
    if head_error := why_head_cannot_draft(case, workload, input_tokens):
        return head_error
    if workload.image_count:
        return _why_pictures_are_impossible(case, workload)
    return None


def _why_only_one_sequence(case: Case) -> InputError | None:
    """Return the error for a case that takes neither a batch nor beams, or None if it takes them."""
    if case.model.format == "server":
        return InputError(
            "a server is asked for one sequence at a time.",
            "Use --batch 1 and --beams 1. `ovbench load` sends many requests at once.",
        )
    if kind_of(case.device) == "NPU":
        return InputError("an NPU runs one sequence at a time.", "Use --batch 1 and --beams 1.")
    if case.model.kind == "vision":
        return InputError(
            "VLMPipeline gives the tokens of one sequence at a time.",
            "Use --batch 1 and --beams 1. `ovbench load` sends many requests at once.",
        )
    return None


def _why_beams_are_impossible(case: Case, workload: Workload) -> InputError | None:
    if case.speculation:
        return InputError("beam search does not work with speculative decoding.", "Use --beams 1.")
    if workload.prompt.json_schema:
        return InputError(
            "OpenVINO GenAI's beam search would silently ignore a JSON Schema.", "Use --beams 1."
        )
    if workload.sampling.temperature:
        return InputError("beam search does not sample.", "Use --beams 1, or leave out --temperature.")
    return None


def _why_pictures_are_impossible(case: Case, workload: Workload) -> InputError | None:
    if case.model.kind != "vision":
        return InputError(
            f'prompt "{workload.prompt.id}" has a picture, which {case.model.name} cannot take.',
            "Give a vision-language model on this machine, or remove the picture.",
        )
    if workload.input_tokens or workload.depth or workload.max_input_tokens:
        return InputError(
            "a prompt with a picture cannot be made to a length.",
            "Leave out --input-tokens and --depth. --image-size sets the size of a picture.",
        )
    return None


def why_unloadable(case: Case, users: int | None) -> InputError | None:
    """Check a case against what its exported model turned out to be. `users` is set for a load test."""
    models = case.models
    if case.speculation and any(model.has_random_weights for model in models):
        return InputError(
            "the gain from speculative decoding depends on the text, and random weights write none.",
            "Leave out --draft-model and --prompt-lookup, or use the real weights.",
        )
    has_mamba = any(model.needs_prefix_cache for model in models)
    is_load_without_prefix_cache = users and not case.prefix_cache
    if has_mamba and (case.speculation or is_load_without_prefix_cache):
        return InputError(
            "OpenVINO GenAI computes Mamba layers wrongly under PagedAttention without its prefix cache.",
            "Leave out speculative decoding, and give `ovbench load` --prefix-cache.",
        )
    if case.speculation and (error := why_models_cannot_speculate(case, case.speculation)):
        return error
    if users and case.speculation and case.speculation.head == "dflash":
        return InputError("a DFlash head serves one request at a time.", "Measure it with `ovbench run`.")
    # The checks below matter only where PagedAttention is the one choice, as it is in a load test.
    if "SDPA" in attention_candidates(case) and not users:
        return None
    for model in models:
        if error := _why_paged_attention_fails(model):
            return error
    return None


def _why_paged_attention_fails(model: ModelInfo) -> InputError | None:
    if model.cache_layout and not model.cache_layout.pageable:
        return InputError(
            f"{model.source} has no fused attention in its graph, so PagedAttention cannot take it. "
            f"{_NEED_PAGED_ATTENTION}",
            "Run it without those. A newer optimum-intel may export it with fused attention.",
        )
    if model.paging_loses_positions:
        return InputError(
            f"the graph of {model.source} ignores position_ids, so PagedAttention would give wrong text. "
            f"{_NEED_PAGED_ATTENTION}",
            "Run it without those, and it uses SDPA. A newer OpenVINO or optimum-intel may mend it.",
        )
    return None


def why_memory_is_short(
    case: Case, demand: Demand, devices: Sequence[Device], available_bytes: int, lengths_fix: str
) -> InputError | None:
    """Check that what the case has to hold fits each device, for a demand of one shape.

    `available_bytes` is the machine's free main memory. `lengths_fix` is the advice to give if the shape is
    what takes too much.

    The runtime's own check is not enough: it compares the cache with the installed memory, not with what is
    free, and the cache then fills that memory trial by trial.
    """
    (shape,) = demand.shapes
    for device, need in memory_needs(case, demand).items():
        room = room_bytes(device, devices, available_bytes)
        if need.least_bytes <= room:
            continue
        if error := why_model_does_not_fit(need, device, room):
            return error
        cause = f"{_sizes_in_words(need)}, but {device} has {memory_text(room)} of memory available."
        if KV_CACHE_TOKENS in case.properties:
            return InputError(cause, "Lower --kv-cache-tokens.")
        tokens = shape.input_tokens + shape.new_tokens
        sequences = counted(shape.batch, "sequence")
        return InputError(f"for {sequences} of {tokens:,} tokens, {cause}", lengths_fix)
    return None


def _sizes_in_words(need: MemoryNeed) -> str:
    weights = f"the weights take {memory_text(need.weights_bytes)}"
    cache = f"the KV cache {memory_text(need.cache_bytes)}"
    working_bytes = need.activation_bytes + need.runtime_bytes
    working = f"the runtime with its activations {memory_text(working_bytes)}"
    if not working_bytes:
        return f"{weights} and {cache}"
    if not need.cache_bytes:
        return f"{weights} and {working}"
    return f"{weights}, {cache} and {working}"


def cautions(cases: Sequence[Case]) -> Iterator[str]:
    """Yield what the user should hear before waiting for these cases."""
    if any(_compiles_despite_warm_cache(case) for case in cases):
        yield (
            "On a CPU the default attention, PagedAttention, compiles the model again even with a full "
            "compile cache, so warm will be no faster than cold. --attention SDPA uses the cache."
        )


def _compiles_despite_warm_cache(case: Case) -> bool:
    if case.compile_cache != "warm" or kind_of(case.device) != "CPU":
        return False
    return ATTENTION not in case.properties and attention_candidates(case)[0] == "PA"
