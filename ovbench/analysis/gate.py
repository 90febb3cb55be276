"""The gate of `compare` and `history`. They show it what they have, and it alone decides."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import model_validator

from ovbench.analysis.catalogue import trial_metrics
from ovbench.analysis.comparison import Comparison
from ovbench.analysis.findings import CASE_FAILED, INCOMPLETE_RUN
from ovbench.analysis.metrics import Metric
from ovbench.analysis.rows import Row, Values
from ovbench.schema.base import Frozen
from ovbench.schema.finding import CODES, Finding
from ovbench.schema.plan import Share
from ovbench.schema.text import listed

_MOST_NAMED = 6


class GateOptions(Frozen):
    fail_slower: Share | None = None
    require_decided: bool = False

    @model_validator(mode="after")
    def _need_a_limit(self) -> Self:
        if self.require_decided and not self.fail_slower:
            raise ValueError("--require-decided is a setting of the gate.\nAdd --fail-slower 5%.")
        return self


@dataclass(frozen=True)
class OutputState:
    """How right a row's output was, by what its pipeline declares. A history holds thousands of these."""

    faults: frozenset[str]
    figures: Mapping[Metric, float]

    @classmethod
    def of(cls, row: Row) -> Self:
        faults = frozenset(name for name in row["warnings"] if name in CODES and CODES[name].spoils_output)
        figures = {}
        for metric in trial_metrics(row.model_kind):
            if metric.tolerance is not None and row[metric.key] is not None:
                figures[metric] = row[metric.key]
        return cls(faults, figures)

    def loss_since(self, earlier: Self) -> str | None:
        """Say what has gone wrong since an earlier output, if anything has."""
        for metric, now in self.figures.items():
            then = earlier.figures.get(metric, now)
            loss = then - now if metric.better == "higher" else now - then
            if loss > (metric.tolerance or 0):
                return f"{metric.title.lower()} went from {metric.show(then)} to {metric.show(now)}"
        if new_faults := self.faults - earlier.faults:
            return f"it has {' and '.join(sorted(new_faults))}"
        return None


@dataclass(frozen=True)
class Evidence:
    """A comparison that may show a slowdown."""

    scope: str
    """What it covers, in words that follow the name of the series, such as "over all prompts"."""
    comparison: Comparison
    needs_proof: bool
    """One of many can be past the limit by chance, so it counts only if its interval shows a slowdown."""
    details: Values
    """What --json says of it, if it fails the gate."""
    remark: str = ""


class NotJudged(Frozen):
    series: str
    reason: str


class Decision(Frozen):
    fail_slower: float
    passed: bool
    decided: bool
    """False where nothing speaks against a pass, but the data cannot rule a slowdown out."""
    trials_failed: bool
    output_broke: bool
    reasons: tuple[str, ...]
    """Why it did not pass, a sentence each."""
    failures: tuple[Values, ...]
    """The slowdowns among those."""
    judged: tuple[str, ...]
    not_judged: tuple[NotJudged, ...]

    @property
    def heading(self) -> str:
        limit = f"{100 * self.fail_slower:g}%"
        if not self.passed:
            return f"Gate FAILED, at a limit of {limit}."
        if not self.judged:
            return "Gate passed, but undecided: the history is too short to judge."
        if self.decided:
            return f"Gate passed: not more than {limit} slower."
        if self.not_judged:
            return f"Gate passed, but undecided: it cannot rule out a slowdown of {limit} in every series."
        return f"Gate passed, but undecided: the data can neither show nor rule out a slowdown of {limit}."

    @property
    def coverage(self) -> list[str]:
        """A sentence for the series that were judged, and one for each reason why others were not."""
        sentences = [f"Judged: {'; '.join(self.judged) or 'nothing'}."]
        by_reason = defaultdict(list)
        for left_out in self.not_judged:
            by_reason[left_out.reason].append(left_out.series)
        for reason, names in by_reason.items():
            sentences.append(f"Not judged, since {reason}: {listed(names, _MOST_NAMED, '; ')}.")
        return sentences


class Gate:
    """A series is one headline figure of one case. The gate passes only what it was shown."""

    def __init__(self, limit: float, *, require_decided: bool) -> None:
        self.limit = limit
        self._require_decided = require_decided
        self._reasons: list[str] = []
        self._failures: list[Values] = []
        self._judged: list[str] = []
        self._not_judged: list[NotJudged] = []
        self._is_in_doubt = False
        self._trials_failed = False
        self._output_broke = False

    def check_findings(self, findings: Iterable[Finding], prefix: str = "") -> None:
        """Fail where a trial failed, or where a result is not whole."""
        for finding in gate_findings(findings):
            self._reasons.append(prefix + finding.message)
            self._trials_failed |= finding.is_of(CASE_FAILED)

    def check_output(self, name: str, earlier: Iterable[OutputState], now: OutputState) -> None:
        """Fail where the output has become wrong since any of the earlier ones."""
        for then in earlier:
            if loss := now.loss_since(then):
                self._reasons.append(f"The output of {name} has become wrong: {loss}.")
                self._output_broke = True
                return

    def check_speed(self, series: str, evidence: Iterable[Evidence], whole: Comparison) -> None:
        """Fail on the first evidence that is past the limit. A pass is decided if `whole` rules that out."""
        self._judged.append(series)
        self._is_in_doubt |= not whole.rules_out(self.limit)
        for piece in evidence:
            comparison = piece.comparison
            if comparison.loss <= self.limit:
                continue
            self._is_in_doubt = True
            if comparison.is_surely_worse or not piece.needs_proof:
                self._reasons.append(_slowdown_in_words(series, piece))
                figures = {"ratio": comparison.ratio, "speedup": comparison.speed_up}
                self._failures.append({"metric": comparison.metric.key, **piece.details, **figures})
                return

    def miss(self, series: str, reason: str) -> None:
        """Fail for something that was measured earlier, or should have been, and has no figure now."""
        self._not_judged.append(NotJudged(series=series, reason=reason))
        self._reasons.append(f"There is no {series}: {reason}.")

    def pass_over(self, series: str, reason: str, *, on_request: bool = False) -> None:
        """Name a series that has nothing to be held against. Unless the user asked for that, doubt stays."""
        self._not_judged.append(NotJudged(series=series, reason=reason))
        self._is_in_doubt |= not on_request

    def decide(self, *, is_too_early: bool = False) -> Decision:
        """`is_too_early` says that a history is too short for anything to have been judged."""
        reasons = list(dict.fromkeys(self._reasons))
        decided = bool(reasons) or (bool(self._judged) and not self._is_in_doubt)
        if not reasons and not self._judged and not is_too_early:
            reasons.append("Nothing could be judged.")
        if not reasons and not decided and self._require_decided:
            reasons.append("The data cannot rule out such a slowdown, which --require-decided asks for.")
        return Decision(
            fail_slower=self.limit,
            passed=not reasons,
            decided=decided,
            trials_failed=self._trials_failed,
            output_broke=self._output_broke,
            reasons=tuple(reasons),
            failures=tuple(self._failures),
            judged=tuple(dict.fromkeys(self._judged)),
            not_judged=tuple(dict.fromkeys(self._not_judged)),
        )


def gate_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Pick out the findings that fail a gate by themselves."""
    return [finding for finding in findings if finding.is_of(CASE_FAILED, INCOMPLETE_RUN)]


def _slowdown_in_words(series: str, evidence: Evidence) -> str:
    """Quote the verdict, so that the gate claims no more than the table beside it."""
    comparison = evidence.comparison
    sentence = (
        f"The {series} measured {comparison.loss:.1%} worse {evidence.scope}, which is past the limit. "
        f"That is {comparison.speed_up:.2f} times as fast ({comparison.interval_in_words}), "
        f'and the verdict is "{comparison.verdict}".'
    )
    return f"{sentence} {evidence.remark}".strip()
