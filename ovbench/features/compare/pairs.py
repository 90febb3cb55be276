"""The comparisons of one pair of cases, and what differed between the two."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.analysis.catalogue import headlines
from ovbench.analysis.comparison import Comparison, Pair, compare_one_by_one, compare_rows
from ovbench.analysis.differences import MACHINE_FACTS, Differences, case_facts, differing
from ovbench.analysis.matching import Match
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.same_work import without_uneven_answers
from ovbench.analysis.statistics import widened_confidence

# Intervals of runs that ended when they looked good miss more often. benchmarks/simulated.py has the rates.
_FOR_LOOKING = 2


@dataclass(frozen=True)
class ComparedPair:
    match: Match
    pooled: list[Comparison]
    """One for each headline figure, over all the prompts."""
    by_prompt: list[Comparison]
    differences: Differences
    outputs: list[Pair]
    """The rows that both have an output to compare."""

    @property
    def comparisons(self) -> list[Comparison]:
        return [*self.pooled, *self.by_prompt]

    @property
    def changed_outputs(self) -> list[Pair]:
        return [(a, b) for a, b in self.outputs if _output(a) != _output(b)]

    @property
    def output_changed(self) -> bool | None:
        """This is None where a side has no text to compare."""
        return bool(self.changed_outputs) if self.outputs else None


def compare_pair(match: Match, pair_count: int, margin: float) -> ComparedPair:
    """`pair_count` says how many pairs are compared in all, which widens the intervals."""
    known: dict[str, list[Pair]] = {}
    for key in headlines(match.a.first.model_kind):
        if pairs := [(a, b) for a, b in match.row_pairs if a[key] and b[key]]:
            known[key] = pairs
    prompt_count = sum(map(len, known.values()))
    verdict_count = pair_count
    if match.a.first.record.schedule.ends_when_decided:
        verdict_count *= _FOR_LOOKING
    pooled = []
    by_prompt = []
    for key, pairs in known.items():
        whole = compare_rows(_poolable(pairs, key), key, widened_confidence(verdict_count), margin)
        pooled.append(whole)
        confidence = widened_confidence(pair_count * prompt_count)
        by_prompt += compare_one_by_one(pairs, whole, confidence)
    differences = _differences(match) if match.row_pairs else {}
    outputs = [(a, b) for a, b in match.row_pairs if None not in (_output(a), _output(b))]
    return ComparedPair(match, pooled, by_prompt, differences, outputs)


def _poolable(pairs: Sequence[Pair], key: str) -> list[Pair]:
    """The first token of a later turn comes from a warm cache, and is not pooled with a cold one."""
    even = without_uneven_answers(pairs)
    first_a, first_b = even[0]
    if not headlines(first_a.model_kind)[key].waits_for_the_prompt:
        return even
    first_states = (_is_warm(first_a), _is_warm(first_b))
    return [(a, b) for a, b in even if (_is_warm(a), _is_warm(b)) == first_states]


def _is_warm(row: SpeedRow) -> bool:
    return bool(row["cache"] == "warm")


def _differences(match: Match) -> Differences:
    a_facts = case_facts(match.a.rows)
    b_facts = case_facts(match.b.rows)
    differences = differing(a_facts, b_facts)
    if match.is_of_our_processes:
        return differences
    # What a file or a server does not say is not known to differ.
    comparable = a_facts.keys() & b_facts.keys()
    if match.a.first["source"] != match.b.first["source"]:
        # Each tool has its own name for a processor.
        comparable -= MACHINE_FACTS
    return {key: pair for key, pair in differences.items() if key in comparable}


def _output(row: SpeedRow) -> object:
    """Give text, since two models need not share token ids."""
    # A server that forbids end tokens writes other text than its model would.
    if row["random_weights"] or row["length_forced_by"] == "masked_eos":
        return None
    return row["ranking"] or row["text"]
