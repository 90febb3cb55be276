"""What whole trials say about the rest of a short one.

A process keeps its speed, and its first steps show it. A short trial is therefore completed with the later
steps of whole ones, scaled by how its start compares with theirs.
"""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ovbench.analysis import bursts
from ovbench.analysis.slow_parts import JudgedTrial, grouped
from ovbench.analysis.statistics import deviation, student_reach

SHORT_TOKENS = 16
START_STEPS = SHORT_TOKENS - 1
_FEWEST_BLOCKS = 4
# A line hides none of the noise of single steps, and of a speed that wanders it leaves 1 / 2.2.
_HIDDEN_BY_THE_LINE = 1.5

StepsByTrial = Mapping[JudgedTrial, bursts.Times]


@dataclass(frozen=True)
class Profile:
    """How a row's whole trials go on after their start."""

    relative_steps: bursts.Times
    """Each step, as a share of the time of the start."""
    processes: int
    """Those in which both a whole trial and a start were calm."""
    scatter: float
    """By how much one such process may miss the true relation of the two, as a logarithm."""
    freedom: int

    def reach(self, all_processes: int, confidence: float) -> float:
        """Say how far the completing may have moved a figure of this many processes."""
        share = max(0.0, 1 / self.processes - 1 / all_processes)
        return student_reach(self.scatter * math.sqrt(share), self.freedom, confidence)


def starts_ms(of_row: Sequence[JudgedTrial]) -> dict[JudgedTrial, float]:
    """Give the time of the first steps, for each trial in which enough of those were calm."""
    long_enough = [entry for entry in of_row if len(entry.steps_ms) >= START_STEPS]
    if not long_enough:
        return {}
    starts = bursts.without_bursts(
        [entry.steps_ms[:START_STEPS] for entry in long_enough],
        [entry.slow_steps[:START_STEPS] for entry in long_enough],
    )
    times_ms = {}
    for entry, steps_ms in zip(long_enough, starts, strict=True):
        if steps_ms is not None:
            # The first step often stalls, and one such stall would scale the whole answer.
            times_ms[entry] = float(steps_ms[1:].sum())
    return times_ms


def profile_of(whole: StepsByTrial, starts: Mapping[JudgedTrial, float]) -> Profile | None:
    """Make the profile of a row's calm whole trials, unless they differ in length or show too little."""
    if len({len(steps_ms) for steps_ms in whole.values()}) != 1:
        return None
    relative_steps = []
    relative_logs = []
    misfits: list[list[float]] = []
    for of_process in grouped(whole, lambda trial: trial.process_id):
        process_id = of_process[0].trial.process_id
        own_starts_ms = [ms for entry, ms in starts.items() if entry.trial.process_id == process_id]
        own_misfits = list(filter(None, map(_misfits, of_process)))
        if not own_starts_ms or not own_misfits:
            continue
        of_trials = [whole[entry] / statistics.fmean(own_starts_ms) for entry in of_process]
        relative_steps.append(np.mean(of_trials, axis=0))
        relative_logs += [math.log(steps.sum()) for steps in of_trials]
        misfits += own_misfits
    if not relative_steps:
        return None
    # Each trial's line takes two degrees of freedom.
    freedom = sum(len(of_trial) - 2 for of_trial in misfits)
    scatter = _HIDDEN_BY_THE_LINE * math.hypot(*itertools.chain(*misfits)) / math.sqrt(freedom)
    if len(relative_logs) > 1:
        scatter = max(scatter, deviation(relative_logs))
    return Profile(np.mean(relative_steps, axis=0), len(relative_steps), scatter, freedom)


def _misfits(entry: JudgedTrial) -> list[float]:
    """Cut the calm steps into blocks as long as a start, and say how far each lies from a straight line."""
    # The first step is dearer in every trial.
    places = np.flatnonzero(~entry.slow_steps[1:]) + 1
    count = len(places) // START_STEPS
    if count < _FEWEST_BLOCKS:
        return []
    blocks = np.array_split(places, count)
    middles = [float(block.mean()) for block in blocks]
    logs = [math.log(entry.steps_ms[block].mean()) for block in blocks]
    slope, intercept = statistics.linear_regression(middles, logs)
    return [log - intercept - slope * middle for middle, log in zip(middles, logs, strict=True)]
