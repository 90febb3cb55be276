"""`doctor` on GGUF files of SmolLM2, which OpenVINO GenAI runs."""

import pytest

from ovbench.models.gguf.header import read_header
from tests.features.doctor.test_real_models import codes, doctor
from tests.gguf_files import TEMPLATE, cached_gguf, edited

EOS = "tokenizer.ggml.eos_token_id"


@pytest.fixture(scope="module")
def sound(smol_hf):
    return cached_gguf(smol_hf, "smol", "Q8_0")


def test_a_wrong_end_token_is_found_and_repaired_in_a_copy(sound, tmp_path):
    file = edited(sound, tmp_path / "smol.gguf", {EOS: 0})
    status, report = doctor(file, "--fix", "--out", tmp_path / "out", core=True)
    assert codes(report) == ["error end-token-not-stop"]
    assert {"name": "tokenizer", "status": "passed", "detail": "agrees with the GGUF metadata"} in report[
        "checks"
    ]
    assert (status, report["fix"]["clean"]) == (0, True)
    assert [read_header(path).metadata[EOS] for path in (file, tmp_path / "out" / file.name)] == [0, 2]


def test_a_missing_template(sound, tmp_path):
    status, report = doctor(edited(sound, tmp_path / "smol.gguf", {TEMPLATE: None}))
    assert (status, codes(report)) == (1, ["error no-chat-template"])


def test_what_the_runtime_cannot_load_points_to_llama_server(tiny_gguf, tmp_path):
    status, report = doctor(edited(tiny_gguf, tmp_path / "other.gguf", {"tokenizer.ggml.model": "llama"}))
    assert (status, codes(report)) == (1, ["error gguf-unsupported"])
    assert "llama-server -m" in report["findings"][0]["remedy"]
