"""What no run writes, though its types allow it. Figures could not be derived from such a file."""

from collections.abc import Container, Iterable, Iterator

from pydantic import BaseModel

from ovbench.schema.load import LoadTest
from ovbench.schema.quality import ChoiceScore, Divergence, GreedyOutputs, Score, TextScore
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import Failure, Generation, Trial

# Wide enough for any float32, and narrow enough that no sum or quotient overflows.
_SHORTEST, _LARGEST = 1e-60, 1e40


def check_record(record: RunRecord) -> None:
    """Raises ValueError."""
    _check_numbers(record.hosts.values())
    _check_numbers(case.model for case in record.cases.values())
    for load in record.loads.values():
        if not load.workload_ids or not record.workloads.keys() >= set(load.workload_ids):
            raise ValueError("a level of load lacks its workloads")
        if not (load.concurrency or load.rate):
            raise ValueError("a level of load has no concurrency and no rate")


def check_trial(trial: Trial, record: RunRecord) -> None:
    """Raises ValueError."""
    homes: dict[type, list[Container[str]]] = {
        Score: [record.exams],
        LoadTest: [record.loads],
        Failure: [record.workloads, record.exams, record.loads],
    }
    if not (
        trial.case_id in record.cases
        and trial.host_id in record.hosts
        and trial.environment_id in record.environments
        and any(trial.workload_id in home for home in homes.get(type(trial.payload), [record.workloads]))
    ):
        raise ValueError("it belongs to another run")
    _check_numbers([trial])
    if not all(_agreements(trial, record)):
        raise ValueError(f"the parts of its {trial.payload.kind} do not fit together")


def _agreements(trial: Trial, record: RunRecord) -> Iterator[object]:
    match trial.payload:
        case Generation(outputs=outputs, step_times_ms=times, step_tokens=tokens):
            yield outputs and (not times or 0 <= times[0] <= times[-1])
            yield sum(tokens[:1]) <= sum(output.token_count for output in outputs)
        case LoadTest(requests=requests, wall_ms=wall_ms):
            prompts = len(record.loads[trial.workload_id].workload_ids)
            yield wall_ms > 0 and requests and all(request.workload < prompts for request in requests)
        case Score(result=TextScore(log_probs=own, reference_log_probs=other) as text):
            yield own and text.scored_bytes and (other is None or len(other) == len(own))
        case Score(result=Divergence(kl=kl, same_top=same_top)):
            yield kl and same_top
        case Score(result=GreedyOutputs(outputs=continuations)):
            yield continuations
        case Score(result=ChoiceScore(items=items)):
            yield items
            for item in items:
                yield len(item.log_likelihoods) == len(item.characters) > 0 and all(item.characters)


def _check_numbers(parts: Iterable[object], name: str = "") -> None:
    for part in parts:
        if isinstance(part, int | float):
            if abs(part) > _LARGEST or (0 < abs(part) < _SHORTEST and name.endswith(("_ms", "_s"))):
                raise ValueError(f"{name} is out of range")
        elif isinstance(part, BaseModel):
            for key, value in vars(part).items():
                if value and not isinstance(value, str):
                    _check_numbers([value], key)
        elif isinstance(part, tuple) and part:
            _check_numbers((min(part), max(part)) if isinstance(part[0], int | float) else part, name)
