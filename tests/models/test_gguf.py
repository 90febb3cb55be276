"""GGUF files as MODEL: what is read from them, and what is refused before anything loads."""

import contextlib
import random
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer

from ovbench.cli.main import main
from ovbench.features.doctor.answers import EVERYDAY, UNUSUAL
from ovbench.features.doctor.repairs import set_gguf_key
from ovbench.features.doctor.source import tokenizer_from_gguf
from ovbench.features.doctor.tensors import damaged_tensors
from ovbench.models.gguf.header import read_header, read_settings
from ovbench.models.gguf.model import read_gguf
from ovbench.models.resolve import check_request, locate
from ovbench.pipelines.text.checks.gguf import misreadings
from ovbench.schema.errors import BrokenModelError, InputError, UnsupportedGgufError
from ovbench.schema.model import Recipe
from tests.gguf_files import TEMPLATE, cached_gguf, edited, stored, with_few_tokens
from tests.models.common import get
from tests.models.mock_hub import Repository

UP = "blk.1.ffn_up.weight"
VALUES = np.random.default_rng(0).normal(size=(192, 64))


@pytest.fixture(scope="module")
def small(tiny_hf, tmp_path_factory):
    return with_few_tokens(cached_gguf(tiny_hf, "tiny"), tmp_path_factory.mktemp("gguf") / "small.gguf")


def test_the_header_is_what_the_gguf_package_reads(small):
    ours, theirs = read_header(small), gguf.GGUFReader(small)
    plain = {key: list(value) if type(value) is tuple else value for key, value in ours.metadata.items()}
    assert plain == {key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."}
    assert [(one.name, one.shape, one.type, one.offset, one.size_bytes) for one in ours.tensors] == [
        (one.name, one.data.shape, one.tensor_type.name, one.data_offset, one.n_bytes)
        for one in theirs.tensors
    ]
    assert read_settings(small)[TEMPLATE] == ours.metadata[TEMPLATE]


def test_identity_comes_from_the_bytes_not_the_name(tiny_hf, tmp_path):
    file = cached_gguf(tiny_hf, "tiny", "Q8_0")
    model, _ = get(shutil.copy(file, tmp_path / "模型 F16.gguf"))
    info = model.info
    assert (model.path.name, info.name, info.format) == ("模型 F16.gguf", "模型 F16", "gguf")
    assert (info.architecture, info.weights, info.context_length, info.vocab_size) == (
        "llama",
        "q8_0",
        2048,
        49152,
    )
    assert info.size_bytes == file.stat().st_size
    assert get(file)[0].info.content_hash == info.content_hash
    assert get(cached_gguf(tiny_hf, "tiny"))[0].info.content_hash != info.content_hash


def test_a_mixture_has_its_stated_name_only_if_it_holds_that_type(small, tmp_path):
    stated = {"general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_M)}
    q4_k = {UP: (np.ones((192, 144), np.uint8), "Q4_K")}
    assert get(edited(small, tmp_path / "a.gguf", stated))[0].info.weights == "f16"
    assert get(edited(small, tmp_path / "b.gguf", stated, q4_k))[0].info.weights == "q4_k_m"


@pytest.mark.parametrize(
    ("metadata", "tensors", "reason"),
    [
        ({"general.architecture": "gemma3"}, {}, 'architecture is "gemma3"'),
        ({"tokenizer.ggml.model": "llama"}, {}, "SentencePiece"),
        ({"llama.expert_count": 8}, {}, "mixture of experts"),
        ({}, {UP: stored(VALUES, "Q5_0")}, "Q5_0 weights"),
        ({}, {UP: stored(VALUES, "BF16")}, "BF16 weights"),
        ({}, {UP: stored(VALUES, "F32")}, "F32 weights"),
        ({}, {UP: stored(VALUES, "Q8_0")}, "says that it is not quantized"),
        ({"tokenizer.ggml.pre": None}, {}, "lacks tokenizer.ggml.pre"),
        ({}, {UP: None}, f"lacks the tensor {UP}"),
    ],
)
def test_what_the_runtime_cannot_load_is_sent_to_llama_server(small, tmp_path, metadata, tensors, reason):
    import openvino_genai

    file = edited(small, tmp_path / "my model.gguf", metadata, tensors)
    with pytest.raises(BrokenModelError, match=re.escape(reason)) as refusal:
        locate(str(file))
    assert refusal.type is UnsupportedGgufError
    assert f"llama-server -m '{file}'" in refusal.value.fix
    # When a release learns to load one of these, the refusal has to go.
    if "llama.expert_count" not in metadata:
        with pytest.raises((RuntimeError, IndexError)):
            openvino_genai.LLMPipeline(file, "CPU")


@pytest.mark.parametrize(
    ("metadata", "tensors", "keys"),
    [
        ({}, {}, []),
        ({"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}, {}, []),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}, {}, ["rope.scaling"]),
        ({}, {"rope_freqs.weight": stored(np.ones(8), "F32")}, ["rope_freqs.weight"]),
        ({"llama.rope.dimension_count": 8}, {}, ["rope.dimension_count"]),
        ({"tokenizer.ggml.pre": "llama-bpe"}, {}, ["tokenizer.ggml.pre"]),
        ({}, {UP: stored(VALUES, "Q4_1")}, ["Q4_1"]),
    ],
)
def test_what_the_runtime_reads_wrongly(small, tmp_path, metadata, tensors, keys):
    model = read_gguf(edited(small, tmp_path / "m.gguf", metadata, tensors), "m")
    assert [one.key for one in misreadings(model)] == keys


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:-100], "is cut short: "),
        (lambda data: data[:2000], "metadata runs past the end"),
        (lambda data: b"<!doctype html>", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "damaged"),
    ],
)
def test_a_damaged_file(small, tmp_path, spoil, message):
    (file := tmp_path / "m.gguf").write_bytes(spoil(small.read_bytes()))
    with pytest.raises(BrokenModelError, match=message):
        locate(str(file))


def test_no_change_to_the_header_gives_a_traceback(small, tmp_path):
    data, header, dice = small.read_bytes(), read_header(small), random.Random(0)
    starts = [span.start for span in (*header.entries.values(), header.tensor_list)]
    refused = 0
    for number in range(200):
        changed = bytearray(data)
        changed[dice.choice([0, *starts]) + dice.randrange(64)] = dice.randrange(256)
        (file := tmp_path / f"{number}.gguf").write_bytes(changed)
        refused += 1
        with contextlib.suppress(InputError):
            get(file)
            refused -= 1
        file.unlink()
    assert 100 < refused < 200


def test_other_mistakes(small, tmp_path, capsys):
    with pytest.raises(InputError, match="its unknown token is 99,999"):
        locate(str(edited(small, tmp_path / "a.gguf", {"tokenizer.ggml.unknown_token_id": 99999})))
    with pytest.raises(InputError, match="not a language model"):
        locate(str(edited(small, tmp_path / "b.gguf", {"general.type": "adapter"})))
    with pytest.raises(InputError, match="only by the ending"):
        locate(str(shutil.copy(small, tmp_path / "sha256-0f")))
    with pytest.raises(InputError, match=re.escape(f"Give one of them: {small}")):
        locate(str(small.parent))
    with pytest.raises(InputError, match="cannot run as --weights int4"):
        check_request(locate(str(small)), Recipe(weights="int4"))
    assert main(["export", str(small)]) == 2
    assert "ovbench run" in capsys.readouterr().err


def test_a_split_model_is_found_from_any_part(small, tmp_path):
    first = edited(small, tmp_path / "m.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    model, _ = get(parts[2])
    assert (model.path, model.info.name) == (first, "m")
    assert model.info.size_bytes == sum(part.stat().st_size for part in parts)
    with pytest.raises(BrokenModelError, match="has 3 parts"):
        locate(str(shutil.copy(first, tmp_path / "renamed.gguf")))
    parts[1].unlink()
    with pytest.raises(BrokenModelError, match=f"{parts[1].name} is missing"):
        locate(str(first))


def test_on_the_hub(small, hub, monkeypatch):
    data = small.read_bytes()
    files = {
        "m-Q4_0.gguf": data,
        "sub/m-Q8_0.gguf": data + bytes(32),
        "mmproj-f16.gguf": b"",
        "config.json": b"{}",
    }
    hub.repositories |= {"acme/many": Repository(files), "acme/one": Repository({"m.gguf": data})}
    with pytest.raises(InputError, match=r"(?s)holds 2 GGUF models.*hf://acme/many/sub/m-Q8_0\.gguf"):
        locate("acme/many")
    with pytest.raises(InputError, match=r"Did you mean hf://acme/many/m-Q4_0\.gguf"):
        locate("hf://acme/many/m-q4_0.gguf")
    with pytest.raises(InputError, match=r"write hf://acme/many/m-Q4_0\.gguf"):
        locate("acme/many/m-Q4_0.gguf")
    with pytest.raises(InputError, match=r"as hf://acme/many/m-Q4_0\.gguf"):
        locate("https://huggingface.co/acme/many/resolve/main/m-Q4_0.gguf?download=true")
    assert hub.downloads == []
    names = ("hf://acme/many/sub/m-Q8_0.gguf", "hf://acme/many/m-Q4_0.gguf", "acme/one")
    online = [get(name)[0] for name in names]
    assert hub.downloads == ["sub/m-Q8_0.gguf", "m-Q4_0.gguf", "m.gguf"]
    assert {(model.info.format, model.info.revision) for model in online} == {("gguf", "a" * 40)}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [get(name)[0] for name in names] == online


@pytest.mark.parametrize("length", [1, 13, 32, 700])
def test_setting_a_key_changes_nothing_else(small, tmp_path, length):
    set_gguf_key(file := Path(shutil.copy(small, tmp_path)), TEMPLATE, "é" * length)
    set_gguf_key(file, "tokenizer.ggml.eot_token_id", 7)
    changes = {TEMPLATE: "é" * length, "tokenizer.ggml.eot_token_id": 7}
    assert file.read_bytes() == edited(small, tmp_path / "written.gguf", changes).read_bytes()


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_1"])
def test_damaged_weights(small, tmp_path, kind):
    (sound, _), blank = stored(VALUES, kind), stored(0 * VALUES, kind)
    assert damaged_tensors(edited(small, tmp_path / "a.gguf", tensors={UP: (sound, kind)})) == {}
    assert damaged_tensors(edited(small, tmp_path / "b.gguf", tensors={UP: blank})) == {UP: "is blank"}
    sound[5, :2] = np.array([np.nan], np.float16).view(np.uint8)
    assert "1 NaN" in damaged_tensors(edited(small, tmp_path / "c.gguf", tensors={UP: (sound, kind)}))[UP]


def test_the_tokenizer_of_the_metadata_is_the_original(smol_hf, tiny_hf):
    ours = tokenizer_from_gguf(read_gguf(cached_gguf(tiny_hf, "tiny"), "tiny"))
    theirs = Tokenizer.from_file(str(smol_hf / "tokenizer.json"))
    for text in (*EVERYDAY, *UNUSUAL, "<|im_start|>user\nHi<|im_end|>", "List:\n\n1. a   7"):
        assert ours.encode(text).ids == theirs.encode(text).ids
