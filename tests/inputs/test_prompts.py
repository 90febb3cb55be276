"""The built-in suites, finding a suite or a file, and prompts given as text."""

import shutil
from pathlib import Path

import pytest

from ovbench.inputs import prompts
from ovbench.inputs.prompts import load_prompts, prompts_from_texts, suite_names
from ovbench.schema.case import Prompt
from ovbench.schema.errors import InputError
from tests.commands import ROOT

SUITES = ["chat", "code", "default", "multilingual", "summarize"]


@pytest.fixture(autouse=True)
def folder_with_a_prompt_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data", "mine.txt").write_text("Why?", encoding="utf-8")


def test_suite_names():
    assert suite_names() == SUITES


@pytest.mark.parametrize("suite", SUITES)
def test_suite_ids_are_names_that_fit_a_table(suite):
    ids = [prompt.id for prompt in load_prompts(suite)]
    assert len(ids) >= 3
    assert [name for name in ids if len(name) > 12 or name[1:].isdigit()] == []


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_reads_the_same_as_a_users_file(suite):
    assert load_prompts(suite) == load_prompts(str(ROOT / "prompts" / f"{suite}.jsonl"))


def test_suite_contents():
    assert load_prompts("default")[0] == Prompt(id="capital", turns=("What is the capital of France?",))
    assert [len(prompt.turns) for prompt in load_prompts("chat")] == [3, 3, 4, 2]
    assert Prompt(id="zh-short", turns=("中国的首都是哪座城市？",)) in load_prompts("Multilingual")


def test_an_installed_package_uses_its_own_suites(tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "ovbench" / "inputs"
    (package / "builtin").mkdir(parents=True)
    (package / "builtin" / "only.jsonl").write_text('{"prompt": "Why?"}\n')
    monkeypatch.setattr(prompts, "__file__", str(package / "prompts.py"))
    assert suite_names() == ["only"]
    assert load_prompts("only")[0].turns == ("Why?",)


def test_a_suite_wins_over_a_file_of_its_name():
    shutil.copy("data/mine.txt", "default")
    assert load_prompts("default")[0].id == "capital"
    assert load_prompts("./default")[0].turns == ("Why?",)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("sumarize", "summarize"),
        ("chat.jsonl", "chat"),
        ("data/mien.txt", Path("data", "mine.txt")),
        ("dta/mine.txt", Path("data", "mine.txt")),
    ],
)
def test_a_mistyped_name_gets_the_nearest(typed, meant):
    with pytest.raises(InputError) as refusal:
        load_prompts(typed)
    assert refusal.value.cause == f'there is no prompt file or suite "{typed}".'
    assert refusal.value.fix == f'Did you mean "{meant}"? The suites are: {", ".join(SUITES)}.'


@pytest.mark.parametrize("typed", ["", "What is 2 + 2?", "x" * 5000, "a\0b"], ids=range(4))
def test_a_name_like_no_other(typed):
    with pytest.raises(InputError, match="to give a prompt's text, use -p"):
        load_prompts(typed)


def test_texts_are_not_altered():
    assert prompts_from_texts([" a\r\n", "default"]) == (
        Prompt(id="p1", turns=(" a\r\n",)),
        Prompt(id="p2", turns=("default",)),
    )


@pytest.mark.parametrize(
    ("text", "cause"), [("", "is empty"), (" \n\u3000", "is empty"), ("K\udcf6ln", r"holds U\+DCF6")]
)
def test_bad_texts(text, cause):
    with pytest.raises(InputError, match=f"prompt 2 {cause}"):
        prompts_from_texts(["ok", text])
