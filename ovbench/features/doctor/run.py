"""Find the model or the server that `doctor` was given, have it examined, and sum that up as a diagnosis.

`Commands` builds the command lines that findings suggest. Its `origin` is what the model can be exported from
again, such as a Hub id. A recipe is the set of options for an export. A `Source` is a model that has been
located, but not yet fetched or exported.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ovbench.devices import kind_of, resolve_device
from ovbench.features.doctor.answers import Answer
from ovbench.features.doctor.causes import code_for_error, root_cause_first
from ovbench.features.doctor.examination import Examination
from ovbench.features.doctor.model import Reference, inspect_model
from ovbench.features.doctor.notes import Check, Experiment, Notes
from ovbench.features.doctor.repairs import Repair, plan_repairs, plan_tokenizer_rebuild
from ovbench.features.doctor.server import ServerExamination
from ovbench.features.doctor.source import fetch_tokenizer_files
from ovbench.inputs.prompts import prompts_from_texts
from ovbench.models.recipe import as_options, read_manifest
from ovbench.models.resolve import locate, materialize
from ovbench.models.source import TOKENIZER_IR, Source, display_name
from ovbench.pipelines.text.checks.files import read_declared
from ovbench.pipelines.text.checks.remedies import TRUST, Commands, has_error
from ovbench.registry import GENAI_RUNTIME
from ovbench.runner.environments import runtime_for
from ovbench.schema.address import SERVER_DEVICE, is_address
from ovbench.schema.case import Case
from ovbench.schema.errors import BrokenModelError, InputError
from ovbench.schema.finding import Finding
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker


@dataclass(frozen=True)
class DoctorRequest:
    """What the user asked `doctor` for. `model` and `reference` are as they were typed."""

    model: str
    prompts: tuple[str, ...] = ()
    reference: str | None = None
    device: str | None = None
    recipe: Recipe | None = None
    trust_remote_code: bool = False
    runtime: str = GENAI_RUNTIME
    """The module with which a worker runs the model."""
    calibration: str | None = None
    """The user's calibration text for the recipe."""
    moves_to: Path | None = None
    """The final path of a --fix copy that is examined under a temporary name. Messages name this path."""


@dataclass(frozen=True)
class Diagnosis:
    model: str
    path: Path
    """The model's folder, or its GGUF file."""
    findings: list[Finding]
    """The findings, with the root cause first."""
    checks: list[Check]
    answers: Sequence[Answer]
    experiments: list[Experiment]
    repairs: list[Repair] = field(default_factory=list)
    """The repairs that --fix would make."""

    @property
    def root_cause(self) -> Finding | None:
        """The first warning, error or finding about a loop. A loop counts even where the model is sound."""
        for finding in self.findings:
            if finding.severity != "info" or finding.evidence.get("loop_period"):
                return finding
        return None

    @property
    def verdict(self) -> str:
        return self.root_cause.code if self.root_cause else "no fault found"

    @property
    def ok(self) -> bool:
        """Whether no finding is an error. There may be warnings."""
        return not has_error(self.findings)

    def as_json(self) -> dict[str, object]:
        return {
            "model": self.model,
            "findings": [finding.model_dump(mode="json") for finding in self.findings],
            "checks": [check.model_dump() for check in self.checks],
            "answers": [_answer_as_json(answer) for answer in self.answers],
            "experiments": [experiment.model_dump() for experiment in self.experiments],
        }


def _answer_as_json(answer: Answer) -> dict[str, object]:
    return {
        "prompt": answer.probe.text,
        "text": answer.shown,
        "thought": answer.output.thought,
        "answer": answer.output.answer,
        "finish_reason": answer.output.finish_reason,
        "symptom": answer.symptom,
    }


def diagnose(request: DoctorRequest, progress: Progress) -> Diagnosis:
    """Examine a model or a server. A model whose files are broken gets a diagnosis, and raises no error."""
    if is_address(request.reference or ""):
        raise InputError(
            "--reference cannot be a server.", "Give the original's Hub id, folder or GGUF file."
        )
    prompts = [prompt.turns[0] for prompt in prompts_from_texts(request.prompts)]
    if is_address(request.model):
        return _diagnose_server(request, prompts, progress)
    return _diagnose_local_model(request, prompts, progress)


def _diagnose_local_model(request: DoctorRequest, prompts: Sequence[str], progress: Progress) -> Diagnosis:
    commands = _commands_for(request)
    with Worker(request.runtime) as worker:
        try:
            source = locate(request.model, trust_remote_code=request.trust_remote_code)
            # Its temporary folder is no name for a copy that --fix examines.
            if request.moves_to:
                source = replace(source, typed=commands.model)
            available_devices = worker.call(calls.environment).devices
            device = resolve_device(request.device or "CPU", available_devices)
            model = _fetch_or_export(request, source, device, progress)
        except BrokenModelError as error:
            return _diagnose_unloadable_model(error, request, commands, progress)
        if model.info.has_random_weights:
            raise InputError(
                f"{request.model} has random weights, so its output is nonsense whatever else is right.",
                "Give doctor the real model.",
            )

        reference, origin = _load_reference(request, model, progress)
        # Only a model that needed an export is its own origin. An IR folder or a GGUF file is not.
        if not origin and source.needs_export:
            origin = source.hub_id
        final_path = request.moves_to or model.path
        commands = replace(commands, folder=final_path, format=model.info.format, origin=origin)

        progress.status("comparing the tokenizer and the template with their source")
        try:
            inspected = inspect_model(worker, model, reference, commands)
        except BrokenModelError as error:
            return _diagnose_unloadable_model(error, request, commands, progress)
        examination = Examination(inspected, device, request.runtime, progress)
        examination.run(prompts)

    diagnosis = _diagnosis_from(examination.notes, commands, "the model did not run")
    repairs = plan_repairs(inspected, examination.template_results, examination.scores, diagnosis.findings)
    return replace(diagnosis, repairs=repairs)


def _fetch_or_export(request: DoctorRequest, source: Source, device: str, progress: Progress) -> LocalModel:
    recipe = request.recipe
    if not recipe and source.needs_export and kind_of(device) == "NPU":
        recipe = Recipe(weights="int4-npu")
    return materialize(replace(source, calibration=request.calibration), recipe, progress)


def _diagnose_server(request: DoctorRequest, prompts: Sequence[str], progress: Progress) -> Diagnosis:
    model = materialize(locate(request.model), None, progress)
    if request.recipe or request.device not in (None, "CPU"):
        option = "--weights" if request.recipe else "--device"
        raise InputError(
            f"{option} does not reach a server.", "Leave it out, and start the server with that setting."
        )
    reference = Reference()
    if request.reference:
        source = _locate_reference(request, to_run=False)
        reference = Reference.read(fetch_tokenizer_files(source, progress))
    commands = replace(_commands_for(request), origin=request.reference, format="server")

    with Worker(runtime_for([model.location], request.runtime)) as worker:
        case = Case(label="", model=model.info, device=SERVER_DEVICE)
        worker.call(calls.open_model, case, model.location)
        examination = ServerExamination(worker, reference, commands, progress)
        examination.run(prompts)
    return _diagnosis_from(examination.notes, commands, "the server did not answer a chat")


def _diagnose_unloadable_model(
    error: BrokenModelError, request: DoctorRequest, commands: Commands, progress: Progress
) -> Diagnosis:
    """Make a diagnosis whose only finding is this error, with a repair if the tokenizer is what is broken."""
    code = code_for_error(error)
    repairs = []
    if _is_about_the_tokenizer(error) and commands.folder.is_dir():
        reference, _ = _load_reference(request, None, progress)
        repairs = plan_tokenizer_rebuild(commands.folder, code, reference.ir_folder)

    if repairs:
        remedy = commands.fix_tokenizer(has_source=True)
    elif "ovbench export" in error.fix:
        remedy = _export_remedy(request, commands) or error.fix
    else:
        remedy = error.fix
    # These two differ only for a copy that --fix examines under a temporary name.
    message = error.cause.replace(request.model, commands.model)
    notes = Notes(findings=[code.finding(message, remedy)])
    diagnosis = _diagnosis_from(notes, commands, "the model cannot be loaded")
    return replace(diagnosis, repairs=repairs)


def _is_about_the_tokenizer(error: BrokenModelError) -> bool:
    names_a_tokenizer_file = any(name in error.cause for name in TOKENIZER_IR)
    return names_a_tokenizer_file or error.cause.startswith("the tokenizer")


def _export_remedy(request: DoctorRequest, commands: Commands) -> str | None:
    """Spell out the command that exports this very model again, with its own recipe if that is known.

    Return None if there is neither a folder to read that from, nor a reference that can be exported.
    """
    folder = commands.folder
    # An IR folder that is given as the reference cannot be exported.
    if request.reference and _locate_reference(request, to_run=False).needs_export:
        commands = replace(commands, origin=request.reference)
    elif folder.is_dir():
        commands = replace(commands, origin=read_declared(folder).origin)
    else:
        return None
    if manifest := read_manifest(folder):
        return commands.export(recipe=as_options(manifest.recipe))
    return commands.export()


def _diagnosis_from(notes: Notes, commands: Commands, why_not_reached: str) -> Diagnosis:
    """Sum up an examination. Each check that it did not come to gets the detail `why_not_reached`."""
    return Diagnosis(
        model=commands.model,
        path=commands.folder,
        findings=root_cause_first(notes.findings),
        checks=notes.checks(why_not_reached),
        answers=notes.answers,
        experiments=notes.experiments,
    )


def _commands_for(request: DoctorRequest) -> Commands:
    """Make the `Commands` from the request alone, before the model has been found."""
    options = []
    if request.recipe:
        options += as_options(request.recipe).split()
    if request.trust_remote_code:
        options.append(TRUST)
    model = str(request.moves_to or request.model)
    folder = Path(model)
    if model.startswith("~/"):
        folder = folder.expanduser()
    return Commands(model, display_name(model), folder, tuple(options), request.reference)


def _locate_reference(request: DoctorRequest, *, to_run: bool) -> Source:
    return locate(str(request.reference), trust_remote_code=request.trust_remote_code, to_run=to_run)


def _load_reference(
    request: DoctorRequest, model: LocalModel | None, progress: Progress
) -> tuple[Reference, str | None]:
    """Return the reference with its weights, and the origin to export from, which is None if unknown.

    Without --reference, the reference is empty. `model` is None where the model itself does not load.
    """
    if request.reference is None:
        return Reference(), None
    source = _locate_reference(request, to_run=True)
    if model:
        _require_same_architecture(request, model, source)
    reference = Reference.with_weights(source, progress)
    origin = request.reference if source.needs_export else reference.declared.origin
    return reference, origin


def _require_same_architecture(request: DoctorRequest, model: LocalModel, reference: Source) -> None:
    """Refuse a reference that is known to have another architecture than the model."""
    architecture = model.info.architecture
    reference_architecture = reference.config.get("model_type")
    if not architecture or not reference_architecture or architecture == reference_architecture:
        return
    # GGUF files call Mistral's architecture llama.
    has_gguf = "gguf" in (model.info.format, reference.format)
    if has_gguf and {architecture, reference_architecture} == {"llama", "mistral"}:
        return
    raise InputError(
        f"--reference {request.reference} is a {reference_architecture} model, but {request.model} is a "
        f"{architecture} model.",
        "Give the model that this one was exported from, or a sound export of it.",
    )
