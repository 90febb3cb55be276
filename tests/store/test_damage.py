"""A trials.jsonl that was cut, doubled, emptied or swapped is not believed, in any format."""

import json
import shutil

import pytest

import ovbench
from ovbench.features.compare.gate import Criteria
from ovbench.features.compare.run import compare_sides
from ovbench.schema.errors import InputError
from ovbench.store.reader import read_store
from tests.builders import case, save, stored, timed, workload
from tests.release.surface import FROZEN


def result(folder, **speeds):
    return save(stored([*timed(case(), workload("p1")), *timed(case(), workload("p2"), **speeds)]), folder)


@pytest.fixture(params=["now", "1/run", "1/load", "1/quality", "1/failed"])
def folder(request, tmp_path):
    if request.param == "now":
        return result(tmp_path / "r")
    return shutil.copytree(FROZEN / request.param, tmp_path / "r")


def lines(folder):
    return (folder / "trials.jsonl").read_bytes().splitlines(keepends=True)


def rewrite(folder, content):
    (folder / "trials.jsonl").write_bytes(b"".join(content))


def codes(folder):
    return [finding["code"] for finding in ovbench.read_results(folder).findings]


def test_a_cut_at_any_line_end_raises_incomplete_run(folder):
    whole = lines(folder)
    assert "incomplete-run" not in codes(folder)
    for kept in range(len(whole)):
        rewrite(folder, whole[:kept])
        assert "incomplete-run" in codes(folder), kept
        assert not ovbench.read_results(folder).ok


def test_an_emptied_tuning_of_format_1_raises_incomplete_run(tmp_path):
    rewrite(shutil.copytree(FROZEN / "1/tune", tmp_path / "r"), [])
    assert "incomplete-run" in codes(tmp_path / "r")


def test_a_repeated_trial_counts_once_and_hides_no_lost_one(folder):
    before, whole = read_store(folder), lines(folder)
    rewrite(folder, whole * 2)
    assert read_store(folder) == before
    rewrite(folder, whole[:-1] * 2)
    assert read_store(folder).lost_trials == 1


@pytest.mark.parametrize("keep_own", [False, True])
def test_trials_of_another_run_of_the_same_plan_are_refused(tmp_path, keep_own):
    ours, other = result(tmp_path / "a"), result(tmp_path / "b", tok_s=50)
    old = shutil.copytree(FROZEN / "1/run", tmp_path / "old")
    later = [json.loads(line) | {"started_at": "2030-01-01T00:00:00.000+00:00"} for line in lines(old)]
    for folder, foreign in ((ours, lines(other)), (old, [f"{json.dumps(one)}\n".encode() for one in later])):
        rewrite(folder, lines(folder) * keep_own + foreign)
        with pytest.raises(InputError, match="holds trials of another run"):
            read_store(folder)


def test_a_cut_that_hides_a_slowdown_fails_the_gate(tmp_path):
    a, b = result(tmp_path / "a"), result(tmp_path / "b", tok_s=28)
    rewrite(b, lines(b)[:6])
    gate = compare_sides([str(a), str(b)], {}, Criteria(fail_slower="5%"))[0].gate
    assert not gate.passed
    assert gate.reasons[0].startswith("In B: trials.jsonl has lost 6 trials")


def test_the_report_of_lost_trials_is_not_written_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = result(tmp_path / "r")
    (folder / "trials.csv").write_text("all that is left")
    rewrite(folder, [])
    with pytest.raises(InputError, match="whose own report this one would replace"):
        ovbench.read_results(folder).write_report(folder)
    assert (ovbench.read_results(folder).write_report() / "report.html").exists()
    assert (folder / "trials.csv").read_text() == "all that is left"
