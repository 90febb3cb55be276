"""What the user asked for. A field has the name of its option, which options.py declares."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from ovbench.schema.axes import NAMED_PROPERTIES
from ovbench.schema.base import Frozen
from ovbench.schema.case import LoraMode, Prompt, Scalar
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_DAYS, MAX_REPEATS, MAX_SEQUENCES, MAX_TOKENS, MAX_WORKLOADS
from ovbench.schema.model import Compression, Pooling, Weights
from ovbench.schema.options import QUALITY, option_name
from ovbench.schema.scheduler import Scheduler
from ovbench.schema.text import codec_name, excerpt, require_whole_characters

NONE = "none"
"""In a list of draft models, adapters or schemas, it stands for running without."""
_NUMBER = r"\d+(?:\.\d+)?"
_DURATION = re.compile(rf"(?:({_NUMBER})h)?(?:({_NUMBER})m(?:in)?)?(?:({_NUMBER})s?)?")
T = TypeVar("T")
Settings = TypeVar("Settings", bound=Frozen)


def _share(value: object) -> object:
    if isinstance(value, str) and (found := re.fullmatch(rf"({_NUMBER}) ?%", value.strip())):
        value = float(found[1]) / 100
    elif isinstance(value, str) and re.fullmatch(_NUMBER, value):
        value = float(value)
    # A bare 3 could mean 3% or 300%.
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1:
        raise ValueError("should be a percentage above 0% and below 100%, such as 5%")
    return value


def _seconds(value: object) -> object:
    if not isinstance(value, str | bool):
        return value
    found = _DURATION.fullmatch(str(value).replace(" ", "").lower())
    if not found or not any(found.groups()):
        raise ValueError("should be a time such as 90s, 10m or 1h30m")
    return sum(float(part or 0) * unit for part, unit in zip(found.groups(), (3600, 60, 1), strict=True))


def _within_days(seconds: float) -> float:
    if seconds > MAX_DAYS * 86400:
        raise ValueError(f"should be {MAX_DAYS} days at most")
    return seconds


Share = Annotated[float, BeforeValidator(_share)]
Seconds = Annotated[float, Field(gt=0), AfterValidator(_within_days), BeforeValidator(_seconds)]


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _listed(value: object) -> object:
    if not isinstance(value, list | tuple | range):
        return (value,)
    if value[MAX_WORKLOADS:]:
        raise ValueError(f"should have at most {MAX_WORKLOADS:,} values")
    return value


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(values))


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _upper(value: object) -> object:
    return value.upper() if isinstance(value, str) else value


def _digits(value: object) -> object:
    return str(value) if isinstance(value, int) else value


def _storable(value: Scalar) -> Scalar:
    try:
        require_whole_characters(value)
    except ValueError:
        raise ValueError("should be UTF-8 text") from None
    return value


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Several = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Swept = Annotated[tuple[T, ...], BeforeValidator(_listed), AfterValidator(_distinct)]
"""Values to sweep over. One value may stand for a list of one."""
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_switch)]
Count = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_not_a_switch)]
Tokens = Annotated[Count, Field(le=MAX_TOKENS)]
Value = Annotated[Scalar, AfterValidator(_storable)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]


class Plan(Frozen):
    models: Annotated[Swept[Name], Field(min_length=1)]
    """Each is MODEL or LABEL=MODEL."""

    weights: Swept[Annotated[Weights, BeforeValidator(_lower)]] = ()
    group_size: int | None = None
    ratio: float | None = None
    symmetric: bool | None = None
    compression: Swept[Annotated[Compression, BeforeValidator(_lower)]] = ()
    calibration: Name | None = None
    random_weights: bool = False
    trust_remote_code: bool = False

    device: Annotated[Swept[Name], Field(min_length=1)] = ("CPU",)
    threads: Swept[Count] = ()
    core_type: Swept[Annotated[Literal["any", "pcore", "ecore"], BeforeValidator(_lower)]] = ()
    pinning: Swept[bool] = ()
    attention: Swept[Annotated[Literal["PA", "SDPA"], BeforeValidator(_upper)]] = ()
    kv_precision: Swept[Annotated[Name, BeforeValidator(_lower)]] = ()
    set: dict[Name, Annotated[Swept[Value], Field(min_length=1)]] = {}
    prefix_cache: Annotated[Swept[bool], Field(min_length=1)] = (False,)
    scheduler_config: Scheduler | None = None
    compile_cache: Swept[Literal["off", "cold", "warm"]] = ()
    draft_model: Swept[Name] = ()
    draft_device: Name | None = None
    assistant_confidence: Annotated[float, Field(gt=0, le=1)] | None = None
    prompt_lookup: Swept[bool] = ()
    assistant_tokens: Annotated[Swept[Tokens], Field(min_length=1)] = (5,)
    lookup_ngram: Tokens = 3
    lora: Swept[Name] = ()
    lora_alpha: float | None = None
    lora_mode: LoraMode = "auto"
    python: Swept[Name] = ()
    """Each is an interpreter or a virtual environment, with or without LABEL=; "current" is this one."""

    prompt: Several[str | Prompt] = ()
    prompts: Swept[Name] = ()
    prompt_field: Name | None = None
    sample: Count | None = None
    input_tokens: Swept[Tokens] = ()
    max_input_tokens: Tokens | None = None
    depth: Swept[Annotated[Whole, Field(le=MAX_TOKENS)]] = ()
    encoding: Annotated[Name, AfterValidator(codec_name)] | None = None
    """Of the files that the plan names, where they are not Unicode."""
    image: Several[Name] = ()
    image_size: Swept[Annotated[Count, Field(ge=28, le=8192)]] = ()
    audio: Swept[Name] = ()
    transcript: Several[Name] = ()
    language: Name | None = None
    documents: Name | None = None
    pooling: Annotated[Pooling, BeforeValidator(_lower)] | None = None
    raw: bool = False
    require_template: bool = False
    """Refuse a model that has no chat template, instead of sending it bare text."""
    system: Name | None = None
    chat_template: Name | None = None
    template_var: dict[Name, Value] = {}

    mode: Annotated[Literal["fixed", "eos", "both"], BeforeValidator(_lower)] = "both"
    max_new_tokens: Annotated[Swept[Tokens], Field(min_length=1)] = (128,)
    batch: Annotated[Swept[Count], Field(min_length=1)] = (1,)
    beams: Annotated[Swept[Count], Field(min_length=1)] = (1,)
    json_schema: Swept[Name] = ()
    stop_token: Swept[Annotated[Name, BeforeValidator(_digits)]] = ()
    stop_string: Swept[Name] = ()
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Count | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    seed: Annotated[Whole, Field(lt=2**32)] = 0

    speed: bool = True
    """Without it, the cases are only scored."""
    quality: bool = False
    """Score the cases too. Any of the next fields implies it."""
    text: Name | None = None
    choices: Name | None = None
    tasks: Swept[Name] = ()
    include_path: Name | None = None
    reference: Name | None = None
    limit: Count | None = None
    window: Tokens | None = None
    stride: Tokens | None = None
    max_quality_loss: Share | None = None

    exclude: Several[Annotated[dict[Name, Several[Value]], Field(min_length=1)]] = ()
    """Combinations to leave out: those that have one of the given values for every given key."""

    warm_up: Literal["brief", "full"] = "brief"
    """A full one is a whole trial of each workload, and with 0 repeats it is all that runs."""
    order: Literal["interleaved", "by-prompt"] = "interleaved"
    isolate: bool = False
    repeats: Annotated[Whole, Field(le=MAX_REPEATS)] | None = None
    rounds: Annotated[Count, Field(le=MAX_REPEATS)] | None = None
    precision: Share | None = None
    budget: Seconds | None = None
    duration: Seconds | None = None
    cooldown: Seconds | None = None
    timeout: Seconds = 600.0

    @property
    def wants_quality(self) -> bool:
        return not self.speed or any(getattr(self, option.key) for option in QUALITY)

    @model_validator(mode="before")
    @classmethod
    def _take_out_prefix_caching(cls, values: Any) -> Any:
        """It is one of the scheduler's settings in GenAI, and an axis here."""
        settings = values.get("scheduler_config") if isinstance(values, Mapping) else None
        if not isinstance(settings, Mapping) or "enable_prefix_caching" not in settings:
            return values
        if "prefix_cache" in values:
            raise ValueError("prefix_cache and enable_prefix_caching set the same thing.\nKeep one of them.")
        rest = dict(settings)
        return {**values, "prefix_cache": rest.pop("enable_prefix_caching"), "scheduler_config": rest}

    @model_validator(mode="after")
    def _refuse_scores_of_another_model(self) -> Self:
        scheduler = self.scheduler_config
        if scheduler and (scheduler.evicts or scheduler.is_sparse) and self.wants_quality:
            raise ValueError(
                "quality is scored with full attention, so it would not show what cache eviction or sparse "
                "attention costs.\nLeave out the quality options, or those settings."
            )
        return self

    @model_validator(mode="after")
    def _refuse_useless_exports(self) -> Self:
        if self.calibration and set(self.compression) <= {"plain", "preset"}:
            raise ValueError("--calibration is the text for awq, awq+scale or gptq.\nGive --compression one.")
        if self.random_weights and (self.mode == "eos" or self.wants_quality):
            raise ValueError(
                "random weights write no answers, so they can only be timed in fixed mode.\n"
                "Leave out --random-weights to judge text or quality."
            )
        return self

    @model_validator(mode="after")
    def _refuse_two_schedules(self) -> Self:
        if self.precision and self.rounds:
            raise ValueError("--precision chooses the number of rounds.\nLeave out --rounds, or --precision.")
        for key in ("rounds", "repeats", "precision", "budget"):
            if self.duration and (getattr(self, key) or 0) > (key == "rounds"):
                raise ValueError(
                    f"--duration measures one process until the time is up.\nLeave out {option_name(key)}."
                )
        return self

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
        if self.repeats == 0 and self.warm_up == "brief":
            raise ValueError("--repeats cannot be 0.\nIt should be greater than 0.")
        if (self.draft_device or self.assistant_confidence) and not self.draft_model:
            raise ValueError(
                "draft_device and assistant_confidence are settings of a draft model.\n"
                "Name one, or leave them out."
            )
        if (sequences := max(self.batch) * max(self.beams)) > MAX_SEQUENCES:
            raise ValueError(
                f"the batch and its beams are {sequences:,} sequences at once, and the limit is "
                f"{MAX_SEQUENCES:,}.\nLower --batch or --beams."
            )
        for key, name in {
            **NAMED_PROPERTIES,
            "threads": "INFERENCE_NUM_THREADS",
            "compile_cache": "CACHE_DIR",
        }.items():
            if getattr(self, key) and name in self.set:
                raise ValueError(
                    f"{option_name(key)} and --set {name} set the same thing.\nKeep one of them."
                )
        return self


def split_label(argument: str) -> tuple[str | None, str]:
    """LABEL=MODEL as its two parts. A path or address may hold an = of its own."""
    label, equals, model = argument.partition("=")
    if not equals or "/" in label or "\\" in label or os.path.exists(argument):  # noqa: PTH110
        return None, argument
    if not label.strip() or not model:
        raise InputError(f'"{argument}" lacks a label or a model.', "Write LABEL=MODEL, or the model alone.")
    return label, model


def parse_plan(values: Mapping[str, object], name: Callable[[str], str] = option_name) -> Plan:
    return parse_settings(Plan, values, name)


def parse_settings(
    kind: type[Settings], values: Mapping[str, object], name: Callable[[str], str] = option_name
) -> Settings:
    """The settings, or an InputError that calls each key what the user called it."""
    try:
        return kind.model_validate(values)
    except ValidationError as invalid:
        # A mistyped key explains a missing one, so it comes first.
        first = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise _explain(first, name, kind.model_fields) from None


def nearest_key(key: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(key.lower().replace("-", "_"), list(known), 1, cutoff=0)[0]


def _explain(error: ErrorDetails, name: Callable[[str], str], known: Iterable[str]) -> InputError:
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not error["loc"]:
        return InputError(*problem.split("\n", 1))
    key = str(error["loc"][0])
    if error["type"] == "extra_forbidden" and len(error["loc"]) > 1:
        return InputError(f'{name(key)} takes no key "{excerpt(str(error["loc"][-1]))}".', "Remove that key.")
    if error["type"] == "extra_forbidden":
        return InputError(
            f"{name(key)} is not a setting.", f"The nearest one is {name(nearest_key(key, known))}."
        )
    inner = error["loc"][:0:-1] if key.endswith("_config") else ()
    named = " of ".join([*map(str, inner), name(key)])
    if error["type"] == "missing":
        return InputError(f"{named} is missing.", "Give it a value.")
    if error["type"] in ("too_short", "string_too_short") or error["input"] == "":
        return InputError(f"{name(key)} is empty.", "Give it a value.")
    problem = problem.split(", unable to")[0].replace("a valid boolean", "on or off")
    if "," in str(error["input"]) and isinstance(error["input"], str):
        problem += '. In a plan, write a list as [1, 2] or ["a", "b"]'
    return InputError(f"{named} cannot be {excerpt(str(error['input']))}.", f"It {problem}.")
