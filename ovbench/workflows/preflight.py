"""From a Plan to checked Tasks. All that can be refused is refused here, the cheapest checks first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ovbench.backends.device_rules import (
    kind_of,
    resolve_device,
    why_case_is_impossible,
    why_workload_is_impossible,
)
from ovbench.backends.length_limits import check_length
from ovbench.models.recipe import check_recipe
from ovbench.models.resolve import locate, materialize
from ovbench.models.source import Source
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.finding import Finding
from ovbench.schema.machine import Environment
from ovbench.schema.model import LocalModel, ModelInfo, Recipe
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.prompt import Message
from ovbench.worker.supervisor import Worker
from ovbench.workflows.expand import expand_cases, opening_messages, split_label

Lengths = dict[str, Shape | InputError]
"""By workload id: the most room that it takes on one model, or why it does not fit."""


@dataclass(frozen=True)
class Task:
    """What one worker process does in one round."""

    case: Case
    location: str
    workloads: tuple[Workload, ...]
    demand: Demand


@dataclass
class Checked:
    environment: Environment
    tasks: list[Task] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class _Skip:
    case: Case
    workload: Workload | None
    reason: InputError


def preflight(plan: Plan, workloads: Sequence[Workload], runtime: str, progress: Progress) -> Checked:
    with Worker(runtime) as worker:
        sources = _locate_all(plan)
        checked = Checked(worker.environment())
        devices = list(
            dict.fromkeys(resolve_device(name, checked.environment.devices) for name in plan.device)
        )
        _check_settings(plan, devices, worker)
        skips: list[_Skip] = []
        lengths: dict[str, Lengths] = {}
        cases: dict[str, tuple[Case, str]] = {}
        for label, model, device in _variants(plan, sources, devices, progress):
            location = str(model.path)
            if location not in lengths:
                progress.status(f"checking the prompts against {label}")
                worker.open(Case(label=label, model=model.info), location)
                lengths[location] = {workload.id: _measure_length(worker, workload) for workload in workloads}
            cases |= {
                case.id: (case, location) for case in expand_cases(plan, label, model.info, device, devices)
            }
    by_id = {workload.id: workload for workload in workloads}
    for case, location in cases.values():
        checked.tasks += _tasks(case, location, by_id, lengths[location], skips)
    _refuse_prompts_that_run_nowhere(workloads, checked.tasks, skips)
    checked.findings += _skip_findings(skips)
    return checked


def _locate_all(plan: Plan) -> list[tuple[str, Source]]:
    for weights in plan.weights or (None,):
        _recipe(plan, weights, "CPU")
    typed = [split_label(argument) for argument in plan.models]
    sources = [locate(model, trust_remote_code=plan.trust_remote_code) for _, model in typed]
    for source in sources:
        if source.context_length and min(plan.max_new_tokens) >= source.context_length and len(sources) == 1:
            raise TooLongError(
                f"{min(plan.max_new_tokens):,} new tokens were asked for, but this model holds "
                f"{source.context_length:,} with the prompt.",
                "Lower --max-new-tokens.",
            )
    models_by_name: dict[str, set[str]] = {}
    for (_, model), source in zip(typed, sources, strict=True):
        models_by_name.setdefault(source.name, set()).add(model)
    return [
        (label or (source.name if len(models_by_name[source.name]) == 1 else model), source)
        for (label, model), source in zip(typed, sources, strict=True)
    ]


def _check_settings(plan: Plan, devices: Sequence[str], worker: Worker) -> None:
    """Done before any export, so with a stand-in for the model."""
    anything = ModelInfo(source="", name="")
    cases = [case for device in devices for case in expand_cases(plan, "", anything, device, devices)]
    reasons = [why_case_is_impossible(case) for case in cases]
    if all(reasons) and reasons[0]:
        raise reasons[0]
    for device in devices:
        for key, values in plan.set.items():
            for value in values:
                worker.check(Case(label="", model=anything, device=device, properties={key: value}))


def _recipe(plan: Plan, weights: str | None, device: str) -> Recipe:
    weights = weights or ("int4-npu" if kind_of(device) == "NPU" else "int8")
    options = plan.model_dump(include={"group_size", "ratio", "symmetric"})
    # In a sweep over formats, the int4 options are meant for the int4 ones.
    if not weights.startswith("int4") and any(other.startswith("int4") for other in plan.weights):
        options = {}
    recipe = Recipe.model_validate({"weights": weights, **options})
    check_recipe(recipe)
    return recipe


def _variants(
    plan: Plan, sources: Sequence[tuple[str, Source]], devices: Sequence[str], progress: Progress
) -> Iterator[tuple[str, LocalModel, str]]:
    """Each model in each weight format on each device. A format is exported once."""
    any_export = any(source.needs_export for _, source in sources)
    asked = plan.weights or plan.group_size or plan.ratio or plan.symmetric is not None
    for label, source in sources:
        made: dict[Recipe | None, LocalModel] = {}
        # Beside a model that can be exported, --weights is meant for that one.
        as_it_is = not source.needs_export and (any_export or not asked)
        for weights in plan.weights or (None,):
            for device in devices:
                recipe = None if as_it_is else _recipe(plan, weights, device)
                if recipe not in made:
                    if recipe and not weights and recipe.weights == "int4-npu":
                        progress.note("Using --weights int4-npu for the NPU.")
                    made[recipe] = materialize(source, recipe, progress)
                yield label, made[recipe], device


def _measure_length(worker: Worker, workload: Workload) -> Shape | InputError:
    messages = opening_messages(workload)
    for turn in workload.prompt.turns:
        messages += [Message(role="user", content=turn), Message(role="assistant", content=".")]
    try:
        prepared = worker.prepare(workload, messages[:-1])
    except InputError as error:
        return error
    # An answer can take more tokens when it is read back than it took to write.
    answers = 2 * workload.max_new_tokens * (len(workload.prompt.turns) - 1)
    return Shape(
        batch=workload.batch,
        input_tokens=len(prepared.token_ids) + answers,
        new_tokens=workload.max_new_tokens,
    )


def _tasks(
    case: Case, location: str, workloads: dict[str, Workload], lengths: Lengths, skips: list[_Skip]
) -> Iterator[Task]:
    if reason := why_case_is_impossible(case):
        skips.append(_Skip(case, None, reason))
        return
    possible: list[tuple[Workload, Shape]] = []
    for workload_id, workload in workloads.items():
        shape = _fit(case, workload, lengths[workload_id])
        if isinstance(shape, InputError):
            skips.append(_Skip(case, workload, shape))
        else:
            possible.append((workload, shape))
    # Conversations need a cache that single prompts must not meet, so they get a process of their own.
    for keep_history in (False, True):
        if own := [pair for pair in possible if pair[0].is_conversation == keep_history]:
            demand = Demand(shapes=tuple(shape for _, shape in own), keep_history=keep_history)
            yield Task(case, location, tuple(workload for workload, _ in own), demand)


def _fit(case: Case, workload: Workload, shape: Shape | InputError) -> Shape | InputError:
    if isinstance(shape, Shape) and not workload.is_conversation:
        try:
            check_length(case, workload, shape.input_tokens)
        except InputError as error:
            return error
    return why_workload_is_impossible(case, workload) or shape


def _refuse_prompts_that_run_nowhere(
    workloads: Sequence[Workload], tasks: Sequence[Task], skips: list[_Skip]
) -> None:
    """A sweep may have holes. A prompt that nothing can run is a mistake. Exact lengths are one axis."""

    def subject(workload: Workload) -> str | None:
        return None if workload.input_tokens else workload.prompt.id

    running = {subject(workload) for task in tasks for workload in task.workloads}
    for workload in workloads:
        if subject(workload) not in running:
            raise next((skip for skip in skips if skip.workload is workload), skips[0]).reason


def _skip_findings(skips: Sequence[_Skip]) -> Iterator[Finding]:
    by_reason: dict[tuple[str, str], list[_Skip]] = {}
    for skip in skips:
        by_reason.setdefault((skip.reason.cause, skip.reason.fix), []).append(skip)
    for (cause, fix), alike in by_reason.items():
        where = ", ".join(dict.fromkeys(f"{skip.case.label} on {skip.case.device}" for skip in alike))
        yield Finding(
            code="case-skipped",
            severity="warning",
            message=f"Skipped for {where}: {cause}",
            evidence={"combinations": len(alike)},
            remedy=fix,
        )
