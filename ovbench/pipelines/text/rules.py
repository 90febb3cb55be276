"""Which cases and workloads cannot run, and why. Free of OpenVINO, so that a plan can be checked anywhere."""

from collections.abc import Sequence

from ovbench.devices import ATTENTION, VIRTUAL, kind_of, runs_on_cpu_threads
from ovbench.pipelines.text.prompting import check_length
from ovbench.pipelines.text.sizing import GIB, attention_candidates, memory_needs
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
            case.prefix_cache and (on_npu or attention == "SDPA"),
            "--prefix-cache needs PagedAttention, not SDPA.",
        ),
        (
            guessing and guessing.draft and guessing.lookup_ngram,
            "a draft model and prompt lookup exclude each other.",
        ),
        (
            guessing and attention == "SDPA" and not on_npu,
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
    if workload.beams > 1 and case.speculation:
        return InputError("beam search does not work with speculative decoding.", "Use --beams 1.")
    if workload.beams > 1 and workload.sampling.temperature:
        return InputError("beam search does not sample.", "Use --beams 1, or leave out --temperature.")
    return None


def why_attention_is_missing(case: Case, users: int | None) -> InputError | None:
    if "SDPA" in attention_candidates(case) and not users:
        return None
    for model in (case.model, case.speculation and case.speculation.draft):
        if model and model.cache_layout and not model.cache_layout.pageable:
            return InputError(
                f"{model.source} has no fused attention in its graph, so PagedAttention cannot take it. "
                "--attention PA, --prefix-cache, guessing, scheduler settings and `ovbench load` need that.",
                "Run it without those. A newer optimum-intel may export it with fused attention.",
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
        room = _room_bytes(device, devices, available_bytes)
        if need.weights_bytes + need.cache_bytes <= room:
            continue
        cause = (
            f"the weights take {_size(need.weights_bytes)} and the KV cache {_size(need.cache_bytes)}, "
            f"but {device} has {_size(room)} of memory available."
        )
        if need.weights_bytes > room:
            return InputError(cause, "Use a smaller model or fewer bits, or free some memory.")
        if KV_CACHE_TOKENS in case.properties:
            return InputError(cause, "Lower --kv-cache-tokens.")
        tokens = shape.input_tokens + shape.new_tokens
        return InputError(
            f"for {counted(shape.batch, 'sequence')} of {tokens:,} tokens, {cause}", lengths_fix
        )
    return None


def _room_bytes(device: str, devices: Sequence[Device], available_bytes: int) -> float:
    """AUTO and HETERO may use any device that they list. A GPU that states no size refuses nothing."""
    names = [device]
    if kind_of(device) in VIRTUAL:
        names = device.partition(":")[2].split(",") if ":" in device else [each.name for each in devices]
    gpus = [each for each in devices if each.name in names and kind_of(each.name) == "GPU"]
    on_gpus = sum((each.memory_mb or float("inf")) * 2**20 for each in gpus)
    return on_gpus + (available_bytes if len(gpus) < len(names) else 0)


def _size(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.1f} GiB" if size_bytes >= GIB else f"{size_bytes / 2**20:,.0f} MiB"
