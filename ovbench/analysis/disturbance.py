"""Decide what of each trial is set aside: what was slow for a while, and by no fault of the model."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from ovbench.analysis import bursts
from ovbench.analysis.counters import counters_of
from ovbench.analysis.metrics import Span, Timing
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import Trial

# CPU time is counted in ticks of 10 ms.
_LEAST_OTHER_WORK_S = 0.03
_LASTING_S = 3.0
_FAR_MORE = 3
_STALLS_OF_A_HABIT, _SHARE_OF_A_HABIT = 3, 0.05

TimingOf = Callable[[Trial], Timing | None]


@dataclass(eq=False)
class JudgedTrial:
    """A trial, held against the others of its row."""

    trial: Trial
    wait_ms: float
    steps_ms: bursts.Times
    is_one_call: bool
    slow_steps: bursts.Mask = field(init=False)
    best_wait_ms: float = field(init=False)
    is_wait_slow: bool = False
    extra_work_s: float = 0.0
    """The CPU time that others took from the machine, beyond what they take beside a calm trial."""

    @property
    def lost(self) -> frozenset[Span]:
        """The spans of which too little is left to give a figure."""
        spans: set[Span] = set()
        if self.is_wait_slow:
            spans.add("wait")
        if not bursts.is_calm_enough(self.slow_steps):
            spans.add("steps")
        return frozenset(spans)

    @property
    def measured_ms(self) -> float:
        return self.wait_ms + float(self.steps_ms.sum())

    @property
    def set_aside_ms(self) -> float:
        steps_ms = self.steps_ms if "steps" in self.lost else self.steps_ms[self.slow_steps]
        return float(steps_ms.sum()) + (self.wait_ms if self.is_wait_slow else 0)

    @property
    def stalls(self) -> int:
        return int(self.is_wait_slow) if self.is_one_call else bursts.count_stretches(self.slow_steps)

    @property
    def was_never_calm(self) -> bool:
        return self.is_wait_slow if self.is_one_call else "steps" in self.lost

    @property
    def is_explained(self) -> bool:
        """Whether the system's counters show enough other work to be the cause."""
        slow_ms = float(self.steps_ms[self.slow_steps].sum())
        if self.is_wait_slow:
            slow_ms += self.wait_ms - self.best_wait_ms
        return self.has_other_work_for(slow_ms)

    def has_other_work_for(self, slow_ms: float) -> bool:
        return self.extra_work_s >= max(_LEAST_OTHER_WORK_S, slow_ms / 1000 / 2)

    def keep_all(self) -> None:
        self.is_wait_slow = False
        self.slow_steps = np.zeros_like(self.slow_steps)


def judge_trials(record: RunRecord, trials: Iterable[Trial], timing_of: TimingOf) -> list[JudgedTrial]:
    """Mark what is set aside in these trials, which are in the order in which they ran."""
    judged = find_slow_parts(record, trials, timing_of)
    for on_host in _grouped(judged, lambda trial: trial.host_id):
        _keep_lasting_slowdowns(on_host)
        _keep_stalls_of_one_case(record, on_host)
    for of_row in _grouped(judged, row_key):
        if _has_too_little_calm([entry for entry in of_row if entry.trial.phase == "measured"]):
            for entry in of_row:
                entry.keep_all()
    return judged


def find_slow_parts(record: RunRecord, trials: Iterable[Trial], timing_of: TimingOf) -> list[JudgedTrial]:
    """Mark what was slow, whatever the cause."""
    judged = []
    for trial in trials:
        is_timed = trial.phase in ("measured", "first-token") and trial.workload_id in record.workloads
        # How a remote server's speed varies is what its users get.
        if is_timed and record.cases[trial.case_id].model.is_on_this_machine and (timing := timing_of(trial)):
            steps_ms = np.array(timing.steps_ms, dtype=float)
            judged.append(JudgedTrial(trial, timing.wait_ms, steps_ms, timing.is_one_call))
    for of_row in _grouped(judged, row_key):
        _mark_slow_steps(of_row)
    for on_host in _grouped(judged, lambda trial: trial.host_id):
        _add_extra_work(record, on_host)
        _mark_slow_waits(on_host)
    return judged


def row_key(trial: Trial) -> tuple[str, str, str, int]:
    return trial.host_id, trial.case_id, trial.workload_id, trial.turn


def _grouped(judged: Iterable[JudgedTrial], key: Callable[[Trial], object]) -> list[list[JudgedTrial]]:
    groups: dict[object, list[JudgedTrial]] = defaultdict(list)
    for entry in judged:
        groups[key(entry.trial)].append(entry)
    return list(groups.values())


def _mark_slow_steps(of_row: Sequence[JudgedTrial]) -> None:
    masks = bursts.slow_steps([entry.steps_ms for entry in of_row])
    best_wait_ms = bursts.best_of([entry.wait_ms for entry in of_row])
    for entry, slow in zip(of_row, masks, strict=True):
        entry.slow_steps = slow
        entry.best_wait_ms = best_wait_ms
        # A call is as long as a stretch of steps, so it can be judged by itself.
        entry.is_wait_slow = entry.is_one_call and entry.wait_ms > bursts.SLOW * best_wait_ms


def _add_extra_work(record: RunRecord, on_host: Sequence[JudgedTrial]) -> None:
    watched = []
    for entry in on_host:
        counters = counters_of(record.cases[entry.trial.case_id], entry.trial)
        if counters and counters.wall_s:
            other_cores = (counters.other_cpu_s + (counters.steal_s or 0)) / counters.wall_s
            watched.append((entry, other_cores, counters.wall_s))
    beside_calm_trials = [other_cores for entry, other_cores, _ in watched if not entry.stalls]
    usual_cores = max(statistics.median_low(beside_calm_trials or [0.0]), 0)
    for entry, other_cores, wall_s in watched:
        entry.extra_work_s = (other_cores - usual_cores) * wall_s


def _mark_slow_waits(on_host: Sequence[JudgedTrial]) -> None:
    """One late first token may be the model's own, so the steps around it or the counters have to agree."""
    was_slow_before = False
    # A copy does not stand where it ran, and has the start of its original.
    slow_before_start: dict[tuple[str, str], bool] = {}
    for entry in on_host:
        start = (entry.trial.process_id, entry.trial.started_at)
        if entry.trial.copy_of is None:
            slow_before_start[start] = was_slow_before
            was_slow_before = bool(entry.slow_steps[-1:].any())
        if not entry.is_one_call and entry.wait_ms > bursts.SLIGHTLY_SLOW * entry.best_wait_ms:
            is_slow_after = bool(entry.slow_steps[:1].any())
            has_other_work = entry.has_other_work_for(entry.wait_ms - entry.best_wait_ms)
            entry.is_wait_slow = slow_before_start.get(start, False) or is_slow_after or has_other_work


def _keep_lasting_slowdowns(on_host: Sequence[JudgedTrial]) -> None:
    """A burst ends. Where a process stayed slow to its own end, that is how fast it was.

    The cases beside it then keep their slow ends too, since they may have met the same spell.
    """
    lasting_rounds = set()
    for of_case in _grouped(on_host, lambda trial: trial.case_id):
        lasting_rounds |= _rounds_that_stayed_slow(of_case)
    for of_process in _grouped(on_host, lambda trial: trial.process_id):
        if of_process[0].trial.round in lasting_rounds:
            for entry in _slow_end(of_process):
                entry.keep_all()


def _rounds_that_stayed_slow(of_case: Sequence[JudgedTrial]) -> set[int]:
    """A brief slow end may have met a burst, unless all the later processes ended slowly too."""
    ends = []
    for of_process in _grouped(of_case, lambda trial: trial.process_id):
        end = [entry for entry in _slow_end(of_process) if entry.trial.copy_of is None]
        ends.append([entry.trial for entry in end if not entry.is_explained])
    lasting = [end for end in ends if sum(trial.wall_s for trial in end) >= _LASTING_S]
    last_ends = list(itertools.takewhile(bool, reversed(ends)))
    if sum(trial.phase == "measured" for end in last_ends for trial in end) > 1:
        lasting += last_ends
    return {end[0].round for end in lasting}


def _slow_end(of_process: Sequence[JudgedTrial]) -> list[JudgedTrial]:
    return list(itertools.takewhile(lambda entry: entry.was_never_calm, reversed(of_process)))


def _has_too_little_calm(of_row: Sequence[JudgedTrial]) -> bool:
    """Where most processes were slow throughout with nothing to blame, the few others may have been lucky."""
    if all(entry.was_never_calm for entry in of_row):
        return True
    processes = _grouped(of_row, lambda trial: trial.process_id)
    slow = [entries for entries in processes if all(map(_is_slow_without_cause, entries))]
    return 2 * len(slow) > len(processes)


def _is_slow_without_cause(entry: JudgedTrial) -> bool:
    return entry.was_never_calm and not entry.is_explained


def _was_scheduled(record: RunRecord, trial: Trial) -> bool:
    """Leave out copies, and the trials that make up for others: those meet the same burst again."""
    is_extra = trial.phase == "first-token" or trial.repeat > (record.schedule.repeats or 1)
    return not is_extra and trial.copy_of is None


def _keep_stalls_of_one_case(record: RunRecord, on_host: Sequence[JudgedTrial]) -> None:
    """What one case has and the cases beside it lack is its own, unless the counters show other work.

    All cases are then treated alike, since to set aside only in the others would favour those.
    """
    scheduled = [entry for entry in on_host if _was_scheduled(record, entry.trial)]
    cases = [_Unexplained.of(of_case) for of_case in _grouped(scheduled, lambda trial: trial.case_id)]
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
