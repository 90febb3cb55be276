"""Where fixed mode met no end token, its trial stands for eos mode too."""

import pytest

from ovbench.report.results import analysis_of


def copies(results):
    return [trial for trial in analysis_of(results).trials if trial.copy_of]


def test_an_answer_without_an_end_is_generated_once(run_scripted):
    results = run_scripted(prompt="loop", repeats=2)
    fixed, eos = results.rows
    assert (eos["mode"], eos["trials"], len(copies(results))) == ("eos", 2, 2)
    assert all(eos[key] == fixed[key] for key in ("ttft_ms", "tpot_ms", "text", "finish_reason"))
    assert list(results.trial_frame().query("phase == 'measured'").is_copy) == [False, True, False, True]
    assert run_scripted(prompt="loop", repeats=2, resume=True).rows == results.rows


@pytest.mark.parametrize(
    "values",
    [
        {"prompt": "an answer with an end"},
        {"prompt": "its end is the last token", "max_new_tokens": 4},
        {"prompt": "loop", "stop_string": "x"},
        {"prompt": "loop", "mode": "eos"},
        {"prompt": "loop", "repeats": None, "duration": 0.01},
    ],
)
def test_other_work_is_measured(run_scripted, values):
    results = run_scripted(**values)
    assert results.rows[-1]["trials"]
    assert not copies(results)
