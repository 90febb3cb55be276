"""From a Hugging Face model to a verified IR folder in the cache."""

from pathlib import Path

from ovbench.host.extras import install_hint
from ovbench.models import cache, exporter
from ovbench.models import config as configs
from ovbench.models.disk import MOVE_CACHE, Need, cache_root, hash_files, is_disk_full, require_space
from ovbench.models.export_job import Event, Job
from ovbench.models.inspect import check_ir, inspect_ir, weight_format
from ovbench.models.manifest import Manifest, read_manifest, write_manifest
from ovbench.models.recipe import group_does_not_divide, is_compressed, stored_as, with_defaults
from ovbench.models.source import Source, weight_files
from ovbench.schema.base import content_id
from ovbench.schema.errors import BrokenModelError, InputError, OvbenchError
from ovbench.schema.model import LocalModel, Recipe
from ovbench.schema.progress import Progress

# Above this, loading the exporter twice costs less than a download that turns out to be useless.
CHECK_FIRST_BYTES = 10**9
_BYTES_PER_WEIGHT = {"fp32": 4.0, "fp16": 2.0, "int8": 1.0, "int4": 1.0}
_TOKENIZER_BYTES = 50 * 10**6


def exported(source: Source, recipe: Recipe, progress: Progress) -> LocalModel:
    """The cached export, made first if there is none."""
    recipe = with_defaults(recipe)
    width = configs.hidden_size(source.config)
    if width and recipe.group_size and width % recipe.group_size:
        raise group_does_not_divide(source.typed, recipe.group_size, width)
    progress.status(f"checking {source.name}")
    request, exporter_id = request_id(source, recipe), exporter.exporter_id()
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
                raise exporter.disk_filled_up(source.typed) from error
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
    applied, notes = exporter.run_job(job, source.name, log, progress)
    if fault := _fault(job):
        raise exporter.failure(job, log, "checking its files", Event(kind="failed", text=fault))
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
        exporter.run_job(check, source.name, log, progress)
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
