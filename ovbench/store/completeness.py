"""Whether trials.jsonl holds this run's trials: all of them, each once, and no others."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ovbench.schema.record import RunRecord, Schedule
from ovbench.schema.trial import Failure, Trial

_FINISHED = ("complete", "failed")


def once_each(trials: Iterable[Trial]) -> list[Trial]:
    kept: list[Trial] = []
    alike: dict[object, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial not in (earlier := alike[trial.slot]):
            earlier.append(trial)
            kept.append(trial)
    return kept


def are_foreign(trials: Sequence[Trial], record: RunRecord) -> bool:
    if any(trial.run_id not in (None, record.run_id) for trial in trials):
        return True
    # A trial of format 1 does not name its run. But no run measures one thing twice, or outside its time.
    unnamed = [trial for trial in trials if trial.run_id is None]
    measured = Counter(
        trial.slot
        for trial in unnamed
        if trial.phase == "measured" and not isinstance(trial.payload, Failure)
    )
    # One trial in time is enough, since a clock can be set meanwhile. A fleet's hosts have their own clocks.
    in_time = any(
        record.started_at <= trial.started_at <= (record.finished_at or trial.started_at) for trial in unnamed
    )
    return max(measured.values(), default=1) > 1 or bool(unnamed and not in_time and not record.fleet)


def count_lost(trials: Sequence[Trial], record: RunRecord) -> int:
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
        finding.code == "case-skipped" for finding in record.findings
    )
    timed = [key for key in record.loads or record.workloads if key in seen or not has_holes]
    yield from itertools.product(
        timed, range(1, (schedule.rounds or 1) + 1), range(1, (schedule.repeats or 1) + 1)
    )
    yield from ((key, 1, 1) for key in record.exams)
