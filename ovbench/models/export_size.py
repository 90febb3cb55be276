"""Work out the size of an export before it is made, from the config and the checkpoint's parameter count.

A "group" is a run of int4 weights that share one scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.models import config as configs
from ovbench.models import layers
from ovbench.models.layers import Matrices
from ovbench.models.recipe import PER_CHANNEL, group_sizes, stored_as
from ovbench.models.source import Source
from ovbench.schema.model import SMALL_MATRIX_WEIGHTS, Footprint, Recipe

_BYTES_PER_WEIGHT = {"fp32": 4.0, "fp16": 2.0, "int8": 1.0, "int4": 0.5}
_SCALE_BYTES = 2
_ZERO_POINT_BYTES = 0.5


@dataclass(frozen=True)
class ExportSize:
    size_bytes: int
    """The size of the files that hold the weights."""
    footprint: Footprint


@dataclass(frozen=True)
class _Parameters:
    layers: int
    head: int
    others: int
    """The parameters that a step does not read in full.

    These are a vision encoder's, and those of an embedding that is not also the output head.
    """


def export_size(source: Source, recipe: Recipe) -> ExportSize:
    """Estimate the weights that this recipe makes of a checkpoint."""
    config = source.config
    matrices = layers.layer_matrices(config)
    parameters = _count_parameters(source, layers.parameters_of(matrices))

    bytes_per_weight = _BYTES_PER_WEIGHT[stored_as(recipe)]
    # int4 is only for the layers. The embedding, the head and a vision encoder become int8.
    bytes_per_other_weight = max(bytes_per_weight, _BYTES_PER_WEIGHT["int8"])
    groups_per_weight = 0.0
    if stored_as(recipe) == "int4":
        ratio = recipe.ratio or 1.0
        groups_per_weight = ratio * _groups_per_weight(recipe, matrices)
        bytes_per_weight = ratio * bytes_per_weight + (1 - ratio) * bytes_per_other_weight
    has_zero_points = not recipe.symmetric and recipe.weights != "int4-npu"
    group_bytes = _SCALE_BYTES + _ZERO_POINT_BYTES if has_zero_points else _SCALE_BYTES
    scales_per_group = 2 if has_zero_points else 1

    layer_bytes = parameters.layers * (bytes_per_weight + groups_per_weight * group_bytes)
    bytes_per_token = layer_bytes + parameters.head * bytes_per_other_weight
    size_bytes = bytes_per_token + parameters.others * bytes_per_other_weight
    small_matrices = [group for group in matrices if _is_small(group)]
    footprint = Footprint(
        bytes_per_token=int(bytes_per_token),
        layer_parameters=parameters.layers,
        has_experts=configs.has_experts(config),
        group_scales=int(parameters.layers * groups_per_weight * scales_per_group),
        small_matrix_bytes=int(layers.parameters_of(small_matrices) * bytes_per_weight),
    )
    return ExportSize(int(size_bytes), footprint)


def _count_parameters(source: Source, by_config: int) -> _Parameters:
    """Divide a checkpoint's parameters into its parts. `by_config` are those of the layers, by the config.

    The checkpoint's own count decides, since it also has what the config's arithmetic does not know.
    """
    table = layers.table_parameters(source.config)
    layer_table = layers.layer_table_parameters(source.config)
    beside_embedding = source.parameters - table - layer_table
    is_tied = configs.setting(source.config, "tie_word_embeddings")
    if source.kind == "vision":
        rest = max(0, beside_embedding - table if is_tied is False else beside_embedding)
        in_layers = min(rest, by_config or rest)
        # Its embedding is in a graph of its own, even where it is the head too.
        return _Parameters(in_layers, table, others=table + layer_table + rest - in_layers)
    stores_head = is_tied is False or beside_embedding - by_config > table / 2
    if not stores_head:
        return _Parameters(max(0, beside_embedding), table, others=layer_table)
    # Some checkpoints store a tied head a second time, and the export then keeps only one.
    embedding = 0 if is_tied else table
    return _Parameters(max(0, beside_embedding - table), table, others=embedding + layer_table)


def _groups_per_weight(recipe: Recipe, matrices: Sequence[Matrices]) -> float:
    """Return the inverse of the group size that the exporter will choose, or 0 where it makes no groups."""
    for size in group_sizes(recipe):
        if size != PER_CHANNEL and all(group.inputs % size == 0 for group in matrices):
            return 1 / size
    return 0


def _is_small(group: Matrices) -> bool:
    # The experts of a layer are stacked into one tensor.
    return not group.are_experts and group.inputs * group.outputs < SMALL_MATRIX_WEIGHTS
