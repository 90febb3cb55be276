"""Verdicts on matched cases, what differed between them, and the gate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.analysis.about import about
from ovbench.analysis.analysed import Analysed
from ovbench.analysis.caveats import changed_output, few_or_unpaired_rounds, unlike_conditions
from ovbench.analysis.differences import (
    MACHINE_FACTS,
    Differences,
    differing,
    setup_facts,
    workload_differences,
)
from ovbench.analysis.gate import judge
from ovbench.analysis.intervals import CONFIDENCE
from ovbench.analysis.matching import Match, Side
from ovbench.analysis.ratios import ratio_of, verdict_on
from ovbench.analysis.rows import Row
from ovbench.analysis.same_work import COMPARED_KEYS, Pair, lengths, without_uneven_answers
from ovbench.analysis.traits import case_traits
from ovbench.schema.comparison import Comparison, Criteria, Gate
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding, most_important_first, of_several
from ovbench.schema.text import listed

_LISTED_LENGTHS = 4
_ABOUT_TEXT_ONLY = {"forced-length", "greedy-loop"}


@dataclass(frozen=True)
class Outcome:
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
    rows: list[Row]
    outcomes: list[Outcome]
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
    compared = {id(row) for match in matches for side in (match.a, match.b) for row in side.rows}
    if unmatched := [row for row in rows if id(row) not in compared]:
        cases = listed(dict.fromkeys(row["case"] for row in unmatched))
        message = f"Left out, since the other side has no such case: {cases}."
        found.append(about(unmatched, "not-comparable", "warning", message, "Run the same plan for both."))
    outcomes = []
    for match in matches:
        pairs = match.row_pairs
        differences = _differences(match) if pairs else {}
        comparisons = list(_comparisons(match, pairs, len(matches), criteria.margin))
        with_text = [(a, b) for a, b in pairs if _has_own_text(a) and _has_own_text(b)]
        # Text, since two models need not share token ids.
        changed = [(a, b) for a, b in with_text if a["text"] != b["text"]]
        outcomes.append(
            Outcome(
                match.a.name, match.b.name, comparisons, differences, bool(changed) if with_text else None
            )
        )
        found += [*unlike_conditions(match, differences), *changed_output(match, changed)]
    judged = [(match, one.comparisons) for match, one in zip(matches, outcomes, strict=True)]
    found += few_or_unpaired_rounds(judged)
    gate = None
    if criteria.fail_slower:
        # Within one result, only a baseline can be left without a partner.
        of_a = set(map(id, runs[0].rows))
        gate = judge(
            judged,
            found,
            only_in_a=[row for row in unmatched if id(row) in of_a],
            only_in_b=[row for row in unmatched if id(row) not in of_a],
            limit=criteria.fail_slower,
            require_decided=criteria.require_decided,
        )
    return Compared(criteria, rows, outcomes, most_important_first(found), gate)


def _nothing_alike(match: Match) -> InputError:
    if not match.imported:
        what = workload_differences(*([row.workload for row in side.rows] for side in (match.a, match.b)))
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
    known = {key: [(a, b) for a, b in pairs if a[key] and b[key]] for key in COMPARED_KEYS}
    details = [(key, [pair]) for key, own in known.items() for pair in own]
    wholes = [(key, _poolable(key, own)) for key, own in known.items() if own]
    for group, pooled in ((wholes, True), (details, False)):
        # Bonferroni: the more comparisons, the wider each interval, so that chance alone finds no more.
        confidence = 1 - (1 - CONFIDENCE) / (matches * (1 if pooled else len(details) or 1))
        for key, own in group:
            ratio = ratio_of(own, key, confidence, paired=match.paired, alternated=match.alternated)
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


def _has_own_text(row: Row) -> bool:
    """A server that forbids end tokens writes other text by design."""
    return bool(row.samples) and row["length_forced_by"] != "masked_eos"
