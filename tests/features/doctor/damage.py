"""Ways to spoil a copy of an exported model. None of them uses the code under test to write."""

import json
import os
import shutil
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ovbench.models.ir import read_ir

INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
_TYPES = {"u8": np.uint8, "f16": np.float16, "f32": np.float32, "bf16": np.uint16}


def copy_of(model: Path, folder: Path) -> Path:
    return Path(shutil.copytree(model, folder))


def edit_json(path: Path, **values: Any) -> None:
    """None removes a key."""
    merged = json.loads(path.read_bytes()) | values
    path.write_text(json.dumps({k: v for k, v in merged.items() if v is not None}), encoding="utf-8")


def edit_rt_info(folder: Path, **values: str | None) -> None:
    for name in ("openvino_tokenizer.xml", "openvino_detokenizer.xml"):
        tree = ElementTree.parse(folder / name)
        info = tree.getroot().find("rt_info")
        for key, value in values.items():
            for old in info.findall(key):
                info.remove(old)
            if value is not None:
                ElementTree.SubElement(info, key, value=value)
        tree.write(folder / name, encoding="utf-8")


def own_template(folder: Path) -> str:
    return (folder / "chat_template.jinja").read_text(encoding="utf-8")


def set_template(folder: Path, template: str | None) -> None:
    edit_rt_info(folder, chat_template=template)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def set_eos(folder: Path, text: str, token: int) -> None:
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=token)
    edit_json(folder / "tokenizer_config.json", eos_token=text)
    edit_rt_info(folder, eos_token_id=str(token))


def convert_tokenizer(folder: Path, parts: tuple[str, ...] = ("tokenizer", "detokenizer")) -> None:
    import openvino
    import openvino_tokenizers
    from transformers import AutoTokenizer

    models = openvino_tokenizers.convert_tokenizer(
        AutoTokenizer.from_pretrained(folder), with_detokenizer=True
    )
    for part, model in zip(("tokenizer", "detokenizer"), models, strict=True):
        if part in parts:
            openvino.save_model(model, folder / f"openvino_{part}.xml")


def swap_ids(
    folder: Path,
    one: str,
    other: str,
    parts: tuple[str, ...] = ("tokenizer", "detokenizer"),
    keep: bool = False,
) -> None:
    """Convert the tokenizer with two ids swapped. With `keep`, tokenizer.json stays swapped too."""
    path = folder / "tokenizer.json"
    original = path.read_bytes()
    source = json.loads(original)
    vocab = source["model"]["vocab"]
    vocab[one], vocab[other] = vocab[other], vocab[one]
    for token in source["added_tokens"]:
        token["id"] = vocab[token["content"]]
    path.write_text(json.dumps(source), encoding="utf-8")
    convert_tokenizer(folder, parts)
    if not keep:
        path.write_bytes(original)


def edit_weights(folder: Path, pattern: str, change: Callable[[np.ndarray], object]) -> None:
    """Change in place every tensor whose name ends with the pattern, in which * stands for anything."""
    constants = read_ir(folder / "openvino_model.xml").constants
    chosen = [constant for constant in constants if fnmatchcase(constant.name, "*" + pattern)]
    assert chosen, pattern
    for constant in chosen:
        values = np.memmap(
            folder / "openvino_model.bin",
            _TYPES[constant.element_type],
            "r+",
            constant.offset,
            constant.shape,
        )
        change(values)


def shuffle(values: np.ndarray) -> None:
    np.random.default_rng(0).shuffle(values.reshape(-1))


def shuffle_rows(values: np.ndarray) -> None:
    values[:] = values[np.random.default_rng(0).permutation(len(values))]


def shuffle_columns(values: np.ndarray) -> None:
    values[:] = values[:, np.random.default_rng(0).permutation(values.shape[1])]


def halve(path: Path) -> None:
    os.truncate(path, path.stat().st_size // 2)
