"""Find what was slow in each trial, and how much other work the counters show beside it."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ovbench.analysis import bursts
from ovbench.analysis.counters import counters_of
from ovbench.analysis.metrics import Span, Timing
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import TIMED_PHASES, Trial

# CPU time is counted in ticks of 10 ms.
_LEAST_OTHER_WORK_S = 0.03
_MOST_WITNESSES = 5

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
    best_step_ms: float = field(init=False)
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
        lost_ms = float((self.steps_ms[self.slow_steps] - self.best_step_ms).sum())
        if self.is_wait_slow:
            lost_ms += self.wait_ms - self.best_wait_ms
        return self.has_other_work_for(lost_ms)

    def has_other_work_for(self, lost_ms: float) -> bool:
        # Measured on two cores: other work takes about one and a half times what it costs a trial.
        return self.extra_work_s >= max(_LEAST_OTHER_WORK_S, lost_ms / 1000 / 2)

    def keep_all(self) -> None:
        self.is_wait_slow = False
        self.slow_steps = np.zeros_like(self.slow_steps)


def find_slow_parts(record: RunRecord, trials: Iterable[Trial], timing_of: TimingOf) -> list[JudgedTrial]:
    """Mark what was slow, whatever the cause."""
    judged = []
    for trial in trials:
        is_timed = trial.phase in TIMED_PHASES and trial.workload_id in record.workloads
        # How a remote server's speed varies is what its users get.
        if is_timed and record.cases[trial.case_id].model.is_on_this_machine and (timing := timing_of(trial)):
            steps_ms = np.array(timing.steps_ms, dtype=float)
            judged.append(JudgedTrial(trial, timing.wait_ms, steps_ms, timing.is_one_call))
    for of_row in grouped(judged, row_key):
        _mark_slow_steps(record, of_row)
    for on_host in grouped(judged, lambda trial: trial.host_id):
        by_own_row = _mark_lone_trials(on_host)
        _add_extra_work(record, on_host)
        for entry, slow_steps in by_own_row.items():
            if not entry.is_explained:
                entry.slow_steps = slow_steps
        _mark_slow_waits(on_host)
    return judged


def row_key(trial: Trial) -> tuple[str, str, str, int]:
    return trial.host_id, trial.case_id, trial.workload_id, trial.turn


def grouped(judged: Iterable[JudgedTrial], key: Callable[[Trial], object]) -> list[list[JudgedTrial]]:
    groups: dict[object, list[JudgedTrial]] = defaultdict(list)
    for entry in judged:
        groups[key(entry.trial)].append(entry)
    return list(groups.values())


def _mark_slow_steps(record: RunRecord, of_row: Sequence[JudgedTrial]) -> None:
    # Extra trials pile up in a long burst, and would make the calm ones look like luck.
    scheduled = sum(not record.schedule.is_extra(entry.trial.repeat) for entry in of_row)
    lucky = int(bursts.LUCKY_SHARE * scheduled)
    masks = bursts.slow_steps([entry.steps_ms for entry in of_row], lucky)
    best_wait_ms = bursts.best_of([entry.wait_ms for entry in of_row], lucky)
    usual_steps_ms = [statistics.median(entry.steps_ms.tolist()) for entry in of_row if len(entry.steps_ms)]
    best_step_ms = bursts.best_of(usual_steps_ms or [0.0], lucky)
    for entry, slow in zip(of_row, masks, strict=True):
        entry.slow_steps = slow
        entry.best_wait_ms = best_wait_ms
        entry.best_step_ms = best_step_ms
        # A call is as long as a stretch of steps, so it can be judged by itself.
        entry.is_wait_slow = entry.is_one_call and entry.wait_ms > bursts.SLOW * best_wait_ms


def _mark_lone_trials(on_host: Sequence[JudgedTrial]) -> dict[JudgedTrial, bursts.Mask]:
    """Hold a row's only whole trial against the case's other prompts, and give the marks that it had before.

    Those are other work, so the new marks stand only where the counters explain them.
    """
    whole = [entry for entry in on_host if entry.trial.phase == "measured" and len(entry.steps_ms)]
    earlier_marks = {}
    for of_case in grouped(whole, lambda trial: trial.case_id):
        originals = [entry for entry in of_case if entry.trial.copy_of is None]
        for entry, *repeats in grouped(of_case, row_key):
            others = [other.steps_ms for other in originals if len(other.steps_ms) == len(entry.steps_ms)]
            if not repeats and len(others) > 1:
                earlier_marks[entry] = entry.slow_steps
                slow_beside_others = bursts.slow_beside(entry.steps_ms, others[:_MOST_WITNESSES])
                entry.slow_steps = entry.slow_steps | slow_beside_others
    return earlier_marks


def _add_extra_work(record: RunRecord, on_host: Sequence[JudgedTrial]) -> None:
    watched = []
    for entry in on_host:
        counters = counters_of(record.cases[entry.trial.case_id], entry.trial)
        if counters and counters.wall_s:
            other_cores = (counters.other_cpu_s + (counters.steal_s or 0)) / counters.wall_s
            watched.append((entry, other_cores, counters.wall_s))
    beside_calm_trials = [other_cores for entry, other_cores, _ in watched if not entry.stalls]
    least_cores = min((other_cores for _, other_cores, _ in watched), default=0.0)
    usual_cores = max(statistics.median_low(beside_calm_trials or [least_cores]), 0)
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
