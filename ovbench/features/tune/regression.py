"""Estimate the speed of every candidate from noisy timings of a few, by ridge regression.

A candidate is a set of changes to the default settings, and their effects on speed mostly multiply. So the
logarithm of its speed is taken as a sum, with one effect for each of its changes and one for each pair of
them, and a timing tells of every candidate that shares a change.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ovbench.features.tune.candidates import Changes

Gains = Mapping[Changes, Sequence[float]]
"""For each timed candidate and each of its rounds, the logarithm of its speed over the defaults'."""

# How large an effect is expected to be, until timings say otherwise.
_MAJOR_SETTINGS = {"device", "weights", "threads", "prompt_lookup"}
_MAJOR_EFFECT = 0.3
_MINOR_EFFECT = 0.15
# The prior for the noise: the gains of two processes of one candidate differ by this much on a shared
# machine. It weighs as much as two repeated timings.
_USUAL_NOISE = 0.09
_USUAL_NOISE_WEIGHT = 2


class Regression:
    """The estimated gain of each candidate, and how sure the differences between them are."""

    def __init__(self, space: Sequence[Changes], gains: Gains) -> None:
        """Fit the effects to the timings in `gains`. `space` is all the candidates to give estimates for."""
        self._terms = _terms_of([*space, *gains])
        timed_terms = []
        timed_gains = []
        for changes, rounds in gains.items():
            for gain in rounds:
                timed_terms.append(self._terms[changes])
                timed_gains.append(gain)
        design = np.array(timed_terms)
        variance = _noise(gains) ** 2
        ridge_penalty = np.eye(design.shape[1])
        self._covariance = np.linalg.inv(design.T @ design / variance + ridge_penalty)
        self._effects = self._covariance @ design.T @ np.array(timed_gains) / variance

    def gain(self, changes: Changes) -> float:
        """Estimate the logarithm of a candidate's speed over the defaults'."""
        return float(self._terms[changes] @ self._effects)

    def standard_error(self, first: Changes, second: Changes) -> float:
        """Return the standard error of the difference between two candidates' gains."""
        difference = self._terms[first] - self._terms[second]
        return math.sqrt(difference @ self._covariance @ difference)


def _terms_of(candidates: Sequence[Changes]) -> dict[Changes, NDArray[np.float64]]:
    """Give each candidate its row of the regression, with a column for each group of changes.

    A row holds the expected size of the effect of each group that the candidate has, and else 0. With that
    scaling, one ridge penalty fits all columns.
    """
    groups = {changes: _groups(changes) for changes in candidates}
    distinct = dict.fromkeys(itertools.chain.from_iterable(groups.values()))
    columns = {group: column for column, group in enumerate(distinct)}
    sizes = {group: _expected_effect(group) for group in distinct}
    terms = {}
    for changes in candidates:
        row = np.zeros(len(columns))
        for group in groups[changes]:
            row[columns[group]] = sizes[group]
        terms[changes] = row
    return terms


def _groups(changes: Changes) -> list[Changes]:
    """List each change, each pair of changes, and the empty group, whose effect is the defaults' speed."""
    ordered = sorted(changes)
    singles = [frozenset([change]) for change in ordered]
    pairs = [frozenset(pair) for pair in itertools.combinations(ordered, 2)]
    return [frozenset(), *singles, *pairs]


def _expected_effect(group: Changes) -> float:
    """Return the size that a group's effect is expected to have. A pair's is less than either part's."""
    if not group:
        return 1.0
    sizes = []
    for key, _ in group:
        size = _MAJOR_EFFECT if key in _MAJOR_SETTINGS else _MINOR_EFFECT
        sizes.append(size)
    if len(sizes) == 1:
        return sizes[0]
    return 2 * math.prod(sizes)


def _noise(gains: Gains) -> float:
    """Estimate the standard deviation of one timing, from the candidates that were timed repeatedly."""
    sum_of_squares = _USUAL_NOISE_WEIGHT * _USUAL_NOISE**2
    degrees_of_freedom = _USUAL_NOISE_WEIGHT
    for rounds in gains.values():
        if len(rounds) > 1:
            sum_of_squares += len(rounds) * float(np.var(rounds))
            degrees_of_freedom += len(rounds) - 1
    return math.sqrt(sum_of_squares / degrees_of_freedom)
