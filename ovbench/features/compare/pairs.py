"""Compare one pair of cases, and find what differed between the two.

A `Match` is a case of side A with its partner in side B. Its `row_pairs` hold the rows (a, b) that did the
same work. A headline is one of the main metrics by which cases are compared, such as TTFT or decode speed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.analysis.catalogue import headlines
from ovbench.analysis.comparison import Comparison, Pair, compare_one_by_one, compare_rows
from ovbench.analysis.differences import MACHINE_FACTS, Differences, case_facts, differing_facts
from ovbench.analysis.matching import Match
from ovbench.analysis.row_names import condition_marks
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.same_work import in_fair_modes
from ovbench.analysis.statistics import widened_confidence

# If a run stops once it looks decided, its intervals miss the true ratio more often. So they are widened as
# if there were this many times as many verdicts. benchmarks/simulated.py measures the error rates.
_EARLY_STOPPING_FACTOR = 2


@dataclass(frozen=True)
class ComparedPair:
    """A pair of cases with its comparisons."""

    match: Match
    pooled: list[Comparison]
    """One comparison for each headline, over all the prompts."""
    by_prompt: list[Comparison]
    """One comparison for each headline and pair of rows."""
    differences: Differences
    """The settings, versions and other facts in which the two cases differ."""
    outputs: list[Pair]
    """The pairs of rows that both have an output to compare."""

    @property
    def comparisons(self) -> list[Comparison]:
        return [*self.pooled, *self.by_prompt]

    @property
    def changed_outputs(self) -> list[Pair]:
        return [(a, b) for a, b in self.outputs if _comparable_output(a) != _comparable_output(b)]

    @property
    def output_changed(self) -> bool | None:
        """Whether any output differs, or None if there are no outputs to compare."""
        if not self.outputs:
            return None
        return bool(self.changed_outputs)


def compare_pair(match: Match, pair_count: int, margin: float) -> ComparedPair:
    """Compare each headline that both cases have, over all prompts and prompt by prompt.

    `pair_count` says how many pairs of cases are compared in all, which widens the confidence intervals.
    A difference that is surely smaller than `margin` gets the verdict `same`.
    """
    row_pairs_by_key = _row_pairs_by_headline(match)
    prompt_verdict_count = pair_count * sum(len(row_pairs) for row_pairs in row_pairs_by_key.values())
    pooled_verdict_count = pair_count
    if match.a.first.record.schedule.ends_when_decided:
        pooled_verdict_count *= _EARLY_STOPPING_FACTOR

    pooled = []
    by_prompt = []
    for key, row_pairs in row_pairs_by_key.items():
        poolable = _poolable_pairs(row_pairs, key)
        over_all_prompts = compare_rows(poolable, key, widened_confidence(pooled_verdict_count), margin)
        pooled.append(over_all_prompts)
        by_prompt += compare_one_by_one(row_pairs, over_all_prompts, widened_confidence(prompt_verdict_count))

    differences = _differences(match) if match.row_pairs else {}
    outputs = []
    for a, b in match.row_pairs:
        have_outputs = _comparable_output(a) is not None and _comparable_output(b) is not None
        if have_outputs and not is_cut_by_another_limit(a, b):
            outputs.append((a, b))
    return ComparedPair(match, pooled, by_prompt, differences, outputs)


def is_cut_by_another_limit(a: SpeedRow, b: SpeedRow) -> bool:
    """Tell whether only one side had its limit raised for thought, and the lower limit ended an output."""
    if not a.samples or not b.samples or a["max_new_tokens"] == b["max_new_tokens"]:
        return False
    lower = a if a["max_new_tokens"] < b["max_new_tokens"] else b
    return bool(lower["finish_reason"] == "length")


def _row_pairs_by_headline(match: Match) -> dict[str, list[Pair]]:
    """Return the pairs of rows that both have a figure, by the headline's key. No list is empty."""
    row_pairs_by_key = {}
    for key in headlines(match.a.first.model_kind):
        row_pairs = [(a, b) for a, b in match.row_pairs if a[key] and b[key]]
        if row_pairs:
            row_pairs_by_key[key] = row_pairs
    return row_pairs_by_key


def _poolable_pairs(row_pairs: Sequence[Pair], key: str) -> list[Pair]:
    """Choose the pairs of rows whose figures for the headline `key` may be averaged.

    A mode that would compare unfairly is left out where its prompt also ran in the other. For a figure that
    includes prefill, so are the pairs whose cache state is not that of the first pair: the first token of a
    later turn comes from a warm cache, and is not pooled with a cold one.
    """
    candidates = in_fair_modes(row_pairs)
    first_a, first_b = candidates[0]
    headline = headlines(first_a.model_kind)[key]
    if not headline.waits_for_the_prompt:
        return candidates
    return [(a, b) for a, b in candidates if _is_equally_warm(a, first_a) and _is_equally_warm(b, first_b)]


def _is_equally_warm(row: SpeedRow, other: SpeedRow) -> bool:
    """Tell whether both rows had their prompt in the cache, or neither. A cached --depth is not that."""
    return ("warm cache" in condition_marks(row)) == ("warm cache" in condition_marks(other))


def _differences(match: Match) -> Differences:
    """Return the facts in which the two cases are known to differ."""
    a_facts = case_facts(match.a.rows)
    b_facts = case_facts(match.b.rows)
    differences = differing_facts(a_facts, b_facts)
    if match.is_of_our_processes:  # Neither side is an imported file or a server.
        return differences
    # What an imported file or a server does not say is not known to differ.
    comparable_keys = a_facts.keys() & b_facts.keys()
    if match.a.first["source"] != match.b.first["source"]:
        # Each tool has its own name for a processor.
        comparable_keys -= MACHINE_FACTS
    return {key: values for key, values in differences.items() if key in comparable_keys}


def _comparable_output(row: SpeedRow) -> object:
    """Return a reranker's ranking or else the text, or None if the output says nothing about the model.

    The text is compared and not the token ids, since two models may have different vocabularies.
    """
    # A server that forbids end tokens writes other text than its model would.
    if row["random_weights"] or row["length_forced_by"] == "masked_eos":
        return None
    return row["ranking"] or row["text"]
