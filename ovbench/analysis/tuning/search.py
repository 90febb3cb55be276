"""What to try next. It follows from the trials so far, so a resumed search goes on where it was."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ovbench.analysis.tuning.beliefs import Beliefs
from ovbench.analysis.tuning.candidates import LOOKUP, Candidate, Changes, Rejection, arithmetic

DEFAULTS: Changes = frozenset()
_WORTH_A_PROCESS = 0.004
_MOST_ROUNDS = 6
_LARGE = {"weights", "device"}
# The likeliest causes of damage, in order.
_SUSPECTS = ("weights", "device", "kv_precision")


@dataclass(frozen=True)
class Step:
    action: Literal["time", "score"]
    changes: Changes


class Search:
    """`tried` must hold the defaults, timed and not rejected."""

    def __init__(self, space: Sequence[Changes], tried: Iterable[Candidate]) -> None:
        self._tried = {candidate.changes: candidate for candidate in tried}
        self._rejected = [
            (arithmetic(changes) if one.rejection.is_by_score else changes, one.rejection)
            for changes, one in self._tried.items()
            if one.rejection
        ]
        self._open = [one for one in space if not any(_rules_out(*each, one) for each in self._rejected)]
        # A loop makes prompt lookup look fast.
        gains = {
            changes: one.gains
            for changes, one in self._tried.items()
            if not (one.rejection and one.rejection.kind == "degenerate" and LOOKUP in changes)
        }
        self._beliefs = Beliefs(space, gains)
        self._ranking = sorted(filter(self._rounds, self._open), key=self._beliefs.mean, reverse=True)

    def next_step(self) -> Step | None:
        """None once no candidate is likely to beat the leader."""
        for step in (*self._first_looks(), *self._inquiries()):
            return step
        leader = self._ranking[0]
        passed = {change for one in self._tried.values() if one.is_cleared for change in one.changes}
        unproven = {key for key, _ in arithmetic(leader) - passed}
        # A setting is scored once it leads, so that the budget does not go to a damaged model.
        if unproven & _LARGE or (unproven and self._rounds(leader) > 1):
            return Step("score", leader)
        expected = self._beliefs.improvements(leader)
        rivals = [one for one in self._open if one != leader and self._rounds(one) < _MOST_ROUNDS]
        rival = max(rivals, key=expected.__getitem__, default=None)
        if rival is None or expected[rival] < _WORTH_A_PROCESS:
            return None if self._tried[leader].is_cleared else Step("score", leader)
        # It is their difference that is in doubt, and that may be the leader's part.
        repeatable = self._rounds(rival) and self._rounds(leader) < _MOST_ROUNDS
        return Step("time", max([rival, leader], key=self._beliefs.variance) if repeatable else rival)

    def last_check(self) -> Step | None:
        """The score that the best challenger still lacks."""
        best = next(filter(None, self._ranking), None)
        return Step("score", best) if best and not self._tried[best].is_cleared else None

    def choice(self) -> Changes | None:
        """The best challenger whose quality is known, even where the defaults lead."""
        return next((one for one in self._ranking if one and self._tried[one].is_cleared), None)

    def _rounds(self, changes: Changes) -> int:
        return len(self._tried[changes].gains) if changes in self._tried else 0

    def _alone(self, changes: Changes) -> list[Changes]:
        """Each of these changes as a candidate of its own, where it is one."""
        order = sorted(changes, key=lambda one: ((*_SUSPECTS, one[0]).index(one[0]), one[0], str(one[1])))
        return [own for change in order if (own := frozenset([change])) in self._open]

    def _first_looks(self) -> Iterator[Step]:
        """Other weights and devices matter most, and a device's first run shows its own defaults."""
        large = frozenset(change for one in self._open for change in one if change[0] in _LARGE)
        return (Step("time", one) for one in self._alone(large) if not self._rounds(one))

    def _inquiries(self) -> Iterator[Step]:
        """Which of a rejected candidate's changes is to blame, so that all that share it can be dropped."""
        for guilty, rejection in self._rejected:
            blamed = any(other.inherited and theirs < guilty for theirs, other in self._rejected)
            for alone in self._alone(guilty) if rejection.inherited and not blamed else ():
                if not rejection.is_by_score and not self._rounds(alone):
                    yield Step("time", alone)
                elif rejection.is_by_score and not (alone in self._tried and self._tried[alone].is_cleared):
                    yield Step("score", alone)


def _rules_out(guilty: Changes, rejection: Rejection, changes: Changes) -> bool:
    if rejection.inherited:
        return guilty <= changes
    if rejection.is_by_score:
        return guilty == arithmetic(changes)
    # Other threads would write the same text.
    return guilty == changes or (bool(arithmetic(guilty)) and _of_text(guilty) == _of_text(changes))


def _of_text(changes: Changes) -> Changes:
    return arithmetic(changes) | (changes & {LOOKUP})
