"""What a run does where nothing says how much to measure, and with --isolate."""


def counts(results):
    return {(row["processes"], row["trials"], row["interval_basis"]) for row in results.rows}


def test_a_run_ends_after_five_rounds_that_agree(run_scripted):
    assert counts(run_scripted(repeats=None, max_new_tokens=200, mode="fixed")) == {(5, 5, "processes")}
    two_cases = run_scripted("two", repeats=None, max_new_tokens=200, threads=[1, 2])
    assert counts(two_cases) == {(5, 5, "processes")}


def test_brief_work_is_repeated_in_each_process(run_scripted):
    assert counts(run_scripted(repeats=None, max_new_tokens=2, mode="fixed")) == {(5, 15, "processes")}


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
