import json
import re
from pathlib import Path

import pytest

from ovbench.models.recipe import check_recipe
from ovbench.models.resolve import locate
from ovbench.models.source import needed_files
from ovbench.schema.errors import InputError
from ovbench.schema.model import Recipe
from tests.models.common import edit_config, get

REMOTE = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}


def test_local_folders(hf_copy, ir_copy, monkeypatch):
    monkeypatch.chdir(ir_copy)
    for typed in (".", "openvino_model.xml", str(ir_copy / "openvino_model.xml")):
        source = locate(typed)
        assert (source.name, source.needs_export, source.context_length) == ("my-ir", False, 2048)
        assert get(typed)[0].path == ir_copy
    source = locate(str(hf_copy))
    assert (source.name, source.needs_export, source.context_length) == ("my 模型", True, 2048)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("./my-irr", "Did you mean my-ir?"),
        ("my_ir", "Did you mean my-ir?"),
        ("my-ir/openvino_modle.xml", f"Did you mean {Path('my-ir/openvino_model.xml')}?"),
        ("my-ir/nothing", "write hf://my-ir/nothing"),
        ("a/b/c", "does not exist"),
        ("C:\\models\\llama", "does not exist"),
        ("~nobody-at-all/x", "does not exist"),
        ("x" * 5000, "does not exist"),
        (".", "Did you mean my-ir?"),
        ("my-ir/config.json", "Give its folder: my-ir"),
        ("", "MODEL is empty"),
        ("hf://a b", "not a Hugging Face id"),
        ("model.gguf", "MODEL may be"),
        ("http://127.0.0.1:eighty/v1", "no valid host and port"),
        ("https://huggingface.co/acme/chat/tree/main", "Give the id alone: acme/chat"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_never_reach_the_hub(hub, ir_copy, monkeypatch, typed, message):
    (ir_copy.parent / "here").mkdir()
    monkeypatch.chdir(ir_copy.rename(ir_copy.parent / "here" / "my-ir").parent)
    with pytest.raises(InputError, match=re.escape(message)):
        locate(typed)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "encoder-only"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "an embedding model, and this is only for"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"model_type": None}, "no model_type"),
        ({"model_type": "chatglm", "auto_map": REMOTE}, "--trust-remote-code"),
        ({"quantization_config": {"quant_method": "awq"}}, r"already quantized \(awq\)"),
    ],
)
def test_refused_by_config(hf_copy, changes, message):
    edit_config(hf_copy, **changes)
    with pytest.raises(InputError, match=message):
        locate(str(hf_copy))


def test_remote_code_passes_with_the_flag_or_a_native_type(hf_copy):
    edit_config(hf_copy, auto_map=REMOTE)
    assert locate(str(hf_copy)).needs_export
    edit_config(hf_copy, model_type="chatglm", architectures=["ChatGLMModel"])
    assert locate(str(hf_copy), trust_remote_code=True).needs_export


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.safetensors", "no weights"), ("tokenizer.json", "no tokenizer"), ("config.json", "no model")],
)
def test_incomplete_hugging_face_folder(hf_copy, name, message):
    (hf_copy / name).unlink()
    with pytest.raises(InputError, match=message):
        locate(str(hf_copy))


def test_missing_shard(hf_copy):
    (hf_copy / "model.safetensors").rename(hf_copy / "model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (hf_copy / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"model-2\.safetensors is missing"):
        locate(str(hf_copy))


def test_only_one_set_of_weights_is_needed():
    needed = {"config.json", "model.safetensors.index.json", "model-00001-of-00001.safetensors", "merges.txt"}
    spare = {"consolidated.safetensors", "pytorch_model.bin", "tf_model.h5", "onnx/config.json", "own.py"}
    sizes = dict.fromkeys(needed | spare, 1)
    assert needed_files(sizes, trust_remote_code=False).keys() == needed
    assert needed_files(sizes, trust_remote_code=True).keys() == needed | {"own.py"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "fp16", "group_size": 64}, "--group-size applies to int4"),
        ({"weights": "int8", "ratio": 0.5}, "--ratio applies to int4"),
        ({"weights": "fp32", "symmetric": True}, "--symmetric applies"),
        ({"weights": "int4", "ratio": 0}, "--ratio 0 "),
        ({"weights": "int4", "ratio": 1.5}, "--ratio 1.5 "),
        ({"weights": "int4", "group_size": 0}, "--group-size 0 "),
        ({"weights": "int4", "group_size": -2}, "--group-size -2 "),
        ({"weights": "int4-npu", "ratio": 0.8}, "always symmetric"),
        ({"weights": "int4-npu", "symmetric": False}, "always symmetric"),
    ],
)
def test_nonsense_recipes(options, message):
    with pytest.raises(InputError, match=message):
        check_recipe(Recipe(**options))


def test_an_ir_cannot_change_its_weights(tiny_ir):
    assert get(tiny_ir, Recipe(weights="int8"))[0].path == tiny_ir
    with pytest.raises(InputError, match="with int8 weights, so it cannot run as --weights int4"):
        get(tiny_ir, Recipe(weights="int4"))
    with pytest.raises(InputError, match="with asymmetric int8 weights"):
        get(tiny_ir, Recipe(symmetric=True))


def test_an_address_without_its_scheme_is_pointed_to_it():
    with pytest.raises(InputError, match=r"write http://localhost:8080/v1\."):
        locate("localhost:8080/v1")
