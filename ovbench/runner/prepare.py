"""Make the cases of an Expansion ready: export each model once, and check each prompt with its tokenizer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.analysis.findings import CASE_FAILED
from ovbench.host.memory import available_bytes
from ovbench.models.estimate import check_makeable, with_estimated_weights
from ovbench.models.resolve import locate_for, materialize
from ovbench.models.source import Source
from ovbench.runner.environments import runtime_for, tokenizer_is_newer
from ovbench.runner.expand import Expansion, Skip
from ovbench.runner.fit import Fitter, models_of
from ovbench.runner.pipeline import Pipeline, pipeline_for
from ovbench.runner.session import PreparedCase
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.machine import Environment
from ovbench.schema.model import LocalModel, ModelInfo, Recipe, require_alike
from ovbench.schema.plan import Plan
from ovbench.schema.progress import Progress
from ovbench.schema.record import CASE_SKIPPED, CaseFinding
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker, WorkerKilledError, WorkerLostError

_NAMED_CASES = 3
_REFERENCE_RECIPE = Recipe(weights="fp32")


@dataclass(frozen=True)
class PreparedRun:
    cases: list[PreparedCase]
    findings: tuple[Finding, ...]
    """Of what was skipped."""
    model_findings: tuple[CaseFinding, ...]
    possible: Sequence[tuple[Case, tuple[str, ...]]] = ()
    """The cases as the plan asked for them, each with the ids of the workloads that it can run."""
    unmade: Sequence[Case] = ()
    """In a dry run: those of them that only an estimate has checked."""
    reference: ModelInfo | None = None
    """The model that gave the cases' `expected` values."""


def prepare(
    expansion: Expansion,
    worker: Worker,
    progress: Progress,
    users: int | None = None,
    *,
    isolate: bool = False,
    dry_run: bool = False,
) -> PreparedRun:
    """`users` is for a load test: the most requests at once, each as long as the longest.

    `isolate` gives each prompt a process of its own. A dry run makes no model and asks no server.
    """
    fitter = Fitter(expansion, users)
    preparer = _Preparer(expansion, worker, progress, fitter)
    skips = preparer.skips
    hopeful = _without_foreseen_skips(expansion, fitter, skips)
    _refuse_prompts_that_run_nowhere(expansion, hopeful, skips)
    cases: dict[tuple[str, ...], PreparedCase] = {}
    possible = []
    unmade = []
    for stand_in, workload_ids in hopeful:
        try:
            if dry_run and not fitter.has_models(stand_in):
                preparer.check_unmade(stand_in)
                possible.append((stand_in, workload_ids))
                unmade.append(stand_in)
            elif made := list(preparer.cases(stand_in, workload_ids, isolate)):
                possible.append((stand_in, tuple(key for prepared in made for key in prepared.workloads)))
                cases |= {(prepared.case_id, *prepared.workloads): prepared for prepared in made}
        except WorkerKilledError:
            raise
        except WorkerLostError as lost:
            if not stand_in.model.runs_in_worker:
                raise
            raise _tokenizer_crashed(
                preparer.make(stand_in.model).info, expansion.own_environment, lost
            ) from None
        except OvbenchError as error:
            if not stand_in.model.runs_in_worker:
                raise
            # A model that cannot be made costs its own cases, unless that leaves none.
            skips.append(Skip(stand_in, None, error, failed=True))
    _refuse_prompts_that_run_nowhere(expansion, possible, skips)
    about_models = [
        CaseFinding(
            finding=finding,
            case_ids=tuple({each.case_id: 0 for each in cases.values() if each.location == location}),
        )
        for location, found in preparer.findings.items()
        for finding in found
    ]
    return PreparedRun(
        list(cases.values()), tuple(skip_findings(skips)), tuple(about_models), possible, unmade
    )


def _without_foreseen_skips(
    expansion: Expansion, fitter: Fitter, skips: list[Skip]
) -> list[tuple[Case, tuple[str, ...]]]:
    """Add to `skips` what needs no model to be ruled out, and return the rest."""
    hopeful = []
    for stand_in, workload_ids in expansion.cases:
        foreseen = fitter.foreseen_skips(stand_in, workload_ids)
        skips += foreseen.values()
        if left := tuple(key for key in workload_ids if key not in foreseen):
            hopeful.append((stand_in, left))
    return hopeful


def locate_reference(plan: Plan, expansion: Expansion, *, any_kind: bool) -> Source:
    """Refuse a --reference that is not there, is of another kind, or does not fit in memory."""
    typed = str(plan.reference)
    to_rerank = any(workload.documents for workload in expansion.workloads.values())
    source = expansion.sources.get(typed) or locate_for(plan, typed, any_kind=any_kind, to_rerank=to_rerank)
    require_alike({case.model.source: case.model.kind for case, _ in expansion.cases} | {typed: source.kind})
    as_run = ModelInfo(source=typed, name=source.name, recipe=_REFERENCE_RECIPE)
    needed_bytes = with_estimated_weights(source, as_run).size_bytes or 0
    if needed_bytes > (room_bytes := available_bytes()):
        precision = " in float32" if source.needs_export else ""
        raise InputError(
            f"the reference {typed} takes {needed_bytes / 2**30:,.1f} GiB{precision}, "
            f"but this machine has {room_bytes / 2**30:,.1f} GiB of memory available.",
            "Give an fp16 or int8 export of it as the --reference, or free some memory.",
        )
    return source


def reference_model(source: Source, progress: Progress) -> LocalModel:
    return materialize(source, _REFERENCE_RECIPE if source.needs_export else None, progress)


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

    def __init__(self, expansion: Expansion, worker: Worker, progress: Progress, fitter: Fitter) -> None:
        self.skips = list(expansion.skips)
        self._fitter = fitter
        self._expansion = expansion
        self._worker = worker
        self._progress = progress
        self._made: dict[tuple[str, Recipe | None], LocalModel | OvbenchError] = {}
        self._makeable: set[tuple[str, Recipe | None]] = set()
        self._shapes: dict[str, dict[str, Shape | InputError]] = {}
        self._served: dict[str, LocalModel] = {}
        self._unreachable: set[str] = set()
        self.findings: dict[str, list[Finding]] = {}

    def cases(self, stand_in: Case, workload_ids: Sequence[str], isolate: bool) -> Iterator[PreparedCase]:
        """Conversations need a cache that single prompts must not meet, so they get their own process."""
        expansion, model, guessing = self._expansion, self.make(stand_in.model), stand_in.speculation
        if not model.info.runs_in_worker:
            model = self._as_served(stand_in.label, model)
        adapter = None
        if stand_in.lora:
            from ovbench.models.adapter import check_adapter_fits

            _, adapter = expansion.adapters[stand_in.lora.source]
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
            shape = self._fitter.fitted(case, expansion.workloads[key], shapes[key])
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

    def check_unmade(self, stand_in: Case) -> None:
        """Raise what making the case's models would raise before it began."""
        for model in models_of(stand_in):
            key = (model.source, model.recipe)
            if key not in self._makeable and not self._fitter.has_model(model):
                check_makeable(self._expansion.sources[model.source], model.recipe)
            self._makeable.add(key)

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
            pipeline = pipeline_for(model.info.kind)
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
    expansion: Expansion, cases: Sequence[tuple[Case, tuple[str, ...]]], skips: Sequence[Skip]
) -> None:
    """A sweep may have holes. A prompt that nothing can run is a mistake. Exact lengths are one axis."""

    def question(workload: Workload) -> str | None:
        return None if workload.input_tokens else workload.prompt.id

    running_ids = {key for _, workload_ids in cases for key in workload_ids}
    asked = {question(expansion.workloads[key]) for key in running_ids}
    for skip in skips:
        if skip.workload and question(skip.workload) not in asked:
            raise skip.reason
    if not cases:
        failures = [skip for skip in skips if skip.failed]
        raise (failures or skips)[0].reason
