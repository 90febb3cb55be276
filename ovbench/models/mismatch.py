"""How a model that is already exported differs from the recipe that was asked for.

A recipe says how weights are to be stored. Its fields that are None were not asked for, and match anything.
A difference is a phrase that fits after "the model is already exported,", such as "with int8 weights".
"""

from pathlib import Path

from ovbench.models.inspect import fitting_method, layer_weights, weight_format
from ovbench.models.ir import Ir
from ovbench.models.recipe import PRESET, read_manifest, stored_as
from ovbench.schema.model import Recipe


def graph_difference(model: Ir, recipe: Recipe) -> str | None:
    """Return the first difference that the model's graph shows, or None if it matches the recipe."""
    wanted_format = stored_as(recipe)
    actual_format = weight_format(model)
    element_types = {matrix.element_type for matrix in layer_weights(model)}
    # The ratio is the share of weights that become int4. If it is low, most of an int4 export is int8.
    is_partly_int4 = actual_format == "int8" and not element_types.isdisjoint({"u4", "i4"})
    if actual_format != wanted_format and not (is_partly_int4 and wanted_format == "int4"):
        return f"with {actual_format or 'unknown'} weights"

    wanted_symmetric = recipe.symmetric
    wanted_ratio = recipe.ratio
    if recipe.weights == "int4-npu":
        wanted_symmetric = True
        wanted_ratio = 1.0

    # NNCF stores symmetric weights signed, and asymmetric ones unsigned with a zero point.
    signed_type = "i4" if wanted_format == "int4" else "i8"
    is_symmetric = signed_type in element_types
    if wanted_symmetric not in (None, is_symmetric):
        symmetry = "symmetric" if is_symmetric else "asymmetric"
        return f"with {symmetry} {actual_format} weights"

    nncf_settings = model.compression
    if not _is_same_number(recipe.group_size, nncf_settings.get("group_size")):
        return f"with group size {nncf_settings.get('group_size', 'unknown')}"
    if not _is_same_number(wanted_ratio, nncf_settings.get("ratio")):
        return f"with ratio {nncf_settings.get('ratio', 'unknown')}"

    method = fitting_method(model) or "plain"
    if recipe.compression not in (None, method):
        return f"with {method} compression"
    return None


def _is_same_number(wanted: float | None, noted: str | None) -> bool:
    """Compare a number with the text that NNCF noted, such as "1.0" or "1". None matches any text."""
    return wanted is None or noted in (str(wanted), f"{wanted:g}")


def manifest_difference(folder: Path, recipe: Recipe) -> str | None:
    """Return a difference that only the manifest can show, or None if there is none.

    A manifest is ovbench's record of how it made an export. A folder without one counts as having real
    weights, no preset and no calibration text.
    """
    manifest = read_manifest(folder)
    applied = manifest.recipe if manifest else Recipe()
    if recipe.random_weights and not applied.random_weights:
        return "with real weights"
    if recipe.compression == PRESET and applied.compression != PRESET:
        return "with no record of a preset"
    if applied.compression == PRESET and recipe.compression not in (None, PRESET):
        return "with preset compression"
    if recipe.calibration not in (None, applied.calibration):
        return "without that calibration text"
    return None
