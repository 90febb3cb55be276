"""The process that imports torch and optimum-intel: convert, compress, and try the result."""

import contextlib
import gc
import io
import re
import shutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ovbench.host.children import exit_with_parent, take_stdout
from ovbench.host.machine import install_hint
from ovbench.models import config as configs
from ovbench.models.credentials import without_credentials
from ovbench.models.disk import is_disk_full
from ovbench.models.export import Event, Job, group_does_not_divide
from ovbench.models.recipe import PER_CHANNEL, is_compressed, stored_as
from ovbench.models.source import HUB_PREFIX
from ovbench.schema.errors import InputError
from ovbench.schema.model import Recipe

# Plain "text-generation" gives a stateless model.
_TASK = "text-generation-with-past"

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
        outcome = Event(kind="done", recipe=export(job, tell))
    except Exception as error:
        outcome = _failure(job, error)
        # On a full disk the log cannot be written either.
        with contextlib.suppress(OSError):
            traceback.print_exc()
    # Last, because the parent ends this process as soon as it hears the outcome.
    tell(outcome)


def export(job: Job, tell: Tell) -> Recipe:
    tell(Event(kind="stage", text="loading the exporter"))
    config = configs.read_json_object(job.source / "config.json")
    _check_architecture(job, config)
    tokenizer = _load_tokenizer(job)
    if job.check_only:
        return job.recipe
    tell(Event(kind="stage", text="converting to OpenVINO IR"))
    converted = job.staging / "uncompressed" if is_compressed(job.recipe) else job.output
    _convert(job, config, converted)
    _require_tokenizer_ir(job, tokenizer, converted)
    recipe = job.recipe
    if is_compressed(recipe):
        tell(Event(kind="stage", text=f"compressing weights to {stored_as(recipe)}"))
        recipe = _compress(job, converted, tell)
    gc.collect()
    tell(Event(kind="stage", text="checking that it generates"))
    _generate_a_token(job.output)
    return recipe


def _check_architecture(job: Job, config: configs.Config) -> None:
    try:
        import optimum.exporters.openvino.model_configs  # noqa: F401 - registers the architectures
        from optimum.exporters.tasks import TasksManager
    except ImportError as error:
        raise InputError(
            f"the exporter is installed but cannot be imported: {error}",
            install_hint("export"),
        ) from error
    from optimum.intel.utils.import_utils import is_transformers_version

    kind = configs.model_type(config)
    try:
        exporter = TasksManager.get_exporter_config_constructor(
            "openvino", model_type=kind, task=_TASK, library_name="transformers"
        ).func
    except (KeyError, ValueError) as error:
        raise configs.unsupported_architecture(job.typed, kind) from error
    # optimum checks these too, but only after it has loaded the weights.
    for operator, limit in ((">=", "MIN_TRANSFORMERS_VERSION"), ("<=", "MAX_TRANSFORMERS_VERSION")):
        version = getattr(exporter, limit, None)
        if version is not None and not is_transformers_version(operator, str(version)):
            raise _other_transformers(job, kind, f"transformers{operator}{version}")


def _other_transformers(job: Job, kind: str | None, requirement: str) -> InputError:
    # transformers 4 needs a huggingface_hub older than ours, so it cannot go into this environment.
    options = " --sym" if job.recipe.symmetric else ""
    options += " --trust-remote-code" if job.trust_remote_code else ""
    return InputError(
        f'optimum-intel exports the architecture of {job.typed}, "{kind}", only with {requirement}.',
        "Export it in a virtual environment of its own, then give ovbench the folder exported-ir:\n"
        f'  pip install optimum-intel "{requirement}"\n'
        f'  optimum-cli export openvino -m "{job.typed.removeprefix(HUB_PREFIX)}" --task {_TASK} '
        f"--weight-format {stored_as(job.recipe)}{options} exported-ir",
    )


def _load_tokenizer(job: Job) -> Any:
    """optimum would swallow this error and export a model without a tokenizer."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(job.source, trust_remote_code=job.trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise configs.needs_remote_code(job.typed) from error
        raise InputError(
            f"the tokenizer of {job.typed} does not load: {_first_line(error)}",
            "Check its tokenizer files, and install any package that this message names.",
        ) from error


def _convert(job: Job, config: configs.Config, folder: Path) -> None:
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    weights = job.recipe.weights
    # transformers keeps a checkpoint's own type unless told, and the IR would then be bf16 under any name.
    widen = weights == "fp32" or (weights == "fp16" and not configs.is_16_bit(config))
    main_export(
        str(job.source),
        folder,
        task=_TASK,
        library_name="transformers",
        # With no OVConfig, a model of a billion weights or more is silently compressed to int8.
        ov_config=OVConfig(dtype="auto" if is_compressed(job.recipe) else weights),
        model_loading_kwargs={"torch_dtype": "float32"} if widen else None,
        stateful=True,
        convert_tokenizer=True,
        trust_remote_code=job.trust_remote_code,
    )


def _require_tokenizer_ir(job: Job, tokenizer: Any, folder: Path) -> None:
    """optimum hides why a tokenizer was not converted, so convert it again to hear the reason."""
    names = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")
    if all((folder / name).is_file() for name in names):
        return
    import openvino
    from openvino_tokenizers import convert_tokenizer

    try:
        models = convert_tokenizer(tokenizer, with_detokenizer=True)
    except Exception as error:
        raise InputError(
            f"OpenVINO cannot convert the tokenizer of {job.typed}: {_first_line(error)}",
            "Install any package that this message names, or use a copy of the model with a tokenizer.json.",
        ) from error
    for model, name in zip(models, names, strict=True):
        openvino.save_model(model, folder / name)


def _compress(job: Job, converted: Path, tell: Tell) -> Recipe:
    from nncf.errors import InvalidGroupSizeError

    sizes = _group_sizes(job.recipe)
    for size in sizes:
        try:
            _quantize(job, converted, size)
            break
        except InvalidGroupSizeError:
            # Only the graph knows every layer's width. This is raised before any weight is compressed.
            continue
    else:
        raise group_does_not_divide(job.typed, sizes[0])
    if size != sizes[0]:
        chosen = (
            "one scale per output channel (group size -1)" if size == PER_CHANNEL else f"group size {size}"
        )
        tell(Event(kind="note", text=f"int4 uses {chosen}, because {sizes[0]} does not divide every layer"))
    for path in converted.iterdir():
        if path.is_file() and path.stem != "openvino_model":
            shutil.copyfile(path, job.output / path.name)
    return job.recipe.model_copy(update={"group_size": size}) if job.recipe.weights != "int8" else job.recipe


def _group_sizes(recipe: Recipe) -> tuple[int, ...]:
    """The sizes to try, best first. One works only if it divides the input width of every layer."""
    if recipe.group_size is not None:
        return (recipe.group_size,)
    if recipe.weights == "int4-npu":
        # OpenVINO's NPU guide gives these two.
        return (128, PER_CHANNEL)
    return (128, 64, 32, PER_CHANNEL) if recipe.weights == "int4" else (PER_CHANNEL,)


def _quantize(job: Job, converted: Path, group_size: int) -> None:
    from optimum.intel import OVConfig, OVModelForCausalLM, OVQuantizer, OVWeightQuantizationConfig

    model = OVModelForCausalLM.from_pretrained(
        converted, compile=False, load_in_8bit=False, trust_remote_code=job.trust_remote_code
    )
    settings = OVWeightQuantizationConfig(
        bits=8 if job.recipe.weights == "int8" else 4,
        sym=bool(job.recipe.symmetric),
        group_size=group_size,
        ratio=job.recipe.ratio or 1.0,
    )
    OVQuantizer(model).quantize(ov_config=OVConfig(quantization_config=settings), save_directory=job.output)


def _generate_a_token(folder: Path) -> None:
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(folder, "CPU")
    tokenizer = pipeline.get_tokenizer()
    settings = openvino_genai.GenerationConfig(max_new_tokens=1, ignore_eos=True)
    tokens = pipeline.generate(tokenizer.encode("Hello"), settings).tokens[0]
    if len(tokens) != 1:
        raise RuntimeError(f"the exported model gave {len(tokens)} tokens when asked for one")
    tokenizer.decode(tokens)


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
