"""What the user asked for. A field has the name of its command-line option."""

import difflib
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from ovbench.schema.base import Frozen
from ovbench.schema.case import Scalar
from ovbench.schema.errors import InputError
from ovbench.schema.model import Weights
from ovbench.schema.text import excerpt

T = TypeVar("T")


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple | range) else (value,)


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(values))


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Several = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Axis = Annotated[tuple[T, ...], BeforeValidator(_listed), AfterValidator(_distinct)]
"""Values to sweep over. One value may stand for a list of one."""
Count = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_not_a_switch)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]


class Plan(Frozen):
    models: Annotated[Axis[Name], Field(min_length=1)]
    """Each is MODEL or LABEL=MODEL."""

    weights: Axis[Annotated[Weights, BeforeValidator(_lower)]] = ()
    group_size: int | None = None
    ratio: float | None = None
    symmetric: bool | None = None
    trust_remote_code: bool = False

    device: Annotated[Axis[Name], Field(min_length=1)] = ("CPU",)
    threads: Axis[Count] = ()
    set: dict[Name, Annotated[Axis[Scalar], Field(min_length=1)]] = {}
    prefix_cache: Annotated[Axis[bool], Field(min_length=1)] = (False,)

    prompt: Several[str] = ()
    prompts: Axis[Name] = ()
    input_tokens: Axis[Count] = ()
    raw: bool = False
    system: Name | None = None
    chat_template: Name | None = None
    template_var: dict[Name, Scalar] = {}

    mode: Annotated[Literal["fixed", "eos", "both"], BeforeValidator(_lower)] = "both"
    max_new_tokens: Annotated[Axis[Count], Field(min_length=1)] = (128,)
    batch: Annotated[Axis[Count], Field(min_length=1)] = (1,)
    stop_token: Axis[Name] = ()
    stop_string: Axis[Name] = ()
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Count | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    repeats: Count = 3
    rounds: Count | None = None
    timeout: Annotated[float, Field(gt=0, le=7 * 86400)] = 600.0

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.raw and (self.system or self.chat_template or self.template_var):
            raise ValueError(
                "--raw sends the prompt without a chat template, so --system, --chat-template and "
                "--template-var would be ignored.\nLeave out --raw, or those options."
            )
        if self.temperature == 0 and (self.top_k or self.top_p < 1):
            raise ValueError(
                "--top-k and --top-p do nothing in greedy decoding.\nAdd --temperature, or leave them out."
            )
        return self


def option_name(key: str) -> str:
    return "MODEL" if key == "models" else "--" + key.replace("_", "-")


def parse_plan(values: Mapping[str, object], name: Callable[[str], str] = option_name) -> Plan:
    """A Plan, or an InputError that calls each key what the user called it."""
    try:
        return Plan.model_validate(values)
    except ValidationError as invalid:
        # A mistyped key explains a missing one, so it comes first.
        first = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise _explain(first, name) from None


def _explain(error: ErrorDetails, name: Callable[[str], str]) -> InputError:
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not error["loc"]:
        return InputError(*problem.split("\n", 1))
    key = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(key.lower().replace("-", "_"), Plan.model_fields, 1, cutoff=0)
        return InputError(f"{name(key)} is not a setting.", f"The nearest one is {nearest[0]}.")
    if error["type"] in ("missing", "too_short", "string_too_short"):
        return InputError(f"{name(key)} is empty.", "Give it a value.")
    problem = problem.split(", unable to parse")[0]
    return InputError(f"{name(key)} cannot be {excerpt(str(error['input']))}.", f"It {problem}.")
