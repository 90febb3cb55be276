"""What the user asked for (`Plan`), and how options and plan files are checked and turned into that.

A field has the name of its option, which options.py declares with its help. The small functions at the top
are pydantic validators. Their errors complete the sentence "It ...", which `_explain` shows to the user.
"""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from ovbench.schema.axes import NAMED_PROPERTIES
from ovbench.schema.base import Frozen
from ovbench.schema.case import DEFAULT_NEW_TOKENS, LoraMode, Prompt, Scalar
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_DAYS, MAX_REPEATS, MAX_SEQUENCES, MAX_TOKENS, MAX_WORKLOADS
from ovbench.schema.model import Compression, Pooling, Weights
from ovbench.schema.options import QUALITY, option_name
from ovbench.schema.scheduler import Scheduler
from ovbench.schema.text import codec_name, excerpt, require_whole_characters

NONE = "none"
"""The word that stands for running without, in a list of draft models, adapters or schemas."""
MTP = "mtp"
"""The word that stands for each model's own head for multi-token prediction, in a list of draft models."""
DRAFT_WORDS = (NONE, MTP)
DEFAULT_TIMEOUT_S = 600.0
_NUMBER = r"\d+(?:\.\d+)?"
_DURATION = re.compile(rf"(?:({_NUMBER})h)?(?:({_NUMBER})m(?:in)?)?(?:({_NUMBER})s?)?")
_SECONDS_A_DAY = 86400
# The OpenVINO property that an option sets, which --set must then leave alone.
_PROPERTIES_OF_OPTIONS = {
    **NAMED_PROPERTIES,
    "threads": "INFERENCE_NUM_THREADS",
    "compile_cache": "CACHE_DIR",
}
T = TypeVar("T")
Settings = TypeVar("Settings", bound=Frozen)


def _parse_share(value: object) -> object:
    """Turn "5%" or "0.05" into 0.05, and refuse all that is not between 0 and 1."""
    if isinstance(value, str):
        if percentage := re.fullmatch(rf"({_NUMBER}) ?%", value.strip()):
            value = float(percentage[1]) / 100
        elif re.fullmatch(_NUMBER, value):
            value = float(value)
    # A bare 3 could mean 3% or 300%.
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1:
        raise ValueError("should be a percentage above 0% and below 100%, such as 5%")
    return value


def _parse_seconds(value: object) -> object:
    """Turn a time such as "1h30m" or "90" into seconds. A number is left as it is, and a bool is refused."""
    if not isinstance(value, str | bool):
        return value
    match = _DURATION.fullmatch(str(value).replace(" ", "").lower())
    if not match or not any(match.groups()):
        raise ValueError("should be a time such as 90s, 10m or 1h30m")
    hours, minutes, seconds = map(float, match.groups(default="0"))
    return sum([hours * 3600, minutes * 60, seconds])


def _within_max_days(seconds: float) -> float:
    if seconds > MAX_DAYS * _SECONDS_A_DAY:
        raise ValueError(f"should be {MAX_DAYS} days at most")
    return seconds


Share = Annotated[float, BeforeValidator(_parse_share)]
Seconds = Annotated[float, Field(gt=0), AfterValidator(_within_max_days), BeforeValidator(_parse_seconds)]


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_sequence(value: object) -> object:
    """Wrap a single value in a tuple, and refuse a sequence that is too long."""
    if not isinstance(value, list | tuple | range):
        return (value,)
    # A slice tests the length, since len() would overflow on a huge range.
    if value[MAX_WORKLOADS:]:
        raise ValueError(f"should have at most {MAX_WORKLOADS:,} values")
    return value


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(values))


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _upper(value: object) -> object:
    return value.upper() if isinstance(value, str) else value


def _int_as_text(value: object) -> object:
    return str(value) if isinstance(value, int) else value


def _require_utf8(value: Scalar) -> Scalar:
    try:
        require_whole_characters(value)
    except ValueError:
        raise ValueError("should be UTF-8 text") from None
    return value


def _refuse_bool(value: object) -> object:
    """Refuse true and false, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Several = Annotated[tuple[T, ...], BeforeValidator(_as_sequence)]
"""A list of values. One value may stand for a list of one."""
Swept = Annotated[tuple[T, ...], BeforeValidator(_as_sequence), AfterValidator(_distinct)]
"""Values to sweep over: like `Several`, but a value that is given twice counts once."""
Whole = Annotated[int, Field(ge=0), BeforeValidator(_refuse_bool)]
Count = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_refuse_bool)]
Tokens = Annotated[Count, Field(le=MAX_TOKENS)]
Value = Annotated[Scalar, AfterValidator(_require_utf8)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
"""Any text that is not empty. A path may stand for it."""


class Plan(Frozen):
    """All the settings of one run. Its lists of values expand into the run's cases and workloads."""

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
    tree_depth: Tokens | None = None
    branching_factor: Tokens | None = None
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
    """The encoding of the files that the plan names, where they are not Unicode."""
    image: Several[Name] = ()
    image_size: Swept[Annotated[Count, Field(ge=28, le=8192)]] = ()
    audio: Swept[Name] = ()
    transcript: Several[Name] = ()
    language: Name | None = None
    documents: Name | None = None
    pooling: Annotated[Pooling, BeforeValidator(_lower)] | None = None
    raw: bool = False
    require_template: bool = False
    """Whether to refuse a model that has no chat template, instead of sending it bare text."""
    system: Name | None = None
    chat_template: Name | None = None
    template_var: dict[Name, Value] = {}
    thinking: Swept[bool] = ()

    mode: Annotated[Literal["fixed", "eos", "both"], BeforeValidator(_lower)] = "both"
    max_new_tokens: Annotated[Swept[Tokens], Field(min_length=1)] = (DEFAULT_NEW_TOKENS,)
    batch: Annotated[Swept[Count], Field(min_length=1)] = (1,)
    beams: Annotated[Swept[Count], Field(min_length=1)] = (1,)
    json_schema: Swept[Name] = ()
    stop_token: Swept[Annotated[Name, BeforeValidator(_int_as_text)]] = ()
    stop_string: Swept[Name] = ()
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Count | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    seed: Annotated[Whole, Field(lt=2**32)] = 0

    speed: bool = True
    """Whether the cases are timed. If false, only their quality is scored."""
    quality: bool = False
    """Whether to score the cases too. Any field from here to `max_quality_loss` implies it."""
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
    """A full warm-up is a whole trial of each workload, and with 0 repeats it is all that runs."""
    order: Literal["interleaved", "by-prompt"] = "interleaved"
    isolate: bool = False
    repeats: Annotated[Whole, Field(le=MAX_REPEATS)] | None = None
    rounds: Annotated[Count, Field(le=MAX_REPEATS)] | None = None
    precision: Share | None = None
    budget: Seconds | None = None
    duration: Seconds | None = None
    cooldown: Seconds | None = None
    timeout: Seconds = DEFAULT_TIMEOUT_S

    @property
    def wants_quality(self) -> bool:
        """Whether the cases are scored, by --quality or by anything that implies it."""
        return not self.speed or any(getattr(self, option.key) for option in QUALITY)

    @model_validator(mode="before")
    @classmethod
    def _take_out_prefix_caching(cls, values: Any) -> Any:
        """Move the scheduler's `enable_prefix_caching` to `prefix_cache`, since that is an axis here."""
        if not isinstance(values, Mapping):
            return values
        settings = values.get("scheduler_config")
        if not isinstance(settings, Mapping) or "enable_prefix_caching" not in settings:
            return values
        if "prefix_cache" in values:
            raise ValueError("prefix_cache and enable_prefix_caching set the same thing.\nKeep one of them.")
        other_settings = dict(settings)
        prefix_cache = other_settings.pop("enable_prefix_caching")
        return {**values, "prefix_cache": prefix_cache, "scheduler_config": other_settings}

    @model_validator(mode="after")
    def _refuse_quality_without_full_attention(self) -> Self:
        scheduler = self.scheduler_config
        if scheduler and (scheduler.evicts or scheduler.is_sparse) and self.wants_quality:
            raise ValueError(
                "quality is scored with full attention, so it would not show what cache eviction or sparse "
                "attention costs.\nLeave out the quality options, or those settings."
            )
        return self

    @model_validator(mode="after")
    def _refuse_useless_exports(self) -> Self:
        uses_calibration = any(method not in ("plain", "preset") for method in self.compression)
        if self.calibration and not uses_calibration:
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
        if not self.duration:
            return self
        for key in ("rounds", "repeats", "precision", "budget"):
            value = getattr(self, key)
            # A single round is what --duration does anyway.
            if key == "rounds" and value == 1:
                continue
            if value:
                raise ValueError(
                    f"--duration measures one process until the time is up.\nLeave out {option_name(key)}."
                )
        return self

    @model_validator(mode="after")
    def _refuse_template_options_without_template(self) -> Self:
        if self.raw and (self.system or self.chat_template or self.template_var):
            raise ValueError(
                "--raw sends the prompt without a chat template, so --system, --chat-template and "
                "--template-var would be ignored.\nLeave out --raw, or those options."
            )
        if self.raw and self.thinking:
            raise ValueError(
                "--raw sends the prompt without a chat template, and --thinking is a switch of that.\n"
                "Leave out one of them."
            )
        return self

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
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
        if self.tree_depth and not self.draft_model:
            raise ValueError("tree_depth is a setting of an EAGLE-3 head.\nName one, or leave it out.")
        if self.branching_factor and not self.tree_depth:
            raise ValueError("branching_factor does nothing without tree_depth.\nAdd that, or leave it out.")
        sequences = max(self.batch) * max(self.beams)
        if sequences > MAX_SEQUENCES:
            raise ValueError(
                f"the batch and its beams are {sequences:,} sequences at once, and the limit is "
                f"{MAX_SEQUENCES:,}.\nLower --batch or --beams."
            )
        for key, property_name in _PROPERTIES_OF_OPTIONS.items():
            if getattr(self, key) and property_name in self.set:
                raise ValueError(
                    f"{option_name(key)} and --set {property_name} set the same thing.\nKeep one of them."
                )
        return self


def with_paths_in_rules(plan: Plan, keys: Collection[str], rewrite: Callable[[str], str]) -> Plan:
    """Rewrite the paths that the plan's exclude rules give for these keys, so that they go on matching.

    Whoever rewrites the paths of models or adapters has to do this too. A value without a slash stays as it
    is, since it matches by name, wherever the folder lies.
    """

    def rewritten(value: Scalar) -> Scalar:
        is_path = isinstance(value, str) and ("/" in value or os.sep in value)
        return rewrite(str(value)) if is_path else value

    rules = []
    for rule in plan.exclude:
        new_rule = dict(rule)
        for key, values in rule.items():
            if key.replace("-", "_") in keys:
                new_rule[key] = tuple(rewritten(value) for value in values)
        rules.append(new_rule)
    return plan.model_copy(update={"exclude": tuple(rules)})


def split_label(argument: str) -> tuple[str | None, str]:
    """Split LABEL=MODEL into the label and the model. The label is None if there is none."""
    label, equals, model = argument.partition("=")
    # A path or an address may hold an = of its own.
    if not equals or "/" in label or "\\" in label or os.path.exists(argument):  # noqa: PTH110
        return None, argument
    if not label.strip() or not model:
        raise InputError(f'"{argument}" lacks a label or a model.', "Write LABEL=MODEL, or the model alone.")
    return label, model


def parse_plan(values: Mapping[str, object], name: Callable[[str], str] = option_name) -> Plan:
    """Make a Plan of these values, as `parse_settings` does."""
    return parse_settings(Plan, values, name)


def parse_settings(
    kind: type[Settings], values: Mapping[str, object], name: Callable[[str], str] = option_name
) -> Settings:
    """Validate `values` as the pydantic model `kind`, or raise an InputError about the first mistake.

    `name` gives what the user calls a key, such as its flag.
    """
    try:
        return kind.model_validate(values)
    except ValidationError as invalid:
        errors = invalid.errors()
        # A mistyped key explains a missing one, so it comes first.
        unknown_keys = [error for error in errors if error["type"] == "extra_forbidden"]
        first = (unknown_keys or errors)[0]
        raise _explain(first, name, kind.model_fields) from None


def nearest_key(key: str, known: Iterable[str]) -> str:
    """Return the known key that is spelled most like a mistyped one. There must be at least one."""
    normalized = key.lower().replace("-", "_")
    matches = difflib.get_close_matches(normalized, list(known), n=1, cutoff=0)
    return matches[0]


def _explain(error: ErrorDetails, name: Callable[[str], str], known: Iterable[str]) -> InputError:
    """Reword one of pydantic's errors as a cause and a fix. `known` are the keys that exist."""
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not error["loc"]:
        # A validator of the whole model puts the cause and the fix on a line each.
        cause, _, fix = problem.partition("\n")
        return InputError(cause, fix)
    key, *inner_keys = map(str, error["loc"])
    option = name(key)
    if error["type"] == "extra_forbidden":
        if inner_keys:
            return InputError(f'{option} takes no key "{excerpt(inner_keys[-1])}".', "Remove that key.")
        nearest = name(nearest_key(key, known))
        return InputError(f"{option} is not a setting.", f"The nearest one is {nearest}.")

    setting = option
    if key.endswith("_config"):
        # As in "start_size of cache_eviction_config of scheduler_config".
        setting = " of ".join([*reversed(inner_keys), option])
    value = error["input"]
    if error["type"] == "missing":
        return InputError(f"{setting} is missing.", "Give it a value.")
    if error["type"] in ("too_short", "string_too_short") or value == "":
        return InputError(f"{option} is empty.", "Give it a value.")
    # pydantic ends some errors with a clause such as ", unable to parse string as an integer".
    problem, _, _ = problem.partition(", unable to")
    problem = problem.replace("a valid boolean", "on or off")
    if isinstance(value, str) and "," in value:
        problem += '. In a plan, write a list as [1, 2] or ["a", "b"]'
    return InputError(f"{setting} cannot be {excerpt(str(value))}.", f"It {problem}.")
