"""How fast every candidate probably is, from noisy timings of a few: a Gaussian process over the settings.

A process takes seconds and is noisy, so most candidates are never run. Settings mostly multiply, which
lets each timing tell of every candidate that shares a setting with it.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from ovbench.features.tune.candidates import LOOKUP, Candidate, Changes, Rejection, arithmetic

Floats = NDArray[np.float64]
# What a change of each setting may be expected to do to the logarithm of speed. The data overrule it.
_EFFECTS = {"device": 0.7, "threads": 0.4, "weights": 0.3, "prompt_lookup": 0.3, "pinning": 0.06}
_OTHER_EFFECT = 0.12
_SPREAD = 0.5
_OWN_SPREAD = 0.015
_SCALES = (1.0, 2.0, 4.0)
_NOISES = (0.01, 0.025, 0.05, 0.09, 0.15, 0.25)
_USUAL_NOISE = 0.09
# Between equals, the one with fewer changes is preferred.
_PENALTY_PER_CHANGE = 0.004
DEFAULTS: Changes = frozenset()
_LEAST_EXPECTED_GAIN = 0.004
_MOST_ROUNDS = 6
_LARGE = {"weights", "device"}
# The likeliest causes of damage, in order.
_LIKELY_CAUSES = ("weights", "device", "kv_precision")


class SpeedModel:
    """The posterior of each candidate's logarithm of speed."""

    def __init__(self, space: Sequence[Changes], gains: Mapping[Changes, Sequence[float]]) -> None:
        self._index = {changes: number for number, changes in enumerate(dict.fromkeys([*space, *gains]))}
        axes = sorted({key for changes in self._index for key, _ in changes})
        codes: dict[object, int] = {}
        self._levels = np.array(
            [[codes.setdefault(dict(own).get(key), len(codes)) for key in axes] for own in self._index]
        )
        self._effects = np.array([_EFFECTS.get(key, _OTHER_EFFECT) for key in axes])
        seen = [self._index[changes] for changes, own in gains.items() for _ in own]
        values = np.array([gain for own in gains.values() for gain in own])
        self._scale, noise = max(
            itertools.product(_SCALES, _NOISES), key=lambda pair: self._evidence(seen, values, *pair)
        )
        every = list(self._index.values())
        lower = np.linalg.cholesky(self._prior(seen, seen, self._scale) + noise**2 * np.eye(len(seen)))
        self._explained = np.linalg.solve(lower, self._prior(seen, every, self._scale))
        self._means = self._explained.T @ np.linalg.solve(lower, values)
        self._means -= _PENALTY_PER_CHANGE * np.array(list(map(len, self._index)))
        self._variances = _SPREAD**2 + _OWN_SPREAD**2 - (self._explained**2).sum(axis=0)

    def mean(self, changes: Changes) -> float:
        return float(self._means[self._index[changes]])

    def variance(self, changes: Changes) -> float:
        return float(self._variances[self._index[changes]])

    def improvements(self, leader: Changes) -> dict[Changes, float]:
        """What may be expected from knowing whether each is faster than the leader."""
        at = self._index[leader]
        shared = self._prior([at], list(self._index.values()), self._scale)[0]
        shared -= self._explained[:, at] @ self._explained
        spread = np.sqrt(np.maximum(self._variances + self._variances[at] - 2 * shared, 1e-12))
        lead = (self._means - self._means[at]) / spread
        expected = spread * (lead * ndtr(lead) + np.exp(-(lead**2) / 2) / np.sqrt(2 * np.pi))
        return dict(zip(self._index, expected.tolist(), strict=True))

    def _prior(self, some: Sequence[int], others: Sequence[int], scale: float) -> Floats:
        differs = self._levels[some][:, None, :] != self._levels[others][None, :, :]
        distance = differs @ (scale * self._effects / _SPREAD) ** 2
        covariance: Floats = _SPREAD**2 * np.exp(-distance / 2) + _OWN_SPREAD**2 * (distance == 0)
        return covariance

    def _evidence(self, seen: Sequence[int], values: Floats, scale: float, noise: float) -> float:
        """The marginal likelihood, leaning to the usual noise and effects while there are few timings."""
        covariance = self._prior(seen, seen, scale) + noise**2 * np.eye(len(seen))
        misfit = values @ np.linalg.solve(covariance, values) + np.linalg.slogdet(covariance)[1]
        return float(-(misfit + np.log(noise / _USUAL_NOISE) ** 2 + 2 * np.log(scale)) / 2)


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
        self._model = SpeedModel(space, gains)
        self._ranking = sorted(filter(self._rounds, self._open), key=self._model.mean, reverse=True)

    def next_step(self) -> Step | None:
        """None once no candidate is likely to beat the leader."""
        if step := next(itertools.chain(self._first_timings(), self._isolating_steps()), None):
            return step
        leader = self._ranking[0]
        passed = {change for one in self._tried.values() if one.passed_quality for change in one.changes}
        unproven = {key for key, _ in arithmetic(leader) - passed}
        # A setting is scored once it leads, so that the budget does not go to a damaged model.
        if unproven & _LARGE or (unproven and self._rounds(leader) > 1):
            return Step("score", leader)
        expected = self._model.improvements(leader)
        rivals = [one for one in self._open if one != leader and self._rounds(one) < _MOST_ROUNDS]
        rival = max(rivals, key=expected.__getitem__, default=None)
        if rival is None or expected[rival] < _LEAST_EXPECTED_GAIN:
            return None if self._tried[leader].passed_quality else Step("score", leader)
        # It is their difference that is in doubt, and that may be the leader's part.
        repeatable = self._rounds(rival) and self._rounds(leader) < _MOST_ROUNDS
        return Step("time", max([rival, leader], key=self._model.variance) if repeatable else rival)

    def last_check(self) -> Step | None:
        """The score that the best challenger still lacks."""
        best = next(filter(None, self._ranking), None)
        return Step("score", best) if best and not self._tried[best].passed_quality else None

    def choice(self) -> Changes | None:
        """The best challenger whose quality is known, even where the defaults lead."""
        return next((one for one in self._ranking if one and self._tried[one].passed_quality), None)

    def _rounds(self, changes: Changes) -> int:
        return len(self._tried[changes].gains) if changes in self._tried else 0

    def _alone(self, changes: Changes) -> list[Changes]:
        """Each of these changes as a candidate of its own, where it is one."""
        order = sorted(
            changes, key=lambda one: ((*_LIKELY_CAUSES, one[0]).index(one[0]), one[0], str(one[1]))
        )
        return [own for change in order if (own := frozenset([change])) in self._open]

    def _first_timings(self) -> Iterator[Step]:
        """Other weights and devices matter most, and a device's first run shows its own defaults."""
        large = frozenset(change for one in self._open for change in one if change[0] in _LARGE)
        return (Step("time", one) for one in self._alone(large) if not self._rounds(one))

    def _isolating_steps(self) -> Iterator[Step]:
        """Which of a rejected candidate's changes is to blame, so that all that share it can be dropped."""
        for rejected, rejection in self._rejected:
            blamed = any(other.inherited and theirs < rejected for theirs, other in self._rejected)
            for alone in self._alone(rejected) if rejection.inherited and not blamed else ():
                if not rejection.is_by_score and not self._rounds(alone):
                    yield Step("time", alone)
                elif rejection.is_by_score and not (
                    alone in self._tried and self._tried[alone].passed_quality
                ):
                    yield Step("score", alone)


def _rules_out(rejected: Changes, rejection: Rejection, changes: Changes) -> bool:
    if rejection.inherited:
        return rejected <= changes
    if rejection.is_by_score:
        return rejected == arithmetic(changes)
    # Other threads would write the same text.
    return rejected == changes or (bool(arithmetic(rejected)) and _of_text(rejected) == _of_text(changes))


def _of_text(changes: Changes) -> Changes:
    return arithmetic(changes) | (changes & {LOOKUP})
