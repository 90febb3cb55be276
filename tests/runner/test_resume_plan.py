"""--resume goes by the whole plan."""

import json

import pytest

from ovbench.runner.resume import check_same_plan
from ovbench.schema.errors import InputError
from ovbench.schema.plan import Plan, parse_plan
from ovbench.schema.record import RunRecord


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def check(before, now, is_scored_apart=True, command=None):
    record = RunRecord(started_at="", command=command, plan=parse_plan({"models": "m", **before}))
    check_same_plan(record, parse_plan({"models": "m", **now}), is_scored_apart=is_scored_apart)


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        (
            {"duration": 0.1, "repeats": None},
            {"repeats": None},
            "had --duration 0.1s, and this command has no",
        ),
        ({"duration": 0.1, "repeats": None}, {"duration": "1m", "repeats": None}, "has --duration 60s"),
        ({"rounds": 1}, {"duration": "1s", "repeats": None}, "had no --duration"),
        ({}, {"cooldown": 1}, "had no --cooldown"),
        ({"isolate": True}, {}, "had --isolate on"),
        ({}, {"order": "by-prompt"}, "has --order by-prompt"),
        ({}, {"warm_up": "full"}, "has --warm-up full"),
        ({"rounds": 2}, {}, "had --rounds 2, and this command does not say how long"),
        ({"precision": "5%", "budget": 0.1}, {}, "had --precision 5% and --budget 0.1s"),
    ],
)
def test_another_plan_is_refused_and_changes_nothing(run_scripted, before, now, message):
    folder = run_scripted(**before).folder
    stored = contents(folder)
    with pytest.raises(InputError, match=message):
        run_scripted(resume=True, **now)
    assert contents(folder) == stored


def test_a_longer_timeout_is_taken(run_scripted):
    run_scripted()
    folder = run_scripted(resume=True, timeout="1h").folder
    assert json.loads((folder / "run.json").read_bytes())["plan"]["timeout"] == 3600


def test_a_prompt_file_may_have_moved(run_scripted, tmp_path):
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.txt").write_text("one two")
    first = run_scripted(prompts=tmp_path / "here/mine.txt")
    assert run_scripted(resume=True, prompts=tmp_path / "there/mine.txt").rows == first.rows


def test_a_reference_cannot_be_added_where_the_timed_trials_hold_its_figures():
    check({}, {"reference": "r"})
    for before, now in (
        ({}, {"reference": "r"}),
        ({"reference": "r"}, {}),
        ({"reference": "r"}, {"reference": "s"}),
    ):
        with pytest.raises(InputError, match="--reference"):
            check(before, now, is_scored_apart=False)


def test_scores_may_be_added_but_not_changed():
    check({}, {"quality": True, "window": 64})
    with pytest.raises(InputError, match="had --window 64, and this command has --window 32"):
        check({"window": 64}, {"window": 32})


def test_a_path_in_a_setting_is_compared_as_it_is_stored(monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    check({"set": {"CACHE_DIR": "~/cache"}}, {"set": {"CACHE_DIR": f"{tmp_path}/cache"}})
    with pytest.raises(InputError, match="has --set CACHE_DIR=~/other"):
        check({"set": {"CACHE_DIR": "~/cache"}}, {"set": {"CACHE_DIR": f"{tmp_path}/other"}})


def test_the_results_of_other_commands_are_not_resumed():
    with pytest.raises(InputError, match="can be resumed"):
        check({}, {}, command=("ovbench", "compare", "m"))
    with pytest.raises(InputError, match="can be resumed"):
        check_same_plan(RunRecord(started_at=""), Plan(models="m"), is_scored_apart=True)
