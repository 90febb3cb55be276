"""Choose the repairs that a diagnosis makes certain, and make them in a copy of the model.

Every function that takes a `folder` edits that copy in place. The tokenizer IR is the tokenizer as converted
for OpenVINO. The stop set is the set of end tokens, at which generation stops. A marker is a special token of
a chat template. `facts` hold what the model's files state, beside what its tokenizer and template really do.
"""

import json
import shutil
import struct
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ovbench.features.doctor.causes import code_of
from ovbench.features.doctor.model import InspectedModel
from ovbench.features.doctor.session import Scores
from ovbench.host.children import run_child
from ovbench.host.extras import install_on_demand
from ovbench.host.files import open_atomically
from ovbench.host.installer import install_hint
from ovbench.models.config import read_json_object
from ovbench.models.gguf.header import STRING, UINT32, read_header
from ovbench.models.source import TOKENIZER_IR
from ovbench.pipelines.text.checks.facts import PromptFacts
from ovbench.pipelines.text.checks.files import (
    EOS_KEY,
    SAMPLING_DEFAULTS,
    TEMPLATE_KEY,
    harmful_defaults,
    read_declared,
)
from ovbench.pipelines.text.checks.templates import (
    NO_CHAT_TEMPLATE,
    WRONG_CHAT_TEMPLATE,
    TemplateResults,
    replacement,
)
from ovbench.pipelines.text.checks.tokens import (
    DOUBLE_BOS,
    END_TOKEN_NOT_STOP,
    MISSING_BOS,
    STOP_SET_CONFLICT,
    TOKENIZER_MISMATCH,
    end_marker_not_in_stops,
    with_one_bos,
)
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Code, Finding

_CONVERTED_AGAIN = "converted the tokenizer again from tokenizer.json"
_TAKEN_FROM_REFERENCE = "took the reference's tokenizer"
_TOKENIZER_SOURCE_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)
# Where a GGUF file gives its number of metadata entries.
_ENTRY_COUNT_OFFSET = 16


@dataclass(frozen=True)
class Repair:
    code: Code
    """The kind of finding that it cures."""
    description: str
    """What it does, in the past tense."""
    apply: Callable[[Path], None]
    """The function that makes the repair, given the folder of the copy."""


def plan_repairs(
    inspected: InspectedModel, results: TemplateResults, scores: Scores, findings: Sequence[Finding]
) -> list[Repair]:
    """List a repair for each warning or error that has a certain one. Nothing is changed yet."""
    repairs = []
    for finding in findings:
        if finding.severity == "info":
            continue
        # Converting a wrong tokenizer.json again would spoil a tokenizer that works.
        if scores.source_is_wrong and finding.is_of(TOKENIZER_MISMATCH):
            continue
        if repair := _repair_for(finding, inspected, results):
            repairs.append(repair)
    return repairs


def plan_tokenizer_rebuild(folder: Path, code: Code, reference_folder: Path | None) -> list[Repair]:
    """List the repair, if there is one, for a model whose tokenizer IR is missing or does not load."""
    if reference_folder:
        return [Repair(code, _TAKEN_FROM_REFERENCE, partial(_copy_tokenizer, source=reference_folder))]
    if (folder / "tokenizer.json").is_file():
        return [Repair(code, _CONVERTED_AGAIN, _convert_tokenizer)]
    return []


def _repair_for(finding: Finding, inspected: InspectedModel, results: TemplateResults) -> Repair | None:
    """Return the repair of one finding, or None if none is certain."""
    code = code_of(finding)
    facts = inspected.facts
    if finding.is_of(WRONG_CHAT_TEMPLATE, NO_CHAT_TEMPLATE):
        return _replacement_template_repair(code, inspected, results)
    if finding.is_of(DOUBLE_BOS, MISSING_BOS):
        if not facts.chat:
            # Without a template, it is the tokenizer that gives the wrong BOS.
            return _tokenizer_repair(code, inspected)
        if template := with_one_bos(facts):
            return Repair(
                code, "made the template write one BOS", _template_setter(inspected, template.source)
            )
        return None
    if finding.is_of(TOKENIZER_MISMATCH):
        return _tokenizer_repair(code, inspected)
    # A turn that ends in plain text (a stop string) cannot be ended by any token.
    if finding.is_of(END_TOKEN_NOT_STOP, STOP_SET_CONFLICT) and "stop_string" not in finding.evidence:
        return _stop_set_repair(code, inspected)
    if finding.is_of(SAMPLING_DEFAULTS):
        keys = list(harmful_defaults(facts.declared.generation))
        description = f"removed {' and '.join(keys)} from the defaults"
        return Repair(code, description, partial(_drop_defaults, keys=keys))
    return None


def _replacement_template_repair(
    code: Code, inspected: InspectedModel, results: TemplateResults
) -> Repair | None:
    template = replacement(inspected.facts, results)
    if not template:
        return None
    # A standard format, such as ChatML, is only a guess until the model has been seen to work with it.
    if template.kind == "format" and not results.works.get(template.name):
        return None
    return Repair(code, f"put in {template.name}", _template_setter(inspected, template.source))


def _tokenizer_repair(code: Code, inspected: InspectedModel) -> Repair | None:
    """Take the reference's tokenizer, or else convert the model's own again. A GGUF file's has no repair."""
    if _is_gguf(inspected):
        return None
    if reference_folder := inspected.reference.ir_folder:
        return Repair(code, _TAKEN_FROM_REFERENCE, partial(_copy_tokenizer, source=reference_folder))
    facts = inspected.facts
    if inspected.source_tokenizer and (facts.differences or facts.declared.adds_bos):
        template = facts.chat.source if facts.chat else None
        return Repair(code, _CONVERTED_AGAIN, partial(_convert_tokenizer, template=template))
    return None


def _stop_set_repair(code: Code, inspected: InspectedModel) -> Repair | None:
    ids = _right_stop_ids(inspected.facts)
    if not ids:
        return None
    if _is_gguf(inspected):
        # The runtime reads one end token from a GGUF file.
        return Repair(code, f"made {ids[0]} the end token", _gguf_key_setter(inspected, EOS_KEY, ids[0]))
    return Repair(code, f"made {ids} the end tokens", partial(_set_stop_ids, ids=ids))


def _right_stop_ids(facts: PromptFacts) -> list[int]:
    """Return the end tokens that the model should have, the one that ends a turn first.

    Of the present ones, those that have no text or are part of ordinary text are dropped.
    """
    kept = [token for token, text in facts.stops.items() if text and token not in facts.ordinary_stops]
    missing_marker = end_marker_not_in_stops(facts)
    if not missing_marker and not kept:
        missing_marker = facts.eos_text
    if missing_marker and missing_marker in facts.tokens:
        return [facts.true_id(missing_marker), *kept]
    return kept


def _is_gguf(inspected: InspectedModel) -> bool:
    return inspected.model.info.format == "gguf"


def _template_setter(inspected: InspectedModel, template: str) -> Callable[[Path], None]:
    if _is_gguf(inspected):
        return _gguf_key_setter(inspected, TEMPLATE_KEY, template)
    return partial(set_template, template=template)


def _gguf_key_setter(inspected: InspectedModel, key: str, value: str | int) -> Callable[[Path], None]:
    file_name = inspected.model.path.name
    return lambda folder: set_gguf_key(folder / file_name, key, value)


def set_template(folder: Path, template: str) -> None:
    """Make this the only chat template, in the file that transformers reads and in the runtime's IR."""
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8", newline="")
    (folder / "chat_template.json").unlink(missing_ok=True)
    if (folder / "tokenizer_config.json").is_file():
        _edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    for name in TOKENIZER_IR:
        if name.endswith(".xml"):
            _set_template_in_ir(folder / name, template)


def _set_template_in_ir(path: Path, template: str) -> None:
    tree = ElementTree.parse(path)
    runtime_info = tree.getroot().find("rt_info")
    if runtime_info is None:
        return
    for entry in list(runtime_info):
        if entry.tag.endswith("chat_template"):
            runtime_info.remove(entry)
    ElementTree.SubElement(runtime_info, "chat_template", value=template)
    tree.write(path, encoding="utf-8", xml_declaration=True)


def set_gguf_key(path: Path, key: str, value: str | int) -> None:
    """Rewrite a GGUF file with one metadata entry changed or added.

    The file holds a few counts, the metadata entries, the list of tensors, padding, and the tensors' data.
    """
    header = read_header(path)
    if isinstance(value, str):
        typed_value = struct.pack("<I", STRING) + _gguf_string(value)
    else:
        typed_value = struct.pack("<II", UINT32, value)

    with open_atomically(path) as new, path.open("rb") as old:
        old_header = old.read(header.tensor_list.stop)
        entries = {name: old_header[span] for name, span in header.entries.items()}
        entries[key] = _gguf_string(key) + typed_value
        new.write(old_header[:_ENTRY_COUNT_OFFSET])
        new.write(struct.pack("<Q", len(entries)))
        new.writelines(entries.values())
        new.write(old_header[header.tensor_list])

        new_padding = -new.tell() % header.alignment
        old_padding = -old.tell() % header.alignment
        new.write(bytes(new_padding))
        old.seek(old.tell() + old_padding)
        shutil.copyfileobj(old, new)


def _gguf_string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _set_stop_ids(folder: Path, ids: Sequence[int]) -> None:
    # The tokenizer's own EOS stays, because templates write it.
    _edit_json(folder / "generation_config.json", eos_token_id=list(ids))
    if (folder / "config.json").is_file():
        _edit_json(folder / "config.json", eos_token_id=list(ids))


def _drop_defaults(folder: Path, keys: Collection[str]) -> None:
    dropped = list(keys)
    if "temperature" in keys:
        # Without its temperature a model would still sample, at 1.
        dropped.append("do_sample")
    _edit_json(folder / "generation_config.json", drop=dropped)


def _copy_tokenizer(folder: Path, source: Path) -> None:
    """Replace all the tokenizer's files with those in `source`. One that `source` lacks is removed."""
    for name in (*TOKENIZER_IR, *_TOKENIZER_SOURCE_FILES):
        (folder / name).unlink(missing_ok=True)
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)


def _convert_tokenizer(folder: Path, template: str | None = None) -> None:
    """Make the tokenizer IR anew from tokenizer.json, and put `template` back if no file holds one."""
    install_on_demand("export")
    if find_spec("transformers") is None:
        raise InputError(
            "converting a tokenizer needs the export extra.",
            f"{install_hint('export')}\nOr give a sound IR folder of this model as --reference.",
        )
    with tempfile.TemporaryFile() as log:
        exit_code = run_child("ovbench.models.exporter.tokenizer", [str(folder)], log)
        if exit_code:
            log.seek(0)
            log_text = log.read().decode(errors="replace").strip()
            last_line = log_text.split("\n")[-1]
            raise OvbenchError(
                f"the tokenizer could not be converted: {last_line[:300]}",
                "Give the original model as --reference, or export it again.",
            )
    # The old IR may have held the only copy of the chat template.
    if template and not read_declared(folder).templates:
        set_template(folder, template)


def _edit_json(path: Path, drop: Collection[str] = (), **values: Any) -> None:
    """Remove the keys `drop` from a JSON file and set `values` in it. A missing file is created."""
    old = read_json_object(path) if path.is_file() else {}
    new = {key: value for key, value in old.items() if key not in drop}
    new.update(values)
    path.write_text(json.dumps(new, indent=2) + "\n", encoding="utf-8")
