"""Decide which slow parts of the trials are set aside, that is, left out of the figures.

slow_parts.py marks everything that was slow. Only what the machine caused, and only for a while, should be
set aside. So each rule here looks for a slowness that may be the model's own, and takes its marks off again
with `keep_all`.

A trial is "explained" if the system's counters show enough other work to be the cause of its slowness. A
"stall" is one slow stretch, and a trial `was_never_calm` if it was slow for so long that it gives no speed.
In each round of a run, every case gets a fresh worker process. A trial with `copy_of` did not run, but
repeats the record of another workload's trial.
"""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ovbench.analysis.slow_parts import JudgedTrial, TimingOf, find_slow_parts, grouped, row_key
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import Trial

# A slow end of the last process is lasting if it takes this share of the case's time.
_LASTING_SHARE = 0.2
# Stalls are a case's own if they take over this many times the share of time that they take in the others.
_OWN_STALLS_FACTOR = 3
# A case's own stalls are recurring from this number and this share of its time on.
_RECURRING_STALLS = 3
_RECURRING_SHARE = 0.05


def judge_trials(record: RunRecord, trials: Iterable[Trial], timing_of: TimingOf) -> list[JudgedTrial]:
    """Mark what is set aside in these trials, which must be in the order in which they ran."""
    judged = find_slow_parts(record, trials, timing_of)
    for host_trials in grouped(judged, lambda trial: trial.host_id):
        _keep_lasting_slowdowns(host_trials)
        _keep_stalls_of_one_case(record, host_trials)
    # Where the user gave --rounds or --repeats, no disturbed trial was measured again.
    is_amount_fixed = bool(record.plan and (record.plan.rounds or record.plan.repeats))
    for row_trials in grouped(judged, row_key):
        if _has_too_little_calm(row_trials) or (is_amount_fixed and _would_lose_its_interval(row_trials)):
            _keep_all(row_trials)
    return judged


def _keep_all(entries: Iterable[JudgedTrial]) -> None:
    for entry in entries:
        entry.keep_all()


def _by_case(entries: Iterable[JudgedTrial]) -> list[list[JudgedTrial]]:
    return grouped(entries, lambda trial: trial.case_id)


def _by_process(entries: Iterable[JudgedTrial]) -> list[list[JudgedTrial]]:
    return grouped(entries, lambda trial: trial.process_id)


def _keep_lasting_slowdowns(host_trials: Sequence[JudgedTrial]) -> None:
    """Keep a slowdown that lasted to the end of its process, since a burst of other work would have ended.

    The other cases of that round then keep their slow ends too, since they may have met the same slow spell.
    """
    lasting_rounds = set()
    for case_trials in _by_case(host_trials):
        lasting_rounds |= _rounds_that_stayed_slow(case_trials)
        lasting_rounds |= _rounds_of_slow_processes(case_trials)
    for process_trials in _by_process(host_trials):
        if process_trials[0].trial.round in lasting_rounds:
            _keep_all(_slow_end(process_trials))


def _rounds_that_stayed_slow(case_trials: Sequence[JudgedTrial]) -> set[int]:
    """Return the rounds of a case's last processes, as far back as each had an unexplained slow end.

    If only the very last process ended slowly, and only briefly, it met a burst, and the set is empty.
    """
    originals = [entry for entry in case_trials if entry.trial.copy_of is None]
    slow_ends = []
    for process_trials in reversed(_by_process(originals)):
        unexplained_end = [entry for entry in _slow_end(process_trials) if not entry.is_explained]
        if not unexplained_end:
            break
        slow_ends.append(unexplained_end)
    slow_ms = _measured_ms(itertools.chain.from_iterable(slow_ends))
    is_lasting = len(slow_ends) > 1 or slow_ms >= _LASTING_SHARE * _measured_ms(originals)
    if not is_lasting:
        return set()
    return {slow_end[0].trial.round for slow_end in slow_ends}


def _rounds_of_slow_processes(case_trials: Sequence[JudgedTrial]) -> set[int]:
    """Return the rounds in which a case's process was slow from start to end with no cause in the counters.

    Bursts begin and end at any time, so a slowness that comes and goes with a process is that process's own.
    The set is empty unless such rounds outnumber the other processes that had an unexplained stall.
    """
    slow_rounds = set()
    partly_slow_count = 0
    for process_trials in _by_process(case_trials):
        if _is_slow_throughout(process_trials):
            slow_rounds.add(process_trials[0].trial.round)
        elif any(_has_unexplained_stall(entry) for entry in process_trials):
            partly_slow_count += 1
    if len(slow_rounds) > partly_slow_count:
        return slow_rounds
    return set()


def _slow_end(process_trials: Sequence[JudgedTrial]) -> list[JudgedTrial]:
    """Return the trials of a process that came after its last calm one, the latest first."""
    latest_first = reversed(process_trials)
    return list(itertools.takewhile(lambda entry: entry.was_never_calm, latest_first))


def _has_too_little_calm(row_trials: Sequence[JudgedTrial]) -> bool:
    """Tell whether a row has no calm full-length trial, or most of its processes were slow without a cause.

    In the latter case, the few fast processes may just have been lucky.
    """
    whole = [entry for entry in row_trials if entry.trial.phase == "measured"]
    if all(entry.was_never_calm for entry in whole):
        return True
    processes = _by_process(row_trials)
    slow_processes = [process_trials for process_trials in processes if _is_slow_throughout(process_trials)]
    return len(slow_processes) > len(processes) / 2


def _would_lose_its_interval(row_trials: Sequence[JudgedTrial]) -> bool:
    """Tell whether setting aside would leave a row without the two samples that an interval needs.

    A wide confidence interval says more than none. A row's own samples are its processes, and those of a
    comparison are the rounds. The two differ where a round was resumed, or a worker replaced.
    """
    # The wait for the first token and the later steps give separate figures, and can be lost separately.
    for span in ("wait", "steps"):
        usable = [entry for entry in row_trials if span not in entry.lost]
        for count_samples in (_count_processes, _count_rounds):
            if count_samples(usable) < 2 <= count_samples(row_trials):
                return True
    return False


def _keep_stalls_of_one_case(record: RunRecord, host_trials: Sequence[JudgedTrial]) -> None:
    """Keep the unexplained stalls, if one case has far more of them than the cases that ran beside it.

    That case then causes its stalls itself. Stalls are kept in every case, since setting them aside in the
    other cases would favour those. If the stalls recur, even the explained ones are kept.
    """
    scheduled = [entry for entry in host_trials if _was_scheduled(record, entry.trial)]
    stalls_by_case = [_unexplained_stalls(case_trials) for case_trials in _by_case(scheduled)]
    if len(stalls_by_case) < 2:
        return
    *others, worst = sorted(stalls_by_case, key=lambda stalls: stalls.share)
    usual_share = statistics.fmean(stalls.share for stalls in others)
    if worst.share <= _OWN_STALLS_FACTOR * usual_share:
        return
    # Stalls that come again and again also hide in the trials that met other work.
    is_recurring = worst.number >= _RECURRING_STALLS and worst.share >= _RECURRING_SHARE
    for entry in host_trials:
        if is_recurring or not entry.is_explained:
            entry.keep_all()


def _was_scheduled(record: RunRecord, trial: Trial) -> bool:
    """Tell whether a trial is neither a copy nor the rerun of a disturbed one.

    A rerun tends to meet the same burst again, and would count it twice.
    """
    return not record.schedule.is_extra(trial.repeat) and trial.copy_of is None


class _Stalls(NamedTuple):
    number: int
    share: float
    """The share of the case's measured time that is marked as slow in the trials with these stalls."""


def _unexplained_stalls(case_trials: Sequence[JudgedTrial]) -> _Stalls:
    stalled = [entry for entry in case_trials if _has_unexplained_stall(entry)]
    number = sum(entry.stalls for entry in stalled)
    slow_ms = sum(entry.set_aside_ms for entry in stalled)
    share = slow_ms / _measured_ms(case_trials) if slow_ms else 0
    return _Stalls(number, share)


def _has_unexplained_stall(entry: JudgedTrial) -> bool:
    return entry.stalls > 0 and not entry.is_explained


def _is_slow_throughout(process_trials: Sequence[JudgedTrial]) -> bool:
    """Tell whether no trial of a process was calm, and the counters explain none of them."""
    return all(entry.was_never_calm and not entry.is_explained for entry in process_trials)


def _measured_ms(entries: Iterable[JudgedTrial]) -> float:
    return sum(entry.measured_ms for entry in entries)


def _count_processes(entries: Iterable[JudgedTrial]) -> int:
    return len({entry.trial.process_id for entry in entries})


def _count_rounds(entries: Iterable[JudgedTrial]) -> int:
    return len({entry.trial.round for entry in entries})
