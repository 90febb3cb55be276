"""Decide what of each trial is set aside: what was slow for a while, and by no fault of the model."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from ovbench.analysis.slow_parts import JudgedTrial, TimingOf, find_slow_parts, grouped, row_key
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import Trial

_LASTING_SHARE = 0.2
_FAR_MORE = 3
_STALLS_OF_A_HABIT, _SHARE_OF_A_HABIT = 3, 0.05


def judge_trials(record: RunRecord, trials: Iterable[Trial], timing_of: TimingOf) -> list[JudgedTrial]:
    """Mark what is set aside in these trials, which are in the order in which they ran."""
    judged = find_slow_parts(record, trials, timing_of)
    for on_host in grouped(judged, lambda trial: trial.host_id):
        _keep_lasting_slowdowns(on_host)
        _keep_stalls_of_one_case(record, on_host)
    # Where the user has fixed the amount, nothing was made up for.
    is_fixed = bool(record.plan and (record.plan.rounds or record.plan.repeats))
    for of_row in grouped(judged, row_key):
        if _has_too_little_calm(of_row) or (is_fixed and _would_lose_its_interval(of_row)):
            for entry in of_row:
                entry.keep_all()
    return judged


def _keep_lasting_slowdowns(on_host: Sequence[JudgedTrial]) -> None:
    """A burst ends. Where a process stayed slow to its own end, that is how fast it was.

    The cases beside it then keep their slow ends too, since they may have met the same spell.
    """
    lasting_rounds = set()
    for of_case in grouped(on_host, lambda trial: trial.case_id):
        lasting_rounds |= _rounds_that_stayed_slow(of_case) | _rounds_of_slow_processes(of_case)
    for of_process in grouped(on_host, lambda trial: trial.process_id):
        if of_process[0].trial.round in lasting_rounds:
            for entry in _slow_end(of_process):
                entry.keep_all()


def _rounds_that_stayed_slow(of_case: Sequence[JudgedTrial]) -> set[int]:
    """Find the last processes, if they all ended slowly. A brief end of only the very last met a burst."""
    originals = [entry for entry in of_case if entry.trial.copy_of is None]
    ends = []
    for of_process in grouped(originals, lambda trial: trial.process_id):
        ends.append([entry for entry in _slow_end(of_process) if not entry.is_explained])
    last_ends = list(itertools.takewhile(bool, reversed(ends)))
    slow_ms = sum(entry.measured_ms for end in last_ends for entry in end)
    if len(last_ends) > 1 or slow_ms >= _LASTING_SHARE * sum(entry.measured_ms for entry in originals):
        return {end[0].trial.round for end in last_ends}
    return set()


def _rounds_of_slow_processes(of_case: Sequence[JudgedTrial]) -> set[int]:
    """Bursts begin and end at any time. A slowness that comes and goes only with a process is that one's."""
    slow_rounds = set()
    stalls_in_others = 0
    for of_process in grouped(of_case, lambda trial: trial.process_id):
        if all(map(_is_slow_without_cause, of_process)):
            slow_rounds.add(of_process[0].trial.round)
        else:
            stalls_in_others += any(entry.stalls and not entry.is_explained for entry in of_process)
    return slow_rounds if len(slow_rounds) > stalls_in_others else set()


def _slow_end(of_process: Sequence[JudgedTrial]) -> list[JudgedTrial]:
    return list(itertools.takewhile(lambda entry: entry.was_never_calm, reversed(of_process)))


def _has_too_little_calm(of_row: Sequence[JudgedTrial]) -> bool:
    """Where most processes were slow throughout with nothing to blame, the few others may have been lucky."""
    if all(entry.was_never_calm for entry in of_row if entry.trial.phase == "measured"):
        return True
    processes = grouped(of_row, lambda trial: trial.process_id)
    slow = [entries for entries in processes if all(map(_is_slow_without_cause, entries))]
    return 2 * len(slow) > len(processes)


def _would_lose_its_interval(of_row: Sequence[JudgedTrial]) -> bool:
    """A wide interval says more than none, and an interval needs two processes."""
    if len({entry.trial.process_id for entry in of_row}) < 2:
        return False
    for span in ("wait", "steps"):
        if len({entry.trial.process_id for entry in of_row if span not in entry.lost}) < 2:
            return True
    return False


def _is_slow_without_cause(entry: JudgedTrial) -> bool:
    return entry.was_never_calm and not entry.is_explained


def _was_scheduled(record: RunRecord, trial: Trial) -> bool:
    """Leave out copies, and the trials that make up for others: those meet the same burst again."""
    return not record.schedule.is_extra(trial.repeat) and trial.copy_of is None


def _keep_stalls_of_one_case(record: RunRecord, on_host: Sequence[JudgedTrial]) -> None:
    """What one case has and the cases beside it lack is its own, unless the counters show other work.

    All cases are then treated alike, since to set aside only in the others would favour those.
    """
    scheduled = [entry for entry in on_host if _was_scheduled(record, entry.trial)]
    cases = [_Unexplained.of(of_case) for of_case in grouped(scheduled, lambda trial: trial.case_id)]
    if len(cases) < 2:
        return
    *others, worst = sorted(cases, key=lambda case: case.share)
    if worst.share <= _FAR_MORE * statistics.fmean(case.share for case in others):
        return
    # Stalls that come again and again also hide in the trials that met other work.
    is_a_habit = worst.stalls >= _STALLS_OF_A_HABIT and worst.share >= _SHARE_OF_A_HABIT
    for entry in on_host:
        if is_a_habit or not entry.is_explained:
            entry.keep_all()


class _Unexplained(NamedTuple):
    """The slow stretches of one case for which the counters show no cause."""

    stalls: int
    share: float

    @classmethod
    def of(cls, of_case: Sequence[JudgedTrial]) -> Self:
        unexplained = [entry for entry in of_case if entry.stalls and not entry.is_explained]
        slow_ms = sum(entry.set_aside_ms for entry in unexplained)
        measured_ms = sum(entry.measured_ms for entry in of_case)
        return cls(sum(entry.stalls for entry in unexplained), slow_ms / measured_ms if slow_ms else 0)
