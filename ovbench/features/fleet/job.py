"""What a host of a fleet is sent: the plan, with all that the coordinator read from the user's files.

The coordinator is the command that runs the sweep, and `packing.py` makes the job there. Large files travel
apart from it, as bundles, and each host uses its own copies of them.
"""

import dataclasses
from pathlib import Path

from pydantic import ConfigDict, Field

from ovbench.features.fleet.received import Bundle
from ovbench.models.adapter import locate_adapter
from ovbench.models.source import Source
from ovbench.runner.locate import Located
from ovbench.runner.resume import MAY_CHANGE
from ovbench.runner.run import RunRequest
from ovbench.schema.base import Frozen, content_id
from ovbench.schema.case import Workload
from ovbench.schema.options import OPTIONS
from ovbench.schema.plan import Plan, split_label
from ovbench.schema.progress import Progress
from ovbench.schema.record import Stored

# The options that name files whose content is sent. --python names an environment on each host instead.
_SENT_FILES = {key for key, option in OPTIONS.items() if option.is_path} - {"python"}
# The plan's fields that `Job.request` leaves out: those that a resumed run may change, and those that are
# compared by their content or with the stored schedule.
_NOT_THE_REQUEST = {*MAY_CHANGE, *_SENT_FILES, "prompt", "repeats"}


class Upload(Frozen):
    """Files of the coordinator that every host needs a copy of."""

    title: str
    """The upload's name in messages."""
    bundle: Bundle
    origin: Path = Field(default=Path(), exclude=True)
    """The coordinator's folder, which hosts are not told."""
    name: str = ""
    """The name of the file that is meant, or "" if that is the whole folder."""

    @property
    def path(self) -> Path:
        """Return where this host has its copy."""
        return self.bundle.folder / self.name


class Job(Frozen):
    """A task for one host. Models and adapters stand under the names that were typed."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    plan: Plan
    workloads: tuple[Workload, ...]
    media: tuple[bytes, ...] = ()
    """The workloads' pictures and recordings, without their names."""
    runtime: str
    sources: dict[str, Source]
    """Where each model comes from. One on the Hub has its commit, so that every host fetches the same."""
    models: dict[str, Upload]
    """The files of those models that lie on the coordinator."""
    adapters: dict[str, Upload]
    quality_files: dict[str, Upload]
    """The data that quality is scored on, by the field of the plan that names it."""
    shared_by: tuple[str, ...]
    """The axes of --share, by whose values the cases are divided into shares."""

    host_name: str = ""
    share: str | None = None
    """The name of the share to measure. None asks only what the host is, and what it could measure."""
    earlier: Stored | None = None
    """What this host has measured of the share before."""

    @property
    def uploads(self) -> list[Upload]:
        return [*self.models.values(), *self.adapters.values(), *self.quality_files.values()]

    @property
    def request(self) -> str:
        """Return a hash of what is asked, which a resumed sweep has to match.

        It is the same for the same settings, labels and content, wherever the files lie.
        """
        settings = self.plan.model_dump(mode="json", exclude=_NOT_THE_REQUEST, exclude_defaults=True)
        labels = [label for label, _ in map(split_label, self.plan.models)]
        sources = [_identity(source) for source in self.sources.values()]
        bundle_ids = [upload.bundle.id for upload in self.uploads]
        other_axes = [len(self.plan.draft_model), len(self.plan.lora), self.shared_by]
        return content_id(settings, labels, sources, bundle_ids, other_axes)

    def run_request(self, progress: Progress) -> RunRequest:
        """Make the request for a run on this host, with its own copies of the files that are scored."""
        copies = {key: str(upload.path) for key, upload in self.quality_files.items()}
        plan = self.plan.model_copy(update=copies)
        return RunRequest(plan, progress=progress, runtime=self.runtime)

    def located(self) -> Located:
        """Return the models and adapters that the coordinator found, at the paths of this host's copies.

        The host must have received every bundle.
        """
        sources = dict(self.sources)
        for typed, upload in self.models.items():
            sources[typed] = dataclasses.replace(sources[typed], folder=upload.path)
        adapters = {}
        for typed, upload in self.adapters.items():
            adapter, file = locate_adapter(str(upload.path), self.plan.lora_alpha)
            # An adapter may be named after its folder, which the copy is not.
            adapter = adapter.model_copy(update={"source": typed, "name": upload.title})
            adapters[typed] = (adapter, file)
        return Located(self.workloads, sources, adapters)


def _identity(source: Source) -> tuple[object, ...]:
    """Return a model's name, revision and any calibration text. Its files are compared as a bundle."""
    if source.calibration:
        return source.name, source.revision, source.calibration
    return source.name, source.revision
