"""The estimates that guide the search, against speeds that are known."""

import itertools

import pytest

from ovbench.features.tune.regression import Regression

DEFAULTS = frozenset()
THREADS, ATTENTION = frozenset([("threads", 2)]), frozenset([("attention", "SDPA")])
BOTH = THREADS | ATTENTION
SPACE = [DEFAULTS, THREADS, ATTENTION, BOTH]


def fitted(gains, rounds=6):
    return Regression(SPACE, {changes: [gain] * rounds for changes, gain in gains.items()})


def test_an_untimed_candidate_gets_the_sum_of_its_changes():
    regression = fitted({DEFAULTS: 0, THREADS: 0.3, ATTENTION: -0.1})
    assert regression.gain(BOTH) == pytest.approx(0.2, abs=0.005)


def test_timings_of_a_pair_overrule_the_sum():
    gains = {DEFAULTS: 0, THREADS: 0.3, ATTENTION: -0.1, BOTH: 0.5}
    regression = fitted(gains)
    assert {changes: regression.gain(changes) for changes in SPACE} == pytest.approx(gains, abs=0.01)


def test_the_doubt_in_a_difference_is_that_of_two_means():
    scattered = list(itertools.islice(itertools.cycle([0.05, -0.05]), 200))
    regression = Regression(SPACE, {DEFAULTS: scattered, THREADS: scattered})
    assert regression.standard_error(THREADS, DEFAULTS) == pytest.approx(0.05 * (2 / 200) ** 0.5, rel=0.03)
    assert regression.standard_error(ATTENTION, DEFAULTS) > 0.1
