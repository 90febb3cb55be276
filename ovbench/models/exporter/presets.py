"""optimum-intel's settings for single models: the layers that they protect, and the whole int4 preset.

A preset is what `optimum-cli --weight-format int4` does to a model. optimum-intel lists one for some models,
and has a general one for the rest. A protected layer keeps more bits than the others, and NNCF calls a set of
layers that it must not compress an ignored scope. `job.overlay` is set if the model needs another release
of transformers than the installed one. `job.typed` is the model as the user named it, and `job.output` holds
its uncompressed export. `task` is optimum's export task, and `tell` sends an event to the parent process.
"""

import importlib.util
import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any
from unittest import mock

from huggingface_hub.constants import HF_HUB_CACHE
from optimum.intel.openvino import configuration as optimum

from ovbench.host.installer import install_hint
from ovbench.models.disk import is_disk_full
from ovbench.models.export import Event, Job
from ovbench.models.inspect import weight_format
from ovbench.models.ir import read_ir
from ovbench.models.recipe import RECOMMENDED_COMPRESSION
from ovbench.models.source import graph_in
from ovbench.schema.errors import InputError
from ovbench.schema.model import Recipe

Settings = dict[str, Any]
_WITHOUT_A_DATASET = f"Or use --compression {RECOMMENDED_COMPRESSION}, which brings its own text."


@dataclass(frozen=True)
class Protection:
    """The layers of the main graph that keep more bits, as patterns for their names."""

    uncompressed: tuple[str, ...]
    as_int8: tuple[str, ...]


def protection(job: Job) -> Protection:
    """Find the layers that optimum-cli keeps out of the format that the job asks for."""
    scopes = _ignored_scopes(job)
    # The main graph is "lm_model" in a vision-language model, and "model" in a model of one graph.
    uncompressed = _layer_patterns(scopes.get("lm_model") or scopes.get("model"))
    # A preset is only for int4. Nor does it apply to int4-npu, since the command in OpenVINO's NPU guide sets
    # options of its own.
    if job.recipe.weights != "int4":
        return Protection(uncompressed, as_int8=())
    first_pass, *later_passes = _passes(_preset(job))
    left_out = _layer_patterns(first_pass.get("ignored_scope"))
    if later_passes:
        # The second pass makes int8 of the layers that the first left out.
        return Protection(uncompressed, as_int8=left_out)
    return Protection(uncompressed + left_out, as_int8=())


def check_preset(job: Job) -> None:
    """Refuse early a preset whose dataset this process has no way to load."""
    dataset = _dataset(job)
    if not dataset:
        return
    cause = f"optimum-intel's preset for {job.typed} is fitted to the dataset {dataset}"
    if job.overlay:
        raise InputError(
            f"{cause}, which cannot be loaded beside transformers {job.overlay}, as its family needs.",
            f"Export it with optimum-cli, and give the IR folder. {_WITHOUT_A_DATASET}",
        )
    if not importlib.util.find_spec("datasets"):
        raise InputError(
            f"{cause}, and the package that loads it is not installed.",
            f"{install_hint('export')}\n{_WITHOUT_A_DATASET}",
        )


def apply_preset(job: Job, task: str, tell: Callable[[Event], None]) -> Recipe:
    """Compress `job.output` in place as `optimum-cli --weight-format int4` does, and return the recipe."""
    preset = _preset(job)
    recorded = dict(preset)
    if scopes := _ignored_scopes(job):
        recorded["ignored_scopes"] = scopes
    settings = json.dumps(recorded, sort_keys=True)
    if model_id := _listed_id(job, optimum._DEFAULT_4BIT_WQ_CONFIGS):
        text = f"compressed with optimum-intel's preset for {model_id}: {settings}"
    else:
        text = f"optimum-intel has no preset for it, so optimum-cli's general int4 is used: {settings}"
    tell(Event(kind="note", text=text))

    if dataset := _dataset(job):
        with mock.patch("datasets.load_dataset", _dataset_loader(job, dataset)):
            _run_optimum(job, task, preset)
    else:
        _run_optimum(job, task, preset)

    stored = weight_format(read_ir(graph_in(job.output)))
    if stored != "int4":
        tell(Event(kind="note", text=f"that recipe leaves most of its layers' weights as {stored}"))
    # This fills in optimum-intel's defaults. A recipe's fields describe the first pass alone.
    first_pass = optimum.OVWeightQuantizationConfig.from_dict(_passes(preset)[0])
    applied = {
        "group_size": first_pass.group_size,
        "ratio": first_pass.ratio,
        "symmetric": first_pass.sym,
        "preset": settings,
    }
    return job.recipe.model_copy(update=applied)


def _run_optimum(job: Job, task: str, preset: Settings) -> None:
    """Have optimum-intel compress `job.output` in place, through the functions that optimum-cli calls."""
    from optimum.exporters.openvino.__main__ import _apply_model_size_based_quantization, _main_quantize

    config = optimum.OVConfig(quantization_config=preset)
    if isinstance(config.quantization_config, optimum._GPTOSSQuantizationConfig):
        # For gpt-oss, optimum-cli calls this other function, which despite its name applies `config`.
        _apply_model_size_based_quantization([graph_in(job.output).name], config, job.output)
        return
    # optimum-intel looks up ignored scopes by the name that it loads from, so list them under our folder.
    with mock.patch.dict(optimum._DEFAULT_IGNORED_SCOPE_CONFIGS, {str(job.source): _ignored_scopes(job)}):
        _main_quantize(
            model_name_or_path=str(job.source),
            task=task,
            library_name="transformers",
            quantization_config=config.quantization_config,
            output=job.output,
            cache_dir=HF_HUB_CACHE,
            trust_remote_code=job.trust_remote_code,
        )
    # This file names the original's folder, and an export must hold no path. Our manifest has the settings.
    (job.output / config.CONFIG_NAME).unlink(missing_ok=True)


def _dataset_loader(job: Job, dataset: str) -> Callable[..., Any]:
    """Wrap `datasets.load_dataset`, so that a failed download is not reported as a failed compression.

    Every OSError but a full disk counts as a failed download.
    """
    from datasets import load_dataset

    def load(*args: Any, **options: Any) -> Any:
        try:
            return load_dataset(*args, **options)
        except OSError as error:
            if is_disk_full(error):
                raise
            raise InputError(
                f"optimum-intel's preset for {job.typed} is fitted to the dataset {dataset}, which could "
                f"not be downloaded ({type(error).__name__}).",
                f"Export it where the Hugging Face Hub can be reached. {_WITHOUT_A_DATASET}",
            ) from error

    return load


def _listed_id(job: Job, model_ids: Collection[str]) -> str | None:
    """Return the one of `model_ids` that means the job's model, or None if none does.

    It matches by the whole id, or else by its last part, and ignores letter case as the Hub does.
    optimum-intel is stricter: it heeds case, and finds an ignored scope only by the whole id.
    `job.names` are all the names that the model is known by, the main one first.
    """
    by_id = {model_id.lower(): model_id for model_id in model_ids}
    for name in job.names:
        if name.lower() in by_id:
            return by_id[name.lower()]
    short_name = job.names[0].rpartition("/")[2].lower()
    for model_id in model_ids:
        if model_id.rpartition("/")[2].lower() == short_name:
            return model_id
    return None


def _preset(job: Job) -> Settings:
    """Return optimum-intel's int4 settings for this model, or else its general ones."""
    presets = optimum._DEFAULT_4BIT_WQ_CONFIGS
    general_preset = optimum._DEFAULT_4BIT_WQ_CONFIG
    preset: Settings = presets.get(_listed_id(job, presets), general_preset)
    return preset


def _ignored_scopes(job: Job) -> dict[str, Settings]:
    """Return what optimum-intel never compresses in this model, by the name of the graph."""
    scopes_by_model = optimum._DEFAULT_IGNORED_SCOPE_CONFIGS
    scopes: dict[str, Settings] = scopes_by_model.get(_listed_id(job, scopes_by_model), {})
    return scopes


def _passes(preset: Settings) -> list[Settings]:
    """Return the settings of each pass over the main graph. A second makes int8 of what the first left."""
    settings = preset.get("quantization_configs", {}).get("lm_model", preset)
    if "quantization_config1" in settings:
        return [settings["quantization_config1"], settings["quantization_config2"]]
    if settings.get("config_class") == "minicpm_ocr":
        stages = optimum._MiniCPMOCRQuantizationConfig
        return [stages.DEFAULT_FIRST_STAGE, stages.DEFAULT_SECOND_STAGE]
    return [settings]


def _dataset(job: Job) -> str | None:
    """Return the name of the dataset that the model's preset is fitted to, or None if it needs none."""
    return _passes(_preset(job))[0].get("dataset")


def _layer_patterns(scope: Settings | None) -> tuple[str, ...]:
    """Turn an ignored scope, which has both patterns and whole names of layers, into patterns alone."""
    if not scope:
        return ()
    patterns = list(scope.get("patterns", ()))
    for name in scope.get("names", ()):
        # A name is MODULE/OPERATION. The operation differs in a 16-bit export, so only the module is matched.
        module, _, _ = name.partition("/")
        patterns.append(f"{re.escape(module)}/.*")
    return tuple(patterns)
