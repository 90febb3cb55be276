"""Tell whether a run that chooses its own number of rounds has measured enough, or should go on.

A run is "settled" once its headline figures, such as decode speed and TTFT, are precise and the ranking of
its cases is clear. The half-width of a confidence interval is always a logarithm here.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary, compare_summaries, ranked_by, summarize_cases
from ovbench.analysis.catalogue import headlines, main_key
from ovbench.analysis.comparison import MARGIN, Comparison
from ovbench.analysis.names import case_names
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.speed_rows import build_rows
from ovbench.analysis.statistics import confidence_to_stop, half_width_of_mean, widened_confidence
from ovbench.schema.model import Kind
from ovbench.schema.record import Stored

# The precision asked of all headline figures but the main one. A trial has one first token and many steps,
# so TTFT is known less well than decode speed.
_SECONDARY_MARGIN = 0.08


def with_rows_only(stored: Stored) -> Analysed:
    """Analyse a run that is under way as far as its rows of speed, without the findings."""
    return Analysed(
        record=stored.record,
        trials=stored.trials,
        rows=build_rows(stored),
        findings=[],
        case_names=case_names(stored.record.cases),
    )


def is_settled(stored: Stored) -> bool:
    """Tell whether all figures and speed-ups are precise, and each case has a verdict against the next."""
    analysed = with_rows_only(stored)
    if not all(_is_precise(row) for row in analysed.rows):
        return False
    summaries = summarize_cases(analysed)
    for summary in summaries:
        for key, comparison in summary.comparisons.items():
            if not _is_narrow_enough(comparison.half_width, summary.kind, key):
                return False
    neighbours = _compare_neighbours(summaries, stored.record.kind, to_stop_early=True)
    return all(comparison.verdict != "inconclusive" for comparison in neighbours)


def would_settle_ranking(stored: Stored, rounds: int) -> bool:
    """Tell whether some neighbours in the ranking lack a verdict, and all would have one after `rounds`.

    `rounds` includes those that have run. Further rounds are assumed to show the same ratio and spread.
    """
    summaries = summarize_cases(with_rows_only(stored))
    neighbours = _compare_neighbours(summaries, stored.record.kind, to_stop_early=False)
    still_open = [comparison for comparison in neighbours if comparison.verdict == "inconclusive"]
    if not still_open:
        return False
    return all(_projected(comparison, rounds).verdict != "inconclusive" for comparison in still_open)


def _is_precise(row: SpeedRow) -> bool:
    """Tell whether each headline figure that the row has is known well enough to stop measuring."""
    for key in headlines(row.model_kind):
        if not row[key]:
            continue
        half_width = row.half_width(key, confidence_to_stop())
        if not _is_narrow_enough(half_width, row.model_kind, key):
            return False
    return True


def _is_narrow_enough(half_width: float | None, kind: Kind, key: str) -> bool:
    margin = MARGIN if key == main_key(kind) else _SECONDARY_MARGIN
    return half_width is not None and half_width <= math.log1p(margin)


def _compare_neighbours(
    summaries: Sequence[CaseSummary], kind: Kind, *, to_stop_early: bool
) -> list[Comparison]:
    """Rank the cases by their main figure, and compare each with the next.

    `to_stop_early` asks for the stricter confidence of a check that is repeated after every round.
    """
    key = main_key(kind)
    comparable = [summary for summary in summaries if summary.ranked]
    ranking = ranked_by(comparable, key)
    if len(ranking) < 2:
        return []
    confidence = widened_confidence(len(ranking) - 1)
    if to_stop_early:
        confidence = confidence_to_stop(confidence)
    comparisons = []
    for better, worse in itertools.pairwise(ranking):
        if comparison := compare_summaries(better, worse, key, confidence):
            comparisons.append(comparison)
    return comparisons


def _projected(comparison: Comparison, rounds: int) -> Comparison:
    """Return the comparison as it would be after this many rounds in all, with the same ratio and spread."""
    if comparison.half_width is None:
        return comparison
    # The half-width is proportional to the standard deviation, so a division recovers the deviation.
    half_width_per_deviation = half_width_of_mean(1, min(comparison.rounds), comparison.confidence)
    spread = comparison.half_width / half_width_per_deviation
    return replace(comparison, half_width=half_width_of_mean(spread, rounds, comparison.confidence))
