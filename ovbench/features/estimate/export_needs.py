"""Estimate the memory and the disk space that an export takes, before there is anything to export."""

from collections.abc import Sequence
from typing import NamedTuple

from ovbench.analysis.rows import Values
from ovbench.models import config as configs
from ovbench.models.estimate import check_download_or_export, is_ready_locally
from ovbench.models.export import working_bytes
from ovbench.models.export_size import export_size
from ovbench.models.layers import expert_parameters, table_parameters
from ovbench.models.recipe import has_quantized_weights
from ovbench.models.source import Source
from ovbench.pipelines.genai.memory import memory_text
from ovbench.schema.errors import InputError
from ovbench.schema.model import Recipe

# These are measured, and `python -m benchmarks.estimate export` checks them.
_EXPORTER_BYTES = 1.1e9
# NNCF holds the matrix that it is compressing twice in f32, beside the 16-bit original and the int8 result.
_WORKING_BYTES_PER_WEIGHT = 8
_MAPPED_BYTES_PER_WEIGHT = 2
# The experts of a layer are copied into one tensor, and converted to f32.
_BYTES_PER_EXPERT_WEIGHT = 6


class ExportMemory(NamedTuple):
    peak_bytes: float
    """The most that the exporter's process has resident."""
    least_bytes: float
    """The most without the files that it maps, which the system can drop and read again."""


def export_memory(source: Source, recipe: Recipe) -> ExportMemory:
    """Estimate the memory of an export. It holds its result, and maps the checkpoint or an IR as large."""
    result_bytes = export_size(source, recipe).size_bytes
    expert_bytes = _BYTES_PER_EXPERT_WEIGHT * expert_parameters(source.config)
    least_bytes = _EXPORTER_BYTES + result_bytes + expert_bytes
    peak_bytes = least_bytes + source.weight_bytes
    if not has_quantized_weights(recipe):
        # The check that the result generates maps that too.
        return ExportMemory(peak_bytes + result_bytes, least_bytes)

    # NNCF starts with the largest matrices, before it has read the others: the embedding, and any other head.
    embedding_weights = table_parameters(source.config)
    tables = 2 if configs.setting(source.config, "tie_word_embeddings") is False else 1
    least_at_start = _EXPORTER_BYTES + (_WORKING_BYTES_PER_WEIGHT + tables) * embedding_weights
    peak_at_start = least_at_start + tables * _MAPPED_BYTES_PER_WEIGHT * embedding_weights
    return ExportMemory(max(peak_bytes, peak_at_start), max(least_bytes, least_at_start))


def export_values(checkpoint: Source, recipe: Recipe) -> Values:
    """Return what the download and the export of the real model will take, as keys of a row."""
    download_bytes = 0
    if not checkpoint.folder:
        from ovbench.models import hub

        download_bytes = hub.download_need(checkpoint).size_bytes
    memory = export_memory(checkpoint, recipe)
    return {
        "download_mb": download_bytes / 2**20,
        "export_disk_mb": working_bytes(checkpoint, recipe) / 2**20,
        "export_peak_rss_mb": memory.peak_bytes / 2**20,
        "export_least_memory_mb": memory.least_bytes / 2**20,
    }


def why_probes_cannot_be_made(probes: Sequence[Source], recipe: Recipe, free_bytes: int) -> InputError | None:
    """Return an error if the exporter is missing, or has too little memory or disk for one of the probes."""
    for probe in probes:
        if is_ready_locally(probe, recipe):
            continue
        least_bytes = export_memory(probe, recipe).least_bytes
        if least_bytes > free_bytes:
            return InputError(
                f"the export of {probe.name} needs {memory_text(least_bytes)} of memory, and "
                f"{memory_text(free_bytes)} is available.",
                "Free some memory.",
            )
        try:
            check_download_or_export(probe, recipe)
        except InputError as error:
            return error
    return None
