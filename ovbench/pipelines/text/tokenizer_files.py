"""Open a model's tokenizer, and read what its files say before any weights are loaded.

A `Prompter` wraps GenAI's tokenizer, and turns messages into the token ids that are sent.
"""

import functools
import shutil
from pathlib import Path
from typing import Any

import openvino_genai as genai

from ovbench.host.files import scratch_folder
from ovbench.pipelines.text.tokenizer import Prompter, TextPrompter
from ovbench.schema.case import Case
from ovbench.schema.description import Description
from ovbench.schema.errors import BrokenModelError, short_message


def open_prompter(case: Case, path: Path) -> Prompter:
    """Load the tokenizer of the model at `path`, wrapped in the Prompter that suits its kind."""
    try:
        if case.model.format == "gguf":
            return _gguf_prompter(path, case.model.content_hash)
        if case.model.kind == "vision":
            return TextPrompter(genai.Tokenizer(path), folder=path)
        # Such a worker gets its token ids from a worker with a newer GenAI.
        if case.borrows_tokenizer:
            return Prompter(_detokenizer_only(path), folder=path)
        return Prompter(genai.Tokenizer(path), folder=path)
    except RuntimeError as error:
        if case.model.format == "gguf":
            fix = "Serve it with llama-server, and give its address as MODEL."
        else:
            fix = "Export the model again with `ovbench export`."
        cause = f"the tokenizer of {case.model.source} does not load: {short_message(error)}"
        raise BrokenModelError(cause, fix) from None


@functools.lru_cache(maxsize=1)
def _gguf_prompter(path: Path, _content_hash: str | None) -> Prompter:
    """Build a GGUF file's Prompter. That takes seconds, so it is cached by the file's path and hash."""
    from ovbench.models.gguf.header import read_settings, wanted_bos

    settings = read_settings(path)
    tool_template = settings.get("tokenizer.chat_template.tool_use")
    # GenAI's tokenizer never adds a beginning-of-sequence (BOS) token, whatever the file says.
    return Prompter(genai.Tokenizer(path), bos_id=wanted_bos(settings), tool_template=tool_template)


def _detokenizer_only(path: Path) -> Any:
    """Load a GenAI tokenizer that can only decode, for a release too old for the model's encoder."""
    with scratch_folder() as folder:
        for file in (*path.glob("openvino_detokenizer.*"), *path.glob("tokenizer_config.json")):
            shutil.copy(file, folder)
        return genai.Tokenizer(folder)


def describe_files(path: Path, prompter: Prompter) -> Description:
    """Describe a model by its files alone: its chat template, its special tokens and its end tokens."""
    bos_id = _id_or_none(prompter.tokenizer.get_bos_token_id())
    eos_id = _id_or_none(prompter.tokenizer.get_eos_token_id())
    # The pipeline takes its end tokens from generation_config.json, or else from the tokenizer. It never
    # reads those of config.json.
    file = path / "generation_config.json"
    stop_ids = genai.GenerationConfig(file).stop_token_ids if file.is_file() else ()
    if not stop_ids and eos_id is not None:
        stop_ids = (eos_id,)
    return Description(
        backend="genai",
        chat_template=prompter.template or None,
        bos_token_id=bos_id,
        eos_token_id=eos_id,
        stop_token_ids=tuple(sorted(stop_ids)),
    )


def _id_or_none(token_id: int) -> int | None:
    """Turn the negative id by which GenAI says that there is no such token into None."""
    return token_id if token_id >= 0 else None
