"""Compress the weights of an exported folder with NNCF."""

import shutil
from collections.abc import Callable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any

import nncf
import openvino as ov
import openvino_genai as genai
from nncf.common.logging.track_progress import track

from ovbench.models.export import Event, Job, group_does_not_divide
from ovbench.models.graph_inputs import GraphInputs
from ovbench.models.recipe import PER_CHANNEL, stored_as
from ovbench.models.source import graph_in
from ovbench.schema.model import Recipe

_METHODS = {
    None: {},
    "awq": {"awq": True},
    "awq+scale": {"awq": True, "scale_estimation": True},
    "gptq": {"gptq": True},
}
# NNCF's own number. It averages each sample's activations, so many short ones tell more than a few long ones.
_SAMPLES = 128
_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 128, 1024


def compress(job: Job, converted: Path, tell: Callable[[Event], None]) -> Recipe:
    """Into `job.output`. Returns the recipe as it was applied."""
    _pass_on_progress(stored_as(job.recipe), tell)
    job.output.mkdir()
    main, sizes = graph_in(converted), _group_sizes(job.recipe)
    for size in sizes:
        try:
            _save(_language_model(job, main, size), job.output / main.name)
            break
        except nncf.errors.InvalidGroupSizeError:
            # Only the graph knows every layer's width. This is raised before any weight is compressed.
            continue
    else:
        raise group_does_not_divide(job.typed, sizes[0])
    if size != sizes[0]:
        chosen = (
            "one scale per output channel (group size -1)" if size == PER_CHANNEL else f"group size {size}"
        )
        tell(Event(kind="note", text=f"int4 uses {chosen}, because {sizes[0]} does not divide every layer"))
    # The other graphs of a vision-language model, as optimum-cli stores them.
    for xml in sorted(set(converted.glob("openvino_*_model.xml")) - {main}):
        model = nncf.compress_weights(ov.Core().read_model(xml), mode=nncf.CompressWeightsMode.INT8_SYM)
        _save(model, job.output / xml.name)
    for path in converted.iterdir():
        if path.is_file() and not (job.output / path.name).exists():
            shutil.copyfile(path, job.output / path.name)
    return job.recipe.model_copy(update={"group_size": size}) if job.recipe.weights != "int8" else job.recipe


def samples_of(text: str) -> list[str]:
    """Stretches from all over it."""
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


def _language_model(job: Job, xml: Path, group_size: int) -> Any:
    model, recipe, dataset = ov.Core().read_model(xml), job.recipe, None
    if recipe.compression:
        tokenizer, inputs = genai.Tokenizer(xml.parent), GraphInputs(xml.parent, model.inputs)
        texts = samples_of(job.calibration.read_text(encoding="utf-8"))
        dataset = nncf.Dataset([inputs(tokenizer.encode(text).input_ids.data[0].tolist()) for text in texts])
    return nncf.compress_weights(
        model,
        mode=nncf.CompressWeightsMode(f"{stored_as(recipe)}_{'sym' if recipe.symmetric else 'asym'}"),
        group_size=group_size,
        ratio=recipe.ratio or 1.0,
        dataset=dataset,
        **_METHODS[recipe.compression],
    )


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
