"""Multiply a plan's axes into cases, and check them as far as can be without downloading or exporting.

A case is one model on one device with one set of settings, and needs a process of its own. A workload is what
is asked of a loaded case, such as a prompt with its lengths. Until the models are made (downloaded or
exported), each case holds a stand-in for its model, with only the name and the recipe for the export.

An axis is an option with a list of values to sweep. `typed` is a name as the user typed it, and
`runs_in_worker` is false for a model on a server.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ovbench import registry
from ovbench.devices import resolve_device
from ovbench.models.heads import has_mtp_head, head_as_draft, no_mtp_head_error, why_head_does_not_fit
from ovbench.models.source import Source
from ovbench.runner.device_settings import refuse_unusable_properties, settings_for_device
from ovbench.runner.environments import Interpreter, survey_interpreters
from ovbench.runner.exclude import kept_workloads
from ovbench.runner.locate import Located
from ovbench.runner.pipeline import pipeline_for
from ovbench.runner.recipes import recipe_for
from ovbench.schema.case import Adapter, Case, Speculation, Workload
from ovbench.schema.errors import InputError, OvbenchError, TooLongError
from ovbench.schema.machine import Environment
from ovbench.schema.model import LANGUAGE_KINDS, ModelInfo, Recipe
from ovbench.schema.plan import MTP, NONE, Plan, split_label
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker


@dataclass(frozen=True)
class Skip:
    """Something that the plan asks for and that will not be run."""

    case: Case
    workload: Workload | None
    """The workload that is skipped, or None for the whole case."""
    reason: OvbenchError
    failed: bool = False
    """Whether the case is possible, but its model could not be made."""


@dataclass
class Expansion:
    """The cases of a plan, with stand-ins for their models, and all that they refer to."""

    workloads: dict[str, Workload]
    """The workloads by id."""
    runtime: str
    """The name of the module that gives a worker process its backend."""
    sources: dict[str, Source]
    """Where each model comes from, by the name that was typed."""
    adapters: dict[str, tuple[Adapter, Path]]
    """Each LoRA adapter and its file, by the name that was typed."""
    timeout_s: float
    """The plan's --timeout, which also holds for a question to a server before the run."""
    own_environment: Environment = field(init=False)
    """The versions and devices of the Python environment that we run in."""
    interpreters: dict[str | None, Interpreter] = field(default_factory=dict)
    """The Python environments by name, which is what `Case.python` holds."""
    cases: list[tuple[Case, tuple[str, ...]]] = field(default_factory=list)
    """Each case, with the ids of its workloads."""
    skips: list[Skip] = field(default_factory=list)
    absent_devices: dict[tuple[str | None, str], InputError] = field(default_factory=dict)
    """The error for each device that is missing, by the names of the Python environment and the device."""


class _ModelVariant(NamedTuple):
    """One export of one model, on one device."""

    label: str
    typed: str
    recipe: Recipe | None
    device: str


def expand(
    plan: Plan, located: Located, worker: Worker, runtime: str, *, skip_absent_devices: bool = False
) -> Expansion:
    """Multiply the plan's axes into cases, and set aside those that their settings rule out.

    A device that this machine lacks is an error, unless `skip_absent_devices` lets its cases be skipped.
    """
    workloads = {workload.id: workload for workload in located.workloads}
    expansion = Expansion(workloads, runtime, located.sources, located.adapters, plan.timeout)
    models = _labelled_models(plan, located.sources)
    _refuse_too_many_new_tokens(located.workloads, [source for _, source in models])
    local_models = [(label, source) for label, source in models if source.runs_in_worker]
    has_servers = len(local_models) < len(models)

    cases: list[Case] = []
    if has_servers:
        server_cases = registry.offered("servers")
        cases += server_cases(plan, models)
    expansion.own_environment = worker.call(calls.environment)
    if local_models:
        cases += _local_cases(plan, local_models, expansion, worker, skip_absent_devices)
    if has_servers:
        expansion.interpreters.setdefault(None, Interpreter(None, None, expansion.own_environment))
        # Keep the order in which the models were given, since the first is the baseline of a comparison.
        order = [(label, source.typed) for label, source in models]
        cases.sort(key=lambda case: order.index((case.label, case.model.source)))
    _add_cases_and_skips(plan, cases, expansion)
    return expansion


def _labelled_models(plan: Plan, sources: Mapping[str, Source]) -> list[tuple[str, Source]]:
    """Pair each model with its label: the given one, or else its name, or its path if two have that name."""
    models = []
    for argument in plan.models:
        label, typed = split_label(argument)
        models.append((label, sources[typed]))

    name_counts = Counter(source.name for label, source in models if not label)
    labelled = []
    for label, source in models:
        if label:
            labelled.append((label, source))
        elif name_counts[source.name] == 1:
            labelled.append((source.name, source))
        else:
            labelled.append((source.typed, source))
    return labelled


def _refuse_too_many_new_tokens(workloads: Sequence[Workload], models: Sequence[Source]) -> None:
    """Refuse a plan in which even the shortest output would fill the context of every model."""
    longest_context = max(source.context_length or math.inf for source in models)
    fewest_tokens = min((workload.max_new_tokens for workload in workloads), default=0)
    if fewest_tokens >= longest_context and models[0].kind in LANGUAGE_KINDS:
        raise TooLongError(
            f"{fewest_tokens:,} new tokens were asked for, "
            f"but this model holds {longest_context:,} with the prompt.",
            "Lower --max-new-tokens.",
        )


def _local_cases(
    plan: Plan,
    models: Sequence[tuple[str, Source]],
    expansion: Expansion,
    worker: Worker,
    skip_absent_devices: bool,
) -> list[Case]:
    """Make the cases of the models that are not on a server. This also fills in `expansion.interpreters`."""
    adapters = _adapters(plan, expansion)
    interpreters = survey_interpreters(plan.python, expansion.runtime, expansion.own_environment)
    expansion.interpreters = {interpreter.name: interpreter for interpreter in interpreters}
    compile_caches = plan.compile_cache or ("off",)

    cases = []
    for python, interpreter in expansion.interpreters.items():
        devices = _devices(plan, interpreter, expansion, skip_absent_devices)
        settings_by_device = {device: settings_for_device(plan, device, devices) for device in devices}
        # The worker runs in our own environment, so it cannot tell which properties another one takes.
        if interpreter.executable is None:
            present = [device for device in devices if (python, device) not in expansion.absent_devices]
            refuse_unusable_properties({device: settings_by_device[device] for device in present}, worker)

        for variant in _model_variants(plan, models, devices, expansion.sources):
            model = stand_in_for(expansion.sources[variant.typed], variant.recipe)
            drafts = _draft_models(plan, model, expansion)
            speculations = _speculations(plan, drafts, expansion.own_environment)
            combinations = itertools.product(
                settings_by_device[variant.device], plan.prefix_cache, compile_caches, speculations, adapters
            )
            for settings, prefix_cache, compile_cache, speculation, adapter in combinations:
                case = Case(
                    label=variant.label,
                    model=model,
                    device=variant.device,
                    threads=settings.threads,
                    properties=settings.properties,
                    prefix_cache=prefix_cache,
                    compile_cache=compile_cache,
                    speculation=speculation,
                    lora=adapter,
                    scheduler_config=plan.scheduler_config,
                    pooling=plan.pooling,
                    python=python,
                )
                cases.append(case)
    return cases


def _devices(plan: Plan, interpreter: Interpreter, expansion: Expansion, skip_absent: bool) -> list[str]:
    """Resolve the plan's devices in one environment. An absent one raises, unless `skip_absent` is set."""
    devices = []
    for typed in plan.device:
        try:
            devices.append(resolve_device(typed, interpreter.environment.devices))
        except InputError as error:
            if not skip_absent:
                raise
            # The absent device's cases are made all the same, for the exclude rules to match.
            expansion.absent_devices[interpreter.name, typed.upper()] = error
            devices.append(typed.upper())
    return list(dict.fromkeys(devices))


def _model_variants(
    plan: Plan, models: Sequence[tuple[str, Source]], devices: Sequence[str], sources: Mapping[str, Source]
) -> list[_ModelVariant]:
    """List the distinct combinations of model, export recipe and device."""
    all_weights = plan.weights or (None,)
    compressions = plan.compression or (None,)
    variants = []
    for label, source in models:
        for weights, compression, device in itertools.product(all_weights, compressions, devices):
            recipe = recipe_for(
                plan, source, weights=weights, compression=compression, device=device, sources=sources
            )
            variants.append(_ModelVariant(label, source.typed, recipe, device))
    # A model that has been exported already is the same under every --weights.
    return list(dict.fromkeys(variants))


def stand_in_for(source: Source, recipe: Recipe | None) -> ModelInfo:
    """Describe a model as far as that is known before it is made."""
    return ModelInfo(
        source=source.typed,
        name=source.name,
        format=source.format,
        kind=source.kind,
        recipe=recipe,
        activations=source.activations(),
        context_length=source.context_length,
    )


def _draft_models(plan: Plan, model: ModelInfo, expansion: Expansion) -> list[ModelInfo | None]:
    """List stand-ins for the draft models to try with `model`. None means running without one."""
    drafts: list[ModelInfo | None] = []
    for typed in plan.draft_model or (NONE,):
        if typed.lower() == NONE:
            drafts.append(None)
        elif typed.lower() == MTP:
            # The head is in the very export that it drafts for.
            drafts.append(model.model_copy(update={"name": MTP, "head": "mtp"}))
        else:
            source = expansion.sources[typed]
            drafts.append(stand_in_for(source, None).model_copy(update={"head": head_as_draft(source)}))
    return drafts


def _speculations(
    plan: Plan, drafts: Sequence[ModelInfo | None], environment: Environment
) -> list[Speculation | None]:
    """List the settings of speculative decoding to try. None means plain decoding."""
    draft_device = None
    if plan.draft_device:
        draft_device = resolve_device(plan.draft_device, environment.devices)
    speculations: list[Speculation | None] = []
    for draft, uses_lookup in itertools.product(drafts, plan.prompt_lookup or (False,)):
        if draft or uses_lookup:
            speculations += _for_each_draft_length(plan, draft, draft_device, uses_lookup)
        else:
            speculations.append(None)
    return speculations


def _for_each_draft_length(
    plan: Plan, draft: ModelInfo | None, draft_device: str | None, uses_lookup: bool
) -> Iterator[Speculation]:
    """Yield the settings for one source of draft tokens, with each value of --assistant-tokens."""
    lookup_ngram = plan.lookup_ngram if uses_lookup else None
    for tokens in plan.assistant_tokens:
        if draft:
            yield Speculation(
                tokens=tokens,
                draft=draft,
                lookup_ngram=lookup_ngram,
                draft_device=draft_device,
                confidence=plan.assistant_confidence,
                tree_depth=plan.tree_depth,
                branching_factor=plan.branching_factor,
            )
        else:
            yield Speculation(tokens=tokens, lookup_ngram=lookup_ngram)


def _adapters(plan: Plan, expansion: Expansion) -> list[Adapter | None]:
    """List the LoRA adapters to try, and refuse two equal ones. None means running without one."""
    adapters: list[Adapter | None] = []
    for typed in plan.lora or (NONE,):
        if typed.lower() == NONE:
            adapters.append(None)
            continue
        adapter, _ = expansion.adapters[typed]
        for other in adapters:
            if other and other.content_hash == adapter.content_hash and other.alpha == adapter.alpha:
                raise InputError(
                    f"the LoRA adapters {other.source} and {typed} have the same tensors and scale.",
                    "They would be one case. Leave one out.",
                )
        adapters.append(adapter.model_copy(update={"mode": plan.lora_mode}))
    return adapters


def _why_head_is_wrong(case: Case, sources: Mapping[str, Source]) -> InputError | None:
    """Return an error if the case's draft head does not exist, or was made for another model."""
    draft = case.speculation.draft if case.speculation else None
    if draft is None:
        return None
    draft_source = sources[draft.source]
    if draft.head == "mtp" and not has_mtp_head(draft_source):
        return no_mtp_head_error(draft_source)
    return why_head_does_not_fit(sources[case.model.source], draft_source)


def _add_cases_and_skips(plan: Plan, cases: Sequence[Case], expansion: Expansion) -> None:
    """Put each case that is not excluded into `expansion.cases`, or into its `skips` if it cannot run.

    Raise if no case is left, unless a device is absent, which another host of a fleet may have.
    """
    kept_by_case = kept_workloads(plan.exclude, cases, expansion.workloads)
    for case, workload_ids in zip(cases, kept_by_case, strict=True):
        if not workload_ids:
            continue
        reason = expansion.absent_devices.get((case.python, case.device))
        if reason is None:
            reason = _why_head_is_wrong(case, expansion.sources)
        if reason is None:
            reason = pipeline_for(case.model.kind).why_case_is_impossible(case)
        if reason:
            expansion.skips.append(Skip(case, None, reason))
        else:
            expansion.cases.append((case, workload_ids))

    if expansion.cases or expansion.absent_devices:
        return
    if expansion.skips:
        raise expansion.skips[0].reason
    raise InputError("the plan excludes every case.", "Remove an exclude rule.")
