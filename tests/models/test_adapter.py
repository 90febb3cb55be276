"""An adapter gives the tokens that PEFT gives, or is refused."""

import json
import shutil

import pytest

from ovbench.models.adapter import check_adapter_fits, locate_adapter
from ovbench.models.resolve import locate, materialize
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from tests.commands import stored_trials

PROMPT, NEW_TOKENS = "Name a fruit.", 8
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture
def trained(tiny_hf, tmp_path):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    def save(name="adapter", dtype="float32", kind="LoraConfig", **settings):
        torch.manual_seed(1)
        base = AutoModelForCausalLM.from_pretrained(tiny_hf, dtype=torch.float32)
        model = peft.get_peft_model(
            base, getattr(peft, kind)(**{"target_modules": ["q_proj", "v_proj"]} | settings)
        )
        for key, weight in model.named_parameters():
            if "lora_" in key:
                weight.data = torch.randn_like(weight).mul(0.1).to(getattr(torch, dtype))
        model.save_pretrained(tmp_path / name, save_embedding_layers=False)
        return tmp_path / name

    return save


@pytest.fixture
def run(tiny_hf, tmp_path):
    def in_f32(*adapters, **values):
        plan = {
            "models": [str(tiny_hf)],
            "weights": "fp32",
            "kv_precision": "f32",
            "set": {"INFERENCE_PRECISION_HINT": "f32"},
            "prompt": [PROMPT],
            "raw": True,
            "mode": "fixed",
            "max_new_tokens": NEW_TOKENS,
            "rounds": 1,
            "repeats": 1,
            "lora": list(map(str, adapters)),
        }
        return execute(RunRequest(parse_plan(plan | values), out=tmp_path / "r"))

    return in_f32


def measured_tokens(folder):
    cases = json.loads((folder / "run.json").read_text())["cases"]
    return {
        cases[trial["case_id"]]["lora"]["name"]: trial["payload"]["outputs"][0]["token_ids"]
        for trial in stored_trials(folder)
        if trial["phase"] == "measured"
    }


def peft_tokens(model_folder, adapter):
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = AutoModelForCausalLM.from_pretrained(model_folder, dtype="float32")
    prompt = AutoTokenizer.from_pretrained(model_folder)(PROMPT, return_tensors="pt")
    model = peft.PeftModel.from_pretrained(base, adapter)
    return model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, -NEW_TOKENS:].tolist()


def edited(adapter, **settings):
    (adapter / CONFIG).write_text(json.dumps(json.loads((adapter / CONFIG).read_text()) | settings))
    return adapter


def renamed(adapter, old, new):
    from safetensors.torch import load_file, save_file

    tensors = load_file(adapter / WEIGHTS)
    save_file({name.replace(old, new): value.clone() for name, value in tensors.items()}, adapter / WEIGHTS)
    return adapter


def check_on(model, adapter, mode="auto"):
    found, file = locate_adapter(str(adapter), None)
    check_adapter_fits(
        found.model_copy(update={"mode": mode}), file, materialize(locate(str(model)), None, Progress())
    )


@pytest.mark.parametrize("mode", ["auto", "fuse", "static", "static_rank", "dynamic"])
def test_every_mode_gives_the_tokens_of_peft(trained, run, tiny_hf, tmp_path, mode):
    adapter = trained(dtype="bfloat16", target_modules="all-linear", lora_alpha=16, lora_dropout=0.1)
    run(adapter, lora_mode=mode)
    assert measured_tokens(tmp_path / "r") == {"adapter": peft_tokens(tiny_hf, adapter)}
    (loaded,) = [trial["process"] for trial in stored_trials(tmp_path / "r") if trial["process"]]
    assert loaded["description"]["effective"]["KV_CACHE_PRECISION"] == "f32"


def test_equal_tensors_at_other_scales_are_cases_of_their_own(trained, run, tiny_hf, tmp_path):
    adapters = [trained("plain"), trained("stable", use_rslora=True)]
    assert len({(adapter / WEIGHTS).read_bytes() for adapter in adapters}) == 1
    expected = {adapter.name: peft_tokens(tiny_hf, adapter) for adapter in adapters}
    assert expected["plain"] != expected["stable"]
    run(*adapters)
    assert measured_tokens(tmp_path / "r") == expected


def test_adapters_that_would_be_one_case_are_refused(trained, run):
    with pytest.raises(InputError, match="same tensors and scale"):
        run(trained("one"), trained("other", lora_alpha=32), lora_alpha=1)


def test_a_draft_model_does_not_get_the_adapter(trained, run, tiny_hf, tmp_path):
    adapter = trained(lora_alpha=32)
    results = run(adapter, draft_model=str(tiny_hf))
    assert measured_tokens(tmp_path / "r") == {"adapter": peft_tokens(tiny_hf, adapter)}
    assert results.rows[0]["acceptance_rate"] < 1


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": r".*\.(q|up)_proj", "task_type": "CAUSAL_LM"},
        {"layers_to_transform": 0, "layers_pattern": "layers"},
        {"exclude_modules": ["layers.1.self_attn.q_proj"]},
        {"init_lora_weights": "gaussian"},
        {"target_modules": ["lm_head"]},
    ],
)
def test_ordinary_settings_are_taken(trained, tiny_ir, settings):
    adapter = edited(trained(r=4, lora_alpha=12, **settings), added_later=None)
    check_on(tiny_ir, adapter)
    assert locate_adapter(str(adapter), None)[0].alpha == 3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("alpha_pattern", {"v_proj": 64}),
        ("rank_pattern", {"v_proj": 2}),
        ("use_dora", True),
        ("lora_bias", True),
        ("bias", "all"),
        ("modules_to_save", ["norm"]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("init_lora_weights", "pissa"),
        ("init_lora_weights", "olora"),
        ("alora_invocation_tokens", [5, 6]),
        ("trainable_token_indices", [0]),
    ],
)
def test_other_arithmetic_is_refused_by_its_key(trained, key, value):
    adapter = trained(task_type="CAUSAL_LM", **{key: value})
    for alpha in (None, 1.0):
        with pytest.raises(InputError, match=f"would ignore {key} = "):
            locate_adapter(str(adapter), alpha)


def test_other_kinds_and_tensors_are_refused_by_name(trained):
    for adapter, name in [
        (trained("ia3", kind="IA3Config", feedforward_modules=[]), 'peft_type = "IA3"'),
        (edited(trained("later"), added_later=True), "added_later = true"),
        (trained("embedding", target_modules=["q_proj", "embed_tokens"]), "embed_tokens.lora_embedding_A"),
        (renamed(trained("bare"), "base_model.model.", ""), 'tensor "model.layers.0.self_attn.q_proj'),
    ]:
        with pytest.raises(InputError, match=name):
            locate_adapter(str(adapter), None)


@pytest.mark.parametrize(
    ("key", "value"),
    [("r", 4), ("target_modules", ["q_proj"]), ("exclude_modules", ".*v_proj"), ("layers_to_transform", 0)],
)
def test_a_config_that_contradicts_its_tensors_is_refused(trained, key, value):
    with pytest.raises(InputError, match=f": {key} in its {CONFIG} does not agree"):
        locate_adapter(str(edited(trained(), **{key: value})), None)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("layers.", "blocks.", "matches no layer"),
        ("layers.1.", "layers.2.", r'"model.layers.2.self_attn.q_proj" matches no layer'),
        ("self_attn.q_proj", "mlp.up_proj", "takes 64 values to 64, but that of .* takes 64 to 192"),
    ],
)
def test_an_adapter_of_another_model_is_not_measured(trained, run, tmp_path, old, new, problem):
    adapter = renamed(edited(trained(), target_modules=".*"), old, new)
    with pytest.raises(InputError, match=problem):
        run(adapter)
    assert not (tmp_path / "r").exists()


def test_a_file_that_is_cut_short_is_refused(trained):
    file = trained() / WEIGHTS
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut short"):
        locate_adapter(str(file), None)


def test_layers_that_the_runtime_would_adapt_wrongly_are_refused(trained, tiny_ir, tmp_path):
    with pytest.raises(InputError, match=r"lm_head.*embedding"):
        check_on(tiny_ir, trained("head", target_modules=["lm_head"]), "fuse")
    xml = shutil.copytree(tiny_ir, tmp_path / "awq") / "openvino_model.xml"
    xml.write_bytes(xml.read_bytes().replace(b'<awq value="False"', b'<awq value="True"'))
    check_on(xml.parent, trained("attention"))
    with pytest.raises(InputError, match=r"up_proj.*AWQ"):
        check_on(xml.parent, trained("mlp", target_modules=["up_proj"]))
