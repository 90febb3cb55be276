"""What to try next. It follows from the trials so far, so a resumed search goes on where it was."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ovbench.analysis.tuning.beliefs import Beliefs
from ovbench.analysis.tuning.candidates import LOOKUP, Candidate, Changes, arithmetic

DEFAULTS: Changes = frozenset()
_WORTH_A_PROCESS = 0.004
_MOST_ROUNDS = 6
# The likeliest causes of damage, in order.
_SUSPECTS = ("weights", "device", "kv_precision")


@dataclass(frozen=True)
class Step:
    action: Literal["time", "score"]
    changes: Changes


class Search:
    """`tried` must hold the defaults, timed."""

    def __init__(self, space: Sequence[Changes], tried: Iterable[Candidate]) -> None:
        self._tried = {candidate.changes: candidate for candidate in tried}
        self._rejected = [one for one in self._tried.values() if one.rejection and one.changes]
        self._open = [changes for changes in space if not self._is_ruled_out(changes)]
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
        # A setting is scored as soon as it leads, so that the budget does not go to a damaged model.
        if not arithmetic(leader) <= passed:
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

    def _is_ruled_out(self, changes: Changes) -> bool:
        for one in self._rejected:
            assert one.rejection
            by_score = one.rejection.kind in ("quality", "unscored")
            theirs, ours = (arithmetic(each) if by_score else each for each in (one.changes, changes))
            if theirs == ours or (one.rejection.inherited and theirs <= ours):
                return True
            # Other threads would write the same text.
            if (
                one.rejection.kind == "degenerate"
                and arithmetic(changes)
                and _of_text(ours) == _of_text(theirs)
            ):
                return True
        return False

    def _alone(self, changes: Changes) -> list[Changes]:
        """Each of these changes as a candidate of its own, where it is one."""
        order = sorted(changes, key=lambda one: ((*_SUSPECTS, one[0]).index(one[0]), one[0], str(one[1])))
        return [own for change in order if (own := frozenset([change])) in self._open]

    def _first_looks(self) -> Iterator[Step]:
        """Other weights and devices matter most, and a device's first run shows its own defaults."""
        large = frozenset(change for one in self._open for change in one if change[0] in _SUSPECTS[:2])
        return (Step("time", one) for one in self._alone(large) if not self._rounds(one))

    def _inquiries(self) -> Iterator[Step]:
        """Which of a rejected candidate's changes is to blame, so that all that share it can be dropped."""
        for one in self._rejected:
            assert one.rejection
            by_score = one.rejection.kind in ("quality", "unscored")
            changes = arithmetic(one.changes) if by_score else one.changes
            blamed = any(
                other.rejection and other.rejection.inherited and other.changes < changes
                for other in self._rejected
            )
            for alone in self._alone(changes) if one.rejection.inherited and not blamed else ():
                if by_score and not (alone in self._tried and self._tried[alone].is_cleared):
                    yield Step("score", alone)
                elif not by_score and not self._rounds(alone):
                    yield Step("time", alone)


def _of_text(changes: Changes) -> Changes:
    return arithmetic(changes) | (changes & {LOOKUP})
