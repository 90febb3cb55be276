"""A Plan's prompt axes, multiplied out into Workloads."""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from ovbench.inputs.prompts import load_prompts, prompts_from_texts
from ovbench.inputs.text import read_user_text
from ovbench.schema.axes import WORKLOAD_AXES
from ovbench.schema.case import Formatting, Message, Mode, Prompt, Sampling, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_WORKLOAD_CHARS, MAX_WORKLOADS
from ovbench.schema.plan import Plan

# A plan is checked by way of its workloads. Any model can run this one, and none has to.
STAND_IN_WORKLOAD = Workload(prompt=Prompt(id="quality", turns=("Hello",)), max_new_tokens=1)


def expand_workloads(plan: Plan) -> list[Workload]:
    if not plan.speed:
        return [STAND_IN_WORKLOAD]
    template = read_user_text(Path(plan.chat_template), plan.encoding) if plan.chat_template else None
    if template is not None and not template.strip():
        raise InputError(
            f"{plan.chat_template} is empty.", "Give --chat-template a file with a Jinja template."
        )
    formatting = Formatting(
        raw=plan.raw,
        require_template=plan.require_template,
        system=plan.system,
        chat_template=template,
        variables=plan.template_var,
    )
    sampling = Sampling(**plan.model_dump(include=set(Sampling.model_fields)))
    modes: tuple[Mode, ...] = ("fixed", "eos") if plan.mode == "both" else (plan.mode,)
    prompts = [*((prompt, None) for prompt in _written_prompts(plan)), *_synthetic_prompts(plan.input_tokens)]
    swept = {axis.key: values for axis in WORKLOAD_AXES if (values := getattr(plan, axis.key))}
    axes = (prompts, *swept.values(), modes)
    if (count := math.prod(map(len, axes))) > MAX_WORKLOADS:
        raise InputError(
            f"prompts, lengths and modes make {count:,} workloads, and the limit is {MAX_WORKLOADS:,}.",
            "Shorten a list, or split the plan.",
        )
    _refuse_too_much_text(plan, [prompt for prompt, _ in prompts], formatting, count)
    return [
        Workload(
            prompt=prompt,
            input_tokens=input_tokens,
            max_input_tokens=plan.max_input_tokens,
            filler=_prose() if settings.get("depth") else None,
            mode=mode,
            formatting=formatting,
            sampling=sampling,
            stop_tokens=plan.stop_token,
            stop_strings=plan.stop_string,
            **settings,
        )
        for (prompt, input_tokens), chosen, mode in itertools.product(
            prompts, itertools.product(*swept.values()), modes
        )
        for settings in [dict(zip(swept, chosen, strict=True))]
    ]


def opening_messages(workload: Workload) -> list[Message]:
    """What stands before the first turn."""
    system, history = workload.formatting.system, workload.prompt.history
    if system and history and history[0].role == "system":
        raise InputError(
            f'prompt "{workload.prompt.id}" has a system prompt of its own.',
            "Leave out --system, or remove that one.",
        )
    return [*([Message(role="system", content=system)] if system else []), *history]


def _refuse_too_much_text(plan: Plan, prompts: Sequence[Prompt], formatting: Formatting, count: int) -> None:
    """Each workload is hashed, sent and stored with a copy of its own."""
    shared = len(repr((formatting, plan.stop_string, plan.stop_token, plan.depth and _prose())))
    own = sum(len(text) for one in prompts for text in (*one.turns, *(each.content for each in one.history)))
    if count // len(prompts) * own + count * shared > MAX_WORKLOAD_CHARS:
        raise InputError(
            f"the {count:,} workloads hold more than {MAX_WORKLOAD_CHARS:,} characters of text together.",
            "Shorten a list, or split the plan.",
        )


def _written_prompts(plan: Plan) -> list[Prompt]:
    files = plan.prompts or (() if plan.prompt or plan.input_tokens else ("default",))
    texts = prompts_from_texts([each for each in plan.prompt if isinstance(each, str)])
    given = [*texts, *(each for each in plan.prompt if isinstance(each, Prompt))]
    prompts = {prompt.id: prompt for prompt in given}
    if len(prompts) < len(given):
        raise InputError("two prompts of the plan have the same id.", "Give each an id of its own.")
    for file in files:
        for prompt in load_prompts(file, plan.encoding):
            unique_id = prompt.id if prompt.id not in prompts else f"{Path(file).stem}/{prompt.id}"
            unique_id = unique_id if unique_id not in prompts else f"{file}/{prompt.id}"
            prompts[unique_id] = prompt.model_copy(update={"id": unique_id})
    return list(prompts.values())


def _synthetic_prompts(lengths: Sequence[int]) -> list[tuple[Prompt, int]]:
    return [(Prompt(id=f"in{length}", turns=(_prose(),)), length) for length in lengths]


@functools.cache
def _prose() -> str:
    """Real text, not random ids, so that the output is worth looking at."""
    longest = max((prompt.turns[0] for prompt in load_prompts("summarize")), key=len)
    return longest.partition("\n\n")[2]
