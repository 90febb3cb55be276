"""Work out all that `compare` says about matched cases: comparisons, findings and the gate's decision.

A is the baseline, and B is what is compared with it. A `Match` holds the rows of one case of A, and those of
its partner in B. A row holds the figures of one case on one workload. The gate is the pass or fail of
--fail-slower.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.differences import settings_never_alike, workload_differences
from ovbench.analysis.gate import Decision, Gate
from ovbench.analysis.matching import Match, Side
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.same_work import lengths_in_words, without_names
from ovbench.features.compare.findings import NOT_COMPARABLE, pair_findings
from ovbench.features.compare.gate import Criteria, judge
from ovbench.features.compare.pairs import ComparedPair, compare_pair
from ovbench.pipelines.text.findings import FORCED_LENGTH, GREEDY_LOOP
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding, merge_findings, most_important_first
from ovbench.schema.text import listed

_LISTED_LENGTHS = 4


@dataclass(frozen=True)
class Compared:
    """The outcome of `compare`."""

    criteria: Criteria
    rows: list[SpeedRow]
    """The rows of both sides, including those that had no partner."""
    pairs: list[ComparedPair]
    findings: list[Finding]
    gate: Decision | None
    """The gate's decision, or None without --fail-slower."""


def compare(runs: Sequence[Analysed], matches: Sequence[Match], criteria: Criteria) -> Compared:
    """Compare each match. `runs` are the results of A and of B, or the one result that holds both."""
    rows = [row for run in runs for row in run.rows]
    sides_share_work = any(match.row_pairs for match in matches)
    # A row without readings has failed, and the finding about that says more than this error would.
    if not sides_share_work and all(row.readings for row in rows):
        raise _nothing_alike_error(matches[0])

    findings = _findings_of_runs(runs)
    unmatched_rows = _unmatched_rows(rows, matches)
    if unmatched_rows:
        cases = listed(dict.fromkeys(row["case"] for row in unmatched_rows))
        message = f"Left out, since the other side has no such case: {cases}."
        findings.append(NOT_COMPARABLE.about(unmatched_rows, message, "Run the same plan for both."))
    pairs = [compare_pair(match, len(matches), criteria.same_within) for match in matches]
    findings += pair_findings(pairs)

    decision = None
    if criteria.fail_slower:
        # Within one result, only a baseline can be left without a partner.
        a_rows = set(runs[0].rows)
        only_in_a = [row for row in unmatched_rows if row in a_rows]
        only_in_b = [row for row in unmatched_rows if row not in a_rows]
        gate = Gate(criteria.fail_slower, require_decided=criteria.require_decided)
        if _is_one_run_twice(runs):
            gate.skip("any change", "A and B are one and the same run")
        decision = judge(gate, pairs, findings, only_in_a, only_in_b)
    return Compared(criteria, rows, pairs, most_important_first(findings), decision)


def _unmatched_rows(rows: Sequence[SpeedRow], matches: Sequence[Match]) -> list[SpeedRow]:
    """Return the rows of the cases that are in no match."""
    matched_rows: set[SpeedRow] = set()
    for match in matches:
        matched_rows.update(match.a.rows, match.b.rows)
    return [row for row in rows if row not in matched_rows]


def _is_one_run_twice(runs: Sequence[Analysed]) -> bool:
    return len(runs) > 1 and runs[0].trials == runs[1].trials


def _findings_of_runs(runs: Sequence[Analysed]) -> list[Finding]:
    """Merge the findings that the results have by themselves, and warn if both are the same run."""
    if len(runs) == 1:
        return _relevant_findings(runs[0])
    a, b = runs
    findings = merge_findings({"A": _relevant_findings(a), "B": _relevant_findings(b)})
    if _is_one_run_twice(runs):
        message = "A and B are one and the same run."
        findings.append(NOT_COMPARABLE.about([*a.rows, *b.rows], message, "Check both paths."))
    return findings


def _relevant_findings(run: Analysed) -> list[Finding]:
    """Leave out the findings that are about the generated text alone."""
    return [finding for finding in run.findings if not finding.is_of(FORCED_LENGTH, GREEDY_LOOP)]


def _nothing_alike_error(match: Match) -> InputError:
    """Explain why two cases have no work in common."""
    if match.imported:
        # Another tool's prompts are unknown, so its rows are paired by their lengths.
        return InputError(
            "the two sides have no figures for the same numbers of tokens: "
            f"{_listed_lengths(match.a)} against {_listed_lengths(match.b)}.",
            "Measure with `ovbench llm-bench` and the old flags, or with `ovbench run --mode fixed` and "
            "those numbers as --input-tokens, --max-new-tokens and --batch.",
        )
    a_workloads = [without_names(row.workload) for row in match.a.rows]
    b_workloads = [without_names(row.workload) for row in match.b.rows]
    never_alike = ", ".join(settings_never_alike(a_workloads, b_workloads))
    differences = never_alike or workload_differences(a_workloads, b_workloads)
    return InputError(
        f"the two sides ran nothing alike: they differ in {differences}.",
        "Run both with the same options, or give two models to have them run side by side.",
    )


def _listed_lengths(side: Side) -> str:
    """List the first few distinct lengths of a case's rows, such as "32 in 128 out"."""
    distinct_lengths = list(dict.fromkeys(lengths_in_words(row) for row in side.rows))
    return ", ".join(distinct_lengths[:_LISTED_LENGTHS])
