"""Check that a folder of OpenVINO IR is a whole model that GenAI can run.

An IR graph is an .xml file with its weights in a .bin file. `source` is the model as the user named it,
for messages. No check reads the weights.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path

from ovbench.models import config as configs
from ovbench.models.config import Config
from ovbench.models.disk import is_lfs_pointer, unreadable
from ovbench.models.heads import OLDER_DFLASH_EXPORT, checkpoint_head, graph_head
from ovbench.models.ir import Ir, read_ir
from ovbench.models.recipe import as_options, read_manifest
from ovbench.models.source import (
    MODEL_XML,
    SPEECH_XML,
    VISION_XML,
    bin_name,
    file_sizes,
    graph_name,
    ir_files,
    ir_graphs,
    is_hub_id,
)
from ovbench.models.whisper import check_generation_config
from ovbench.schema.errors import BrokenModelError, StatelessModelError
from ovbench.schema.model import LANGUAGE_KINDS, Kind

SETTINGS_FILES = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
"""Optional files, which OpenVINO GenAI reads if they exist."""


def check_ir(folder: Path, source: str) -> tuple[Ir, Config]:
    """Refuse a folder with a missing, cut-off or damaged file. Return its main graph and its config."""
    try:
        sizes = file_sizes(folder)
        model, config = check_graph(folder, source, sizes)
        for xml_name in ir_graphs(sizes, with_tokenizer=not graph_head(model)):
            weights_name = bin_name(xml_name)
            needed_bytes = _read_graph(folder, source, xml_name).bin_bytes
            if sizes[weights_name] < needed_bytes:
                fault = f"is cut short: {sizes[weights_name]:,} of {needed_bytes:,} bytes"
                raise _incomplete_error(folder, source, weights_name, fault)
        for name in SETTINGS_FILES:
            # This refuses a damaged one.
            _read_config(folder, source, name)
        for name in ("chat_template.jinja", configs.TOOL_TEMPLATE):
            _check_template_encoding(folder, source, name)
        if SPEECH_XML in sizes:
            check_generation_config(folder, source)
    except OSError as error:
        raise unreadable(error) from error
    return model, config


def check_graph(folder: Path, source: str, names: Collection[str]) -> tuple[Ir, Config]:
    """Make the checks that need only the main graph's XML and the config, and return those two.

    `names` lists all of the model's files. Only those two have to be in the folder, so that a model on the
    Hub can be checked before its weights are downloaded.
    """
    graph = graph_name(names)
    if graph not in names:
        raise _incomplete_error(folder, source, _missing_graph_name(names), "is missing")
    config = _read_config(folder, source, "config.json")
    if graph == SPEECH_XML and configs.model_kind(config, names) != "speech":
        raise _not_a_language_model_error(
            source, "it is an encoder-decoder model, which LLMPipeline cannot run"
        )
    model = _read_graph(folder, source, graph)
    is_head = bool(graph_head(model))
    if is_head or checkpoint_head(config):
        _check_head(folder, source, model)
    elif ir_kind(model, config, names) in LANGUAGE_KINDS:
        _check_language_model(folder, source, graph, model, config)
    elif graph == SPEECH_XML and not _is_stateful(model):
        raise StatelessModelError(
            f"{graph} in {source} is stateless: it keeps no KV cache inside, as OpenVINO GenAI needs. "
            "optimum-cli makes such a model with --disable-stateful or a task without -with-past.",
            _export_again_advice(folder, source),
        )
    for name in ir_files(names, with_tokenizer=not is_head):
        if name not in names:
            raise _incomplete_error(folder, source, name, "is missing")
    return model, config


def ir_kind(model: Ir, config: Config, names: Collection[str]) -> Kind:
    """Tell an exported model's kind. For a language model, its files decide whether it has vision."""
    if graph_head(model):
        return "text"
    kind = configs.model_kind(config, names, model.outputs)
    if kind not in LANGUAGE_KINDS:
        return kind
    return "vision" if graph_name(names) == VISION_XML else "text"


def _missing_graph_name(names: Collection[str]) -> str:
    """Tell from the files that are left which main graph a folder lacks."""
    if "openvino_text_embeddings_model.xml" in names:
        return VISION_XML
    if "openvino_encoder_model.xml" in names:
        return SPEECH_XML
    return MODEL_XML


def _is_stateful(model: Ir) -> bool:
    """Tell whether the graph keeps its KV cache inside, in variables that ReadValue layers read."""
    return "ReadValue" in model.layer_types


def _check_head(folder: Path, source: str, model: Ir) -> None:
    """Refuse a draft head that GenAI would take for a whole model, or cannot run."""
    if graph_head(model) == "dflash" and "token_type_ids" in model.inputs:
        raise BrokenModelError(
            f"the DFlash head {source} has the inputs that optimum-intel 2.4 gives it, "
            "which OpenVINO GenAI 2026.4 cannot feed.",
            OLDER_DFLASH_EXPORT,
        )
    if not graph_head(model):
        raise BrokenModelError(
            f"{source} is a draft head, but its graph lacks the mark by which OpenVINO GenAI knows one.",
            _export_again_advice(folder, source),
        )
    if not _is_stateful(model):
        raise StatelessModelError(
            f"the draft head {source} is stateless: it keeps no KV cache inside, as OpenVINO GenAI needs. "
            "optimum-cli makes such a head with --disable-stateful or --task text-generation.",
            _export_again_advice(folder, source),
        )


def _check_language_model(folder: Path, source: str, graph: str, model: Ir, config: Config) -> None:
    """Refuse a graph that does not turn tokens into logits, or that keeps no KV cache."""
    input_name = "input_ids" if graph == MODEL_XML else "inputs_embeds"
    if input_name not in model.inputs or "logits" not in model.outputs:
        raise _not_a_language_model_error(source, f"{graph} does not turn {input_name} into logits")
    if not _is_stateful(model):
        if reason := configs.why_not_a_decoder(config):
            raise _not_a_language_model_error(source, f"it is {reason}")
        raise StatelessModelError(
            f"{graph} in {source} is stateless: it keeps no KV cache inside, as OpenVINO GenAI needs. "
            "optimum-cli makes such a model with --disable-stateful or --task text-generation.",
            _export_again_advice(folder, source),
        )


def _read_graph(folder: Path, source: str, name: str) -> Ir:
    try:
        return read_ir(folder / name)
    except ValueError as error:
        is_empty = (folder / name).stat().st_size == 0
        fault = "is empty" if is_empty else f"is cut short or damaged ({error})"
        raise _incomplete_error(folder, source, name, fault) from error


def _read_config(folder: Path, source: str, name: str) -> Config:
    """Read one of the model's JSON files. A missing file counts as empty."""
    try:
        return configs.read_json_object(folder / name)
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise _incomplete_error(folder, source, name, str(error)) from error


def _check_template_encoding(folder: Path, source: str, name: str) -> None:
    """Refuse a template that cannot be decoded, since another would silently be used in its place."""
    if not (folder / name).is_file():
        return
    try:
        configs.read_utf8(folder / name)
    except ValueError as error:
        raise BrokenModelError(f"{name} of {source} {error}.", "Save it again, or remove it.") from error


def _incomplete_error(folder: Path, source: str, name: str, fault: str) -> BrokenModelError:
    """Make the error for the file `name`. `fault` says what is wrong with it, as in "is missing"."""
    fix = _export_again_advice(folder, source)
    if is_lfs_pointer(folder / name):
        fault = "is a Git LFS pointer, not the file itself"
        fix = "Run `git lfs pull` in that folder."
    return BrokenModelError(f"{source} is an incomplete export: {name} {fault}.", fix)


def _not_a_language_model_error(source: str, reason: str) -> BrokenModelError:
    return BrokenModelError(f"{source} is not a text-generation model: {reason}.", configs.USE_A_DECODER)


def _export_again_advice(folder: Path, source: str) -> str:
    """Advise exporting the model again, with the original's Hub id and the options where they are known."""
    manifest = read_manifest(folder)
    original = manifest.hub_id if manifest else None
    with contextlib.suppress(OSError, ValueError):
        # transformers 4 wrote the id that a model was loaded from into its config.
        saved_from = configs.read_json_object(folder / "config.json").get("_name_or_path")
        if original is None and isinstance(saved_from, str) and "/" in saved_from and is_hub_id(saved_from):
            original = saved_from
    options = as_options(manifest.recipe) if manifest else "--weights int8"
    if original and original != source:
        return f"Export it again: ovbench export {original} {options}"
    return f"Export it again, with the original's Hub id or folder as MODEL: ovbench export MODEL {options}"
