"""What a Plan would run, and roughly for how long. No weights are downloaded, exported or loaded."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.analysis.names import case_names
from ovbench.host.machine import describe_host
from ovbench.models.source import Source
from ovbench.runner.run import RunRequest, open_run
from ovbench.runner.schedule import DEFAULT_REPEATS, budget_s, first_schedule, rounds_of_three_repeats
from ovbench.schema.axes import Traits, case_traits
from ovbench.schema.case import Case, Workload
from ovbench.schema.finding import Finding
from ovbench.schema.model import LANGUAGE_KINDS
from ovbench.schema.record import Schedule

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
    unchecked: list[str]
    """The models and servers that were not opened, so that the run may still refuse something about them."""


@dataclass
class _Work:
    """What one process of a case does."""

    workloads: int = 0
    calls: int = 0
    steps: float = 0
    tokens_read: float = 0
    """Those of prompts, and those that share a step with another sequence's."""


def forecast(request: RunRequest) -> Forecast:
    """Refuse what the run would refuse, by its own checks, and estimate the rest."""
    plan = request.plan
    with open_run(request) as run:
        run.prepare(dry_run=True)
        is_checked_in_full = not (plan.reference or run.prepared.unmade)
        if run.earlier and is_checked_in_full:
            # This refuses an earlier run with other cases or workloads.
            run.record_to_store(run.scheduled_record())
    expansion, possible = run.expansion, run.prepared.possible
    schedule = first_schedule(plan, [case for case, _ in possible])
    if not schedule.rounds and not budget_s(plan):
        # The run chooses for itself, and takes about as long either way.
        schedule = Schedule(rounds=rounds_of_three_repeats(len(possible)), repeats=DEFAULT_REPEATS)
    repeats, cores = schedule.repeats or DEFAULT_REPEATS, describe_host().physical_cores or 1
    names = case_names({str(number): case for number, (case, _) in enumerate(possible)})
    # Most cases share their workloads, and a plan may have thousands.
    work_of = functools.cache(lambda ids: _work([expansion.workloads[key] for key in ids], repeats))
    cases, round_s = [], 0.0
    for name, (case, workload_ids) in zip(names.values(), possible, strict=True):
        work = work_of(workload_ids)
        source = expansion.sources[case.model.source]
        pauses = 1 if plan.duration else repeats * work.workloads
        busy_s = _START_S + plan.duration if plan.duration else _process_s(case, source, work, cores)
        round_s += busy_s + pauses * (plan.cooldown or 0) if plan.speed else _START_S
        identity = {"case": name, "label": case.label, "model": case.model.source}
        cases.append({**identity, **case_traits(case), "workloads": work.workloads})
    total_s = round_s * schedule.rounds if schedule.rounds else max(budget_s(plan) or 0, round_s)
    unchecked = [case.model.source for case in run.prepared.unmade]
    if plan.reference:
        unchecked.append(plan.reference)
    return Forecast(
        cases,
        len(expansion.workloads),
        schedule.rounds,
        repeats,
        round_s,
        total_s,
        list(run.prepared.findings),
        list(dict.fromkeys(unchecked)),
    )


def _work(workloads: Sequence[Workload], repeats: int) -> _Work:
    work = _Work()
    for workload in workloads:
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
    if not source.runs_in_worker:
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
