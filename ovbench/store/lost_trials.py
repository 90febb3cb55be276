"""Count the trials that a run stored and that its folder no longer has.

A run's record (run.json) says how many trials were stored. A record of format 1, the first version of the
files, does not, so there the trials are compared with the schedule. Each case (a model with its settings)
should have rounds times repeats trials of each workload (a prompt with its lengths) or level of a load test,
and one of each quality evaluation (`exams`).
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ovbench.schema.record import CASE_SKIPPED, RunRecord, Schedule
from ovbench.schema.trial import Failure, Trial

_FINISHED = ("complete", "failed")


class _FinishedWork(NamedTuple):
    """The cases that one host ran to the end of a schedule."""

    host_id: str
    case_ids: tuple[str, ...]
    schedule: Schedule


class _Slot(NamedTuple):
    """A place in a case's schedule. It holds one trial, or one for each turn of a conversation."""

    workload_id: str
    round: int
    repeat: int


def count_lost_trials(trials: Sequence[Trial], record: RunRecord) -> int:
    if record.trial_count is not None:
        return max(0, record.trial_count - len(trials))

    if record.tuning or record.schedule.repeats == 0:
        # Such a run has no fixed number of trials, but a finished one has at least one.
        if not trials and record.status in _FINISHED:
            return 1
        return 0

    by_host_and_case: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        by_host_and_case[trial.host_id, trial.case_id].append(trial)
    lost = 0
    for work in _finished_work(record):
        for case_id in work.case_ids:
            case_trials = by_host_and_case[work.host_id, case_id]
            lost += _count_lost_of_case(case_trials, record, work.schedule)
    return lost


def _finished_work(record: RunRecord) -> Iterator[_FinishedWork]:
    """Yield the work that ran to its end. Any other may lack trials without having lost them."""
    if record.fleet:
        for assignment in record.fleet.assignments:
            if assignment.status in _FINISHED:
                yield _FinishedWork(assignment.host_id, assignment.case_ids, assignment.schedule)
    elif record.status in _FINISHED:
        for host_id in record.hosts:
            yield _FinishedWork(host_id, tuple(record.cases), record.schedule)


def _count_lost_of_case(trials: Sequence[Trial], record: RunRecord, schedule: Schedule) -> int:
    """Count the trials that the schedule asks of one case on one host, and that are not among `trials`."""
    by_slot: dict[_Slot, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.phase == "measured":
            by_slot[_Slot(trial.workload_id, trial.round, trial.repeat)].append(trial)

    lost = 0
    seen_ids = {trial.workload_id for trial in trials}
    for slot in _scheduled_slots(seen_ids, record, schedule):
        slot_trials = by_slot[slot]
        # A failure ends a conversation, so its later turns never ran.
        if any(isinstance(trial.payload, Failure) for trial in slot_trials):
            continue
        workload = record.workloads.get(slot.workload_id)
        expected = len(workload.prompt.turns) if workload else 1
        lost += expected - len(slot_trials)

    # Every case has a trial, except in a chat in which nothing was typed, which has no workloads.
    if lost == 0 and not trials and record.workloads:
        return 1
    return lost


def _scheduled_slots(seen_ids: set[str], record: RunRecord, schedule: Schedule) -> Iterator[_Slot]:
    """Yield the slots that a case should have filled. `seen_ids` are the workloads that it has run."""
    timed_ids = list(record.loads or record.workloads)
    has_exclusions = record.plan and record.plan.exclude
    has_skips = any(finding.is_of(CASE_SKIPPED) for finding in record.findings)
    if has_exclusions or has_skips:
        # Which combinations were left out on purpose is not stored, so only those that ran at all count.
        timed_ids = [workload_id for workload_id in timed_ids if workload_id in seen_ids]

    rounds = range(1, (schedule.rounds or 1) + 1)
    repeats = range(1, (schedule.repeats or 1) + 1)
    for workload_id, round_number, repeat in itertools.product(timed_ids, rounds, repeats):
        yield _Slot(workload_id, round_number, repeat)
    for evaluation_id in record.exams:
        yield _Slot(evaluation_id, round=1, repeat=1)
