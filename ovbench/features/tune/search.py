"""Decide what to try next: time the candidate that could be the fastest, and score the one that leads.

A candidate is a set of changes to the default settings. To score it is to measure its perplexity, which
depends only on `arithmetic(changes)`: those of its changes that can move a probability. A gain is the
logarithm of a speed-up. A rejection is inherited if it also holds for every candidate with more changes.
The leader is the best of the timed candidates so far. A rival is any other that may still win, and a
challenger is any but the defaults.

The search keeps no state. Each step follows from the stored trials alone, so any run can be resumed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from ovbench.features.tune.candidates import LOOKUP, Candidate, Changes, Rejection, arithmetic
from ovbench.features.tune.regression import Regression
from ovbench.schema.case import Scalar

DEFAULTS: Changes = frozenset()
# A rival is timed if, with this many standard errors in its favour, it would lead by `_LEAST_GAIN`.
_STANDARD_ERRORS_IN_FAVOUR = 1.5
_LEAST_GAIN = 0.02
_MOST_ROUNDS = 6
# Between equals, the one with fewer changes is preferred.
_PENALTY_PER_CHANGE = 0.004
_TRIED_FIRST = {"weights", "device"}
# The likeliest causes of damage, in order.
_LIKELY_CAUSES = ("weights", "device", "kv_precision")


@dataclass(frozen=True)
class Step:
    action: Literal["time", "score"]
    changes: Changes


class Search:
    """The state of the search among all of `space`, given what is known of the candidates in `tried`.

    Those must include the defaults, timed and not rejected.
    """

    def __init__(self, space: Sequence[Changes], tried: Iterable[Candidate]) -> None:
        self._tried = {candidate.changes: candidate for candidate in tried}
        self._rejected = _rejections(self._tried.values())
        self._open = [changes for changes in space if not self._is_ruled_out(changes)]
        """The candidates that may still win, whether they were tried or not."""
        gains = {}
        for candidate in self._tried.values():
            if not _is_flattered_by_a_loop(candidate):
                gains[candidate.changes] = candidate.gains
        self._regression = Regression(space, gains)
        timed = [changes for changes in self._open if self._rounds(changes)]
        self._ranking = sorted(timed, key=self._merit, reverse=True)

    def next_step(self) -> Step | None:
        """Return the next step, or None once the leader is scored and no rival is likely to beat it."""
        if step := self._first_timing() or self._isolating_step():
            return step
        leader = self._ranking[0]
        if self._needs_early_score(leader):
            return Step("score", leader)
        rival = self._best_rival(leader)
        if rival is None:
            return self._missing_score(leader)
        # The difference between the two is uncertain, so time the one that has had fewer rounds.
        if self._rounds(leader) < self._rounds(rival):
            return Step("time", leader)
        return Step("time", rival)

    def last_check(self) -> Step | None:
        """Return the step that scores the best challenger, or None if it has passed or there is none."""
        for changes in self._ranking:
            if changes != DEFAULTS:
                return self._missing_score(changes)
        return None

    def choice(self) -> Changes | None:
        """Return the best challenger whose quality is known, even where the defaults lead."""
        for changes in self._ranking:
            if changes != DEFAULTS and self._has_passed(changes):
                return changes
        return None

    def _rounds(self, changes: Changes) -> int:
        """Count the rounds in which a candidate was timed."""
        if changes not in self._tried:
            return 0
        return len(self._tried[changes].gains)

    def _has_passed(self, changes: Changes) -> bool:
        """Tell whether a candidate has a score and is not rejected."""
        return changes in self._tried and self._tried[changes].passed_quality

    def _missing_score(self, changes: Changes) -> Step | None:
        """Return the step that scores a candidate, or None if it has passed already."""
        if self._has_passed(changes):
            return None
        return Step("score", changes)

    def _is_ruled_out(self, changes: Changes) -> bool:
        return any(_rules_out(rejected, rejection, changes) for rejected, rejection in self._rejected)

    def _merit(self, changes: Changes) -> float:
        """Return what candidates are ranked by: the estimated gain, less a little for each change."""
        return self._regression.gain(changes) - _PENALTY_PER_CHANGE * len(changes)

    def _best_rival(self, leader: Changes) -> Changes | None:
        """Return the candidate that could be furthest ahead of the leader, if that is enough to matter."""
        best_case_merits = {}
        for changes in self._open:
            if changes != leader and self._rounds(changes) < _MOST_ROUNDS:
                margin = _STANDARD_ERRORS_IN_FAVOUR * self._regression.standard_error(changes, leader)
                # Rounded, so that a tie goes to the earlier candidate on every machine.
                best_case_merits[changes] = round(self._merit(changes) + margin, 9)
        if not best_case_merits:
            return None
        rival = max(best_case_merits, key=lambda changes: best_case_merits[changes])
        if best_case_merits[rival] < self._merit(leader) + _LEAST_GAIN:
            return None
        return rival

    def _needs_early_score(self, leader: Changes) -> bool:
        """Say whether to score the leader now, so that the budget does not go to a damaged model.

        Only changes that no passed candidate has are in doubt. Other weights or another device are scored at
        once, and any other change after the leader's second round.
        """
        unproven = arithmetic(leader)
        for candidate in self._tried.values():
            if candidate.passed_quality:
                unproven -= candidate.changes
        if any(key in _TRIED_FIRST for key, _ in unproven):
            return True
        return bool(unproven) and self._rounds(leader) > 1

    def _first_timing(self) -> Step | None:
        """Return a step that times other weights or another device alone, or None once all have been timed.

        These changes matter most. Timing a device alone also shows which settings it chooses by itself.
        """
        all_changes = DEFAULTS.union(*self._open)
        for single in self._singles(all_changes):
            [(key, _)] = single
            if key in _TRIED_FIRST and not self._rounds(single):
                return Step("time", single)
        return None

    def _isolating_step(self) -> Step | None:
        """Return a step that tries one change of a rejected candidate alone, or None if none is needed.

        Once the harmful change is found, all the candidates that share it are ruled out.
        """
        harmful = [rejected for rejected, rejection in self._rejected if rejection.inherited]
        for rejected, rejection in self._rejected:
            is_explained = any(part < rejected for part in harmful)
            if is_explained or not rejection.inherited:
                continue
            for single in self._singles(rejected):
                if rejection.is_by_score and not self._has_passed(single):
                    return Step("score", single)
                if not rejection.is_by_score and not self._rounds(single):
                    return Step("time", single)
        return None

    def _singles(self, changes: Changes) -> list[Changes]:
        """List the open candidates that make just one of these changes, the likeliest to harm first."""
        singles = [frozenset([change]) for change in sorted(changes, key=_order_of_suspicion)]
        return [single for single in singles if single in self._open]


def _order_of_suspicion(change: tuple[str, Scalar]) -> tuple[int, str, str]:
    """Give the key that sorts the likely causes of damage first, and the other changes by name."""
    key, value = change
    rank = len(_LIKELY_CAUSES)
    if key in _LIKELY_CAUSES:
        rank = _LIKELY_CAUSES.index(key)
    return rank, key, str(value)


def _rejections(tried: Iterable[Candidate]) -> list[tuple[Changes, Rejection]]:
    """Pair each rejection with the changes that may have caused it."""
    rejections = []
    for candidate in tried:
        if rejection := candidate.rejection:
            suspects = arithmetic(candidate.changes) if rejection.is_by_score else candidate.changes
            rejections.append((suspects, rejection))
    return rejections


def _is_flattered_by_a_loop(candidate: Candidate) -> bool:
    """Tell whether a candidate's timings are of prompt lookup on degenerate text, which is far too fast."""
    rejection = candidate.rejection
    return rejection is not None and rejection.kind == "degenerate" and LOOKUP in candidate.changes


def _rules_out(rejected: Changes, rejection: Rejection, changes: Changes) -> bool:
    """Say whether the rejection of one candidate holds for another too."""
    if rejection.inherited:
        return rejected <= changes
    if rejection.is_by_score:
        return rejected == arithmetic(changes)
    if rejected == changes:
        return True
    # The rejection was for the answer's text, which settings such as the number of threads do not alter.
    return bool(arithmetic(rejected)) and _text_changes(rejected) == _text_changes(changes)


def _text_changes(changes: Changes) -> Changes:
    """Keep the changes that can alter an answer's text."""
    return arithmetic(changes) | (changes & {LOOKUP})
