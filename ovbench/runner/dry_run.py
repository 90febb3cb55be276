"""Forecast what a plan would run, and roughly for how long. No weights are downloaded, exported or loaded.

In each round, every case (a model with its settings) is loaded in a fresh process. The process runs a warm-up
for each workload (a prompt with its lengths), and then measures it `repeats` times. `runs_in_worker` is
false for a model on a server.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.analysis.names import case_names
from ovbench.host.machine import describe_host
from ovbench.models.estimate import estimated_model
from ovbench.models.source import Source
from ovbench.runner.run import Run, RunRequest, open_run
from ovbench.runner.schedule import DEFAULT_REPEATS, budget_s, first_schedule, rounds_for_default_repeats
from ovbench.schema.axes import Traits, case_traits
from ovbench.schema.case import Case, Workload
from ovbench.schema.finding import Finding
from ovbench.schema.model import LANGUAGE_KINDS, ModelInfo, Recipe
from ovbench.schema.plan import Plan
from ovbench.schema.record import Schedule

# Measured on one AVX2 core with SmolLM2-135M. A faster machine, or a GPU, needs several times less time.
_DECODE_WEIGHT_BYTES_PER_S = 4.5e9
_PREFILL_WEIGHT_BYTES_PER_S = 35e9
_CORES_THAT_SATURATE_MEMORY = 8
_START_S = 3.0
_LOAD_BYTES_PER_S = 1e9
# A dry run does not contact a server, so these are only assumed.
_SERVER_START_S = 1.0
_SERVER_DECODE_STEP_S = 1 / 30
_SERVER_PREFILL_TOKEN_S = 1 / 300
# The time of one trial or warm-up of a model that is no language model, such as an embedding model.
_CALL_S = 0.5
_TEMPLATE_TOKENS = 30
_CHARACTERS_PER_TOKEN = 4
ESTIMATE_BASIS = (
    "a rough guess from model sizes and core count, or 30 tokens/s for a server, "
    "with any answer at full length, and without export or quality scoring"
)


@dataclass(frozen=True)
class Forecast:
    cases: list[Traits]
    """For each case: its name, its settings and the number of its workloads."""
    workloads: int
    rounds: int | None
    """The number of rounds, or None where the time budget decides."""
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
    decode_steps: float = 0
    prefill_tokens: float = 0
    """Prompt tokens. Further sequences of a batch share a decode step, so their tokens count here too."""


def forecast(request: RunRequest) -> Forecast:
    """Refuse what the run would refuse, by its own checks, and estimate the rest."""
    plan = request.plan
    run = _check_without_running(request)
    expansion = run.expansion
    cases = [case for case, _ in run.prepared.possible]
    schedule = _expected_schedule(plan, cases)
    repeats = schedule.repeats or DEFAULT_REPEATS
    cores = describe_host().physical_cores or 1
    names = case_names({str(number): case for number, case in enumerate(cases)})

    # Most cases share their workloads, and a plan may have thousands.
    @functools.cache
    def work_for(workload_ids: tuple[str, ...]) -> _Work:
        return _count_work([expansion.workloads[key] for key in workload_ids], repeats)

    size_by_model: dict[tuple[str, Recipe | None], int] = {}
    descriptions = []
    round_s = 0.0
    for name, (case, workload_ids) in zip(names.values(), run.prepared.possible, strict=True):
        work = work_for(workload_ids)
        source = expansion.sources[case.model.source]
        model_key = (case.model.source, case.model.recipe)
        if model_key not in size_by_model:
            size_by_model[model_key] = _streamed_bytes(source, case.model)
        process_s = _process_s(case, source, size_by_model[model_key], work, cores)
        round_s += _time_in_a_round_s(plan, process_s, trials=repeats * work.workloads)
        identity = {"case": name, "label": case.label, "model": case.model.source}
        descriptions.append({**identity, **case_traits(case), "workloads": work.workloads})

    unchecked = [case.model.source for case in run.prepared.unmade]
    if plan.reference:
        unchecked.append(plan.reference)
    return Forecast(
        cases=descriptions,
        workloads=len(expansion.workloads),
        rounds=schedule.rounds,
        repeats=repeats,
        round_s=round_s,
        estimated_s=_total_s(plan, schedule, round_s),
        findings=list(run.prepared.findings),
        unchecked=list(dict.fromkeys(unchecked)),
    )


def _check_without_running(request: RunRequest) -> Run:
    """Take a run through those of its checks that need no download, no export and no server."""
    with open_run(request, measures=False) as run:
        run.prepare(dry_run=True)
        # `unmade` has the cases whose model would need a download, an export or a request to a server.
        is_checked_in_full = not (request.plan.reference or run.prepared.unmade)
        if run.earlier and is_checked_in_full:
            # This refuses to resume an earlier run with other cases or workloads.
            run.record_to_store(run.scheduled_record())
    return run


def _expected_schedule(plan: Plan, cases: Sequence[Case]) -> Schedule:
    schedule = first_schedule(plan, cases)
    if schedule.rounds or budget_s(plan):
        return schedule
    # The run will choose its own rounds and repeats, but takes about as long as it would with these.
    return Schedule(rounds=rounds_for_default_repeats(len(cases)), repeats=DEFAULT_REPEATS)


def _total_s(plan: Plan, schedule: Schedule, round_s: float) -> float:
    if schedule.rounds:
        return round_s * schedule.rounds
    # The run fills its budget, and does at least one round.
    return max(budget_s(plan) or 0, round_s)


def _time_in_a_round_s(plan: Plan, process_s: float, trials: int) -> float:
    """Estimate what one case adds to a round. `process_s` is its time for loading and for all its trials."""
    if not plan.speed:
        return _START_S
    cooldown_s = plan.cooldown or 0
    if plan.duration:
        return _START_S + plan.duration + cooldown_s
    return process_s + trials * cooldown_s


def _count_work(workloads: Sequence[Workload], repeats: int) -> _Work:
    work = _Work()
    calls_with_warm_up = 1 + repeats
    for workload in workloads:
        turns = workload.prompt.turns
        characters = workload.prompt.characters + len(workload.formatting.tools or "")
        estimated_tokens = _TEMPLATE_TOKENS + characters / _CHARACTERS_PER_TOKEN
        input_tokens = workload.input_tokens or estimated_tokens
        prompt_tokens = (input_tokens + workload.depth) * workload.batch
        decode_steps = repeats * len(turns) * workload.max_new_tokens
        further_sequences = workload.batch * workload.beams - 1

        work.workloads += 1
        work.calls += calls_with_warm_up
        work.decode_steps += decode_steps
        work.prefill_tokens += calls_with_warm_up * prompt_tokens + decode_steps * further_sequences
    return work


def _streamed_bytes(source: Source, model: ModelInfo) -> int:
    """Return the size of a language model that runs here, which decides its speed. Any other gives 0."""
    if not source.runs_in_worker or source.kind not in LANGUAGE_KINDS:
        return 0
    return estimated_model(source, model).size_bytes or 0


def _process_s(case: Case, source: Source, size_bytes: int, work: _Work, cores: int) -> float:
    """Estimate how long one process takes to start, to load the case and to do this work."""
    if not source.runs_in_worker:
        decode_s = work.decode_steps * _SERVER_DECODE_STEP_S
        prefill_s = work.prefill_tokens * _SERVER_PREFILL_TOKEN_S
        return _SERVER_START_S + decode_s + prefill_s
    if source.kind not in LANGUAGE_KINDS:
        return _START_S + work.calls * _CALL_S

    if case.threads:
        cores = min(case.threads, cores)
    decode_cores = min(cores, _CORES_THAT_SATURATE_MEMORY)
    decode_step_s = size_bytes / (_DECODE_WEIGHT_BYTES_PER_S * decode_cores)
    prefill_token_s = size_bytes / (_PREFILL_WEIGHT_BYTES_PER_S * cores)
    load_s = size_bytes / _LOAD_BYTES_PER_S
    return _START_S + load_s + work.decode_steps * decode_step_s + work.prefill_tokens * prefill_token_s
