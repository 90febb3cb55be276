"""What a run does where nothing says how much to measure, and with --isolate."""

import time

from tests.scripted import ScriptedBackend


def counts(results):
    return {(row["processes"], row["trials"], row["interval_basis"]) for row in results.rows}


def test_cheap_loading_gives_several_processes(run_scripted):
    assert counts(run_scripted(repeats=None, max_new_tokens=200)) == {(5, 5, "processes")}
    assert counts(run_scripted("two", repeats=None, max_new_tokens=200, threads=[1, 2])) == {
        (5, 5, "processes")
    }


def test_dear_loading_gives_one(run_scripted, monkeypatch):
    monkeypatch.setattr(ScriptedBackend, "load", lambda *_: time.sleep(0.2))
    assert counts(run_scripted(repeats=None, max_new_tokens=2, mode="fixed")) == {(1, 3, "single-process")}


def test_rounds_can_be_added_to_a_run_that_chose_its_own(run_scripted):
    run_scripted(repeats=None, max_new_tokens=200)
    assert counts(run_scripted(repeats=None, max_new_tokens=200, resume=True)) == {(5, 5, "processes")}
    assert counts(run_scripted(repeats=None, max_new_tokens=200, resume=True, rounds=7)) == {
        (7, 7, "processes")
    }


def test_each_length_can_have_a_process_of_its_own(run_scripted):
    for isolate, processes in ((False, 1), (True, 2)):
        trials = run_scripted(str(isolate), prompt=[], input_tokens=[8, 64], isolate=isolate).trial_frame()
        assert trials.process_id.nunique() == processes
        assert set(trials.groupby("prompt_id").process_id.nunique()) == {1}
