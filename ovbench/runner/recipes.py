"""Work out from a plan's export options the recipe of each model: how its weights are to be compressed.

A model is either a checkpoint, which needs an export, or an OpenVINO IR, which has been exported already.
"""

from collections.abc import Mapping

from ovbench.devices import kind_of
from ovbench.models.recipe import PRESET, check_recipe
from ovbench.models.resolve import check_request
from ovbench.models.source import Source
from ovbench.schema.base import content_id
from ovbench.schema.model import Recipe
from ovbench.schema.plan import Plan, split_label

_INT4_OPTIONS = ("group_size", "ratio", "compression", "calibration")


def recipe_for(
    plan: Plan,
    source: Source,
    *,
    weights: str | None,
    compression: str | None,
    device: str,
    sources: Mapping[str, Source],
) -> Recipe | None:
    """Return the checked recipe for a model at one value of --weights, --compression and --device.

    None means that an IR is used as it is. An IR gets a recipe only to be checked against the export options.
    `sources` has all the plan's models, by the names that were typed.
    """
    options = plan.model_dump(include={"group_size", "ratio", "symmetric"}, exclude_none=True)
    if compression:
        options["compression"] = compression
    if source.calibration and compression not in ("plain", PRESET):
        # The source has the user's calibration text, and the recipe only its hash.
        options["calibration"] = content_id(source.calibration)

    if not source.needs_export:
        has_export_options = weights or options or plan.random_weights
        # Beside a model that can be exported, the export options are meant for that one.
        if not has_export_options or _exports_any_model(plan, sources):
            return None

    weights = weights or _default_weights(source, device, options)
    options = _options_meant_for(weights, options, plan)
    recipe = Recipe.model_validate({"weights": weights, "random_weights": plan.random_weights, **options})
    check_recipe(recipe)
    check_request(source, recipe)
    return recipe


def _exports_any_model(plan: Plan, sources: Mapping[str, Source]) -> bool:
    for model in plan.models:
        _, typed = split_label(model)
        if sources[typed].needs_export:
            return True
    return False


def _default_weights(source: Source, device: str, options: Mapping[str, object]) -> str:
    """Choose the weight format where --weights was not given."""
    if kind_of(device) == "NPU":
        return "int4-npu"
    # With int8, an option that only int4 takes is refused with the advice to add --weights. That would not
    # help an IR, which is exported already, so the IR is checked against the int4 that the option implies.
    if not source.needs_export and any(key in options for key in _INT4_OPTIONS):
        return "int4"
    return "int8"


def _options_meant_for(weights: str, options: dict[str, object], plan: Plan) -> dict[str, object]:
    """Drop the options that this weight format cannot take, if another export of the sweep takes them.

    An option that no export takes is kept, so that it gets refused.
    """
    options = dict(options)
    sweep_has_int4 = any(other.startswith("int4") for other in plan.weights)
    if sweep_has_int4 and not weights.startswith("int4"):
        for key in _INT4_OPTIONS:
            options.pop(key, None)
    sweep_has_integers = any(other.startswith("int") for other in plan.weights)
    if sweep_has_integers and not weights.startswith("int"):
        options.pop("symmetric", None)
    # The preset leaves every choice to optimum-intel, so the other options are for the other methods.
    sweep_has_other_methods = any(other != PRESET for other in plan.compression)
    if sweep_has_other_methods and options.get("compression") == PRESET:
        return {"compression": PRESET}
    return options
