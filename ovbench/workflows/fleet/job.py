"""What a host is sent: the plan, with all that the coordinator read from the user's files."""

import dataclasses
import os
from pathlib import Path

from ovbench.models.adapter import PEFT_CONFIG, locate_adapter
from ovbench.models.received import Bundle
from ovbench.models.resolve import Source, locate
from ovbench.models.source import MODEL_XML
from ovbench.schema.address import is_address
from ovbench.schema.base import Frozen, content_id
from ovbench.schema.case import Workload
from ovbench.schema.errors import InputError
from ovbench.schema.plan import Plan, split_label
from ovbench.schema.progress import Progress
from ovbench.schema.record import Stored
from ovbench.workflows.outline import NONE, Supplied
from ovbench.workflows.quality.syllabus import read_syllabus, wants_quality
from ovbench.workflows.rounds import ROUNDS_FOR_SEVERAL_CASES, budget_s
from ovbench.workflows.run import Order, workloads_of

# What a resumed run may change, and what `Job.request` has by its content.
_NOT_THE_REQUEST = {
    *("rounds", "repeats", "budget", "precision", "timeout"),
    *("models", "draft_model", "reference", "lora", "prompt", "prompts", "chat_template"),
    *("text", "choices", "include_path"),
}


class Sent(Frozen):
    title: str
    bundle: Bundle
    name: str = ""
    """Of the file that is meant, where that is not the whole folder."""

    @property
    def path(self) -> Path:
        return self.bundle.folder / self.name


class Job(Frozen):
    plan: Plan
    workloads: tuple[Workload, ...]
    runtime: str
    sources: dict[str, Source]
    """One on the Hub has its commit, so that every host fetches the same."""
    models: dict[str, Sent]
    adapters: dict[str, Sent]
    exam_files: dict[str, Sent]
    """By the plan's field."""
    shared_by: tuple[str, ...]

    host_name: str = ""
    share: str | None = None
    """What to measure. None asks only what there is to measure."""
    earlier: Stored | None = None

    @property
    def request(self) -> str:
        """The same for the same settings, labels and content, wherever the files lie."""
        sent = (*self.models.values(), *self.adapters.values(), *self.exam_files.values())
        return content_id(
            self.plan.model_dump(mode="json", exclude=_NOT_THE_REQUEST, exclude_defaults=True),
            [split_label(model)[0] for model in self.plan.models],
            [(source.name, source.revision) for source in self.sources.values()],
            [each.bundle.id for each in sent],
            [len(self.plan.draft_model), len(self.plan.lora), self.shared_by],
        )

    def unpacked(self, progress: Progress, *, scored: bool) -> Order:
        """On a host that has every bundle."""
        sources = self.sources | {
            typed: dataclasses.replace(self.sources[typed], folder=sent.path)
            for typed, sent in self.models.items()
        }
        adapters = {typed: (sent.title, sent.path) for typed, sent in self.adapters.items()}
        plan = self.plan.model_copy(update={key: str(sent.path) for key, sent in self.exam_files.items()})
        syllabus = read_syllabus(plan, progress) if scored and wants_quality(plan) else None
        if syllabus and plan.reference:
            syllabus = dataclasses.replace(syllabus, located_reference=sources[plan.reference])
        supplied = Supplied(self.host_name, sources, adapters)
        return Order(plan, self.workloads, syllabus, self.runtime, supplied=supplied)


@dataclasses.dataclass(frozen=True)
class Parcel:
    """A bundle as the coordinator has it."""

    title: str
    folder: Path
    bundle: Bundle


def pack(
    plan: Plan, shared_by: tuple[str, ...], runtime: str, progress: Progress
) -> tuple[Job, list[Parcel]]:
    """Refuses all that can be refused without a host."""
    plan, parcels = _for_hosts(plan), dict[str, Parcel]()
    workloads = workloads_of(plan)
    if plan.text or plan.choices:
        read_syllabus(plan.model_copy(update={"tasks": (), "include_path": None}), progress)

    def send(title: str, folder: Path, names: list[str], meant: str = "") -> Sent:
        progress.status(f"checking {title}")
        bundle = Bundle.of(folder, names)
        parcels[bundle.id] = Parcel(title, folder, bundle)
        return Sent(title=title, bundle=bundle, name=meant)

    sources, models, adapters, exam_files = {}, {}, {}, {}
    for typed in _model_names(plan):
        source = locate(typed, trust_remote_code=plan.trust_remote_code)
        sources[typed] = dataclasses.replace(source, folder=None, offline_reason=None)
        if source.folder:
            models[typed] = send(source.name, source.folder, list(source.files))
        elif source.offline_reason:
            progress.note(f"{source.offline_reason}; using the revision of {typed} that is cached here")
    for typed in (typed for typed in plan.lora if typed.lower() != NONE):
        adapter, file = locate_adapter(typed, plan.lora_alpha)
        config = [PEFT_CONFIG] if file.with_name(PEFT_CONFIG).is_file() else []
        adapters[typed] = send(adapter.name, file.parent, [file.name, *config], file.name)
    for key in ("text", "choices"):
        if getattr(plan, key):
            file = Path(getattr(plan, key)).expanduser()
            exam_files[key] = send(file.name, file.parent, [file.name], file.name)
    if plan.include_path:
        exam_files["include_path"] = send(plan.include_path, *_task_files(Path(plan.include_path)))
    job = Job(
        plan=plan,
        workloads=tuple(workloads),
        runtime=runtime,
        sources=sources,
        models=models,
        adapters=adapters,
        exam_files=exam_files,
        shared_by=shared_by,
    )
    return job, list(parcels.values())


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
    if path.name in ("", "..", "~", MODEL_XML) or "=" in typed:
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
