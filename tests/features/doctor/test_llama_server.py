"""`doctor URL` on a real llama-server, whose GGUF file of SmolLM2 is damaged in one way each time."""

import pytest

from ovbench.models.gguf.header import read_header
from tests.commands import ovbench_json
from tests.features.doctor.test_real_models import codes, doctor
from tests.features.servers.llama import llama_server
from tests.gguf_files import TEMPLATE, TOKENS, cached_gguf, edited

BARE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def sound(smol_hf):
    return cached_gguf(smol_hf, "smol", "Q8_0")


def renamed(metadata, names):
    return [names.get(token, token) for token in metadata[TOKENS]]


def unheeded_end(metadata):
    # llama.cpp stops at <|im_end|> by its name, whatever the file says.
    names = {"<|im_end|>": "<|turn_over|>"}
    template = metadata[TEMPLATE].replace(*names, *names.values())
    return {"tokenizer.ggml.eos_token_id": 0, TOKENS: renamed(metadata, names), TEMPLATE: template}


def swapped_words(metadata):
    return {TOKENS: renamed(metadata, {"Ġcat": "Ġdog", "Ġdog": "Ġcat"})}


def test_a_healthy_server_has_no_finding(smol_hf, sound):
    with llama_server(sound) as url:
        status, report = doctor(url, "--reference", smol_hf, core=True)
    assert (status, codes(report)) == (0, [])
    passed = [check["name"] for check in report["checks"] if check["status"] == "passed"]
    assert passed == ["tokenizer", "template", "BOS", "stop set", "context", "answers"]


@pytest.mark.parametrize(
    ("changes", "with_reference", "expected", "words"),
    [
        (lambda _: {TEMPLATE: None}, True, "error no-chat-template", "built-in ChatML"),
        (lambda _: {TEMPLATE: BARE}, False, "error no-chat-template", "7 tokens as a chat and 7 as a"),
        (lambda own: {TEMPLATE: "{{ bos_token }}" + own[TEMPLATE]}, False, "warning double-bos", "ids 1, 1"),
        (unheeded_end, False, "error end-token-not-stop", "<|turn_over|>"),
        (swapped_words, True, "error tokenizer-mismatch", "cat"),
    ],
    ids=["no template", "bare template", "bos", "end", "tokenizer"],
)
def test_a_fault_is_the_only_finding(smol_hf, sound, tmp_path, changes, with_reference, expected, words):
    file = edited(sound, tmp_path / "damaged.gguf", changes(read_header(sound).metadata))
    with llama_server(file) as url:
        status, report = doctor(url, *["--reference", smol_hf] * with_reference)
    file.unlink()
    assert (status, codes(report)) == (expected.startswith("error"), [expected])
    assert words in report["findings"][0]["message"]
    assert "--fix" not in report["findings"][0]["remedy"]


def test_a_stop_token_ends_the_turn_that_the_server_would_not(sound, tmp_path):
    file = edited(sound, tmp_path / "damaged.gguf", unheeded_end(read_header(sound).metadata))
    options = (
        "--mode",
        "eos",
        "--max-new-tokens",
        12,
        "--rounds",
        1,
        "--repeats",
        1,
        "--out",
        tmp_path / "out",
    )
    with llama_server(file) as url:
        question = "What is the capital of Japan? Answer in one word."
        (row,) = ovbench_json("run", url, "-p", question, "--stop-token", "<|turn_over|>", *options)["rows"]
    assert (row["text"], row["finish_reason"]) == ("The capital of Japan is Tokyo.", "stop")
