"""How a model is to be exported, and the manifest that records it."""

from pathlib import Path

from pydantic import ConfigDict

from ovbench.schema.base import Frozen
from ovbench.schema.errors import InputError
from ovbench.schema.model import Recipe

PER_CHANNEL = -1
MANIFEST = "ovbench_export.json"


def check_recipe(recipe: Recipe) -> None:
    """Refuse options that contradict each other or that the exporter would ignore."""
    if stored_as(recipe) != "int4":
        for flag, value in (("--group-size", recipe.group_size), ("--ratio", recipe.ratio)):
            if value is not None:
                raise InputError(
                    f"{flag} applies to int4 weights, not to {recipe.weights}.",
                    f"Add --weights int4, or drop {flag}.",
                )
    if recipe.symmetric is not None and not is_compressed(recipe):
        raise InputError(
            f"--symmetric applies to int8 and int4 weights, not to {recipe.weights}.", "Drop --symmetric."
        )
    if recipe.group_size is not None and recipe.group_size < 1 and recipe.group_size != PER_CHANNEL:
        raise InputError(
            f"--group-size {recipe.group_size} is not a size.",
            "Give one such as 128 or 64, or -1 for one scale per output channel.",
        )
    if recipe.ratio is not None and not 0 < recipe.ratio <= 1:
        raise InputError(
            f"--ratio {recipe.ratio:g} is not a share of the weights.",
            "Give a number above 0 and at most 1, such as 0.8.",
        )
    if recipe.weights == "int4-npu" and (recipe.symmetric is False or recipe.ratio not in (None, 1)):
        raise InputError(
            "int4-npu is always symmetric, with a ratio of 1.", "Use --weights int4 to choose those yourself."
        )


def stored_as(recipe: Recipe) -> str:
    """The format that the IR's constants have."""
    return recipe.weights.removesuffix("-npu")


def is_compressed(recipe: Recipe) -> bool:
    return recipe.weights.startswith("int")


def with_defaults(recipe: Recipe) -> Recipe:
    """Fill in all but the group size, which depends on the model, so that equal requests look equal."""
    if not is_compressed(recipe):
        return recipe
    return Recipe(
        weights=recipe.weights,
        group_size=recipe.group_size,
        ratio=(recipe.ratio or 1.0) if stored_as(recipe) == "int4" else None,
        symmetric=recipe.weights == "int4-npu" or bool(recipe.symmetric),
    )


def as_options(recipe: Recipe) -> str:
    """The recipe as it is typed, without what is the default."""
    options = [f"--weights {recipe.weights}"]
    if recipe.group_size is not None:
        options.append(f"--group-size={recipe.group_size}")
    if recipe.ratio not in (None, 1):
        options.append(f"--ratio {recipe.ratio:g}")
    if recipe.symmetric and recipe.weights != "int4-npu":
        options.append("--symmetric")
    return " ".join(options)


class Manifest(Frozen):
    # A folder from a later release still loads.
    model_config = ConfigDict(extra="ignore")

    name: str
    hub_id: str | None
    revision: str | None
    origin: str
    """Tells sources apart: a hash of the Hub id or of the folder's path."""
    request: str
    """A hash of the source's content and of the recipe that was asked for."""
    recipe: Recipe
    """As applied."""
    notes: tuple[str, ...] = ()
    """The choices that were made for the user, to be said again whenever the export is used."""


def read_manifest(folder: Path) -> Manifest | None:
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
