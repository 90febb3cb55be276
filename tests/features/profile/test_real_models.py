"""Profiles of real graphs. The names of transformers' modules are the oracle for the groups."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from ovbench.cli.main import main
from ovbench.features.profile import rounds
from ovbench.store.reader import read_store
from tests.commands import ovbench_json
from tests.families import tiny_family, write_family
from tests.tiny_models import SMOL

ONCE = ("--rounds", 1, "--input-tokens", 40)
# Granite's head has the name of the division that follows it.
GROUP_OF_MODULE = {
    r"lm_head|aten::div": "output head",
    r"self_attn|linear_attn|mamba|\.attn\.": "projections",
    r"mlp": "mlp",
}


def profiled(*words, tmp_path):
    printed = ovbench_json("profile", *words, *ONCE, "--out", tmp_path / "out")
    trials = read_store(Path(printed["results"])).trials
    real = {one.case_id: one.payload.outputs[0].token_ids for one in trials if one.phase == "measured"}
    assert {one.case_id: one.payload.token_ids for one in trials if one.phase == "profiled"} == real
    return printed


def products(printed):
    return [one for one in printed["single_operators"] if one["shape"] and one["phase"] == "decode"]


def check_groups(printed, has_experts=False):
    for product in products(printed):
        expected = next(group for name, group in GROUP_OF_MODULE.items() if re.search(name, product["name"]))
        assert product["group"] == ("experts" if has_experts and expected == "mlp" else expected), product
    for operator in printed["single_operators"]:
        assert operator["shape"] or operator["type"] != "FullyConnected", operator
        if re.search("Attention|DeltaNet|Conv1D|RoPE", operator["type"]):
            assert operator["group"] == "attention", operator
    groups = {operator["group"] for operator in printed["single_operators"]}
    assert groups >= {"attention", "projections", "output head", "experts" if has_experts else "mlp"}


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 3])
def test_both_backends_give_the_pipelines_tokens(check_ir, tmp_path, batch):
    printed = profiled(check_ir, "--attention", "PA,SDPA", "--batch", batch, tmp_path=tmp_path)
    for row, attention in zip(printed["rows"], ("PagedAttention", "ScaledDotProductAttention"), strict=True):
        assert attention in {one["type"] for one in printed["single_operators"] if one["row"] == row["id"]}
    assert len(printed["operators"]) == 2 * 2 * 9
    assert {change["phase"] for change in printed["changes"]} == {"prefill", "decode"}


def test_smollm2s_int4_has_an_int8_output_head(smol_hf, tmp_path):
    printed = profiled(SMOL, "--weights", "int8,int4", tmp_path=tmp_path)
    check_groups(printed)
    assert "but are still int8 in the output head." in printed["conclusion"][0]
    assert "no-chat-template" not in [finding["code"] for finding in printed["findings"]]
    assert len(products(printed)) == 2 * (30 * 7 + 1)
    heads = [(one["weight_type"], one["shape"]) for one in products(printed) if one["group"] == "output head"]
    assert heads == [("u8", [49152, 576])] * 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid", "qwen3_5"])
def test_experts_hybrids_and_a_vision_language_model(session_cache, tmp_path, family):
    folder = tiny_family(session_cache, family)
    printed = profiled(folder, "--weights", "fp32", "--attention", "PA,SDPA", tmp_path=tmp_path)
    check_groups(printed, has_experts=family == "qwen3_next")


@pytest.mark.slow
def test_products_with_a_bias(tmp_path):
    check_groups(profiled("distilbert/distilgpt2", tmp_path=tmp_path))


@pytest.mark.slow
def test_gemma_4_has_further_inputs_and_a_head_that_is_scaled(tmp_path):
    write_family("gemma4", tmp_path / "gemma", final_logit_softcapping=30.0)
    printed = profiled(tmp_path / "gemma", "--weights", "fp32", tmp_path=tmp_path)
    assert printed["rows"][0]["attention"] == "PA"
    assert [one["shape"] for one in products(printed) if one["group"] == "output head"] == [[49152, 64]]


def test_a_gguf_file(tiny_gguf, tmp_path):
    printed = profiled(tiny_gguf, tmp_path=tmp_path)
    groups = [product["group"] for product in products(printed)]
    assert [groups.count(group) for group in ("projections", "mlp", "output head")] == [8, 6, 1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "there is no MODEL"),
        (["http://127.0.0.1:9/v1"], "a server does not show"),
        (["org/m", "--device", "CPU,NPU"], "an NPU runs a model only inside"),
        (["org/m", "--device", "AUTO"], "AUTO may move or split"),
    ],
)
def test_what_cannot_be_profiled_is_refused_at_once(words, cause, tmp_path, capsys):
    assert main(["profile", *words, "--out", str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_embedding_model_is_refused(tmp_path, capsys):
    assert main(["profile", "sentence-transformers/all-MiniLM-L6-v2", "--out", str(tmp_path / "out")]) == 2
    assert "is an embedding model, and this is only for language models" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("differences", "processes"), [([], 1), (["too slow"], 2)])
def test_a_pipeline_that_seems_to_differ_is_timed_again(
    check_ir, tmp_path, capsys, monkeypatch, differences, processes
):
    monkeypatch.setattr(rounds, "time_differences", lambda _: differences)
    assert main(["profile", str(check_ir), "--out", str(tmp_path / "out"), "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["processes"], row["trials"]) == (processes, 2 * processes)


@pytest.mark.slow
def test_a_case_that_fails_with_counters_costs_only_its_own_profile(check_ir, tmp_path, capsys, monkeypatch):
    begin_compiling = rounds._Process.begin_compiling

    def from_a_missing_folder_for_sdpa(process):
        pipeline = process.pipeline
        if pipeline.description.attention == "SDPA":
            pipeline.prepared = replace(pipeline.prepared, location=str(tmp_path))
        begin_compiling(process)

    monkeypatch.setattr(rounds._Process, "begin_compiling", from_a_missing_folder_for_sdpa)
    words = ["--attention", "PA,SDPA", "--rounds", "2", "--out", str(tmp_path / "out"), "--json"]
    assert main(["profile", str(check_ir), "--input-tokens", "40", *words]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert {one["case"] for one in printed["operators"]} == {printed["rows"][0]["case"]}
    assert printed["findings"][0]["message"].startswith('model SDPA: 1 trial of "in40"')
    assert printed["findings"][0]["evidence"]["stage"] == "profile"
