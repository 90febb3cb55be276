"""How B's figure stands to A's. Every ratio, speed-up and verdict that ovbench shows comes from here."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ovbench.analysis.catalogue import speed_metrics
from ovbench.analysis.metrics import Metric
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.statistics import CONFIDENCE, Series, borrowed_reaches, difference_reach, typical

MARGIN = 0.05
"""A difference that is surely smaller than this is `same`."""
Verdict = Literal["faster", "slower", "same", "inconclusive"]
Pair = tuple[SpeedRow, SpeedRow]
"""A row of A, and the row of B that did the same work."""


@dataclass(frozen=True)
class Comparison:
    metric: Metric
    a: float
    b: float
    reach: float | None
    """From the logarithm of the ratio to either end of its interval. A single round has none."""
    confidence: float = CONFIDENCE
    paired: bool = False
    rounds: tuple[int, int] = (0, 0)
    margin: float = MARGIN
    pairs: Sequence[Pair] = ()
    """The rows that it is of. A comparison of two stretches of a history has none."""

    @property
    def ratio(self) -> float:
        """B over A."""
        return self.b / self.a

    @property
    def low(self) -> float | None:
        return self._end(self.ratio, -1)

    @property
    def high(self) -> float | None:
        return self._end(self.ratio, 1)

    @property
    def speed_up(self) -> float:
        """How many times as fast B is. Above 1 is better, also for a time."""
        return self.ratio if self.metric.better == "higher" else self.a / self.b

    @property
    def speed_up_low(self) -> float | None:
        return self._end(self.speed_up, -1)

    @property
    def speed_up_high(self) -> float | None:
        return self._end(self.speed_up, 1)

    @property
    def loss(self) -> float:
        """The share of speed that B lost, or of waiting that it added."""
        return self.metric.loss(self.ratio)

    @property
    def is_surely_worse(self) -> bool:
        return self.speed_up_high is not None and self.speed_up_high < 1

    def rules_out(self, loss: float) -> bool:
        """Tell whether the whole interval stays within this loss."""
        if self.low is None or self.high is None:
            return False
        return max(self.metric.loss(self.low), self.metric.loss(self.high)) <= loss

    @property
    def verdict(self) -> Verdict:
        low, high = self.speed_up_low, self.speed_up_high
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
        """The interval of the speed-up, with its true confidence."""
        if self.reach is None:
            return "no interval"
        return f"{self.confidence_in_words} interval {self.speed_up_low:.2f} to {self.speed_up_high:.2f}"

    def _end(self, centre: float, side: int) -> float | None:
        return None if self.reach is None else centre * math.exp(side * self.reach)


def compare_rows(
    pairs: Sequence[Pair], key: str, confidence: float = CONFIDENCE, margin: float = MARGIN
) -> Comparison:
    """Compare a figure that all these rows have. The ratio is that of the rows' own figures.

    Several pairs are pooled by their geometric mean. For the interval, each round is one sample.
    """
    a_rows = [a for a, _ in pairs]
    b_rows = [b for _, b in pairs]
    a_series = [_by_round(row, key) for row in a_rows]
    b_series = [_by_round(row, key) for row in b_rows]
    paired = ran_side_by_side(*pairs[0])
    if not any(row.record.schedule.sets_aside for row in pairs[0]):
        # Such a result lacks a round only by a failure, and its intervals have always rested on whole rounds.
        a_series, b_series = _in_whole_rounds(a_series), _in_whole_rounds(b_series)
        paired = paired and a_series[0].keys() == b_series[0].keys()
    reach = difference_reach(a_series, b_series, confidence, paired=paired)
    return Comparison(
        metric=speed_metrics(a_rows[0].model_kind)[key],
        a=typical([row[key] for row in a_rows]),
        b=typical([row[key] for row in b_rows]),
        reach=_with_completing(reach, pairs, key, confidence),
        confidence=confidence,
        paired=paired,
        rounds=(_count_rounds(a_series), _count_rounds(b_series)),
        margin=margin,
        pairs=pairs,
    )


def compare_one_by_one(pairs: Sequence[Pair], whole: Comparison, confidence: float) -> list[Comparison]:
    """Compare each pair of rows. Where one was in only some rounds, the others help with its interval."""
    key = whole.metric.key
    singles = [compare_rows([pair], key, confidence, whole.margin) for pair in pairs]
    if not whole.paired:
        return singles
    series = [(_by_round(a, key), _by_round(b, key)) for a, b in whole.pairs]
    borrowed = dict(zip(whole.pairs, borrowed_reaches(series, confidence), strict=True))
    for place, (pair, single) in enumerate(zip(pairs, singles, strict=True)):
        if pair in borrowed and max(single.rounds) < max(whole.rounds):
            reach = _with_completing(borrowed[pair], [pair], key, confidence)
            singles[place] = replace(single, reach=reach)
    return singles


def ran_side_by_side(a: SpeedRow, b: SpeedRow) -> bool:
    """Tell whether their rounds were interleaved, as only those of one of our runs on one host can be."""
    return a.record is b.record and a.host == b.host and a.record.schedule.interleaved and not a.is_imported


def _with_completing(reach: float | None, pairs: Sequence[Pair], key: str, confidence: float) -> float | None:
    """Add the doubt from completing short trials. All rounds share it, so their spread does not show it."""
    if reach is None:
        return None
    of_rows = [row.reach_of_completing(key, confidence) / len(pairs) for pair in pairs for row in pair]
    return math.hypot(reach, *of_rows)


def _by_round(row: SpeedRow, key: str) -> Series:
    """A round has several processes only where a worker was replaced."""
    logs = defaultdict(list)
    for process in row.by_process(key):
        logs[process.round].append(math.log(process.figure))
    return {number: statistics.fmean(of_round) for number, of_round in logs.items()}


def _in_whole_rounds(rows: Sequence[Series]) -> list[Series]:
    whole = sorted(set.intersection(*map(set, rows)))
    return [{number: series[number] for number in whole} for series in rows]


def _count_rounds(rows: Sequence[Series]) -> int:
    return len({number for series in rows for number in series})
