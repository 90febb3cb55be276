"""The repairs that a diagnosis makes certain."""

import json
import shutil
import struct
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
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
from ovbench.host.files import open_atomically
from ovbench.host.machine import install_hint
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
    unheeded_marker,
    with_one_bos,
)
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Code, Finding

_Step = tuple[str, Callable[[Path], None]]
_CONVERTED = "converted the tokenizer again from tokenizer.json"
_TAKEN = "took the reference's tokenizer"
_TOKENIZER_SOURCES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt"),
)
_BOS_CODES = (DOUBLE_BOS, MISSING_BOS)
# Where a GGUF file gives its number of metadata entries.
_COUNT_AT = 16


@dataclass(frozen=True)
class Repair:
    code: Code
    description: str
    apply: Callable[[Path], None]


def plan_repairs(
    inspected: InspectedModel, results: TemplateResults, scores: Scores, findings: Sequence[Finding]
) -> list[Repair]:
    repairs = []
    for finding in findings:
        if finding.severity == "info":
            continue
        if scores.source_is_wrong and finding.is_of(TOKENIZER_MISMATCH):
            continue
        for description, apply in _steps(finding, inspected, results):
            repairs.append(Repair(code_of(finding), description, apply))
    return repairs


def tokenizer_rebuild(folder: Path, code: Code, sound: Path | None) -> list[Repair]:
    """For a folder whose tokenizer IR is missing or does not load. `sound` is the reference's IR folder."""
    if sound:
        return [Repair(code, _TAKEN, partial(_copy_tokenizer, source=sound))]
    return [Repair(code, _CONVERTED, _convert_tokenizer)] if (folder / "tokenizer.json").is_file() else []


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


def set_key(path: Path, key: str, value: str | int) -> None:
    """Rewrite a GGUF file with one metadata entry changed."""
    header = read_header(path)
    typed = (
        struct.pack("<I", STRING) + _string(value)
        if isinstance(value, str)
        else struct.pack("<II", UINT32, value)
    )
    with open_atomically(path) as new, path.open("rb") as old:
        start = old.read(header.tensor_list.stop)
        entries = {name: start[span] for name, span in header.entries.items()} | {key: _string(key) + typed}
        new.write(start[:_COUNT_AT] + struct.pack("<Q", len(entries)))
        new.writelines([*entries.values(), start[header.tensor_list]])
        new.write(bytes(-new.tell() % header.alignment))
        old.seek(old.tell() + -old.tell() % header.alignment)
        shutil.copyfileobj(old, new)


def _steps(finding: Finding, inspected: InspectedModel, results: TemplateResults) -> Iterator[_Step]:
    facts = inspected.facts
    gguf = inspected.model.path.name if inspected.model.info.format == "gguf" else None

    def setting(key: str, value: str | int) -> Callable[[Path], None]:
        return lambda folder: set_key(folder / str(gguf), key, value)

    for description, text in _templates(finding, facts, results):
        yield description, setting(TEMPLATE_KEY, text) if gguf else partial(set_template, template=text)
    tokenizer_gives_wrong_bos = finding.is_of(*_BOS_CODES) and not facts.chat
    if not gguf and (finding.is_of(TOKENIZER_MISMATCH) or tokenizer_gives_wrong_bos):
        if sound := inspected.original.ir_folder:
            yield _TAKEN, partial(_copy_tokenizer, source=sound)
        elif inspected.source and (facts.differences or facts.declared.adds_bos):
            template = facts.chat.source if facts.chat else None
            yield _CONVERTED, partial(_convert_tokenizer, template=template)
    elif finding.is_of(END_TOKEN_NOT_STOP, STOP_SET_CONFLICT) and "stop_string" not in finding.evidence:
        if (ids := _stop_ids(facts)) and gguf:
            # The runtime reads one end token from a GGUF file.
            yield f"made {ids[0]} the end token", setting(EOS_KEY, ids[0])
        elif ids:
            yield f"made {ids} the end tokens", partial(_set_stop_ids, ids=ids)
    elif finding.is_of(SAMPLING_DEFAULTS):
        keys = list(harmful_defaults(facts.declared.generation))
        yield f"removed {' and '.join(keys)} from the defaults", partial(_drop_defaults, keys=keys)


def _templates(finding: Finding, facts: PromptFacts, results: TemplateResults) -> Iterator[tuple[str, str]]:
    if finding.is_of(WRONG_CHAT_TEMPLATE, NO_CHAT_TEMPLATE):
        other = replacement(facts, results)
        # A known format is only a guess until the model has been seen to work with it.
        if other and (other.kind != "format" or results.works.get(other.name)):
            yield f"put in {other.name}", other.source
    elif finding.is_of(*_BOS_CODES) and (other := with_one_bos(facts)):
        yield "made the template write one BOS", other.source


def _stop_ids(facts: PromptFacts) -> list[int]:
    kept = [token for token in facts.stops if token not in facts.ordinary_stops and facts.stops[token]]
    marker = unheeded_marker(facts) or (None if kept else facts.eos_text)
    return [*([facts.true_id(marker)] if marker and marker in facts.tokens else []), *kept]


def _set_stop_ids(folder: Path, ids: Sequence[int]) -> None:
    # The tokenizer's own EOS stays, because templates write it.
    _edit_json(folder / "generation_config.json", eos_token_id=list(ids))
    if (folder / "config.json").is_file():
        _edit_json(folder / "config.json", eos_token_id=list(ids))


def _drop_defaults(folder: Path, keys: Collection[str]) -> None:
    # Without its temperature a model would still sample, at 1.
    _edit_json(folder / "generation_config.json", [*keys, *(["do_sample"] if "temperature" in keys else [])])


def _copy_tokenizer(folder: Path, source: Path) -> None:
    for name in (*TOKENIZER_IR, *_TOKENIZER_SOURCES):
        (folder / name).unlink(missing_ok=True)
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)


def _convert_tokenizer(folder: Path, template: str | None = None) -> None:
    """Make the tokenizer IR anew from the folder's tokenizer.json."""
    if find_spec("transformers") is None:
        raise InputError(
            "converting a tokenizer needs the export extra.",
            f"{install_hint('export')}\nOr give a sound IR folder of this model as --reference.",
        )
    with tempfile.TemporaryFile() as log:
        if run_child("ovbench.models.exporter.tokenizer", [str(folder)], log):
            log.seek(0)
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise OvbenchError(
                f"the tokenizer could not be converted: {last[:300]}",
                "Give the original model as --reference, or export it again.",
            )
    # The old IR may have held the only copy.
    if template and not read_declared(folder).templates:
        set_template(folder, template)


def _edit_json(path: Path, drop: Collection[str] = (), **values: Any) -> None:
    old = read_json_object(path) if path.is_file() else {}
    new = {key: value for key, value in old.items() if key not in drop} | values
    path.write_text(json.dumps(new, indent=2) + "\n", encoding="utf-8")


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
