"""Multiply a plan's prompts, swept settings, JSON Schemas and modes out into Workloads.

In "eos" mode the model may stop at its end token. In "fixed" mode it is forced on to `max_new_tokens`.
"""

import functools
import itertools
import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ovbench.inputs.pictures import describe_picture
from ovbench.inputs.prompts import has_field, load_prompts, prompts_from_texts, suite_names
from ovbench.inputs.text import note, read_user_text, without_fence
from ovbench.pipelines.text.json_schema import checked_schema
from ovbench.schema.axes import WORKLOAD_AXES
from ovbench.schema.case import THINKING_SWITCHES, Formatting, Mode, Prompt, Sampling, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_WORKLOAD_CHARS, MAX_WORKLOADS
from ovbench.schema.model import Kind
from ovbench.schema.plan import NONE, Plan
from ovbench.schema.text import counted, excerpt

# For a plan that only scores quality and times nothing. Such a plan is still checked by way of its workloads,
# so it gets this one, which any model can run. It is never timed.
STAND_IN_WORKLOAD = Workload(prompt=Prompt(id="quality", turns=("Hello",)), max_new_tokens=1)
_ABOUT_A_PICTURE = Prompt(id="picture", turns=("Describe this picture in detail.",))
_USUAL_PICTURE_PIXELS = 448
_LIST_OF_VALUES = re.compile(r"[\w.-]+(,[\w.-]+)+|(?i:(true|false)(, *(true|false))+)")


class _Input(NamedTuple):
    prompt: Prompt
    input_tokens: int | None = None
    """The length that the prompt is repeated or cut to. None sends it as it is written."""


class _Schema(NamedTuple):
    """The JSON Schema that answers have to follow. Both fields are None for none."""

    name: str | None = None
    text: str | None = None


def workloads_for(plan: Plan, kinds: Collection[Kind]) -> list[Workload]:
    """Expand the prompts, and add a picture for vision-language models that were given no input."""
    workloads = expand_workloads(plan)
    if set(kinds) != {"vision"} or not plan.speed or _names_an_input(plan) or plan.depth:
        return workloads
    picture = {"prompt": _ABOUT_A_PICTURE, "image_size": _USUAL_PICTURE_PIXELS}
    of_first_prompt = [workload for workload in workloads if workload.prompt == workloads[0].prompt]
    with_picture = [workload.model_copy(update=picture) for workload in of_first_prompt]
    return workloads + with_picture


def expand_workloads(plan: Plan, *, may_raise_limit: bool = True) -> list[Workload]:
    """Make a workload of each combination of prompt, swept settings, JSON Schema and mode.

    Without `may_raise_limit`, the default limit on tokens also holds for a model that thinks.
    """
    if not plan.speed:
        return [STAND_IN_WORKLOAD]
    formatting = _plan_formatting(plan)
    sampling = Sampling(**plan.model_dump(include=set(Sampling.model_fields)))
    modes = _modes(plan)
    has_default_modes = len(modes) > 1 and "mode" not in plan.model_fields_set
    inputs = _inputs(plan)
    prompts = [prompt for prompt, _ in inputs]
    swept = _swept_values(plan)
    schemas = _schemas(plan, swept.pop("json_schema", ()), prompts)

    axes = (inputs, *swept.values(), schemas, modes)
    count = math.prod(len(axis) for axis in axes)
    _refuse_too_much(plan, prompts, formatting, count)
    _note_replaced_lengths(plan, prompts)

    workloads = []
    combinations = itertools.product(inputs, itertools.product(*swept.values()), schemas, modes)
    for (prompt, input_tokens), swept_values, plan_schema, mode in combinations:
        # A schema's grammar ends at the end token, so fixed mode would time steps with and without it.
        if mode == "fixed" and has_default_modes and (plan.json_schema or prompt.json_schema):
            continue
        settings = dict(zip(swept, swept_values, strict=True))
        if prompt.max_new_tokens and not _gives_length(plan):
            settings["max_new_tokens"] = prompt.max_new_tokens
        schema = plan_schema if plan.json_schema else _schema_of_prompt(prompt)
        filler = _prose() if settings.get("depth") else None
        is_length_chosen = prompt.max_new_tokens or _gives_length(plan)
        workload = Workload(
            prompt=_as_sent(prompt, schema.text),
            json_schema=schema.name,
            input_tokens=input_tokens,
            max_input_tokens=plan.max_input_tokens,
            filler=filler,
            mode=mode,
            has_default_length=may_raise_limit and mode == "eos" and not is_length_chosen,
            formatting=formatting if plan.thinking else _formatting_of(prompt, formatting),
            sampling=sampling,
            stop_tokens=plan.stop_token,
            stop_strings=plan.stop_string,
            **settings,
        )
        if workload.thinking is not None:
            workload = with_thinking(workload, thinking=workload.thinking)
        workloads.append(workload)
    return workloads


def with_thinking(workload: Workload, *, thinking: bool) -> Workload:
    """Return the workload with its template told to think, or not to."""
    variables = workload.formatting.variables | dict.fromkeys(THINKING_SWITCHES, thinking)
    formatting = workload.formatting.model_copy(update={"variables": variables})
    return workload.model_copy(update={"thinking": thinking, "formatting": formatting})


def _plan_formatting(plan: Plan) -> Formatting:
    """Collect the plan's options about the chat template, and read the file of --chat-template."""
    _check_template_variables(plan)
    template = None
    if plan.chat_template:
        template = read_user_text(Path(plan.chat_template), plan.encoding)
        if not template.strip():
            raise InputError(
                f"{plan.chat_template} is empty.", "Give --chat-template a file with a Jinja template."
            )
    return Formatting(
        raw=plan.raw,
        require_template=plan.require_template,
        system=plan.system,
        chat_template=template,
        variables=plan.template_var,
    )


def _check_template_variables(plan: Plan) -> None:
    """Refuse a variable that was meant as a sweep, or that --thinking would replace."""
    for name, value in plan.template_var.items():
        is_switch = name in THINKING_SWITCHES
        if is_switch and plan.thinking:
            raise InputError(f"--thinking and --template-var {name} set the same thing.", "Keep one of them.")
        if not isinstance(value, str) or not _LIST_OF_VALUES.fullmatch(value):
            continue
        fix = "Run once for each value, and compare. If it is one text, put a space after its commas."
        if is_switch:
            fix = "To measure both, give --thinking on,off."
        raise InputError(f"--template-var takes one value, and {excerpt(f'{name}={value}')} is a list.", fix)


def _modes(plan: Plan) -> tuple[Mode, ...]:
    if plan.random_weights:
        return ("fixed",)
    if plan.mode == "both":
        return ("fixed", "eos")
    return (plan.mode,)


def _inputs(plan: Plan) -> list[_Input]:
    """List the written prompts, and one of prose for each of --input-tokens. All get the plan's pictures."""
    inputs = [_Input(prompt) for prompt in _written_prompts(plan)]
    for length in plan.input_tokens:
        inputs.append(_Input(Prompt(id=f"in{length}", turns=(_prose(),)), length))
    images = tuple(describe_picture(Path(file)) for file in plan.image)
    if not images:
        return inputs
    with_images = []
    for prompt, input_tokens in inputs:
        illustrated = prompt.model_copy(update={"images": prompt.images + images})
        with_images.append(_Input(illustrated, input_tokens))
    return with_images


def _swept_values(plan: Plan) -> dict[str, Any]:
    """Return the values of each workload axis that the plan sets, by the axis's key."""
    swept = {}
    for axis in WORKLOAD_AXES:
        if values := getattr(plan, axis.key):
            swept[axis.key] = values
    return swept


def _gives_length(plan: Plan) -> bool:
    """Tell whether the user gave an output length. It then replaces a prompt's own, as no default does."""
    return "max_new_tokens" in plan.model_fields_set


def _note_replaced_lengths(plan: Plan, prompts: Sequence[Prompt]) -> None:
    count = len([prompt for prompt in prompts if prompt.max_new_tokens is not None])
    if count and _gives_length(plan):
        note(f"the command's output length replaces that of {counted(count, 'prompt')}.")


def _as_sent(prompt: Prompt, schema: str | None) -> Prompt:
    """Return the prompt with `schema`, and without the length, `raw` and tools that the Workload states.

    The same work then has one id, whether a prompt file or an option asked for it.
    """
    if prompt.json_schema == schema and not (prompt.max_new_tokens or prompt.raw or prompt.tools):
        return prompt
    changes = {"json_schema": schema, "max_new_tokens": None, "raw": False, "tools": None}
    return prompt.model_copy(update=changes)


def _formatting_of(prompt: Prompt, formatting: Formatting) -> Formatting:
    """Add a prompt's tools, and its wish for no template unless the plan has an option about that."""
    if prompt.raw and formatting == Formatting():
        formatting = Formatting(raw=True)
    if prompt.tools:
        return formatting.model_copy(update={"tools": prompt.tools})
    return formatting


def _names_an_input(plan: Plan) -> bool:
    return any((plan.prompt, plan.prompts, plan.input_tokens, plan.image, plan.image_size))


def _schemas(plan: Plan, files: Sequence[str], prompts: Sequence[Prompt]) -> list[_Schema]:
    """Read and check each value of --json-schema. The schemas that the prompts bring are checked too.

    The list starts with an empty schema if "none" is among the values, or if there are no values.
    """
    paths = [Path(file) for file in files if file.lower() != NONE]
    prompt_id_by_schema = {prompt.json_schema: prompt.id for prompt in prompts if prompt.json_schema}
    for schema, prompt_id in prompt_id_by_schema.items():
        checked_schema(schema, f'the response_format of prompt "{prompt_id}"')
        if paths:
            raise InputError(
                f'prompt "{prompt_id}" has a response_format of its own.',
                "Leave out --json-schema, or remove that one.",
            )
    schemas = []
    if not files or len(paths) < len(files):
        schemas.append(_Schema())
    for path in paths:
        text = without_fence(read_user_text(path, plan.encoding))
        schemas.append(_Schema(path.name, checked_schema(text, str(path))))
    return schemas


def _schema_of_prompt(prompt: Prompt) -> _Schema:
    name = "response_format" if prompt.json_schema else None
    return _Schema(name, prompt.json_schema)


def _refuse_too_much(plan: Plan, prompts: Sequence[Prompt], formatting: Formatting, count: int) -> None:
    """Raise InputError if `count` workloads are too many, or would hold too much text together."""
    if count > MAX_WORKLOADS:
        raise InputError(
            f"prompts, lengths and modes make {count:,} workloads, and the limit is {MAX_WORKLOADS:,}.",
            "Shorten a list, or split the plan.",
        )
    # Each workload is hashed, sent and stored with its own copy of its prompt and of the shared settings.
    filler = _prose() if plan.depth else ""
    shared_characters = len(repr((formatting, plan.stop_string, plan.stop_token, filler)))
    prompt_characters = sum(prompt.characters for prompt in prompts)
    workloads_per_prompt = count // len(prompts)
    if workloads_per_prompt * prompt_characters + count * shared_characters > MAX_WORKLOAD_CHARS:
        raise InputError(
            f"the {count:,} workloads hold more than {MAX_WORKLOAD_CHARS:,} characters of text together.",
            "Shorten a list, or split the plan.",
        )


def _written_prompts(plan: Plan) -> list[Prompt]:
    """Collect the prompts of --prompt and --prompts, or else default ones, each with an id of its own."""
    field = _prompt_field(plan)
    has_picture = plan.image or plan.image_size
    if has_picture and not (plan.prompt or plan.prompts or plan.input_tokens):
        return [_ABOUT_A_PICTURE]
    texts = [entry for entry in plan.prompt if isinstance(entry, str)]
    inline_prompts = list(prompts_from_texts(texts))
    inline_prompts += [entry for entry in plan.prompt if isinstance(entry, Prompt)]
    prompts = {prompt.id: prompt for prompt in inline_prompts}
    if len(prompts) < len(inline_prompts):
        raise InputError("two prompts of the plan have the same id.", "Give each an id of its own.")
    files = plan.prompts if _names_an_input(plan) else ("default",)
    for file in files:
        for prompt in load_prompts(file, plan.encoding, field=field, sample=plan.sample, seed=plan.seed):
            unique_id = prompt.id
            if unique_id in prompts:
                unique_id = f"{Path(file).stem}/{prompt.id}"
            if unique_id in prompts:
                unique_id = f"{file}/{prompt.id}"
            prompts[unique_id] = prompt.model_copy(update={"id": unique_id})
    return list(prompts.values())


def _prompt_field(plan: Plan) -> str | None:
    """Return the --prompt-field for the prompt files. Without such a file, refuse it and --sample."""
    field = plan.prompt_field
    if plan.documents and not any(has_field(file, plan.encoding, field) for file in plan.prompts):
        field = None  # The field is then meant for the files of --documents.
    has_only_built_in_suites = set(plan.prompts) <= set(suite_names())
    if (plan.sample and not plan.prompts) or (field and has_only_built_in_suites):
        option = "--prompt-field" if field else "--sample"
        raise InputError(f"{option} is for a prompt file.", "Name one with --prompts, or leave it out.")
    return field


@functools.cache
def _prose() -> str:
    """Return the text that prompts of a set length are made of.

    It is real text, and not random ids, so that the output is worth looking at.
    """
    texts = [prompt.turns[0] for prompt in load_prompts("summarize")]
    _instruction, _, article = max(texts, key=len).partition("\n\n")
    return article
