"""The same model with larger weights, where a result has it: the measure for what the smaller ones lost."""

import math
from collections.abc import Sequence

from ovbench.analysis.rows import SpeedRow


def sound_with_larger_weights(looping: SpeedRow, rows: Sequence[SpeedRow]) -> SpeedRow | None:
    """Find the row of the same work with the largest weights, if its answer does not loop."""
    size_mb = looping["size_mb"] or math.inf
    larger = []
    for row in rows:
        is_larger = row["weights"] != looping["weights"] and (row["size_mb"] or 0) > size_mb
        if is_larger and row.work == looping.work and _are_of_one_model(row, looping):
            larger.append(row)
    largest = max(larger, key=lambda row: row["size_mb"], default=None)
    return largest if largest and not largest["answer_loop_period"] else None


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
