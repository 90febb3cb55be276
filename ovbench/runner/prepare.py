"""Make the cases of an Expansion ready: export each model once, and check each prompt with its tokenizer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import psutil

from ovbench import registry
from ovbench.analysis.findings import CASE_FAILED
from ovbench.models.resolve import locate_for, materialize
from ovbench.part import Pipeline
from ovbench.runner.environments import Interpreter, tokenizer_is_newer
from ovbench.runner.expand import Expansion, Skip, runtime_for
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Code, Finding
from ovbench.schema.machine import Environment
from ovbench.schema.model import LocalModel, ModelInfo, Recipe, require_alike
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import CaseFinding
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker, WorkerKilledError, WorkerLostError

_NAMED_CASES = 3
_FEWER_TOKENS = "Lower --batch, --beams or --max-new-tokens, or shorten the prompts."
_FEWER_USERS = "Lower --concurrency or --max-in-flight, or give a smaller --kv-cache-tokens."

CASE_SKIPPED = Code(
    "case-skipped",
    "warning",
    "fails",
    "One combination of a sweep cannot run. A batch on an NPU is an example, and so is a case that does not "
    "fit in [memory](devices.md#memory).",
    "Read the message. The rest of the sweep holds.",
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
    expected: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """By workload id: what the pipeline's `add_reference` found."""


@dataclass(frozen=True)
class PreparedRun:
    cases: list[PreparedCase]
    findings: tuple[Finding, ...]
    """Of what was skipped."""
    model_findings: tuple[CaseFinding, ...]


def prepare(
    expansion: Expansion,
    worker: Worker,
    progress: Progress,
    users: int | None = None,
    *,
    isolate: bool = False,
) -> PreparedRun:
    """`users` is for a load test: the most requests at once, each as long as the longest.

    `isolate` gives each prompt a process of its own.
    """
    preparer = _Preparer(expansion, worker, progress, users)
    cases: dict[tuple[str, ...], PreparedCase] = {}
    skips = preparer.skips
    for stand_in, workload_ids in expansion.cases:
        try:
            made = preparer.cases(stand_in, workload_ids, isolate)
            cases |= {(prepared.case_id, *prepared.workloads): prepared for prepared in made}
        except WorkerKilledError:
            raise
        except WorkerLostError as lost:
            if stand_in.model.format == "server":
                raise
            raise _tokenizer_crashed(
                preparer.make(stand_in.model).info, expansion.own_environment, lost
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
        for location, found in preparer.findings.items()
        for finding in found
    ]
    return PreparedRun(list(cases.values()), tuple(skip_findings(skips)), tuple(about_models))


def reference_model(plan: Plan, expansion: Expansion, progress: Progress) -> LocalModel:
    """An original becomes fp32."""
    typed = str(plan.reference)
    source = expansion.sources.get(typed) or locate_for(plan, typed, any_kind=True)
    require_alike({one.model.source: one.model.kind for one, _ in expansion.cases} | {typed: source.kind})
    return materialize(source, Recipe(weights="fp32") if source.needs_export else None, progress)


def skip_findings(skips: Sequence[Skip]) -> Iterator[Finding]:
    by_reason: dict[tuple[str, str, bool], list[Skip]] = {}
    for skip in skips:
        by_reason.setdefault((skip.reason.cause, skip.reason.fix, skip.failed), []).append(skip)
    for (cause, fix, failed), alike in by_reason.items():
        places = list(dict.fromkeys(f"{skip.case.label} on {skip.case.device}" for skip in alike))
        where = ", ".join(places[:_NAMED_CASES]) + (" and others" if len(places) > _NAMED_CASES else "")
        code, outcome = (CASE_FAILED, "Not run") if failed else (CASE_SKIPPED, "Skipped")
        yield code.finding(f"{outcome} for {where}: {cause}", fix, combinations=len(alike))


class _Preparer:
    """Makes and examines each model once, however many cases use it."""

    def __init__(self, expansion: Expansion, worker: Worker, progress: Progress, users: int | None) -> None:
        self.skips = list(expansion.skips)
        self._users = users
        self._expansion = expansion
        self._worker = worker
        self._progress = progress
        self._made: dict[tuple[str, Recipe | None], LocalModel | OvbenchError] = {}
        self._shapes: dict[str, dict[str, Shape | InputError]] = {}
        self._served: dict[str, LocalModel] = {}
        self._unreachable: set[str] = set()
        self.findings: dict[str, list[Finding]] = {}
        # Read once, and before a tokenizer takes some, so that all cases meet the same figure.
        self._available_bytes: int = psutil.virtual_memory().available

    def cases(self, stand_in: Case, workload_ids: Sequence[str], isolate: bool) -> Iterator[PreparedCase]:
        """Conversations need a cache that single prompts must not meet, so they get their own process."""
        expansion, model, guessing = self._expansion, self.make(stand_in.model), stand_in.speculation
        if model.info.format == "server":
            model = self._as_served(stand_in.label, model)
        adapter = expansion.adapter_files[stand_in.lora.source] if stand_in.lora else None
        if stand_in.lora and adapter:
            from ovbench.models.adapter import check_adapter_fits

            check_adapter_fits(stand_in.lora, adapter, model)
        draft = self.make(guessing.draft) if guessing and guessing.draft else None
        if guessing and draft:
            guessing = guessing.model_copy(update={"draft": draft.info})
        interpreter = expansion.interpreters[stand_in.python]
        borrows = bool(interpreter.executable and tokenizer_is_newer(model.info, interpreter.environment))
        case = stand_in.model_copy(
            update={"model": model.info, "speculation": guessing, "borrows_tokenizer": borrows}
        )
        shapes, possible = self._shapes_on(case.label, model), {}
        for key in workload_ids:
            shape = self._fitted(case, expansion.workloads[key], shapes[key])
            if isinstance(shape, InputError):
                self.skips.append(Skip(case, expansion.workloads[key], shape))
            else:
                possible[key] = shape
        runtime = runtime_for([case.model.source], expansion.runtime)
        by_process: dict[tuple[bool, str], dict[str, Workload]] = defaultdict(dict)
        for key in sorted(possible, key=lambda key: expansion.workloads[key].is_conversation):
            workload = expansion.workloads[key]
            by_process[workload.is_conversation, workload.prompt.id * isolate][key] = workload
        for (keep_history, _), own in by_process.items():
            demand = Demand(
                shapes=tuple(dict.fromkeys(possible[key] for key in own)),
                keep_history=keep_history,
                # Only the loaded model knows how many tokens a picture takes.
                open_ended=any(workload.image_count for workload in own.values()),
                draft_location=str(draft.path) if draft else None,
                lora_location=str(adapter) if adapter else None,
            )
            yield PreparedCase(case.id, case, model.location, runtime, interpreter, own, demand)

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

    def _shapes_on(self, label: str, model: LocalModel) -> dict[str, Shape | InputError]:
        """By workload id: the most room that it takes, or why it does not fit."""
        location, workloads = model.location, self._expansion.workloads
        if location in self._unreachable:
            return {
                key: Shape(input_tokens=0, new_tokens=each.max_new_tokens) for key, each in workloads.items()
            }
        if location not in self._shapes:
            self._progress.status(f"checking the inputs against {label}")
            self._worker.call(calls.open_model, Case(label=label, model=model.info), location)
            pipeline = registry.pipeline(model.info.kind)
            self._shapes[location] = {
                key: self._shape(pipeline, workload) for key, workload in workloads.items()
            }
            self.findings[location] = list(pipeline.inspect(self._worker, model, list(workloads.values())))
        return self._shapes[location]

    def _as_served(self, label: str, model: LocalModel) -> LocalModel:
        """With what its server tells of it. One that fails keeps its cases, whose trials will say why."""
        if model.location not in self._served:
            self._served[model.location] = model
            try:
                self._progress.status(f"asking {label}")
                self._worker.call(calls.open_model, Case(label=label, model=model.info), model.location)
                if served := self._worker.backend.describe().server:
                    self._served[model.location] = LocalModel(model.location, served.model)
                self._shapes_on(label, self._served[model.location])
            except (InputError, WorkerLostError):
                raise
            except OvbenchError:
                self._unreachable.add(model.location)
        return self._served[model.location]

    def _fitted(self, case: Case, workload: Workload, shape: Shape | InputError) -> Shape | InputError:
        pipeline, users = registry.pipeline(case.model.kind), self._users
        # The later turns of a conversation are only guessed at, so their length refuses nothing yet.
        tokens = shape.input_tokens if isinstance(shape, Shape) and not workload.is_conversation else None
        shape = (
            pipeline.why_unloadable(case, users)
            or pipeline.why_workload_is_impossible(case, workload, tokens)
            or shape
        )
        if isinstance(shape, InputError) or case.model.format == "server":
            return shape
        shape = shape.model_copy(update={"batch": users or shape.batch})
        alone = Demand(shapes=(shape,), keep_history=workload.is_conversation)
        devices = self._expansion.interpreters[case.python].environment.devices
        fix = _FEWER_USERS if users else _FEWER_TOKENS
        return pipeline.why_memory_is_short(case, alone, devices, self._available_bytes, fix) or shape

    def _shape(self, pipeline: Pipeline, workload: Workload) -> Shape | InputError:
        try:
            return pipeline.shape(self._worker, workload)
        except InputError as error:
            return error


def _tokenizer_crashed(model: ModelInfo, environment: Environment, lost: WorkerLostError) -> InputError:
    cause = f"the tokenizer of {model.source} does not load: {lost.cause}"
    if release := tokenizer_is_newer(model, environment):
        return InputError(
            cause, f"OpenVINO {release} converted it. Upgrade openvino-genai, or export it again here."
        )
    return InputError(cause, "Export the model again with `ovbench export`.")


def _refuse_prompts_that_run_nowhere(
    expansion: Expansion, cases: Sequence[PreparedCase], skips: Sequence[Skip]
) -> None:
    """A sweep may have holes. A prompt that nothing can run is a mistake. Exact lengths are one axis."""

    def question(workload: Workload) -> str | None:
        return None if workload.input_tokens else workload.prompt.id

    running = {
        question(expansion.workloads[key]) for key in set().union(*(prepared.workloads for prepared in cases))
    }
    for skip in skips:
        if skip.workload and question(skip.workload) not in running:
            raise skip.reason
    if not cases:
        raise next(skip.reason for skip in skips if skip.failed)
