"""A Plan's axes, multiplied out into Cases and Workloads."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ovbench.backends.device_rules import kind_of
from ovbench.schema.case import Case, Formatting, Mode, Sampling, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo
from ovbench.schema.plan import Plan
from ovbench.schema.prompt import Message, Prompt
from ovbench.suites.prompts import load_prompts, prompts_from_texts
from ovbench.suites.text import read_user_text

_THREADS_PROPERTY = "INFERENCE_NUM_THREADS"


def split_label(argument: str) -> tuple[str | None, str]:
    """LABEL=MODEL as its two parts. A path or address may hold an = of its own."""
    label, equals, model = argument.partition("=")
    if not equals or "/" in label or "\\" in label or os.path.exists(argument):  # noqa: PTH110
        return None, argument
    if not label.strip() or not model:
        raise InputError(f'"{argument}" lacks a label or a model.', "Write LABEL=MODEL, or the model alone.")
    return label, model


def expand_workloads(plan: Plan) -> list[Workload]:
    template = read_user_text(Path(plan.chat_template)) if plan.chat_template else None
    if template is not None and not template.strip():
        raise InputError(
            f"{plan.chat_template} is empty.", "Give --chat-template a file with a Jinja template."
        )
    formatting = Formatting(
        raw=plan.raw, system=plan.system, chat_template=template, variables=plan.template_var
    )
    sampling = Sampling(**plan.model_dump(include=set(Sampling.model_fields)))
    modes: tuple[Mode, ...] = ("fixed", "eos") if plan.mode == "both" else (plan.mode,)
    return [
        Workload(
            prompt=prompt,
            input_tokens=input_tokens,
            mode=mode,
            max_new_tokens=max_new_tokens,
            batch=batch,
            formatting=formatting,
            sampling=sampling,
            stop_tokens=plan.stop_token,
            stop_strings=plan.stop_string,
        )
        for (prompt, input_tokens), max_new_tokens, batch, mode in itertools.product(
            [*((prompt, None) for prompt in _written_prompts(plan)), *_synthetic_prompts(plan.input_tokens)],
            plan.max_new_tokens,
            plan.batch,
            modes,
        )
    ]


def expand_cases(
    plan: Plan, label: str, model: ModelInfo, device: str, devices: Sequence[str]
) -> Iterator[Case]:
    """The Cases of one model on one device."""
    if plan.threads and _THREADS_PROPERTY in plan.set:
        raise InputError(f"--threads and --set {_THREADS_PROPERTY} set the same thing.", "Keep --threads.")
    # In a sweep over CPU and GPU, the thread counts are meant for the CPU.
    for_others = not _has_cpu_threads(device) and any(map(_has_cpu_threads, devices))
    thread_counts = (None,) if for_others else plan.threads or (None,)
    for threads, prefix_cache, *values in itertools.product(
        thread_counts, plan.prefix_cache, *plan.set.values()
    ):
        properties = dict(zip(plan.set, values, strict=True))
        yield Case(
            label=label,
            model=model,
            device=device,
            threads=threads,
            properties=properties,
            prefix_cache=prefix_cache,
        )


def opening_messages(workload: Workload) -> list[Message]:
    """What stands before the first turn."""
    system, history = workload.formatting.system, workload.prompt.history
    if system and history and history[0].role == "system":
        raise InputError(
            f'prompt "{workload.prompt.id}" has a system prompt of its own.',
            "Leave out --system, or remove that one.",
        )
    return [*([Message(role="system", content=system)] if system else []), *history]


def _has_cpu_threads(device: str) -> bool:
    return kind_of(device) not in ("GPU", "NPU")


def _written_prompts(plan: Plan) -> list[Prompt]:
    files = plan.prompts or (() if plan.prompt or plan.input_tokens else ("default",))
    prompts = {prompt.id: prompt for prompt in prompts_from_texts(plan.prompt)}
    for file in files:
        for prompt in load_prompts(file):
            unique_id = prompt.id if prompt.id not in prompts else f"{Path(file).stem}/{prompt.id}"
            unique_id = unique_id if unique_id not in prompts else f"{file}/{prompt.id}"
            prompts[unique_id] = prompt.model_copy(update={"id": unique_id})
    return list(prompts.values())


def _synthetic_prompts(lengths: Sequence[int]) -> list[tuple[Prompt, int]]:
    """Real prose, not random ids, so that the output is worth looking at."""
    if not lengths:
        return []
    longest = max((prompt.turns[0] for prompt in load_prompts("summarize")), key=len)
    prose = longest.partition("\n\n")[2]
    return [(Prompt(id=f"in{length}", turns=(prose,)), length) for length in lengths]
