"""Whether a default run has measured enough."""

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
from ovbench.analysis.statistics import confidence_to_stop, half_width, widened_confidence
from ovbench.schema.model import Kind
from ovbench.schema.record import Stored

# A trial has one first token and many steps, so TTFT is known less well.
_FURTHER_MARGIN = 0.08


def with_rows_only(stored: Stored) -> Analysed:
    """Analyse a run that is under way, without the findings."""
    return Analysed(stored.record, stored.trials, build_rows(stored), [], case_names(stored.record.cases))


def is_settled(stored: Stored) -> bool:
    """Tell whether all figures and speed-ups are precise, and each case has a verdict against the next."""
    analysed = with_rows_only(stored)
    if not all(map(_is_precise, analysed.rows)):
        return False
    summaries = summarize_cases(analysed)
    for summary in summaries:
        for key, gain in summary.comparisons.items():
            if gain.reach is None or gain.reach > _widest_reach(summary.kind, key):
                return False
    neighbours = _compare_neighbours(summaries, stored.record.kind, is_a_look=True)
    return all(comparison.verdict != "inconclusive" for comparison in neighbours)


def would_settle_ranking(stored: Stored, rounds: int) -> bool:
    """Tell whether the ranking is open, and this many rounds like the past ones would settle it."""
    summaries = summarize_cases(with_rows_only(stored))
    neighbours = _compare_neighbours(summaries, stored.record.kind, is_a_look=False)
    still_open = [comparison for comparison in neighbours if comparison.verdict == "inconclusive"]
    return bool(still_open) and all(_after(rounds, pair).verdict != "inconclusive" for pair in still_open)


def _is_precise(row: SpeedRow) -> bool:
    for key in headlines(row.model_kind):
        if not row[key]:
            continue
        reach = row.reach(key, confidence_to_stop())
        if reach is None or reach > _widest_reach(row.model_kind, key):
            return False
    return True


def _widest_reach(kind: Kind, key: str) -> float:
    return math.log1p(MARGIN if key == main_key(kind) else _FURTHER_MARGIN)


def _compare_neighbours(summaries: Sequence[CaseSummary], kind: Kind, *, is_a_look: bool) -> list[Comparison]:
    key = main_key(kind)
    ranking = ranked_by([summary for summary in summaries if summary.ranked], key)
    if len(ranking) < 2:
        return []
    confidence = widened_confidence(len(ranking) - 1)
    if is_a_look:
        confidence = confidence_to_stop(confidence)
    comparisons = [compare_summaries(*pair, key, confidence) for pair in itertools.pairwise(ranking)]
    return [comparison for comparison in comparisons if comparison]


def _after(rounds: int, comparison: Comparison) -> Comparison:
    if comparison.reach is None:
        return comparison
    spread = comparison.reach / half_width(1, min(comparison.rounds), comparison.confidence)
    return replace(comparison, reach=half_width(spread, rounds, comparison.confidence))
