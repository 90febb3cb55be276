"""How a model is to be exported, and the manifest that records it.

A recipe says how the weights are stored. `weights` is their format, and `compression` is the method that
makes int4: "plain" only rounds, while awq, awq+scale and gptq fit the weights to a calibration text. A
recipe's `calibration` is the hash of that text, not the text itself.

A requested recipe has None wherever the exporter may choose. An applied recipe, as in a manifest or a stored
run, has those choices filled in, and two more fields that only the exporter sets: `protected`, the layers
that kept more bits, and `preset`, the settings that optimum-intel used if `compression` was PRESET.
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
"""The compression that wins back the most quality for the time that its export takes.

On SmolLM2-135M it undoes a third of the rise in perplexity that plain int4 causes. gptq undoes half, but its
export takes three times as long as this one's. awq alone undoes nothing.
"""
PRESET = "preset"
"""The compression that leaves every choice to optimum-intel."""
MANIFEST = "ovbench_export.json"


def check_recipe(recipe: Recipe) -> None:
    """Refuse options that contradict each other or that the exporter would ignore.

    An applied recipe is accepted too, since a stored run passes one in to find its export again.
    """
    recipe = as_requested(recipe)
    if recipe.compression == PRESET:
        _check_preset(recipe)
    if recipe.calibration and not needs_calibration(recipe):
        raise InputError("--calibration is the text for awq, awq+scale or gptq.", "Give --compression one.")
    _check_int4_only_options(recipe)
    if recipe.symmetric is not None and not has_quantized_weights(recipe):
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


def _check_int4_only_options(recipe: Recipe) -> None:
    """Refuse the options that only int4 takes, if the weights have another format."""
    if stored_as(recipe) == "int4":
        return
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
    """Take out of an applied recipe what optimum-intel chose for the model, which nobody can ask for.

    A requested recipe comes back unchanged.
    """
    if recipe.preset:
        # The preset also chose the group size, the ratio and the symmetry.
        return Recipe(weights=recipe.weights, compression=PRESET, random_weights=recipe.random_weights)
    return recipe.model_copy(update={"protected": ()})


def needs_calibration(recipe: Recipe) -> bool:
    """Tell whether the export needs our calibration text or the user's. A preset brings its own data."""
    return recipe.compression not in (None, "plain", PRESET)


def stored_as(recipe: Recipe) -> str:
    """Return the format that the exported weights have, which for int4-npu is int4."""
    return recipe.weights.removesuffix("-npu")


def group_sizes(recipe: Recipe) -> tuple[int, ...]:
    """Return the group sizes to try, best first. One works only if it divides every layer's input width."""
    if recipe.group_size is not None:
        return (recipe.group_size,)
    if recipe.weights == "int4-npu":
        # OpenVINO's NPU guide gives these two.
        return (128, PER_CHANNEL)
    if recipe.weights == "int4":
        return (128, 64, 32, PER_CHANNEL)
    return (PER_CHANNEL,)


def has_quantized_weights(recipe: Recipe) -> bool:
    return recipe.weights.startswith("int")


def with_defaults(recipe: Recipe) -> Recipe:
    """Fill in the defaults, so that equal requests look equal.

    The group size is left open, since it depends on the model. The compression "plain" becomes None.
    """
    recipe = as_requested(recipe)
    if not has_quantized_weights(recipe) or recipe.compression == PRESET:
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
    """Return the user's calibration text, or else the built-in one, for a recipe from `with_defaults`.

    A text with another hash is refused. That happens when a stored run's export has to be made again.
    """
    text = users_text or _built_in_calibration()
    text_hash = content_id(text)
    if text_hash != recipe.calibration:
        raise InputError(
            "that export was calibrated on another text, and is no longer in the cache.",
            "Export it again with --calibration FILE, and give its folder.",
        )
    return text


def _built_in_calibration() -> str:
    """Read the built-in calibration text, which is model-written.

    It shares no passage with the text on which `ovbench quality` scores a model. Weights that were fitted to
    that text would score too well.
    """
    return Path(__file__).with_name("calibration.txt").read_text(encoding="utf-8")


def as_options(recipe: Recipe) -> str:
    """Write a recipe as the command-line options that ask for it.

    --weights is always there, and --compression whenever it is set, even to "plain". Other defaults are left
    out. Only the hash of a user's calibration text is known, so the word FILE stands for its path.
    """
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
    built_in_hash = content_id(_built_in_calibration())
    if recipe.calibration not in (None, built_in_hash):
        options.append("--calibration FILE")
    if recipe.random_weights:
        options.append("--random-weights")
    return " ".join(options)


def option_words(recipe: Recipe | None) -> list[str]:
    """Return the arguments for a suggested command that is to use the same export. The default needs none.

    They are for showing, not for running: the user has to fill in the placeholder of --calibration FILE.
    """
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
    """A hash of the original model's Hub id or folder path, which tells models of one name apart."""
    request: str
    """A hash of the original model's content and of the requested recipe."""
    recipe: Recipe
    """The recipe as it was applied."""
    overlay: tuple[str, ...] = ()
    """The packages that stood in for the installed ones, as in "transformers==4.57.6"."""
    notes: tuple[str, ...] = ()
    """Messages on the choices that the exporter made, which are shown again whenever the export is used."""


def read_manifest(folder: Path) -> Manifest | None:
    """Read a folder's manifest, or return None if it is missing or damaged."""
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
