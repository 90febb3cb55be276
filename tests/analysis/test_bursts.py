"""Which steps are set aside, and what stands in for them."""

import numpy as np
import pytest

from ovbench.analysis.bursts import count_stretches, slow_steps, without_bursts


def trials(count=4, steps=100):
    return [np.full(steps, 10.0) for _ in range(count)]


def calm_totals(steps):
    return [None if one is None else one.sum() for one in without_bursts(steps, slow_steps(steps))]


def test_a_burst_is_set_aside_and_nothing_else():
    steps = trials()
    steps[1][30:60] *= 2
    masks = slow_steps(steps)
    assert [list(np.flatnonzero(mask)) for mask in masks] == [[], list(range(30, 60)), [], []]
    assert calm_totals(steps) == [1000] * 4


def test_the_first_trial_has_nothing_to_be_held_against():
    steps = trials(1)
    steps[0][30:60] *= 2
    assert calm_totals(steps) == [1300]


@pytest.mark.parametrize("own", [slice(50, 51), slice(45, 58), slice(50, None)])
def test_a_cost_that_recurs_stays_also_under_a_burst(own):
    steps = trials()
    for one in steps:
        one[own] *= 5
    truth = steps[0].sum()
    steps[0][40:65] *= 2
    assert calm_totals(steps) == pytest.approx([truth] * 4, rel=0.01)


def test_stalls_of_a_few_steps_stay_wherever_they_fall():
    steps = trials()
    steps[0][10] = steps[0][40] = steps[1][70:74] = 200
    assert calm_totals(steps) == [1380, 1760, 1000, 1000]


def test_bursts_that_overlap_in_all_trials_are_no_cost_of_the_model():
    steps = trials(2)
    steps[0][20:60] *= 2
    steps[1][40:80] *= 2
    assert calm_totals(steps) == [1000, 1000]


def test_a_trial_that_was_never_calm_gives_no_speed():
    steps = trials(3)
    steps[2] *= 2
    assert calm_totals(steps) == [1000, 1000, None]


def test_an_answer_that_slows_as_it_grows_keeps_its_mean():
    steps = [np.linspace(10, 30, 2000) for _ in range(4)]
    steps[0][1500:1900] *= 2
    steps[1][100:500] *= 2
    assert calm_totals(steps) == pytest.approx([40_000] * 4, rel=0.02)


def test_stretches_are_counted():
    assert count_stretches(np.array([True, True, False, True, False, False, True])) == 3
    assert count_stretches(np.array([], dtype=bool)) == 0


@pytest.mark.parametrize("seed", range(30))
def test_any_trials_keep_their_calm_steps_and_scale_with_the_unit(seed):
    chance = np.random.default_rng(seed)
    steps = [chance.lognormal(2, 0.1, chance.integers(0, 60)) for _ in range(chance.integers(1, 14))]
    for one in steps:
        one[chance.integers(60) :][: chance.integers(30)] *= chance.uniform(1, 3)
    masks = slow_steps(steps)
    for before, slow, after in zip(steps, masks, without_bursts(steps, masks), strict=True):
        if after is not None:
            assert np.array_equal(after[~slow], before[~slow])
            assert (after > 0).all()
    in_other_units = slow_steps([1024 * one for one in steps])
    assert all(map(np.array_equal, masks, in_other_units))
