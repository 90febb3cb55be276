"""Pack a plan into the Job that the hosts of a fleet are sent, with every file of the user's that it names.

This runs on the coordinator, which is the command that runs the sweep. Files are only hashed here. They are
sent later, to each host that lacks them.
"""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from ovbench import registry
from ovbench.features.fleet.job import Job, Upload
from ovbench.features.fleet.received import Bundle
from ovbench.host.paths import expand_home
from ovbench.inputs.media import media_bytes
from ovbench.models.adapter import PEFT_CONFIG
from ovbench.models.resolve import locate_for
from ovbench.models.source import GRAPHS
from ovbench.runner.locate import Located, locate_inputs
from ovbench.runner.run import RunRequest
from ovbench.runner.schedule import ROUNDS_FOR_SEVERAL_CASES, budget_s
from ovbench.schema.address import is_address
from ovbench.schema.case import Workload
from ovbench.schema.errors import InputError
from ovbench.schema.plan import DRAFT_WORDS, Plan, split_label, with_paths_in_rules
from ovbench.schema.progress import Progress


def pack(plan: Plan, shared_by: tuple[str, ...], runtime: str, progress: Progress) -> Job:
    """Make the job for a plan, and refuse all that can be refused without a host."""
    plan = _plan_for_hosts(plan)
    if plan.text or plan.choices:
        _check_quality_files(plan)
    located = locate_inputs(plan)

    sources = {}
    models = {}
    for typed in _model_names(plan):
        source = located.sources.get(typed) or locate_for(plan, typed, any_kind=True)
        sources[typed] = dataclasses.replace(source, folder=None, offline_reason=None)
        if source.folder:
            models[typed] = _upload(source.name, source.folder, list(source.files), progress)
        elif source.offline_reason:
            progress.note(f"{source.offline_reason}; using the revision of {typed} that is cached here")
    adapters = _adapter_uploads(located, progress)
    quality_files = _quality_uploads(plan, progress)

    return Job(
        plan=plan,
        workloads=tuple(located.workloads),
        media=_media_contents(located.workloads),
        runtime=runtime,
        sources=sources,
        models=models,
        adapters=adapters,
        quality_files=quality_files,
        shared_by=shared_by,
    )


def _plan_for_hosts(plan: Plan) -> Plan:
    """Refuse a plan with a server. Make its paths portable, and give it enough rounds to compare hosts."""
    if any(is_address(typed) for typed in _model_names(plan)):
        raise InputError(
            "a server runs on its own machine, so the hosts of a fleet would only disturb each other.",
            "Measure it without --scheduler, and join the results with `ovbench report`.",
        )
    models = []
    for model in plan.models:
        label, typed = split_label(model)
        if label:
            models.append(f"{label}={_portable(typed)}")
        else:
            models.append(_portable(typed))
    drafts = tuple(_portable_draft(typed) for typed in plan.draft_model)
    reference = plan.reference
    if reference:
        reference = _portable(reference)
    plan = with_paths_in_rules(plan, ("model", "models"), _portable)
    plan = with_paths_in_rules(plan, ("draft_model",), _portable_draft)
    rounds = plan.rounds
    has_length = plan.rounds or plan.duration or budget_s(plan)
    if not has_length:
        # A comparison needs several rounds, and hosts are compared even where each has a single case.
        rounds = ROUNDS_FOR_SEVERAL_CASES
    return plan.model_copy(
        update={"models": tuple(models), "draft_model": drafts, "reference": reference, "rounds": rounds}
    )


def _model_names(plan: Plan) -> list[str]:
    """List the plan's models, draft models and reference as they were typed, each once."""
    names = [typed for _, typed in map(split_label, plan.models)]
    names += [typed for typed in plan.draft_model if typed.lower() not in DRAFT_WORDS]
    if plan.reference:
        names.append(plan.reference)
    return [typed for typed in dict.fromkeys(names) if typed]


def _portable_draft(typed: str) -> str:
    """Rewrite a draft model's path as `_portable` does. The folder ./mtp must not turn into the word mtp."""
    if typed.lower() in DRAFT_WORDS:
        return typed
    path = _portable(typed)
    return f"./{path}" if path.lower() in DRAFT_WORDS else path


def _portable(typed: str) -> str:
    """Rewrite a model's path, so that every system in any working directory reads the same name from it.

    A path with "=" is made absolute, so that its start is not taken for the label of LABEL=MODEL. A name that
    is no path on this machine, such as a Hub id, stays as it is.
    """
    if not os.path.exists(expand_home(typed)):  # noqa: PTH110
        return typed
    path = Path(typed)
    # With ".." or a graph's XML file at its end, the path may not spell out the folder that names the model.
    hides_the_name = path.name in ("", "..", "~", *GRAPHS)
    if hides_the_name or "=" in typed:
        path = Path(os.path.abspath(expand_home(path)))  # noqa: PTH100 - keep a symlink's own name
    return path.as_posix()


def _check_quality_files(plan: Plan) -> None:
    """Refuse a bad --text or --choices, by setting up a scoring that reads only those files."""
    without_tasks = plan.model_copy(update={"tasks": (), "include_path": None})
    make_scoring = registry.offered("scoring")
    make_scoring(RunRequest(without_tasks))


def _upload(title: str, folder: Path, names: list[str], progress: Progress, main_file: str = "") -> Upload:
    """Hash these files of a folder. `main_file` is the one that the plan means, if not the folder."""
    progress.status(f"checking {title}")
    return Upload(title=title, bundle=Bundle.of(folder, names), origin=folder, name=main_file)


def _adapter_uploads(located: Located, progress: Progress) -> dict[str, Upload]:
    """Make an upload of each LoRA adapter with its configuration, by the name that was typed."""
    uploads = {}
    for typed, (adapter, file) in located.adapters.items():
        names = [file.name]
        if file.with_name(PEFT_CONFIG).is_file():
            names.append(PEFT_CONFIG)
        uploads[typed] = _upload(adapter.name, file.parent, names, progress, main_file=file.name)
    return uploads


def _quality_uploads(plan: Plan, progress: Progress) -> dict[str, Upload]:
    """Make uploads of the data that quality is scored on, by the field of the plan that names it."""
    uploads = {}
    for key, typed in (("text", plan.text), ("choices", plan.choices)):
        if typed:
            file = expand_home(typed)
            uploads[key] = _upload(file.name, file.parent, [file.name], progress, main_file=file.name)
    if plan.include_path:
        folder = Path(plan.include_path)
        uploads["include_path"] = _upload(plan.include_path, folder, _task_files(folder), progress)
    return uploads


def _task_files(folder: Path) -> list[str]:
    """List the files under --include-path, relative to it, without hidden ones and Python's caches."""
    names = []
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        is_hidden = any(part.startswith((".", "__pycache__")) for part in relative.parts)
        if path.is_file() and not is_hidden:
            names.append(relative.as_posix())
    if not names:
        raise InputError(
            f"--include-path {folder} is not a folder of tasks.", "Give the folder of the YAML files."
        )
    return names


def _media_contents(workloads: Sequence[Workload]) -> tuple[bytes, ...]:
    """Read the workloads' pictures and recordings, each content only once."""
    by_hash = {}
    for workload in workloads:
        for image in workload.prompt.images:
            by_hash[image.content_hash] = image
        if workload.audio:
            by_hash[workload.audio.content_hash] = workload.audio
    return tuple(media_bytes(media) for media in by_hash.values())
