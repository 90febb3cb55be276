"""What a run does where nothing says how much to measure, and with --isolate."""

import itertools

import pytest

from tests.in_process import crash
from tests.scripted import ScriptedBackend


def counts(results):
    return {(row["processes"], row["trials"], row["interval_basis"]) for row in results.rows}


def test_a_run_ends_after_five_rounds_that_agree(run_scripted):
    """The last two of them are short."""
    assert counts(run_scripted(repeats=None, max_new_tokens=200, mode="fixed")) == {(5, 3, "processes")}
    two_cases = run_scripted("two", repeats=None, max_new_tokens=200, threads=[1, 2], mode="fixed")
    assert counts(two_cases) == {(5, 3, "processes")}


def test_brief_work_is_repeated_in_each_process(run_scripted):
    assert counts(run_scripted(repeats=None, max_new_tokens=2, mode="fixed")) == {(5, 15, "processes")}


def test_rounds_can_be_added_to_a_run_that_chose_its_own(run_scripted):
    values = {"repeats": None, "max_new_tokens": 200, "mode": "fixed"}
    run_scripted(**values)
    assert counts(run_scripted(resume=True, **values)) == {(5, 3, "processes")}
    assert counts(run_scripted(resume=True, rounds=7, **values)) == {(7, 5, "processes")}


def test_resume_clears_a_crash_in_a_short_round(run_scripted, monkeypatch):
    generate = ScriptedBackend.generate
    short_trials = itertools.count(1)

    def crash_in_the_last_short_trial(self, workload, *arguments):
        if workload.max_new_tokens == 16 and next(short_trials) == 2:
            crash(3)
        return generate(self, workload, *arguments)

    monkeypatch.setattr(ScriptedBackend, "generate", crash_in_the_last_short_trial)
    values = {"repeats": None, "max_new_tokens": 200, "mode": "fixed"}
    assert not run_scripted(**values).ok
    resumed = run_scripted(resume=True, **values)
    (row,) = resumed.rows
    assert resumed.ok
    assert (row["processes"], row["failed_trials"], row["output_tokens"]) == (5, 1, 200)
    assert row["tpot_ms"] == pytest.approx(10)


def test_each_length_can_have_a_process_of_its_own(run_scripted):
    for isolate, processes in ((False, 1), (True, 2)):
        trials = run_scripted(str(isolate), prompt=[], input_tokens=[8, 64], isolate=isolate).trial_frame()
        assert trials.process_id.nunique() == processes
        assert set(trials.groupby("prompt_id").process_id.nunique()) == {1}


def test_resume_loads_again_where_a_later_round_failed_to(run_scripted, monkeypatch):
    loads = itertools.count(1)

    def load(self, demand):
        if next(loads) == 3:
            raise RuntimeError("no room just now")

    monkeypatch.setattr(ScriptedBackend, "load", load)
    values = {"repeats": None, "max_new_tokens": 200, "mode": "fixed"}
    assert not run_scripted(**values).ok
    resumed = run_scripted(resume=True, **values)
    assert (resumed.ok, counts(resumed)) == (True, {(5, 3, "processes")})


def test_resume_clears_a_crash_in_a_trial_for_the_first_token(run_scripted, monkeypatch):
    generate, calls = ScriptedBackend.generate, itertools.count(1)

    def crash_after_the_first_trial(self, *arguments):
        if next(calls) == 3:
            crash(3)
        return generate(self, *arguments)

    monkeypatch.setattr(ScriptedBackend, "generate", crash_after_the_first_trial)
    values = {"repeats": None, "max_new_tokens": 200, "mode": "fixed"}
    first = run_scripted(**values)
    assert (first.ok, first.rows[0]["processes"]) == (False, 5)
    assert run_scripted(resume=True, **values).ok
