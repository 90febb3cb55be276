"""Real exports of the tiny model. Each costs 15 s of imports, so each test looks at several things."""

import json
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from huggingface_hub import constants

from ovbench.models import cache
from ovbench.models.inspect import layer_weights
from ovbench.models.ir import read_ir
from ovbench.models.resolve import locate, materialize
from ovbench.schema.errors import InputError
from ovbench.schema.model import Recipe
from tests.models.common import Heard, edit_config, get, left_in, start_ovbench


def element_types(folder):
    return {matrix.element_type for matrix in layer_weights(read_ir(folder / "openvino_model.xml"))}


def add_remote_code(folder):
    """Returns the file that appears if the code runs."""
    marker = folder.parent / "code ran"
    (folder / "own.py").write_text(
        f"import pathlib\nfrom transformers import LlamaForCausalLM\npathlib.Path({str(marker)!r}).touch()\n"
        "class Own(LlamaForCausalLM): pass\n",
        encoding="utf-8",
    )
    edit_config(folder, auto_map={"AutoModelForCausalLM": "own.Own"})
    return marker


def test_default_is_int8_with_the_tokenizer_and_no_path(tiny_hf, tiny_ir):
    model, heard = get(tiny_hf)
    assert (model.path, heard.exported) == (tiny_ir, False)
    assert (model.info.weights, model.info.recipe) == ("int8", Recipe(weights="int8", symmetric=False))
    assert (tiny_ir / "tokenizer.json").is_file()
    for path in tiny_ir.iterdir():
        content = path.read_bytes()
        assert str(tiny_hf.parent).encode() not in content, path
        if path.suffix != ".bin" and path.name != "tokenizer.json":
            assert str(Path.home()).encode() not in content, path


def test_fp32_by_two_commands_at_once_then_again_after_a_change(own_cache, hf_copy):
    # With no dtype in the config, optimum would keep the checkpoint's bf16.
    edit_config(hf_copy, dtype=None)
    commands = [start_ovbench("export", hf_copy, "--weights", "fp32", "--json") for _ in range(2)]
    outputs, messages = zip(*(command.communicate(timeout=300) for command in commands), strict=True)
    assert [command.returncode for command in commands] == [0, 0], messages
    assert outputs[0] == outputs[1]
    assert sorted("converting" in text for text in messages) == [False, True]
    first = json.loads(outputs[0])
    assert (first["weights"], element_types(Path(first["path"]))) == ("fp32", {"f32"})
    assert left_in(own_cache) == [Path(first["path"])]

    with (hf_copy / "model.safetensors").open("r+b") as weights:
        weights.seek(-2, 2)
        weights.write(b"\x00\x40")
    model, heard = get(hf_copy, Recipe(weights="fp32"))
    assert heard.exported
    assert model.info.content_hash != first["content_hash"]


def test_fp16_with_trusted_code(own_cache, hf_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    marker = add_remote_code(hf_copy)
    model = materialize(locate(str(hf_copy), trust_remote_code=True), Recipe(weights="fp16"), Heard())
    assert (model.info.weights, element_types(model.path), marker.exists()) == ("fp16", {"f16"}, True)


def test_int4_from_the_hub_finds_a_group_size_and_works_offline(hub, tiny_hf, monkeypatch):
    hub.add("acme/tiny", tiny_hf).files |= {"pytorch_model.bin": b"spare", "onnx/model.onnx": b"spare"}
    model, heard = get("acme/tiny", Recipe(weights="int4"))
    assert (model.info.weights, model.info.revision) == ("int4", "a" * 40)
    assert model.info.recipe == Recipe(weights="int4", group_size=64, ratio=1, symmetric=False)
    assert heard.notes == ["tiny: int4 uses group size 64, because 128 does not divide every layer"]
    assert sorted(hub.downloads) == sorted(path.name for path in tiny_hf.iterdir())

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    again, heard_again = get("acme/tiny", Recipe(weights="int4"))
    assert (again, heard_again.notes[1:]) == (model, heard.notes)

    assert get(model.path, Recipe(weights="int4", group_size=64, ratio=1))[0].path == model.path
    with pytest.raises(InputError, match="with group size 64"):
        get(model.path, Recipe(weights="int4", group_size=32))
    with pytest.raises(InputError, match="with asymmetric int4"):
        get(model.path, Recipe(weights="int4-npu"))


@pytest.mark.real_exporter
def test_int4_npu_into_a_folder_without_running_untrusted_code(own_cache, hf_copy, tmp_path):
    marker = add_remote_code(hf_copy)
    out = tmp_path / "导出 npu"
    command = start_ovbench("export", hf_copy, "--weights", "int4-npu", "--out", out)
    printed, messages = command.communicate(timeout=300)
    assert (command.returncode, printed) == (0, f"{out}\n"), messages
    assert "one scale per output channel" in messages
    assert "Warning" not in messages
    info = get(out, Recipe(weights="int4-npu"))[0].info
    assert info.recipe == Recipe(weights="int4-npu", group_size=-1, ratio=1, symmetric=True)
    assert "i4" in element_types(out)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("config", "lacking"),
    [
        ({"model_type": "newest"}, "optimum-intel"),
        ({"model_type": "smolvlm", "vision_config": {"a": 1}}, "OpenVINO GenAI"),
    ],
)
def test_an_unknown_family_names_who_lacks_it(own_cache, hf_copy, config, lacking):
    edit_config(hf_copy, **config)
    with pytest.raises(InputError, match=f"is unsupported: the installed {lacking} does not know it"):
        materialize(locate(str(hf_copy)), None, Heard())
    assert left_in(own_cache) == []


def start_an_export(model):
    command = start_ovbench("export", model)
    assert any("loading the exporter" in line for line in command.stderr)
    return command, psutil.Process(command.pid).children(recursive=True)


def all_end(processes, seconds):
    deadline = time.monotonic() + seconds
    for process in processes:
        try:
            while process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.02)
        except psutil.NoSuchProcess:
            continue
    return bool(processes)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send Ctrl-C to one process")
@pytest.mark.real_exporter
def test_ctrl_c_leaves_nothing(own_cache, tiny_hf):
    command, children = start_an_export(tiny_hf)
    command.send_signal(signal.SIGINT)
    command.communicate(timeout=2)
    assert (command.returncode, left_in(own_cache)) == (130, [])
    assert all_end(children, 0)


@pytest.mark.real_exporter
def test_kill_leaves_no_process_and_the_next_export_tidies_up(own_cache, tiny_hf):
    command, children = start_an_export(tiny_hf)
    command.kill()
    command.communicate()
    assert all_end(children, 10)
    assert cache.entries() == []
    (abandoned,) = left_in(own_cache)
    with cache.reserve(cache.entry_folder("other", "int8", "0" * 12, "0" * 6), Heard()):
        assert not abandoned.exists()
