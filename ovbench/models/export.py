"""From a Hugging Face model to a verified IR folder in the cache."""

import subprocess
from importlib import metadata
from pathlib import Path

from ovbench.host.children import KILLED, Messages, end_child, start_child
from ovbench.host.machine import install_hint
from ovbench.models import cache
from ovbench.models import config as configs
from ovbench.models.disk import (
    MOVE_CACHE,
    Need,
    cache_root,
    free_bytes,
    hash_files,
    is_disk_full,
    require_space,
)
from ovbench.models.inspect import check_ir, inspect_ir, weight_format
from ovbench.models.recipe import (
    Event,
    Job,
    Manifest,
    group_does_not_divide,
    is_compressed,
    read_manifest,
    stored_as,
    with_defaults,
    write_manifest,
)
from ovbench.models.source import Source, weight_files
from ovbench.schema.base import content_id
from ovbench.schema.errors import BrokenModelError, InputError, OvbenchError
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress

# Above this, loading the exporter twice costs less than a download that turns out to be useless.
CHECK_FIRST_BYTES = 10**9
_BYTES_PER_WEIGHT = {"fp32": 4.0, "fp16": 2.0, "int8": 1.0, "int4": 1.0}
_TOKENIZER_BYTES = 50 * 10**6
CHILD_MODULE = "ovbench.models.export_child"
_PACKAGES = ("optimum-intel", "optimum", "transformers", "torch", "nncf", "openvino", "openvino-tokenizers")
# Raise this when a change to export_child alters what an export holds.
_PROCEDURE = 1
_AS_GOOD_AS_FULL_BYTES = 1 << 20


def exported(source: Source, recipe: Recipe, progress: Progress) -> LocalModel:
    """The cached export, made first if there is none."""
    recipe = with_defaults(recipe)
    width = configs.hidden_size(source.config)
    if width and recipe.group_size and width % recipe.group_size:
        raise group_does_not_divide(source.typed, recipe.group_size, width)
    progress.status(f"checking {source.name}")
    request, exporter_id = request_id(source, recipe), installed_exporter()
    if model := _cached(source, request, exporter_id, progress):
        cache.remove_abandoned()
        return model
    if exporter_id is None:
        raise InputError(
            f"{source.typed} has to be exported to OpenVINO IR, and the exporter is not installed.",
            f"{install_hint('export')}\nOr give an IR folder, which needs none.",
        )
    folder = cache.entry_folder(source.name, recipe.weights, request, exporter_id)
    with cache.reserve(folder, progress) as staging:
        # Another command may have made it while this one waited.
        if model := _cached(source, request, exporter_id, progress):
            return model
        if folder.exists():
            progress.note(f"the cached export of {source.name} is damaged; exporting it again")
        try:
            cache.publish(_make(source, recipe, request, staging, cache.log_path(folder), progress), folder)
        except OSError as error:
            if is_disk_full(error):
                raise disk_filled_up(source.typed) from error
            cause = f"the export of {source.typed} could not be stored: {error}."
            raise OvbenchError(cause, "Check that folder, or set OVBENCH_CACHE to another.") from error
        return _open(folder, source, progress)


def request_id(source: Source, recipe: Recipe) -> str:
    """The same for requests that give the same export, the exporter's version aside."""
    try:
        content = hash_files(source.folder, source.files) if source.folder else source.revision
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename}: {error.strerror}.", "Check its permissions."
        ) from error
    runs_own_code = source.trust_remote_code and bool(source.config.get("auto_map"))
    return content_id(source.origin, content, with_defaults(recipe), runs_own_code)


def _cached(source: Source, request: str, exporter_id: str | None, progress: Progress) -> LocalModel | None:
    for folder in cache.find(request, exporter_id):
        try:
            return _open(folder, source, progress)
        except InputError:
            continue
    return None


def _open(folder: Path, source: Source, progress: Progress) -> LocalModel:
    manifest = read_manifest(folder)
    if manifest is None:
        raise BrokenModelError(f"{folder} does not say how it was made.")
    info = inspect_ir(folder, source.typed)
    for note in manifest.notes:
        progress.note(f"{source.name}: {note}")
    return LocalModel(folder, info)


def _make(source: Source, recipe: Recipe, request: str, staging: Path, log: Path, progress: Progress) -> Path:
    room = Need("the export", cache_root(), _working_bytes(source, recipe), MOVE_CACHE)
    if source.folder:
        require_space(room)
        job = _job(source, source.folder, recipe, staging)
    else:
        job = _job(source, _download(source, recipe, staging, log, room, progress), recipe, staging)
    applied, notes = run_job(job, source.name, log, progress)
    if fault := _fault(job):
        raise failure(job, log, "checking its files", Event(kind="failed", text=fault))
    if source.folder and request_id(source, recipe) != request:
        raise OvbenchError(f"{source.typed} changed during its export.", "Run the command again.")
    manifest = Manifest(
        name=source.name,
        hub_id=source.hub_id,
        revision=source.revision,
        origin=source.origin,
        request=request,
        recipe=applied,
        notes=notes,
    )
    write_manifest(job.output, manifest)
    return job.output


def _job(source: Source, folder: Path, recipe: Recipe, staging: Path) -> Job:
    trust = source.trust_remote_code
    return Job(typed=source.typed, source=folder, staging=staging, recipe=recipe, trust_remote_code=trust)


def _download(
    source: Source, recipe: Recipe, staging: Path, log: Path, room: Need, progress: Progress
) -> Path:
    from ovbench.models import hub

    need = hub.download_need(source)
    require_space(need, room)
    if need.size_bytes > CHECK_FIRST_BYTES and not source.offline_reason:
        folder = hub.download(source, source.files.keys() - weight_files(source.files), progress)
        check = _job(source, folder, recipe, staging).model_copy(update={"check_only": True})
        run_job(check, source.name, log, progress)
    return hub.download(source, source.files, progress)


def _working_bytes(source: Source, recipe: Recipe) -> int:
    """An upper estimate. A compressed model is made from an uncompressed IR that lies beside it."""
    stored = sum(source.files[name] for name in weight_files(source.files))
    weights = stored / (2 if configs.is_16_bit(source.config) else 4)
    result = weights * _BYTES_PER_WEIGHT[stored_as(recipe)]
    return int(1.05 * (result + (stored if is_compressed(recipe) else 0))) + _TOKENIZER_BYTES


def _fault(job: Job) -> str | None:
    try:
        model, _ = check_ir(job.output, "the result")
    except InputError as error:
        return error.cause
    found = weight_format(model)
    # Under a ratio below 1, most weights can rightly be int8.
    mixed = found == "int8" and job.recipe.ratio not in (None, 1)
    if found != stored_as(job.recipe) and not mixed:
        return f"its weights came out as {found}, not {stored_as(job.recipe)}."
    return None


def installed_exporter() -> str | None:
    """Changes with every package that shapes an export. None without the `export` extra."""
    try:
        return content_id(_PROCEDURE, [metadata.version(package) for package in _PACKAGES])[:6]
    except metadata.PackageNotFoundError:
        return None


def run_job(job: Job, name: str, log: Path, progress: Progress) -> tuple[Recipe, tuple[str, ...]]:
    """The recipe as it was applied, and notes on the choices in it."""
    # Temporary files go where the room was checked, and where they are cleaned up after a kill.
    temporary = job.staging / "tmp"
    temporary.mkdir(exist_ok=True)
    environment = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary)) | {"PYTHONUNBUFFERED": "1"}
    if not job.trust_remote_code:
        # Everything is on disk by now. Only remote code can refer to a further repository.
        environment["HF_HUB_OFFLINE"] = "1"
    with log.open("wb") as output:
        arguments = [job.model_dump_json()]
        child = start_child(
            CHILD_MODULE, arguments, stdout=subprocess.PIPE, stderr=output, environment=environment
        )
    notes, stage = [], "starting"
    try:
        messages = Messages(child)
        while line := messages.next():
            event = Event.model_validate_json(line)
            if event.kind == "stage":
                stage = event.text
                progress.status(f"exporting {name}: {stage}")
            elif event.kind == "note":
                notes.append(event.text)
            elif event.kind == "done" and event.recipe:
                return event.recipe, tuple(notes)
            else:
                raise failure(job, log, stage, event)
        raise failure(job, log, stage, _death(child.wait()))
    finally:
        end_child(child)


def failure(job: Job, log: Path, stage: str, event: Event) -> OvbenchError:
    # A full disk shows up as all sorts of errors, and as files that are silently cut short.
    if event.kind == "disk-full" or free_bytes(job.staging) < _AS_GOOD_AS_FULL_BYTES:
        return disk_filled_up(job.typed)
    if event.kind == "refused":
        return InputError(event.text, event.fix)
    return OvbenchError(
        f"the export of {job.typed} failed while {stage}: {event.text}",
        f"{event.fix} The exporter's output is in {log}".lstrip(),
    )


def disk_filled_up(typed: str) -> InputError:
    return InputError(f"the disk of {cache_root()} filled up during the export of {typed}.", MOVE_CACHE)


def _death(status: int) -> Event:
    if status == KILLED:
        fix = "That is how the system ends a process when memory runs out: export on a machine with more."
        return Event(kind="failed", text="the exporter was killed.", fix=fix)
    return Event(kind="failed", text=f"the exporter ended with status {status}.")
