"""Find what was slow in each trial, and how much other work the system's counters show beside it.

A trial has two spans: the "wait" for its first token, and the decoding "steps" after that. The trial of a
model that writes no tokens is one call, and is all wait. Each trial is compared with the others of its row,
which did the same work. disturbance.py then decides which of the slow parts are set aside, that is, left out
of the figures.

A "calm" step or trial is one that was not slow. A "whole" trial generated its full answer, and not only the
start. A trial with `copy_of` did not run, but repeats the record of another workload's trial.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ovbench.analysis import bursts
from ovbench.analysis.counters import counters_of
from ovbench.analysis.metrics import Span, Timing
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import TIMED_PHASES, Trial

# CPU time is counted in ticks of 10 ms, so less than a few of them explains nothing.
_LEAST_OTHER_WORK_S = 0.03
# A trial without repeats is compared with at most this many trials of its case.
_MOST_SIMILAR_TRIALS = 5

TimingOf = Callable[[Trial], Timing | None]
"""A pipeline's function that splits a trial into its wait and its steps, or gives None if it cannot."""


@dataclass(eq=False)
class JudgedTrial:
    """A trial, with marks on the parts that were slow compared with the other trials of its row."""

    trial: Trial
    wait_ms: float
    steps_ms: bursts.Times
    is_one_call: bool
    slow_steps: bursts.Mask = field(init=False)
    best_wait_ms: float = field(init=False)
    """The shortest wait in its row. Among many trials, the luckiest few are passed over."""
    best_step_ms: float = field(init=False)
    """The median step of the fastest trial in its row, chosen likewise. It is 0 if no trial has steps."""
    is_wait_slow: bool = False
    extra_work_s: float = 0.0
    """The CPU time of other processes and the hypervisor, beyond what they use during a calm trial."""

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
        """The time that is left out of the figures: the slow steps, and the whole of each lost span."""
        if "steps" in self.lost:
            total_ms = float(self.steps_ms.sum())
        else:
            total_ms = float(self.steps_ms[self.slow_steps].sum())
        if self.is_wait_slow:
            total_ms += self.wait_ms
        return total_ms

    @property
    def stalls(self) -> int:
        """The number of slow stretches in its steps. A slow call counts as one."""
        if self.is_one_call:
            return 1 if self.is_wait_slow else 0
        return bursts.count_stretches(self.slow_steps)

    @property
    def was_never_calm(self) -> bool:
        """Whether it was slow for so long that it gives no speed."""
        if self.is_one_call:
            return self.is_wait_slow
        return "steps" in self.lost

    @property
    def is_explained(self) -> bool:
        """Whether the system's counters show enough other work to be the cause of its slow parts."""
        step_delays_ms = self.steps_ms[self.slow_steps] - self.best_step_ms
        delay_ms = float(step_delays_ms.sum())
        if self.is_wait_slow:
            delay_ms += self.wait_ms - self.best_wait_ms
        return self.has_other_work_for(delay_ms)

    def has_other_work_for(self, delay_ms: float) -> bool:
        """Tell whether other work used enough CPU time to explain this delay: at least half the delay."""
        # Measured on two cores, other work uses about 1.5 s of CPU time for each second it delays a trial.
        delay_s = delay_ms / 1000
        return self.extra_work_s >= max(_LEAST_OTHER_WORK_S, delay_s / 2)

    def keep_all(self) -> None:
        """Clear the marks, so that nothing of this trial is set aside."""
        self.is_wait_slow = False
        self.slow_steps = np.zeros_like(self.slow_steps)


def find_slow_parts(record: RunRecord, trials: Iterable[Trial], timing_of: TimingOf) -> list[JudgedTrial]:
    """Mark what was slow in the timed trials, whatever the cause, and return them in the same order.

    The trials of a remote server are left out, as are those that `timing_of` cannot split.
    """
    judged = []
    for trial in trials:
        if not _can_be_judged(record, trial):
            continue
        if timing := timing_of(trial):
            steps_ms = np.array(timing.steps_ms, dtype=float)
            judged.append(JudgedTrial(trial, timing.wait_ms, steps_ms, timing.is_one_call))
    for row_trials in grouped(judged, row_key):
        _mark_slow_steps(record, row_trials)
    for host_trials in grouped(judged, lambda trial: trial.host_id):
        earlier_marks = _mark_lone_trials(host_trials)
        _add_extra_work(record, host_trials)
        # Different prompts are a weak reference, so marks from them stand only if the counters agree.
        for entry, slow_steps in earlier_marks.items():
            if not entry.is_explained:
                entry.slow_steps = slow_steps
        _mark_slow_waits(host_trials)
    return judged


def row_key(trial: Trial) -> tuple[str, str, str, int]:
    """Return what the trials of one row have in common."""
    return trial.host_id, trial.case_id, trial.workload_id, trial.turn


def grouped(judged: Iterable[JudgedTrial], key: Callable[[Trial], object]) -> list[list[JudgedTrial]]:
    """Group the entries whose trials have the same key, in order of first appearance."""
    groups: dict[object, list[JudgedTrial]] = defaultdict(list)
    for entry in judged:
        groups[key(entry.trial)].append(entry)
    return list(groups.values())


def _can_be_judged(record: RunRecord, trial: Trial) -> bool:
    if trial.phase not in TIMED_PHASES or trial.workload_id not in record.workloads:
        return False
    # How a remote server's speed varies is what its users get.
    return record.cases[trial.case_id].model.is_on_this_machine


def _mark_slow_steps(record: RunRecord, row_trials: Sequence[JudgedTrial]) -> None:
    """Mark the slow steps and the slow calls of one row, and give each trial the row's best times."""
    # The fastest few of many trials are passed over as luck. Reruns of disturbed trials do not add to their
    # number, since reruns pile up in a long burst, and the calm trials would then be passed over.
    scheduled = [entry for entry in row_trials if not record.schedule.is_extra(entry.trial.repeat)]
    lucky = int(bursts.LUCKY_SHARE * len(scheduled))
    all_steps_ms = [entry.steps_ms for entry in row_trials]
    masks = bursts.slow_steps(all_steps_ms, lucky)
    best_wait_ms = bursts.best_of([entry.wait_ms for entry in row_trials], lucky)
    median_steps_ms = [statistics.median(steps_ms.tolist()) for steps_ms in all_steps_ms if len(steps_ms)]
    best_step_ms = bursts.best_of(median_steps_ms or [0.0], lucky)
    for entry, slow in zip(row_trials, masks, strict=True):
        entry.slow_steps = slow
        entry.best_wait_ms = best_wait_ms
        entry.best_step_ms = best_step_ms
        # A call is as long as a stretch of steps, so it can be judged by itself.
        entry.is_wait_slow = entry.is_one_call and entry.wait_ms > bursts.SLOW * best_wait_ms


def _mark_lone_trials(host_trials: Sequence[JudgedTrial]) -> dict[JudgedTrial, bursts.Mask]:
    """Where a row has only one whole trial, add marks by comparing it with the case's other prompts.

    Return the marks that those trials had before, so that the caller can put them back.
    """
    whole = [entry for entry in host_trials if entry.trial.phase == "measured" and len(entry.steps_ms)]
    earlier_marks = {}
    for case_trials in grouped(whole, lambda trial: trial.case_id):
        original_steps_ms = [entry.steps_ms for entry in case_trials if entry.trial.copy_of is None]
        for row_trials in grouped(case_trials, row_key):
            if len(row_trials) > 1:
                continue
            lone = row_trials[0]
            # These include the lone trial itself, or the one that it is a copy of.
            equally_long = [steps_ms for steps_ms in original_steps_ms if len(steps_ms) == len(lone.steps_ms)]
            if len(equally_long) > 1:
                earlier_marks[lone] = lone.slow_steps
                new_marks = bursts.slow_beside(lone.steps_ms, equally_long[:_MOST_SIMILAR_TRIALS])
                lone.slow_steps = lone.slow_steps | new_marks
    return earlier_marks


class _OtherWork(NamedTuple):
    """What other processes and the hypervisor took from the machine during one trial."""

    entry: JudgedTrial
    cores: float
    wall_s: float


def _add_extra_work(record: RunRecord, host_trials: Sequence[JudgedTrial]) -> None:
    """Set each trial's `extra_work_s`: the other work beyond this host's usual background."""
    other_work = []
    for entry in host_trials:
        counters = counters_of(record.cases[entry.trial.case_id], entry.trial)
        if counters and counters.wall_s:
            other_cpu_s = counters.other_cpu_s + (counters.steal_s or 0)
            other_work.append(_OtherWork(entry, other_cpu_s / counters.wall_s, counters.wall_s))
    if not other_work:
        return
    cores_when_calm = [work.cores for work in other_work if not work.entry.stalls]
    if cores_when_calm:
        background_cores = statistics.median_low(cores_when_calm)
    else:
        background_cores = min(work.cores for work in other_work)
    background_cores = max(background_cores, 0)
    for work in other_work:
        work.entry.extra_work_s = (work.cores - background_cores) * work.wall_s


def _mark_slow_waits(host_trials: Sequence[JudgedTrial]) -> None:
    """Mark the late first tokens of one host's trials, which are in the order in which they ran.

    One late first token may be the model's own. It is marked only if the step before it (the last of the
    previous trial) or the step after it was slow too, or if the counters explain it.
    """
    previous_ended_slow = False
    # A copy of a trial is not stored where it ran, so it is looked up by its original's process and start.
    slow_before_by_start: dict[tuple[str, str], bool] = {}
    for entry in host_trials:
        start = (entry.trial.process_id, entry.trial.started_at)
        if entry.trial.copy_of is None:
            slow_before_by_start[start] = previous_ended_slow
            previous_ended_slow = bool(entry.slow_steps[-1:].any())
        is_late = entry.wait_ms > bursts.SLIGHTLY_SLOW * entry.best_wait_ms
        if is_late and not entry.is_one_call:
            is_slow_before = slow_before_by_start.get(start, False)
            is_slow_after = bool(entry.slow_steps[:1].any())
            has_other_work = entry.has_other_work_for(entry.wait_ms - entry.best_wait_ms)
            entry.is_wait_slow = is_slow_before or is_slow_after or has_other_work
