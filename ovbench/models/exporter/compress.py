"""Compress the weights of an exported folder with NNCF.

The job's recipe says how. Protected layers are those that optimum-intel advises to leave at more bits in this
model. `tell` sends an event to the parent process.
"""

import re
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import nncf
import openvino as ov
import openvino_genai as genai
from nncf.common.logging.track_progress import track

from ovbench.host.files import rename
from ovbench.models.export import Event, Job, group_does_not_divide
from ovbench.models.exporter.presets import Protection, apply_preset, protection
from ovbench.models.graph_inputs import GraphInputs
from ovbench.models.ir import read_ir
from ovbench.models.recipe import PER_CHANNEL, PRESET, group_sizes, stored_as
from ovbench.models.source import MTP_XML, copy_file, file_sizes, graph_in
from ovbench.schema.model import LANGUAGE_KINDS, Recipe

_NNCF_OPTIONS_BY_COMPRESSION = {
    None: {},
    "awq": {"awq": True},
    "awq+scale": {"awq": True, "scale_estimation": True},
    "gptq": {"gptq": True},
}
# NNCF's default. It averages each sample's activations, so many short samples tell more than a few long ones.
_SAMPLES = 128
_SHORTEST_SAMPLE_CHARS = 128
_LONGEST_SAMPLE_CHARS = 1024
# NNCF takes an MTP head's rotary frequencies for a layer of width 1, which no group size would divide.
_ROTARY_LAYERS = ".*rotary_emb.*"
# Where NNCF notes its settings in a model's metadata.
_NNCF_NOTE = ["nncf", "weight_compression"]


def compress(job: Job, converted: Path, task: str, tell: Callable[[Event], None]) -> Recipe:
    """Compress the IR in the folder `converted` into `job.output`, and return the recipe as applied."""
    _forward_nncf_progress(stored_as(job.recipe), tell)
    if job.recipe.compression == PRESET:
        rename(converted, job.output)
        return apply_preset(job, task, tell)

    job.output.mkdir()
    main_graph = graph_in(converted)
    graphs = sorted({main_graph, *converted.glob("openvino_*_model.xml")})
    # As in optimum-cli, the recipe covers Whisper's encoder and a head for multi-token prediction too. A
    # language model's other side graphs, such as its vision encoder, become int8.
    recipe_graphs = graphs
    if job.kind in LANGUAGE_KINDS:
        recipe_graphs = [xml for xml in graphs if xml.name in (main_graph.name, MTP_XML)]
    protected = _present_in(main_graph, protection(job))
    group_size = _compress_in_largest_groups(job, recipe_graphs, protected, tell)
    for xml in graphs:
        if xml not in recipe_graphs:
            model = nncf.compress_weights(ov.Core().read_model(xml), mode=nncf.CompressWeightsMode.INT8_SYM)
            _save(model, job.output / xml.name)
    for name in file_sizes(converted):
        if not (job.output / name).exists():
            copy_file(name, converted, job.output)

    if protected.uncompressed:
        tell(_protection_note(protected.uncompressed, "uncompressed"))
    if protected.as_int8:
        tell(_protection_note(protected.as_int8, "int8"))
    applied: dict[str, Any] = {"protected": protected.uncompressed + protected.as_int8}
    if job.recipe.weights != "int8":
        applied["group_size"] = group_size
    return job.recipe.model_copy(update=applied)


def _protection_note(patterns: Sequence[str], kept_as: str) -> Event:
    text = f"as optimum-intel advises, the layers that match {' or '.join(patterns)} stay {kept_as}"
    return Event(kind="note", text=text)


def _present_in(xml: Path, protected: Protection) -> Protection:
    """Keep the patterns that match a layer of this graph.

    optimum-intel's advice is looked up by name, and a model of the same name may have other layers.
    """
    layers = read_ir(xml).matmuls

    def matches_a_layer(pattern: str) -> bool:
        return any(re.match(pattern, layer) for layer in layers)

    return Protection(
        uncompressed=tuple(filter(matches_a_layer, protected.uncompressed)),
        as_int8=tuple(filter(matches_a_layer, protected.as_int8)),
    )


def _compress_in_largest_groups(
    job: Job, graphs: Sequence[Path], protected: Protection, tell: Callable[[Event], None]
) -> int:
    """Save the graphs with the first group size that suits them all, and return that size."""
    sizes = group_sizes(job.recipe)
    for size in sizes:
        try:
            for xml in graphs:
                _save(_compress_graph(job, xml, size, protected), job.output / xml.name)
        except nncf.errors.InvalidGroupSizeError:
            # Only the graph knows every layer's width. This is raised before any weight is compressed.
            continue
        if size != sizes[0]:
            chosen = f"group size {size}"
            if size == PER_CHANNEL:
                chosen = "one scale per output channel (group size -1)"
            text = f"int4 uses {chosen}, because {sizes[0]} does not divide every layer"
            tell(Event(kind="note", text=text))
        return size
    raise group_does_not_divide(job.typed, sizes[0])


def _calibration_samples(text: str) -> list[str]:
    """Cut evenly spaced samples out of a calibration text."""
    count = max(1, min(_SAMPLES, len(text) // _SHORTEST_SAMPLE_CHARS))
    step = len(text) // count
    length = min(step, _LONGEST_SAMPLE_CHARS)
    return [text[start : start + length] for start in range(0, count * step, step)]


def _calibration_dataset(job: Job, folder: Path, model: Any) -> Any:
    """Turn the job's calibration text into inputs for a graph, whose tokenizer is in `folder`."""
    tokenizer = genai.Tokenizer(folder)
    inputs_for = GraphInputs(folder, model.inputs)
    text = job.calibration_file.read_text(encoding="utf-8")
    inputs = []
    for sample in _calibration_samples(text):
        ids = tokenizer.encode(sample).input_ids.data[0].tolist()
        inputs.append(inputs_for(ids))
    return nncf.Dataset(inputs)


def _compress_graph(job: Job, xml: Path, group_size: int, protected: Protection) -> Any:
    """Read one graph, and return it as an OpenVINO model with its weights compressed by the job's recipe."""
    recipe = job.recipe
    model = ov.Core().read_model(xml)
    compression = recipe.compression
    if xml.name == MTP_XML:
        # An MTP head reads hidden states and not text, so it cannot be fitted to the calibration text.
        compression = None
        protected = replace(protected, uncompressed=(*protected.uncompressed, _ROTARY_LAYERS))
    dataset = _calibration_dataset(job, xml.parent, model) if compression else None
    symmetry = "sym" if recipe.symmetric else "asym"
    model = nncf.compress_weights(
        model,
        mode=nncf.CompressWeightsMode(f"{stored_as(recipe)}_{symmetry}"),
        group_size=group_size,
        ratio=recipe.ratio or 1.0,
        dataset=dataset,
        ignored_scope=_ignored_scope(protected.uncompressed + protected.as_int8),
        **_NNCF_OPTIONS_BY_COMPRESSION[compression],
    )
    if protected.as_int8:
        # A second pass makes int8 of those layers. It overwrites NNCF's note of the int4 settings, which is
        # put back afterwards.
        int4_note = model.get_rt_info(_NNCF_NOTE).astype(dict)
        mode = nncf.CompressWeightsMode.INT8_SYM if recipe.symmetric else nncf.CompressWeightsMode.INT8_ASYM
        model = nncf.compress_weights(model, mode=mode, ignored_scope=_ignored_scope(protected.uncompressed))
        for key, value in int4_note.items():
            model.set_rt_info(value, [*_NNCF_NOTE, key])
    return model


def _ignored_scope(patterns: Sequence[str]) -> Any:
    """Make the scope of layers that NNCF is to leave alone, or return None if there are no patterns."""
    return nncf.IgnoredScope(patterns=list(patterns), validate=False) if patterns else None


def _save(model: Any, xml: Path) -> None:
    """Save a compressed model, with the metadata that optimum-intel would give it."""
    # The uncompressed graph asks for a KV cache in f16. optimum-intel drops that request when it compresses.
    if model.has_rt_info(["runtime_options", "KV_CACHE_PRECISION"]):
        options = model.get_rt_info("runtime_options").value
        del options["KV_CACHE_PRECISION"]
        model.set_rt_info(options, "runtime_options")
    model.set_rt_info(nncf.__version__, ["optimum", "nncf_version"])
    ov.save_model(model, xml, compress_to_fp16=False)


def _forward_nncf_progress(weights: str, tell: Callable[[Event], None]) -> None:
    """Have NNCF send an event for each step of its long loops, for the rest of this process.

    NNCF has no callback. Each such loop goes through its `track`, which would draw a bar into the log.
    """

    def iterate_with_events(loop: Any) -> Iterator[Any]:
        steps: Sequence[Any] = loop.sequence
        total = len(steps) if isinstance(steps, Sized) else loop.total
        for done, step in enumerate(steps):
            text = f"compressing to {weights}: {loop.description}"
            tell(Event(kind="stage", text=text, done=done, total=total))
            yield step

    track.__iter__ = iterate_with_events
