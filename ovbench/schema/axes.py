"""Everything that a plan can sweep, declared once. An axis has the key of its Plan field and its option."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from ovbench.schema.case import Case, Scalar, Workload
from ovbench.schema.text import counted

Traits = dict[str, Scalar | None]
"""A case or a workload as the values of its axes, which is how users think of it."""


@dataclass(frozen=True)
class Axis:
    key: str
    wording: str | tuple[str, str] | Callable[[Any], str] = ""
    """In the name of a case: a format, the words for off and on, or a function. By default KEY=VALUE."""
    title: str = ""
    unit: str = ""
    """With `title`, for the axis of a chart."""
    property: str | None = None
    """The OpenVINO property that it sets. Such an axis needs no other code."""
    openvino_values: Mapping[Scalar, Scalar] = field(default_factory=dict)
    """OpenVINO's words for ours."""
    only_cpu: bool = False
    """In a sweep over several kinds of device, it is meant for the CPU."""
    read: Callable[[Case], Any] | None = None
    """Its value in a case, where that is neither a property nor the field of the same name."""

    def value_in(self, case: Case) -> Any:
        if self.property:
            value = case.properties.get(self.property)
            return next((ours for ours, theirs in self.openvino_values.items() if theirs == value), value)
        return (self.read or attrgetter(self.key))(case)

    def word(self, value: Scalar) -> str:
        if isinstance(self.wording, tuple):
            return self.wording[bool(value)]
        if callable(self.wording):
            return self.wording(value)
        return self.wording.format(value) if self.wording else f"{self.key}={value}"


def _of_recipe(key: str) -> Callable[[Case], Any]:
    def read(case: Case) -> Any:
        recipe = case.model.recipe or case.model.compression
        # Beside int4, only symmetric int8 is worth telling.
        told = recipe and (recipe.weights.startswith("int4") or (key == "symmetric" and recipe.symmetric))
        return getattr(recipe, key) if told else None

    return read


def _compression(case: Case) -> str | None:
    recipe = case.model.recipe or case.model.compression
    return (recipe.compression or "plain") if recipe and recipe.weights.startswith("int4") else None


def _of_guessing(key: str) -> Callable[[Case], Any]:
    return lambda case: getattr(case.speculation, key, None)


def _other_properties(case: Case) -> Traits:
    return {name: value for name, value in case.properties.items() if name not in NAMED_PROPERTIES.values()}


def _scheduler_settings(case: Case) -> Traits:
    return _dotted(case.scheduler_config.model_dump(exclude_none=True)) if case.scheduler_config else {}


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> Traits:
    traits: Traits = {}
    for key, value in settings.items():
        traits |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return traits


def _guess_length(case: Case) -> int | None:
    return case.speculation.tokens if case.speculation and not case.speculation.confidence else None


def _lora_mode(case: Case) -> str | None:
    return case.lora.mode if case.lora and case.lora.mode != "auto" else None


def _group_words(size: int) -> str:
    return "per channel" if size == -1 else f"group {size}"


# Each needs a process of its own. Their order is that of the words in a name, and of the columns.
CASE_AXES = (
    Axis("weights", "{}", read=lambda case: (case.model.recipe or case.model).weights),
    Axis("device", "{}"),
    Axis("threads", lambda count: counted(int(count), "thread"), "Threads"),
    Axis(
        "core_type",
        "cores {}",
        property="SCHEDULING_CORE_TYPE",
        openvino_values={"any": "ANY_CORE", "pcore": "PCORE_ONLY", "ecore": "ECORE_ONLY"},
        only_cpu=True,
    ),
    Axis("pinning", ("unpinned", "pinned"), property="ENABLE_CPU_PINNING", only_cpu=True),
    Axis("attention", "{}", property="ATTENTION_BACKEND"),
    Axis("kv_precision", "KV {}", "KV cache precision", property="KV_CACHE_PRECISION"),
    Axis("set", read=_other_properties),
    Axis("prefix_cache", ("", "prefix cache")),
    Axis("scheduler_config", read=_scheduler_settings),
    Axis("compile_cache", "compile cache {}"),
    Axis("draft_model", "draft {}", read=lambda case: getattr(_of_guessing("draft")(case), "name", None)),
    Axis("prompt_lookup", ("", "lookup"), read=lambda case: bool(_of_guessing("lookup_ngram")(case))),
    Axis("assistant_tokens", "guess {}", "Guess length", "tokens", read=_guess_length),
    Axis("lora", "LoRA {}", "LoRA adapter", read=lambda case: case.lora and case.lora.name),
    Axis("python", "{}"),
    Axis("compression", "{}", read=_compression),
    Axis("random_weights", ("", "random weights"), read=lambda case: case.model.has_random_weights),
    Axis("group_size", _group_words, "Group size", "weights", read=_of_recipe("group_size")),
    Axis("ratio", "ratio {:g}", read=_of_recipe("ratio")),
    Axis("symmetric", ("asymmetric", "symmetric"), read=_of_recipe("symmetric")),
    Axis("draft_device", read=_of_guessing("draft_device")),
    Axis("assistant_confidence", read=_of_guessing("confidence")),
    Axis("lora_mode", read=_lora_mode),
    Axis("pooling", "{} pooling"),
)
# Each is applied as the field of Workload that has its key.
WORKLOAD_AXES = (
    Axis("depth", title="Context before the prompt", unit="tokens"),
    Axis("max_new_tokens", "out={}", "Output limit", "tokens"),
    Axis("batch", title="Batch size"),
    Axis("beams"),
    Axis("json_schema", "as {}", "JSON Schema"),
    Axis("image_size", "{} px", "Side of the picture", "pixels"),
)
AXES = {axis.key: axis for axis in (*CASE_AXES, *WORKLOAD_AXES)}
NAMED_PROPERTIES = {axis.key: axis.property for axis in CASE_AXES if axis.property}
RECIPE_KEYS = ("compression", "group_size", "ratio", "symmetric")


def case_traits(case: Case) -> Traits:
    traits: Traits = {}
    for axis in CASE_AXES:
        value = axis.value_in(case)
        if isinstance(value, dict):
            traits |= value
        else:
            traits[axis.key] = value
    return traits


def workload_traits(workload: Workload) -> Traits:
    return {axis.key: getattr(workload, axis.key) for axis in WORKLOAD_AXES}


def trait_word(trait: str, value: Scalar | None) -> str:
    return "" if value is None else AXES.get(trait, Axis(trait)).word(value)


def comparable_text(value: object) -> str:
    """The same for a value as it was asked for and as the runtime reports it."""
    text = str(value).lower()
    # A GPU calls the CPU's u8 cache i8.
    return {"true": "yes", "false": "no", "i8": "u8"}.get(text, text)
