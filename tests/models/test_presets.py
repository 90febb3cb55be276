"""Each option reaches every export and graph that can take it, and optimum-intel's presets are followed."""

import re
import shutil
import subprocess
import sys

import pytest

from ovbench.models import cache
from ovbench.models.inspect import layer_weights
from ovbench.models.ir import read_ir
from ovbench.models.recipe import MANIFEST, Manifest, as_options
from ovbench.models.resolve import locate
from ovbench.runner.dry_run import forecast
from ovbench.runner.run import RunRequest
from ovbench.schema.errors import InputError
from ovbench.schema.model import Recipe
from ovbench.schema.plan import parse_plan
from tests.families import tiny_family
from tests.models.common import edit_config, get, left_in

PRESET = Recipe(weights="int4", compression="preset")


def types_of(xml, part=""):
    """The types of the matrices whose names hold `part`, without their scales and zero points."""
    matrices = [matrix for matrix in layer_weights(read_ir(xml)) if part in matrix.name]
    return {matrix.element_type for matrix in matrices if not matrix.name.endswith(("/scale", "/zero_point"))}


def optimum_cli_int4(source, out):
    options = ["--task", "text-generation-with-past", "--weight-format", "int4"]
    command = ["-m", "optimum.commands.optimum_cli", "export", "openvino", "-m", source, *options, out]
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return (out / "openvino_model.bin").read_bytes()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"weights": ["int8", "int4"]}, [("int8", True), ("int4", True)]),
        ({"weights": ["fp16", "int8"]}, [("fp16", None), ("int8", True)]),
        (
            {"weights": ["fp16", "int8", "int4"], "group_size": 32},
            [("fp16", None), ("int8", True), ("int4", True)],
        ),
        ({"weights": "int4", "compression": ["plain", "preset"]}, [("int4", True), ("int4", None)]),
    ],
)
def test_symmetric_reaches_each_format_that_has_it(
    unexported, scripted_runtime, monkeypatch, values, expected
):
    monkeypatch.setattr("ovbench.models.cache.installed_exporter", lambda: "abcdef")
    plan = parse_plan({"models": unexported, "symmetric": True, **values})
    cases = forecast(RunRequest(plan, runtime=scripted_runtime)).cases
    assert [(case["weights"], case.get("symmetric")) for case in cases] == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"symmetric": True}, "takes no --symmetric"),
        ({"group_size": 32}, "takes no --group-size"),
        ({"ratio": 0.5}, "takes no --ratio"),
        ({"weights": "int4-npu"}, "takes no --weights int4-npu"),
        ({"weights": "int8"}, "--compression applies to int4 weights"),
        ({"calibration": __file__}, "--calibration is the text for"),
    ],
)
def test_a_preset_takes_no_other_choice(unexported, scripted_runtime, values, message):
    values = {"models": unexported, "weights": "int4", "compression": "preset"} | values
    with pytest.raises(InputError, match=message):
        forecast(RunRequest(parse_plan(values), runtime=scripted_runtime))


def test_an_applied_preset_asks_for_the_same_export(unexported):
    source = locate(str(unexported))
    applied = PRESET.model_copy(update={"group_size": 32, "ratio": 0.7, "symmetric": True, "preset": "{}"})
    assert as_options(applied) == "--weights int4 --compression preset"
    assert cache.request_id(source, applied) == cache.request_id(source, PRESET)
    assert cache.request_id(source, PRESET) != cache.request_id(source, Recipe(weights="int4"))


def test_a_preset_that_left_the_weights_alone_is_a_finding(run_scripted, scripted_ir, tmp_path):
    folder = shutil.copytree(scripted_ir, tmp_path / "not-int4")
    named = dict.fromkeys(("name", "hub_id", "revision", "origin", "request"), "")
    manifest = Manifest(**named, recipe=PRESET.model_copy(update={"preset": "{}"}))
    (folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
    results = run_scripted(models=[str(folder), str(scripted_ir)], mode="fixed", rounds=1)
    changed = [finding["rows"] for finding in results.findings if finding["code"] == "setting-changed"]
    assert changed == [[results.rows[0]["id"]]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "expected"), [(Recipe(weights="int4", symmetric=True), "i4"), (Recipe(weights="int8"), "u8")]
)
def test_whispers_encoder_follows_the_recipe(recipe, expected):
    model, _ = get("openai/whisper-tiny", recipe, any_kind=True)
    # NNCF keeps a graph's convolutions and its last layer int8.
    for part in ("encoder", "decoder"):
        assert types_of(model.path / f"openvino_{part}_model.xml", "_attn.") == {expected}


@pytest.fixture(scope="session")
def gpt_oss(session_cache):
    return tiny_family(session_cache, "gpt_oss")


@pytest.mark.slow
def test_attention_and_router_of_gpt_oss_stay_int8(gpt_oss, hub):
    hub.add("OpenAI/GPT-OSS-20b", gpt_oss)
    model, heard = get("OpenAI/GPT-OSS-20b", Recipe(weights="int4"))
    xml = model.path / "openvino_model.xml"
    assert [types_of(xml, part) for part in ("self_attn", "router", "experts")] == [{"u8"}, {"u8"}, {"u4"}]
    assert model.info.recipe.protected == (".*self_attn.*", ".*router.*")
    assert any("stay int8" in note for note in heard.notes)
    # The size that was chosen still finds this export, and still describes its folder.
    for source in ("OpenAI/GPT-OSS-20b", model.path):
        assert get(source, Recipe(weights="int4", group_size=64))[0].path == model.path


@pytest.mark.slow
def test_layers_that_are_never_compressed(own_cache, hf_copy):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(hf_copy, num_hidden_layers=28)
    transformers.AutoModel.from_config(config, dtype=torch.bfloat16).save_pretrained(hf_copy)
    edit_config(hf_copy, _name_or_path="Qwen/Qwen3-Embedding-0.6B")
    (hf_copy / "1_Pooling").mkdir()
    (hf_copy / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}', encoding="utf-8")
    model, _ = get(hf_copy, any_kind=True)
    matrices = layer_weights(read_ir(model.path / "openvino_model.xml"))
    floats = [matrix.name.rpartition(".")[0] for matrix in matrices if matrix.element_type == "bf16"]
    assert sorted(floats) == [f"self.layers.27.mlp.{name}_proj" for name in ("gate", "up")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "applied", "said"),
    [
        ("gpt_oss", "gpt-oss-20b", (32, 1, True), "preset for openai/gpt-oss-20b"),
        ("llama", "DeepSeek-R1-Distill-Qwen-1.5B", (32, 0.7, False), '"quant_method": "awq"'),
        # 128 does not divide most of its layers, which optimum-cli then leaves alone.
        ("llama", "unlisted", (128, 1, False), "has no preset for it.*leaves most .* as fp32"),
    ],
)
def test_a_preset_gives_the_bytes_of_optimum_cli(
    session_cache, own_cache, tmp_path, family, name, applied, said
):
    source = shutil.copytree(tiny_family(session_cache, family), tmp_path / name)
    model, heard = get(source, PRESET)
    assert (model.path / "openvino_model.bin").read_bytes() == optimum_cli_int4(source, tmp_path / "theirs")
    recipe = model.info.recipe
    assert (recipe.group_size, recipe.ratio, recipe.symmetric) == applied
    assert f'"group_size": {applied[0]}' in recipe.preset
    assert re.search(said, " ".join(heard.notes))
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in model.path.iterdir())

    assert get(model.path, PRESET)[0].path == model.path
    with pytest.raises(InputError, match="already exported"):
        get(model.path, Recipe(weights="int4", compression="plain"))


@pytest.mark.slow
def test_a_preset_without_its_dataset_is_refused(own_cache, hf_copy, tiny_ir, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    edit_config(hf_copy, _name_or_path="Qwen/Qwen3-1.7B")
    with pytest.raises(InputError, match="dataset wikitext2, which could not be downloaded"):
        get(hf_copy, PRESET)
    assert left_in(own_cache) == []
    with pytest.raises(InputError, match="with no record of a preset"):
        get(tiny_ir, PRESET)
