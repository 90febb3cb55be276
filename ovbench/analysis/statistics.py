"""Averages and confidence intervals of timings.

Noise grows with the size of a timing, so all the work is done on logarithms. One worker process is one
sample. A round is one pass of a run, in which each case gets a fresh process.

The half-width of a confidence interval is on the logarithmic scale too: the interval runs from
`figure / exp(half_width)` to `figure * exp(half_width)`. "Freedom" is short for degrees of freedom.
"""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

CONFIDENCE = 0.95
# Keeps exp(half_width) from overflowing.
_MAX_HALF_WIDTH = 50.0
# Measuring ends at the first interim check that passes, so the allowed error rate is split among this many.
_INTERIM_CHECKS = 5

Series = Mapping[int, float]
"""The logarithms of one row's figure, by the number of the round."""
SeriesPair = tuple[Series, Series]
"""The series of the same workload on two cases, A and B."""


def deviation(values: Sequence[float]) -> float:
    """Return the sample standard deviation of at least two values."""
    # statistics.stdev works in fractions, which takes seconds over a large sweep.
    mean = statistics.fmean(values)
    return math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1)


def geometric_median(values: Sequence[float]) -> float:
    """Return the median, which for an even count is the geometric mean of the two middle values."""
    return math.sqrt(statistics.median_low(values) * statistics.median_high(values))


def typical(values: Sequence[float]) -> float:
    """Return the geometric mean, so that an average rate is the inverse of the average time.

    The median stands in where all values are equal, or where one is 0 because it was too short for the clock.
    """
    if len(set(values)) == 1 or not all(values):
        return statistics.median(values)
    return statistics.geometric_mean(values)


def log_mean_half_width(values: Sequence[float], confidence: float = CONFIDENCE) -> float:
    """Return the half-width of Student's interval for the mean logarithm of at least two values."""
    logs = [math.log(value) for value in values]
    return half_width_of_mean(deviation(logs), len(logs), confidence)


def confidence_to_stop(confidence: float = CONFIDENCE) -> float:
    """Return the stricter confidence at which an answer must hold for measuring to end early."""
    return 1 - (1 - confidence) / _INTERIM_CHECKS


def widened_confidence(comparisons: int) -> float:
    """Return the confidence for each of several comparisons, so that they hold together (Bonferroni)."""
    return 1 - (1 - CONFIDENCE) / comparisons


def student_half_width(standard_error: float, freedom: float, confidence: float = CONFIDENCE) -> float:
    """Return the half-width of a two-sided Student's t interval."""
    # scipy.stats.t gives the same quantile, but takes half a second longer to import on every run.
    from scipy.special import stdtrit

    t_quantile = float(stdtrit(freedom, (1 + confidence) / 2))
    return min(t_quantile * standard_error, _MAX_HALF_WIDTH)


def half_width_of_mean(spread: float, count: int, confidence: float = CONFIDENCE) -> float:
    """Return the half-width of the interval for a mean of `count` samples with this standard deviation."""
    standard_error = spread / math.sqrt(count)
    return student_half_width(standard_error, count - 1, confidence)


def difference_half_width(
    a: Sequence[Series], b: Sequence[Series], confidence: float, *, paired: bool
) -> float | None:
    """Return the half-width of the interval for the mean of B's series minus the mean of A's.

    Each round is one sample. Where every series has every round, this is Student's paired test if `paired`,
    and Welch's test if not. If `paired`, `a` and `b` list the same workloads in the same order. None means
    that there are too few rounds for an interval.
    """
    if paired:
        pairs = list(zip(a, b, strict=True))
        return _paired_half_width(pairs, confidence)
    return _welch_half_width(a, b, confidence)


def borrowed_half_widths(pairs: Sequence[SeriesPair], confidence: float) -> list[float | None]:
    """Return the half-width of the interval for each pair's difference, or None for a pair of one round.

    A pair that was in only two or three of the rounds cannot tell its variance by itself. So each pair
    borrows the mean variance of all of them, unless its own is larger.
    """
    repeated = [pair for pair in pairs if _is_repeated(pair)]
    if not repeated:
        return [None] * len(pairs)
    pooled_variance = statistics.fmean(map(_variance_of_a_round, repeated))
    freedom = _degrees_of_freedom(_all_series(repeated))
    half_widths: list[float | None] = []
    for pair in pairs:
        if not _is_repeated(pair):
            half_widths.append(None)
            continue
        variance = max(pooled_variance, _variance_of_a_round(pair))
        standard_error = math.sqrt(variance / _round_count(pair))
        half_widths.append(student_half_width(standard_error, freedom, confidence))
    return half_widths


def _welch_half_width(a: Sequence[Series], b: Sequence[Series], confidence: float) -> float | None:
    """Return the half-width for two independent sides, or None if any series has under two rounds."""
    fewest_rounds = min(len(series) for series in [*a, *b])
    if fewest_rounds < 2:
        return None
    a_variance = _variance_of_mean(a)
    b_variance = _variance_of_mean(b)
    # The Welch-Satterthwaite equation gives the degrees of freedom of the sum.
    denominator = a_variance**2 / _degrees_of_freedom(a) + b_variance**2 / _degrees_of_freedom(b)
    if not denominator:
        return 0.0
    variance = a_variance + b_variance
    freedom = variance**2 / denominator
    return student_half_width(math.sqrt(variance), freedom, confidence)


def _paired_half_width(pairs: Sequence[SeriesPair], confidence: float) -> float | None:
    """Return the half-width for two sides that shared their rounds, or None if no pair has two rounds.

    A pair that was in a single round shows no variance of its own. It is taken to scatter as the others do,
    and its distance from their mean is added to the error.
    """
    repeated = [pair for pair in pairs if _is_repeated(pair)]
    if not repeated:
        return None
    # The repeated pairs give the error of their own mean, which is scaled to the mean of all pairs.
    scale = _noise_factor(_all_series(pairs)) / _noise_factor(_all_series(repeated))
    repeated_difference = statistics.fmean(map(_mean_difference, repeated))
    # A row's only trial has no repeats that would expose a burst of other work, so one shows only here.
    offsets_by_round: dict[int, float] = defaultdict(float)
    for pair in pairs:
        if not _is_repeated(pair):
            (only_round,) = min(pair, key=len)
            offset = _mean_difference(pair) - repeated_difference
            offsets_by_round[only_round] += offset / len(pairs)
    standard_error = math.hypot(scale * _paired_standard_error(repeated), *offsets_by_round.values())
    freedom = _degrees_of_freedom(_all_series(repeated))
    return student_half_width(standard_error, freedom, confidence)


def _mean_difference(pair: SeriesPair) -> float:
    a, b = pair
    return statistics.fmean(b.values()) - statistics.fmean(a.values())


def _round_count(pair: SeriesPair) -> int:
    """Count the rounds of the side that has fewer."""
    a, b = pair
    return min(len(a), len(b))


def _is_repeated(pair: SeriesPair) -> bool:
    return _round_count(pair) > 1


def _all_series(pairs: Sequence[SeriesPair]) -> list[Series]:
    return list(itertools.chain.from_iterable(pairs))


def _noise_factor(all_series: Sequence[Series]) -> float:
    """Return the standard error that the mean of these series has if each round's noise is 1.

    For series that all have the same n rounds, that is 1 / sqrt(n).
    """
    weights_by_round: dict[int, float] = defaultdict(float)
    for series in all_series:
        for round_number in series:
            weights_by_round[round_number] += 1 / (len(all_series) * len(series))
    return math.hypot(*weights_by_round.values())


def _variance_of_mean(all_series: Sequence[Series]) -> float:
    errors = _errors_by_round(all_series)
    return math.hypot(*errors.values()) ** 2


def _variance_of_a_round(pair: SeriesPair) -> float:
    """Return the variance of the difference between A and B in a single round."""
    return _paired_standard_error([pair]) ** 2 * _round_count(pair)


def _paired_standard_error(pairs: Sequence[SeriesPair]) -> float:
    """Return the standard error of B's mean minus A's. Noise that hit both in the same round cancels."""
    a_errors = _errors_by_round([a for a, _ in pairs])
    b_errors = _errors_by_round([b for _, b in pairs])
    rounds = sorted({*a_errors, *b_errors})
    differences = [b_errors[round_number] - a_errors[round_number] for round_number in rounds]
    return math.hypot(*differences)


def _errors_by_round(all_series: Sequence[Series]) -> dict[int, float]:
    """Return how far each round pulls the mean of these series, which is 0 for a round that none has.

    The errors are scaled so that their squares add up to the variance of that mean. Each series needs at
    least two rounds.
    """
    errors: dict[int, float] = defaultdict(float)
    for series in all_series:
        mean = statistics.fmean(series.values())
        count = len(series)
        scale = len(all_series) * math.sqrt(count * (count - 1))
        for round_number, value in series.items():
            errors[round_number] += (value - mean) / scale
    return errors


def _degrees_of_freedom(all_series: Sequence[Series]) -> float:
    """Return the degrees of freedom of the variance that `_errors_by_round` estimates.

    Where all series have the same n rounds, that is n - 1. Otherwise it is Bell and McCaffrey's approximation
    for clustered data, with each round as a cluster.
    """
    series_counts = Counter(frozenset(series) for series in all_series)
    if len(series_counts) == 1:
        return len(all_series[0]) - 1
    # The weighted sum of each series' centring matrix, with a row and a column for each round.
    matrix: dict[tuple[int, int], float] = defaultdict(float)
    for rounds, series_count in series_counts.items():
        count = len(rounds)
        for row, column in itertools.product(rounds, repeat=2):
            identity = 1.0 if row == column else 0.0
            centring = identity - 1 / count
            matrix[row, column] += series_count * centring / (count * (count - 1))
    trace = sum(value for (row, column), value in matrix.items() if row == column)
    sum_of_squares = sum(value**2 for value in matrix.values())
    return trace**2 / sum_of_squares
