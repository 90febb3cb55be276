"""What a Plan would run, and roughly for how long. Nothing is downloaded, exported or loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ovbench import registry
from ovbench.analysis.names import case_names
from ovbench.host.machine import describe_host
from ovbench.models.source import Source
from ovbench.registry import GENAI_RUNTIME
from ovbench.runner.expand import Skip, expand, runtime_for
from ovbench.runner.kinds import prompt_workloads
from ovbench.runner.prepare import skip_findings
from ovbench.runner.run import RunRequest
from ovbench.runner.schedule import DEFAULT_REPEATS, budget_s, first_schedule, rounds_of_three_repeats
from ovbench.schema.axes import Traits, case_traits
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.model import LANGUAGE_KINDS
from ovbench.schema.plan import Plan
from ovbench.schema.record import Schedule
from ovbench.worker.supervisor import Worker

# What one AVX2 core did with SmolLM2-135M. A faster machine, or a GPU, takes several times less.
_WEIGHT_BYTES_PER_S, _CORES_THAT_SATURATE_MEMORY = 4.5e9, 8
_PREFILL_WEIGHT_BYTES_PER_S = 35e9
_START_S, _LOAD_BYTES_PER_S = 3.0, 1e9
# A server is not asked, so nothing is known of it.
_SERVER_START_S, _SERVER_STEP_S, _SERVER_READ_TOKEN_S = 1.0, 1 / 30, 1 / 300
# A trial or a warm-up of a model that writes no text step by step.
_CALLS_S = 0.5
_TEMPLATE_TOKENS, _CHARACTERS_PER_TOKEN = 30, 4
# Of the source's size, which is nearly always 16 bits a weight.
_SIZE_SHARE = {"fp32": 2.0, "fp16": 1.0, "int8": 0.5, "int4": 0.3, "int4-npu": 0.3}
ESTIMATE_BASIS = (
    "a rough guess from model sizes and core count, or 30 tokens/s for a server, "
    "with any answer at full length, and without export or quality scoring"
)


@dataclass(frozen=True)
class Forecast:
    cases: list[Traits]
    workloads: int
    rounds: int | None
    """None where the budget decides."""
    repeats: int
    round_s: float
    estimated_s: float
    findings: list[Finding]


@dataclass
class _Work:
    """What one process of a case does."""

    workloads: int = 0
    calls: int = 0
    steps: float = 0
    tokens_read: float = 0
    """Those of prompts, and those that share a step with another sequence's."""
    impossible: list[tuple[Workload, InputError]] = field(default_factory=list)


def forecast(plan: Plan, runtime: str = GENAI_RUNTIME) -> Forecast:
    workloads, runtime = prompt_workloads(plan), runtime_for(plan.models, runtime)
    if plan.wants_quality:
        registry.offered("scoring")(RunRequest(plan))
    with Worker(runtime) as worker:
        expansion = expand(plan, workloads, worker, runtime, any_kind=True)
    schedule = first_schedule(plan, len(expansion.cases))
    if not schedule.rounds and not budget_s(plan):
        # The run chooses for itself, and takes about as long either way.
        schedule = Schedule(rounds=rounds_of_three_repeats(len(expansion.cases)), repeats=DEFAULT_REPEATS)
    repeats, cores = schedule.repeats or DEFAULT_REPEATS, describe_host().physical_cores or 1
    names = case_names({str(number): case for number, (case, _) in enumerate(expansion.cases)})
    skips, cases, round_s = list(expansion.skips), [], 0.0
    work_by_kind: dict[object, _Work] = {}
    for name, (case, workload_ids) in zip(names.values(), expansion.cases, strict=True):
        # All that decides what a case can run. Most cases share it, and a plan may have thousands.
        limits = (case.properties.get("MAX_PROMPT_LEN"), case.properties.get("MIN_RESPONSE_LEN"))
        kind = (case.model.source, case.device, bool(case.speculation), limits, workload_ids)
        if kind not in work_by_kind:
            work_by_kind[kind] = _work(case, [expansion.workloads[key] for key in workload_ids], repeats)
        work = work_by_kind[kind]
        skips += [Skip(case, workload, reason) for workload, reason in work.impossible]
        if work.workloads:
            source = expansion.sources[case.model.source]
            pauses = 1 if plan.duration else repeats * work.workloads
            busy_s = _START_S + plan.duration if plan.duration else _process_s(case, source, work, cores)
            round_s += busy_s + pauses * (plan.cooldown or 0) if plan.speed else _START_S
            identity = {"case": name, "label": case.label, "model": case.model.source}
            cases.append({**identity, **case_traits(case), "workloads": work.workloads})
    total_s = round_s * schedule.rounds if schedule.rounds else max(budget_s(plan) or 0, round_s)
    return Forecast(
        cases,
        len(expansion.workloads),
        schedule.rounds,
        repeats,
        round_s,
        total_s,
        list(skip_findings(skips)),
    )


def _work(case: Case, workloads: Sequence[Workload], repeats: int) -> _Work:
    work = _Work()
    for workload in workloads:
        # Without a tokenizer, only exact lengths are known.
        least_tokens = (workload.input_tokens or 1) + workload.depth
        if reason := registry.pipeline(case.model.kind).why_workload_is_impossible(
            case, workload, least_tokens
        ):
            work.impossible.append((workload, reason))
            continue
        turns = workload.prompt.turns
        written = _TEMPLATE_TOKENS + sum(map(len, turns)) / _CHARACTERS_PER_TOKEN
        prompt_tokens = ((workload.input_tokens or written) + workload.depth) * workload.batch
        steps = repeats * len(turns) * workload.max_new_tokens
        work.workloads += 1
        work.calls += 1 + repeats
        work.steps += steps
        work.tokens_read += (1 + repeats) * prompt_tokens + steps * (workload.batch * workload.beams - 1)
    return work


def _process_s(case: Case, source: Source, work: _Work, cores: int) -> float:
    if source.format == "server":
        return _SERVER_START_S + work.steps * _SERVER_STEP_S + work.tokens_read * _SERVER_READ_TOKEN_S
    if source.kind not in LANGUAGE_KINDS:
        return _START_S + work.calls * _CALLS_S
    size = float(sum(source.files.values()))
    if source.needs_export and case.model.recipe:
        size = source.weight_bytes * _SIZE_SHARE[case.model.recipe.weights]
    cores = min(case.threads or cores, cores)
    step_s = size / (_WEIGHT_BYTES_PER_S * min(cores, _CORES_THAT_SATURATE_MEMORY))
    read_token_s = size / (_PREFILL_WEIGHT_BYTES_PER_S * cores)
    return _START_S + size / _LOAD_BYTES_PER_S + work.steps * step_s + work.tokens_read * read_token_s
