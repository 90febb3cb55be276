"""Intervals and ratios. A process is one sample. Noise scales with the time, so all is done on logarithms."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from ovbench.analysis.metrics import headlines, metric_of

if TYPE_CHECKING:
    from ovbench.analysis.rows import SpeedRow


CONFIDENCE = 0.95
MARGIN = 0.05
"""A difference that is surely smaller than this is `same`."""
MOST_ROUNDS = 10_000
_WIDEST_LOG = 50.0
Verdict = Literal["faster", "slower", "same", "inconclusive"]
Logs = dict[int, dict[int, float]]
"""The logarithm of a figure, by round and repeat."""


def values_by_process(row: SpeedRow, key: str) -> list[list[float]]:
    grouped: dict[str, list[float]] = defaultdict(list)
    for reading in row.readings:
        if value := reading.figures[key]:
            grouped[reading.trial.process_id].append(value)
    return list(grouped.values())


def log_median(values: Sequence[float]) -> float:
    return statistics.median(map(math.log, values))


def deviation(values: Sequence[float]) -> float:
    """statistics.stdev works in fractions, which takes seconds over a large sweep."""
    return math.dist(values, [statistics.fmean(values)] * len(values)) / math.sqrt(len(values) - 1)


def typical(by_process: Sequence[Sequence[float]]) -> float:
    """The geometric mean of the processes' medians. A rate's is then exactly the inverse of its time's."""
    middles = [math.sqrt(statistics.median_low(own) * statistics.median_high(own)) for own in by_process]
    if len(set(middles)) == 1 or not all(middles):
        # Too short for the clock, or the same throughout.
        return statistics.median(middles)
    return statistics.geometric_mean(middles)


def interval(by_process: Sequence[Sequence[float]]) -> tuple[float | None, float | None]:
    """Student's, over the processes' medians. Of one process, the range of its trials.

    Those share its memory layout and its moment, so an interval over them would be too narrow.
    """
    if len(by_process) < 2:
        trials = [value for own in by_process for value in own]
        return (min(trials), max(trials)) if len(trials) > 1 else (None, None)
    centre = typical(by_process)
    factor = math.exp(_half_width(deviation(list(map(log_median, by_process))), len(by_process)))
    return centre / factor, centre * factor


def rounds_for_precision(rows: Sequence[SpeedRow], precision: float) -> int:
    """By the pilot's spread: when a typical row of the noisiest case will be within `precision`."""
    variances: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row in rows:
        for key in headlines(row.kind):
            if len(by_process := values_by_process(row, key)) > 1:
                variances[row.case_id, key].append(statistics.variance(map(log_median, by_process)))
    spread = math.sqrt(max(map(statistics.fmean, variances.values()), default=0))
    enough = (count for count in range(2, MOST_ROUNDS) if _half_width(spread, count) <= math.log1p(precision))
    return next(enough, MOST_ROUNDS)


def relative_reach(row: SpeedRow, key: str) -> float | None:
    """From the row's figure to the farther end of its interval, as a share of the figure."""
    low, high = row[f"{key}_low"], row[f"{key}_high"]
    return max(high / row[key] - 1, 1 - low / row[key]) if low and high else None


def widened_confidence(comparisons: int) -> float:
    """Bonferroni: the more comparisons, the wider each interval, so that chance alone finds no more."""
    return 1 - (1 - CONFIDENCE) / comparisons


def student_reach(standard_error: float, freedom: float, confidence: float = CONFIDENCE) -> float:
    # scipy.stats.t gives the same quantile, but takes half a second longer to import on every run.
    from scipy.special import stdtrit

    return min(float(stdtrit(freedom, (1 + confidence) / 2)) * standard_error, _WIDEST_LOG)


def _half_width(spread: float, count: int) -> float:
    return student_reach(spread / math.sqrt(count), count - 1)


@dataclass(frozen=True)
class Ratio:
    a: float
    b: float
    low: float | None
    high: float | None
    paired: bool
    rounds: tuple[int, int]

    @property
    def value(self) -> float:
        return self.b / self.a


@dataclass(frozen=True)
class SpeedUp:
    """Above 1 is better, also for a time."""

    times: float
    low: float | None
    high: float | None
    verdict: Verdict
    paired: bool


def ratio_of(
    pairs: Sequence[tuple[SpeedRow, SpeedRow]], key: str, confidence: float, *, paired: bool, alternated: bool
) -> Ratio:
    """B over A, as the geometric mean over the pairs of rows."""
    logs = [(_logs(a, key), _logs(b, key)) for a, b in pairs]
    for is_paired in (True, False) if paired else (False,):
        used = (
            [(_middle_pairs if alternated else _shared_rounds)(a, b) for a, b in logs] if is_paired else logs
        )
        a_logs, b_logs = _per_round([a for a, _ in used]), _per_round([b for _, b in used])
        if a_logs and b_logs:
            return ratio_from_logs(a_logs, b_logs, confidence, paired=is_paired)
    # No round holds every prompt, so there is only a point estimate.
    a, b = (statistics.geometric_mean(pair[side][key] for pair in pairs) for side in (0, 1))
    return Ratio(a, b, None, None, False, (len(a_logs), len(b_logs)))


def ratio_of_figures(
    pairs: Sequence[tuple[SpeedRow, SpeedRow]], key: str, confidence: float, *, paired: bool, alternated: bool
) -> Ratio:
    """The ratio of the rows' own figures. Its interval is that of the rounds, stretched to hold it."""
    ratio = ratio_of(pairs, key, confidence, paired=paired, alternated=alternated)
    a, b = (typical([[pair[side][key]] for pair in pairs]) for side in (0, 1))
    low, high = ratio.low and min(ratio.low, b / a), ratio.high and max(ratio.high, b / a)
    return replace(ratio, a=a, b=b, low=low, high=high)


def ratio_from_logs(
    a_logs: Sequence[float], b_logs: Sequence[float], confidence: float, *, paired: bool
) -> Ratio:
    """By Student's paired test, or by Welch's for independent rounds."""
    a, b = statistics.fmean(a_logs), statistics.fmean(b_logs)
    low = high = None
    if min(len(a_logs), len(b_logs)) > 1:
        reach = student_reach(*(_paired_error if paired else _welch_error)(a_logs, b_logs), confidence)
        low, high = math.exp(b - a - reach), math.exp(b - a + reach)
    return Ratio(math.exp(a), math.exp(b), low, high, paired, (len(a_logs), len(b_logs)))


def verdict_on(ratio: Ratio, key: str, margin: float) -> Verdict:
    if ratio.low is None or ratio.high is None:
        return "inconclusive"
    if 1 / (1 + margin) <= ratio.low and ratio.high <= 1 + margin:
        return "same"
    if ratio.low <= 1 <= ratio.high:
        return "inconclusive"
    return "faster" if (ratio.value > 1) == (metric_of(key).better == "higher") else "slower"


def speed_up_of(ratio: Ratio, key: str) -> SpeedUp:
    verdict = verdict_on(ratio, key, MARGIN)
    gain = ratio if metric_of(key).better == "higher" else _inverted(ratio)
    return SpeedUp(gain.value, gain.low, gain.high, verdict, ratio.paired)


def _inverted(ratio: Ratio) -> Ratio:
    return replace(
        ratio, a=ratio.b, b=ratio.a, low=ratio.high and 1 / ratio.high, high=ratio.low and 1 / ratio.low
    )


def _paired_error(a: Sequence[float], b: Sequence[float]) -> tuple[float, float]:
    """The standard error of the difference, and its degrees of freedom."""
    differences = [y - x for x, y in zip(a, b, strict=True)]
    return statistics.stdev(differences) / math.sqrt(len(a)), len(a) - 1


def _welch_error(a: Sequence[float], b: Sequence[float]) -> tuple[float, float]:
    of_a, of_b = (statistics.variance(side) / len(side) for side in (a, b))
    weight = of_a**2 / (len(a) - 1) + of_b**2 / (len(b) - 1)
    # Without any spread, the interval is the estimate itself.
    return math.sqrt(of_a + of_b), (of_a + of_b) ** 2 / weight if weight else 1


def _logs(row: SpeedRow, key: str) -> Logs:
    logs: Logs = defaultdict(dict)
    for reading in row.readings:
        if value := reading.figures[key]:
            logs[reading.trial.round][reading.trial.repeat] = math.log(value)
    return dict(logs)


def _shared_rounds(a: Logs, b: Logs) -> tuple[Logs, Logs]:
    both = a.keys() & b.keys()
    return {number: a[number] for number in both}, {number: b[number] for number in both}


def _middle_pairs(a: Logs, b: Logs) -> tuple[Logs, Logs]:
    """Of each round, the repeats with the median ratio. Trials that took turns met the same machine."""
    kept: tuple[Logs, Logs] = ({}, {})
    for number in a.keys() & b.keys():
        ranked = sorted(
            (b[number][repeat] - a[number][repeat], repeat) for repeat in a[number].keys() & b[number].keys()
        )
        for _, repeat in ranked[(len(ranked) - 1) // 2 : len(ranked) // 2 + 1]:
            for side, logs in zip(kept, (a, b), strict=True):
                side.setdefault(number, {})[repeat] = logs[number][repeat]
    return kept


def _per_round(by_row: Sequence[Logs]) -> list[float]:
    """One value for each round that has every row: the mean of the rows' medians."""
    complete = set.intersection(*(set(logs) for logs in by_row))
    return [
        statistics.fmean(statistics.median(logs[number].values()) for logs in by_row)
        for number in sorted(complete)
    ]
