"""The steps of an export: check the family, convert, compress, and try the result."""

import contextlib
import functools
import gc
import io
import json
import re
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from ovbench.host.children import exit_with_parent, take_stdout
from ovbench.host.machine import install_hint
from ovbench.models import config as configs
from ovbench.models.checkpoint import load_whole
from ovbench.models.credentials import without_credentials
from ovbench.models.disk import is_disk_full
from ovbench.models.export import Event, Job
from ovbench.models.exporter.tokenizer import check_ids, convert
from ovbench.models.overlay import RELEASES
from ovbench.models.recipe import PRESET, is_compressed, stored_as
from ovbench.schema.errors import InputError

# Plain "text-generation" gives a stateless model.
_TEXT = "text-generation-with-past"
_VISION = "image-text-to-text"
_OTHER_TASKS = {
    "embedding": "feature-extraction",
    "reranking": "text-classification",
    "speech": "automatic-speech-recognition-with-past",
}

Tell = Callable[[Event], None]


def main() -> None:
    exit_with_parent()
    events = take_stdout()
    sys.stdout = sys.stderr = _Log(sys.stderr.buffer, "utf-8", "backslashreplace", write_through=True)

    def tell(event: Event) -> None:
        events.write(event.model_dump_json().encode() + b"\n")
        events.flush()

    job = Job.model_validate_json(sys.argv[1])
    try:
        outcome = export(job, tell)
    except Exception as error:
        outcome = _failure(job, error)
        # On a full disk the log cannot be written either.
        with contextlib.suppress(OSError):
            traceback.print_exc()
    # Last, because the parent ends this process as soon as it hears the outcome.
    tell(outcome)


def export(job: Job, tell: Tell) -> Event:
    tell(Event(kind="stage", text="loading the exporter"))
    config = configs.read_json_object(job.source / "config.json")
    task, release = _task_and_release(job, config)
    tokenizer = job.staging / "tokenizer"
    # transformers 4 cannot read what 5 has saved, but a tokenizer's own code needs its model's release.
    if not tokenizer.exists() and not (release and _has_own_tokenizer(job)):
        _convert_tokenizer(job, tokenizer, tell)
    if release:
        return Event(kind="needs-transformers", text=release)
    if job.recipe.compression == PRESET:
        from ovbench.models.exporter.presets import check_preset

        check_preset(job)
    if job.check_only:
        return Event(kind="done", recipe=job.recipe)
    source, recipe = job.source, job.recipe
    if recipe.random_weights:
        from ovbench.models.exporter.random_weights import write_checkpoint

        tell(Event(kind="stage", text="making random weights"))
        source = job.staging / "random"
        write_checkpoint(job.source, source, vision=task == _VISION, trust_remote_code=job.trust_remote_code)
    tell(Event(kind="stage", text="converting to OpenVINO IR"))
    converted = job.staging / "uncompressed" if is_compressed(recipe) else job.output
    with _only_a_whole_checkpoint(job):
        _convert(job, source, task, config, converted)
    shutil.copytree(tokenizer, converted, dirs_exist_ok=True)
    # optimum-intel drops what says how a text becomes one vector.
    for name in configs.EMBEDDER_FILES:
        if (job.source / name).is_file():
            copy = configs.EXPORTED_POOLING if name == configs.POOLING else name
            shutil.copyfile(job.source / name, converted / copy)
    if is_compressed(recipe):
        from ovbench.models.exporter.compress import compress

        tell(Event(kind="stage", text=f"compressing to {stored_as(recipe)}"))
        recipe = compress(job, converted, task, tell)
    if job.kind not in _OTHER_TASKS:
        gc.collect()
        tell(Event(kind="stage", text="checking that it generates"))
        _generate_a_token(job.output, task)
    return Event(kind="done", recipe=recipe)


def _task_and_release(job: Job, config: configs.Config) -> tuple[str, str | None]:
    """The release of transformers is None where the one that is imported will do."""
    if job.overlay:
        # It cannot be imported beside an older huggingface_hub, and optimum-intel does without it.
        sys.modules["datasets"] = None  # type: ignore[assignment]
    try:
        import optimum.exporters.openvino.model_configs  # noqa: F401 - registers the architectures
        from optimum.exporters.tasks import TasksManager
    except ImportError as error:
        raise InputError(
            f"the exporter is installed but cannot be imported: {error}",
            install_hint("export"),
        ) from error
    import transformers
    from packaging.specifiers import SpecifierSet

    kind = configs.model_type(config)
    task = _VISION if configs.has_vision(config) and _genai_has_the_family(job.source) else _TEXT
    task = _OTHER_TASKS.get(job.kind, task)
    try:
        exporter = TasksManager.get_exporter_config_constructor(
            "openvino", model_type=kind, task=task, library_name="transformers"
        ).func
    except (KeyError, ValueError) as error:
        lacking = "OpenVINO GenAI" if configs.has_vision(config) and task == _TEXT else "optimum-intel"
        raise _unsupported(job, kind, f"the installed {lacking} does not know it") from error
    # optimum checks these too, but only after it has loaded the weights.
    least, most = (getattr(exporter, f"{end}_TRANSFORMERS_VERSION", None) for end in ("MIN", "MAX"))
    allowed = SpecifierSet(f">={least or 0}" + (f",<={most}" if most else ""), prereleases=True)
    if transformers.__version__ in allowed:
        return task, None
    if job.overlay or not (release := next(iter(allowed.filter(RELEASES)), None)):
        raise _unsupported(job, kind, f"optimum-intel exports it only with transformers{allowed}")
    return task, release


def _genai_has_the_family(source: Path) -> bool:
    """GenAI lists its vision-language families nowhere. For an NPU it reads config.json before all else."""
    import openvino_genai

    try:
        openvino_genai.VLMPipeline(source, "NPU")
    except RuntimeError as error:
        return "VLM model type" not in str(error)
    return True


def _unsupported(job: Job, kind: str | None, why: str) -> InputError:
    return InputError(
        f'the architecture of {job.typed}, "{kind}", is unsupported: {why}.',
        "If it is a new language model, try `pip install --upgrade optimum-intel openvino-genai`.",
    )


def _has_own_tokenizer(job: Job) -> bool:
    file = job.source / "tokenizer_config.json"
    return job.trust_remote_code and file.is_file() and "auto_map" in configs.read_json_object(file)


def _convert_tokenizer(job: Job, folder: Path, tell: Tell) -> None:
    from transformers import AutoTokenizer

    failure = f"the tokenizer of {job.typed} does not load"
    try:
        tokenizer = AutoTokenizer.from_pretrained(job.source, trust_remote_code=job.trust_remote_code)
        failure = f"OpenVINO cannot convert the tokenizer of {job.typed}"
        tokenizer.save_pretrained(folder)
        convert(tokenizer, job.source, folder, pad_left=job.kind not in _OTHER_TASKS)
    except Exception as error:
        if "trust_remote_code" in str(error) or is_disk_full(error):
            raise
        raise InputError(
            f"{failure}: {_first_line(error)}",
            "Check its tokenizer files, and install any package that this message names.",
        ) from error
    for note in check_ids(tokenizer, folder, job.typed):
        tell(Event(kind="note", text=note))


@contextlib.contextmanager
def _only_a_whole_checkpoint(job: Job) -> Iterator[None]:
    """Check the user's checkpoint as optimum-intel loads it, since only that knows the model's class."""
    from transformers import PreTrainedModel

    unchecked = vars(PreTrainedModel)["from_pretrained"].__func__

    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        load = functools.partial(unchecked, cls, pretrained_model_name_or_path, *args)
        # Random weights lie elsewhere, and so does any further model that remote code loads.
        if str(pretrained_model_name_or_path) != str(job.source):
            return load(**options)
        return load_whole(load, job.typed, job.kind, **options)

    with mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
        yield


def _convert(job: Job, source: Path, task: str, config: configs.Config, folder: Path) -> None:
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    weights, loading = job.recipe.weights, dict[str, Any]()
    # transformers keeps a checkpoint's own type unless told, and the IR would then be bf16 under any name.
    if weights == "fp32" or (weights == "fp16" and not configs.is_16_bit(config)):
        loading["torch_dtype"] = "float32"
    if job.overlay and job.overlay.startswith("4.") and "rope_parameters" in json.dumps(config):
        loading["config"] = _with_older_rope_keys(source, job.trust_remote_code)
    main_export(
        str(source),
        folder,
        task=task,
        library_name="transformers",
        # With no OVConfig, a model of a billion weights or more is silently compressed to int8.
        ov_config=OVConfig(dtype="auto" if is_compressed(job.recipe) else weights),
        model_loading_kwargs=loading,
        stateful=True,
        trust_remote_code=job.trust_remote_code,
    )


def _with_older_rope_keys(source: Path, trust_remote_code: bool) -> Any:
    """transformers 4 would ignore what 5 has saved, and silently rotate by its own defaults."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    text = config.get_text_config()
    rope = dict(getattr(text, "rope_parameters", None) or {})
    text.update({key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope})
    if rope.get("rope_type", "default") != "default":
        text.rope_scaling = rope
    return config


def _generate_a_token(folder: Path, task: str) -> None:
    import openvino_genai as genai

    pipeline = (genai.VLMPipeline if task == _VISION else genai.LLMPipeline)(folder, "CPU")
    settings = genai.GenerationConfig(max_new_tokens=1, ignore_eos=True, apply_chat_template=False)
    result = pipeline.generate("Hello" if task == _VISION else ["Hello"], generation_config=settings)
    if (count := result.perf_metrics.get_num_generated_tokens()) != 1:
        raise RuntimeError(f"the exported model gave {count} tokens when asked for one")


def _first_line(error: BaseException) -> str:
    lines = without_credentials(str(error)).strip().splitlines()
    # OpenVINO starts with the places in its source that the error passed through.
    telling = [line for line in lines if line.strip() and not re.match(r"Exception from |Check '", line)]
    return f"{type(error).__name__}: {next(iter(telling or lines), '')[:300]}"


def _failure(job: Job, error: Exception) -> Event:
    if isinstance(error, InputError):
        return Event(kind="refused", text=error.cause, fix=error.fix)
    if is_disk_full(error):
        return Event(kind="disk-full")
    if "trust_remote_code" in str(error) and not job.trust_remote_code:
        return _failure(job, configs.needs_remote_code(job.typed))
    if type(error).__name__ in ("SafetensorError", "UnpicklingError"):
        cause = f"the weights of {job.typed} are cut short or damaged ({_first_line(error)})."
        return Event(kind="refused", text=cause, fix="Download or copy them again.")
    return Event(kind="failed", text=_first_line(error))


class _Log(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(without_credentials(text))
        return len(text)


if __name__ == "__main__":
    main()
