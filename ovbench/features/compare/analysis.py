"""Verdicts on matched cases, what differed between them, and findings on how far they compare."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.differences import (
    MACHINE_FACTS,
    Differences,
    differing,
    setup_facts,
    workload_differences,
)
from ovbench.analysis.matching import Match, Pair, Side, lengths, without_names, without_uneven_answers
from ovbench.analysis.metrics import headlines
from ovbench.analysis.rows import SpeedRow, naming
from ovbench.analysis.statistics import ratio_of_figures, verdict_on, widened_confidence
from ovbench.features.compare.gate import Comparison, Criteria, Gate, judge
from ovbench.pipelines.text.findings import first_difference
from ovbench.schema.axes import case_traits
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Code, Finding, most_important_first, of_several
from ovbench.schema.text import counted, listed

_LISTED_LENGTHS = 4
_ABOUT_TEXT_ONLY = {"forced-length", "greedy-loop"}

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


@dataclass(frozen=True)
class ComparedPair:
    """Of one pair of cases."""

    a: str
    b: str
    comparisons: list[Comparison]
    differences: Differences
    output_changed: bool | None
    """None where a side has no text to compare."""


@dataclass(frozen=True)
class Compared:
    criteria: Criteria
    rows: list[SpeedRow]
    outcomes: list[ComparedPair]
    findings: list[Finding]
    gate: Gate | None


def compare(runs: Sequence[Analysed], matches: Sequence[Match], criteria: Criteria) -> Compared:
    rows = [row for run in runs for row in run.rows]
    if not any(match.row_pairs for match in matches) and all(row.readings for row in rows):
        raise _nothing_alike(matches[0])
    by_side = {
        side: [finding for finding in run.findings if finding.code not in _ABOUT_TEXT_ONLY]
        for side, run in zip("AB", runs, strict=False)
    }
    found = of_several(by_side) if len(runs) > 1 else by_side["A"]
    if len(runs) > 1 and runs[0].trials == runs[1].trials:
        found.append(NOT_COMPARABLE.about(rows, "A and B are one and the same run.", "Check both paths."))
    compared = {id(row) for match in matches for side in (match.a, match.b) for row in side.rows}
    if unmatched := [row for row in rows if id(row) not in compared]:
        cases = listed(dict.fromkeys(row["case"] for row in unmatched))
        message = f"Left out, since the other side has no such case: {cases}."
        found.append(NOT_COMPARABLE.about(unmatched, message, "Run the same plan for both."))
    outcomes = []
    for match in matches:
        pairs = match.row_pairs
        differences = _differences(match) if pairs else {}
        comparisons = list(_comparisons(match, pairs, len(matches), criteria.margin))
        with_output = [(a, b) for a, b in pairs if None not in (_output(a), _output(b))]
        changed = [(a, b) for a, b in with_output if _output(a) != _output(b)]
        output_changed = bool(changed) if with_output else None
        outcomes.append(ComparedPair(match.a.name, match.b.name, comparisons, differences, output_changed))
        found += [*_unlike_conditions(match, differences), *_changed_output(match, changed)]
    judged = [(match, one.comparisons) for match, one in zip(matches, outcomes, strict=True)]
    found += _few_or_unpaired_rounds(judged)
    gate = None
    if criteria.fail_slower:
        # Within one result, only a baseline can be left without a partner.
        of_a = set(map(id, runs[0].rows))
        only_in_a = [row for row in unmatched if id(row) in of_a]
        gate = judge(judged, found, criteria, only_in_a, b_has_more=len(unmatched) > len(only_in_a))
    return Compared(criteria, rows, outcomes, most_important_first(found), gate)


def _nothing_alike(match: Match) -> InputError:
    if not match.imported:
        a_work = [without_names(row.workload) for row in match.a.rows]
        b_work = [without_names(row.workload) for row in match.b.rows]
        what = workload_differences(a_work, b_work)
        return InputError(
            f"the two sides ran nothing alike: they differ in {what}.",
            "Run both with the same options, or give two models to have them run side by side.",
        )
    a, b = (
        ", ".join([*dict.fromkeys(map(lengths, side.rows))][:_LISTED_LENGTHS]) for side in (match.a, match.b)
    )
    return InputError(
        f"the two sides have no figures for the same numbers of tokens: {a} against {b}.",
        "Measure with `ovbench llm-bench` and the old flags, or with `ovbench run --mode fixed` and those "
        "numbers as --input-tokens, --max-new-tokens and --batch.",
    )


def _comparisons(match: Match, pairs: Sequence[Pair], matches: int, margin: float) -> Iterator[Comparison]:
    known = {key: [(a, b) for a, b in pairs if a[key] and b[key]] for key in headlines(match.a.rows[0].kind)}
    details = [(key, [pair]) for key, own in known.items() for pair in own]
    wholes = [(key, _poolable(key, own)) for key, own in known.items() if own]
    for group, pooled in ((wholes, True), (details, False)):
        confidence = widened_confidence(matches * (1 if pooled else len(details) or 1))
        for key, own in group:
            ratio = ratio_of_figures(own, key, confidence, paired=match.paired, alternated=match.alternated)
            row = own[0][1]
            yield Comparison(
                a=match.a.name,
                b=match.b.name,
                a_rows=tuple(a["id"] for a, _ in own),
                b_rows=tuple(b["id"] for _, b in own),
                metric=key,
                **({} if pooled else {name: row[name] for name in ("prompt_id", "workload", "mode")}),
                a_value=ratio.a,
                b_value=ratio.b,
                ratio=ratio.value,
                low=ratio.low,
                high=ratio.high,
                confidence=confidence,
                verdict=verdict_on(ratio, key, margin),
                paired=ratio.paired,
                a_rounds=ratio.rounds[0],
                b_rounds=ratio.rounds[1],
            )


def _poolable(key: str, pairs: Sequence[Pair]) -> list[Pair]:
    """The first token of a later turn comes from a warm cache, and is not pooled with a cold one."""
    even = without_uneven_answers(pairs)
    states = [[row["cache"] == "warm" for row in pair] for pair in even]
    return [pair for pair, state in zip(even, states, strict=True) if key != "ttft_ms" or state == states[0]]


def _differences(match: Match) -> Differences:
    a, b = _facts(match.a), _facts(match.b)
    if not match.imported and not any(side.rows[0].is_served for side in (match.a, match.b)):
        return differing(a, b)
    # What a file or a server does not say is not known to differ. Each tool has its own name for a processor.
    comparable = a.keys() & b.keys() - (set() if a["measured by"] == b["measured by"] else MACHINE_FACTS)
    return {key: pair for key, pair in differing(a, b).items() if key in comparable}


def _facts(side: Side) -> dict[str, str]:
    row = next((row for row in side.rows if row.readings), side.rows[0])
    used = dict.fromkeys(reading.trial.environment_id for one in side.rows for reading in one.readings)
    environments = [side.source.record.environments[key] for key in used]
    # What the runtime chose where the row knows it, so that a changed default shows too.
    settings = {key: row.values.get(key, value) for key, value in case_traits(row.case).items()}
    facts = {
        "measured by": row["source"],
        "model": row["served_model"] or row.case.model.name,
        "model files": row.case.model.content_hash,
        **settings,
        "address": row["model"] if row.is_served else None,
        **{key.replace("_", " "): row[key] for key in ("server", "server_version", "endpoint")},
    }
    # Our own libraries say nothing about a server.
    return setup_facts([row.host], [] if row.is_served else environments) | {
        key: str(value) for key, value in facts.items() if value is not None
    }


def _output(row: SpeedRow) -> object:
    """Text, since two models need not share token ids. A server that forbids end tokens writes other text."""
    is_own = not row["random_weights"] and row["length_forced_by"] != "masked_eos"
    return (row["ranking"] or row["text"]) if is_own else None


def _unlike_conditions(match: Match, differences: Differences) -> Iterator[Finding]:
    sides, rows, pairs = _sides([match]), _rows([match]), match.row_pairs
    if MACHINE_FACTS & differences.keys():
        yield NOT_COMPARABLE.about(
            rows,
            f"{sides} ran on different machines, which the ratio includes.",
            "Use one machine, unless that is the question.",
        )
    elif match.imported and match.a.source is not match.b.source:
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
    if estimated := [row for pair in pairs for row in pair if set(headlines()) & set(row["estimates"])]:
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


def _few_or_unpaired_rounds(compared: Sequence[tuple[Match, Sequence[Comparison]]]) -> Iterator[Finding]:
    """Each is told once, since in a sweep it holds for every pair."""
    rounds = [(match, min(min(one.a_rounds, one.b_rounds) for one in own)) for match, own in compared if own]
    if few := [match for match, count in rounds if count < 2]:
        fewest = min(count for _, count in rounds)
        message = (
            f"{_sides(few)} share {counted(fewest, 'complete round')}. One process cannot show a difference."
        )
        remedy = f"{TOO_FEW_ROUNDS.remedy} Or give `ovbench compare` two models and a larger --budget."
        if any(match.imported for match in few):
            remedy += "\nReports of several llm_bench runs, joined into one file, count as a round each."
        yield TOO_FEW_ROUNDS.about(_rows(few), message, remedy, rounds=fewest)
    if apart := [match for match, count in rounds if count >= 2 and not match.paired]:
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
        "Other weights or kernels do that. `ovbench doctor B --reference A` checks whether it is damage.",
        **evidence,
    )


def _sides(matches: Sequence[Match]) -> str:
    more = f", like {counted(len(matches) - 1, 'more pair')}," if len(matches) > 1 else ""
    return f"{matches[0].a.name} and {matches[0].b.name}{more}"


def _rows(matches: Sequence[Match]) -> list[SpeedRow]:
    return list({id(row): row for match in matches for row in (*match.a.rows, *match.b.rows)}.values())
