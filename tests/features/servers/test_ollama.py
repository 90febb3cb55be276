"""A real Ollama with SmolLM2 in Q8_0."""

import io
import json

import numpy as np
import pytest

from ovbench.cli.main import main
from ovbench.features.doctor.run import DoctorRequest, diagnose
from ovbench.models.gguf.header import read_header
from ovbench.schema.case import Formatting, Prompt, Sampling, Workload
from ovbench.schema.errors import OvbenchError, UnavailableError
from ovbench.schema.progress import Progress
from tests.features.servers.asking import ask, backend_at, prepare
from tests.features.servers.ollama import ollama
from tests.gguf_files import TOKENS, cached_gguf, edited, stored
from tests.pipelines.text.test_structured import ASKED

QUESTION = "What is the capital of France?"
# Ollama takes the text around .Thinking for the marks of a thought. So the first sentence is one.
THINKING = (
    '{{ range .Messages }}{{ if eq .Role "user" }}<|im_start|>user\n{{ .Content }}<|im_end|>\n'
    "<|im_start|>assistant\n{{ else }}{{ if .Thinking }}assistant{{ .Thinking }}.{{ end }}{{ end }}{{ end }}"
)


def with_one_token(gguf, out):
    """All its logits are zero, so it writes the first token for ever, and that is made an ordinary one."""
    metadata = read_header(gguf).metadata
    first = {TOKENS: "Gq", "tokenizer.ggml.token_type": 1}
    changes = {key: [value, *metadata[key][1:]] for key, value in first.items()}
    return edited(gguf, out, changes, {"output_norm.weight": stored(np.zeros(576), "F32")})


@pytest.fixture(scope="module")
def url(smol_hf, tmp_path_factory):
    model = f"FROM {cached_gguf(smol_hf, 'smol', 'Q8_0')}\nPARAMETER num_thread 1\n"
    home = tmp_path_factory.mktemp("ollama")
    damaged = with_one_token(cached_gguf(smol_hf, "smol", "Q8_0"), home / "damaged.gguf")
    modelfiles = {
        "smol": model,
        "bare": model + "TEMPLATE {{ .Prompt }}\n",
        "thinking": model + f'TEMPLATE """{THINKING}"""\n',
        "damaged": f"FROM {damaged}\nPARAMETER num_thread 1\n",
    }
    with ollama(home, modelfiles) as address:
        yield address


def test_a_raw_prompt_is_raw_and_a_long_one_is_not_cut(url):
    backend = backend_at(f"{url}#smol:latest", prefix_cache=True)
    raw = ask(backend, question=QUESTION, max_new_tokens=1, formatting=Formatting(raw=True))
    chat = ask(backend, question=QUESTION, max_new_tokens=4)
    assert (backend.describe().server.kind, raw.input_tokens, chat.input_tokens) == ("ollama", 7, 16)
    assert (chat.outputs[0].text, chat.step_tokens) == ("The capital of France", (1,) * 4)
    with pytest.raises(OvbenchError, match="exceeds the context"):
        ask(backend, question="word " * 600)
    with pytest.raises(UnavailableError, match="no log-probabilities"):
        backend.encode(QUESTION)


def test_our_settings_apply(url):
    backend = backend_at(f"{url}#smol:latest", prefix_cache=True)
    stopped = ask(backend, question=QUESTION, stop_strings=(" is",)).outputs[0]
    assert (stopped.text, stopped.finish_reason) == ("The capital of France", "stop")
    penalized = ask(backend, question=QUESTION, max_new_tokens=6, sampling=Sampling(repetition_penalty=5))
    assert "capital of France" not in penalized.outputs[0].text


def test_prompts_that_start_differently_have_the_length_that_was_asked_for(url, tmp_path, capsys):
    words = "--input-tokens 40 --max-new-tokens 3 --concurrency 2 --requests 4 --json"
    assert main(["load", f"{url}#smol:latest", *words.split(), "--out", str(tmp_path / "out")]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["server"], row["completed"], row["input_tokens"], row["cache"]) == ("ollama", 4, 40, "cold")


@pytest.mark.parametrize(("model", "outcome"), [("smol", "passed"), ("bare", "failed")])
def test_doctor_tells_whether_it_has_a_template(url, model, outcome, monkeypatch):
    monkeypatch.setattr("ovbench.features.doctor.answers.new_tokens", lambda text: 8)
    diagnosis = diagnose(DoctorRequest(f"{url}#{model}:latest"), Progress())
    assert [check.status for check in diagnosis.checks if check.name == "template"] == [outcome]


def test_a_schema_holds_the_answer(url):
    backend, asked = backend_at(f"{url}#smol:latest"), Workload(prompt=ASKED, max_new_tokens=64)
    assert list(json.loads(backend.generate(asked, prepare(backend, asked)).outputs[0].answer)) == [
        "name",
        "age",
    ]


def printed(capsys, *words):
    main([*map(str, words), "--json"])
    result = json.loads(capsys.readouterr().out)
    return result, {finding["code"] for finding in result["findings"]}


def test_a_run_keeps_what_came_before_the_cut(url, tmp_path, capsys):
    words = ["-p", QUESTION, "--prefix-cache", "--rounds", 1, "--repeats", 1, "--out", tmp_path / "out"]
    result, codes = printed(capsys, "run", f"{url}#damaged:latest", *words)
    for row in result["rows"]:
        assert (row["finish_reason"], row["input_tokens"], row["output_tokens"]) == ("repetition", 16, 31)
        assert (row["text"], row["loop_period"], row["failed_trials"]) == ("Gq" * 31, 1, 0)
        assert row["decode_tok_s"] > 0
    assert {"repetition-cut", "broken-output"} <= codes
    assert not codes & {"case-failed", "short-output", "estimated-tokens"}


def test_a_load_test_keeps_it_too(url, tmp_path, capsys):
    words = ["--input-tokens", 40, "--concurrency", 1, "--requests", 2, "--out", tmp_path / "out"]
    result, codes = printed(capsys, "load", f"{url}#damaged:latest", *words)
    (row,) = result["rows"]
    assert (row["completed"], row["input_tokens"], row["output_tokens"]) == (2, 40, 31)
    assert {"repetition-cut", "broken-output"} <= codes
    assert not codes & {"requests-failed", "estimated-tokens"}


def test_a_chat_shows_the_cut_and_goes_on(url, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"Hi\nWhat?\n"))))
    main(["chat", f"{url}#damaged:latest", "--out", str(tmp_path / "out")])
    assert " ".join(capsys.readouterr().out.split()).count("| cut for repeating |") == 2


def test_doctor_names_the_repeated_token(url):
    diagnosis = diagnose(DoctorRequest(f"{url}#damaged:latest"), Progress())
    assert "case-failed" not in {finding.code for finding in diagnosis.findings}
    assert any("31 times over" in finding.message for finding in diagnosis.findings)


def test_reasoning_before_a_schema_is_output_and_not_input(url):
    backend = backend_at(f"{url}#thinking:latest", prefix_cache=True)
    prompt = Prompt(id="p1", turns=("Who was Napoleon?",), json_schema='{"enum": ["an emperor"]}')
    asked = Workload(prompt=prompt, max_new_tokens=64)
    generation = backend.generate(asked, prepare(backend, asked))
    output = generation.outputs[0]
    assert json.loads(output.answer) == "an emperor"
    assert output.token_count > len(output.text.split()) > 8
    assert generation.step_tokens == (1,) * output.token_count
    assert generation.input_tokens == ask(backend, question=prompt.turns[0], max_new_tokens=1).input_tokens


def test_thinking_is_ollamas_own_switch_and_is_refused_for_a_model_without_it(url, tmp_path, capsys):
    words = ["-p", QUESTION, "--mode", "eos", "--max-new-tokens", "24", "--rounds", "1", "--repeats", "1"]
    words += ["--thinking", "on,off", "--json"]
    assert main(["run", f"{url}#smol:latest", *words, "--out", str(tmp_path / "a")]) == 2
    assert "no switch for thinking" in capsys.readouterr().err
    assert main(["run", f"{url}#thinking:latest", *words, "--out", str(tmp_path / "b")]) == 0
    on, off = json.loads(capsys.readouterr().out)["rows"]
    assert on["thinking_tokens"] > 0
    assert off["thinking_tokens"] == 0
