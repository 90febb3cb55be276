"""Find the steps that a burst of other work made slow, among trials of the same work.

Step k is the same work in every trial, so a step is slow only if another trial took it much faster.
Whatever recurs at a step is therefore never slow.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Times = NDArray[np.float64]
Mask = NDArray[np.bool_]

SLOW = 1.2
"""Work counts as slow if it takes this many times as long as it did at its best."""
SLIGHTLY_SLOW = 1.08
"""At the edge of a burst, this smaller factor is enough."""
WINDOW = 9
"""A step's pace is the median of this many steps around it, so a stall of under five steps is never slow."""
LUCKY_SHARE = 0.1
"""Among many trials, the very best would be luck."""
_CALM_QUANTILE = 0.25


def best_of(times_ms: Sequence[float], lucky: int = 0) -> float:
    """Give the shortest time, after passing over `lucky` of them."""
    return sorted(times_ms)[min(lucky, len(times_ms) - 1)]


def slow_steps(trials: Sequence[Times], lucky: int = 0) -> list[Mask]:
    """Mark the slow stretches in the steps of each trial. The `lucky` fastest trials are not the measure."""
    paces = [_pace(steps) for steps in trials]
    best = _best_at_each_step(paces, lucky)
    return [_slow_stretches(pace, best[: len(pace)]) for pace in paces]


def slow_beside(steps: Times, others: Sequence[Times]) -> Mask:
    """Mark the slow stretches of a trial by trials of similar work, which are scaled to its calm pace."""
    calm_ms = np.quantile(steps, _CALM_QUANTILE)
    scaled = [other * calm_ms / np.quantile(other, _CALM_QUANTILE) for other in others]
    return slow_steps([steps, *scaled])[0]


def count_stretches(slow: Mask) -> int:
    beginnings = slow[1:] & ~slow[:-1]
    return int(slow[:1].sum() + beginnings.sum())


def is_calm_enough(slow: Mask) -> bool:
    """Tell whether enough of a trial's steps are left to give its speed."""
    return bool((~slow).sum() >= min(WINDOW, len(slow) / 2))


def without_bursts(trials: Sequence[Times], masks: Sequence[Mask]) -> list[Times | None]:
    """Give each slow step the mean time of its trial's calm steps. A trial with too few of those is None.

    Steps that are dearer than the others in every trial count for that much more, calm or not.
    """
    weights = _stall_weights(trials) * _stretch_weights(trials, masks)
    repaired: list[Times | None] = []
    for steps, slow in zip(trials, masks, strict=True):
        if not is_calm_enough(slow):
            repaired.append(None)
            continue
        if not slow.any():
            repaired.append(steps)
            continue
        step_weights = weights[: len(steps)]
        plain_step_ms = steps[~slow].sum() / step_weights[~slow].sum()
        repaired.append(np.where(slow, plain_step_ms * step_weights, steps))
    return repaired


def _pace(steps: Times) -> Times:
    if not len(steps):
        return steps
    windows = np.sort(steps[_places_around_each(len(steps))], axis=1)
    return windows[:, WINDOW // 2]


@functools.lru_cache(maxsize=16)
def _places_around_each(count: int) -> NDArray[np.intp]:
    """Give a window for each step. At the ends, the steps are mirrored."""
    return sliding_window_view(np.pad(np.arange(count), WINDOW // 2, mode="symmetric"), WINDOW)


def _as_table(trials: Sequence[Times]) -> Times:
    """Give a line to each trial. One that ended early is filled up with NaN."""
    table = np.full((len(trials), max(map(len, trials))), np.nan)
    for line, steps in zip(table, trials, strict=True):
        line[: len(steps)] = steps
    return table


def _best_at_each_step(paces: Sequence[Times], lucky: int) -> Times:
    # NaN is sorted last.
    ordered = np.sort(_as_table(paces), axis=0)
    counts = np.isfinite(ordered).sum(axis=0)
    # A step that few trials reached has fewer lucky ones.
    places = np.minimum(lucky, (LUCKY_SHARE * counts).astype(int))
    best: Times = ordered[places, np.arange(len(places))]
    return best


def _slow_stretches(pace: Times, best: Times) -> Mask:
    if not (pace > SLOW * best).any():
        return np.zeros(len(pace), dtype=bool)
    forwards = _slow_until_recovered(pace, best)
    backwards = _slow_until_recovered(pace[::-1], best[::-1])[::-1]
    return _with_edges(forwards | backwards, pace)


def _slow_until_recovered(pace: Times, best: Times) -> Mask:
    """Let a stretch go on until the trial is fast again, also where bursts happened to hit all trials."""
    slow = np.zeros(len(pace), dtype=bool)
    best_before = np.inf
    for step, (pace_ms, best_ms) in enumerate(zip(pace.tolist(), best.tolist(), strict=True)):
        # Only a jump is held back, since a long answer gets slower step by step.
        fair_ms = best_before if best_ms > SLOW * best_before else best_ms
        slow[step] = pace_ms > SLOW * fair_ms
        best_before = fair_ms if slow[step] else np.inf
    return slow


def _with_edges(slow: Mask, pace: Times) -> Mask:
    """Add the steps in which a burst builds up or dies away.

    They are judged by the trial's own calm steps. An error in the best would else be shared by all trials,
    and no interval would show it.
    """
    if slow.all():
        return slow
    is_raised = pace > SLIGHTLY_SLOW * np.quantile(pace[~slow], _CALM_QUANTILE)
    wider = slow.copy()
    for _ in range(WINDOW):
        wider[1:] |= wider[:-1] & is_raised[1:]
        wider[:-1] |= wider[1:] & is_raised[:-1]
    return wider


def _stall_weights(trials: Sequence[Times]) -> Times:
    """Weigh the single steps that stand out from their neighbours in every trial."""
    least = np.nanmin(_as_table([steps / _pace(steps) for steps in trials]), axis=0)
    return np.where(least > SLOW, least, 1.0)


def _stretch_weights(trials: Sequence[Times], masks: Sequence[Mask]) -> Times:
    """Weigh the stretches that are far dearer or cheaper than most, where two calm trials show that."""
    calm = _as_table(
        [np.where(slow, np.nan, _pace(steps)) for steps, slow in zip(trials, masks, strict=True)]
    )
    places = np.arange(calm.shape[1])
    is_known = np.isfinite(calm).sum(axis=0) >= 2
    if not is_known.any():
        return np.ones(len(places))
    best = np.interp(places, places[is_known], np.nanmin(calm[:, is_known], axis=0))
    relative = best / np.median(best)
    return np.where((relative > SLOW) | (relative < 1 / SLOW), relative, 1.0)
