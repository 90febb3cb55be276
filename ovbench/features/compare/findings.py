"""Findings on how far two sides can be compared."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.catalogue import headlines
from ovbench.analysis.comparison import Pair, ran_side_by_side
from ovbench.analysis.differences import MACHINE_FACTS, Differences
from ovbench.analysis.matching import Match
from ovbench.analysis.row_names import naming
from ovbench.analysis.rows import SpeedRow
from ovbench.features.compare.pairs import ComparedPair
from ovbench.pipelines.text.findings import first_difference
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import counted

TOO_FEW_ROUNDS = Code(
    "too-few-rounds",
    "warning",
    "figures",
    "A side of `compare` has fewer than two complete rounds. Speed varies from one process to the next, "
    "so a single process cannot show a difference.",
    "Measure with `--rounds 5` or more.",
)
UNPAIRED_COMPARISON = Code(
    "unpaired-comparison",
    "info",
    "figures",
    "The two sides of `compare` were measured at different times, so any change in the machine's speed "
    "between them is part of the ratio.",
    "If the difference is small, give `compare` the two models, so that it runs them in turns.",
)
NOT_COMPARABLE = Code(
    "not-comparable",
    "warning",
    "figures",
    "The two sides of `compare` ran on different machines, with caches in different states or on different "
    "work, or one side lacks a case that the other has.",
    "Measure both sides in one `compare` command.",
)
OUTPUT_CHANGED = Code(
    "output-changed",
    "info",
    "figures",
    "The two sides of `compare` generated different text.",
    "Read both texts before you choose the faster side.",
)


def pair_findings(pairs: Sequence[ComparedPair]) -> Iterator[Finding]:
    for pair in pairs:
        yield from _unlike_conditions(pair.match, pair.differences)
        yield from _changed_output(pair.match, pair.changed_outputs)
    yield from _few_or_unpaired_rounds([pair for pair in pairs if pair.comparisons])


def _unlike_conditions(match: Match, differences: Differences) -> Iterator[Finding]:
    sides, rows, pairs = _sides([match]), _rows([match]), match.row_pairs
    if MACHINE_FACTS & differences.keys():
        yield NOT_COMPARABLE.about(
            rows,
            f"{sides} ran on different machines, which the ratio includes.",
            "Use one machine, unless that is the question.",
        )
    elif match.imported and match.a.first.record is not match.b.first.record:
        yield NOT_COMPARABLE.about(
            rows,
            f"{sides} were matched by their numbers of tokens alone: the other tool's file does not say "
            "which prompts ran, or on which machine.",
            "Check that the machine and the model were the same.",
        )
    if other_clock := [b for a, b in pairs if {a["clock"], b["clock"]} == {"runtime", "client"}]:
        yield NOT_COMPARABLE.about(
            other_clock,
            f"{sides} differ in clock: a server is timed by its client, so its TTFT includes HTTP and "
            "tokenizing.",
            "Allow a few milliseconds for that in TTFT. Decode speed is hardly touched.",
        )
    if estimated := [
        row for pair in pairs for row in pair if set(headlines(row.model_kind)) & set(row["estimates"])
    ]:
        yield NOT_COMPARABLE.about(
            estimated,
            f"{sides} are compared by an estimate on {naming(estimated)}: a server's chunks were not single "
            "tokens.",
            "Do not trust a close call. Longer outputs make the estimate better.",
        )
    for key, what in (
        ("cache", "cache state"),
        *([] if other_clock else [("streamed", "streaming")]),
        ("input_tokens", "input length"),
    ):
        if unlike := [b for a, b in pairs if None not in (a[key], b[key]) and a[key] != b[key]]:
            message = f"{sides} differ in {what} on {naming(unlike)}."
            yield NOT_COMPARABLE.about(unlike, message, "Read the figures there with that in mind.")
    matched = {id(row) for pair in pairs for row in pair}
    if alone := [row for row in rows if id(row) not in matched and row.readings]:
        lacking = "have no like figures for" if match.imported else "do not both have figures for"
        message = f"{sides} {lacking} {naming(alone)}, which is left out."
        yield NOT_COMPARABLE.about(alone, message, "Run both alike.")


def _fewest_rounds(pair: ComparedPair) -> int:
    """Count the rounds of the scarcest prompt only where the pooled figures have no interval."""
    has_intervals = all(whole.reach is not None for whole in pair.pooled)
    return min(min(comparison.rounds) for comparison in (pair.pooled if has_intervals else pair.comparisons))


def _few_or_unpaired_rounds(pairs: Sequence[ComparedPair]) -> Iterator[Finding]:
    """Each is said once, since in a sweep it holds for every pair."""
    if few := [pair.match for pair in pairs if _fewest_rounds(pair) < 2]:
        fewest = min(map(_fewest_rounds, pairs))
        message = (
            f"{_sides(few)} share {counted(fewest, 'complete round')}. One process cannot show a difference."
        )
        remedy = f"{TOO_FEW_ROUNDS.remedy} Or give ovbench compare two models and a larger --budget."
        if any(match.imported for match in few):
            remedy += "\nReports of several llm_bench runs, joined into one file, count as a round each."
        yield TOO_FEW_ROUNDS.about(_rows(few), message, remedy, rounds=fewest)
    with_intervals = [pair.match for pair in pairs if _fewest_rounds(pair) >= 2]
    if apart := [match for match in with_intervals if not ran_side_by_side(match.a.first, match.b.first)]:
        message = f"{_sides(apart)} did not run side by side, so the machine's drift is in the ratio."
        yield UNPAIRED_COMPARISON.about(_rows(apart), message)


def _changed_output(match: Match, changed: Sequence[Pair]) -> Iterator[Finding]:
    if not changed:
        return
    if not changed[0][0].samples:
        message = (
            f"{match.b.name} gave other output than {match.a.name} for {naming([b for _, b in changed])}."
        )
        yield OUTPUT_CHANGED.about(
            [row for pair in changed for row in pair], message, "The report shows both."
        )
        return
    where, evidence = first_difference(changed[0])
    yield OUTPUT_CHANGED.about(
        [row for pair in changed for row in pair],
        f"{match.b.name} wrote other text than {match.a.name} for {naming([b for _, b in changed])}. {where}",
        "Other weights or kernels do that. ovbench doctor B --reference A checks whether it is damage.",
        **evidence,
    )


def _sides(matches: Sequence[Match]) -> str:
    more = f", like {counted(len(matches) - 1, 'more pair')}," if len(matches) > 1 else ""
    return f"{matches[0].a.name} and {matches[0].b.name}{more}"


def _rows(matches: Sequence[Match]) -> list[SpeedRow]:
    return list({id(row): row for match in matches for row in (*match.a.rows, *match.b.rows)}.values())
