"""The criteria of a comparison, and whether B may pass for no slower than A."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Self

from pydantic import model_validator

from ovbench.analysis.matching import Match, without_uneven_answers
from ovbench.analysis.metrics import headlines, metric_of
from ovbench.analysis.names import in_mode
from ovbench.analysis.rows import SpeedRow, naming
from ovbench.analysis.statistics import MARGIN, Verdict
from ovbench.schema.base import Frozen
from ovbench.schema.finding import Finding
from ovbench.schema.plan import Share
from ovbench.schema.text import listed

_FIGURES = {"decode_tok_s": "decode speed", "ttft_ms": "TTFT", "latency_ms": "latency"}


class Criteria(Frozen):
    baseline: str | None = None
    margin: Share = MARGIN
    """A difference that is surely smaller than this is `same`."""
    fail_slower: Share | None = None
    require_decided: bool = False

    @model_validator(mode="after")
    def _need_a_limit(self) -> Self:
        if self.require_decided and not self.fail_slower:
            raise ValueError("--require-decided is a setting of the gate.\nAdd --fail-slower 5%.")
        return self


class Comparison(Frozen):
    a: str
    b: str
    a_rows: tuple[str, ...]
    b_rows: tuple[str, ...]
    metric: str
    prompt_id: str | None = None
    """None where it is pooled over the prompts."""
    workload: str | None = None
    mode: str | None = None
    a_value: float
    b_value: float
    ratio: float
    """B over A."""
    low: float | None
    high: float | None
    confidence: float
    verdict: Verdict
    paired: bool
    a_rounds: int
    b_rounds: int


class Gate(Frozen):
    fail_slower: float
    passed: bool
    decided: bool
    """False where nothing speaks against B, but the data cannot rule a slowdown out."""
    trials_failed: bool = False
    output_broke: bool = False
    """B gave broken output for a prompt where A did not."""
    reasons: tuple[str, ...] = ()
    """Why it did not pass, a sentence each."""


def judge(
    compared: Sequence[tuple[Match, Sequence[Comparison]]],
    findings: Sequence[Finding],
    criteria: Criteria,
    only_in_a: Sequence[SpeedRow],
    *,
    b_has_more: bool,
) -> Gate:
    """`only_in_a` are the rows of A's cases that have no partner. `b_has_more` says that B has such cases."""
    limit = criteria.fail_slower
    assert limit
    trials_failed = any(finding.code == "case-failed" for finding in findings)
    broken = [
        b
        for match, _ in compared
        for a, b in match.row_pairs
        if "broken-output" in b["warnings"] and "broken-output" not in a["warnings"]
    ]
    reasons = [finding.message for finding in findings if finding.code == "incomplete-run"]
    reasons += ["A trial failed."] * trials_failed
    if broken:
        reasons.append(f"B's output is broken where A's is not: {naming(broken)}.")
    if only_in_a:
        reasons.append(
            f"B lacks a case that A has: {listed(dict.fromkeys(row['case'] for row in only_in_a))}."
        )
    for match, comparisons in compared:
        name = match.b.name if len(compared) > 1 else "B"
        reasons += [f"{name} {what}." for what in (*_lacking(match), *_too_slow(match, comparisons, limit))]
    pooled = [one for _, comparisons in compared for one in comparisons if one.prompt_id is None]
    cleared = bool(pooled) and not b_has_more and all(max(_bounds(one), default=1) <= limit for one in pooled)
    decided = cleared or bool(reasons)
    if criteria.require_decided and not decided:
        reasons.append(
            "The data cannot rule out such a slowdown. Give it a larger --budget or more --rounds."
        )
    return Gate(
        fail_slower=limit,
        passed=not reasons,
        decided=decided,
        trials_failed=trials_failed,
        output_broke=bool(broken),
        reasons=tuple(reasons),
    )


def _lacking(match: Match) -> Iterator[str]:
    def work(row: SpeedRow) -> str:
        # Another tool has one mode, which answers for both of ours.
        return str(row["workload" if match.imported else "id"])

    partners: dict[str, list[SpeedRow]] = defaultdict(list)
    for a, b in match.row_pairs:
        partners[work(a)].append(b)
    measured = [row for row in match.a.rows if row.readings]
    if alone := [row for row in measured if not partners[work(row)]]:
        yield f"lacks or could not run what A ran: {naming(alone, lambda row: row['mode'] or row.kind)}"
    for key in headlines(match.a.rows[0].kind):
        paired = [row for row in measured if row[key] and partners[work(row)]]
        if blank := [partners[work(a)][0] for a in paired if not any(b[key] for b in partners[work(a)])]:
            rows = naming(
                blank, lambda row: "it gave one token" if row["output_tokens"] == 1 else row["mode"]
            )
            yield f"has no {_FIGURES[key]} where A has one: {rows}"


def _too_slow(match: Match, comparisons: Sequence[Comparison], limit: float) -> Iterator[str]:
    """The pooled estimate is enough. One prompt of many can be slow by chance, so it has to be sure."""
    even = {b["id"] for _, b in without_uneven_answers(match.row_pairs)}
    for key, figure in _FIGURES.items():
        past = [one for one in comparisons if one.metric == key and metric_of(key).loss(one.ratio) > limit]
        sure = [
            f'"{one.workload}"{in_mode(one.mode)} ({_change(one)})'
            for one in past
            if min(_bounds(one), default=0) > 0 and (key == "ttft_ms" or one.b_rows[0] in even)
        ]
        if pooled := [one for one in past if one.prompt_id is None]:
            yield f"is slower in {figure} over all prompts ({_change(pooled[0])})"
        elif sure:
            yield f"is surely slower in {figure} on {listed(sure)}"


def _bounds(one: Comparison) -> list[float]:
    return [metric_of(one.metric).loss(end) for end in (one.low, one.high) if end is not None]


def _change(one: Comparison) -> str:
    metric = metric_of(one.metric)
    figures = f"{metric.show(one.a_value)} to {metric.show(one.b_value)} {metric.unit}, "
    return f"{figures * (len(one.b_rows) == 1)}{one.ratio - 1:+.1%}"
