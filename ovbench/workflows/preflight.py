"""From an Outline to Tasks: export each model once, and check each prompt with its tokenizer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import psutil

from ovbench.backends.device_rules import why_workload_is_impossible
from ovbench.backends.genai.load_settings import attention_candidates
from ovbench.backends.length_limits import check_length
from ovbench.backends.releases import tokenizer_is_newer
from ovbench.models.adapter import check_adapter_fits
from ovbench.models.resolve import materialize
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.machine import Environment
from ovbench.schema.model import LocalModel, ModelInfo, Recipe
from ovbench.schema.progress import Progress
from ovbench.schema.prompt import Message
from ovbench.schema.record import CaseFinding, RunRecord
from ovbench.worker.supervisor import Worker, WorkerKilledError, WorkerLostError
from ovbench.workflows.doctor.quick import quick_findings
from ovbench.workflows.environments import Interpreter
from ovbench.workflows.expand import opening_messages
from ovbench.workflows.memory import why_memory_is_short
from ovbench.workflows.outline import Outline, Skip

_NAMED_CASES = 3
_FEWER_TOKENS = "Lower --batch, --beams or --max-new-tokens, or shorten the prompts."
_FEWER_USERS = "Lower --concurrency or --max-in-flight, or give a smaller --kv-cache-tokens."


@dataclass(frozen=True)
class Task:
    """What one worker process does in one round."""

    case_id: str
    case: Case
    location: str
    interpreter: Interpreter
    workloads: dict[str, Workload]
    demand: Demand


@dataclass
class Checked:
    tasks: list[Task] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    model_findings: list[CaseFinding] = field(default_factory=list)

    def written_into(self, record: RunRecord) -> RunRecord:
        cases = {task.case_id: task.case for task in self.tasks}
        findings = {"findings": tuple(self.findings), "model_findings": tuple(self.model_findings)}
        return record.model_copy(update={"cases": cases, **findings})


def preflight(outline: Outline, worker: Worker, progress: Progress, users: int | None = None) -> Checked:
    """`users` is for a load test: the most requests at once, each as long as the longest."""
    models = _Models(outline, worker, progress)
    tasks: dict[tuple[str, bool], Task] = {}
    skips = list(outline.skips)
    for stand_in, workload_ids in outline.cases:
        try:
            made = _tasks(stand_in, workload_ids, outline, models, skips, users)
            tasks |= {(task.case_id, task.demand.keep_history): task for task in made}
        except WorkerKilledError:
            raise
        except WorkerLostError as lost:
            raise _tokenizer_crashed(
                models.make(stand_in.model).info, outline.own_environment, lost
            ) from None
        except OvbenchError as error:
            if stand_in.model.format == "server":
                raise
            # A model that cannot be made costs its own cases, unless that leaves none.
            skips.append(Skip(stand_in, None, error, failed=True))
    _refuse_prompts_that_run_nowhere(outline, list(tasks.values()), skips)
    about_models = [
        CaseFinding(
            finding=finding,
            case_ids=tuple({task.case_id: 0 for task in tasks.values() if task.location == location}),
        )
        for location, found in models.findings.items()
        for finding in found
    ]
    return Checked(list(tasks.values()), list(skip_findings(skips)), about_models)


def skip_findings(skips: Sequence[Skip]) -> Iterator[Finding]:
    by_reason: dict[tuple[str, str, bool], list[Skip]] = {}
    for skip in skips:
        by_reason.setdefault((skip.reason.cause, skip.reason.fix, skip.failed), []).append(skip)
    for (cause, fix, failed), alike in by_reason.items():
        places = list(dict.fromkeys(f"{skip.case.label} on {skip.case.device}" for skip in alike))
        where = ", ".join(places[:_NAMED_CASES]) + (" and others" if len(places) > _NAMED_CASES else "")
        yield Finding(
            code="case-failed" if failed else "case-skipped",
            severity="error" if failed else "warning",
            message=f"{'Not run' if failed else 'Skipped'} for {where}: {cause}",
            evidence={"combinations": len(alike)},
            remedy=fix,
        )


class _Models:
    """Makes and examines each model once, however many cases use it."""

    def __init__(self, outline: Outline, worker: Worker, progress: Progress) -> None:
        self._outline = outline
        self._worker = worker
        self._progress = progress
        self._made: dict[tuple[str, Recipe | None], LocalModel | OvbenchError] = {}
        self._shapes: dict[str, dict[str, Shape | InputError]] = {}
        self._served: dict[str, LocalModel] = {}
        self._unreachable: set[str] = set()
        self.findings: dict[str, list[Finding]] = {}
        # Read once, and before a tokenizer takes some, so that all cases meet the same figure.
        self.available_bytes: int = psutil.virtual_memory().available

    def make(self, stand_in: ModelInfo) -> LocalModel:
        key = (stand_in.source, stand_in.recipe)
        if key not in self._made:
            try:
                self._made[key] = materialize(
                    self._outline.sources[stand_in.source], stand_in.recipe, self._progress
                )
            except OvbenchError as error:
                self._made[key] = error
        if isinstance(made := self._made[key], OvbenchError):
            raise made
        return made

    def shapes(self, label: str, model: LocalModel) -> dict[str, Shape | InputError]:
        """By workload id: the most room that it takes, or why it does not fit."""
        location = model.location
        if location in self._unreachable:
            return {key: _unknown_shape(each) for key, each in self._outline.workloads.items()}
        if location not in self._shapes:
            self._progress.status(f"checking the inputs against {label}")
            self._worker.open(Case(label=label, model=model.info), location)
            workloads = self._outline.workloads
            self._shapes[location] = {key: self._shape(workload) for key, workload in workloads.items()}
            self.findings[location] = quick_findings(self._worker, model, list(workloads.values()))
        return self._shapes[location]

    def as_served(self, label: str, model: LocalModel) -> LocalModel:
        """With what its server tells of it. One that fails keeps its tasks, whose trials will say why."""
        if model.location not in self._served:
            self._served[model.location] = model
            try:
                self._progress.status(f"asking {label}")
                self._worker.open(Case(label=label, model=model.info), model.location)
                if served := self._worker.describe().server:
                    self._served[model.location] = LocalModel(model.location, served.model)
                self.shapes(label, self._served[model.location])
            except (InputError, WorkerLostError):
                raise
            except OvbenchError:
                self._unreachable.add(model.location)
        return self._served[model.location]

    def _shape(self, workload: Workload) -> Shape | InputError:
        try:
            messages = opening_messages(workload)
            for turn in workload.prompt.turns:
                messages += [Message(role="user", content=turn), Message(role="assistant", content=".")]
            prepared = self._worker.prepare(workload, messages[:-1])
        except InputError as error:
            return error
        # An answer can take more tokens when it is read back than it took to write.
        answers = 2 * workload.max_new_tokens * (len(workload.prompt.turns) - 1)
        return Shape(
            batch=workload.batch * workload.beams,
            input_tokens=len(prepared.token_ids) + answers,
            new_tokens=workload.max_new_tokens,
        )


def _tasks(
    stand_in: Case,
    workload_ids: Sequence[str],
    outline: Outline,
    models: _Models,
    skips: list[Skip],
    users: int | None,
) -> Iterator[Task]:
    model, guessing = models.make(stand_in.model), stand_in.speculation
    if model.info.format == "server":
        model = models.as_served(stand_in.label, model)
    if stand_in.lora:
        check_adapter_fits(stand_in.lora, outline.adapter_files[stand_in.lora.source], model)
    draft = models.make(guessing.draft) if guessing and guessing.draft else None
    if guessing and draft:
        guessing = guessing.model_copy(update={"draft": draft.info})
    interpreter = outline.interpreters[stand_in.python]
    borrows = bool(interpreter.executable and tokenizer_is_newer(model.info, interpreter.environment))
    case = stand_in.model_copy(
        update={"model": model.info, "speculation": guessing, "borrows_tokenizer": borrows}
    )
    shapes, possible = models.shapes(case.label, model), {}
    for key in workload_ids:
        workload = outline.workloads[key]
        shape = _why_attention_is_missing(case, users) or _fit(case, workload, shapes[key])
        if isinstance(shape, Shape) and model.info.format != "server":
            shape = shape.model_copy(update={"batch": users or shape.batch})
            alone = Demand(shapes=(shape,), keep_history=workload.is_conversation)
            devices, fix = interpreter.environment.devices, _FEWER_USERS if users else _FEWER_TOKENS
            shape = why_memory_is_short(case, alone, devices, models.available_bytes, fix) or shape
        if isinstance(shape, InputError):
            skips.append(Skip(case, workload, shape))
        else:
            possible[key] = shape
    # Conversations need a cache that single prompts must not meet, so they get a process of their own.
    for keep_history in (False, True):
        own = {
            key: outline.workloads[key]
            for key in possible
            if outline.workloads[key].is_conversation == keep_history
        }
        if own:
            demand = Demand(
                shapes=tuple(dict.fromkeys(possible[key] for key in own)),
                keep_history=keep_history,
                draft_location=str(draft.path) if draft else None,
                lora_location=str(outline.adapter_files[case.lora.source]) if case.lora else None,
            )
            yield Task(case.id, case, model.location, interpreter, own, demand)


def _unknown_shape(workload: Workload) -> Shape:
    return Shape(input_tokens=0, new_tokens=workload.max_new_tokens)


def _tokenizer_crashed(model: ModelInfo, environment: Environment, lost: WorkerLostError) -> InputError:
    cause = f"the tokenizer of {model.source} does not load: {lost.cause}"
    if release := tokenizer_is_newer(model, environment):
        return InputError(
            cause, f"OpenVINO {release} converted it. Upgrade openvino-genai, or export it again here."
        )
    return InputError(cause, "Export the model again with `ovbench export`.")


def _why_attention_is_missing(case: Case, users: int | None) -> InputError | None:
    if "SDPA" in attention_candidates(case) and not users:
        return None
    for model in (case.model, case.speculation and case.speculation.draft):
        if model and model.cache_layout and not model.cache_layout.pageable:
            return InputError(
                f"{model.source} has no fused attention in its graph, so PagedAttention cannot take it. "
                "--attention PA, --prefix-cache, guessing, scheduler settings and `ovbench load` need that.",
                "Run it without those. A newer optimum-intel may export it with fused attention.",
            )
    return None


def _fit(case: Case, workload: Workload, shape: Shape | InputError) -> Shape | InputError:
    if isinstance(shape, Shape) and not workload.is_conversation:
        try:
            check_length(case, workload, shape.input_tokens)
        except InputError as error:
            return error
    return why_workload_is_impossible(case, workload) or shape


def _refuse_prompts_that_run_nowhere(outline: Outline, tasks: Sequence[Task], skips: Sequence[Skip]) -> None:
    """A sweep may have holes. A prompt that nothing can run is a mistake. Exact lengths are one axis."""

    def subject(workload: Workload) -> str | None:
        return None if workload.input_tokens else workload.prompt.id

    running = {subject(outline.workloads[key]) for key in set().union(*(task.workloads for task in tasks))}
    for skip in skips:
        if skip.workload and subject(skip.workload) not in running:
            raise skip.reason
    if not tasks:
        raise next(skip.reason for skip in skips if skip.failed)
