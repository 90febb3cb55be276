"""All that `compare` says about matched cases: comparisons, findings and the gate's decision."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.differences import workload_differences
from ovbench.analysis.gate import Decision, Gate
from ovbench.analysis.matching import Match
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.same_work import lengths, without_names
from ovbench.features.compare.findings import NOT_COMPARABLE, pair_findings
from ovbench.features.compare.gate import Criteria, judge
from ovbench.features.compare.pairs import ComparedPair, compare_pair
from ovbench.pipelines.text.findings import FORCED_LENGTH, GREEDY_LOOP
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding, most_important_first, of_several
from ovbench.schema.text import listed

_LISTED_LENGTHS = 4


@dataclass(frozen=True)
class Compared:
    criteria: Criteria
    rows: list[SpeedRow]
    pairs: list[ComparedPair]
    findings: list[Finding]
    gate: Decision | None


def compare(runs: Sequence[Analysed], matches: Sequence[Match], criteria: Criteria) -> Compared:
    """`runs` are the results of A and B, or the one result that holds both."""
    rows = [row for run in runs for row in run.rows]
    if not any(match.row_pairs for match in matches) and all(row.readings for row in rows):
        raise _nothing_alike(matches[0])
    findings = _findings_of_runs(runs)
    matched = {row for match in matches for row in (*match.a.rows, *match.b.rows)}
    unmatched = [row for row in rows if row not in matched]
    if unmatched:
        cases = listed(dict.fromkeys(row["case"] for row in unmatched))
        message = f"Left out, since the other side has no such case: {cases}."
        findings.append(NOT_COMPARABLE.about(unmatched, message, "Run the same plan for both."))
    pairs = [compare_pair(match, len(matches), criteria.same_within) for match in matches]
    findings += pair_findings(pairs)
    decision = None
    if criteria.fail_slower:
        # Within one result, only a baseline can be left without a partner.
        of_a = set(runs[0].rows)
        only_in_a = [row for row in unmatched if row in of_a]
        only_in_b = [row for row in unmatched if row not in of_a]
        gate = Gate(criteria.fail_slower, require_decided=criteria.require_decided)
        if _is_one_run_twice(runs):
            gate.pass_over("any change", "A and B are one and the same run")
        decision = judge(gate, pairs, findings, only_in_a, only_in_b)
    return Compared(criteria, rows, pairs, most_important_first(findings), decision)


def _is_one_run_twice(runs: Sequence[Analysed]) -> bool:
    return len(runs) > 1 and runs[0].trials == runs[1].trials


def _findings_of_runs(runs: Sequence[Analysed]) -> list[Finding]:
    by_side = {}
    for side, run in zip("AB", runs, strict=False):
        # These are about the text alone.
        by_side[side] = [finding for finding in run.findings if not finding.is_of(FORCED_LENGTH, GREEDY_LOOP)]
    if len(runs) == 1:
        return by_side["A"]
    findings = of_several(by_side)
    if _is_one_run_twice(runs):
        a, b = runs
        message = "A and B are one and the same run."
        findings.append(NOT_COMPARABLE.about([*a.rows, *b.rows], message, "Check both paths."))
    return findings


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
