"""Find the decoding steps that a burst of other work on the machine made slow.

A trial here is just an array with the time of each step of one generation, in milliseconds. Step k is the
same work in every trial of a workload, so a step is slow only if another trial took it much faster. A cost
that recurs at the same step in all trials is therefore never marked as slow.

Steps are judged by their "pace", which is the rolling median of the step times. A step that is not slow is
"calm".
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Times = NDArray[np.float64]
"""One number for each step of a trial."""
Mask = NDArray[np.bool_]
"""For each step of a trial, whether it is slow."""

SLOW = 1.2
"""Work counts as slow if it takes this many times as long as it did at its best."""
SLIGHTLY_SLOW = 1.08
"""At the edge of a burst, this smaller factor is enough."""
WINDOW = 9
"""A step's pace is the median of this many steps around it, so a stall of under five steps is never slow."""
LUCKY_SHARE = 0.1
"""The share of a workload's trials that are "lucky": the fastest of many, too good to judge the others by."""
# This quantile of a trial's step times stands for its speed on a calm machine.
_CALM_QUANTILE = 0.25


def best_of(times_ms: Sequence[float], lucky: int = 0) -> float:
    """Return the shortest time, after passing over the `lucky` shortest ones."""
    rank = min(lucky, len(times_ms) - 1)
    return sorted(times_ms)[rank]


def slow_steps(trials: Sequence[Times], lucky: int = 0) -> list[Mask]:
    """Mark the slow steps of each trial, by comparing it with the best pace of all trials at each step.

    Up to `lucky` of the fastest trials are passed over in finding that best pace.
    """
    paces = [_pace(steps) for steps in trials]
    best_pace = _best_pace(paces, lucky)
    return [_slow_stretches(pace, best_pace[: len(pace)]) for pace in paces]


def slow_beside(steps: Times, others: Sequence[Times]) -> Mask:
    """Mark the slow steps of a trial that has no repeats, by comparing it with trials of similar work.

    The trials in `others` are first scaled to this trial's calm speed.
    """
    calm_ms = np.quantile(steps, _CALM_QUANTILE)
    scaled = [other * calm_ms / np.quantile(other, _CALM_QUANTILE) for other in others]
    masks = slow_steps([steps, *scaled])
    return masks[0]


def count_stretches(slow: Mask) -> int:
    """Count the unbroken runs of slow steps."""
    begins_at_first_step = slow[:1]
    begins_later = slow[1:] & ~slow[:-1]
    return int(np.count_nonzero(begins_at_first_step) + np.count_nonzero(begins_later))


def is_calm_enough(slow: Mask) -> bool:
    """Tell whether enough of a trial's steps are calm to give its speed: a window, or else half of them."""
    calm_count = np.count_nonzero(~slow)
    return bool(calm_count >= min(WINDOW, len(slow) / 2))


def without_bursts(trials: Sequence[Times], masks: Sequence[Mask]) -> list[Times | None]:
    """Return each trial's step times, with the mean of its calm steps in place of each slow step.

    A trial with too few calm steps gives None. Steps that cost more than the others in every trial are
    weighted by that much, so that a burst neither hides such a cost nor spreads it over other steps.
    """
    weights = _stall_weights(trials) * _stretch_weights(trials, masks)
    repaired: list[Times | None] = []
    for steps, slow in zip(trials, masks, strict=True):
        if not is_calm_enough(slow):
            repaired.append(None)
        elif not slow.any():
            repaired.append(steps)
        else:
            step_weights = weights[: len(steps)]
            calm = ~slow
            ordinary_step_ms = steps[calm].sum() / step_weights[calm].sum()
            repaired.append(np.where(slow, ordinary_step_ms * step_weights, steps))
    return repaired


def _pace(steps: Times) -> Times:
    """Return the rolling median of the step times."""
    if not len(steps):
        return steps
    windows = steps[_window_indices(len(steps))]
    return np.sort(windows, axis=1)[:, WINDOW // 2]


@functools.lru_cache(maxsize=16)
def _window_indices(count: int) -> NDArray[np.intp]:
    """Return for each step the indices of the window around it. At the ends, the steps are mirrored."""
    padded = np.pad(np.arange(count), WINDOW // 2, mode="symmetric")
    return sliding_window_view(padded, WINDOW)


def _as_table(trials: Sequence[Times]) -> Times:
    """Stack the trials into a table of trials by steps. Shorter trials are padded with NaN."""
    most_steps = max(len(steps) for steps in trials)
    table = np.full((len(trials), most_steps), np.nan)
    for index, steps in enumerate(trials):
        table[index, : len(steps)] = steps
    return table


def _best_pace(paces: Sequence[Times], lucky: int) -> Times:
    """Return the fastest pace at each step, after passing over up to `lucky` trials."""
    # NaN is sorted last.
    fastest_first = np.sort(_as_table(paces), axis=0)
    trial_counts = np.isfinite(fastest_first).sum(axis=0)
    # A step that few trials reached has fewer lucky ones.
    most_lucky = (LUCKY_SHARE * trial_counts).astype(int)
    ranks = np.minimum(lucky, most_lucky)
    best: Times = fastest_first[ranks, np.arange(len(ranks))]
    return best


def _slow_stretches(pace: Times, best: Times) -> Mask:
    """Mark where one trial's pace is well over the best, and follow each such stretch to both its ends."""
    if not (pace > SLOW * best).any():
        return np.zeros(len(pace), dtype=bool)
    forwards = _slow_until_recovered(pace, best)
    backwards = _slow_until_recovered(pace[::-1], best[::-1])[::-1]
    return _with_edges(forwards | backwards, pace)


def _slow_until_recovered(pace: Times, best: Times) -> Mask:
    """Mark the slow steps from first to last, and let a stretch go on until the trial is fast again.

    Where bursts happened to hit all trials at once, the best pace jumps too, which would end the stretch
    too early. Within a stretch, the pace from before such a jump therefore stays the reference.
    """
    slow = np.zeros(len(pace), dtype=bool)
    # The reference pace of the current slow stretch. Outside a stretch it is infinite, so nothing is a jump.
    held_ms = np.inf
    for step, (pace_ms, best_ms) in enumerate(zip(pace.tolist(), best.tolist(), strict=True)):
        # Only a jump is held back, since a long answer gets slower step by step.
        has_jumped = best_ms > SLOW * held_ms
        reference_ms = held_ms if has_jumped else best_ms
        if pace_ms > SLOW * reference_ms:
            slow[step] = True
            held_ms = reference_ms
        else:
            held_ms = np.inf
    return slow


def _with_edges(slow: Mask, pace: Times) -> Mask:
    """Widen each slow stretch by the steps in which its burst builds up or dies away, up to a window.

    These edges are compared with the trial's own calm steps, not with the best pace. An error in the best
    pace would be shared by all trials, and no confidence interval would show it.
    """
    if slow.all():
        return slow
    calm_ms = np.quantile(pace[~slow], _CALM_QUANTILE)
    is_raised = pace > SLIGHTLY_SLOW * calm_ms
    wider = slow.copy()
    for _ in range(WINDOW):
        wider[1:] |= wider[:-1] & is_raised[1:]
        wider[:-1] |= wider[1:] & is_raised[:-1]
    return wider


def _stall_weights(trials: Sequence[Times]) -> Times:
    """Weigh the single steps that are slow beside their neighbours in every trial. All others weigh 1.

    The weight is the least factor by which the step exceeds its pace in any trial.
    """
    ratios = _as_table([steps / _pace(steps) for steps in trials])
    least_ratio = np.nanmin(ratios, axis=0)
    return np.where(least_ratio > SLOW, least_ratio, 1.0)


def _stretch_weights(trials: Sequence[Times], masks: Sequence[Mask]) -> Times:
    """Weigh the stretches of steps that are far slower or faster than most even when calm. Others weigh 1.

    The weight is the step's best pace divided by the median best pace. The best pace is taken where at least
    two trials were calm, and interpolated elsewhere.
    """
    calm_paces = []
    for steps, slow in zip(trials, masks, strict=True):
        calm_paces.append(np.where(slow, np.nan, _pace(steps)))
    table = _as_table(calm_paces)
    step_numbers = np.arange(table.shape[1])
    is_known = np.isfinite(table).sum(axis=0) >= 2
    if not is_known.any():
        return np.ones(len(step_numbers))
    known_best = np.nanmin(table[:, is_known], axis=0)
    best = np.interp(step_numbers, step_numbers[is_known], known_best)
    relative = best / np.median(best)
    is_far_off = (relative > SLOW) | (relative < 1 / SLOW)
    return np.where(is_far_off, relative, 1.0)
