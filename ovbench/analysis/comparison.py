"""Compare a figure of case B with that of case A. Every ratio, speed-up and verdict comes from here.

A round is one pass of a run, in which each case gets a fresh process. For the confidence interval, each round
is one sample. A `Series` holds the logarithm of a row's figure by round. statistics.py has the formulas.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from ovbench.analysis.catalogue import speed_metrics
from ovbench.analysis.metrics import Metric
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.statistics import (
    CONFIDENCE,
    Series,
    borrowed_half_widths,
    difference_half_width,
    typical,
)

MARGIN = 0.05
"""A relative difference that is surely smaller than this gets the verdict `same`."""
Verdict = Literal["faster", "slower", "same", "inconclusive"]
Pair = tuple[SpeedRow, SpeedRow]
"""A row of A, and the row of B that did the same work."""


@dataclass(frozen=True)
class Comparison:
    """One figure on both sides, with the confidence interval of their ratio."""

    metric: Metric
    a: float
    b: float
    half_width: float | None
    """The half-width of the interval for the logarithm of the ratio. None if too few rounds gave figures."""
    confidence: float = CONFIDENCE
    paired: bool = False
    """Whether both sides ran in the same rounds, so that the paired test was used."""
    rounds: tuple[int, int] = (0, 0)
    """The number of rounds of A and of B."""
    margin: float = MARGIN
    pairs: Sequence[Pair] = ()
    """The rows that were compared. A comparison of two stretches of a history has none."""

    @property
    def ratio(self) -> float:
        """B's figure divided by A's. `low` and `high` are the ends of its interval."""
        return self.b / self.a

    @property
    def low(self) -> float | None:
        return self._interval_end(self.ratio, -1)

    @property
    def high(self) -> float | None:
        return self._interval_end(self.ratio, +1)

    @property
    def speed_up(self) -> float:
        """How many times as fast B is. Above 1 is better, also for a time."""
        if self.metric.better == "higher":
            return self.ratio
        return self.a / self.b

    @property
    def speed_up_low(self) -> float | None:
        return self._interval_end(self.speed_up, -1)

    @property
    def speed_up_high(self) -> float | None:
        return self._interval_end(self.speed_up, +1)

    @property
    def loss(self) -> float:
        """The share of speed that B lost, or of waiting that it added."""
        return self.metric.loss(self.ratio)

    @property
    def is_surely_worse(self) -> bool:
        """Whether the whole interval says that B is slower."""
        return self.speed_up_high is not None and self.speed_up_high < 1

    def rules_out(self, loss: float) -> bool:
        """Tell whether the interval shows that B has lost no more than this share."""
        if self.low is None or self.high is None:
            return False
        return max(self.metric.loss(self.low), self.metric.loss(self.high)) <= loss

    @property
    def verdict(self) -> Verdict:
        """The verdict on B. An interval that lies within the margin is `same`, even if it excludes 1."""
        low = self.speed_up_low
        high = self.speed_up_high
        if low is None or high is None:
            return "inconclusive"
        if 1 / (1 + self.margin) <= low and high <= 1 + self.margin:
            return "same"
        if low > 1:
            return "faster"
        if high < 1:
            return "slower"
        return "inconclusive"

    @property
    def confidence_in_words(self) -> str:
        return f"{100 * self.confidence:.5g}%"

    @property
    def interval_in_words(self) -> str:
        """The interval of the speed-up, as in "95% interval 1.10 to 1.25"."""
        if self.half_width is None:
            return "no interval"
        return f"{self.confidence_in_words} interval {self.speed_up_low:.2f} to {self.speed_up_high:.2f}"

    def _interval_end(self, centre: float, sign: int) -> float | None:
        if self.half_width is None:
            return None
        return centre * math.exp(sign * self.half_width)


def compare_rows(
    pairs: Sequence[Pair], key: str, confidence: float = CONFIDENCE, margin: float = MARGIN
) -> Comparison:
    """Compare a figure that all these rows have. The ratio is that of the rows' own figures.

    Several pairs are pooled by their geometric mean. For the interval, each round is one sample.
    """
    a_rows = [a for a, _ in pairs]
    b_rows = [b for _, b in pairs]
    a_series = [_logs_by_round(row, key) for row in a_rows]
    b_series = [_logs_by_round(row, key) for row in b_rows]
    first_a, first_b = pairs[0]
    paired = ran_side_by_side(first_a, first_b)
    if not first_a.record.schedule.sets_aside and not first_b.record.schedule.sets_aside:
        # Where disturbed trials are not left out, as in old formats, a row lacks a round only by a failure.
        # Only the rounds that all rows have count then, so that old results keep their intervals.
        a_series = _only_complete_rounds(a_series)
        b_series = _only_complete_rounds(b_series)
        paired = paired and a_series[0].keys() == b_series[0].keys()
    half_width = difference_half_width(a_series, b_series, confidence, paired=paired)
    return Comparison(
        metric=speed_metrics(first_a.model_kind)[key],
        a=typical([row[key] for row in a_rows]),
        b=typical([row[key] for row in b_rows]),
        half_width=_widened_for_short_trials(half_width, pairs, key, confidence),
        confidence=confidence,
        paired=paired,
        rounds=(_count_rounds(a_series), _count_rounds(b_series)),
        margin=margin,
        pairs=pairs,
    )


def compare_one_by_one(pairs: Sequence[Pair], whole: Comparison, confidence: float) -> list[Comparison]:
    """Compare each pair of rows by itself, on the figure of the pooled comparison `whole`.

    Where the sides ran in the same rounds, a pair that was in only some of them borrows the variance of all
    pooled pairs for its interval.
    """
    key = whole.metric.key
    singles = [compare_rows([pair], key, confidence, whole.margin) for pair in pairs]
    if not whole.paired:
        return singles
    series_pairs = [(_logs_by_round(a, key), _logs_by_round(b, key)) for a, b in whole.pairs]
    half_widths = borrowed_half_widths(series_pairs, confidence)
    half_widths_by_pair = dict(zip(whole.pairs, half_widths, strict=True))
    for index, pair in enumerate(pairs):
        missed_rounds = max(singles[index].rounds) < max(whole.rounds)
        if missed_rounds and pair in half_widths_by_pair:
            half_width = _widened_for_short_trials(half_widths_by_pair[pair], [pair], key, confidence)
            singles[index] = replace(singles[index], half_width=half_width)
    return singles


def ran_side_by_side(a: SpeedRow, b: SpeedRow) -> bool:
    """Tell whether two rows' rounds were interleaved, as only those of one of our runs on one host can be."""
    is_same_run = a.record is b.record and a.host == b.host
    return is_same_run and a.record.schedule.interleaved and not a.is_imported


def _widened_for_short_trials(
    half_width: float | None, pairs: Sequence[Pair], key: str, confidence: float
) -> float | None:
    """Add to `half_width` the uncertainty of extrapolating the trials that generated only a few tokens.

    All rounds share that error, so their spread does not show it.
    """
    if half_width is None:
        return None
    rows = chain.from_iterable(pairs)
    # The pooled ratio is a mean over the pairs, so each row's error counts for 1 / len(pairs).
    row_half_widths = [row.half_width_from_short_trials(key, confidence) / len(pairs) for row in rows]
    return math.hypot(half_width, *row_half_widths)


def _logs_by_round(row: SpeedRow, key: str) -> Series:
    """Return the logarithm of the row's figure in each round."""
    # A round has several processes only where a worker was replaced.
    process_logs = defaultdict(list)
    for process in row.by_process(key):
        process_logs[process.round].append(math.log(process.figure))
    return {round_number: statistics.fmean(logs) for round_number, logs in process_logs.items()}


def _only_complete_rounds(all_series: Sequence[Series]) -> list[Series]:
    """Cut each series down to the rounds that all of them have."""
    complete = sorted(set(all_series[0]).intersection(*all_series))
    cut: list[Series] = []
    for series in all_series:
        cut.append({round_number: series[round_number] for round_number in complete})
    return cut


def _count_rounds(all_series: Sequence[Series]) -> int:
    """Count the rounds that any of the series has."""
    return len(set(chain.from_iterable(all_series)))
