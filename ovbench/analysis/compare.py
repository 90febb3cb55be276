"""Verdicts on matched cases, and all that a reader must know to trust them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.analysis.about import about, naming
from ovbench.analysis.analysed import Analysed
from ovbench.analysis.differences import Differences, differing, setup_facts, workload_differences
from ovbench.analysis.intervals import CONFIDENCE
from ovbench.analysis.matching import Match, Side
from ovbench.analysis.metrics import METRICS
from ovbench.analysis.ratios import ratio_of, verdict_on
from ovbench.analysis.rows import Row
from ovbench.analysis.same_work import COMPARED_KEYS, lengths
from ovbench.analysis.traits import case_traits
from ovbench.schema.comparison import Comparison, Criteria, Gate
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding, most_important_first
from ovbench.schema.text import counted, excerpt

_LISTED_LENGTHS = 4
_MACHINE_FACTS = {"host", "cpu", "memory", "logical cores", "usable cores"}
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
    found = [
        finding.model_copy(update={"message": f"In {side}: {finding.message}"}) if len(runs) > 1 else finding
        for side, run in zip("AB", runs, strict=False)
        for finding in run.findings
        if finding.code not in _ABOUT_TEXT_ONLY
    ]
    compared = {id(row) for match in matches for side in (match.a, match.b) for row in side.rows}
    if unmatched := [row for row in rows if id(row) not in compared]:
        cases = ", ".join(dict.fromkeys(row["case"] for row in unmatched))
        message = f"Left out, since the other side has no such case: {cases}."
        found.append(about(unmatched, "not-comparable", "warning", message, "Run the same plan for both."))
    outcomes = []
    for match in matches:
        pairs = match.row_pairs
        differences = _differences(match) if pairs else {}
        comparisons = list(_comparisons(match, pairs, len(matches), criteria.margin))
        with_text = [(a, b) for a, b in pairs if _has_own_text(a) and _has_own_text(b)]
        changed = [(a, b) for a, b in with_text if _output(a) != _output(b)]
        outcomes.append(
            Outcome(
                match.a.name, match.b.name, comparisons, differences, bool(changed) if with_text else None
            )
        )
        found += [
            *_caveats(match, pairs, differences),
            *_few_or_unpaired_rounds(match, comparisons),
            *_changed_output(match, changed),
        ]
    pooled = [one for outcome in outcomes for one in outcome.comparisons if one.prompt_id is None]
    gate = _gate(pooled, criteria.fail_slower, found, whole=not unmatched) if criteria.fail_slower else None
    return Compared(criteria, rows, outcomes, most_important_first(found), gate)


def slowdown(key: str, ratio: float) -> float:
    """The share of speed that was lost, or of waiting that was added."""
    return 1 - ratio if METRICS[key].better == "higher" else ratio - 1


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


def _comparisons(
    match: Match, pairs: Sequence[tuple[Row, Row]], matches: int, margin: float
) -> Iterator[Comparison]:
    known = {key: [(a, b) for a, b in pairs if a[key] and b[key]] for key in COMPARED_KEYS}
    details = [(key, [pair]) for key, own in known.items() for pair in own]
    wholes = [(key, own) for key, own in known.items() if own]
    for group, pooled in ((wholes, True), (details, False)):
        # Bonferroni: the more comparisons, the wider each interval, so that chance alone finds no more.
        confidence = 1 - (1 - CONFIDENCE) / (matches * (1 if pooled else len(details) or 1))
        for key, own in group:
            ratio, row = (
                ratio_of(own, key, confidence, paired=match.paired, alternated=match.alternated),
                own[0][1],
            )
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


def _gate(pooled: Sequence[Comparison], limit: float, findings: Sequence[Finding], *, whole: bool) -> Gate:
    """It fails on a slowdown that is certain, and estimated above the limit. Noise alone must not fail it."""

    def bounds(one: Comparison) -> list[float]:
        return sorted(slowdown(one.metric, end) for end in (one.low, one.high) if end is not None)

    failed = any(
        bounds(one) and bounds(one)[0] > 0 and slowdown(one.metric, one.ratio) > limit for one in pooled
    )
    cleared = whole and bool(pooled) and all(bounds(one) and bounds(one)[1] <= limit for one in pooled)
    broken = any(finding.code == "case-failed" for finding in findings)
    passed = not (failed or broken)
    return Gate(fail_slower=limit, passed=passed, decided=cleared or not passed, trials_failed=broken)


def _differences(match: Match) -> Differences:
    a, b = _facts(match.a), _facts(match.b)
    if not match.imported:
        return differing(a, b)
    # What a file does not say is not known to differ, and each tool has its own name for a processor.
    comparable = a.keys() & b.keys() - (set() if a["measured by"] == b["measured by"] else _MACHINE_FACTS)
    return {key: pair for key, pair in differing(a, b).items() if key in comparable}


def _facts(side: Side) -> dict[str, str]:
    row = next((row for row in side.rows if row.readings), side.rows[0])
    used = dict.fromkeys(reading.trial.environment_id for one in side.rows for reading in one.readings)
    environments = [side.source.record.environments[key] for key in used]
    # What the runtime chose where the row knows it, so that a changed default shows too.
    settings = {key: row.values.get(key, value) for key, value in case_traits(row.case).items()}
    model = row.case.model
    settings = {
        "measured by": row["source"],
        "model": model.name,
        "model files": model.content_hash,
        **settings,
    }
    return setup_facts([row.host], environments) | {
        key: str(value) for key, value in settings.items() if value is not None
    }


def _has_own_text(row: Row) -> bool:
    """A server that forbids end tokens writes other text by design."""
    return bool(row.samples) and row["length_forced_by"] != "masked_eos"


def _output(row: Row) -> str:
    # Text, since two models need not share token ids.
    return str(row["text"])


def _caveats(match: Match, pairs: Sequence[tuple[Row, Row]], differences: Differences) -> Iterator[Finding]:
    sides, rows = f"{match.a.name} and {match.b.name}", [*match.a.rows, *match.b.rows]

    def not_comparable(hit: Sequence[Row], what: str, remedy: str) -> Finding:
        return about(hit, "not-comparable", "warning", f"{sides} {what}", remedy)

    if _MACHINE_FACTS & differences.keys():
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


def _few_or_unpaired_rounds(match: Match, comparisons: Sequence[Comparison]) -> Iterator[Finding]:
    sides, rows = f"{match.a.name} and {match.b.name}", [*match.a.rows, *match.b.rows]
    rounds = min((min(one.a_rounds, one.b_rounds) for one in comparisons), default=2)
    if rounds < 2:
        message = f"{sides} share {counted(rounds, 'complete round')}. One process cannot show a difference."
        remedy = (
            "Measure with --rounds 5 or more, or give `ovbench compare` two models and a larger --budget."
        )
        if match.imported:
            remedy += "\nReports of several llm_bench runs, joined into one file, count as a round each."
        yield about(rows, "too-few-rounds", "warning", message, remedy, rounds=rounds)
    elif comparisons and not match.paired:
        message = f"{sides} did not run side by side, so the machine's drift between them is in the ratio."
        yield about(
            rows,
            "unpaired-comparison",
            "info",
            message,
            "For a close call, give `ovbench compare` the two models.",
        )


def _changed_output(match: Match, changed: Sequence[tuple[Row, Row]]) -> Iterator[Finding]:
    if not changed:
        return
    one, other = map(_output, changed[0])
    parting = next(
        (index for index, (x, y) in enumerate(zip(one, other, strict=False)) if x != y),
        min(len(one), len(other)),
    )
    before, after = (excerpt(text[max(0, parting - 15) :], 50) for text in (one, other))
    yield about(
        [row for pair in changed for row in pair],
        "output-changed",
        "info",
        f"{match.b.name} wrote other text than {match.a.name} for {naming([b for _, b in changed])}. "
        f'It first parts at character {parting + 1}: "{before}" became "{after}".',
        "Other weights or kernels do that. `ovbench doctor B --reference A` checks whether it is damage.",
        character=parting + 1,
        a=before,
        b=after,
    )
