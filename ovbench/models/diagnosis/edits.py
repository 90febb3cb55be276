"""Changes to the files of an IR folder."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ovbench.host.children import end_child, start_child
from ovbench.host.extras import install_hint
from ovbench.models.config import read_json_object
from ovbench.models.inspect import IR_FILES
from ovbench.schema.errors import InputError, OvbenchError

TOKENIZER_IR = tuple(name for name in IR_FILES if "tokenizer" in name)
_TOKENIZER_SOURCES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt"),
)


def set_stop_ids(folder: Path, ids: Sequence[int]) -> None:
    # The tokenizer's own EOS stays, because templates write it.
    _edit_json(folder / "generation_config.json", eos_token_id=list(ids))
    if (folder / "config.json").is_file():
        _edit_json(folder / "config.json", eos_token_id=list(ids))


def drop_defaults(folder: Path, keys: Collection[str]) -> None:
    # Without its temperature a model would still sample, at 1.
    _edit_json(folder / "generation_config.json", [*keys, *(["do_sample"] if "temperature" in keys else [])])


def set_template(folder: Path, template: str) -> None:
    """Leaves one template, in the file that transformers reads and in the IR that the runtime reads."""
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8", newline="")
    (folder / "chat_template.json").unlink(missing_ok=True)
    if (folder / "tokenizer_config.json").is_file():
        _edit_json(folder / "tokenizer_config.json", ["chat_template"])
    for path in (folder / name for name in TOKENIZER_IR if name.endswith(".xml")):
        tree = ElementTree.parse(path)
        if (info := tree.getroot().find("rt_info")) is None:
            continue
        for old in [entry for entry in info if entry.tag.endswith("chat_template")]:
            info.remove(old)
        ElementTree.SubElement(info, "chat_template", value=template)
        tree.write(path, encoding="utf-8", xml_declaration=True)


def copy_tokenizer(folder: Path, source: Path) -> None:
    for name in (*TOKENIZER_IR, *_TOKENIZER_SOURCES):
        (folder / name).unlink(missing_ok=True)
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)


def convert_tokenizer(folder: Path) -> None:
    """Make the tokenizer IR anew from the folder's tokenizer.json."""
    if find_spec("transformers") is None:
        raise InputError(
            "converting a tokenizer needs the export extra.",
            f"{install_hint('export')}\nOr give a sound IR folder of this model as --reference.",
        )
    with tempfile.TemporaryFile() as log:
        child = start_child(f"{__package__}.convert_child", [str(folder)], stdout=log, stderr=log)
        try:
            while not _has_ended(child):
                pass
        finally:
            end_child(child)
        if child.returncode:
            log.seek(0)
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise OvbenchError(
                f"the tokenizer could not be converted: {last[:300]}",
                "Give the original model as --reference, or export it again.",
            )


def _has_ended(child: subprocess.Popen[bytes]) -> bool:
    # In short waits, because Windows does not deliver Ctrl-C during one.
    try:
        child.wait(timeout=0.5)
    except subprocess.TimeoutExpired:
        return False
    return True


def _edit_json(path: Path, drop: Collection[str] = (), **values: Any) -> None:
    old = read_json_object(path) if path.is_file() else {}
    new = {key: value for key, value in old.items() if key not in drop} | values
    path.write_text(json.dumps(new, indent=2) + "\n", encoding="utf-8")
