"""The regression gate behind --fail-slower, which `compare` and `history` share.

A command passes its comparisons, outputs and findings to a `Gate`, and then asks for the `Decision`. The gate
judges "series": a series is one headline figure, such as decode speed, of one case. A pass is "undecided" if
no slowdown was shown, but the confidence intervals cannot rule one out.
"""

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
from ovbench.schema.finding import Finding, spoils_output
from ovbench.schema.plan import Share
from ovbench.schema.text import listed

_MOST_NAMED = 6


class GateOptions(Frozen):
    """The options --fail-slower and --require-decided."""

    fail_slower: Share | None = None
    require_decided: bool = False

    @model_validator(mode="after")
    def _need_a_limit(self) -> Self:
        if self.require_decided and not self.fail_slower:
            raise ValueError("--require-decided is a setting of the gate.\nAdd --fail-slower 5%.")
        return self


@dataclass(frozen=True)
class OutputState:
    """How correct a row's output was. It is kept small, since a history holds thousands of these."""

    faults: frozenset[str]
    """The codes of the row's warnings that mean wrong output."""
    figures: Mapping[Metric, float]
    """Its figures of correctness, such as a word error rate. Their metrics are those with a `tolerance`."""

    @classmethod
    def of(cls, row: Row) -> Self:
        faults = frozenset(code for code in row["warnings"] if spoils_output(code))
        figures = {}
        for metric in trial_metrics(row.model_kind):
            if metric.tolerance is not None and row[metric.key] is not None:
                figures[metric] = row[metric.key]
        return cls(faults, figures)

    def loss_since(self, earlier: Self) -> str | None:
        """Describe the first thing that has gone wrong since an earlier output, or return None."""
        for metric, now in self.figures.items():
            then = earlier.figures.get(metric, now)
            loss = then - now if metric.better == "higher" else now - then
            if loss > (metric.tolerance or 0):
                return f"{metric.title.lower()} went from {metric.show(then)} to {metric.show(now)}"
        if new_faults := self.faults - earlier.faults:
            return "it has " + " and ".join(sorted(new_faults))
        return None


@dataclass(frozen=True)
class Evidence:
    """A comparison that may show a slowdown."""

    scope: str
    """What it covers, in words that follow the name of the series, such as "over all prompts"."""
    comparison: Comparison
    needs_proof: bool
    """Whether its interval has to show a slowdown too, since one of many may pass the limit by chance."""
    details: Values
    """What --json says of it, if it fails the gate."""
    remark: str = ""
    """A further sentence for the reason, if it fails the gate."""


class NotJudged(Frozen):
    """A series that the gate could not judge, and why."""

    series: str
    reason: str


class Decision(Frozen):
    """The outcome of the gate, as --json shows it."""

    fail_slower: float
    """The limit, as a share."""
    passed: bool
    decided: bool
    """False where nothing speaks against a pass, but the data cannot rule a slowdown out."""
    trials_failed: bool
    output_broke: bool
    reasons: tuple[str, ...]
    """Why it did not pass, a sentence each."""
    failures: tuple[Values, ...]
    """The details of each slowdown among those reasons."""
    judged: tuple[str, ...]
    """The names of the series that were judged."""
    not_judged: tuple[NotJudged, ...]

    @property
    def heading(self) -> str:
        """The outcome in one sentence."""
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
        judged = "; ".join(self.judged) or "nothing"
        sentences = [f"Judged: {judged}."]
        names_by_reason = defaultdict(list)
        for left_out in self.not_judged:
            names_by_reason[left_out.reason].append(left_out.series)
        for reason, names in names_by_reason.items():
            listing = listed(names, _MOST_NAMED, separator="; ")
            sentences.append(f"Not judged, since {reason}: {listing}.")
        return sentences


class Gate:
    """Collects the reasons to fail, and the doubts about a pass. A gate that has judged nothing fails.

    `limit` is the share of speed that may be lost.
    """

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
        """Fail where a trial failed, or where a result is incomplete. `prefix` goes before each reason."""
        for finding in gate_findings(findings):
            self._reasons.append(prefix + finding.message)
            if finding.is_of(CASE_FAILED):
                self._trials_failed = True

    def check_output(self, name: str, earlier: Iterable[OutputState], now: OutputState) -> None:
        """Fail if the output of the row called `name` is worse `now` than in any of its `earlier` states."""
        for then in earlier:
            if loss := now.loss_since(then):
                self._reasons.append(f"The output of {name} has become wrong: {loss}.")
                self._output_broke = True
                return

    def check_speed(self, series: str, evidence: Iterable[Evidence], whole: Comparison) -> None:
        """Judge a series, and fail on the first evidence that is past the limit, with proof if it needs any.

        A pass is decided only if no evidence is past the limit, and the interval of the overall comparison
        `whole` rules out such a slowdown.
        """
        self._judged.append(series)
        if not whole.rules_out(self.limit):
            self._is_in_doubt = True
        for piece in evidence:
            comparison = piece.comparison
            if comparison.loss <= self.limit:
                continue
            self._is_in_doubt = True
            if comparison.is_surely_worse or not piece.needs_proof:
                self._reasons.append(_slowdown_in_words(series, piece))
                failure = {
                    "metric": comparison.metric.key,
                    **piece.details,
                    "ratio": comparison.ratio,
                    "speedup": comparison.speed_up,
                }
                self._failures.append(failure)
                return

    def fail_missing(self, series: str, reason: str) -> None:
        """Fail for something that was measured earlier, or should have been, and has no figure now."""
        self._not_judged.append(NotJudged(series=series, reason=reason))
        self._reasons.append(f"There is no {series}: {reason}.")

    def skip(self, series: str, reason: str, *, on_request: bool = False) -> None:
        """Skip a series with nothing to compare it to.

        A pass is then undecided, unless the series is left out `on_request` of the user.
        """
        self._not_judged.append(NotJudged(series=series, reason=reason))
        if not on_request:
            self._is_in_doubt = True

    def decide(self, *, is_too_early: bool = False) -> Decision:
        """Return the outcome.

        To have judged nothing is a failure, unless `is_too_early` says that a history is still too short.
        """
        reasons = list(dict.fromkeys(self._reasons))
        is_clear_pass = bool(self._judged) and not self._is_in_doubt
        decided = bool(reasons) or is_clear_pass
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
    """Word a slowdown. The verdict is quoted, so that the gate claims no more than the table beside it."""
    comparison = evidence.comparison
    sentence = (
        f"The {series} measured {comparison.loss:.1%} worse {evidence.scope}, which is past the limit. "
        f"That is {comparison.speed_up:.2f} times as fast ({comparison.interval_in_words}), "
        f'and the verdict is "{comparison.verdict}".'
    )
    return f"{sentence} {evidence.remark}".strip()
