import os
import subprocess
import sys
from collections import Counter

import pytest

from ovbench.models import disk
from ovbench.models.config import context_length
from ovbench.models.inspect import inspect_ir
from ovbench.models.ir import read_ir
from ovbench.models.source import ir_files
from ovbench.schema.errors import BrokenModelError, StatelessModelError
from tests.models.common import edit_config


def test_identity_comes_from_the_files_not_the_name(tiny_ir, ir_copy):
    folder = ir_copy.rename(ir_copy.with_name("llama-int4"))
    (folder / "ovbench_export.json").unlink()
    info = inspect_ir(folder, "models/llama-int4/")
    assert (info.name, info.weights, info.architecture, info.recipe) == ("llama-int4", "int8", "llama", None)
    assert (info.context_length, info.vocab_size) == (2048, 49152)
    assert info.size_bytes == (folder / "openvino_model.bin").stat().st_size
    assert {"optimum-intel", "nncf", "openvino", "transformers"} <= info.exporter_versions.keys()
    assert info.content_hash == inspect_ir(tiny_ir, "other").content_hash


def test_reader_agrees_with_openvino(tiny_ir):
    import openvino

    theirs = openvino.Core().read_model(tiny_ir / "openvino_model.xml")
    ours = read_ir(tiny_ir / "openvino_model.xml")
    constants = [op for op in theirs.get_ops() if op.get_type_name() == "Constant"]
    assert Counter((c.element_type, c.shape, c.size) for c in ours.constants if len(c.shape) == 2) == Counter(
        (op.get_element_type().get_type_name(), tuple(op.shape), op.get_byte_size())
        for op in constants
        if len(op.shape) == 2
    )
    assert set(ours.inputs) == {port.any_name for port in theirs.inputs}
    assert ours.outputs == {"logits": (-1, -1, 49152)}
    assert ours.bin_bytes == (tiny_ir / "openvino_model.bin").stat().st_size
    assert ours.rt_info["nncf"]["weight_compression"]["mode"] == "int8_asym"


def test_reader_gives_the_tokenizers_metadata(tiny_hf, tiny_ir):
    rt_info = read_ir(tiny_ir / "openvino_tokenizer.xml").rt_info
    assert rt_info["eos_token_id"] == "2"
    assert rt_info["chat_template"] == (tiny_hf / "chat_template.jinja").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ir_files([]))
@pytest.mark.parametrize("damage", ["missing", "empty", "halved"])
def test_damage_names_the_file(ir_copy, name, damage):
    path = ir_copy / name
    if damage == "missing":
        path.unlink()
    else:
        os.truncate(path, path.stat().st_size // 2 if damage == "halved" else 0)
    with pytest.raises(BrokenModelError, match=rf"(?s){name} is .*ovbench export") as caught:
        inspect_ir(ir_copy, "my-ir")
    assert caught.type is BrokenModelError


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("content", [b'{"a": ', b"[]", b"\xff\xfe\xfd"])
def test_unparsable_config(ir_copy, name, content):
    (ir_copy / name).write_bytes(content)
    with pytest.raises(BrokenModelError, match=f": {name} "):
        inspect_ir(ir_copy, "my-ir")


def test_lfs_pointer(ir_copy):
    (ir_copy / "openvino_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(BrokenModelError, match="git lfs pull"):
        inspect_ir(ir_copy, "my-ir")


def replace_graph(folder, input_name, output_name):
    import openvino
    from openvino import opset13

    parameter = opset13.parameter([-1, -1], openvino.Type.f32, name=input_name)
    output = opset13.relu(parameter)
    output.output(0).set_names({output_name})
    openvino.save_model(openvino.Model([output], [parameter]), folder / "openvino_model.xml")


def test_stateless_model_gets_a_command_to_paste(ir_copy):
    replace_graph(ir_copy, "input_ids", "logits")
    edit_config(ir_copy, _name_or_path="acme/chat-1b")
    with pytest.raises(BrokenModelError, match="ovbench export acme/chat-1b --weights int8") as caught:
        inspect_ir(ir_copy, "my-ir")
    assert caught.type is StatelessModelError


def test_other_kinds_of_ir(ir_copy):
    replace_graph(ir_copy, "input_ids", "logits")
    edit_config(ir_copy, model_type="bert")
    with pytest.raises(BrokenModelError, match="encoder-only"):
        inspect_ir(ir_copy, "my-ir")
    replace_graph(ir_copy, "pixel_values", "logits")
    with pytest.raises(BrokenModelError, match="does not turn input_ids into logits"):
        inspect_ir(ir_copy, "my-ir")
    (ir_copy / "openvino_model.xml").rename(ir_copy / "openvino_language_model.xml")
    with pytest.raises(BrokenModelError, match="does not turn inputs_embeds into logits"):
        inspect_ir(ir_copy, "my-ir")


def test_weights_are_hashed_once_and_again_after_a_change(own_cache, ir_copy, monkeypatch):
    before = inspect_ir(ir_copy, "x").content_hash
    hashed, real = [], disk._sha256
    monkeypatch.setattr(disk, "_sha256", lambda path: hashed.append(path.name) or real(path))
    assert inspect_ir(ir_copy, "x").content_hash == before
    assert "openvino_model.bin" not in hashed
    with (ir_copy / "openvino_model.bin").open("r+b") as file:
        file.write(b"changed!")
    assert inspect_ir(ir_copy, "x").content_hash != before


def test_needs_no_cache(tiny_ir, tmp_path, monkeypatch):
    expected = inspect_ir(tiny_ir, "x")
    (tmp_path / "file").touch()
    monkeypatch.setenv("OVBENCH_CACHE", str(tmp_path / "file" / "cache"))
    assert inspect_ir(tiny_ir, "x") == expected


def test_local_models_import_nothing_heavy(tiny_hf, tiny_ir):
    script = """
import sys
from ovbench.models.resolve import locate, materialize
from ovbench.schema.progress import Progress
for model in sys.argv[1:]:
    materialize(locate(model), None, Progress())
print({"openvino", "torch", "transformers", "optimum", "huggingface_hub", "numpy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tiny_hf, tiny_ir], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"n_positions": 1024, "n_ctx": 512}, 1024),
        ({"seq_length": 8192}, 8192),
        ({"max_seq_len": 2048}, 2048),
        ({"text_config": {"max_position_embeddings": 4096}}, 4096),
        ({"max_position_embeddings": None, "text_config": "x"}, None),
        ({"max_position_embeddings": -1}, None),
        (
            {
                "max_position_embeddings": 32768,
                "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
            },
            131072,
        ),
    ],
)
def test_context_length(config, expected):
    assert context_length(config) == expected
