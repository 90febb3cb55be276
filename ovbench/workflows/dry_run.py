"""What a Plan would run, and roughly for how long. Nothing is downloaded, exported or loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.analysis.names import case_names
from ovbench.analysis.traits import Traits, case_traits
from ovbench.backends.device_rules import why_workload_is_impossible
from ovbench.backends.length_limits import check_length
from ovbench.host.machine import describe_host
from ovbench.models.resolve import Source
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.plan import Plan
from ovbench.worker.supervisor import GENAI_RUNTIME, Worker
from ovbench.workflows.expand import expand_workloads
from ovbench.workflows.outline import Skip, outline_plan
from ovbench.workflows.preflight import skip_findings
from ovbench.workflows.rounds import DEFAULT_REPEATS, budget_s, first_schedule

# What one AVX2 core did with SmolLM2-135M. A faster machine, or a GPU, takes several times less.
_WEIGHT_BYTES_PER_S, _CORES_THAT_SATURATE_MEMORY = 4.5e9, 8
_PREFILL_WEIGHT_BYTES_PER_S = 35e9
_START_S, _LOAD_BYTES_PER_S = 3.0, 1e9
_TEMPLATE_TOKENS, _CHARACTERS_PER_TOKEN = 30, 4
# Of the source's size, which is nearly always 16 bits a weight.
_SIZE_SHARE = {"fp32": 2.0, "fp16": 1.0, "int8": 0.5, "int4": 0.3, "int4-npu": 0.3}

ESTIMATE_BASIS = (
    "a rough guess from model sizes and core count, with every answer at full length and no export"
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


def forecast(plan: Plan, runtime: str = GENAI_RUNTIME) -> Forecast:
    workloads = expand_workloads(plan)
    with Worker(runtime) as worker:
        outline = outline_plan(plan, workloads, worker, runtime)
    schedule = first_schedule(plan, len(outline.cases))
    repeats, cores = schedule.repeats or DEFAULT_REPEATS, describe_host().physical_cores or 1
    names = case_names({str(number): case for number, (case, _) in enumerate(outline.cases)})
    skips, cases, round_s = list(outline.skips), [], 0.0
    for name, (case, workload_ids) in zip(names.values(), outline.cases, strict=True):
        possible = []
        for workload in map(outline.workloads.__getitem__, workload_ids):
            if reason := why_workload_is_impossible(case, workload) or _too_long(case, workload):
                skips.append(Skip(case, workload, reason))
            else:
                possible.append(workload)
        if possible:
            round_s += _process_s(case, outline.sources[case.model.source], possible, repeats, cores)
            identity = {"case": name, "label": case.label, "model": case.model.source}
            cases.append({**identity, **case_traits(case), "workloads": len(possible)})
    total_s = round_s * schedule.rounds if schedule.rounds else max(budget_s(plan) or 0, round_s)
    return Forecast(
        cases, len(workloads), schedule.rounds, repeats, round_s, total_s, list(skip_findings(skips))
    )


def _too_long(case: Case, workload: Workload) -> InputError | None:
    """Without a tokenizer, only exact lengths are known."""
    if not workload.input_tokens and not workload.depth:
        return None
    try:
        check_length(case, workload, (workload.input_tokens or 1) + workload.depth)
    except InputError as error:
        return error
    return None


def _process_s(case: Case, source: Source, workloads: Sequence[Workload], repeats: int, cores: int) -> float:
    size = sum(source.files.values())
    if source.needs_export and case.model.recipe:
        size = round(size * _SIZE_SHARE[case.model.recipe.weights])
    cores = min(case.threads or cores, cores)
    step_s = size / (_WEIGHT_BYTES_PER_S * min(cores, _CORES_THAT_SATURATE_MEMORY))
    read_token_s = size / (_PREFILL_WEIGHT_BYTES_PER_S * cores)
    total_s = _START_S + size / _LOAD_BYTES_PER_S
    for workload in workloads:
        turns, sequences = workload.prompt.turns, workload.batch * workload.beams
        written = _TEMPLATE_TOKENS + sum(map(len, turns)) / _CHARACTERS_PER_TOKEN
        prefill_s = ((workload.input_tokens or written) + workload.depth) * workload.batch * read_token_s
        decode_s = len(turns) * workload.max_new_tokens * (step_s + (sequences - 1) * read_token_s)
        total_s += prefill_s + repeats * (prefill_s + decode_s)
    return total_s
