"""Everything that a plan can sweep, declared once.

An axis is a setting that may take several values in one run, such as --threads 4,8. It has the key of its
field in `Plan` and of its option. The "traits" of a case or a workload are its values on these axes, from
which its name and its columns are made.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ovbench.schema.case import Case, Scalar, Workload
from ovbench.schema.model import Recipe
from ovbench.schema.text import counted

Traits = dict[str, Scalar | None]
"""A case or a workload as the values of its axes, which is how users think of it."""


@dataclass(frozen=True)
class Axis:
    """One setting that can be swept: how to read it from a case, and how to name its values."""

    key: str
    wording: str | tuple[str, str] | Callable[[Any], str] = ""
    """How a name shows a value: a format, the words for off and on, or a function. By default KEY=VALUE."""
    title: str = ""
    unit: str = ""
    """The unit, which with `title` labels the axis of a chart."""
    property: str | None = None
    """The OpenVINO property that it sets. Such an axis needs no other code."""
    openvino_values: Mapping[Scalar, Scalar] = field(default_factory=dict)
    """The value of the property for each of our values, where OpenVINO has other words."""
    only_cpu: bool = False
    """Whether it applies only to the CPU's cases, in a sweep over several kinds of device."""
    read: Callable[[Case], Any] | None = None
    """Reads its value from a case, where that is neither a property nor the field of the same name."""

    def value_in(self, case: Case) -> Any:
        """Return a case's value on this axis. An axis that holds several settings gives a dict of them."""
        if self.property:
            value = case.properties.get(self.property)
            for ours, openvino_value in self.openvino_values.items():
                if openvino_value == value:
                    return ours
            return value
        if self.read:
            return self.read(case)
        return getattr(case, self.key)

    def word(self, value: Scalar) -> str:
        """Return the words that stand for this value in a name, such as "8 threads"."""
        if isinstance(self.wording, tuple):
            off, on = self.wording
            return on if value else off
        if callable(self.wording):
            return self.wording(value)
        if self.wording:
            return self.wording.format(value)
        return f"{self.key}={value}"


def _weights(case: Case) -> str | None:
    model = case.model
    return model.recipe.weights if model.recipe else model.weights


def _recipe(case: Case) -> Recipe | None:
    """Return how the case's model was exported: by ovbench (`recipe`), or by another tool (`compression`)."""
    return case.model.recipe or case.model.compression


def _int4_recipe(case: Case) -> Recipe | None:
    recipe = _recipe(case)
    if recipe and recipe.weights.startswith("int4"):
        return recipe
    return None


def _compression(case: Case) -> str | None:
    recipe = _int4_recipe(case)
    if not recipe:
        return None
    return recipe.compression or "plain"


def _group_size(case: Case) -> int | None:
    recipe = _int4_recipe(case)
    return recipe.group_size if recipe else None


def _ratio(case: Case) -> float | None:
    recipe = _int4_recipe(case)
    return recipe.ratio if recipe else None


def _symmetric(case: Case) -> bool | None:
    recipe = _recipe(case)
    # An int4 model reports either value. Any other reports only True, since asymmetric is its usual form.
    if recipe and (recipe.symmetric or _int4_recipe(case)):
        return recipe.symmetric
    return None


def _other_properties(case: Case) -> Traits:
    """Return the case's OpenVINO properties that have no axis of their own."""
    return {name: value for name, value in case.properties.items() if name not in NAMED_PROPERTIES.values()}


def _scheduler_settings(case: Case) -> Traits:
    if not case.scheduler_config:
        return {}
    return _flattened(case.scheduler_config.model_dump(exclude_none=True))


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Traits:
    """Turn nested settings into keys with dots, such as "cache_eviction_config.start_size"."""
    traits: Traits = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            traits |= _flattened(value, f"{prefix}{key}.")
        else:
            traits[prefix + key] = value
    return traits


def _draft_model(case: Case) -> str | None:
    if case.speculation and case.speculation.draft:
        return case.speculation.draft.name
    return None


def _draft_device(case: Case) -> str | None:
    return case.speculation.draft_device if case.speculation else None


def _draft_confidence(case: Case) -> float | None:
    return case.speculation.confidence if case.speculation else None


def _tree_depth(case: Case) -> int | None:
    return case.speculation.tree_depth if case.speculation else None


def _branching_factor(case: Case) -> int | None:
    return case.speculation.branching_factor if case.speculation else None


def _draft_tokens(case: Case) -> int | None:
    """Return the number of draft tokens for each step, unless a confidence threshold decides that."""
    if case.speculation and not case.speculation.confidence:
        return case.speculation.tokens
    return None


def _has_prompt_lookup(case: Case) -> bool:
    return bool(case.speculation and case.speculation.lookup_ngram)


def _lora_name(case: Case) -> str | None:
    return case.lora.name if case.lora else None


def _lora_mode(case: Case) -> str | None:
    if case.lora and case.lora.mode != "auto":
        return case.lora.mode
    return None


def _group_size_in_words(size: int) -> str:
    return "per channel" if size == -1 else f"group {size}"


# Each value of these needs its own process. Their order is that of the words in a name, and of the columns.
CASE_AXES = (
    Axis("weights", "{}", read=_weights),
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
    Axis("draft_model", "draft {}", read=_draft_model),
    Axis("prompt_lookup", ("", "lookup"), read=_has_prompt_lookup),
    Axis("assistant_tokens", "draft length {}", "Draft length", "tokens", read=_draft_tokens),
    Axis("lora", "LoRA {}", "LoRA adapter", read=_lora_name),
    Axis("python", "{}"),
    Axis("compression", "{}", read=_compression),
    Axis("random_weights", ("", "random weights"), read=lambda case: case.model.has_random_weights),
    Axis("group_size", _group_size_in_words, "Group size", "weights", read=_group_size),
    Axis("ratio", "ratio {:g}", read=_ratio),
    Axis("symmetric", ("asymmetric", "symmetric"), read=_symmetric),
    Axis("draft_device", read=_draft_device),
    Axis("assistant_confidence", read=_draft_confidence),
    Axis("tree_depth", read=_tree_depth),
    Axis("branching_factor", read=_branching_factor),
    Axis("lora_mode", read=_lora_mode),
    Axis("pooling", "{} pooling"),
)
# Each of these sets the field of Workload that has its key.
WORKLOAD_AXES = (
    Axis("depth", title="Context before the prompt", unit="tokens"),
    Axis("max_new_tokens", "out={}", "Output limit", "tokens"),
    Axis("batch", title="Batch size"),
    Axis("beams"),
    Axis("thinking", ("thinking off", "thinking on")),
    Axis("json_schema", "as {}", "JSON Schema"),
    Axis("image_size", "{} px", "Side of the picture", "pixels"),
)
AXES = {axis.key: axis for axis in (*CASE_AXES, *WORKLOAD_AXES)}
NAMED_PROPERTIES = {axis.key: axis.property for axis in CASE_AXES if axis.property}
"""The OpenVINO property that an axis sets, by the axis's key."""
RECIPE_KEYS = ("compression", "group_size", "ratio", "symmetric")
"""The axes that refine a weight format."""


def case_traits(case: Case) -> Traits:
    """Return a case's value on each axis. Each --set property and scheduler setting is a trait of its own."""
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
    """Return the words for a trait's value in a name: "" for None, and KEY=VALUE if the trait has no axis."""
    if value is None:
        return ""
    axis = AXES.get(trait) or Axis(trait)
    return axis.word(value)


def comparable_text(value: object) -> str:
    """Normalize a property's value, so that a requested one can be compared with the runtime's report."""
    text = str(value).lower()
    # A GPU calls the CPU's u8 cache i8.
    synonyms = {"true": "yes", "false": "no", "i8": "u8"}
    return synonyms.get(text, text)
