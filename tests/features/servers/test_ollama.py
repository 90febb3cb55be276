"""A real Ollama with SmolLM2 in Q8_0."""

import json

import pytest

from ovbench.cli.main import main
from ovbench.features.doctor.run import Request, diagnose
from ovbench.schema.case import Formatting, Sampling, Workload
from ovbench.schema.errors import OvbenchError, UnavailableError
from ovbench.schema.progress import Progress
from tests.features.servers.asking import ask, backend_at, prepare
from tests.features.servers.ollama import ollama
from tests.gguf_files import cached_gguf
from tests.pipelines.text.test_structured import ASKED

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def url(smol_hf, tmp_path_factory):
    model = f"FROM {cached_gguf(smol_hf, 'smol', 'Q8_0')}\nPARAMETER num_thread 1\n"
    modelfiles = {"smol": model, "bare": model + "TEMPLATE {{ .Prompt }}\n"}
    with ollama(tmp_path_factory.mktemp("ollama"), modelfiles) as address:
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
    monkeypatch.setattr("ovbench.features.doctor.server.new_tokens", lambda text: 8)
    diagnosis = diagnose(Request(f"{url}#{model}:latest"), Progress())
    assert [check.status for check in diagnosis.checks if check.name == "template"] == [outcome]


def test_a_schema_holds_the_answer(url):
    backend, asked = backend_at(f"{url}#smol:latest"), Workload(prompt=ASKED, max_new_tokens=64)
    assert list(json.loads(backend.generate(asked, prepare(backend, asked)).outputs[0].answer)) == [
        "name",
        "age",
    ]
