"""The cases of a plan, worked out and checked as far as can be without downloading or exporting a model."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ovbench import registry
from ovbench.devices import kind_of, resolve_device, runs_on_cpu_threads
from ovbench.models.recipe import PRESET, check_recipe
from ovbench.models.resolve import check_request
from ovbench.models.source import Source
from ovbench.runner.environments import Interpreter, survey
from ovbench.runner.exclude import kept_workloads
from ovbench.runner.locate import Located
from ovbench.runner.pipeline import pipeline_for
from ovbench.schema.axes import CASE_AXES
from ovbench.schema.base import content_id
from ovbench.schema.case import Adapter, Case, Scalar, Speculation, Workload
from ovbench.schema.errors import InputError, OvbenchError, TooLongError
from ovbench.schema.machine import Environment
from ovbench.schema.model import LANGUAGE_KINDS, ModelInfo, Recipe
from ovbench.schema.plan import NONE, Plan, split_label
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker


@dataclass(frozen=True)
class Skip:
    case: Case
    workload: Workload | None
    reason: OvbenchError
    failed: bool = False
    """It is possible, but its model could not be made."""


@dataclass
class Expansion:
    """The cases' models are stand-ins: each has its name, and the recipe that was asked for."""

    workloads: dict[str, Workload]
    runtime: str
    sources: dict[str, Source]
    adapters: dict[str, tuple[Adapter, Path]]
    own_environment: Environment = field(init=False)
    interpreters: dict[str | None, Interpreter] = field(default_factory=dict)
    cases: list[tuple[Case, tuple[str, ...]]] = field(default_factory=list)
    """Each with the ids of its workloads."""
    skips: list[Skip] = field(default_factory=list)
    absent_devices: dict[tuple[str | None, str], InputError] = field(default_factory=dict)
    """By Python environment and name."""


def expand(
    plan: Plan, located: Located, worker: Worker, runtime: str, *, skip_absent_devices: bool = False
) -> Expansion:
    """Multiply the plan's axes into cases, and set aside those that their settings rule out."""
    workloads = {workload.id: workload for workload in located.workloads}
    expansion = Expansion(workloads, runtime, located.sources, located.adapters)
    models = _labelled_models(plan, located.sources)
    _refuse_too_many_new_tokens(located.workloads, [source for _, source in models])
    local = [(label, source) for label, source in models if source.runs_in_worker]
    has_remote_models = len(local) < len(models)
    cases: list[Case] = registry.offered("servers")(plan, models) if has_remote_models else []
    expansion.own_environment = worker.call(calls.environment)
    if local:
        cases += _local_cases(plan, local, expansion, worker, skip_absent_devices)
    if has_remote_models:
        expansion.interpreters.setdefault(None, Interpreter(None, None, expansion.own_environment))
        # As they were given, since the first is the baseline of a comparison.
        order = [(label, source.typed) for label, source in models]
        cases.sort(key=lambda case: order.index((case.label, case.model.source)))
    _keep_the_possible(plan, cases, expansion)
    return expansion


def _local_cases(
    plan: Plan,
    models: Sequence[tuple[str, Source]],
    expansion: Expansion,
    worker: Worker,
    skip_absent_devices: bool,
) -> list[Case]:
    drafts, adapters = _drafts(plan, expansion), _adapters(plan, expansion)
    expansion.interpreters = {
        each.name: each for each in survey(plan.python, expansion.runtime, expansion.own_environment)
    }
    speculations = _speculations(plan, drafts, expansion.own_environment)
    cases: list[Case] = []
    for python, interpreter in expansion.interpreters.items():
        devices = _devices(plan, interpreter, expansion, skip_absent_devices)
        settings = {device: list(_device_settings(plan, device, devices)) for device in devices}
        if interpreter.executable is None:
            present = [device for device in devices if (python, device) not in expansion.absent_devices]
            _check_properties({device: settings[device] for device in present}, worker)
        # An IR is the same under every --weights, so the recipes are told apart first.
        variants = dict.fromkeys(
            (label, source.typed, _recipe(plan, source, weights, method, device, expansion), device)
            for (label, source), weights, method, device in itertools.product(
                models, plan.weights or (None,), plan.compression or (None,), devices
            )
        )
        for label, typed, recipe, device in variants:
            model = _stand_in(expansion.sources[typed], recipe)
            axes = (
                settings[device],
                plan.prefix_cache,
                plan.compile_cache or ("off",),
                speculations,
                adapters,
            )
            for (threads, properties), prefix_cache, compile_cache, speculation, lora in itertools.product(
                *axes
            ):
                case = Case(
                    label=label,
                    model=model,
                    device=device,
                    threads=threads,
                    properties=properties,
                    prefix_cache=prefix_cache,
                    compile_cache=compile_cache,
                    speculation=speculation,
                    lora=lora,
                    scheduler_config=plan.scheduler_config,
                    pooling=plan.pooling,
                    python=python,
                )
                cases.append(case)
    return cases


def _devices(plan: Plan, interpreter: Interpreter, expansion: Expansion, skip_absent: bool) -> list[str]:
    devices = []
    for typed in plan.device:
        try:
            devices.append(resolve_device(typed, interpreter.environment.devices))
        except InputError as absent:
            if not skip_absent:
                raise
            # Its cases are made all the same, for the exclude rules to match.
            expansion.absent_devices[interpreter.name, typed.upper()] = absent
            devices.append(typed.upper())
    return list(dict.fromkeys(devices))


def _keep_the_possible(plan: Plan, cases: Sequence[Case], expansion: Expansion) -> None:
    for case, kept in zip(cases, kept_workloads(plan.exclude, cases, expansion.workloads), strict=True):
        reason = expansion.absent_devices.get((case.python, case.device))
        reason = reason or pipeline_for(case.model.kind).why_case_is_impossible(case)
        if kept and reason:
            expansion.skips.append(Skip(case, None, reason))
        elif kept:
            expansion.cases.append((case, kept))
    if expansion.cases or expansion.absent_devices:
        return
    if expansion.skips:
        raise expansion.skips[0].reason
    raise InputError("the plan excludes every case.", "Remove an exclude rule.")


def _refuse_too_many_new_tokens(workloads: Sequence[Workload], models: Sequence[Source]) -> None:
    longest = max(source.context_length or math.inf for source in models)
    fewest = min((workload.max_new_tokens for workload in workloads), default=0)
    if fewest >= longest and models[0].kind in LANGUAGE_KINDS:
        raise TooLongError(
            f"{fewest:,} new tokens were asked for, but this model holds {longest:,} with the prompt.",
            "Lower --max-new-tokens.",
        )


def _labelled_models(plan: Plan, sources: Mapping[str, Source]) -> list[tuple[str, Source]]:
    located = [(label, sources[typed]) for label, typed in map(split_label, plan.models)]
    uses = Counter(source.name for label, source in located if not label)
    return [
        (label or (source.name if uses[source.name] == 1 else source.typed), source)
        for label, source in located
    ]


def _stand_in(source: Source, recipe: Recipe | None) -> ModelInfo:
    return ModelInfo(
        source=source.typed,
        name=source.name,
        format=source.format,
        kind=source.kind,
        recipe=recipe,
        activations=source.activations(),
        context_length=source.context_length,
    )


def _recipe(
    plan: Plan, source: Source, weights: str | None, method: str | None, device: str, expansion: Expansion
) -> Recipe | None:
    """None uses an IR as it is."""
    options = plan.model_dump(include={"group_size", "ratio", "symmetric"}, exclude_none=True)
    options |= {"compression": method} if method else {}
    if source.calibration and method not in ("plain", PRESET):
        options["calibration"] = content_id(source.calibration)
    # Beside a model that can be exported, the export options are meant for that one.
    meant_for_another = any(expansion.sources[split_label(model)[1]].needs_export for model in plan.models)
    if not source.needs_export and (meant_for_another or not (weights or options or plan.random_weights)):
        return None
    # An IR cannot take the advice to add --weights, so it is held against what these options mean.
    means_int4 = not source.needs_export and options.keys() - {"symmetric"}
    weights = weights or ("int4-npu" if kind_of(device) == "NPU" else "int4" if means_int4 else "int8")
    options = _meant_for(plan, weights, options)
    recipe = Recipe.model_validate({"weights": weights, "random_weights": plan.random_weights, **options})
    check_recipe(recipe)
    check_request(source, recipe)
    return recipe


def _meant_for(plan: Plan, weights: str, options: dict[str, object]) -> dict[str, object]:
    """In a sweep, an export drops an option that it cannot take only if another export takes it."""
    options = dict(options)
    if not weights.startswith("int4") and any(other.startswith("int4") for other in plan.weights):
        for key in ("group_size", "ratio", "compression", "calibration"):
            options.pop(key, None)
    if not weights.startswith("int") and any(other.startswith("int") for other in plan.weights):
        options.pop("symmetric", None)
    if options.get("compression") == PRESET and any(other != PRESET for other in plan.compression):
        return {"compression": PRESET}
    return options


def _device_settings(
    plan: Plan, device: str, devices: Sequence[str]
) -> Iterator[tuple[int | None, dict[str, Scalar]]]:
    # In a sweep over CPU and GPU, the settings for cores are meant for the CPU.
    has_cores = runs_on_cpu_threads(device) or not any(map(runs_on_cpu_threads, devices))
    named: dict[str, Sequence[Scalar]] = {
        axis.property: [axis.openvino_values.get(value, value) for value in values]
        for axis in CASE_AXES
        if axis.property and (values := getattr(plan, axis.key)) and (has_cores or not axis.only_cpu)
    }
    axes = named | plan.set
    counts = (has_cores and plan.threads) or (None,)
    for threads, chosen in itertools.product(counts, itertools.product(*axes.values())):
        yield threads, dict(zip(axes, chosen, strict=True))


def _check_properties(
    settings: dict[str, list[tuple[int | None, dict[str, Scalar]]]], worker: Worker
) -> None:
    """A value that no device takes is a mistake. One that only some take fails just those cases."""
    devices_by_setting: dict[tuple[str, Scalar], dict[str, None]] = {}
    for device, combinations in settings.items():
        for setting in (setting for _, properties in combinations for setting in properties.items()):
            devices_by_setting.setdefault(setting, {})[device] = None
    anything = ModelInfo(source="", name="")
    for (key, value), devices in devices_by_setting.items():
        refusals = []
        for device in devices:
            try:
                worker.call(
                    calls.check_case, Case(label="", model=anything, device=device, properties={key: value})
                )
            except InputError as refusal:
                refusals.append(refusal)
        if len(refusals) == len(devices):
            raise refusals[0]


def _drafts(plan: Plan, expansion: Expansion) -> list[ModelInfo | None]:
    return [
        None if typed.lower() == NONE else _stand_in(expansion.sources[typed], None)
        for typed in plan.draft_model or (NONE,)
    ]


def _speculations(
    plan: Plan, drafts: Sequence[ModelInfo | None], environment: Environment
) -> list[Speculation | None]:
    device = resolve_device(plan.draft_device, environment.devices) if plan.draft_device else None
    speculations: list[Speculation | None] = []
    for draft, lookup in itertools.product(drafts, plan.prompt_lookup or (False,)):
        ngram = plan.lookup_ngram if lookup else None
        guessing = [
            Speculation(
                tokens=count,
                draft=draft,
                lookup_ngram=ngram,
                draft_device=device if draft else None,
                confidence=plan.assistant_confidence if draft else None,
            )
            for count in plan.assistant_tokens
        ]
        speculations += guessing if draft or lookup else [None]
    return speculations


def _adapters(plan: Plan, expansion: Expansion) -> list[Adapter | None]:
    adapters: list[Adapter | None] = []
    for typed in plan.lora or (NONE,):
        if typed.lower() == NONE:
            adapters.append(None)
            continue
        adapter, _ = expansion.adapters[typed]
        for other in filter(None, adapters):
            if (other.content_hash, other.alpha) == (adapter.content_hash, adapter.alpha):
                raise InputError(
                    f"the LoRA adapters {other.source} and {typed} have the same tensors and scale.",
                    "They would be one case. Leave one out.",
                )
        adapters.append(adapter.model_copy(update={"mode": plan.lora_mode}))
    return adapters
