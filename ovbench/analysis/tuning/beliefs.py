"""How fast every candidate probably is, from noisy timings of a few: a Gaussian process over the settings.

A process takes seconds and is noisy, so most candidates are never run. Settings mostly multiply, which
lets each timing tell of every candidate that shares a setting with it.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from ovbench.analysis.tuning.candidates import Changes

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
_PRICE_OF_A_CHANGE = 0.004


class Beliefs:
    """Of the logarithm of speed."""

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
        everyone = list(self._index.values())
        lower = np.linalg.cholesky(self._prior(seen, seen, self._scale) + noise**2 * np.eye(len(seen)))
        self._explained = np.linalg.solve(lower, self._prior(seen, everyone, self._scale))
        self._means = self._explained.T @ np.linalg.solve(lower, values)
        self._means -= _PRICE_OF_A_CHANGE * np.array(list(map(len, self._index)))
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
