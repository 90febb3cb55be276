"""`doctor URL` on the scripted server, in the dialects of the servers that cannot be run here."""

import json
import re

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from ovbench.features.doctor.causes import code_of
from ovbench.features.doctor.fix import check_can_fix
from ovbench.features.doctor.run import DoctorRequest, diagnose
from ovbench.schema.errors import InputError
from ovbench.schema.progress import Progress
from tests.features.servers import scripted
from tests.features.servers.scripted import END, RefusedError, Script, render, serving

pytestmark = pytest.mark.slow
DIALECTS = ["vllm", "model-server", "plain"]
TURNS = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<end>{% endfor %}"
TEMPLATE = "<bos> " + TURNS + "{% if add_generation_prompt %}[assistant]{% endif %}"


def examined(dialect, reference=None, **script):
    with serving(Script(dialect=dialect, ttft_ms=0, gap_ms=0, **script)) as server:
        diagnosis = diagnose(DoctorRequest(server.url, reference=reference and str(reference)), Progress())
    for finding in diagnosis.findings:
        # A code's own cure is for a local model.
        assert finding.remedy not in ("", code_of(finding).remedy)
        assert not re.search("--fix|--device|ovbench export", finding.remedy)
    return diagnosis


def codes(diagnosis):
    return [f"{finding.severity} {finding.code}" for finding in diagnosis.findings]


def reference_in(folder, pattern=r"<bos>|<end>|\s*[^\s<]+|\s+"):
    """It counts as the scripted server does, unless given another `pattern`."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<bos>", "eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").touch()
    return folder


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_healthy_server_has_no_finding(dialect):
    assert codes(examined(dialect)) == []


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_chat_that_is_as_long_as_a_completion_has_no_template(dialect, monkeypatch):
    monkeypatch.setattr(scripted, "render", lambda messages, reply=True: messages[-1]["content"])
    assert codes(examined(dialect)) == ["error no-chat-template"]


@pytest.mark.parametrize("dialect", ["vllm", "model-server"])
def test_two_tokens_can_be_a_whole_template(dialect, monkeypatch):
    def brief(messages, reply=True):
        forms = {"user": "[INST] {} [/INST]", "assistant": " {}" + END}
        return "".join(forms[each["role"]].format(each["content"]) for each in messages)

    monkeypatch.setattr(scripted, "render", brief)
    assert codes(examined(dialect)) == []


@pytest.mark.parametrize("dialect", ["vllm", "model-server"])
def test_a_server_that_refuses_to_chat_has_no_template(dialect, monkeypatch):
    def refuse(*_):
        raise RefusedError(400, "the tokenizer defines no chat template")

    monkeypatch.setattr(scripted, "render", refuse)
    diagnosis = examined(dialect)
    assert codes(diagnosis) == ["error no-chat-template"]
    assert "defines no chat template" in diagnosis.findings[0].message


@pytest.mark.parametrize("dialect", ["vllm", "model-server"])
def test_a_doubled_bos(dialect, monkeypatch, tmp_path):
    monkeypatch.setattr(scripted, "render", lambda *given: "<bos> " + render(*given))
    # Model Server shows no ids, so there it takes the reference's count.
    reference = reference_in(tmp_path) if dialect == "model-server" else None
    assert codes(examined(dialect, reference)) == ["warning double-bos"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_turn_that_does_not_stop(dialect):
    diagnosis = examined(dialect, answer="Paris.\nuser\nAnd that of Italy?\nassistant\nRome.")
    assert codes(diagnosis) == ["error end-token-not-stop"]


def test_without_a_tokenizer_to_ask_the_counts_are_compared(tmp_path):
    assert codes(examined("model-server", reference_in(tmp_path))) == []
    other = reference_in(tmp_path, r"\s*\w+|\S|\s+")
    assert codes(examined("model-server", other)) == ["error tokenizer-mismatch"]


def test_a_failed_request_is_a_finding_in_the_server_s_words():
    diagnosis = examined("vllm", fault="error")
    assert codes(diagnosis) == ["error case-failed"]
    assert scripted.WORDS in diagnosis.findings[0].message


def test_what_does_not_reach_a_server_is_refused(tmp_path):
    with serving() as server:
        with pytest.raises(InputError, match="--device does not reach"):
            diagnose(DoctorRequest(server.url, device="GPU"), Progress())
        with pytest.raises(InputError, match="--reference cannot be a server"):
            diagnose(DoctorRequest(server.url, reference=server.url), Progress())
        with pytest.raises(InputError, match="--fix cannot repair"):
            check_can_fix(tmp_path, server.url)


def test_a_loop_behind_a_server_is_tried_with_sampling():
    diagnosis = examined("plain", answer="And so" + " on and" * 80)
    assert [one.change for one in diagnosis.experiments] == ["--temperature 0.7"] * 2
    assert codes(diagnosis) == ["warning unexplained"]


def test_answers_do_not_pass_where_no_prompt_fitted_the_context():
    diagnosis = examined("vllm", context=10)
    assert set(codes(diagnosis)) == {"error context-overflow"}
    (answers,) = [check for check in diagnosis.checks if check.name == "answers"]
    assert (answers.status, answers.detail) == ("not checked", "no prompt fits the context")
