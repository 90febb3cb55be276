"""The search by itself, on made-up machines with the noise of real ones."""

import itertools
import math
import random
import statistics
from dataclasses import replace

import pytest

from ovbench.analysis.names import case_names
from ovbench.features.tune.candidates import Candidate, Rejection, arithmetic
from ovbench.features.tune.search import DEFAULTS, Search, Step
from tests import builders

AXES = {
    "weights": ["int4"],
    "threads": [4, 6],
    "pinning": [False],
    "attention": ["SDPA"],
    "kv_precision": ["f16", "u4"],
    "GROUP": [0, 64],
}
LEVELS = [[None, *((key, value) for value in values)] for key, values in AXES.items()]
SPACE = [frozenset(filter(None, levels)) for levels in itertools.product(*LEVELS)]


def play(speed, *, seed=0, noise=0.09, steps=40, loss=lambda changes: 0, fails=lambda changes: False):
    """The choice, and the steps that led to it. `speed` gives a logarithm."""
    chance, tried, taken = random.Random(seed), {}, []
    step = Step("time", DEFAULTS)
    while step:
        taken.append(step)
        one = tried.setdefault(step.changes, Candidate(step.changes))
        if fails(step.changes):
            tried[step.changes] = replace(one, rejection=Rejection("failed", "", inherited=True))
        elif step.action == "time":
            tried[step.changes] = replace(one, gains=(*one.gains, chance.gauss(speed(step.changes), noise)))
        scored = {DEFAULTS, *(arithmetic(each.changes) for each in taken if each.action == "score")}
        for changes in (changes for changes in tried if arithmetic(changes) in scored):
            rejection = (
                Rejection("quality", "", inherited=True) if loss(changes) else tried[changes].rejection
            )
            tried[changes] = replace(tried[changes], perplexity_change=loss(changes), rejection=rejection)
        search = Search(SPACE, tried.values())
        step = (search.next_step() if len(taken) < steps else None) or search.last_check()
    return search.choice(), taken


def adding(effects):
    return lambda changes: sum(math.log(effects.get(change, 1)) for change in changes)


def test_it_comes_close_to_the_best_of_216_with_40_steps_despite_noise():
    def shortfall(seed):
        chance = random.Random(seed)
        speed = adding({level: chance.lognormvariate(0, 0.15) for axis in LEVELS for level in axis[1:]})
        return max(map(speed, SPACE)) - speed(play(speed, seed=seed)[0])

    shortfalls = [shortfall(seed) for seed in range(20)]
    assert statistics.fmean(shortfalls) < 0.03
    assert sum(each < 0.05 for each in shortfalls) >= 16


def test_it_finds_a_setting_that_helps_only_beside_another():
    pair = {("attention", "SDPA"), ("GROUP", 0)}
    choice, _ = play(lambda changes: 0.1 * len(pair & changes) + 0.3 * (pair <= changes), noise=0.05)
    assert pair <= choice


def test_poor_settings_get_few_processes():
    _, taken = play(adding({("threads", 4): 0.5, ("attention", "SDPA"): 1.1}))
    assert len(taken) >= 20
    assert sum(("threads", 4) in step.changes for step in taken) <= 2


@pytest.mark.parametrize("culprit", [("weights", "int4"), ("kv_precision", "u4")])
def test_a_fast_setting_that_does_damage_is_singled_out_and_dropped(culprit):
    speed = adding({culprit: 2, ("attention", "SDPA"): 1.3})
    choice, taken = play(speed, loss=lambda changes: 0.5 * (culprit in changes))
    assert ("attention", "SDPA") in choice
    assert culprit not in choice
    blamed = taken.index(Step("score", frozenset([culprit])))
    assert not any(culprit in step.changes for step in taken[blamed + 1 :])


def test_a_setting_that_does_not_load_is_singled_out_and_dropped():
    culprit = ("attention", "SDPA")
    choice, taken = play(adding({("GROUP", 0): 1.4}), fails=lambda changes: culprit in changes)
    assert ("GROUP", 0) in choice
    assert 1 <= sum(culprit in step.changes for step in taken) <= 2


def test_on_a_quiet_machine_it_ends_by_itself_with_no_needless_change():
    choice, taken = play(adding({("GROUP", 64): 1.3}), noise=0, steps=500)
    assert choice == {("GROUP", 64)}
    assert len(taken) < len(SPACE) / 2


def test_it_goes_on_from_timings_that_it_would_not_have_chosen():
    """A stored run may have been searched in another order, and with a candidate that was dropped since."""
    winner = frozenset([("attention", "SDPA"), ("GROUP", 0), ("threads", 6)])
    tried = [
        Candidate(DEFAULTS, (0.0,), perplexity_change=0),
        Candidate(winner, (0.5,) * 7),
        Candidate(frozenset([("weights", "int4")]), (-0.3,)),
        Candidate(frozenset([("kv_precision", "u8")]), (0.9,), perplexity_change=0),
        Candidate(frozenset([("pinning", False)]), perplexity_change=0),
    ]
    assert Search(SPACE, tried).next_step() == Step("score", winner)


def test_a_property_that_one_candidate_leaves_to_the_runtime_is_in_the_other_name():
    cases = {"a": builders.case(), "b": builders.case(properties={"GROUP": 0})}
    assert case_names(cases) == {"a": "m", "b": "m GROUP=0"}
