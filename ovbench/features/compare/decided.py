"""Whether a comparison that is being measured may end."""

from collections.abc import Iterable

from ovbench.analysis.comparison import Comparison, compare_rows
from ovbench.analysis.matching import matches_within
from ovbench.analysis.settled import with_rows_only
from ovbench.analysis.statistics import confidence_to_stop, widened_confidence
from ovbench.features.compare.gate import Criteria
from ovbench.features.compare.pairs import ComparedPair, compare_pair
from ovbench.schema.record import Stored


def verdicts_stand(stored: Stored, criteria: Criteria) -> bool:
    """Tell whether the pooled verdicts and the gate hold at a stricter confidence than is shown."""
    matches = matches_within(with_rows_only(stored), criteria.baseline)
    pairs = [compare_pair(match, len(matches), criteria.same_within) for match in matches]
    confidence = confidence_to_stop(widened_confidence(len(pairs)))
    return all(_stands(pair, confidence, criteria.fail_slower) for pair in pairs)


def _stands(pair: ComparedPair, confidence: float, limit: float | None) -> bool:
    # A disturbance can be seen only in a prompt that has run twice.
    if any(min(single.rounds) < 2 for single in pair.by_prompt):
        return False
    for whole in pair.pooled:
        strict = compare_rows(whole.pairs, whole.metric.key, confidence, whole.margin)
        if strict.verdict == "inconclusive" or (limit and not _is_on_one_side(strict, limit)):
            return False
        of_prompts = [single for single in pair.by_prompt if single.metric.key == whole.metric.key]
        if strict.verdict == "same" and _may_hide_a_difference(of_prompts):
            return False
    return True


def _is_on_one_side(comparison: Comparison, limit: float) -> bool:
    assert comparison.low is not None
    assert comparison.high is not None
    least_loss = min(comparison.metric.loss(comparison.low), comparison.metric.loss(comparison.high))
    return comparison.rules_out(limit) or least_loss > limit


def _may_hide_a_difference(of_prompts: Iterable[Comparison]) -> bool:
    """One prompt may differ while all together are the same."""
    for single in of_prompts:
        is_past_the_margin = max(single.speed_up, 1 / single.speed_up) > 1 + single.margin
        if is_past_the_margin and single.verdict == "inconclusive":
            return True
    return False
