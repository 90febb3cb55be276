"""`doctor` from end to end: find the model, examine it, and with --fix repair a copy and examine that."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ovbench.analysis.rows import SpeedRow
from ovbench.devices import kind_of, resolve_device
from ovbench.features.doctor.answers import Answer
from ovbench.features.doctor.causes import code_for_error, root_cause_first
from ovbench.features.doctor.examination import Examination
from ovbench.features.doctor.model import Original, inspect_model
from ovbench.features.doctor.notes import Check, Experiment, Notes
from ovbench.features.doctor.repairs import Repair, plan_repairs, tokenizer_rebuild
from ovbench.features.doctor.server import ServerExamination
from ovbench.features.doctor.source import tokenizer_files
from ovbench.inputs.prompts import prompts_from_texts
from ovbench.models.deliver import drafted, is_free, try_writing, unwritable
from ovbench.models.recipe import as_options, read_manifest
from ovbench.models.resolve import locate, materialize
from ovbench.models.source import GRAPHS, TOKENIZER_IR, Source, display_name
from ovbench.pipelines.text.checks.files import read_declared
from ovbench.pipelines.text.checks.remedies import TRUST, Commands, has_error
from ovbench.pipelines.text.findings import made_up_prompt
from ovbench.pipelines.text.prompting import question_in
from ovbench.pipelines.text.twins import sound_with_larger_weights
from ovbench.registry import GENAI_RUNTIME
from ovbench.report.results import analysis_of, read_results
from ovbench.runner.environments import runtime_for
from ovbench.schema.address import SERVER_DEVICE, is_address
from ovbench.schema.case import Case
from ovbench.schema.errors import BrokenModelError, InputError
from ovbench.schema.finding import Finding
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress
from ovbench.schema.text import listed
from ovbench.store.listing import LATEST, named_folder
from ovbench.store.reader import RUN_FILE
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

# One fault can hide the next: the tokenizer, then the template, then the stop set.
_ROUNDS = 3


@dataclass(frozen=True)
class DoctorRequest:
    model: str
    prompts: tuple[str, ...] = ()
    reference: str | None = None
    device: str | None = None
    recipe: Recipe | None = None
    trust_remote_code: bool = False
    runtime: str = GENAI_RUNTIME
    calibration: str | None = None
    """The user's text for the recipe."""
    moves_to: Path | None = None
    """Where a draft will lie once it is examined, which is what remedies have to name."""


@dataclass(frozen=True)
class Diagnosis:
    model: str
    folder: Path
    """Or the GGUF file."""
    findings: list[Finding]
    """The root cause first."""
    checks: list[Check]
    answers: Sequence[Answer]
    experiments: list[Experiment]
    repairs: list[Repair] = field(default_factory=list)

    @property
    def root_cause(self) -> Finding | None:
        """A loop is one, even where the model is sound."""
        for finding in self.findings:
            if finding.severity != "info" or finding.evidence.get("loop_period"):
                return finding
        return None

    @property
    def verdict(self) -> str:
        return self.root_cause.code if self.root_cause else "no fault found"

    @property
    def ok(self) -> bool:
        return not has_error(self.findings)

    def as_json(self) -> dict[str, object]:
        return {
            "model": self.model,
            "findings": [finding.model_dump(mode="json") for finding in self.findings],
            "checks": [check.model_dump() for check in self.checks],
            "answers": [
                {
                    "prompt": answer.probe.text,
                    "text": answer.shown,
                    "finish_reason": answer.output.finish_reason,
                    "symptom": answer.symptom,
                }
                for answer in self.answers
            ],
            "experiments": [experiment.model_dump() for experiment in self.experiments],
        }


@dataclass(frozen=True)
class Fixed:
    out: Path
    repairs: list[Repair]
    proof: Diagnosis

    @property
    def clean(self) -> bool:
        return self.proof.ok and not self.proof.repairs

    def as_json(self) -> dict[str, object]:
        repairs = [{"code": repair.code.name, "description": repair.description} for repair in self.repairs]
        return {"out": str(self.out), "repairs": repairs, "clean": self.clean, **self.proof.as_json()}


def diagnose(request: DoctorRequest, progress: Progress) -> Diagnosis:
    if is_address(request.reference or ""):
        raise InputError(
            "--reference cannot be a server.", "Give the original's Hub id, folder or GGUF file."
        )
    prompts = [prompt.turns[0] for prompt in prompts_from_texts(request.prompts)]
    if is_address(request.model):
        return _diagnose_server(request, prompts, progress)
    commands = _commands(request)
    with Worker(request.runtime) as worker:
        try:
            source = locate(request.model, trust_remote_code=request.trust_remote_code)
            device = resolve_device(request.device or "CPU", worker.call(calls.environment).devices)
            for_npu = Recipe(weights="int4-npu") if source.needs_export and kind_of(device) == "NPU" else None
            model = materialize(
                replace(source, calibration=request.calibration), request.recipe or for_npu, progress
            )
        except BrokenModelError as error:
            return _cannot_run(error, request, commands, progress)
        if model.info.has_random_weights:
            raise InputError(
                f"{request.model} has random weights, so its output is nonsense whatever else is right.",
                "Give doctor the real model.",
            )
        original, origin = _original(request, model, progress)
        # Neither an export nor a GGUF file can be exported again.
        origin = origin or (source.hub_id if source.needs_export else None)
        commands = replace(
            commands, folder=request.moves_to or model.path, format=model.info.format, origin=origin
        )
        progress.status("comparing the tokenizer and the template with their source")
        try:
            inspected = inspect_model(worker, model, original, commands)
        except BrokenModelError as error:
            return _cannot_run(error, request, commands, progress)
        examination = Examination(inspected, device, request.runtime, progress)
        examination.run(prompts)
    diagnosis = _concluded(examination.notes, commands, "the model did not run")
    repairs = plan_repairs(inspected, examination.template_results, examination.scores, diagnosis.findings)
    return replace(diagnosis, repairs=repairs)


def for_a_result(request: DoctorRequest, progress: Progress) -> DoctorRequest:
    """Where MODEL is a result: its first case that looped, with the prompts that did."""
    folder = named_folder(Path(request.model)) if request.model == LATEST else Path(request.model)
    if not os.path.isfile(folder / RUN_FILE):  # noqa: PTH113 - no error for an address or a long name
        return request
    analysed = analysis_of(read_results(folder))
    rows = [row for row in analysed.rows if row.samples and _question(row)]
    looped = [row for key in ("answer_loop_period", "loop_period") for row in rows if row[key]]
    if not looped:
        raise InputError(
            f"nothing loops in the result {folder}, conversations and long filled prompts aside.",
            "Give doctor the model itself, and the prompt with -p.",
        )
    case = looped[0].case
    prompts = {row["prompt_id"]: str(_question(row)) for row in looped if row.case == case}
    progress.note(f"{looped[0]['case']} looped on {listed(prompts)} in {folder}")
    reference = request.reference
    if not reference and (sound := sound_with_larger_weights(looped[0], rows)):
        reference = sound.case.model.source
        progress.note(f"{sound['case']} did not on {sound['prompt_id']}, so the reference is {reference}")
        if sound["model"] != looped[0]["model"]:
            progress.note("Only its shape says that it is the same model. If it is not, give --reference")
    return replace(
        request,
        reference=reference,
        model=case.model.source,
        prompts=(*request.prompts, *prompts.values()),
        device=request.device or (case.device if looped[0].runs_in_worker else None),
        recipe=request.recipe or case.model.recipe,
    )


def _question(row: SpeedRow) -> str | None:
    """None where the prompt was more than one question."""
    workload = row.workload
    if row["turn"] > 1 or workload.depth or workload.prompt.history:
        return None
    text = workload.prompt.turns[0]
    return question_in(made_up_prompt(row) or "", text) if workload.input_tokens else text


def check_out(out: Path, model: str) -> None:
    """Refuse before the examination what would be refused after it."""
    if is_address(model):
        raise InputError(
            "--fix cannot repair a model behind a server.", "Give doctor the server's model file or folder."
        )
    folder = Path(os.path.expanduser(model))  # noqa: PTH111 - no error for ~nobody
    folder = folder.parent if folder.name in GRAPHS else folder
    try:
        if not is_free(out.resolve()):
            raise InputError(f"--out {out} is not an empty folder.", "Give --out a new or empty folder.")
        if folder.is_dir() and out.resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"--out {out} is inside the model, which is never changed.", "Give one beside it."
            )
        try_writing(out.resolve())
    except OSError as error:
        raise unwritable(out, error) from error


def fix(request: DoctorRequest, diagnosis: Diagnosis, out: Path, progress: Progress) -> Fixed | None:
    """None, with nothing written, where no repair is certain."""
    if not diagnosis.repairs:
        return None
    model, done = diagnosis.folder, list[Repair]()
    # The copy as a MODEL: the folder, or the GGUF file in it.
    inside = model.name if model.is_file() else ""
    progress.status(f"copying the model to {out}")
    try:
        with drafted(model, out) as draft:
            again = replace(request, model=str(draft / inside), moves_to=out / inside, recipe=None)
            for _ in range(_ROUNDS):
                # The same repair again would do no more than the first time.
                earlier = {one.description for one in done}
                new = {one.description: one for one in diagnosis.repairs if one.description not in earlier}
                if not new:
                    break
                for repair in new.values():
                    progress.status(f"repairing {repair.code.name}")
                    repair.apply(draft)
                    done.append(repair)
                diagnosis = diagnose(again, progress)
    except OSError as error:
        raise unwritable(out, error) from error
    return Fixed(out / inside, done, diagnosis)


def _diagnose_server(request: DoctorRequest, prompts: Sequence[str], progress: Progress) -> Diagnosis:
    model = materialize(locate(request.model), None, progress)
    if request.recipe or request.device not in (None, "CPU"):
        raise InputError(
            f"{'--weights' if request.recipe else '--device'} does not reach a server.",
            "Leave it out, and start the server with that setting.",
        )
    original = Original()
    if request.reference:
        source = _locate_reference(request, to_run=False)
        original = Original.read(tokenizer_files(source, progress))
    commands = replace(_commands(request), origin=request.reference, format="server")
    with Worker(runtime_for([model.location], request.runtime)) as worker:
        worker.call(calls.open_model, Case(label="", model=model.info, device=SERVER_DEVICE), model.location)
        examination = ServerExamination(worker, original, commands, progress)
        examination.run(prompts)
    return _concluded(examination.notes, commands, "the server did not answer a chat")


def _concluded(notes: Notes, commands: Commands, why_unchecked: str) -> Diagnosis:
    findings, checks = root_cause_first(notes.findings), notes.checks(why_unchecked)
    return Diagnosis(commands.model, commands.folder, findings, checks, notes.answers, notes.experiments)


def _commands(request: DoctorRequest) -> Commands:
    options = as_options(request.recipe).split() if request.recipe else []
    options += [TRUST] if request.trust_remote_code else []
    model = str(request.moves_to or request.model)
    folder = Path(model).expanduser() if model.startswith("~/") else Path(model)
    return Commands(model, display_name(model), folder, tuple(options), request.reference)


def _locate_reference(request: DoctorRequest, *, to_run: bool) -> Source:
    return locate(str(request.reference), trust_remote_code=request.trust_remote_code, to_run=to_run)


def _original(
    request: DoctorRequest, model: LocalModel | None, progress: Progress
) -> tuple[Original, str | None]:
    """With the name of what can be exported again, where that is known."""
    if request.reference is None:
        return Original(), None
    source = _locate_reference(request, to_run=True)
    if model:
        ours, theirs = model.info.architecture, source.config.get("model_type")
        # GGUF files call Mistral's architecture llama.
        renamed = "gguf" in (model.info.format, source.format) and {ours, theirs} == {"llama", "mistral"}
        if ours and theirs and ours != theirs and not renamed:
            raise InputError(
                f"--reference {request.reference} is a {theirs} model, but {request.model} is a "
                f"{ours} model.",
                "Give the model that this one was exported from, or a sound export of it.",
            )
    original = Original.with_weights(source, progress)
    return original, request.reference if source.needs_export else original.declared.origin


def _cannot_run(
    error: BrokenModelError, request: DoctorRequest, commands: Commands, progress: Progress
) -> Diagnosis:
    code = code_for_error(error)
    folder, remedy, repairs = commands.folder, error.fix, []
    about_the_tokenizer = error.cause.startswith("the tokenizer") or any(
        name in error.cause for name in TOKENIZER_IR
    )
    if about_the_tokenizer and folder.is_dir():
        repairs = tokenizer_rebuild(folder, code, _original(request, None, progress)[0].ir_folder)
    if repairs:
        remedy = commands.fix_tokenizer(has_source=True)
    elif "ovbench export" in remedy:
        # An IR folder that is given as the reference cannot be exported.
        exportable = request.reference and _locate_reference(request, to_run=False).needs_export
        if exportable or folder.is_dir():
            commands = replace(
                commands, origin=request.reference if exportable else read_declared(folder).origin
            )
            manifest = read_manifest(folder)
            remedy = commands.export(recipe=as_options(manifest.recipe)) if manifest else commands.export()
    notes = Notes([code.finding(error.cause, remedy)])
    return replace(_concluded(notes, commands, "the model cannot be loaded"), repairs=repairs)
