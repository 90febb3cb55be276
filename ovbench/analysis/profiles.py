"""Estimate the rest of a short trial from the whole trials of the same row.

To save time, later processes of a run may generate only the first tokens of an answer. Those steps are the
"start", and such a trial is "short". A process's speed holds throughout an answer, so the start is enough to
measure it. A short trial is therefore completed with the later steps of whole ones, scaled by how its start
compares with theirs. A step is "calm" if no burst of other work on the machine slowed it down.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ovbench.analysis import bursts
from ovbench.analysis.slow_parts import JudgedTrial, grouped
from ovbench.analysis.statistics import deviation, student_half_width

SHORT_TOKENS = 16
"""The number of tokens that a short trial generates."""
START_STEPS = SHORT_TOKENS - 1
"""The number of decoding steps after its first token."""
_FEWEST_BLOCKS = 4
# The residuals around a fitted line understate the scatter: not at all where single steps are noisy, but by a
# factor of 2.2 where the speed wanders. This factor lies between the two.
_RESIDUAL_CORRECTION = 1.5
_PARAMETERS_OF_A_LINE = 2

StepsByTrial = Mapping[JudgedTrial, bursts.Times]


@dataclass(frozen=True)
class Profile:
    """How a row's whole trials go on after their start."""

    relative_steps: bursts.Times
    """The time of each step, divided by the time of the start."""
    processes: int
    """The number of processes that it rests on: those in which both a whole trial and a start were calm."""
    scatter: float
    """The standard deviation of log(whole trial / start) in one such process."""
    freedom: int
    """The degrees of freedom of `scatter`."""

    def half_width(self, all_processes: int, confidence: float) -> float:
        """Return how far completing may have moved a figure that rests on `all_processes` processes.

        This is the half-width of a confidence interval, as a logarithm. It is 0 if all had whole trials.
        """
        # The profile is a mean over only some processes, which varies this much more than a mean over all.
        variance_share = max(0.0, 1 / self.processes - 1 / all_processes)
        standard_error = self.scatter * math.sqrt(variance_share)
        return student_half_width(standard_error, self.freedom, confidence)


def starts_ms(row_trials: Sequence[JudgedTrial]) -> dict[JudgedTrial, float]:
    """Return the time of each trial's start, without bursts and without its first step.

    Trials with too few steps, or too few calm ones in their start, are left out.
    """
    long_enough = [entry for entry in row_trials if len(entry.steps_ms) >= START_STEPS]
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
    """Make a row's profile from the steps of its calm whole trials, and the times that `starts_ms` gave.

    Return None if the whole trials differ in length, or if no process has enough calm steps.
    """
    lengths = {len(steps_ms) for steps_ms in whole.values()}
    if len(lengths) != 1:
        return None
    process_profiles = []
    log_ratios = []
    residuals: list[float] = []
    freedom = 0
    for process_trials in grouped(whole, lambda trial: trial.process_id):
        process_id = process_trials[0].trial.process_id
        process_starts_ms = [ms for entry, ms in starts.items() if entry.trial.process_id == process_id]
        trial_residuals = [_block_residuals(entry) for entry in process_trials]
        if not process_starts_ms or not any(trial_residuals):
            continue
        start_ms = statistics.fmean(process_starts_ms)
        trial_profiles = [whole[entry] / start_ms for entry in process_trials]
        process_profiles.append(np.mean(trial_profiles, axis=0))
        log_ratios += [math.log(steps.sum()) for steps in trial_profiles]
        for block_residuals in trial_residuals:
            if block_residuals:
                residuals += block_residuals
                freedom += len(block_residuals) - _PARAMETERS_OF_A_LINE
    if not process_profiles:
        return None
    # The scatter is estimated within trials, from their blocks, and also between trials. The larger counts.
    scatter = _RESIDUAL_CORRECTION * math.hypot(*residuals) / math.sqrt(freedom)
    if len(log_ratios) > 1:
        scatter = max(scatter, deviation(log_ratios))
    return Profile(np.mean(process_profiles, axis=0), len(process_profiles), scatter, freedom)


def _block_residuals(entry: JudgedTrial) -> list[float]:
    """Cut a trial's calm steps into blocks as long as a start, and fit a line to their logarithmic times.

    Return how far each block lies from that line, or nothing if there are too few blocks.
    """
    # The first step is left out, since it takes longer in every trial.
    calm_indices = np.flatnonzero(~entry.slow_steps[1:]) + 1
    block_count = len(calm_indices) // START_STEPS
    if block_count < _FEWEST_BLOCKS:
        return []
    blocks = np.array_split(calm_indices, block_count)
    middles = [float(block.mean()) for block in blocks]
    logs = [math.log(entry.steps_ms[block].mean()) for block in blocks]
    slope, intercept = statistics.linear_regression(middles, logs)
    return [log - intercept - slope * middle for middle, log in zip(middles, logs, strict=True)]
