"""Tell whether a comparison that is being measured is decided, so that its rounds may end.

Each pair of cases has a "pooled" comparison over all prompts for each main metric, and one for each single
prompt. A comparison's verdict is faster, slower, same or inconclusive. `same` means that the difference is
surely smaller than the comparison's `margin`.
"""

from collections.abc import Iterable

from ovbench.analysis.comparison import Comparison, compare_rows
from ovbench.analysis.matching import matches_within
from ovbench.analysis.settled import with_rows_only
from ovbench.analysis.statistics import confidence_to_stop, widened_confidence
from ovbench.features.compare.gate import Criteria
from ovbench.features.compare.pairs import ComparedPair, compare_pair
from ovbench.schema.record import Stored

# A disturbance can be seen only in a prompt that has run twice.
_FEWEST_ROUNDS_OF_A_PROMPT = 2


def verdicts_stand(stored: Stored, criteria: Criteria) -> bool:
    """Tell whether the pooled verdicts and the gate hold at a stricter confidence than is shown.

    It is stricter because this is asked after every round, and each look is a chance to stop on noise.
    """
    matches = matches_within(with_rows_only(stored), criteria.baseline)
    pairs = [compare_pair(match, len(matches), criteria.same_within) for match in matches]
    confidence = confidence_to_stop(widened_confidence(len(pairs)))
    return all(_is_decided(pair, confidence, criteria.fail_slower) for pair in pairs)


def _is_decided(pair: ComparedPair, confidence: float, gate_limit: float | None) -> bool:
    """Tell whether one pair needs no more rounds. `gate_limit` is --fail-slower as a share, if given."""
    if any(min(comparison.rounds) < _FEWEST_ROUNDS_OF_A_PROMPT for comparison in pair.by_prompt):
        return False
    for pooled in pair.pooled:
        key = pooled.metric.key
        strict = compare_rows(pooled.pairs, key, confidence, pooled.margin)
        if strict.verdict == "inconclusive":
            return False
        if gate_limit and not _interval_excludes(strict, gate_limit):
            return False
        by_prompt = [comparison for comparison in pair.by_prompt if comparison.metric.key == key]
        # A pooled `same` can hide a difference in a single prompt.
        if strict.verdict == "same" and _some_prompt_may_differ(by_prompt):
            return False
    return True


def _interval_excludes(comparison: Comparison, loss: float) -> bool:
    """Tell whether the confidence interval lies wholly on one side of this loss of speed."""
    assert comparison.low is not None
    assert comparison.high is not None
    metric = comparison.metric
    least_loss = min(metric.loss(comparison.low), metric.loss(comparison.high))
    return comparison.rules_out(loss) or least_loss > loss


def _some_prompt_may_differ(by_prompt: Iterable[Comparison]) -> bool:
    """Tell whether a prompt has measured further apart than the margin, and is still inconclusive."""
    for comparison in by_prompt:
        factor_apart = max(comparison.speed_up, 1 / comparison.speed_up)
        if factor_apart > 1 + comparison.margin and comparison.verdict == "inconclusive":
            return True
    return False
