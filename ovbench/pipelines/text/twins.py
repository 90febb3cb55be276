"""The same model with larger weights, where a result has it: the measure for what the smaller ones lost."""

import math
from collections.abc import Sequence

from ovbench.analysis.rows import SpeedRow
from ovbench.pipelines.text.broken import broken_output


def sound_with_larger_weights(looping: SpeedRow, rows: Sequence[SpeedRow]) -> SpeedRow | None:
    """Find the row of the same work with the largest weights, if its answer is sound."""
    size_mb = looping["size_mb"] or math.inf
    larger = []
    for row in rows:
        is_larger = row["weights"] != looping["weights"] and (row["size_mb"] or 0) > size_mb
        if is_larger and _ran_alike(row, looping) and _are_of_one_model(row, looping):
            larger.append(row)
    largest = max(larger, key=lambda row: row["size_mb"], default=None)
    return largest if largest and _is_sound(largest) else None


def _ran_alike(row: SpeedRow, other: SpeedRow) -> bool:
    """On another device or with other properties, the weights are not all that differs."""
    if row.work != other.work or row["host"] != other["host"]:
        return False
    return row.case.device == other.case.device and row.case.properties == other.case.properties


def _is_sound(row: SpeedRow) -> bool:
    recipe = row.case.model.recipe
    if row["answer_loop_period"] or (recipe and recipe.random_weights):
        return False
    return not broken_output(row.shown.outputs[0], templated=row.shown.templated)


def _are_of_one_model(row: SpeedRow, other: SpeedRow) -> bool:
    """Exports that were given as folders do not name their source, so they go by what they are made of."""
    if not row.runs_in_worker or not other.runs_in_worker or row.case.lora != other.case.lora:
        return False
    if row["model"] == other["model"]:
        return True
    revisions = {row.case.model.revision, other.case.model.revision} - {None}
    return len(revisions) < 2 and None not in _build(row) and _build(row) == _build(other)


def _build(row: SpeedRow) -> tuple[object, ...]:
    model = row.case.model
    parameters = model.footprint and model.footprint.layer_parameters
    template = row.description and (row.description.chat_template or "")
    return model.architecture, model.vocab_size, parameters, template
