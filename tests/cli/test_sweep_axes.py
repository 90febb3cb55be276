"""Each axis, through the real command and the real runtime."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from ovbench.cli.main import main
from tests.commands import OVBENCH, ovbench, ovbench_json, stored_trials, wait_until

BRIEF = ["--mode", "fixed", "--max-new-tokens", 12, "--repeats", 1, "--rounds", 1]


@pytest.fixture
def rows_of(tmp_path, capsys):
    def run(model, *options):
        assert (
            main([*map(str, ["run", model, *BRIEF, *options]), "--out", str(tmp_path / "r"), "--json"]) == 0
        )
        return json.loads(capsys.readouterr().out)["rows"]

    return run


def effective(folder):
    return [trial["process"]["description"] for trial in stored_trials(folder) if trial["process"]]


def test_device_settings_reach_the_runtime(rows_of, tiny_ir, tmp_path):
    options = [
        "--attention",
        "pa,sdpa",
        "--kv-precision",
        "f32",
        "--pinning",
        "off",
        "--core-type",
        "any",
        "--threads",
        1,
        "--set",
        "INFERENCE_PRECISION_HINT=f32",
    ]
    rows = rows_of(tiny_ir, "-p", "Hi", *options, "--set", "DYNAMIC_QUANTIZATION_GROUP_SIZE=0")
    assert [(row["attention"], row["kv_precision"], row["pinning"]) for row in rows] == [
        ("PA", "f32", False),
        ("SDPA", "f32", False),
    ]
    wanted = {"KV_CACHE_PRECISION": "f32", "ENABLE_CPU_PINNING": "NO", "INFERENCE_NUM_THREADS": "1"}
    for ran in effective(tmp_path / "r"):
        assert ran["effective"].items() >= (wanted | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}).items()
    assert not [row for row in rows if "setting-changed" in row["warnings"]]


def test_depth_batch_and_beams(rows_of, tiny_ir):
    rows = rows_of(tiny_ir, "--input-tokens", 40, "--depth", "0,500", "--batch", "1,4", "--beams", "1,3")
    assert len(rows) == 8
    for row in rows:
        assert (row["input_tokens"], row["output_tokens"]) == (40 + row["depth"], 12)
        wall_s = (row["e2e_ms"] - row["ttft_ms"]) / 1000
        assert row["total_tok_s"] >= row["batch"] * 11 / wall_s
        assert row["total_tok_s"] == pytest.approx(row["batch"] * row["decode_tok_s"])


def test_guessing_keeps_the_text_and_reports_acceptance(rows_of, smol_ir):
    prompt = "Repeat exactly: The quick brown fox jumps over the lazy dog."
    plain, lookup, draft = rows_of(
        smol_ir, "-p", prompt, "--draft-model", f"none,{smol_ir}", "--prompt-lookup=off,on"
    )
    assert plain["text"] == lookup["text"] == draft["text"]
    assert (plain["acceptance_rate"], lookup["prompt_lookup"], draft["output_tokens"]) == (None, True, 12)
    assert 0.2 < lookup["acceptance_rate"] < draft["acceptance_rate"] <= 1


def test_a_model_that_drafts_for_itself_accepts_every_guess(rows_of, smol_ir, tmp_path):
    exact = ["--set", "INFERENCE_PRECISION_HINT=f32", "--set", "DYNAMIC_QUANTIZATION_GROUP_SIZE=0"]
    options = [*exact, "--kv-precision", "f32", "--threads", 1, "--batch", "1,2"]
    rows = rows_of(smol_ir, "-p", "Why is the sky blue?", "--draft-model", smol_ir, *options)
    assert [row["acceptance_rate"] for row in rows] == [1, 1]
    counts = [
        (trial["phase"], trial["payload"]["drafted_tokens"], trial["payload"]["accepted_tokens"])
        for trial in stored_trials(tmp_path / "r")
    ]
    assert {("warm-up", 2, 2), ("measured", 9, 9), ("measured", 18, 18)} <= set(counts)


def test_a_lora_adapter_changes_the_output(rows_of, tiny_ir, tmp_path):
    rng, stem = np.random.default_rng(0), "base_model.model.model.layers.1.mlp.down_proj"
    shapes = {f"{stem}.lora_A.weight": (4, 192), f"{stem}.lora_B.weight": (64, 4)}
    (tmp_path / "style").mkdir()
    tensors = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "style" / "adapter_model.safetensors")
    (tmp_path / "style" / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 32}')
    plain, adapted = rows_of(tiny_ir, "-p", "Hi", "--lora", f"none,{tmp_path / 'style'}")
    assert (plain["lora"], adapted["lora"]) == (None, "style")
    assert plain["text"] != adapted["text"]
    cases = json.loads((tmp_path / "r" / "run.json").read_text())["cases"].values()
    assert [case["lora"]["alpha"] for case in cases if case["lora"]] == [8]
    assert main(["run", str(tiny_ir), "--lora", str(tiny_ir / "config.json")]) == 2


def test_compile_cache_cold_and_warm(rows_of, tiny_ir, tmp_path):
    rows_of(tiny_ir, "-p", "Hi", "--attention", "SDPA", "--compile-cache", "off,cold,warm")
    assert sorted(str(ran["compile_cache_hit"]) for ran in effective(tmp_path / "r")) == [
        "False",
        "None",
        "True",
    ]


def test_prefix_cache_alone_and_as_a_list(rows_of, tiny_ir, tmp_path):
    rows = rows_of(tiny_ir, "--prefix-cache", "--input-tokens", "31,64")
    assert [row["cache"] for row in rows] == ["cold", "warm"], "less than a block of 32 tokens is never found"
    shutil.rmtree(tmp_path / "r")
    rows = rows_of(tiny_ir, "--prefix-cache", "off,on", "--input-tokens", 64)
    assert [row["cache"] for row in rows] == ["cold", "warm"]


def test_a_sweep_is_killed_resumed_and_compared(tiny_ir, tmp_path):
    plan, out = tmp_path / "plan.toml", tmp_path / "r"
    plan.write_text(
        f"prompt = 'Hi'\nmode = 'fixed'\nmax_new_tokens = [8, 400]\nrounds = 2\n"
        f"[models]\na = '{tiny_ir}'\nb = '{tiny_ir}'"
    )
    ahead = ovbench_json("sweep", plan, "--dry-run", cwd=tmp_path)
    assert ([case["label"] for case in ahead["cases"]], ahead["rounds"], list(tmp_path.iterdir())) == (
        ["a", "b"],
        2,
        [plan],
    )

    with subprocess.Popen([*OVBENCH, "sweep", plan, "--out", out], stderr=subprocess.DEVNULL) as first:
        wait_until(lambda: len(stored_trials(out)) >= 2)
        second = ovbench("sweep", plan, "--out", out, "--resume")
        first.kill()
    assert (second.returncode, "another ovbench command" in second.stderr) == (2, True)
    kept = stored_trials(out)
    assert len(kept) < 28
    assert [row["trials"] for row in ovbench_json("sweep", plan, "--out", out, "--resume")["rows"]] == [6] * 4
    assert stored_trials(out)[: len(kept)] == kept

    printed = ovbench_json("compare", out, "--baseline", "b")
    pooled = [one for one in printed["comparisons"] if one["prompt_id"] is None]
    assert [(one["metric"], one["a"], one["b"]) for one in pooled] == [
        ("decode_tok_s", "b", "a"),
        ("ttft_ms", "b", "a"),
    ]
    assert all(one["low"] <= one["ratio"] <= one["high"] for one in printed["comparisons"])
    assert {*pooled[0]["a_rows"], *pooled[0]["b_rows"]} == {row["id"] for row in printed["rows"]}
    assert "| decode tok/s |" in ovbench("compare", out, "--markdown").stdout


def test_the_gate_fails_a_model_that_is_slower_by_far(tiny_ir, smol_ir, tmp_path):
    options = ["-p", "Hi", "--mode", "fixed", "--max-new-tokens", 16, "--rounds", 4, "--fail-slower", "5%"]
    done = ovbench("compare", tiny_ir, smol_ir, *options, "--out", tmp_path / "r")
    assert done.returncode == 1, done.stderr
    assert "Gate FAILED" in done.stdout
    assert "Output: changed" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compare"], "one or two things"),
        (["compare", "MODEL"], "nothing to compare"),
        (["compare", "MODEL", "MODEL", "--fail-slower", "5"], "such as 5%"),
        (["run", "MODEL", "--resume"], "Add --out"),
        (["run", "MODEL", "--precision", "3%", "--rounds", "2"], "chooses the number of rounds"),
        (["run", "MODEL", "--python", "no/such/venv"], "no Python at"),
        (["run", "MODEL", "--beams", "2", "--temperature", "1"], "does not sample"),
        (["sweep", "missing.toml"], "missing.toml"),
    ],
)
def test_refusals(tiny_ir, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main([str(tiny_ir) if word == "MODEL" else word for word in words]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name == "nt", reason="the stand-in interpreter is a shell script")
def test_an_older_release_gets_its_ids_from_our_tokenizer(rows_of, tiny_ir, tmp_path):
    model = shutil.copytree(tiny_ir, tmp_path / "model")
    xml = model / "openvino_tokenizer.xml"
    text = re.sub(r'(openvino_tokenizers_version value=")\d+', r"\g<1>2999", xml.read_text(encoding="utf-8"))
    xml.write_text(text, encoding="utf-8")
    ours, theirs = rows_of(model, "-p", "Hi", "--python", f"ours=current,theirs={sys.executable}")
    cases = json.loads((tmp_path / "r" / "run.json").read_text())["cases"].values()
    assert [case["borrows_tokenizer"] for case in cases] == [False, True]
    assert (theirs["input_tokens"], theirs["text"]) == (ours["input_tokens"], ours["text"])
