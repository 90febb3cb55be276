"""Convert a model's tokenizer, and check the result against it. `doctor --fix` runs this file by itself."""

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

_MOST_MARKERS = 256
_PLAIN = "The water in the old harbour was cold, and 12 boats lay still."
_HARDER = ("Größe, café, 你好。", "def f(x):\n    return  [x, 2048]\n\n")


def convert(tokenizer: Any, source: Path, folder: Path, *, pad_left: bool = True) -> None:
    """As optimum-intel does, which however hides every error and then exports a model without one."""
    import openvino
    from openvino_tokenizers import convert_tokenizer
    from optimum.exporters.openvino.utils import set_simplified_chat_template

    if pad_left:
        tokenizer.padding_side = tokenizer.truncation_side = "left"
    models, of_processor = convert_tokenizer(tokenizer, with_detokenizer=True), None
    with contextlib.suppress(FileNotFoundError):
        of_processor = read_json_object(source / "chat_template.json").get("chat_template")
    set_simplified_chat_template(models[0], of_processor)
    for model, part in zip(models, ("tokenizer", "detokenizer"), strict=True):
        openvino.save_model(model, folder / f"openvino_{part}.xml")


def check_ids(tokenizer: Any, folder: Path, typed: str) -> Iterator[str]:
    """Refuses a conversion that spoils every prompt. Gives notes on one that spoils some."""
    import openvino_genai

    converted = openvino_genai.Tokenizer(folder)

    def encode(text: str, special: bool) -> list[int]:
        return list(converted.encode(text, add_special_tokens=special).input_ids.data[0].tolist())

    def difference(text: str, special: bool = False) -> str | None:
        ours, theirs = encode(text, special)[0 if special else len(forced) :], _ids(tokenizer, text, special)
        return None if ours == theirs else f'"{excerpt(text, 40)}" becomes {ours}, but {theirs} in the source'

    forced = os.path.commonprefix([encode("", False), encode("The", False)])  # noqa: RUF071 - these are ids
    if found := difference(_PLAIN):
        raise InputError(
            f"OpenVINO converts the tokenizer of {typed} wrongly: {found}.",
            "Upgrade openvino-genai, or use a copy of the model with a tokenizer.json.",
        )
    if forced:
        yield f"its tokenizer adds the ids {forced} even where a template has; ovbench sends them once"
    texts = [*_HARDER, *[marker for marker in tokenizer.get_added_vocab() if marker.strip()][:_MOST_MARKERS]]
    # A template can raise anything, and `run` will say what.
    with contextlib.suppress(Exception):
        question = [{"role": "user", "content": _PLAIN}]
        texts.insert(0, tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True))
    if found := difference(_PLAIN, True) or next(filter(None, map(difference, texts)), None):
        yield f"the converted tokenizer differs: {found}"


def _ids(tokenizer: Any, text: str, special: bool) -> list[int]:
    if tokenizer.is_fast:
        return list(tokenizer.encode(text, add_special_tokens=special))
    # Not `encode`, which breaks on the padding code of older tokenizers such as ChatGLM3's.
    ids = tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text))
    return list(tokenizer.build_inputs_with_special_tokens(ids) if special else ids)


if __name__ == "__main__":
    from transformers import AutoTokenizer

    exit_with_parent()
    place = Path(sys.argv[1])
    convert(AutoTokenizer.from_pretrained(place, trust_remote_code=False), place, place)
