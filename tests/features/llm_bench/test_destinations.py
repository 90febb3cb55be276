"""-r, -rj and -od replace a plain file, and nothing that a run reads or that a result owns."""

import shlex
from pathlib import Path

import pytest

from ovbench.features.llm_bench.destinations import check_destinations
from ovbench.features.llm_bench.flags import parse_flags
from ovbench.schema.errors import InputError
from tests.features.llm_bench.reports import csv_text, one_run

FILES = ("old/run.json", "old/trials.jsonl", "model/config.json", "draft/config.json", "lora/a.safetensors")


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (*FILES, "m.gguf", "in.json", "plain/run.json", "model/earlier.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(csv_text(one_run()) if "earlier" in name else "{}")
    (tmp_path / "to-old").symlink_to("old")
    (tmp_path / "to-new.json").symlink_to("lb/run.json")
    (tmp_path / "hard.json").hardlink_to("in.json")
    return lambda words: check_destinations(parse_flags(["-m", "model", *shlex.split(words)]))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        *(
            (f"--out lb {words}", "belongs to the result folder")
            for words in (
                *("-rj lb/run.json", "-r lb/summary.csv", "-r lb/Trials.CSV", "-r lb/plots/speed.png"),
                *("-rj x/../lb/run.json", "-rj to-new.json", "-od lb/plots"),
                *("-rj old/run.json", "-r to-old/summary.csv", "-od old/plots/texts"),
            )
        ),
        *(
            (words, "is an input of this run")
            for words in (
                *("-pf in.json -rj ./in.json", "-lc in.json -rj hard.json", "--cb_config in.json -r in.json"),
                *("--sd_generation_config in.json -rj in.json", "-m label=m.gguf -r m.gguf"),
                *("-rj model/config.json", "--draft_model draft -rj draft/config.json"),
                "--lora lora -r lora/a.safetensors",
            )
        ),
        *(
            (words, "needs that path too")
            for words in (
                *("-r a -rj x/../a", "-r a -rj a/b", "-r a/b -rj a", "-r in.json -rj hard.json"),
                *("-r a -od a", "-r a -od a/b", "-r lb --out lb", "-rj a --out a/lb", "-r results"),
            )
        ),
    ],
)
def test_a_clash_is_refused(check, words, cause):
    if "to-" in words and not Path("to-old").is_symlink():
        pytest.skip("Wine makes no symbolic links")
    with pytest.raises(InputError, match=cause):
        check(words)


def test_other_names_beside_a_result_or_a_model_and_plain_files_are_taken(check):
    check("--out lb -r lb/mine.csv -rj old/mine.json -od lb")
    check("-r model/earlier.csv -rj model/new.json -od model")
    check("-r plain/summary.csv -rj plain/run.json -od plain")
