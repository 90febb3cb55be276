"""The whole workflow, on a model whose probabilities are known."""

import json
import math
import shutil

import pytest

from ovbench import read_results
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from tests.commands import stored_trials
from tests.features.quality.scripted_runtime import RUNTIME

# After its first letter: 40 of a and 20 of b.
TEXT = "d" + "aab" * 20


@pytest.fixture
def score(scripted_runtime, scripted_ir, tmp_path):
    def run(labels=("m",), text=TEXT, items=(), resume=False, **values):
        (tmp_path / "text.txt").write_text(text or "")
        (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
        files = {"text": None if text is None else tmp_path / "text.txt"}
        files["choices"] = tmp_path / "items.jsonl" if items else None
        models = [f"{label}={scripted_ir}" for label in labels]
        plan = parse_plan({"models": models, "speed": False, **files, **values})
        return execute(RunRequest(plan, out=tmp_path / "out", runtime=RUNTIME, resume=resume))

    return run


def codes(results):
    return [finding["code"] for finding in results.findings if finding["severity"] != "info"]


def test_every_figure_against_a_reference_that_runs_once(score, scripted_ir, tmp_path, session_cache):
    results = score(["same", "swapped"], reference=scripted_ir, window=16)
    same, swapped = results.rows
    assert same["perplexity"] == pytest.approx(2 ** (80 / 60), rel=1e-5)
    assert same["bits_per_byte"] == pytest.approx(80 / 60, rel=1e-5)
    assert (same["kl_mean"], same["top1_agreement"], same["perplexity_change"]) == (0, 1, 0)
    assert (same["greedy_identical"], same["greedy_first_difference"]) == (1, None)
    assert (same["scored_tokens"], same["window"], same["stride"]) == (60, 16, 8)
    assert swapped["perplexity_change"] == pytest.approx(2 ** (20 / 60) - 1, rel=1e-4)
    assert swapped["kl_mean"] == pytest.approx(math.log(2) / 4, rel=1e-4)
    assert (swapped["top1_agreement"], swapped["greedy_first_difference"]) == (0, 3)
    assert (same["warnings"], swapped["warnings"]) == ([], ["quantization-damage"])
    assert (tmp_path / "logit-sources").read_text().split() == ["reference", "same", "swapped"]
    assert read_results(results.folder).rows == results.rows


def test_limit_takes_the_first_windows_and_items(score):
    items = [{"context": "c", "choices": ["b", "a"], "answer": answer} for answer in (1, 1, 0)]
    (row,) = score(window=10, stride=3, limit=2, items=items).rows
    assert (row["scored_tokens"], row["bits_per_byte"]) == (12, pytest.approx(16 / 12, rel=1e-5))
    assert (row["acc"], row["tasks"]["items.jsonl"]["items"]) == (1, 2)
    assert row["warnings"] == ["few-items"]


@pytest.mark.parametrize("limit", [1, 2])
def test_limit_takes_as_many_greedy_passages(score, scripted_ir, limit):
    (row,) = score(reference=scripted_ir, window=10, stride=9, limit=limit).rows
    assert len(row["greedy_outputs"]) == limit


def test_a_model_that_beats_its_reference_is_not_called_damaged(score, scripted_ir):
    (row,) = score(["fitted"], reference=scripted_ir).rows
    assert row["kl_mean"] > 0.05
    assert row["warnings"] == ["reference-worse"]


def test_quality_stands_beside_speed_and_can_be_added_to_a_finished_run(score, tmp_path):
    timed = {"speed": True, "prompt": "one two", "max_new_tokens": 8, "repeats": 1}
    assert "perplexity" not in score(text=None, **timed).rows[0]
    for _ in range(2):
        rows = score(resume=True, **timed).rows
        assert [(row["mode"], row["decode_tok_s"], round(row["bits_per_byte"], 4)) for row in rows] == [
            ("fixed", 100, 1.3333),
            ("eos", 100, 1.3333),
        ]
        assert [trial["payload"]["kind"] for trial in stored_trials(tmp_path / "out")].count("score") == 1
    assert rows[0]["size_mb"] > 1
    assert rows[0]["null_reasons"]["kl_mean"] == "there is no --reference"
    with pytest.raises(InputError, match="scores other data"):
        score(text="abab", resume=True, **timed)


def test_what_cannot_be_scored_is_null_with_a_reason_and_costs_no_other_score(score):
    items = [{"context": "c", "choices": ["b", "a"], "answer": 1}]
    results = score(["nan", "crash"], items=items, device=["CPU", "NPU"])
    nan, on_npu, crash, _ = results.rows
    assert (nan["perplexity"], nan["acc"], crash["perplexity"], crash["acc"]) == (None, None, None, 1)
    assert "NaN or infinite log-probabilities for window 1" in nan["null_reasons"]["perplexity"]
    assert "items.jsonl, line 1" in nan["null_reasons"]["acc"]
    assert "exited with code 3" in crash["null_reasons"]["perplexity"]
    assert on_npu["null_reasons"]["perplexity"] == "an NPU gives no log-probabilities."
    assert (on_npu["warnings"], crash["warnings"], results.ok) == (
        ["not-scored"],
        ["case-failed", "few-items"],
        False,
    )


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"text": " \n"}, "text.txt is empty"),
        ({"text": "a\n"}, "text.txt is a single token"),
        ({"window": 4096}, "a model holds 2,048"),
        ({"window": 8, "stride": 8}, "nothing to go on"),
        (
            {"items": [{"context": "a" * 2048, "choices": ["a", "b"], "answer": 0}]},
            "line 1: the item is 2,049",
        ),
        ({"choices": "no such file"}, "Check the path.$"),
        ({"include_path": "."}, "only says where tasks are"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(score, tmp_path, values, cause):
    with pytest.raises(InputError, match=cause):
        score(**values)
    assert not (tmp_path / "out").exists()


def test_different_tokenizers_are_never_compared_token_by_token(score, scripted_ir, tmp_path):
    with pytest.raises(InputError, match="different tokenizers"):
        score(["foreign"], reference=scripted_ir)
    copy = shutil.copytree(scripted_ir, tmp_path / "copy")
    other = shutil.copytree(scripted_ir, tmp_path / "other")
    models = [f"same={scripted_ir}", f"foreign={copy}", f"lossy={other}"]
    results = score(models=models, reference=scripted_ir)
    same, foreign, lossy = results.rows
    assert (same["kl_mean"], foreign["kl_mean"], foreign["perplexity_change"]) == (0, None, None)
    assert "different tokenizers" in foreign["null_reasons"]["perplexity_change"]
    # One vocabulary, split otherwise: it gets the reference's tokens.
    assert (lossy["kl_mean"], lossy["tokenizer_id"]) == (0, same["tokenizer_id"])
    assert sorted(codes(results)) == ["not-scored", "tokenizer-mismatch", "unlike-tokenizers"]
