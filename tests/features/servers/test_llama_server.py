"""A real llama-server with SmolLM2 in F16."""

import json

import pytest

from ovbench.pipelines.text.protocols import Span
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.backend import Demand, TurnInput
from ovbench.schema.case import Formatting, Sampling, Workload
from ovbench.schema.errors import OvbenchError
from ovbench.schema.plan import parse_plan
from tests.features.servers.asking import ask, backend_at, prepare, workload
from tests.features.servers.llama import llama_server
from tests.gguf_files import cached_gguf
from tests.pipelines.text.test_structured import ASKED

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def url(smol_hf):
    with llama_server(cached_gguf(smol_hf, "smol", "F16")) as address:
        yield address


def test_it_stands_beside_a_local_model_in_one_table(url, tiny_ir, tmp_path):
    values = {"prompt": QUESTION, "input_tokens": 40, "max_new_tokens": 12, "mode": "fixed", "threads": 1}
    plan = parse_plan({"models": [f"ov={tiny_ir}", f"llama={url}"], "rounds": 1, "repeats": 1, **values})
    results = execute(RunRequest(plan, out=tmp_path / "out"))
    local, served = results.rows[:2], results.rows[2:]
    assert [row["input_tokens"] for row in served] == [row["input_tokens"] for row in local] == [37, 40]
    assert {(row["output_tokens"], row["cache"]) for row in results.rows} == {(12, "cold")}
    assert {(row["clock"], row["length_forced_by"], row["threads"]) for row in results.rows} == {
        ("runtime", "ignore_eos", 1),
        ("client", "masked_eos", None),
    }
    assert served[0]["text"].startswith("The capital of France is Paris.")


def test_its_cache_stops_and_errors_are_as_we_take_them(url):
    backend = backend_at(url, prefix_cache=True)
    backend.load(Demand(shapes=()))
    cold, warm = ask(backend, question=QUESTION), ask(backend, question=QUESTION, stop_tokens=(" is",))
    assert (cold.cache, warm.cache, warm.exchange.cached_tokens) == ("cold", "warm", 36)
    assert (cold.outputs[0].end_token_at, cold.step_tokens) == (8, (1,) * 8)
    assert (warm.outputs[0].text, warm.outputs[0].finish_reason) == ("The capital of France", "stop")
    assert cold.exchange.server_cpu_s > 0
    described = backend.describe()
    assert (described.eos_token_id, described.server.model.context_length) == (2, 1024)
    with pytest.raises(OvbenchError, match=r"400.*invalid tokens"):
        backend.generate(workload(), TurnInput(token_ids=(10**6,), templated=False))


def test_its_repetition_penalty_reaches_back_to_the_prompt(url):
    penalized = ask(backend_at(url), question=QUESTION, sampling=Sampling(repetition_penalty=5))
    assert "capital of France" not in penalized.outputs[0].text


def test_its_log_probabilities_agree_with_transformers(smol_hf, url):
    import torch
    from transformers import AutoModelForCausalLM

    backend = backend_at(url)
    # The parrot is three tokens, none of them a whole character.
    ids = backend.encode("The quick brown 🦜 jumps over the lazy dog.<|im_end|>\n")
    (scored,) = backend.scorer().score([Span(ids=ids, scored=len(ids) - 1)])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(smol_hf, dtype=torch.float32)(
            torch.tensor([ids])
        ).logits
    expected = logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
    assert scored == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("raw", [False, True])
def test_a_schema_holds_on_both_endpoints_and_is_not_forced_past_its_end(url, raw):
    backend = backend_at(url)
    asked = Workload(prompt=ASKED, mode="fixed", max_new_tokens=64, formatting=Formatting(raw=raw))
    made = backend.generate(asked, prepare(backend, asked))
    assert list(json.loads(made.outputs[0].answer)) == ["name", "age"]
    assert made.exchange.length_forced_by == "none"
