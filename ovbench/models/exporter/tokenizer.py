"""Convert a Hugging Face tokenizer to OpenVINO's form, and check that both give the same ids.

`ovbench doctor --fix` runs this file as a program, to convert the tokenizer in one folder.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ovbench.host.children import exit_with_parent
from ovbench.models.config import read_json_object
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt

_MOST_ADDED_TOKENS = 256
_PLAIN_TEXT = "The water in the old harbour was cold, and 12 boats lay still."
_HARDER_TEXTS = ("Größe, café, 你好。", "def f(x):\n    return  [x, 2048]\n\n")


def convert(tokenizer: Any, source: Path, folder: Path, *, pad_left: bool = True) -> None:
    """Save the OpenVINO tokenizer and detokenizer of the model in `source` into `folder`.

    optimum-intel does the same, but it hides every error and then exports a model without a tokenizer.
    """
    import openvino
    from openvino_tokenizers import convert_tokenizer
    from optimum.exporters.openvino.utils import set_simplified_chat_template

    if pad_left:
        tokenizer.padding_side = "left"
        tokenizer.truncation_side = "left"
    tokenizer_model, detokenizer_model = convert_tokenizer(tokenizer, with_detokenizer=True)
    processor_template = None
    with contextlib.suppress(FileNotFoundError):
        processor_template = read_json_object(source / "chat_template.json").get("chat_template")
    set_simplified_chat_template(tokenizer_model, processor_template)
    openvino.save_model(tokenizer_model, folder / "openvino_tokenizer.xml")
    openvino.save_model(detokenizer_model, folder / "openvino_detokenizer.xml")


def check_ids(tokenizer: Any, folder: Path, typed: str) -> Iterator[str]:
    """Compare the converted tokenizer in `folder` with the original, for the model that the user `typed`.

    Refuse a conversion that gets even a plain sentence wrong. Otherwise yield notes for the user: on ids that
    the converted tokenizer always adds, and on the first harder text for which the two differ.
    """
    import openvino_genai

    converted = openvino_genai.Tokenizer(folder)
    # Some tokenizers put ids such as BOS before every text, even when they are asked for no special tokens.
    ids_of_nothing = _converted_ids(converted, "", add_special_tokens=False)
    ids_of_a_word = _converted_ids(converted, "The", add_special_tokens=False)
    forced_ids = os.path.commonprefix([ids_of_nothing, ids_of_a_word])  # noqa: RUF071 - these are ids

    def difference(text: str, *, add_special_tokens: bool) -> str | None:
        """Say how the two tokenizers differ on a text, apart from the forced ids, or return None."""
        ids = _converted_ids(converted, text, add_special_tokens)
        if not add_special_tokens:
            ids = ids[len(forced_ids) :]
        original_ids = _original_ids(tokenizer, text, add_special_tokens)
        if ids == original_ids:
            return None
        return f'"{excerpt(text, 40)}" becomes {ids}, but {original_ids} in the source'

    if problem := difference(_PLAIN_TEXT, add_special_tokens=False):
        raise InputError(
            f"OpenVINO converts the tokenizer of {typed} wrongly: {problem}.",
            "Upgrade openvino-genai, or use a copy of the model with a tokenizer.json.",
        )
    if forced_ids:
        yield f"its tokenizer adds the ids {forced_ids} even where a template has; ovbench sends them once"

    texts = _harder_texts(tokenizer)
    if problem := difference(_PLAIN_TEXT, add_special_tokens=True):
        yield f"the converted tokenizer differs: {problem}"
        return
    for text in texts:
        if problem := difference(text, add_special_tokens=False):
            yield f"the converted tokenizer differs: {problem}"
            return


def _harder_texts(tokenizer: Any) -> list[str]:
    """List texts on which a conversion may fail: a chat prompt, other scripts, code and the added tokens."""
    added_tokens = [token for token in tokenizer.get_added_vocab() if token.strip()]
    texts = [*_HARDER_TEXTS, *added_tokens[:_MOST_ADDED_TOKENS]]
    # A chat template can raise anything. That is left for `ovbench run` to report.
    with contextlib.suppress(Exception):
        messages = [{"role": "user", "content": _PLAIN_TEXT}]
        chat_prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        texts.insert(0, chat_prompt)
    return texts


def _converted_ids(converted: Any, text: str, add_special_tokens: bool) -> list[int]:
    encoded = converted.encode(text, add_special_tokens=add_special_tokens)
    return list(encoded.input_ids.data[0].tolist())


def _original_ids(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    if tokenizer.is_fast:
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens))
    # Not `encode`, which breaks on the padding code of older tokenizers such as ChatGLM3's.
    ids = tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text))
    if add_special_tokens:
        ids = tokenizer.build_inputs_with_special_tokens(ids)
    return list(ids)


if __name__ == "__main__":
    from transformers import AutoTokenizer

    exit_with_parent()
    model_folder = Path(sys.argv[1])
    original = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
    convert(original, source=model_folder, folder=model_folder)
