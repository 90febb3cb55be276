"""Middles and intervals. A process is one sample, and all is done on logarithms, since noise scales."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

CONFIDENCE = 0.95
_WIDEST_LOG = 50.0
# Measuring ends at the first look that passes, so each look has to be this much surer than the result.
_LOOKS = 5

Series = Mapping[int, float]
"""The logarithms of one row's figure, by round."""
SeriesPair = tuple[Series, Series]


def deviation(values: Sequence[float]) -> float:
    # statistics.stdev works in fractions, which takes seconds over a large sweep.
    return math.dist(values, [statistics.fmean(values)] * len(values)) / math.sqrt(len(values) - 1)


def geometric_median(values: Sequence[float]) -> float:
    return math.sqrt(statistics.median_low(values) * statistics.median_high(values))


def typical(values: Sequence[float]) -> float:
    """Take the geometric mean, so that a rate is the inverse of its time."""
    if len(set(values)) == 1 or not all(values):
        # Too short for the clock, or the same throughout.
        return statistics.median(values)
    return statistics.geometric_mean(values)


def mean_reach(values: Sequence[float], confidence: float = CONFIDENCE) -> float:
    """Give half of Student's interval around the mean of the logarithms of at least two values."""
    logs = list(map(math.log, values))
    return half_width(deviation(logs), len(logs), confidence)


def confidence_to_stop(confidence: float = CONFIDENCE) -> float:
    """Give the confidence at which an answer must stand for measuring to end early."""
    return 1 - (1 - confidence) / _LOOKS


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
    a: Sequence[Series], b: Sequence[Series], confidence: float, *, paired: bool
) -> float | None:
    """Give half the interval of the mean of B's rows less that of A's. Each round is one sample.

    Where every round has every row, this is Student's paired test, or else Welch's.
    """
    if paired:
        return _paired_reach(list(zip(a, b, strict=True)), confidence)
    if min(map(len, [*a, *b])) < 2:
        return None
    a_variance = math.hypot(*_errors_by_round(a).values()) ** 2
    b_variance = math.hypot(*_errors_by_round(b).values()) ** 2
    weight = a_variance**2 / _freedom(a) + b_variance**2 / _freedom(b)
    if not weight:
        return 0.0
    freedom = (a_variance + b_variance) ** 2 / weight
    return student_reach(math.sqrt(a_variance + b_variance), freedom, confidence)


def borrowed_reaches(pairs: Sequence[SeriesPair], confidence: float) -> list[float | None]:
    """Give half the interval of each pair's difference, with the spread of all unless its own is wider.

    A pair that was in only two or three of the rounds cannot tell its spread by itself.
    """
    repeated = list(filter(_is_repeated, pairs))
    if not repeated:
        return [None] * len(pairs)
    shared_variance = statistics.fmean(map(_variance_of_a_round, repeated))
    freedom = _freedom(_rows_of(repeated))
    reaches: list[float | None] = []
    for pair in pairs:
        if _is_repeated(pair):
            variance = max(shared_variance, _variance_of_a_round(pair))
            reaches.append(student_reach(math.sqrt(variance / min(map(len, pair))), freedom, confidence))
        else:
            reaches.append(None)
    return reaches


def _paired_reach(pairs: Sequence[SeriesPair], confidence: float) -> float | None:
    """Pairs that were in a single round scatter as the others do, and by how far they lie from those."""
    repeated = list(filter(_is_repeated, pairs))
    if not repeated:
        return None
    widening = _exposure(_rows_of(pairs)) / _exposure(_rows_of(repeated))
    centre = statistics.fmean(map(_difference, repeated))
    # Nothing can be set aside in a row's only trial, so a burst in it shows only here.
    pulls: dict[int, float] = defaultdict(float)
    for pair in pairs:
        if not _is_repeated(pair):
            (only_round,) = min(pair, key=len)
            pulls[only_round] += (_difference(pair) - centre) / len(pairs)
    error = math.hypot(widening * _paired_error(repeated), *pulls.values())
    return student_reach(error, _freedom(_rows_of(repeated)), confidence)


def _difference(pair: SeriesPair) -> float:
    a, b = pair
    return statistics.fmean(b.values()) - statistics.fmean(a.values())


def _is_repeated(pair: SeriesPair) -> bool:
    return min(map(len, pair)) > 1


def _rows_of(pairs: Sequence[SeriesPair]) -> list[Series]:
    return [series for pair in pairs for series in pair]


def _exposure(rows: Sequence[Series]) -> float:
    """Say how much of one round's noise is left in the mean of these rows."""
    weights: dict[int, float] = defaultdict(float)
    for series in rows:
        for number in series:
            weights[number] += 1 / (len(rows) * len(series))
    return math.hypot(*weights.values())


def _variance_of_a_round(pair: SeriesPair) -> float:
    return _paired_error([pair]) ** 2 * min(map(len, pair))


def _paired_error(pairs: Sequence[SeriesPair]) -> float:
    a_errors = _errors_by_round([a for a, _ in pairs])
    b_errors = _errors_by_round([b for _, b in pairs])
    rounds = sorted({*a_errors, *b_errors})
    return math.hypot(*(b_errors[number] - a_errors[number] for number in rounds))


def _errors_by_round(rows: Sequence[Series]) -> dict[int, float]:
    """Say how far each round pulls the mean of the rows. The squares add up to that mean's variance."""
    errors: dict[int, float] = defaultdict(float)
    for series in rows:
        centre = statistics.fmean(series.values())
        scale = len(rows) * math.sqrt(len(series) * (len(series) - 1))
        for number, value in series.items():
            errors[number] += (value - centre) / scale
    return errors


def _freedom(rows: Sequence[Series]) -> float:
    """Count the degrees of freedom of that variance, as Bell and McCaffrey do for clusters."""
    patterns = Counter(frozenset(series) for series in rows)
    if len(patterns) == 1:
        return len(rows[0]) - 1
    weights: dict[tuple[int, int], float] = defaultdict(float)
    for rounds, row_count in patterns.items():
        count = len(rounds)
        for first, second in itertools.product(rounds, repeat=2):
            centred = float(first == second) - 1 / count
            weights[first, second] += row_count * centred / (count * (count - 1))
    trace = sum(weight for (first, second), weight in weights.items() if first == second)
    return trace**2 / sum(weight**2 for weight in weights.values())
