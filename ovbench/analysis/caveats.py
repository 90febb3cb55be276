"""What a reader must know to trust a comparison."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.about import about, naming
from ovbench.analysis.changed_text import first_difference
from ovbench.analysis.differences import MACHINE_FACTS, Differences
from ovbench.analysis.matching import Match
from ovbench.analysis.rows import Row
from ovbench.analysis.same_work import COMPARED_KEYS, Pair
from ovbench.schema.comparison import Comparison
from ovbench.schema.finding import Finding
from ovbench.schema.text import counted


def unlike_conditions(match: Match, differences: Differences) -> Iterator[Finding]:
    sides, rows, pairs = _sides([match]), _rows([match]), match.row_pairs

    def not_comparable(hit: Sequence[Row], what: str, remedy: str) -> Finding:
        return about(hit, "not-comparable", "warning", f"{sides} {what}", remedy)

    if MACHINE_FACTS & differences.keys():
        yield not_comparable(
            rows,
            "ran on different machines, which the ratio includes.",
            "Use one machine, unless that is the question.",
        )
    elif match.imported and match.a.source is not match.b.source:
        yield not_comparable(
            rows,
            "were matched by their numbers of tokens alone: the other tool's file does not say which prompts "
            "ran, or on which machine.",
            "Check that the machine and the model were the same.",
        )
    if other_clock := [b for a, b in pairs if {a["clock"], b["clock"]} == {"runtime", "client"}]:
        yield not_comparable(
            other_clock,
            "differ in clock: a server is timed by its client, so its TTFT includes HTTP and tokenizing.",
            "Allow a few milliseconds for that in TTFT. Decode speed is hardly touched.",
        )
    if estimated := [row for pair in pairs for row in pair if set(COMPARED_KEYS) & set(row["estimates"])]:
        yield not_comparable(
            estimated,
            f"are compared by an estimate on {naming(estimated)}: a server's chunks were not single tokens.",
            "Do not trust a close call. Longer outputs make the estimate better.",
        )
    for key, what in (
        ("cache", "cache state"),
        *([] if other_clock else [("streamed", "streaming")]),
        ("input_tokens", "input length"),
    ):
        if unlike := [b for a, b in pairs if None not in (a[key], b[key]) and a[key] != b[key]]:
            yield not_comparable(
                unlike, f"differ in {what} on {naming(unlike)}.", "Read the figures there with that in mind."
            )
    matched = {id(row) for pair in pairs for row in pair}
    if alone := [row for row in rows if id(row) not in matched and row.readings]:
        lacking = "have no like figures for" if match.imported else "did not both finish"
        yield not_comparable(alone, f"{lacking} {naming(alone)}, which is left out.", "Run both alike.")


def few_or_unpaired_rounds(compared: Sequence[tuple[Match, Sequence[Comparison]]]) -> Iterator[Finding]:
    """Each is told once, since in a sweep it holds for every pair."""
    rounds = [(match, min(min(one.a_rounds, one.b_rounds) for one in own)) for match, own in compared if own]
    if few := [match for match, count in rounds if count < 2]:
        fewest = min(count for _, count in rounds)
        message = (
            f"{_sides(few)} share {counted(fewest, 'complete round')}. One process cannot show a difference."
        )
        remedy = (
            "Measure with --rounds 5 or more, or give `ovbench compare` two models and a larger --budget."
        )
        if any(match.imported for match in few):
            remedy += "\nReports of several llm_bench runs, joined into one file, count as a round each."
        yield about(_rows(few), "too-few-rounds", "warning", message, remedy, rounds=fewest)
    if apart := [match for match, count in rounds if count >= 2 and not match.paired]:
        message = f"{_sides(apart)} did not run side by side, so the machine's drift is in the ratio."
        remedy = "For a close call, give `ovbench compare` the two models."
        yield about(_rows(apart), "unpaired-comparison", "info", message, remedy)


def changed_output(match: Match, changed: Sequence[Pair]) -> Iterator[Finding]:
    if not changed:
        return
    where, evidence = first_difference(changed[0])
    yield about(
        [row for pair in changed for row in pair],
        "output-changed",
        "info",
        f"{match.b.name} wrote other text than {match.a.name} for {naming([b for _, b in changed])}. {where}",
        "Other weights or kernels do that. `ovbench doctor B --reference A` checks whether it is damage.",
        **evidence,
    )


def _sides(matches: Sequence[Match]) -> str:
    more = f", like {counted(len(matches) - 1, 'more pair')}," if len(matches) > 1 else ""
    return f"{matches[0].a.name} and {matches[0].b.name}{more}"


def _rows(matches: Sequence[Match]) -> list[Row]:
    return list({id(row): row for match in matches for row in (*match.a.rows, *match.b.rows)}.values())
