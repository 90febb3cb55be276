"""Find the same model with larger weights in a result, to tell whether smaller weights damaged an answer.

A row sums up the trials of one workload on one case. Its `work` is its workload and turn, and `shown` is the
generation whose text is judged. `runs_in_worker` is false for a server.
"""

import math
from collections.abc import Sequence

from ovbench.analysis.rows import SpeedRow
from ovbench.pipelines.text.broken import broken_output


def sound_with_larger_weights(looping: SpeedRow, rows: Sequence[SpeedRow]) -> SpeedRow | None:
    """Find the row that did the work of `looping` with the largest weights of the same model.

    Return None if there is none with larger weights, or if that row's answer loops too, is broken, or comes
    from random weights.
    """
    size_mb = looping["size_mb"] or math.inf
    larger = []
    for row in rows:
        is_larger = row["weights"] != looping["weights"] and (row["size_mb"] or 0) > size_mb
        if is_larger and _ran_alike(row, looping) and _are_of_one_model(row, looping):
            larger.append(row)
    largest = max(larger, key=lambda row: row["size_mb"], default=None)
    if largest and _is_sound(largest):
        return largest
    return None


def _ran_alike(row: SpeedRow, other: SpeedRow) -> bool:
    """Tell whether two rows share their work, host, device and properties, so that only weights differ."""
    if row.work != other.work or row["host"] != other["host"]:
        return False
    return row.case.device == other.case.device and row.case.properties == other.case.properties


def _is_sound(row: SpeedRow) -> bool:
    recipe = row.case.model.recipe
    if row["answer_loop_period"] or (recipe and recipe.random_weights):
        return False
    return not broken_output(row.shown.outputs[0], templated=row.shown.templated)


def _are_of_one_model(row: SpeedRow, other: SpeedRow) -> bool:
    """Tell whether two rows are of the same local model and LoRA adapter, whatever their weights' format."""
    if not row.runs_in_worker or not other.runs_in_worker or row.case.lora != other.case.lora:
        return False
    if row["model"] == other["model"]:
        return True
    # Exports that were given as folders do not name their source, so they are matched by their traits.
    revisions = {row.case.model.revision, other.case.model.revision} - {None}
    if len(revisions) > 1:
        return False
    fingerprint = _fingerprint(row)
    return fingerprint is not None and fingerprint == _fingerprint(other)


def _fingerprint(row: SpeedRow) -> tuple[object, ...] | None:
    """Return the traits that all exports of a model share, or None if one of them is unknown."""
    model = row.case.model
    if not model.footprint or not row.description:
        return None
    template = row.description.chat_template or ""
    traits = (model.architecture, model.vocab_size, model.footprint.layer_parameters, template)
    return None if None in traits else traits
