"""Make a plan's cases ready to run: make each model once, and check each workload with its tokenizer.

To make a model is to download or export it. Until then, a case (a model with its settings) is a "stand-in",
which has only the model's name and export recipe. A workload is a prompt with its lengths. What cannot run
becomes a `Skip`, and then a finding, which is a note in the report. `runs_in_worker` is false for a model on
a server, and a pipeline is the code for one kind of model.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ovbench.analysis.findings import CASE_FAILED
from ovbench.devices import kind_of
from ovbench.models.adapter import check_adapter_fits
from ovbench.models.estimate import check_download_or_export
from ovbench.models.resolve import materialize
from ovbench.runner.environments import Interpreter, newer_tokenizer_release, runtime_for
from ovbench.runner.expand import Expansion, Skip
from ovbench.runner.fit import Fitter
from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.session import PreparedCase
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.machine import Environment
from ovbench.schema.model import LocalModel, ModelInfo, Recipe
from ovbench.schema.progress import Progress
from ovbench.schema.record import CASE_SKIPPED, CaseFinding
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker, WorkerKilledError, WorkerLostError

_MOST_NAMED_CASES = 3

_CaseWithWorkloads = tuple[Case, tuple[str, ...]]
"""A case, and the ids of its workloads."""
_ModelKey = tuple[str, Recipe | None]
"""A model's name as it was typed, and its export recipe."""


class _Sized(NamedTuple):
    """A workload as a model is to run it, and the most room that it takes."""

    workload: Workload
    shape: Shape


@dataclass(frozen=True)
class PreparedRun:
    cases: list[PreparedCase]
    """One entry for each process of a round. A case has several if its workloads need separate processes."""
    findings: tuple[Finding, ...]
    """What was skipped, and why."""
    model_findings: tuple[CaseFinding, ...]
    """What a look at the models has found, such as things that would spoil their output."""
    possible: Sequence[_CaseWithWorkloads] = ()
    """The cases as the plan asked for them, each with the ids of the workloads that it can run."""
    unmade: Sequence[Case] = ()
    """In a dry run, those of the possible cases that only an estimate has checked."""
    reference: ModelInfo | None = None
    """The --reference model, where its outputs were added to the cases as `expected`."""


def prepare(
    expansion: Expansion,
    worker: Worker,
    progress: Progress,
    users: int | None = None,
    *,
    isolate: bool = False,
    dry_run: bool = False,
) -> PreparedRun:
    """Make the models, and sort the cases and their workloads into what can run and what is skipped.

    `users` is for a load test: the most requests at once, each as long as the longest. `isolate` gives each
    prompt a process of its own. A dry run makes no model and asks no server.

    Raise if a prompt can run on no case, or if no case is left.
    """
    fitter = Fitter(expansion, users)
    preparer = _Preparer(expansion, worker, progress, fitter)
    skips = preparer.skips
    candidates = _without_foreseen_skips(expansion, fitter, skips)
    _refuse_prompts_that_run_nowhere(expansion, candidates, skips)

    prepared_cases: list[PreparedCase] = []
    possible = []
    unmade = []
    for stand_in, workload_ids in candidates:
        try:
            if dry_run and not fitter.has_models(stand_in):
                preparer.check_unmade(stand_in)
                possible.append((stand_in, workload_ids))
                unmade.append(stand_in)
            elif processes := preparer.prepare_case(stand_in, workload_ids, isolate):
                possible.append((stand_in, _workload_ids_of(processes)))
                prepared_cases += processes
        except WorkerKilledError:
            raise
        except WorkerLostError as lost:
            if not stand_in.model.runs_in_worker:
                raise
            # The worker has only opened the tokenizer, so that is what crashed.
            model = preparer.make(stand_in.model)
            raise _tokenizer_crash_error(model.info, expansion.own_environment, lost) from None
        except OvbenchError as error:
            if not stand_in.model.runs_in_worker:
                raise
            # A model that cannot be made costs its own cases, unless that leaves none.
            skips.append(Skip(stand_in, None, error, failed=True))
    _refuse_prompts_that_run_nowhere(expansion, possible, skips)

    prepared_cases = _without_duplicates(prepared_cases)
    _note_raised_limits(prepared_cases, progress)
    return PreparedRun(
        cases=prepared_cases,
        findings=tuple(skip_findings(skips)),
        model_findings=_attached_to_cases(preparer.findings, prepared_cases),
        possible=possible,
        unmade=unmade,
    )


def _note_raised_limits(cases: Sequence[PreparedCase], progress: Progress) -> None:
    """Tell the user which models may write far more tokens than usual, before the wait for them."""
    limits_by_label: dict[str, list[int]] = defaultdict(list)
    for prepared in cases:
        for workload in prepared.workloads.values():
            if workload.has_raised_limit:
                limits_by_label[prepared.case.label].append(workload.max_new_tokens)
    for label, limits in limits_by_label.items():
        progress.note(
            f"{label} can think, so in eos mode it may write up to {max(limits):,} tokens, which can take "
            "long. --mode fixed gives the speeds alone, and --max-new-tokens another limit."
        )


def _workload_ids_of(processes: Sequence[PreparedCase]) -> tuple[str, ...]:
    workload_ids: list[str] = []
    for prepared in processes:
        workload_ids += prepared.workloads
    return tuple(workload_ids)


def _without_duplicates(cases: Sequence[PreparedCase]) -> list[PreparedCase]:
    """Keep one of the entries that have turned out to be the same case with the same workloads."""
    by_content = {(prepared.case_id, *prepared.workloads): prepared for prepared in cases}
    return list(by_content.values())


def _attached_to_cases(
    findings_by_location: Mapping[str, Sequence[Finding]], cases: Collection[PreparedCase]
) -> tuple[CaseFinding, ...]:
    """Give each finding about a model the ids of the cases that use that model."""
    case_findings = []
    for location, findings in findings_by_location.items():
        case_ids = [prepared.case_id for prepared in cases if prepared.location == location]
        distinct_ids = tuple(dict.fromkeys(case_ids))
        for finding in findings:
            case_findings.append(CaseFinding(finding=finding, case_ids=distinct_ids))
    return tuple(case_findings)


def _without_foreseen_skips(
    expansion: Expansion, fitter: Fitter, skips: list[Skip]
) -> list[_CaseWithWorkloads]:
    """Add to `skips` what can be ruled out without making a model, and return the rest."""
    candidates = []
    for stand_in, workload_ids in expansion.cases:
        foreseen = fitter.foreseen_skips(stand_in, workload_ids)
        skips.extend(foreseen.values())
        remaining_ids = tuple(key for key in workload_ids if key not in foreseen)
        if remaining_ids:
            candidates.append((stand_in, remaining_ids))
    return candidates


def skip_findings(skips: Sequence[Skip]) -> Iterator[Finding]:
    """Yield one finding for each distinct reason among the skips, which names the first few of its cases."""
    by_reason: dict[tuple[str, str, bool], list[Skip]] = defaultdict(list)
    for skip in skips:
        by_reason[skip.reason.cause, skip.reason.fix, skip.failed].append(skip)

    for (cause, fix, failed), group in by_reason.items():
        names = list(dict.fromkeys(f"{skip.case.label} on {skip.case.device}" for skip in group))
        cases = ", ".join(names[:_MOST_NAMED_CASES])
        if len(names) > _MOST_NAMED_CASES:
            cases += " and others"
        if failed:
            yield CASE_FAILED.finding(f"Not run for {cases}: {cause}", fix, combinations=len(group))
        else:
            yield CASE_SKIPPED.finding(f"Skipped for {cases}: {cause}", fix, combinations=len(group))


class _Preparer:
    """The models that have been made and examined, so that each is done once, however many cases use it.

    A model's "location" is its path on this machine, or the address of its server.
    """

    def __init__(self, expansion: Expansion, worker: Worker, progress: Progress, fitter: Fitter) -> None:
        self.skips = list(expansion.skips)
        self.findings: dict[str, list[Finding]] = {}
        """What the pipeline found in each model, by location."""
        self._fitter = fitter
        self._expansion = expansion
        self._worker = worker
        self._progress = progress
        self._made: dict[_ModelKey, LocalModel | OvbenchError] = {}
        self._makeable: set[_ModelKey] = set()
        # The keys of these four are locations.
        self._raised: dict[str, dict[str, _Sized]] = {}
        """The workloads whose limit is raised for a model that thinks, under the ids that they had."""
        self._shapes: dict[str, dict[str, Shape | InputError]] = {}
        self._served: dict[str, LocalModel] = {}
        self._unreachable: set[str] = set()

    def prepare_case(self, stand_in: Case, workload_ids: Sequence[str], isolate: bool) -> list[PreparedCase]:
        """Make a case's models, and return one entry for each process that its workloads need.

        The workloads that cannot run are added to `skips`.
        """
        model = self.make(stand_in.model)
        if not model.info.runs_in_worker:
            model = self._ask_server(stand_in.label, model)
        lora_location = self._checked_lora_location(stand_in, model)
        draft = None
        draft_location = None
        if stand_in.speculation and stand_in.speculation.draft:
            draft = self.make(stand_in.speculation.draft)
            draft_location = str(draft.path)
        interpreter = self._expansion.interpreters[stand_in.python]
        case = _with_made_models(stand_in, model, draft, interpreter)

        sized = self._fitting_workloads(case, model, workload_ids)
        runtime = runtime_for([case.model.source], self._expansion.runtime)
        fitting = {key: sized[key].workload for key in sized}
        processes = []
        for workloads in _split_into_processes(case, fitting, isolate):
            distinct_shapes = dict.fromkeys(sized[key].shape for key in workloads)
            demand = Demand(
                shapes=tuple(distinct_shapes),
                keep_history=any(workload.is_conversation for workload in workloads.values()),
                # Only the loaded model knows how many tokens a picture takes.
                open_ended=any(workload.image_count for workload in workloads.values()),
                draft_location=draft_location,
                lora_location=lora_location,
            )
            processes.append(
                PreparedCase(case.id, case, model.location, runtime, interpreter, workloads, demand)
            )
        return processes

    def check_unmade(self, stand_in: Case) -> None:
        """Raise the errors that making the case's models would raise before its real work, and make none."""
        for model in stand_in.models:
            key = (model.source, model.recipe)
            if key not in self._makeable and not self._fitter.has_model(model):
                check_download_or_export(self._expansion.sources[model.source], model.recipe)
            self._makeable.add(key)

    def make(self, stand_in: ModelInfo) -> LocalModel:
        """Download or export a model. A later call gives the same model, or raises the same error."""
        key = (stand_in.source, stand_in.recipe)
        if key not in self._made:
            source = self._expansion.sources[stand_in.source]
            try:
                self._made[key] = materialize(source, stand_in.recipe, self._progress)
            except OvbenchError as error:
                self._made[key] = error
        outcome = self._made[key]
        if isinstance(outcome, OvbenchError):
            raise outcome
        return outcome

    def _checked_lora_location(self, stand_in: Case, model: LocalModel) -> str | None:
        """Return the path of the case's LoRA adapter, if it has one. Raise if it does not fit the model."""
        if not stand_in.lora:
            return None
        _, file = self._expansion.adapters[stand_in.lora.source]
        check_adapter_fits(stand_in.lora, file, model)
        return str(file)

    def _fitting_workloads(
        self, case: Case, model: LocalModel, workload_ids: Sequence[str]
    ) -> dict[str, _Sized]:
        """Return the workloads that can run on the case, by id. Add the others to `skips`."""
        shapes = self._examine(case.label, model)
        raised_by_id = self._raised.get(model.location, {})
        fitting = {}
        for workload_id in workload_ids:
            workload = self._expansion.workloads[workload_id]
            outcome = self._fitter.fitted(case, workload, shapes[workload_id])
            if isinstance(outcome, InputError):
                self.skips.append(Skip(case, workload, outcome))
                continue
            fitting[workload_id] = _Sized(workload, outcome)
            # Where the room for thought does not fit, the usual limit still gives the speeds.
            if raised := raised_by_id.get(workload_id):
                outcome = self._fitter.fitted(case, raised.workload, raised.shape)
                if isinstance(outcome, Shape):
                    fitting[workload_id] = _Sized(raised.workload, outcome)
        return fitting

    def _examine(self, label: str, model: LocalModel) -> dict[str, Shape | InputError]:
        """Open a model in the worker, tokenize every workload, and note what the pipeline finds in it.

        Return for each workload id its shape, which is the most room that it takes, or why it does not fit.
        An unreachable server cannot count tokens, so its shapes have no input.
        """
        location = model.location
        workloads = self._expansion.workloads
        if location in self._unreachable:
            return {
                workload_id: Shape(input_tokens=0, new_tokens=workload.max_new_tokens)
                for workload_id, workload in workloads.items()
            }
        if location in self._shapes:
            return self._shapes[location]

        self._progress.status(f"checking the inputs against {label}")
        self._worker.call(calls.open_model, Case(label=label, model=model.info), location)
        pipeline = pipeline_for(model.info.kind)
        tailor = None
        if pipeline.tailor:
            tailor = pipeline.tailor(self._worker, model.info, self._expansion.timeout_s)
        shapes: dict[str, Shape | InputError] = {}
        raised_by_id = self._raised.setdefault(location, {})
        for workload_id, workload in workloads.items():
            try:
                shape = pipeline.shape(self._worker, workload)
                if tailor:
                    tailor.check(workload)
                    if raised := tailor.with_room_for_thought(workload, shape.input_tokens):
                        raised_by_id[workload_id] = _Sized(raised, pipeline.shape(self._worker, raised))
                shapes[workload_id] = shape
            except InputError as error:
                shapes[workload_id] = error
        self._shapes[location] = shapes
        self.findings[location] = list(pipeline.inspect(self._worker, model, list(workloads.values())))
        return shapes

    def _ask_server(self, label: str, model: LocalModel) -> LocalModel:
        """Return a server's model with what the server tells of it.

        If the server fails, the model is returned as it is. Its cases stay, and their trials say why.
        """
        location = model.location
        if location in self._served:
            return self._served[location]
        self._served[location] = model
        try:
            self._progress.status(f"asking {label}")
            self._worker.call(calls.open_model, Case(label=label, model=model.info), location)
            server = self._worker.backend.describe().server
            if server:
                self._served[location] = LocalModel(location, server.model)
            self._examine(label, self._served[location])
        except (InputError, WorkerLostError):
            raise
        except OvbenchError:
            self._unreachable.add(location)
        return self._served[location]


def _with_made_models(
    stand_in: Case, model: LocalModel, draft: LocalModel | None, interpreter: Interpreter
) -> Case:
    """Return the case with its real models in place of the stand-ins."""
    speculation = stand_in.speculation
    if speculation and speculation.draft and draft:
        if speculation.head == "mtp" and not draft.info.mtp_head:
            raise InputError(
                f"config.json of {draft.info.source} names an MTP head, but its export has none.",
                "Leave mtp out of --draft-model, or give a checkpoint with the head's weights.",
            )
        # The stand-in has the name that was asked for, which is "mtp" for the model's own head.
        draft_info = draft.info.as_draft().model_copy(update={"name": speculation.draft.name})
        speculation = speculation.model_copy(update={"draft": draft_info})
    # Another Python environment that is too old for the tokenizer gets its token ids from ours.
    borrows_tokenizer = False
    if interpreter.executable:
        borrows_tokenizer = newer_tokenizer_release(model.info, interpreter.environment) is not None
    return stand_in.model_copy(
        update={"model": model.info, "speculation": speculation, "borrows_tokenizer": borrows_tokenizer}
    )


def _split_into_processes(
    case: Case, workloads: Mapping[str, Workload], isolate: bool
) -> list[dict[str, Workload]]:
    """Divide a case's workloads among processes: first the single prompts, and then the conversations.

    A conversation reuses the work of its earlier turns from a cache, which single prompts must not use. With
    `isolate`, each prompt has a process of its own. An NPU is compiled for the longest output of its process,
    so a limit that was raised for thought would change the speed of the other workloads there.
    """
    conversations_last = sorted(workloads, key=lambda workload_id: workloads[workload_id].is_conversation)
    by_process: dict[tuple[bool, str | None, bool], dict[str, Workload]] = defaultdict(dict)
    for workload_id in conversations_last:
        workload = workloads[workload_id]
        isolated_prompt = workload.prompt.id if isolate else None
        is_compiled_apart = workload.has_raised_limit and kind_of(case.device) == "NPU"
        by_process[workload.is_conversation, isolated_prompt, is_compiled_apart][workload_id] = workload
    return list(by_process.values())


def _tokenizer_crash_error(model: ModelInfo, environment: Environment, lost: WorkerLostError) -> InputError:
    cause = f"the tokenizer of {model.source} does not load: {lost.cause}"
    if release := newer_tokenizer_release(model, environment):
        return InputError(
            cause, f"OpenVINO {release} converted it. Upgrade openvino-genai, or export it again here."
        )
    return InputError(cause, "Export the model again with `ovbench export`.")


def _refuse_prompts_that_run_nowhere(
    expansion: Expansion, cases: Sequence[_CaseWithWorkloads], skips: Sequence[Skip]
) -> None:
    """Raise a skip's reason if its prompt runs on none of these cases, or if there are no cases.

    A sweep may skip some combinations, but a prompt that nothing can run is a mistake.
    """
    running_ids: set[str] = set()
    for _, workload_ids in cases:
        running_ids.update(workload_ids)
    running_prompts = {_prompt_key(expansion.workloads[key]) for key in running_ids}
    for skip in skips:
        if skip.workload and _prompt_key(skip.workload) not in running_prompts:
            raise skip.reason

    if not cases:
        failures = [skip for skip in skips if skip.failed]
        if failures:
            raise failures[0].reason
        raise skips[0].reason


def _prompt_key(workload: Workload) -> str | None:
    """Return the prompt's id. The lengths of --input-tokens are one axis, so they all share the key None."""
    if workload.input_tokens:
        return None
    return workload.prompt.id
