"""How a model is to be exported, and the manifest that records it.

A recipe says how the weights are stored. As requested, it has None wherever the exporter may choose. As
applied, which is how a manifest has it, those choices are filled in.
"""

from pathlib import Path

from pydantic import ConfigDict

from ovbench.inputs.text import read_user_text
from ovbench.schema.base import Frozen, content_id
from ovbench.schema.errors import InputError
from ovbench.schema.model import Recipe

PER_CHANNEL = -1
"""The group size that means one scale for each output channel."""
_LEAST_CALIBRATION_CHARACTERS = 4000
RECOMMENDED_COMPRESSION = "awq+scale"
"""The compression to recommend. It wins back a third of the quality that int4 loses.

gptq wins back half in three times as long, and awq alone nothing.
"""
PRESET = "preset"
"""The compression that leaves every choice to optimum-intel."""
MANIFEST = "ovbench_export.json"


def check_recipe(recipe: Recipe) -> None:
    """Refuse options that contradict each other or that the exporter would ignore."""
    recipe = as_requested(recipe)
    if recipe.compression == PRESET:
        _check_preset(recipe)
    if recipe.calibration and not is_fitted(recipe):
        raise InputError("--calibration is the text for awq, awq+scale or gptq.", "Give --compression one.")
    if stored_as(recipe) != "int4":
        _refuse_int4_options(recipe)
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


def _refuse_int4_options(recipe: Recipe) -> None:
    values_by_flag = {
        "--group-size": recipe.group_size,
        "--ratio": recipe.ratio,
        "--compression": recipe.compression,
    }
    for flag, value in values_by_flag.items():
        if value is not None:
            raise InputError(
                f"{flag} applies to int4 weights, not to {recipe.weights}.",
                f"Add --weights int4, or drop {flag}.",
            )


def _check_preset(recipe: Recipe) -> None:
    """Refuse the options that a preset chooses by itself."""
    if recipe.weights == "int4-npu":
        raise _not_with_preset_error("--weights int4-npu")
    values_by_flag = {
        "--group-size": recipe.group_size,
        "--ratio": recipe.ratio,
        "--symmetric": recipe.symmetric,
        "--calibration": recipe.calibration,
    }
    for flag, value in values_by_flag.items():
        if value is not None:
            raise _not_with_preset_error(flag)


def _not_with_preset_error(flag: str) -> InputError:
    return InputError(
        f"--compression preset is exactly optimum-cli's int4, so it takes no {flag}.", "Drop one of the two."
    )


def as_requested(recipe: Recipe) -> Recipe:
    """Take out of an applied recipe what optimum-intel chose for the model, which nobody can ask for."""
    if recipe.preset:
        return Recipe(weights=recipe.weights, compression=PRESET, random_weights=recipe.random_weights)
    return recipe.model_copy(update={"protected": ()})


def is_fitted(recipe: Recipe) -> bool:
    """Tell whether the compression fits the weights to a calibration text, built in or the user's."""
    return recipe.compression not in (None, "plain", PRESET)


def stored_as(recipe: Recipe) -> str:
    """Return the format that the exported weights have, which for int4-npu is int4."""
    return recipe.weights.removesuffix("-npu")


def is_compressed(recipe: Recipe) -> bool:
    return recipe.weights.startswith("int")


def with_defaults(recipe: Recipe) -> Recipe:
    """Fill in the defaults, so that equal requests look equal.

    The group size is left open, since it depends on the model.
    """
    recipe = as_requested(recipe)
    if not is_compressed(recipe) or recipe.compression == PRESET:
        return recipe
    ratio = None
    if stored_as(recipe) == "int4":
        ratio = recipe.ratio or 1.0
    symmetric = recipe.weights == "int4-npu" or bool(recipe.symmetric)
    compression = None if recipe.compression == "plain" else recipe.compression
    calibration = None
    if compression:
        calibration = recipe.calibration or content_id(_built_in_calibration())
    return recipe.model_copy(
        update={
            "ratio": ratio,
            "symmetric": symmetric,
            "compression": compression,
            "calibration": calibration,
        }
    )


def read_calibration(file: str, encoding: str | None) -> str:
    """Read the user's calibration text, and refuse one that is too short."""
    text = read_user_text(Path(file), encoding).strip()
    if len(text) < _LEAST_CALIBRATION_CHARACTERS:
        raise InputError(
            f"{file} has {len(text):,} characters, which is too few to calibrate on.",
            f"Give at least {_LEAST_CALIBRATION_CHARACTERS:,} of the kind of text that the model will meet.",
        )
    return text


def calibration_text(recipe: Recipe, users_text: str | None) -> str:
    """Return the user's calibration text, or else the built-in one. It must have the recipe's hash."""
    text = users_text or _built_in_calibration()
    if content_id(text) != recipe.calibration:
        raise InputError(
            "that export was calibrated on another text, and is no longer in the cache.",
            "Export it again with --calibration FILE, and give its folder.",
        )
    return text


def _built_in_calibration() -> str:
    """Read the built-in text. It is model-written, and shares no passage with what `quality` scores."""
    return Path(__file__).with_name("calibration.txt").read_text(encoding="utf-8")


def as_options(recipe: Recipe) -> str:
    """Write a recipe as the options that ask for it. Defaults are left out, except for --weights."""
    recipe = as_requested(recipe)
    options = [f"--weights {recipe.weights}"]
    if recipe.group_size is not None:
        options.append(f"--group-size={recipe.group_size}")
    if recipe.ratio not in (None, 1):
        options.append(f"--ratio {recipe.ratio:g}")
    if recipe.symmetric and recipe.weights != "int4-npu":
        options.append("--symmetric")
    if recipe.compression:
        options.append(f"--compression {recipe.compression}")
    if recipe.calibration not in (None, content_id(_built_in_calibration())):
        options.append("--calibration FILE")
    if recipe.random_weights:
        options.append("--random-weights")
    return " ".join(options)


def option_words(recipe: Recipe | None) -> list[str]:
    """Return the arguments with which a command finds the same export. The default one needs none."""
    if recipe is None:
        return []
    words = as_options(recipe).split()
    return [] if words == ["--weights", "int8"] else words


class Manifest(Frozen):
    """The record, inside an export's folder, of what it was made from and how."""

    # A folder from a later release still loads.
    model_config = ConfigDict(extra="ignore")

    name: str
    hub_id: str | None
    revision: str | None
    origin: str
    """A hash of the source's Hub id or of its folder's path, which tells sources apart."""
    request: str
    """A hash of the source's content and of the recipe that was asked for."""
    recipe: Recipe
    """The recipe as it was applied."""
    overlay: tuple[str, ...] = ()
    """The packages that stood in for the installed ones, as in "transformers==4.57.6"."""
    notes: tuple[str, ...] = ()
    """The choices that were made for the user, to be said again whenever the export is used."""


def read_manifest(folder: Path) -> Manifest | None:
    """Read a folder's manifest, or return None if it is missing or damaged."""
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
