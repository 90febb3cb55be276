"""Which cases and workloads cannot run, and why. Free of OpenVINO, so that a plan can be checked anywhere."""

from collections.abc import Iterator, Sequence

from ovbench.devices import ATTENTION, kind_of, runs_on_cpu_threads
from ovbench.pipelines.genai.memory import SMALLER_WEIGHTS, memory_text, room_bytes
from ovbench.pipelines.text.prompting import check_length
from ovbench.pipelines.text.sizing import attention_candidates, memory_needs
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.load import KV_CACHE_TOKENS
from ovbench.schema.machine import Device
from ovbench.schema.text import counted


def why_case_is_impossible(case: Case) -> InputError | None:
    on_npu, attention = kind_of(case.device) == "NPU", case.properties.get(ATTENTION)
    guessing = case.speculation
    rules = (
        (case.threads and not runs_on_cpu_threads(case.device), f"--threads means nothing on {case.device}."),
        (on_npu and attention == "PA", "an NPU has no PagedAttention."),
        (
            on_npu and str(case.properties.get("KV_CACHE_PRECISION")).lower().startswith(("u", "i")),
            "an NPU's KV cache has no scales, so whole numbers in it would give wrong tokens.",
        ),
        (
            case.prefix_cache and (on_npu or attention == "SDPA"),
            "--prefix-cache needs PagedAttention, not SDPA.",
        ),
        (
            guessing and guessing.draft and guessing.lookup_ngram,
            "a draft model and prompt lookup exclude each other.",
        ),
        (
            guessing
            and guessing.draft
            and "NPU" in (kind_of(case.device), kind_of(guessing.draft_device or "")),
            "with a draft model and an NPU, OpenVINO GenAI misses end tokens and reports wrong timings.",
        ),
        (
            guessing and attention == "SDPA",
            "speculative decoding needs PagedAttention, not SDPA.",
        ),
        (
            guessing and guessing.draft and guessing.draft.format == "gguf",
            "OpenVINO GenAI takes only IR as a draft model, not a GGUF file.",
        ),
        (
            case.lora and case.model.format == "gguf",
            "OpenVINO GenAI would silently ignore a LoRA adapter on a GGUF file.",
        ),
        (
            case.scheduler_config and (on_npu or attention == "SDPA"),
            "scheduler settings need PagedAttention, not SDPA.",
        ),
        (guessing and guessing.lookup_ngram and on_npu, "an NPU has no prompt lookup."),
    )
    return next(
        (InputError(cause, "Change one of these settings.") for broken, cause in rules if broken), None
    )


def why_workload_is_impossible(case: Case, workload: Workload, input_tokens: int | None) -> InputError | None:
    """Without `input_tokens`, its length is not checked."""
    try:
        if input_tokens is not None:
            check_length(case, workload, input_tokens)
    except InputError as error:
        return error
    if case.model.format == "server" and workload.batch * workload.beams > 1:
        return InputError(
            "a server is asked for one sequence at a time.",
            "Use --batch 1 and --beams 1. `ovbench load` sends many requests at once.",
        )
    if case.model.format == "server" and workload.formatting.chat_template:
        return InputError(
            "a server applies its own chat template.",
            "Start it with that file, and leave out --chat-template.",
        )
    if kind_of(case.device) == "NPU" and workload.batch * workload.beams > 1:
        return InputError("an NPU runs one sequence at a time.", "Use --batch 1 and --beams 1.")
    if case.model.kind == "vision" and workload.batch * workload.beams > 1:
        return InputError(
            "VLMPipeline gives the tokens of one sequence at a time.",
            "Use --batch 1 and --beams 1. `ovbench load` sends many requests at once.",
        )
    if workload.beams > 1 and case.speculation:
        return InputError("beam search does not work with speculative decoding.", "Use --beams 1.")
    if workload.beams > 1 and workload.prompt.json_schema:
        return InputError(
            "OpenVINO GenAI's beam search would silently ignore a JSON Schema.", "Use --beams 1."
        )
    if workload.beams > 1 and workload.sampling.temperature:
        return InputError("beam search does not sample.", "Use --beams 1, or leave out --temperature.")
    return _why_pictures_are_impossible(case, workload) if workload.image_count else None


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
    draft = case.speculation and case.speculation.draft
    if draft and "vision" in (case.model.kind, draft.kind):
        return InputError(
            "OpenVINO GenAI takes no draft model for a vision-language model, and none as a draft.",
            "Use --prompt-lookup, or language models.",
        )
    if case.speculation and (case.model.has_random_weights or (draft and draft.has_random_weights)):
        return InputError(
            "the gain from guessing tokens depends on the text, and random weights write none.",
            "Leave out --draft-model and --prompt-lookup, or use the real weights.",
        )
    has_mamba = case.model.needs_prefix_cache or (draft and draft.needs_prefix_cache)
    if has_mamba and (case.speculation or (users and not case.prefix_cache)):
        return InputError(
            "OpenVINO GenAI computes Mamba layers wrongly under PagedAttention without its prefix cache.",
            "Leave out guessing, and give `ovbench load` --prefix-cache.",
        )
    if "SDPA" in attention_candidates(case) and not users:
        return None
    for model in (case.model, draft):
        if model and model.cache_layout and not model.cache_layout.pageable:
            return InputError(
                f"{model.source} has no fused attention in its graph, so PagedAttention cannot take it. "
                "--attention PA, --prefix-cache, guessing, scheduler settings and `ovbench load` need that.",
                "Run it without those. A newer optimum-intel may export it with fused attention.",
            )
        if model and model.paging_loses_positions:
            return InputError(
                f"the graph of {model.source} ignores position_ids, so PagedAttention would give wrong text. "
                "--attention PA, --prefix-cache, guessing, scheduler settings and `ovbench load` need that.",
                "Run it without those, and it uses SDPA. A newer OpenVINO or optimum-intel may mend it.",
            )
    return None


def why_memory_is_short(
    case: Case, demand: Demand, devices: Sequence[Device], available_bytes: int, lengths_fix: str
) -> InputError | None:
    """For a demand of one shape. `available_bytes` is of the machine's own memory.

    The runtime compares a cache only with all the memory that is installed, and then fills it trial by trial.
    """
    (shape,) = demand.shapes
    for device, need in memory_needs(case, demand).items():
        room = room_bytes(device, devices, available_bytes)
        if need.weights_bytes + need.cache_bytes <= room:
            continue
        taken = f"the weights take {memory_text(need.weights_bytes)}"
        if need.cache_bytes:
            taken += f" and the KV cache {memory_text(need.cache_bytes)}"
        cause = f"{taken}, but {device} has {memory_text(room)} of memory available."
        if need.weights_bytes > room:
            return InputError(cause, SMALLER_WEIGHTS)
        if KV_CACHE_TOKENS in case.properties:
            return InputError(cause, "Lower --kv-cache-tokens.")
        tokens = shape.input_tokens + shape.new_tokens
        return InputError(
            f"for {counted(shape.batch, 'sequence')} of {tokens:,} tokens, {cause}", lengths_fix
        )
    return None


def cautions(cases: Sequence[Case]) -> Iterator[str]:
    warm = [case for case in cases if case.compile_cache == "warm" and kind_of(case.device) == "CPU"]
    if any(ATTENTION not in case.properties and attention_candidates(case)[0] == "PA" for case in warm):
        yield (
            "On a CPU the default attention, PagedAttention, compiles the model again even with a full "
            "compile cache, so warm will be no faster than cold. --attention SDPA uses the cache."
        )
