"""Choose the probes that are timed in place of a model, and write their folders.

A probe has the model's true width, its first few layers, and random weights. The shallow probe gives what a
step costs besides further layers, and the deep one what those layers cost. A model that is hardly deeper than
that is its own only probe.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ovbench.features.estimate.layers import LayerKind, cut_config, layer_kinds
from ovbench.models.config import Config
from ovbench.models.resolve import fetch
from ovbench.models.source import Source, copy_file, file_sizes
from ovbench.schema.progress import Progress
from ovbench.schema.text import counted

# Weights that stay in the processor's cache look too fast. Even in int4, a probe then fills that cache twice.
_PARAMETERS_PER_CACHE_BYTE = 4
_USUAL_CACHE_BYTES = 32 * 2**20
# The error of the extension falls as the deep probe grows, and the time and memory of its export rise.
_WANTED_GROWTH = 2
_MOST_ADDED_PARAMETERS = 700_000_000
# The share of the added layers that may be of another kind than those which they stand for.
_MOST_MISMATCH = 0.05


@dataclass(frozen=True)
class Depths:
    """The numbers of layers of the two probes, and of the model."""

    shallow: int
    deep: int
    whole: int

    @property
    def stretch(self) -> float:
        """How many times the model holds the layers that the deep probe adds to the shallow one."""
        return (self.whole - self.shallow) / (self.deep - self.shallow)


def choose_depths(source: Source, cache_bytes: int | None) -> Depths | None:
    """Choose the depths of two probes, for a processor with this much cache. None asks for the whole model.

    The shallow probe has every kind of layer. The deep one adds them in the mix of the model's other layers.
    """
    kinds = layer_kinds(source.config)
    whole = len(kinds)
    least_parameters = _PARAMETERS_PER_CACHE_BYTE * (cache_bytes or _USUAL_CACHE_BYTES)
    for shallow in range(1, whole // 2):
        if set(kinds[:shallow]) != set(kinds):
            continue
        if _cut_source(source, shallow).parameters < least_parameters:
            continue
        deep = _deep_probe_depth(source, kinds, shallow)
        if deep is None:
            continue
        if shallow + deep >= whole:
            return None
        return Depths(shallow, deep, whole)
    return None


def _deep_probe_depth(source: Source, kinds: Sequence[LayerKind], shallow: int) -> int | None:
    """Return the deepest cut that has the right mix and is not too large, or else the first with that mix.

    A cut with exactly the right mix goes before a deeper one that only comes close.
    """
    shallow_parameters = _cut_source(source, shallow).parameters
    most_parameters = shallow_parameters + min(_WANTED_GROWTH * shallow_parameters, _MOST_ADDED_PARAMETERS)
    close_depths: list[int] = []
    exact_depths: list[int] = []
    for deep in range(shallow + 1, len(kinds)):
        if close_depths and _cut_source(source, deep).parameters > most_parameters:
            break
        mismatch = _mismatch(kinds[shallow:deep], kinds[shallow:])
        if mismatch <= _MOST_MISMATCH:
            close_depths.append(deep)
        if mismatch == 0:
            exact_depths.append(deep)
    return max(exact_depths or close_depths, default=None)


def _mismatch(sample: Sequence[LayerKind], all_layers: Sequence[LayerKind]) -> float:
    """Return the share of a sample's layers that would have to change their kind to have the mix of all."""
    sample_counts = Counter(sample)
    lacking_share = 0.0
    for kind, count in Counter(all_layers).items():
        lacking_share += max(0, count / len(all_layers) - sample_counts[kind] / len(sample))
    return lacking_share


def _cut_source(source: Source, layers: int) -> Source:
    """Describe the first so many layers of a model. It has no folder yet."""
    config = cut_config(source.config, layers)
    if source.kind == "text":
        # A step reads one row of the embedding, so the head's weights can serve as that. With a large
        # vocabulary, this spares the export up to half its work.
        config["tie_word_embeddings"] = True
    return _probe_of(source, f"{source.name} cut to {counted(layers, 'layer')}", config)


def _probe_of(source: Source, name: str, config: Config) -> Source:
    return Source(
        name,
        needs_export=True,
        config=config,
        files={},
        trust_remote_code=source.trust_remote_code,
        kind=source.kind,
        cut_from=source,
    )


def probe_sources(source: Source, depths: Depths | None) -> list[Source]:
    """Describe the probes of a model, the shallow one first. `source` must list no weight files."""
    if depths is None:
        return [_probe_of(source, f"{source.name} with all layers", source.config)]
    return [_cut_source(source, depths.shallow), _cut_source(source, depths.deep)]


def with_folder(probe: Source, folder: Path, progress: Progress) -> Source:
    """Write a probe's config and its model's tokenizer into a new folder."""
    model = probe.cut_from
    assert model
    model_folder = fetch(model, model.files, progress)
    folder.mkdir()
    # A snapshot that is used offline may lack files that nothing reads.
    for name in model.files.keys() & file_sizes(model_folder).keys():
        copy_file(name, model_folder, folder)
    (folder / "config.json").write_text(json.dumps(probe.config, indent=2), encoding="utf-8")
    return replace(probe, folder=folder, files=file_sizes(folder))
