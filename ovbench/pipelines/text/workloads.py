"""A Plan's prompt axes, multiplied out into Workloads."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from pathlib import Path

from ovbench.inputs.pictures import describe_picture
from ovbench.inputs.prompts import has_field, load_prompts, prompts_from_texts, suite_names
from ovbench.inputs.text import note, read_user_text, without_fence
from ovbench.pipelines.text.json_schema import checked_schema
from ovbench.schema.axes import WORKLOAD_AXES
from ovbench.schema.case import Formatting, Message, Mode, Prompt, Sampling, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_WORKLOAD_CHARS, MAX_WORKLOADS
from ovbench.schema.model import Kind
from ovbench.schema.plan import NONE, Plan
from ovbench.schema.text import counted

# A plan is checked by way of its workloads. Any model can run this one, and none has to.
STAND_IN_WORKLOAD = Workload(prompt=Prompt(id="quality", turns=("Hello",)), max_new_tokens=1)
_ABOUT_A_PICTURE = Prompt(id="picture", turns=("Describe this picture in detail.",))
_USUAL_PICTURE_PIXELS = 448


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
    modes = ("fixed",) if plan.random_weights else modes
    has_default_modes = len(modes) > 1 and "mode" not in plan.model_fields_set
    prompts = [*((prompt, None) for prompt in _written_prompts(plan)), *_synthetic_prompts(plan.input_tokens)]
    if images := tuple(describe_picture(Path(file)) for file in plan.image):
        prompts = [
            (one.model_copy(update={"images": one.images + images}), length) for one, length in prompts
        ]
    swept = {axis.key: values for axis in WORKLOAD_AXES if (values := getattr(plan, axis.key))}
    schemas = _schemas(plan, swept.pop("json_schema", ()), [prompt for prompt, _ in prompts])
    axes = (prompts, *swept.values(), schemas, modes)
    if (count := math.prod(map(len, axes))) > MAX_WORKLOADS:
        raise InputError(
            f"prompts, lengths and modes make {count:,} workloads, and the limit is {MAX_WORKLOADS:,}.",
            "Shorten a list, or split the plan.",
        )
    _refuse_too_much_text(plan, [prompt for prompt, _ in prompts], formatting, count)
    _note_replaced_lengths(plan, [prompt for prompt, _ in prompts])
    workloads = []
    for (prompt, input_tokens), chosen, (name, schema), mode in itertools.product(
        prompts, itertools.product(*swept.values()), schemas, modes
    ):
        # No grammar holds after the end token, so fixed mode would time a mix of both kinds of step.
        if mode == "fixed" and has_default_modes and (plan.json_schema or prompt.json_schema):
            continue
        settings = dict(zip(swept, chosen, strict=True))
        if prompt.max_new_tokens and not _gives_length(plan):
            settings["max_new_tokens"] = prompt.max_new_tokens
        workload = Workload(
            prompt=_as_sent(prompt, schema if plan.json_schema else prompt.json_schema),
            json_schema=name if plan.json_schema else prompt.json_schema and "response_format",
            input_tokens=input_tokens,
            max_input_tokens=plan.max_input_tokens,
            filler=_prose() if settings.get("depth") else None,
            mode=mode,
            formatting=_formatting_of(prompt, formatting),
            sampling=sampling,
            stop_tokens=plan.stop_token,
            stop_strings=plan.stop_string,
            **settings,
        )
        workloads.append(workload)
    return workloads


def _gives_length(plan: Plan) -> bool:
    """A length that the user gave holds for every prompt. The default gives way to a prompt's own."""
    return "max_new_tokens" in plan.model_fields_set


def _note_replaced_lengths(plan: Plan, prompts: Sequence[Prompt]) -> None:
    count = sum(prompt.max_new_tokens is not None for prompt in prompts)
    if count and _gives_length(plan):
        note(f"the command's output length replaces that of {counted(count, 'prompt')}.")


def _as_sent(prompt: Prompt, schema: str | None) -> Prompt:
    """Drop what the Workload says itself, so that the same work has one id however it was asked for."""
    if prompt.json_schema == schema and prompt.max_new_tokens is None and not prompt.raw:
        return prompt
    return prompt.model_copy(update={"json_schema": schema, "max_new_tokens": None, "raw": False})


def _formatting_of(prompt: Prompt, formatting: Formatting) -> Formatting:
    """An option about the chat template holds for every prompt, even for one that asks for none."""
    if prompt.raw and formatting == Formatting():
        return Formatting(raw=True)
    return formatting


def workloads_for(plan: Plan, kinds: Collection[Kind]) -> list[Workload]:
    """Expand the prompts, and add a picture for vision-language models that were given no input."""
    workloads = expand_workloads(plan)
    if set(kinds) != {"vision"} or not plan.speed or _names_an_input(plan) or plan.depth:
        return workloads
    picture = {"prompt": _ABOUT_A_PICTURE, "image_size": _USUAL_PICTURE_PIXELS}
    of_first_prompt = [workload for workload in workloads if workload.prompt == workloads[0].prompt]
    return [*workloads, *(workload.model_copy(update=picture) for workload in of_first_prompt)]


def _names_an_input(plan: Plan) -> bool:
    return any((plan.prompt, plan.prompts, plan.input_tokens, plan.image, plan.image_size))


def opening_messages(workload: Workload) -> list[Message]:
    """What stands before the first turn."""
    system, history = workload.formatting.system, workload.prompt.history
    if system and history and history[0].role == "system":
        raise InputError(
            f'prompt "{workload.prompt.id}" has a system prompt of its own.',
            "Leave out --system, or remove that one.",
        )
    return [*([Message(role="system", content=system)] if system else []), *history]


def _schemas(plan: Plan, files: Sequence[str], prompts: Sequence[Prompt]) -> list[tuple[str | None, ...]]:
    """The name and the text of each value of --json-schema. Those of the prompts are checked too."""
    named = [Path(file) for file in files if file.lower() != NONE]
    for schema, prompt_id in {one.json_schema: one.id for one in prompts if one.json_schema}.items():
        checked_schema(schema, f'the response_format of prompt "{prompt_id}"')
        if named:
            raise InputError(
                f'prompt "{prompt_id}" has a response_format of its own.',
                "Leave out --json-schema, or remove that one.",
            )
    read = [
        (path.name, checked_schema(without_fence(read_user_text(path, plan.encoding)), str(path)))
        for path in named
    ]
    return [*[(None, None)] * (len(named) < len(files) or not files), *read]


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
    field = plan.prompt_field
    if plan.documents and not any(has_field(file, plan.encoding, field) for file in plan.prompts):
        field = None  # It is meant for the documents.
    if (plan.sample and not plan.prompts) or (field and set(plan.prompts) <= set(suite_names())):
        option = "--prompt-field" if field else "--sample"
        raise InputError(f"{option} is for a prompt file.", "Name one with --prompts, or leave it out.")
    if (plan.image or plan.image_size) and not (plan.prompt or plan.prompts or plan.input_tokens):
        return [_ABOUT_A_PICTURE]
    files = plan.prompts or (() if _names_an_input(plan) else ("default",))
    texts = prompts_from_texts([each for each in plan.prompt if isinstance(each, str)])
    given = [*texts, *(each for each in plan.prompt if isinstance(each, Prompt))]
    prompts = {prompt.id: prompt for prompt in given}
    if len(prompts) < len(given):
        raise InputError("two prompts of the plan have the same id.", "Give each an id of its own.")
    for file in files:
        for prompt in load_prompts(file, plan.encoding, field=field, sample=plan.sample, seed=plan.seed):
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
