"""A Case or Workload as the values of the plan's axes, which is how users think of them."""

from ovbench.schema.case import NAMED_PROPERTIES, Case, Scalar, Workload
from ovbench.schema.model import Recipe

Traits = dict[str, Scalar | None]

RECIPE_KEYS = ("group_size", "ratio", "symmetric")
CORE_TYPES = {"any": "ANY_CORE", "pcore": "PCORE_ONLY", "ecore": "ECORE_ONLY"}
_SHORT_CORE_TYPES = {full: short for short, full in CORE_TYPES.items()}


def case_traits(case: Case) -> Traits:
    recipe, guessing = case.model.recipe, case.speculation
    named = {key: case.properties.get(name) for key, name in NAMED_PROPERTIES.items()}
    short_core_type = _SHORT_CORE_TYPES.get(str(named["core_type"]))
    seldom_set = {
        **_recipe_traits(recipe or case.model.compression),
        "draft_device": guessing.draft_device if guessing else None,
        "assistant_confidence": guessing.confidence if guessing else None,
        "lora_mode": case.lora.mode if case.lora and case.lora.mode != "auto" else None,
    }
    return {
        "weights": recipe.weights if recipe else case.model.weights,
        "device": case.device,
        "threads": case.threads,
        **named,
        "core_type": short_core_type or named["core_type"],
        **{name: value for name, value in case.properties.items() if name not in NAMED_PROPERTIES.values()},
        "prefix_cache": case.prefix_cache,
        **(case.scheduler_config.model_dump(exclude_none=True) if case.scheduler_config else {}),
        "compile_cache": case.compile_cache,
        "draft_model": guessing.draft.name if guessing and guessing.draft else None,
        "prompt_lookup": bool(guessing and guessing.lookup_ngram),
        "assistant_tokens": guessing.tokens if guessing and not guessing.confidence else None,
        "lora": case.lora.name if case.lora else None,
        "python": case.python,
        **{key: value for key, value in seldom_set.items() if value is not None},
    }


def _recipe_traits(recipe: Recipe | None) -> Traits:
    if recipe and recipe.weights.startswith("int4"):
        return {key: getattr(recipe, key) for key in RECIPE_KEYS}
    return {"symmetric": True} if recipe and recipe.symmetric else {}


def workload_traits(workload: Workload) -> Traits:
    return {
        "depth": workload.depth,
        "max_new_tokens": workload.max_new_tokens,
        "batch": workload.batch,
        "beams": workload.beams,
    }


def spelling(value: object) -> str:
    """The same for a value as it was asked for and as the runtime reports it."""
    text = str(value).lower()
    return {"true": "yes", "false": "no"}.get(text, text)
