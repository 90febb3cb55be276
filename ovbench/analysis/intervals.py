"""How sure a row's figure is. Timing noise scales with the time, so all is done on logarithms."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ovbench.analysis.rows import Row

CONFIDENCE = 0.95
PRECISION_KEYS = ("decode_tok_s", "ttft_ms")
MOST_ROUNDS = 10_000
_WIDEST_LOG = 50.0


def values_by_process(row: "Row", key: str) -> list[list[float]]:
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


def interval(
    by_process: Sequence[Sequence[float]], estimate: float | None
) -> tuple[float | None, float | None]:
    """Student's interval over the processes' medians; for one process, over its trials, which says less.

    Trials in one process share its memory layout and its moment, so they agree better than processes do.
    """
    logs = (
        [math.log(value) for value in by_process[0]]
        if len(by_process) == 1
        else list(map(log_median, by_process))
    )
    if len(logs) < 2 or estimate is None:
        return None, None
    centre, reach = statistics.fmean(logs), _half_width(deviation(logs), len(logs))
    return min(math.exp(centre - reach), estimate), max(math.exp(centre + reach), estimate)


def rounds_for_precision(rows: Sequence["Row"], precision: float) -> int:
    """By the pilot's spread: when a typical row of the noisiest case will be within `precision`."""
    variances: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row in rows:
        for key in PRECISION_KEYS:
            if len(by_process := values_by_process(row, key)) > 1:
                variances[row.case_id, key].append(statistics.variance(map(log_median, by_process)))
    spread = math.sqrt(max(map(statistics.fmean, variances.values()), default=0))
    enough = (count for count in range(2, MOST_ROUNDS) if _half_width(spread, count) <= math.log1p(precision))
    return next(enough, MOST_ROUNDS)


def relative_reach(row: "Row", key: str) -> float | None:
    """From the row's figure to the farther end of its interval, as a share of the figure."""
    low, high = row[f"{key}_low"], row[f"{key}_high"]
    return max(high / row[key] - 1, 1 - low / row[key]) if low and high else None


def student_reach(standard_error: float, freedom: float, confidence: float = CONFIDENCE) -> float:
    # scipy.stats.t gives the same quantile, but takes half a second longer to import on every run.
    from scipy.special import stdtrit

    return min(float(stdtrit(freedom, (1 + confidence) / 2)) * standard_error, _WIDEST_LOG)


def _half_width(spread: float, count: int) -> float:
    return student_reach(spread / math.sqrt(count), count - 1)
