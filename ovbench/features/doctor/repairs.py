"""The repairs that a diagnosis makes certain."""

import json
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ovbench.features.doctor.experiments import Scores
from ovbench.features.doctor.model import InspectedModel
from ovbench.host.children import end_child, start_child
from ovbench.host.machine import install_hint
from ovbench.models.config import read_json_object
from ovbench.models.gguf.header import STRING, UINT32, read_header
from ovbench.models.inspect import IR_FILES
from ovbench.pipelines.text.checks.files import EOS_KEY, TEMPLATE_KEY, read_declared
from ovbench.pipelines.text.checks.settings import harmful_defaults
from ovbench.pipelines.text.checks.templates import Contest, replacement
from ovbench.pipelines.text.checks.tokens import unheeded_marker, with_one_bos
from ovbench.schema.errors import BrokenModelError, InputError, OvbenchError
from ovbench.schema.finding import Finding

_Step = tuple[str, Callable[[Path], None]]
_CONVERTED = "converted the tokenizer again from tokenizer.json"
_TAKEN = "took the reference's tokenizer"
TOKENIZER_IR = tuple(name for name in IR_FILES if "tokenizer" in name)
_TOKENIZER_SOURCES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt"),
)
_COUNT_AT = 16


@dataclass(frozen=True)
class Repair:
    code: str
    description: str
    apply: Callable[[Path], None]


def plan_repairs(
    inspected: InspectedModel, contest: Contest, scores: Scores, findings: Sequence[Finding]
) -> list[Repair]:
    faults = (finding for finding in findings if finding.severity != "info")
    repair = _repair_gguf if inspected.model.info.format == "gguf" else _repair
    return [
        Repair(finding.code, description, apply)
        for finding in faults
        for description, apply in repair(finding, inspected, contest)
        if not (scores.source_is_wrong and finding.code == "tokenizer-mismatch")
    ]


def is_about_the_tokenizer(error: BrokenModelError) -> bool:
    return any(name in error.cause for name in TOKENIZER_IR) or error.cause.startswith("the tokenizer")


def tokenizer_rebuild(folder: Path, code: str, sound: Path | None) -> list[Repair]:
    """For a folder whose tokenizer IR is missing or does not load. `sound` is the reference's IR folder."""
    if sound:
        return [Repair(code, _TAKEN, partial(copy_tokenizer, source=sound))]
    return [Repair(code, _CONVERTED, convert_tokenizer)] if (folder / "tokenizer.json").is_file() else []


def _repair(finding: Finding, inspected: InspectedModel, contest: Contest) -> Iterator[_Step]:
    reading = inspected.reading
    for description, template in _templates(finding, inspected, contest):
        yield description, partial(set_template, template=template)
    match finding.code:
        case "tokenizer-mismatch":
            yield from _tokenizer_repair(inspected)
        case "double-bos" | "missing-bos" if not reading.chat:
            yield from _tokenizer_repair(inspected)
        case "end-token-not-stop" | "stop-set-conflict" if "stop_string" not in finding.evidence:
            if ids := _stop_ids(inspected):
                yield f"made {ids} the end tokens", partial(set_stop_ids, ids=ids)
        case "sampling-defaults":
            keys = list(harmful_defaults(reading.declared.generation))
            yield f"removed {' and '.join(keys)} from the defaults", partial(drop_defaults, keys=keys)


def _repair_gguf(finding: Finding, inspected: InspectedModel, contest: Contest) -> Iterator[_Step]:
    def setting(key: str, value: str | int) -> Callable[[Path], None]:
        return lambda folder: set_key(folder / inspected.model.path.name, key, value)

    for description, template in _templates(finding, inspected, contest):
        yield description, setting(TEMPLATE_KEY, template)
    if finding.code in ("end-token-not-stop", "stop-set-conflict") and "stop_string" not in finding.evidence:
        # The runtime reads one end token from a GGUF file.
        for token in _stop_ids(inspected)[:1]:
            yield f"made {token} the end token", setting(EOS_KEY, token)


def _templates(finding: Finding, inspected: InspectedModel, contest: Contest) -> Iterator[tuple[str, str]]:
    if finding.code in ("wrong-chat-template", "no-chat-template"):
        other = replacement(inspected.reading, contest)
        # A known format is only a guess until the model has been seen to work with it.
        if other and (other.kind != "format" or contest.works.get(other.name)):
            yield f"put in {other.name}", other.source
    elif finding.code in ("double-bos", "missing-bos") and (other := with_one_bos(inspected.reading)):
        yield "made the template write one BOS", other.source


def _tokenizer_repair(inspected: InspectedModel) -> Iterator[_Step]:
    reading = inspected.reading
    if sound := inspected.original.ir_folder:
        yield _TAKEN, partial(copy_tokenizer, source=sound)
    elif inspected.source and (reading.differences or reading.declared.adds_bos):
        yield _CONVERTED, partial(_convert, template=reading.chat.source if reading.chat else None)


def _convert(folder: Path, template: str | None) -> None:
    convert_tokenizer(folder)
    # The old IR may have held the only copy.
    if template and not read_declared(folder).templates:
        set_template(folder, template)


def _stop_ids(inspected: InspectedModel) -> list[int]:
    reading = inspected.reading
    kept = [token for token in reading.stops if token not in reading.ordinary_stops and reading.stops[token]]
    marker = unheeded_marker(reading) or (None if kept else reading.eos_text)
    return [*([reading.true_id(marker)] if marker and marker in reading.tokens else []), *kept]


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


def set_key(path: Path, key: str, value: str | int) -> None:
    header = read_header(path)
    typed = (
        struct.pack("<I", STRING) + _string(value)
        if isinstance(value, str)
        else struct.pack("<II", UINT32, value)
    )
    draft = path.with_name(f"{path.name}.partial")
    with path.open("rb") as old, draft.open("wb") as new:
        start = old.read(header.tensor_list.stop)
        entries = {name: start[span] for name, span in header.entries.items()} | {key: _string(key) + typed}
        new.write(start[:_COUNT_AT] + struct.pack("<Q", len(entries)))
        new.writelines([*entries.values(), start[header.tensor_list]])
        new.write(bytes(-new.tell() % header.alignment))
        old.seek(old.tell() + -old.tell() % header.alignment)
        shutil.copyfileobj(old, new)
    draft.replace(path)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
