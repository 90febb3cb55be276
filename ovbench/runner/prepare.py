"""Make the cases of an Expansion ready: export each model once, and check each prompt with its tokenizer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import psutil

from ovbench import registry
from ovbench.analysis.findings import CASE_FAILED
from ovbench.devices import why_workload_is_impossible
from ovbench.models.adapter import check_adapter_fits
from ovbench.models.resolve import materialize
from ovbench.runner.environments import Interpreter, tokenizer_is_newer
from ovbench.runner.expand import Expansion, Skip, runtime_for
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Code, Finding
from ovbench.schema.machine import Environment
from ovbench.schema.model import LocalModel, ModelInfo, Recipe
from ovbench.schema.progress import Progress
from ovbench.schema.record import CaseFinding, RunRecord
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker, WorkerKilledError, WorkerLostError

_NAMED_CASES = 3
_FEWER_TOKENS = "Lower --batch, --beams or --max-new-tokens, or shorten the prompts."
_FEWER_USERS = "Lower --concurrency or --max-in-flight, or give a smaller --kv-cache-tokens."

CASE_SKIPPED = Code(
    "case-skipped",
    "warning",
    "fails",
    "A combination in a sweep cannot run, such as a batch on an NPU, or one that does not fit in "
    "[memory](devices.md#memory).",
    "See the message. The rest of the sweep holds.",
)


@dataclass(frozen=True)
class PreparedCase:
    """What one worker process does in one round."""

    case_id: str
    case: Case
    location: str
    runtime: str
    interpreter: Interpreter
    workloads: dict[str, Workload]
    demand: Demand


@dataclass
class PreparedRun:
    cases: list[PreparedCase] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    model_findings: list[CaseFinding] = field(default_factory=list)

    def written_into(self, record: RunRecord) -> RunRecord:
        cases = {prepared.case_id: prepared.case for prepared in self.cases}
        findings = {"findings": tuple(self.findings), "model_findings": tuple(self.model_findings)}
        return record.model_copy(update={"cases": cases, **findings})


def prepare(
    expansion: Expansion, worker: Worker, progress: Progress, users: int | None = None
) -> PreparedRun:
    """`users` is for a load test: the most requests at once, each as long as the longest."""
    models = _Models(expansion, worker, progress)
    cases: dict[tuple[str, bool], PreparedCase] = {}
    skips = list(expansion.skips)
    for stand_in, workload_ids in expansion.cases:
        try:
            made = _cases(stand_in, workload_ids, expansion, models, skips, users)
            cases |= {(prepared.case_id, prepared.demand.keep_history): prepared for prepared in made}
        except WorkerKilledError:
            raise
        except WorkerLostError as lost:
            raise _tokenizer_crashed(
                models.make(stand_in.model).info, expansion.own_environment, lost
            ) from None
        except OvbenchError as error:
            if stand_in.model.format == "server":
                raise
            # A model that cannot be made costs its own cases, unless that leaves none.
            skips.append(Skip(stand_in, None, error, failed=True))
    _refuse_prompts_that_run_nowhere(expansion, list(cases.values()), skips)
    about_models = [
        CaseFinding(
            finding=finding,
            case_ids=tuple({each.case_id: 0 for each in cases.values() if each.location == location}),
        )
        for location, found in models.findings.items()
        for finding in found
    ]
    return PreparedRun(list(cases.values()), list(skip_findings(skips)), about_models)


def skip_findings(skips: Sequence[Skip]) -> Iterator[Finding]:
    by_reason: dict[tuple[str, str, bool], list[Skip]] = {}
    for skip in skips:
        by_reason.setdefault((skip.reason.cause, skip.reason.fix, skip.failed), []).append(skip)
    for (cause, fix, failed), alike in by_reason.items():
        places = list(dict.fromkeys(f"{skip.case.label} on {skip.case.device}" for skip in alike))
        where = ", ".join(places[:_NAMED_CASES]) + (" and others" if len(places) > _NAMED_CASES else "")
        code, outcome = (CASE_FAILED, "Not run") if failed else (CASE_SKIPPED, "Skipped")
        yield code.finding(f"{outcome} for {where}: {cause}", fix, combinations=len(alike))


class _Models:
    """Makes and examines each model once, however many cases use it."""

    def __init__(self, expansion: Expansion, worker: Worker, progress: Progress) -> None:
        self._expansion = expansion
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
                    self._expansion.sources[stand_in.source], stand_in.recipe, self._progress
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
            return {key: _unknown_shape(each) for key, each in self._expansion.workloads.items()}
        if location not in self._shapes:
            self._progress.status(f"checking the inputs against {label}")
            self._worker.call(calls.open_model, Case(label=label, model=model.info), location)
            workloads = self._expansion.workloads
            self._shapes[location] = {key: self._shape(workload) for key, workload in workloads.items()}
            self.findings[location] = registry.pipeline().inspect(
                self._worker, model, list(workloads.values())
            )
        return self._shapes[location]

    def as_served(self, label: str, model: LocalModel) -> LocalModel:
        """With what its server tells of it. One that fails keeps its cases, whose trials will say why."""
        if model.location not in self._served:
            self._served[model.location] = model
            try:
                self._progress.status(f"asking {label}")
                self._worker.call(calls.open_model, Case(label=label, model=model.info), model.location)
                if served := self._worker.backend.describe().server:
                    self._served[model.location] = LocalModel(model.location, served.model)
                self.shapes(label, self._served[model.location])
            except (InputError, WorkerLostError):
                raise
            except OvbenchError:
                self._unreachable.add(model.location)
        return self._served[model.location]

    def _shape(self, workload: Workload) -> Shape | InputError:
        try:
            return registry.pipeline().shape(self._worker, workload)
        except InputError as error:
            return error


def _cases(
    stand_in: Case,
    workload_ids: Sequence[str],
    expansion: Expansion,
    models: _Models,
    skips: list[Skip],
    users: int | None,
) -> Iterator[PreparedCase]:
    pipeline = registry.pipeline()
    model, guessing = models.make(stand_in.model), stand_in.speculation
    if model.info.format == "server":
        model = models.as_served(stand_in.label, model)
    if stand_in.lora:
        check_adapter_fits(stand_in.lora, expansion.adapter_files[stand_in.lora.source], model)
    draft = models.make(guessing.draft) if guessing and guessing.draft else None
    if guessing and draft:
        guessing = guessing.model_copy(update={"draft": draft.info})
    interpreter = expansion.interpreters[stand_in.python]
    borrows = bool(interpreter.executable and tokenizer_is_newer(model.info, interpreter.environment))
    case = stand_in.model_copy(
        update={"model": model.info, "speculation": guessing, "borrows_tokenizer": borrows}
    )
    runtime = runtime_for([case.model.source], expansion.runtime)
    shapes, possible = models.shapes(case.label, model), {}
    for key in workload_ids:
        workload = expansion.workloads[key]
        shape = pipeline.why_unloadable(case, users) or _fit(case, workload, shapes[key])
        if isinstance(shape, Shape) and model.info.format != "server":
            shape = shape.model_copy(update={"batch": users or shape.batch})
            alone = Demand(shapes=(shape,), keep_history=workload.is_conversation)
            devices, fix = interpreter.environment.devices, _FEWER_USERS if users else _FEWER_TOKENS
            shape = pipeline.why_memory_is_short(case, alone, devices, models.available_bytes, fix) or shape
        if isinstance(shape, InputError):
            skips.append(Skip(case, workload, shape))
        else:
            possible[key] = shape
    # Conversations need a cache that single prompts must not meet, so they get a process of their own.
    for keep_history in (False, True):
        own = {
            key: expansion.workloads[key]
            for key in possible
            if expansion.workloads[key].is_conversation == keep_history
        }
        if own:
            demand = Demand(
                shapes=tuple(dict.fromkeys(possible[key] for key in own)),
                keep_history=keep_history,
                draft_location=str(draft.path) if draft else None,
                lora_location=str(expansion.adapter_files[case.lora.source]) if case.lora else None,
            )
            yield PreparedCase(case.id, case, model.location, runtime, interpreter, own, demand)


def _unknown_shape(workload: Workload) -> Shape:
    return Shape(input_tokens=0, new_tokens=workload.max_new_tokens)


def _tokenizer_crashed(model: ModelInfo, environment: Environment, lost: WorkerLostError) -> InputError:
    cause = f"the tokenizer of {model.source} does not load: {lost.cause}"
    if release := tokenizer_is_newer(model, environment):
        return InputError(
            cause, f"OpenVINO {release} converted it. Upgrade openvino-genai, or export it again here."
        )
    return InputError(cause, "Export the model again with `ovbench export`.")


def _fit(case: Case, workload: Workload, shape: Shape | InputError) -> Shape | InputError:
    if isinstance(shape, Shape) and not workload.is_conversation:
        try:
            registry.pipeline().check_length(case, workload, shape.input_tokens)
        except InputError as error:
            return error
    return why_workload_is_impossible(case, workload) or shape


def _refuse_prompts_that_run_nowhere(
    expansion: Expansion, cases: Sequence[PreparedCase], skips: Sequence[Skip]
) -> None:
    """A sweep may have holes. A prompt that nothing can run is a mistake. Exact lengths are one axis."""

    def subject(workload: Workload) -> str | None:
        return None if workload.input_tokens else workload.prompt.id

    running = {
        subject(expansion.workloads[key]) for key in set().union(*(prepared.workloads for prepared in cases))
    }
    for skip in skips:
        if skip.workload and subject(skip.workload) not in running:
            raise skip.reason
    if not cases:
        raise next(skip.reason for skip in skips if skip.failed)
