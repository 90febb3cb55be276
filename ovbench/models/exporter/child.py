"""The exporter's process. It checks the model's family, converts and compresses it, and tries the result.

It gets a `Job` as its argument, and sends `Event`s to its parent on stdout. If the model needs another
release of transformers, this process says so and ends. The parent then starts it again with an overlay, which
is a folder with that release, first on its path. A family is a config's `model_type`.
"""

import contextlib
import functools
import gc
import io
import json
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from ovbench.host.children import exit_with_parent, take_stdout
from ovbench.host.installer import install_hint, upgrade_command
from ovbench.models import config as configs
from ovbench.models.checkpoint import load_whole
from ovbench.models.credentials import without_credentials
from ovbench.models.disk import is_disk_full
from ovbench.models.export import Event, Job
from ovbench.models.exporter.tokenizer import check_ids, convert
from ovbench.models.heads import MTP_LAYERS
from ovbench.models.overlay import RELEASES
from ovbench.models.recipe import PRESET, has_quantized_weights, stored_as
from ovbench.models.safetensors import DAMAGED, read_header
from ovbench.schema.errors import InputError
from ovbench.schema.model import LANGUAGE_KINDS

# optimum-intel's names for what a model does. Plain "text-generation" gives a stateless model.
_TEXT_TASK = "text-generation-with-past"
_VISION_TASK = "image-text-to-text"
_TASKS_OF_OTHER_KINDS = {
    "embedding": "feature-extraction",
    "reranking": "text-classification",
    "speech": "automatic-speech-recognition-with-past",
}

Tell = Callable[[Event], None]
"""A function that sends an event to the parent."""


def main() -> None:
    exit_with_parent()
    events = take_stdout()
    log = _LogWithoutCredentials(sys.stderr.buffer, "utf-8", "backslashreplace", write_through=True)
    sys.stdout = log
    sys.stderr = log

    def tell(event: Event) -> None:
        events.write(event.model_dump_json().encode() + b"\n")
        events.flush()

    job = Job.model_validate_json(sys.argv[1])
    try:
        outcome = export(job, tell)
    except Exception as error:
        outcome = _failure_event(job, error)
        # On a full disk the log cannot be written either.
        with contextlib.suppress(OSError):
            traceback.print_exc()
    # Last, because the parent ends this process as soon as it hears the outcome.
    tell(outcome)


def export(job: Job, tell: Tell) -> Event:
    """Do the job. Return the event "done", or "needs-transformers" if it has to be run with an overlay."""
    tell(Event(kind="stage", text="loading the exporter"))
    config = configs.read_json_object(job.source / "config.json")
    _import_optimum(job)
    task = _choose_task(job, config)
    needed_release = _needed_transformers_release(job, config, task)

    tokenizer_folder = job.staging / "tokenizer"
    # The tokenizer is converted before a change of release, since transformers 4 cannot read what 5 has
    # saved. But a tokenizer's own code needs its model's release. An earlier run may have converted it.
    lacks_tokenizer = not job.head and not tokenizer_folder.exists()
    if lacks_tokenizer and not (needed_release and _has_own_tokenizer_code(job)):
        _convert_tokenizer(job, tokenizer_folder, tell)
    if needed_release:
        return Event(kind="needs-transformers", text=needed_release)
    if job.recipe.compression == PRESET:
        from ovbench.models.exporter.presets import check_preset

        check_preset(job)
    if job.check_only:
        return Event(kind="done", recipe=job.recipe)

    recipe = job.recipe
    checkpoint = job.source
    if recipe.random_weights:
        from ovbench.models.exporter.random_weights import write_checkpoint

        tell(Event(kind="stage", text="making random weights"))
        checkpoint = job.staging / "random"
        has_vision = task == _VISION_TASK
        write_checkpoint(job.source, checkpoint, vision=has_vision, trust_remote_code=job.trust_remote_code)

    tell(Event(kind="stage", text="converting to OpenVINO IR"))
    converted = job.staging / "uncompressed" if has_quantized_weights(recipe) else job.output
    _convert_model(job, checkpoint, task, config, converted, tell)
    if not job.head:
        shutil.copytree(tokenizer_folder, converted, dirs_exist_ok=True)
    _copy_embedder_files(job.source, converted)

    if has_quantized_weights(recipe):
        from ovbench.models.exporter.compress import compress

        tell(Event(kind="stage", text=f"compressing to {stored_as(recipe)}"))
        recipe = compress(job, converted, task, tell)
    if job.kind in LANGUAGE_KINDS and not job.head:
        gc.collect()
        tell(Event(kind="stage", text="checking that it generates"))
        _generate_a_token(job.output, task)
    return Event(kind="done", recipe=recipe)


def _import_optimum(job: Job) -> None:
    """Import optimum-intel and have it register its architectures, or refuse a broken installation."""
    if job.overlay:
        # This hides the package `datasets`, which is optional, and fails beside an older huggingface_hub.
        sys.modules["datasets"] = None  # type: ignore[assignment]
    try:
        import optimum.exporters.openvino.model_configs  # noqa: F401
        from optimum.exporters.tasks import TasksManager  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"the exporter is installed but cannot be imported: {error}",
            install_hint("export"),
        ) from error


def _choose_task(job: Job, config: configs.Config) -> str:
    """Choose optimum-intel's task. A vision model of a family that GenAI lacks is tried as text alone."""
    if job.kind in _TASKS_OF_OTHER_KINDS:
        return _TASKS_OF_OTHER_KINDS[job.kind]
    if configs.has_vision(config) and _genai_has_vision_family(job.source):
        return _VISION_TASK
    return _TEXT_TASK


def _needed_transformers_release(job: Job, config: configs.Config, task: str) -> str | None:
    """Return the release of transformers that the model needs, or None if the imported one will do.

    Refuse a family that optimum-intel does not know, or that none of our overlays can export.
    """
    import transformers
    from optimum.exporters.tasks import TasksManager
    from packaging.specifiers import SpecifierSet

    family = configs.model_type(config)
    try:
        constructor = TasksManager.get_exporter_config_constructor(
            "openvino", model_type=family, task=task, library_name="transformers"
        )
    except (KeyError, ValueError) as error:
        library = "OpenVINO GenAI" if configs.has_vision(config) and task == _TEXT_TASK else "optimum-intel"
        raise _unsupported_error(job, family, f"the installed {library} does not know it") from error

    exporter = constructor.func
    if job.head == "eagle3":
        from ovbench.models.exporter.eagle import eagle_config

        # The head of a vision-language model has limits of its own, which only an instance shows.
        exporter = constructor(eagle_config(job.source))
    # optimum checks these too, but only after it has loaded the weights.
    oldest = getattr(exporter, "MIN_TRANSFORMERS_VERSION", None)
    newest = getattr(exporter, "MAX_TRANSFORMERS_VERSION", None)
    specifier = f">={oldest or 0}"
    if newest:
        specifier += f",<={newest}"
    allowed = SpecifierSet(specifier, prereleases=True)
    if transformers.__version__ in allowed:
        return None
    allowed_releases = list(allowed.filter(RELEASES))
    if job.overlay or not allowed_releases:
        raise _unsupported_error(job, family, f"optimum-intel exports it only with transformers{allowed}")
    return allowed_releases[0]


def _genai_has_vision_family(source: Path) -> bool:
    """Tell whether GenAI can run the vision-language family of the model in this folder.

    GenAI has no list of them. Asked for an NPU, it checks the family in config.json before anything else, so
    the error that this call raises shows whether the family is the problem.
    """
    import openvino_genai

    try:
        openvino_genai.VLMPipeline(source, "NPU")
    except RuntimeError as error:
        return "VLM model type" not in str(error)
    return True


def _unsupported_error(job: Job, family: str | None, reason: str) -> InputError:
    return InputError(
        f'the architecture of {job.typed}, "{family}", is unsupported: {reason}.',
        f"If it is a new language model, try:\n  {upgrade_command('optimum-intel', 'openvino-genai')}",
    )


def _has_own_tokenizer_code(job: Job) -> bool:
    file = job.source / "tokenizer_config.json"
    return job.trust_remote_code and file.is_file() and "auto_map" in configs.read_json_object(file)


def _convert_tokenizer(job: Job, folder: Path, tell: Tell) -> None:
    """Save the tokenizer and its OpenVINO form into a folder, and send a note for each way they differ."""
    from transformers import AutoTokenizer

    # This names the step that is under way, in case it fails.
    failure = f"the tokenizer of {job.typed} does not load"
    try:
        tokenizer = AutoTokenizer.from_pretrained(job.source, trust_remote_code=job.trust_remote_code)
        failure = f"OpenVINO cannot convert the tokenizer of {job.typed}"
        tokenizer.save_pretrained(folder)
        convert(tokenizer, job.source, folder, pad_left=job.kind in LANGUAGE_KINDS)
    except Exception as error:
        if "trust_remote_code" in str(error) or is_disk_full(error):
            raise
        raise InputError(
            f"{failure}: {_error_summary(error)}",
            "Check its tokenizer files, and install any package that this message names.",
        ) from error
    for note in check_ids(tokenizer, folder, job.typed):
        tell(Event(kind="note", text=note))


@contextlib.contextmanager
def _refusing_incomplete_checkpoint(job: Job) -> Iterator[None]:
    """During the block, have transformers refuse the user's checkpoint unless its tensors fit the model.

    The check is patched into optimum-intel's own loading, since only optimum-intel knows the model's class.
    """
    from transformers import PreTrainedModel

    original_loader = vars(PreTrainedModel)["from_pretrained"].__func__

    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        load = functools.partial(original_loader, cls, pretrained_model_name_or_path, *args)
        # Random weights lie elsewhere, and so does any further model that remote code loads.
        if str(pretrained_model_name_or_path) != str(job.source):
            return load(**options)
        return load_whole(load, job.typed, job.kind, **options)

    with mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
        yield


def _convert_model(
    job: Job, source: Path, task: str, config: configs.Config, folder: Path, tell: Tell
) -> None:
    """Have optimum-intel convert the Hugging Face model in `source` to an uncompressed IR in `folder`."""
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig
    from transformers import AutoConfig

    weights = job.recipe.weights
    dtype = "auto" if has_quantized_weights(job.recipe) else weights
    has_newer_rope_keys = (
        job.overlay and job.overlay.startswith("4.") and "rope_parameters" in json.dumps(config)
    )
    if job.head == "eagle3":
        from ovbench.models.exporter.eagle import convert_eagle_head, eagle_config

        head_config = eagle_config(source)
        if has_newer_rope_keys:
            _add_older_rope_keys(head_config)
        convert_eagle_head(job, head_config, task, dtype, folder)
        return

    loading_options: dict[str, Any] = {}
    # transformers keeps a checkpoint's own dtype unless told, so an export called fp32 could hold bf16.
    if weights == "fp32" or (weights == "fp16" and not configs.is_16_bit(config)):
        loading_options["torch_dtype"] = "float32"
    if has_newer_rope_keys:
        loading_options["config"] = AutoConfig.from_pretrained(
            source, trust_remote_code=job.trust_remote_code
        )
        _add_older_rope_keys(loading_options["config"])
    elif task == _VISION_TASK and _lacks_its_mtp_head(source, config):
        # optimum-intel would fail. transformers drops those tensors, so most fine-tuned models lack them.
        tell(Event(kind="note", text="its config.json names an MTP head, but its weights hold none"))
        loading_options["config"] = AutoConfig.from_pretrained(
            source, trust_remote_code=job.trust_remote_code
        )
        loading_options["config"].get_text_config().update({MTP_LAYERS: 0})
    with _refusing_incomplete_checkpoint(job):
        main_export(
            str(source),
            folder,
            task=task,
            library_name="transformers",
            # With no OVConfig, a model of a billion weights or more is silently compressed to int8.
            ov_config=OVConfig(dtype=dtype),
            model_loading_kwargs=loading_options,
            stateful=True,
            trust_remote_code=job.trust_remote_code,
        )


def _lacks_its_mtp_head(source: Path, config: configs.Config) -> bool:
    """Tell whether a checkpoint's config names a head for multi-token prediction that its weights lack."""
    if not configs.positive_int(config, (MTP_LAYERS,)):
        return False
    for file in source.glob("*.safetensors"):
        # transformers reports a damaged file.
        with contextlib.suppress(*DAMAGED):
            tensors, _ = read_header(file)
            if any(name.startswith("mtp.") for name in tensors):
                return False
    return True


def _copy_embedder_files(source: Path, folder: Path) -> None:
    """Copy the files that say how a text becomes one vector, which optimum-intel drops."""
    for name in configs.EMBEDDER_FILES:
        if (source / name).is_file():
            copy_name = configs.EXPORTED_POOLING if name == configs.POOLING else name
            shutil.copyfile(source / name, folder / copy_name)


def _add_older_rope_keys(config: Any) -> None:
    """Put the rotary settings of a config that transformers 5 saved under the keys of transformers 4.

    transformers 4 would ignore "rope_parameters", and silently rotate by its own defaults.
    """
    text_config = config.get_text_config()
    rope = dict(getattr(text_config, "rope_parameters", None) or {})
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            text_config.update({key: rope.pop(key)})
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        text_config.rope_scaling = rope


def _generate_a_token(folder: Path, task: str) -> None:
    """Load the exported model on the CPU, and raise unless it generates a token."""
    import openvino_genai as genai

    settings = genai.GenerationConfig(max_new_tokens=1, ignore_eos=True, apply_chat_template=False)
    if task == _VISION_TASK:
        pipeline = genai.VLMPipeline(folder, "CPU")
        result = pipeline.generate("Hello", generation_config=settings)
    else:
        pipeline = genai.LLMPipeline(folder, "CPU")
        result = pipeline.generate(["Hello"], generation_config=settings)
    count = result.perf_metrics.get_num_generated_tokens()
    if count != 1:
        raise RuntimeError(f"the exported model gave {count} tokens when asked for one")


def _error_summary(error: BaseException) -> str:
    """Return an error's type and the first line of its text that says something, without credentials."""
    lines = without_credentials(str(error)).strip().splitlines()
    summary = lines[0] if lines else ""
    for line in lines:
        # OpenVINO starts with the places in its source that the error passed through.
        if line.strip() and not line.startswith(("Exception from ", "Check '")):
            summary = line
            break
    return f"{type(error).__name__}: {summary[:300]}"


def _failure_event(job: Job, error: Exception) -> Event:
    """Word an error for the parent: as a refusal of the user's input, a full disk, or any other failure."""
    if isinstance(error, InputError):
        return Event(kind="refused", text=error.cause, fix=error.fix)
    if is_disk_full(error):
        return Event(kind="disk-full")
    if "trust_remote_code" in str(error) and not job.trust_remote_code:
        return _failure_event(job, configs.needs_remote_code(job.typed))
    if type(error).__name__ in ("SafetensorError", "UnpicklingError"):
        cause = f"the weights of {job.typed} are cut short or damaged ({_error_summary(error)})."
        return Event(kind="refused", text=cause, fix="Download or copy them again.")
    return Event(kind="failed", text=_error_summary(error))


class _LogWithoutCredentials(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(without_credentials(text))
        return len(text)


if __name__ == "__main__":
    main()
