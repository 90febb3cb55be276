"""Drive the exporter's process, from a Hugging Face model to a verified OpenVINO IR folder in the cache.

The child process gets a `Job`, and answers with `Event`s. It works in a staging folder, from which the result
is moved into the cache. A recipe says how the weights are stored. A request is the hash of a model and a
recipe, by which the cache finds an export. An overlay is another release of transformers, for a model that
the installed release cannot export.
"""

import shutil
import subprocess
from pathlib import Path
from typing import Literal

from ovbench.host.children import KILLED, Messages, end_child, start_child
from ovbench.host.extras import install_on_demand, is_installed_on_demand
from ovbench.host.files import HeldError, rename, write_atomically
from ovbench.host.installer import install_hint
from ovbench.models import cache, overlay
from ovbench.models import config as configs
from ovbench.models.disk import MOVE_CACHE, Need, cache_root, free_bytes, is_disk_full, require_space
from ovbench.models.export_size import export_size
from ovbench.models.inspect import weight_format
from ovbench.models.ir_checks import check_ir
from ovbench.models.layers import expert_parameters
from ovbench.models.recipe import (
    MANIFEST,
    PRESET,
    Manifest,
    calibration_text,
    has_quantized_weights,
    needs_calibration,
    stored_as,
    with_defaults,
)
from ovbench.models.source import Source, display_name, weight_files
from ovbench.schema.base import Frozen
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.model import LANGUAGE_KINDS, Head, Kind, LocalModel, Recipe
from ovbench.schema.progress import Progress

# Before a download of more bytes than this, the exporter is run once just to check the model. Starting it
# twice then costs less than a download that turns out to be useless.
CHECK_FIRST_BYTES = 10**9
_TOKENIZER_BYTES = 50 * 10**6
_SPACE_MARGIN = 1.05
CHILD_MODULE = "ovbench.models.exporter.child"
_OUT_OF_MEMORY = "That is how the system ends a process when memory runs out: export on a machine with more."
_AS_GOOD_AS_FULL_BYTES = 1 << 20


class Job(Frozen):
    """What the exporter's process is asked to do."""

    typed: str
    """The model as the user named it, for messages."""
    names: tuple[str, ...]
    """The names under which optimum-intel may list settings for the model."""
    source: Path
    """The folder of the Hugging Face model."""
    staging: Path
    """The folder to work in."""
    recipe: Recipe
    trust_remote_code: bool
    kind: Kind = "text"
    head: Head | None = None
    """The kind of draft head that the model is, if it is one."""
    check_only: bool = False
    """Whether to stop once the architecture and the tokenizer are found supported, which needs no weights."""
    overlay: str | None = None
    """The release of transformers that stands in for the installed one."""

    @property
    def calibration_file(self) -> Path:
        return self.staging / "calibration.txt"

    @property
    def output(self) -> Path:
        return self.staging / "model"


class Event(Frozen):
    """A message from the exporter's process. After any kind but "stage" and "note", the process is done."""

    kind: Literal["stage", "note", "needs-transformers", "refused", "disk-full", "failed", "done"]
    text: str = ""
    """The stage, the note, the release of transformers that is needed, or the cause of the failure."""
    fix: str = ""
    done: int = 0
    """How many of a stage's `total` steps are done."""
    total: float | None = None
    recipe: Recipe | None = None
    """The recipe as it was applied, in an event of the kind "done"."""


def check_export(source: Source, recipe: Recipe) -> None:
    """Refuse an export that is sure to fail. This needs neither the weights nor the exporter's process."""
    recipe = with_defaults(recipe)
    _check_recipe(source, recipe)
    if not is_installed_on_demand("export"):
        _require_exporter(source)
    _require_room(source, recipe)


def _check_recipe(source: Source, recipe: Recipe) -> None:
    """Refuse a recipe that does not suit the model."""
    if needs_calibration(recipe) and source.kind not in LANGUAGE_KINDS:
        cause = f"--compression {recipe.compression} fits only a language model to a text."
        raise InputError(cause, "Leave it out.")
    if source.head and recipe.compression:
        raise InputError(
            f"--compression {recipe.compression} is for a whole model, not a draft head.", "Leave it out."
        )
    width = configs.hidden_size(source.config)
    if width and recipe.group_size and width % recipe.group_size:
        raise group_does_not_divide(source.typed, recipe.group_size, width)


def _require_exporter(source: Source) -> None:
    if cache.installed_exporter() is None:
        raise InputError(
            f"{source.typed} has to be exported to OpenVINO IR, and the exporter is not installed.",
            f"{install_hint('export')}\nOr give an IR folder, which needs none.",
        )


def _require_room(source: Source, recipe: Recipe) -> None:
    """Refuse an export for which the disk has too little room, counting its download too."""
    room = Need("the export", cache_root(), working_bytes(source, recipe), MOVE_CACHE)
    if source.folder:
        require_space(room)
    else:
        from ovbench.models import hub

        require_space(hub.download_need(source), room)


def export(source: Source, recipe: Recipe, request: str, progress: Progress) -> LocalModel:
    """Export a model into the cache, which had nothing for this request, and open the result."""
    recipe = with_defaults(recipe)
    _check_recipe(source, recipe)
    install_on_demand("export")
    _require_exporter(source)
    exporter_id = str(cache.installed_exporter())
    folder = cache.entry_folder(source.name, recipe.weights, request, exporter_id)
    with cache.reserve(folder, progress) as staging:
        # Another command may have made it while this one waited.
        if model := cache.find_export(source, request, progress):
            return model
        if folder.exists():
            progress.note(f"the cached export of {source.name} is damaged; exporting it again")
        _require_room(source, recipe)
        try:
            staging.mkdir()
            result = _make(source, recipe, request, staging, cache.log_path(folder), progress)
            if folder.exists():
                rename(folder, staging / "replaced")
            _move_in(result, folder)
        except OSError as error:
            if is_disk_full(error):
                raise _disk_filled_up(source.typed) from error
            cause = f"the export of {source.typed} could not be stored: {error}."
            raise OvbenchError(cause, "Check that folder, or set OVBENCH_CACHE to another.") from error
        return cache.open_export(folder, source, progress)


def _move_in(result: Path, folder: Path) -> None:
    """Rename a finished export to its folder in the cache, or copy it if another program holds it open."""
    try:
        rename(result, folder)
    except HeldError:
        # A virus scanner can take minutes over large weights. A folder counts only once it has its manifest.
        shutil.copytree(result, folder, ignore=shutil.ignore_patterns(MANIFEST))
        write_atomically(folder / MANIFEST, (result / MANIFEST).read_bytes())


def group_does_not_divide(typed: str, group_size: int, width: int | None = None) -> InputError:
    """Make the error for a --group-size that does not divide a layer, whose `width` may be unknown."""
    layers = f"a layer that is {width:,} wide" if width else "every layer"
    return InputError(
        f"--group-size {group_size} does not divide {layers} in {typed}.",
        "Drop --group-size to have one chosen that does, or give -1 for one scale per output channel.",
    )


def _make(source: Source, recipe: Recipe, request: str, staging: Path, log: Path, progress: Progress) -> Path:
    """Download, export and verify a model. Return its folder inside `staging`, with the manifest written."""
    job = Job(
        typed=source.typed,
        names=_lookup_names(source),
        source=source.folder or Path(),
        staging=staging,
        recipe=recipe,
        trust_remote_code=source.trust_remote_code,
        kind=source.kind,
        head=source.head,
    )
    if needs_calibration(recipe):
        job.calibration_file.write_text(calibration_text(recipe, source.calibration), encoding="utf-8")
    notes: list[str] = []
    if not source.folder:
        from ovbench.models import hub

        if hub.download_need(source).size_bytes > CHECK_FIRST_BYTES and not source.offline_reason:
            small_files = source.files.keys() - weight_files(source.files)
            folder = hub.download(source, small_files, progress)
            job = job.model_copy(update={"source": folder, "check_only": True})
            job = _run_job(job, source.name, notes, log, progress)
        folder = hub.download(source, source.files, progress)
        job = job.model_copy(update={"source": folder, "check_only": False})

    finished_job = _run_job(job, source.name, notes, log, progress)
    if fault := _output_fault(finished_job):
        raise _failure_error(job, log, "checking its files", Event(kind="failed", text=fault))
    if source.folder and cache.request_id(source, recipe) != request:
        raise OvbenchError(f"{source.typed} changed during its export.", "Run the command again.")

    overlay_packages = overlay.pins(finished_job.overlay) if finished_job.overlay else ()
    manifest = Manifest(
        name=source.name,
        hub_id=source.hub_id,
        revision=source.revision,
        origin=source.origin,
        request=request,
        recipe=finished_job.recipe,
        overlay=overlay_packages,
        notes=tuple(notes),
    )
    (job.output / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return job.output


def _lookup_names(source: Source) -> tuple[str, ...]:
    """Return the names by which optimum-intel's settings for this model are looked up.

    They are the Hub id, or a folder's name and the id in its config. The request's hash depends on all of
    these, so a cached export never has the settings for another name.
    """
    if source.cut_from:
        return _lookup_names(source.cut_from)
    if not source.folder:
        return (str(source.hub_id),)
    name = display_name(str(source.folder.resolve()))
    saved_from = source.config.get("_name_or_path")
    return (name, saved_from) if isinstance(saved_from, str) else (name,)


def working_bytes(source: Source, recipe: Recipe) -> int:
    """Return an upper estimate of the disk space that an export takes while it runs."""
    result_bytes = export_size(source, recipe).size_bytes
    temporary_bytes = 0
    if has_quantized_weights(recipe):
        # The result is made from an uncompressed IR, and both are on the disk at once.
        temporary_bytes += source.weight_bytes
        # That IR has the experts in f32, which is two bytes more than a checkpoint has.
        temporary_bytes += 2 * expert_parameters(source.config)
    if recipe.random_weights:
        # Random weights are first written as a Hugging Face checkpoint.
        temporary_bytes += source.weight_bytes
    return int(_SPACE_MARGIN * (result_bytes + temporary_bytes)) + _TOKENIZER_BYTES


def _output_fault(job: Job) -> str | None:
    """Say what is wrong with the files that a job made, or return None if they are sound."""
    try:
        model, _ = check_ir(job.output, "the result")
    except InputError as error:
        return error.cause
    recipe = job.recipe
    if recipe.compression == PRESET:
        # A preset chooses the formats by itself.
        return None
    actual_format = weight_format(model)
    if actual_format == stored_as(recipe):
        return None
    # With a ratio below 1, or with layers that were protected from int4, most weights can rightly be int8.
    if actual_format == "int8" and (recipe.ratio not in (None, 1) or recipe.protected):
        return None
    return f"its weights came out as {actual_format}, not {stored_as(recipe)}."


def _run_job(job: Job, name: str, notes: list[str], log: Path, progress: Progress) -> Job:
    """Run a job, and run it again with another release of transformers if the child asks for one.

    Return the job as it was done, with that release and the applied recipe. Its notes are added to `notes`.
    """
    event = _run_child(job, name, notes, log, progress)
    if event.kind == "needs-transformers":
        notes.append(f"exported with transformers {event.text}, which its family needs")
        job = job.model_copy(update={"overlay": event.text})
        event = _run_child(job, name, notes, log, progress)
    return job.model_copy(update={"recipe": event.recipe})


def _run_child(job: Job, name: str, notes: list[str], log: Path, progress: Progress) -> Event:
    """Run the exporter once, and return its "done" or "needs-transformers" event. Raise for any other end."""
    environment = _child_environment(job, progress)
    with log.open("wb") as output:
        arguments = [job.model_dump_json()]
        child = start_child(
            CHILD_MODULE, arguments, stdout=subprocess.PIPE, stderr=output, environment=environment
        )
    stage = "starting"
    try:
        messages = Messages(child)
        while line := messages.next():
            event = Event.model_validate_json(line)
            if event.kind == "stage":
                stage = event.text
                progress.status(f"exporting {name}: {stage}", event.done, event.total)
            elif event.kind == "note":
                notes.append(event.text)
            elif event.kind in ("done", "needs-transformers"):
                return event
            else:
                raise _failure_error(job, log, stage, event)
        # The child ended without a last event.
        status = child.wait()
        if status == KILLED:
            event = Event(kind="failed", text="the exporter was killed.", fix=_OUT_OF_MEMORY)
        else:
            event = Event(kind="failed", text=f"the exporter ended with status {status}.")
        raise _failure_error(job, log, stage, event)
    finally:
        end_child(child)


def _child_environment(job: Job, progress: Progress) -> dict[str, str]:
    """Make the child's temporary folder, install its overlay, and return its environment variables."""
    # Temporary files go where the room was checked, and where they are cleaned up after a kill.
    temporary = job.staging / "tmp"
    temporary.mkdir(exist_ok=True)
    environment = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary))
    environment["PYTHONUNBUFFERED"] = "1"
    if job.overlay:
        overlay_folder = overlay.install(job.overlay, job.typed, progress)
        environment |= overlay.first_on_path(overlay_folder)
    if job.recipe.compression == PRESET:
        # A preset may download a dataset. This keeps that download from being reported to the Hub's counter.
        environment["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    elif not job.trust_remote_code:
        # Everything is on disk by now. Only remote code can refer to a further repository.
        environment["HF_HUB_OFFLINE"] = "1"
    return environment


def _failure_error(job: Job, log: Path, stage: str, event: Event) -> OvbenchError:
    """Make the user's error for an export that failed in `stage`, as `event` reports it."""
    # A full disk shows up as all sorts of errors, and as files that are silently cut short.
    if event.kind == "disk-full" or free_bytes(job.staging) < _AS_GOOD_AS_FULL_BYTES:
        return _disk_filled_up(job.typed)
    if event.kind == "refused":
        return InputError(event.text, event.fix)
    return OvbenchError(
        f"the export of {job.typed} failed while {stage}: {event.text}",
        f"{event.fix} The exporter's output is in {log}".lstrip(),
    )


def _disk_filled_up(typed: str) -> InputError:
    return InputError(f"the disk of {cache_root()} filled up during the export of {typed}.", MOVE_CACHE)
