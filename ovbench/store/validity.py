"""Check that a stored record and its trials make sense, beyond what their types demand.

A result may have been edited or damaged, and the analysis relies on what is checked here. Each check raises
ValueError with the reason. A trial's `payload` is its result. The record's `exams` are quality evaluations,
and its `loads` are the levels of a load test.
"""

from collections.abc import Iterable

from pydantic import BaseModel

from ovbench.schema.load import Load, LoadTest
from ovbench.schema.quality import ChoiceScore, Divergence, GreedyOutputs, Score, TextScore
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import Failure, Generation, Trial

# Wide enough for any float32, and narrow enough that no sum or quotient overflows.
_SHORTEST_TIME = 1e-60
_LARGEST_NUMBER = 1e40


def check_record(record: RunRecord) -> None:
    """Refuse a record with a number out of range, or with a level of a load test that could not be run."""
    _check_numbers(record.hosts.values())
    _check_numbers(case.model for case in record.cases.values())
    for load in record.loads.values():
        has_all_workloads = all(workload_id in record.workloads for workload_id in load.workload_ids)
        if not load.workload_ids or not has_all_workloads:
            raise ValueError("a level of load lacks its workloads")
        replays_a_trace = load.speed and load.trace
        if not (load.concurrency or load.rate or replays_a_trace):
            raise ValueError("a level of load has no concurrency, no rate and no trace")


def check_trial(trial: Trial, record: RunRecord) -> None:
    """Refuse a trial that refers to something which the record lacks, or that contradicts itself."""
    belongs_to_record = (
        trial.case_id in record.cases
        and trial.host_id in record.hosts
        and trial.environment_id in record.environments
        and _has_known_workload(trial, record)
    )
    if not belongs_to_record:
        raise ValueError("it belongs to another run")
    _check_numbers([trial])
    if not _is_consistent(trial, record):
        raise ValueError(f"the parts of its {trial.payload.kind} do not fit together")


def _has_known_workload(trial: Trial, record: RunRecord) -> bool:
    """Tell whether the record has the workload, evaluation or level of load that the trial ran."""
    key = trial.workload_id
    if isinstance(trial.payload, Score):
        return key in record.exams
    if isinstance(trial.payload, LoadTest):
        return key in record.loads
    if isinstance(trial.payload, Failure):
        return key in record.workloads or key in record.exams or key in record.loads
    return key in record.workloads


def _is_consistent(trial: Trial, record: RunRecord) -> bool:
    payload = trial.payload
    if isinstance(payload, Generation):
        return _is_consistent_generation(payload)
    if isinstance(payload, LoadTest):
        load = record.loads[trial.workload_id]
        return _is_consistent_load_test(payload, load, is_measured=trial.phase == "measured")
    if isinstance(payload, Score):
        return _is_consistent_score(payload)
    return True


def _is_consistent_generation(generation: Generation) -> bool:
    if not generation.outputs:
        return False
    times_ms = generation.step_times_ms
    if times_ms and not 0 <= times_ms[0] <= times_ms[-1]:
        return False
    first_step_tokens = generation.step_tokens[0] if generation.step_tokens else 0
    output_tokens = sum(output.token_count for output in generation.outputs)
    return first_step_tokens <= output_tokens


def _is_consistent_load_test(test: LoadTest, load: Load, *, is_measured: bool) -> bool:
    if load.trace and is_measured and len(test.requests) != len(load.trace):
        return False
    if test.wall_ms <= 0 or not test.requests:
        return False
    # A request names its workload by its position in the level's list.
    return all(request.workload < len(load.workload_ids) for request in test.requests)


def _is_consistent_score(score: Score) -> bool:
    result = score.result
    if isinstance(result, TextScore):
        if not result.log_probs or not result.scored_bytes:
            return False
        reference = result.reference_log_probs
        return reference is None or len(reference) == len(result.log_probs)
    if isinstance(result, Divergence):
        return bool(result.kl and result.same_top)
    if isinstance(result, GreedyOutputs):
        return bool(result.outputs)
    if isinstance(result, ChoiceScore):
        return _is_consistent_choice_score(result)
    return True


def _is_consistent_choice_score(score: ChoiceScore) -> bool:
    """Tell whether there are questions, and each has a likelihood and a length for every choice."""
    if not score.items:
        return False
    for item in score.items:
        if not item.characters or 0 in item.characters:
            return False
        if len(item.log_likelihoods) != len(item.characters):
            return False
    return True


def _check_numbers(values: Iterable[object], field_name: str = "") -> None:
    """Refuse a number that is out of range, at any depth of models and tuples."""
    for value in values:
        if isinstance(value, int | float):
            size = abs(value)
            is_too_short = 0 < size < _SHORTEST_TIME and field_name.endswith(("_ms", "_s"))
            if size > _LARGEST_NUMBER or is_too_short:
                raise ValueError(f"{field_name} is out of range")
        elif isinstance(value, BaseModel):
            for name, field in vars(value).items():
                if field and not isinstance(field, str):
                    _check_numbers([field], name)
        elif isinstance(value, tuple) and value:
            if isinstance(value[0], int | float):
                # Such a tuple can be long, so only its extremes are checked.
                _check_numbers((min(value), max(value)), field_name)
            else:
                _check_numbers(value, field_name)
