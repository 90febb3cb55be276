"""Compress the weights of an exported folder with NNCF."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence, Sized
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
from ovbench.models.recipe import PER_CHANNEL, PRESET, stored_as
from ovbench.models.source import graph_in
from ovbench.schema.model import LANGUAGE_KINDS, Recipe

_METHODS = {
    None: {},
    "awq": {"awq": True},
    "awq+scale": {"awq": True, "scale_estimation": True},
    "gptq": {"gptq": True},
}
# NNCF's own number. It averages each sample's activations, so many short ones tell more than a few long ones.
_SAMPLES = 128
_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 128, 1024
_NNCF_NOTE = ["nncf", "weight_compression"]


def compress(job: Job, converted: Path, task: str, tell: Callable[[Event], None]) -> Recipe:
    """Write the compressed model into `job.output`, and return the recipe as it was applied."""
    _pass_on_progress(stored_as(job.recipe), tell)
    if job.recipe.compression == PRESET:
        rename(converted, job.output)
        return apply_preset(job, task, tell)

    job.output.mkdir()
    main = graph_in(converted)
    graphs = sorted({main, *converted.glob("openvino_*_model.xml")})
    # As in optimum-cli, the recipe covers Whisper's encoder, but not the graphs around a language model.
    by_recipe = [main] if job.kind in LANGUAGE_KINDS else graphs
    protected = _present_in(main, protection(job))
    group_size = _compress_in_largest_groups(job, by_recipe, protected, tell)
    for xml in graphs:
        if xml not in by_recipe:
            model = nncf.compress_weights(ov.Core().read_model(xml), mode=nncf.CompressWeightsMode.INT8_SYM)
            _save(model, job.output / xml.name)
    for path in converted.iterdir():
        if path.is_file() and not (job.output / path.name).exists():
            shutil.copyfile(path, job.output / path.name)

    for patterns, kept in ((protected.uncompressed, "uncompressed"), (protected.as_int8, "int8")):
        if patterns:
            text = f"as optimum-intel advises, the layers that match {' or '.join(patterns)} stay {kept}"
            tell(Event(kind="note", text=text))
    applied: dict[str, Any] = {"protected": protected.uncompressed + protected.as_int8}
    if job.recipe.weights != "int8":
        applied["group_size"] = group_size
    return job.recipe.model_copy(update=applied)


def _present_in(xml: Path, protected: Protection) -> Protection:
    """Keep the patterns that match a layer. A model may share only its name with the listed one."""
    layers = read_ir(xml).matmuls

    def matching(patterns: Sequence[str]) -> tuple[str, ...]:
        return tuple(pattern for pattern in patterns if any(re.match(pattern, layer) for layer in layers))

    return Protection(matching(protected.uncompressed), matching(protected.as_int8))


def _compress_in_largest_groups(
    job: Job, graphs: Sequence[Path], protected: Protection, tell: Callable[[Event], None]
) -> int:
    """Save the graphs with the first group size that suits them all, and return that size."""
    sizes = _group_sizes(job.recipe)
    for size in sizes:
        try:
            for xml in graphs:
                _save(_compressed(job, xml, size, protected), job.output / xml.name)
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


def samples_of(text: str) -> list[str]:
    """Cut evenly spaced samples out of a calibration text."""
    count = max(1, min(_SAMPLES, len(text) // _SHORTEST_SAMPLE))
    step = len(text) // count
    return [text[start : start + min(step, _LONGEST_SAMPLE)] for start in range(0, count * step, step)]


def _group_sizes(recipe: Recipe) -> tuple[int, ...]:
    """The sizes to try, best first. One works only if it divides the input width of every layer."""
    if recipe.group_size is not None:
        return (recipe.group_size,)
    if recipe.weights == "int4-npu":
        # OpenVINO's NPU guide gives these two.
        return (128, PER_CHANNEL)
    return (128, 64, 32, PER_CHANNEL) if recipe.weights == "int4" else (PER_CHANNEL,)


def _compressed(job: Job, xml: Path, group_size: int, protected: Protection) -> Any:
    model, recipe, dataset = ov.Core().read_model(xml), job.recipe, None
    if recipe.compression:
        tokenizer, inputs = genai.Tokenizer(xml.parent), GraphInputs(xml.parent, model.inputs)
        texts = samples_of(job.calibration.read_text(encoding="utf-8"))
        dataset = nncf.Dataset([inputs(tokenizer.encode(text).input_ids.data[0].tolist()) for text in texts])
    model = nncf.compress_weights(
        model,
        mode=nncf.CompressWeightsMode(f"{stored_as(recipe)}_{'sym' if recipe.symmetric else 'asym'}"),
        group_size=group_size,
        ratio=recipe.ratio or 1.0,
        dataset=dataset,
        ignored_scope=_scope(protected.uncompressed + protected.as_int8),
        **_METHODS[recipe.compression],
    )
    if protected.as_int8:
        # A second pass takes what the first left. NNCF's note is to go on describing the int4.
        noted = model.get_rt_info(_NNCF_NOTE).astype(dict)
        mode = nncf.CompressWeightsMode.INT8_SYM if recipe.symmetric else nncf.CompressWeightsMode.INT8_ASYM
        model = nncf.compress_weights(model, mode=mode, ignored_scope=_scope(protected.uncompressed))
        for key, value in noted.items():
            model.set_rt_info(value, [*_NNCF_NOTE, key])
    return model


def _scope(patterns: Sequence[str]) -> Any:
    return nncf.IgnoredScope(patterns=list(patterns), validate=False) if patterns else None


def _save(model: Any, xml: Path) -> None:
    # As optimum-intel does: only uncompressed weights ask for a KV cache in f16.
    if model.has_rt_info(["runtime_options", "KV_CACHE_PRECISION"]):
        options = model.get_rt_info("runtime_options").value
        del options["KV_CACHE_PRECISION"]
        model.set_rt_info(options, "runtime_options")
    model.set_rt_info(nncf.__version__, ["optimum", "nncf_version"])
    ov.save_model(model, xml, compress_to_fp16=False)


def _pass_on_progress(weights: str, tell: Callable[[Event], None]) -> None:
    """NNCF has no callback. Each of its long loops goes through `track`, which draws into the log."""

    def told(loop: Any) -> Iterator[Any]:
        steps: Sequence[Any] = loop.sequence
        total = len(steps) if isinstance(steps, Sized) else loop.total
        for done, step in enumerate(steps):
            tell(
                Event(
                    kind="stage", text=f"compressing to {weights}: {loop.description}", done=done, total=total
                )
            )
            yield step

    track.__iter__ = told
