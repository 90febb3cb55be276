"""Open a result folder, and notice where it is damaged, cut short or mixed up with another."""

import codecs
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ovbench.schema.errors import InputError
from ovbench.schema.finding import Code, Finding
from ovbench.schema.load import LoadTest
from ovbench.schema.quality import ChoiceScore, Divergence, GreedyOutputs, Score, TextScore
from ovbench.schema.record import CASE_SKIPPED, FORMAT_VERSION, RunRecord, Schedule, Stored
from ovbench.schema.text import require_whole_characters
from ovbench.schema.trial import Failure, Generation, Trial

RUN_FILE = "run.json"
NEWER_RUN_FILE = "run.newer.json"
"""Takes the place of a run.json that another program held open."""
TRIALS_FILE = "trials.jsonl"
# Wide enough for any float32, and narrow enough that no sum or quotient overflows.
_SHORTEST, _LARGEST = 1e-60, 1e40
_FINISHED = ("complete", "failed")

HALF_WRITTEN_TRIAL = Code(
    "half-written-trial",
    "warning",
    "fails",
    "The run was killed while it was writing a trial. That trial is left out.",
    "Nothing needs to be done, since the other trials are whole.",
)
FILE_HELD = Code(
    "file-held",
    "info",
    "fails",
    "On Windows, another program held `run.json` open, so the record was written to `run.newer.json`. "
    "ovbench reads that one in its place.",
    "Nothing is lost. Keep both files, or close that program and rename the newer one to `run.json`.",
)


def read_store(folder: Path) -> Stored:
    record = read_record(folder / RUN_FILE)
    if (folder / NEWER_RUN_FILE).is_file():
        message = f"Another program held {RUN_FILE} open, so this run's record is in {NEWER_RUN_FILE}."
        held = FILE_HELD.finding(message)
        record = record.model_copy(update={"findings": (*record.findings, held)})
    path = folder / TRIALS_FILE
    trials: list[Trial] = []
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                if not line.strip():
                    continue
                try:
                    trial = Trial.model_validate_json(line.removeprefix(codecs.BOM_UTF8))
                    _check_trial(trial, record)
                    trials.append(trial)
                except ValueError as error:
                    if not _is_torn(line, error):
                        raise InputError(
                            f"{path}, line {number} is damaged: {_reason(error)}.",
                            "Restore the file, or delete that line to read the other trials.",
                        ) from None
                    record = record.model_copy(update={"findings": (*record.findings, _torn(number))})
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Copy the whole result folder.") from None
    trials = _once_each(trials)
    if _are_foreign(trials, record):
        raise InputError(
            f"{path} holds trials of another run than its {RUN_FILE}.",
            "Restore this run's own file. To see two runs together, give both folders to `ovbench report`.",
        )
    return Stored(record, tuple(trials), _count_lost(trials, record))


def read_record(path: Path) -> RunRecord:
    newer = path.with_name(NEWER_RUN_FILE)
    try:
        data = json.loads((newer if newer.is_file() else path).read_bytes())
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this ovbench reads up to {FORMAT_VERSION}.",
                "Upgrade ovbench to open it.",
            )
        require_whole_characters(data)
        record = RunRecord.model_validate(data)
        _check_record(record)
        return record
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{path.parent} is not a result folder: it has no {RUN_FILE}.",
            "Give the folder that `ovbench run` named when it finished, or several, as in results/*.",
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Check its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {_reason(error)}.", "Restore it from a copy.") from None


def _is_torn(line: bytes, error: ValueError) -> bool:
    """Only the last line can be, and then it is no whole JSON."""
    is_last = not any(end in line for end in (b"\n", b"\r"))
    return is_last and isinstance(error, ValidationError) and error.errors()[0]["type"] == "json_invalid"


def _reason(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    return " ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))


def _torn(number: int) -> Finding:
    return HALF_WRITTEN_TRIAL.finding(
        f"The last line of {TRIALS_FILE} was cut off while it was being written, and is left out.",
        line=number,
    )


def _check_record(record: RunRecord) -> None:
    """Raises ValueError."""
    _check_numbers(record.hosts.values())
    _check_numbers(case.model for case in record.cases.values())
    for load in record.loads.values():
        if not load.workload_ids or not record.workloads.keys() >= set(load.workload_ids):
            raise ValueError("a level of load lacks its workloads")
        if not (load.concurrency or load.rate or (load.speed and load.trace)):
            raise ValueError("a level of load has no concurrency, no rate and no trace")


def _check_trial(trial: Trial, record: RunRecord) -> None:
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
            load = record.loads[trial.workload_id]
            prompts = len(load.workload_ids)
            yield not load.trace or trial.phase != "measured" or len(requests) == len(load.trace)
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


def _once_each(trials: Iterable[Trial]) -> list[Trial]:
    kept: list[Trial] = []
    alike: dict[object, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial not in (earlier := alike[trial.schedule_key]):
            earlier.append(trial)
            kept.append(trial)
    return kept


def _are_foreign(trials: Sequence[Trial], record: RunRecord) -> bool:
    if any(trial.run_id not in (None, record.run_id) for trial in trials):
        return True
    # A trial of format 1 does not name its run. But no run measures one thing twice, or outside its time.
    unnamed = [trial for trial in trials if trial.run_id is None]
    measured = Counter(
        trial.schedule_key
        for trial in unnamed
        if trial.phase == "measured" and not isinstance(trial.payload, Failure)
    )
    # One trial in time is enough, since a clock can be set meanwhile. A fleet's hosts have their own clocks.
    in_time = any(
        record.started_at <= trial.started_at <= (record.finished_at or trial.started_at) for trial in unnamed
    )
    return max(measured.values(), default=1) > 1 or bool(unnamed and not in_time and not record.fleet)


def _count_lost(trials: Sequence[Trial], record: RunRecord) -> int:
    """How many trials the run stored that are gone. Of format 1, as many as its schedule tells."""
    if record.trial_count is not None:
        return max(0, record.trial_count - len(trials))
    if record.tuning or record.schedule.repeats == 0:
        return int(not trials and record.status in _FINISHED)
    if record.fleet:
        shares = [
            (each.host_id, each.case_ids, each.schedule)
            for each in record.fleet.assignments
            if each.status in _FINISHED
        ]
    else:
        finished = record.hosts if record.status in _FINISHED else {}
        shares = [(host_id, tuple(record.cases), record.schedule) for host_id in finished]
    by_case: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        by_case[trial.host_id, trial.case_id].append(trial)
    return sum(
        _count_unfilled(by_case[host_id, case_id], record, schedule)
        for host_id, case_ids, schedule in shares
        for case_id in case_ids
    )


def _count_unfilled(trials: Sequence[Trial], record: RunRecord, schedule: Schedule) -> int:
    """Of one case on one host."""
    turns: dict[tuple[str, int, int], list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.phase == "measured":
            turns[trial.workload_id, trial.round, trial.repeat].append(trial)
    lost = 0
    for key, round_number, repeat in _scheduled({trial.workload_id for trial in trials}, record, schedule):
        own = turns[key, round_number, repeat]
        # A failure ends a conversation.
        if not any(isinstance(trial.payload, Failure) for trial in own):
            lost += (len(record.workloads[key].prompt.turns) if key in record.workloads else 1) - len(own)
    # Only a chat in which nothing was typed has a case and nothing to ask of it.
    return lost or int(not trials and bool(record.workloads))


def _scheduled(seen: set[str], record: RunRecord, schedule: Schedule) -> Iterator[tuple[str, int, int]]:
    # Which combinations were left out on purpose is not stored, so then only those that ran at all count.
    has_holes = bool(record.plan and record.plan.exclude) or any(
        finding.is_of(CASE_SKIPPED) for finding in record.findings
    )
    timed = [key for key in record.loads or record.workloads if key in seen or not has_holes]
    yield from itertools.product(
        timed, range(1, (schedule.rounds or 1) + 1), range(1, (schedule.repeats or 1) + 1)
    )
    yield from ((key, 1, 1) for key in record.exams)
