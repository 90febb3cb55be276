"""What a host is sent: the plan, with all that the coordinator read from the user's files."""

import dataclasses
import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from pydantic import ConfigDict, Field

from ovbench import registry
from ovbench.analysis.differences import differing
from ovbench.features.fleet.received import Bundle
from ovbench.inputs.media import media_bytes
from ovbench.models.adapter import PEFT_CONFIG, locate_adapter
from ovbench.models.resolve import locate_for
from ovbench.models.source import GRAPHS, Source
from ovbench.runner.locate import Located, locate_inputs
from ovbench.runner.resume import MAY_CHANGE
from ovbench.runner.run import RunRequest
from ovbench.runner.schedule import ROUNDS_FOR_SEVERAL_CASES, budget_s
from ovbench.schema.address import is_address
from ovbench.schema.axes import Traits, case_traits
from ovbench.schema.base import Frozen, content_id
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo
from ovbench.schema.options import OPTIONS
from ovbench.schema.plan import NONE, Plan, nearest_key, split_label
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.text import excerpt
from ovbench.schema.version import __version__

# Hosts are sent what every path holds, except for an environment, which each has for itself.
_SENT_FILES = {key for key, option in OPTIONS.items() if option.is_path} - {"python"}
# What a resumed run may change, and what is compared by its content or with the stored schedule.
_NOT_THE_REQUEST = {*MAY_CHANGE, *_SENT_FILES, "prompt", "repeats"}
EVERYTHING = ""


class Upload(Frozen):
    """Files of the coordinator that every host needs a copy of."""

    title: str
    bundle: Bundle
    origin: Path = Field(default=Path(), exclude=True)
    """The coordinator's folder, which hosts are not told."""
    name: str = ""
    """Of the file that is meant, where that is not the whole folder."""

    @property
    def path(self) -> Path:
        return self.bundle.folder / self.name


class Job(Frozen):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    plan: Plan
    workloads: tuple[Workload, ...]
    media: tuple[bytes, ...] = ()
    """The workloads' pictures and recordings, without their names."""
    runtime: str
    sources: dict[str, Source]
    """One on the Hub has its commit, so that every host fetches the same."""
    models: dict[str, Upload]
    adapters: dict[str, Upload]
    quality_files: dict[str, Upload]
    """By the plan's field."""
    shared_by: tuple[str, ...]

    host_name: str = ""
    share: str | None = None
    """What to measure. None asks only what there is to measure."""
    earlier: Stored | None = None

    @property
    def uploads(self) -> list[Upload]:
        return [*self.models.values(), *self.adapters.values(), *self.quality_files.values()]

    @property
    def request(self) -> str:
        """The same for the same settings, labels and content, wherever the files lie."""
        return content_id(
            self.plan.model_dump(mode="json", exclude=_NOT_THE_REQUEST, exclude_defaults=True),
            [split_label(model)[0] for model in self.plan.models],
            [
                (source.name, source.revision, *filter(None, [source.calibration]))
                for source in self.sources.values()
            ],
            [each.bundle.id for each in self.uploads],
            [len(self.plan.draft_model), len(self.plan.lora), self.shared_by],
        )

    def run_request(self, progress: Progress) -> RunRequest:
        """Give a host the plan, with its own copies of the files that are scored."""
        copies = {key: str(upload.path) for key, upload in self.quality_files.items()}
        return RunRequest(self.plan.model_copy(update=copies), progress=progress, runtime=self.runtime)

    def located(self) -> Located:
        """Give a host that has every bundle what the coordinator found, with its own copies."""
        sources = dict(self.sources)
        for typed, upload in self.models.items():
            sources[typed] = dataclasses.replace(sources[typed], folder=upload.path)
        adapters = {}
        for typed, upload in self.adapters.items():
            adapter, file = locate_adapter(str(upload.path), self.plan.lora_alpha)
            # An adapter may be named after its folder, which the copy is not.
            adapters[typed] = adapter.model_copy(update={"source": typed, "name": upload.title}), file
        return Located(self.workloads, sources, adapters)


def pack(plan: Plan, shared_by: tuple[str, ...], runtime: str, progress: Progress) -> Job:
    """Refuses all that can be refused without a host."""
    plan = _for_hosts(plan)
    if plan.text or plan.choices:
        registry.offered("scoring")(RunRequest(plan.model_copy(update={"tasks": (), "include_path": None})))

    def send(title: str, folder: Path, names: list[str], meant: str = "") -> Upload:
        progress.status(f"checking {title}")
        return Upload(title=title, bundle=Bundle.of(folder, names), origin=folder, name=meant)

    located = locate_inputs(plan)
    workloads = located.workloads
    sources, models, adapters, quality_files = {}, {}, {}, {}
    for typed in _model_names(plan):
        source = located.sources.get(typed) or locate_for(plan, typed, any_kind=True)
        sources[typed] = dataclasses.replace(source, folder=None, offline_reason=None)
        if source.folder:
            models[typed] = send(source.name, source.folder, list(source.files))
        elif source.offline_reason:
            progress.note(f"{source.offline_reason}; using the revision of {typed} that is cached here")
    for typed, (adapter, file) in located.adapters.items():
        config = [PEFT_CONFIG] if file.with_name(PEFT_CONFIG).is_file() else []
        adapters[typed] = send(adapter.name, file.parent, [file.name, *config], file.name)
    for key in ("text", "choices"):
        if getattr(plan, key):
            file = Path(getattr(plan, key)).expanduser()
            quality_files[key] = send(file.name, file.parent, [file.name], file.name)
    if plan.include_path:
        quality_files["include_path"] = send(plan.include_path, *_task_files(Path(plan.include_path)))
    media = {one.content_hash: one for each in workloads for one in (*each.prompt.images, each.audio) if one}
    return Job(
        plan=plan,
        workloads=tuple(workloads),
        media=tuple(map(media_bytes, media.values())),
        runtime=runtime,
        sources=sources,
        models=models,
        adapters=adapters,
        quality_files=quality_files,
        shared_by=shared_by,
    )


def checked_axes(written: Sequence[str], plan: Plan) -> tuple[str, ...]:
    known = [*_axes(Case(label="", model=ModelInfo(source="", name=""))), *plan.set]
    axes = [axis if axis in known else axis.replace("-", "_") for axis in written]
    for axis in axes:
        if axis not in known:
            raise InputError(
                f'--share takes the axes of cases, and "{excerpt(axis)}" is none.',
                f'The nearest one is "{nearest_key(axis, known)}".',
            )
    return tuple(sorted(set(axes)))


def share_of(case: Case, axes: Sequence[str]) -> str:
    values = _axes(case)
    return ", ".join(f"{axis} {_without_path(values.get(axis))}" for axis in axes) or EVERYTHING


def group_of(setup: RunRecord, axes: Sequence[str]) -> str:
    """Hosts of one group stand in for each other. Without sharing, each is a group of its own."""
    (host,) = setup.hosts.values()
    if not axes:
        return host.name
    return content_id(host.model_copy(update={"name": ""}).id, sorted(setup.environments))


def own_release() -> dict[str, str]:
    """Two checkouts with one version number may still measure differently, so the source counts too."""
    package = Path(__file__).parents[2]
    # Read as text, which hides the line ends of a checkout on Windows.
    source = {
        path.relative_to(package).as_posix(): path.read_text(encoding="utf-8")
        for path in package.rglob("*.py")
    }
    return {
        "ovbench": f"{__version__} (source {content_id(source)})",
        "Python": ".".join(platform.python_version_tuple()[:2]),
        **{library: metadata.version(library) for library in ("dask", "distributed")},
    }


def require_same_release(theirs: dict[str, str], ours: dict[str, str], who: str) -> None:
    if found := differing(theirs, ours):
        listed = "; ".join(f"{what} {there}, not {here}" for what, (there, here) in found.items())
        raise InputError(
            f"{who} has other versions than this machine: {listed}.",
            "Install the same on every machine, then start the scheduler and join the hosts again.",
        )


def _for_hosts(plan: Plan) -> Plan:
    if any(map(is_address, _model_names(plan))):
        raise InputError(
            "a server runs on its own machine, so the hosts of a fleet would only disturb each other.",
            "Measure it without --scheduler, and join the results with `ovbench report`.",
        )
    models = [split_label(model) for model in plan.models]
    return plan.model_copy(
        update={
            "models": tuple(
                f"{label}={_portable(typed)}" if label else _portable(typed) for label, typed in models
            ),
            "draft_model": tuple(map(_portable, plan.draft_model)),
            "reference": plan.reference and _portable(plan.reference),
            # Hosts are compared, even where each has a single case.
            "rounds": plan.rounds or (None if budget_s(plan) else ROUNDS_FOR_SEVERAL_CASES),
        }
    )


def _model_names(plan: Plan) -> list[str]:
    drafts = [typed for typed in plan.draft_model if typed.lower() != NONE]
    named = [*(split_label(model)[1] for model in plan.models), *drafts, plan.reference]
    return list(dict.fromkeys(filter(None, named)))


def _portable(typed: str) -> str:
    """A path from which every system, in any working directory, reads the same name and no label."""
    path = Path(typed)
    if not os.path.exists(os.path.expanduser(typed)):  # noqa: PTH110, PTH111
        return typed
    if path.name in ("", "..", "~", *GRAPHS) or "=" in typed:
        path = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100 - keep a symlink's own name
    return path.as_posix()


def _task_files(folder: Path) -> tuple[Path, list[str]]:
    files = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    names = [
        file.as_posix()
        for file in files
        if not any(part.startswith((".", "__pycache__")) for part in file.parts)
    ]
    if not names:
        raise InputError(
            f"--include-path {folder} is not a folder of tasks.", "Give the folder of the YAML files."
        )
    return folder, names


def _without_path(value: object) -> str:
    """A share's name is stored and has to match on --resume, but a home directory is never stored."""
    *folders, name = re.split(r"[/\\]", str(value))
    return f"{name} ({content_id(str(value))[:6]})" if folders else name


def _axes(case: Case) -> Traits:
    return {"model": case.label, **case_traits(case)}
