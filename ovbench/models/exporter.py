"""Run the exporting process, and turn whatever becomes of it into a result or one message."""

import subprocess
from importlib import metadata
from pathlib import Path

from ovbench.host.children import KILLED, Messages, end_child, start_child
from ovbench.models.disk import MOVE_CACHE, cache_root, free_bytes
from ovbench.models.export_job import Event, Job
from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.model import Recipe
from ovbench.schema.progress import Progress

CHILD_MODULE = "ovbench.models.export_child"
_PACKAGES = ("optimum-intel", "optimum", "transformers", "torch", "nncf", "openvino", "openvino-tokenizers")
# Raise this when a change to export_child alters what an export holds.
_PROCEDURE = 1
_AS_GOOD_AS_FULL_BYTES = 1 << 20


def exporter_id() -> str | None:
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
