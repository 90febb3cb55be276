"""Middles and intervals. A process is one sample, and all is done on logarithms, since noise scales."""

import math
import statistics
from collections.abc import Sequence

CONFIDENCE = 0.95
_WIDEST_LOG = 50.0


def log_median(values: Sequence[float]) -> float:
    return statistics.median(map(math.log, values))


def deviation(values: Sequence[float]) -> float:
    # statistics.stdev works in fractions, which takes seconds over a large sweep.
    return math.dist(values, [statistics.fmean(values)] * len(values)) / math.sqrt(len(values) - 1)


def typical(by_process: Sequence[Sequence[float]]) -> float:
    """Take the geometric mean of the processes' medians, so that a rate is the inverse of its time."""
    middles = []
    for values in by_process:
        middles.append(math.sqrt(statistics.median_low(values) * statistics.median_high(values)))
    if len(set(middles)) == 1 or not all(middles):
        # Too short for the clock, or the same throughout.
        return statistics.median(middles)
    return statistics.geometric_mean(middles)


def interval(by_process: Sequence[Sequence[float]]) -> tuple[float | None, float | None]:
    """Give Student's interval over the processes' medians, or else the range of a single process's trials.

    Those share its memory layout and its moment, so an interval over them would be too narrow.
    """
    if len(by_process) < 2:
        trials = [value for values in by_process for value in values]
        return (min(trials), max(trials)) if len(trials) > 1 else (None, None)
    centre = typical(by_process)
    factor = math.exp(half_width(deviation(list(map(log_median, by_process))), len(by_process)))
    return centre / factor, centre * factor


def widened_confidence(comparisons: int) -> float:
    """Widen each interval for the number of comparisons (Bonferroni), so that chance alone finds no more."""
    return 1 - (1 - CONFIDENCE) / comparisons


def student_reach(standard_error: float, freedom: float, confidence: float = CONFIDENCE) -> float:
    # scipy.stats.t gives the same quantile, but takes half a second longer to import on every run.
    from scipy.special import stdtrit

    return min(float(stdtrit(freedom, (1 + confidence) / 2)) * standard_error, _WIDEST_LOG)


def half_width(spread: float, count: int, confidence: float = CONFIDENCE) -> float:
    return student_reach(spread / math.sqrt(count), count - 1, confidence)


def difference_reach(
    a: Sequence[float], b: Sequence[float], confidence: float, *, paired: bool
) -> float | None:
    """Give half the interval of the difference of two means: by Student's paired test, or else by Welch's."""
    if min(len(a), len(b)) < 2:
        return None
    if paired:
        differences = [later - earlier for earlier, later in zip(a, b, strict=True)]
        return half_width(deviation(differences), len(differences), confidence)
    a_variance = deviation(a) ** 2 / len(a)
    b_variance = deviation(b) ** 2 / len(b)
    weight = a_variance**2 / (len(a) - 1) + b_variance**2 / (len(b) - 1)
    if not weight:
        return 0.0
    freedom = (a_variance + b_variance) ** 2 / weight
    return student_reach(math.sqrt(a_variance + b_variance), freedom, confidence)
