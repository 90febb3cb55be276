"""What each kind of device accepts. Free of OpenVINO, so that a plan can be checked anywhere."""

from collections.abc import Sequence

from ovbench.schema.axes import NAMED_PROPERTIES
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device
from ovbench.schema.text import excerpt

ATTENTION = NAMED_PROPERTIES["attention"]
VIRTUAL = ("AUTO", "HETERO", "MULTI")


def kind_of(device: str) -> str:
    """CPU, GPU, NPU, AUTO and so on, without an index or a list of candidates."""
    return device.partition(":")[0].partition(".")[0]


def resolve_device(typed: str, available: Sequence[Device]) -> str:
    """The name as OpenVINO spells it. OpenVINO itself would fail late, with a library error."""
    name = typed.upper().replace(" ", "")
    virtual, _, candidates = name.partition(":")
    if name == "AUTO":
        return name
    if virtual in VIRTUAL and candidates:
        return f"{virtual}:" + ",".join(_physical(one, available) for one in candidates.split(","))
    return _physical(name, available)


def _physical(name: str, available: Sequence[Device]) -> str:
    names = [device.name for device in available]
    # A single GPU is listed as GPU, and several as GPU.0, GPU.1; both spellings mean the first.
    for spelling in (name, f"{name}.0", name.removesuffix(".0")):
        if spelling in names:
            return spelling
    missing_driver = kind_of(name) in ("GPU", "NPU") and kind_of(name) not in map(kind_of, names)
    hint = f" If this machine has an Intel {kind_of(name)}, install its driver." if missing_driver else ""
    raise InputError(
        f'OpenVINO finds no device "{excerpt(name)}" here. It has {", ".join(names)}.',
        f"Give --device one of those, or AUTO.{hint}",
    )


def runs_on_cpu_threads(device: str) -> bool:
    return kind_of(device) not in ("GPU", "NPU")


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


def why_workload_is_impossible(case: Case, workload: Workload) -> InputError | None:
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
