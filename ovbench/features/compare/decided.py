"""Tell whether a comparison that is being measured is decided, so that its rounds may end.

Each pair of cases has a "pooled" comparison over all prompts for each main metric, and one for each single
prompt. A comparison's verdict is faster, slower, same or inconclusive. `same` means that the difference is
surely smaller than the comparison's `margin`.
"""

from collections.abc import Iterable

from ovbench.analysis.analyse import analyse
from ovbench.analysis.comparison import Comparison, compare_one_by_one, compare_rows
from ovbench.analysis.gate import Gate
from ovbench.analysis.matching import matches_within
from ovbench.analysis.settled import with_rows_only
from ovbench.analysis.statistics import confidence_to_stop, widened_confidence
from ovbench.features.compare.gate import Criteria, gated_prompts, judge
from ovbench.features.compare.pairs import ComparedPair, compare_pair
from ovbench.schema.record import Stored

# A disturbance can be seen only in a prompt that has run twice.
_FEWEST_ROUNDS_OF_A_PROMPT = 2


def verdicts_stand(stored: Stored, criteria: Criteria) -> bool:
    """Tell whether the gate's outcome stands, or without a gate whether the pooled verdicts do.

    This takes a stricter confidence than is shown, because it is asked after every round, and each look is a
    chance to stop on noise.
    """
    limit = criteria.fail_slower
    # Only the gate needs the findings.
    analysed = analyse(stored) if limit else with_rows_only(stored)
    matches = matches_within(analysed, criteria.baseline)
    pairs = [compare_pair(match, len(matches), criteria.same_within) for match in matches]
    confidence = confidence_to_stop(widened_confidence(len(pairs)))
    if limit:
        decision = judge(Gate(limit, require_decided=False), pairs, analysed.findings, [], [])
        if decision.trials_failed or decision.output_broke:
            return True
        if any(_is_surely_too_slow(pair, confidence, limit) for pair in pairs):
            return True
        return all(_surely_passes(pair, confidence, limit) for pair in pairs)
    return all(_is_decided(pair, confidence) for pair in pairs)


def _is_surely_too_slow(pair: ComparedPair, confidence: float, limit: float) -> bool:
    """Tell whether a whole interval lies past the gate's limit, over all prompts or for a single one."""
    if not _has_repeated_each_prompt(pair):
        return False
    for pooled in pair.pooled:
        key = pooled.metric.key
        strict = [compare_rows(pooled.pairs, key, confidence)]
        for single in gated_prompts(pair, key):
            if single.loss > limit:
                strict += compare_one_by_one(single.pairs, pooled, confidence_to_stop(single.confidence))
        if any(_has_surely_lost(comparison, limit) for comparison in strict):
            return True
    return False


def _surely_passes(pair: ComparedPair, confidence: float, limit: float) -> bool:
    """Tell whether each pooled interval rules out a loss past the limit, and no prompt has measured one."""
    if not _has_repeated_each_prompt(pair):
        return False
    for pooled in pair.pooled:
        key = pooled.metric.key
        if not compare_rows(pooled.pairs, key, confidence).rules_out(limit):
            return False
        if any(single.loss > limit for single in gated_prompts(pair, key)):
            return False
    return True


def _is_decided(pair: ComparedPair, confidence: float) -> bool:
    """Tell whether one pair has all its pooled verdicts."""
    if not _has_repeated_each_prompt(pair):
        return False
    for pooled in pair.pooled:
        key = pooled.metric.key
        strict = compare_rows(pooled.pairs, key, confidence, pooled.margin)
        if strict.verdict == "inconclusive":
            return False
        by_prompt = [comparison for comparison in pair.by_prompt if comparison.metric.key == key]
        # A pooled `same` can hide a difference in a single prompt.
        if strict.verdict == "same" and _some_prompt_may_differ(by_prompt):
            return False
    return True


def _has_repeated_each_prompt(pair: ComparedPair) -> bool:
    return all(min(comparison.rounds) >= _FEWEST_ROUNDS_OF_A_PROMPT for comparison in pair.by_prompt)


def _has_surely_lost(comparison: Comparison, loss: float) -> bool:
    """Tell whether the whole confidence interval lies past this loss of speed."""
    if comparison.low is None or comparison.high is None:
        return False
    metric = comparison.metric
    return min(metric.loss(comparison.low), metric.loss(comparison.high)) > loss


def _some_prompt_may_differ(by_prompt: Iterable[Comparison]) -> bool:
    """Tell whether a prompt has measured further apart than the margin, and is still inconclusive."""
    for comparison in by_prompt:
        factor_apart = max(comparison.speed_up, 1 / comparison.speed_up)
        if factor_apart > 1 + comparison.margin and comparison.verdict == "inconclusive":
            return True
    return False
