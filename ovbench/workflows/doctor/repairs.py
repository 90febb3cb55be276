"""The repairs that a diagnosis makes certain."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ovbench.analysis.diagnosis.bos import with_one_bos
from ovbench.analysis.diagnosis.settings import harmful_defaults
from ovbench.analysis.diagnosis.stops import unheeded_marker
from ovbench.analysis.diagnosis.templates import Contest, replacement
from ovbench.models.diagnosis import edits
from ovbench.models.gguf.edit import set_key
from ovbench.schema.errors import BrokenModelError
from ovbench.schema.finding import Finding
from ovbench.workflows.doctor.folder import read_declared
from ovbench.workflows.doctor.gguf_file import EOS_KEY, TEMPLATE_KEY
from ovbench.workflows.doctor.patient import Patient
from ovbench.workflows.doctor.scores import Scores

_Step = tuple[str, Callable[[Path], None]]
_CONVERTED = "converted the tokenizer again from tokenizer.json"
_TAKEN = "took the reference's tokenizer"


@dataclass(frozen=True)
class Repair:
    code: str
    description: str
    apply: Callable[[Path], None]


def plan_repairs(
    patient: Patient, contest: Contest, scores: Scores, findings: Sequence[Finding]
) -> list[Repair]:
    faults = (finding for finding in findings if finding.severity != "info")
    repair = _repair_gguf if patient.model.info.format == "gguf" else _repair
    return [
        Repair(finding.code, description, apply)
        for finding in faults
        for description, apply in repair(finding, patient, contest)
        if not (scores.source_is_wrong and finding.code == "tokenizer-mismatch")
    ]


def is_about_the_tokenizer(error: BrokenModelError) -> bool:
    return any(name in error.cause for name in edits.TOKENIZER_IR) or error.cause.startswith("the tokenizer")


def tokenizer_rebuild(folder: Path, code: str, sound: Path | None) -> list[Repair]:
    """For a folder whose tokenizer IR is missing or does not load. `sound` is the reference's IR folder."""
    if sound:
        return [Repair(code, _TAKEN, partial(edits.copy_tokenizer, source=sound))]
    return (
        [Repair(code, _CONVERTED, edits.convert_tokenizer)] if (folder / "tokenizer.json").is_file() else []
    )


def _repair(finding: Finding, patient: Patient, contest: Contest) -> Iterator[_Step]:
    reading = patient.reading
    for description, template in _templates(finding, patient, contest):
        yield description, partial(edits.set_template, template=template)
    match finding.code:
        case "tokenizer-mismatch":
            yield from _tokenizer_repair(patient)
        case "double-bos" | "missing-bos" if not reading.chat:
            yield from _tokenizer_repair(patient)
        case "end-token-not-stop" | "stop-set-conflict" if "stop_string" not in finding.evidence:
            if ids := _stop_ids(patient):
                yield f"made {ids} the end tokens", partial(edits.set_stop_ids, ids=ids)
        case "sampling-defaults":
            keys = list(harmful_defaults(reading.declared.generation))
            yield f"removed {' and '.join(keys)} from the defaults", partial(edits.drop_defaults, keys=keys)


def _repair_gguf(finding: Finding, patient: Patient, contest: Contest) -> Iterator[_Step]:
    def setting(key: str, value: str | int) -> Callable[[Path], None]:
        return lambda folder: set_key(folder / patient.model.path.name, key, value)

    for description, template in _templates(finding, patient, contest):
        yield description, setting(TEMPLATE_KEY, template)
    if finding.code in ("end-token-not-stop", "stop-set-conflict") and "stop_string" not in finding.evidence:
        # The runtime reads one end token from a GGUF file.
        for token in _stop_ids(patient)[:1]:
            yield f"made {token} the end token", setting(EOS_KEY, token)


def _templates(finding: Finding, patient: Patient, contest: Contest) -> Iterator[tuple[str, str]]:
    if finding.code in ("wrong-chat-template", "no-chat-template"):
        other = replacement(patient.reading, contest)
        # A known format is only a guess until the model has been seen to work with it.
        if other and (other.kind != "format" or contest.works.get(other.name)):
            yield f"put in {other.name}", other.source
    elif finding.code in ("double-bos", "missing-bos") and (other := with_one_bos(patient.reading)):
        yield "made the template write one BOS", other.source


def _tokenizer_repair(patient: Patient) -> Iterator[_Step]:
    reading = patient.reading
    if sound := patient.original.ir_folder:
        yield _TAKEN, partial(edits.copy_tokenizer, source=sound)
    elif patient.source and (reading.differences or reading.declared.adds_bos):
        yield _CONVERTED, partial(_convert, template=reading.chat.source if reading.chat else None)


def _convert(folder: Path, template: str | None) -> None:
    edits.convert_tokenizer(folder)
    # The old IR may have held the only copy.
    if template and not read_declared(folder).templates:
        edits.set_template(folder, template)


def _stop_ids(patient: Patient) -> list[int]:
    reading = patient.reading
    kept = [token for token in reading.stops if token not in reading.ordinary_stops and reading.stops[token]]
    marker = unheeded_marker(reading) or (None if kept else reading.eos_text)
    return [*([reading.true_id(marker)] if marker and marker in reading.tokens else []), *kept]
