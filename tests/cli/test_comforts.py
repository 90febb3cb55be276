"""list, latest, completion, and compare from Python."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import ovbench
from ovbench.cli.main import main
from tests.builders import save
from tests.commands import program
from tests.report.samples import speeds


def started(result, day):
    return replace(
        result, record=result.record.model_copy(update={"started_at": f"{day}T00:00:00.000+00:00"})
    )


@pytest.fixture
def three(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, day, tok_s in (("results/z", "01", 50), ("mine", "03", 25), ("results/a", "02", 50)):
        save(started(speeds({"m": tok_s}), f"2026-02-{day}"), tmp_path / folder)
    return tmp_path


def printed(capsys, *words):
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_results_are_listed_by_when_they_ran(three, capsys):
    assert [Path(one["folder"]).as_posix() for one in printed(capsys, "list")["results"]] == [
        "results/z",
        "results/a",
        "mine",
    ]
    assert len(printed(capsys, "list", "results")["results"]) == 2
    assert main(["list"]) == 0
    assert "2026-02-03 00:00" in capsys.readouterr().out.splitlines()[-1]


def test_latest_is_the_newest_unless_a_folder_has_that_name(three, capsys):
    assert printed(capsys, "report", "latest")["results"] == "mine"
    assert printed(capsys, "compare", "results/z", "latest")["pairs"][0]["b"] == "mine"
    (three / "results/z").rename(three / "latest")
    assert printed(capsys, "report", "latest")["results"] == "latest"


def test_a_damaged_result_is_named_and_never_passed_over_for_an_older_one(three, capsys):
    (three / "mine/run.json").write_text("{", encoding="utf-8")
    assert main(["list"]) == 0
    assert f"{Path('mine/run.json')} is damaged" in capsys.readouterr().err
    with pytest.raises(ovbench.InputError, match=r"mine.run\.json is damaged"):
        ovbench.read_results("latest")


def test_latest_without_any_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ovbench.InputError, match="there is none"):
        ovbench.read_results("latest")


def test_compare_from_python_gives_what_json_prints(three, capsys):
    gated = printed(capsys, "compare", "mine", "results/z", "--fail-slower", "5%")
    assert ovbench.compare("mine", "results/z", fail_slower="5%") == gated
    assert not ovbench.compare(three / "results/z", "mine", fail_slower="5%")["gate"]["passed"]
    with pytest.raises(ovbench.InputError, match="nearest one is fail_slower"):
        ovbench.compare("results/z", "mine", fail_slowr="5%")


def test_bash_completes_a_command_and_an_option(capsys):
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out
    for words, expected in (("ovbench doc", "doctor"), ("ovbench run --wei", "--weights")):
        ask = f"COMP_WORDS=({words}); COMP_CWORD={words.count(' ')}; _ovbench; echo ${{COMPREPLY[@]}}"
        done = subprocess.run(
            [program("bash")], input=f"{script}\n{ask}", capture_output=True, text=True, check=False
        )
        assert done.stdout.split() == [expected]
