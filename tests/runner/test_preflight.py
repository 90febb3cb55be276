"""--dry-run refuses what the run refuses, and the run makes no model in vain."""

import dataclasses
import json
from types import SimpleNamespace

import psutil
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from ovbench.models.resolve import locate, materialize
from ovbench.runner.dry_run import forecast
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress

# The sizes of Llama 3 8B.
CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """Has 24 GiB of memory, and room on its disk. Nothing may be exported on it."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=24 * 2**30, total=2**35))
    monkeypatch.setattr("ovbench.models.disk.free_bytes", lambda _: 2**40)
    monkeypatch.setattr("ovbench.models.cache.installed_exporter", lambda: "abcdef")
    monkeypatch.setattr("ovbench.models.export._make", lambda *_: pytest.fail("an export began"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def large(tmp_path):
    folder = tmp_path / "large"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(512)
    tokenizer.save(str(folder / "tokenizer.json"))
    return {"models": str(folder), "random_weights": True}


@pytest.fixture
def request_for(scripted_runtime):
    def request_for(values, **fields):
        plan = parse_plan({"prompt": "one two", "rounds": 1, "repeats": 1, **values})
        return RunRequest(plan, runtime=scripted_runtime, **fields)

    return request_for


def refusal_of_both(request):
    messages = []
    for command in (forecast, execute):
        with pytest.raises(InputError) as refused:
            command(request)
        messages.append(str(refused.value))
    assert messages[0] == messages[1]
    return messages[0]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        # All but the embedding, which is not repacked.
        ({"weights": "fp32"}, "the weights take 28.0 GiB, but CPU has 24.0 GiB"),
        # 64 sequences of 255 blocks of 32 tokens, each with 65,536 values of 9.25 bits.
        ({"batch": 64, "input_tokens": 8000}, "the weights take 7.0 GiB, the KV cache 36.9 GiB and"),
        ({"input_tokens": 9000}, "is 9,000 tokens and 128 more"),
        ({"prompt": "word " * 9000}, "is at least 9,000 tokens and 128 more"),
        ({"prompt_lookup": True}, "random weights write none"),
        ({"beams": 2, "temperature": 1}, "beam search does not sample"),
    ],
)
def test_a_model_that_cannot_run_is_not_exported(large, request_for, values, cause, tmp_path):
    assert cause in refusal_of_both(request_for(large | values))
    assert not (tmp_path / "results").exists()


def test_what_an_export_needs_is_checked(large, request_for, monkeypatch):
    assert "does not divide" in refusal_of_both(request_for(large | {"weights": "int4", "group_size": 96}))
    monkeypatch.setattr("ovbench.models.disk.free_bytes", lambda _: 10**9)
    assert "too little disk space" in refusal_of_both(request_for(large))
    monkeypatch.setattr("ovbench.models.cache.installed_exporter", lambda: None)
    assert "the exporter is not installed" in refusal_of_both(request_for(large))


def reconfigured(large, tmp_path, **config):
    (tmp_path / "large/config.json").write_text(json.dumps(CONFIG | config))
    (tmp_path / "large/model.safetensors").write_bytes(b"weights")
    return {"models": large["models"]}


def test_a_reranker_is_not_exported_for_documents_that_do_not_fit(large, request_for, tmp_path):
    head = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}}
    values = reconfigured(large, tmp_path, **head) | {"documents": tmp_path / "documents.jsonl"}
    lines = [json.dumps({"text": "word " * length}) for length in range(1, 1001)]
    values["documents"].write_text("\n".join(lines))
    assert "1,000 documents of up to 1,000 tokens takes about" in refusal_of_both(request_for(values))


def test_a_speech_model_that_does_not_fit_is_not_exported(large, request_for, tmp_path, monkeypatch):
    values = reconfigured(large, tmp_path, model_type="whisper") | {"prompt": (), "weights": "fp32"}
    settings = {"no_timestamps_token_id": 1, "is_multilingual": False}
    (tmp_path / "large/generation_config.json").write_text(json.dumps(settings))
    monkeypatch.setattr("ovbench.models.source.Source.weight_bytes", 16 * 10**9)
    assert "the weights take 29.8 GiB, but CPU has 24.0 GiB" in refusal_of_both(request_for(values))


def test_a_checkpoint_is_weighed_by_its_tensors_and_not_by_its_config(large, request_for, tmp_path):
    values = reconfigured(large, tmp_path) | {"weights": "fp32"}
    weights = 4 * 10**9
    header = json.dumps({"all": {"dtype": "F32", "shape": [4, weights // 4]}}).encode()
    with (tmp_path / "large/model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
    source = locate(values["models"])
    as_on_disk = dataclasses.replace(source, files=source.files | {"model.safetensors": 4 * weights})
    assert as_on_disk.parameters == weights
    assert forecast(request_for(values)).unchecked == [large["models"]]


def test_an_export_at_hand_overrules_the_estimate(large, request_for, scripted_ir, monkeypatch):
    monkeypatch.setattr("ovbench.runner.fit.is_ready_locally", lambda *_: True)
    made = materialize(locate(str(scripted_ir)), None, Progress())
    monkeypatch.setattr("ovbench.runner.prepare.materialize", lambda *_: made)
    assert len(forecast(request_for(large | {"weights": "fp32"})).cases) == 1


def test_a_sweep_keeps_what_fits_and_names_what_was_only_estimated(large, request_for):
    ahead = forecast(request_for(large | {"weights": ["fp32", "int4"], "prompt": "word " * 8000}))
    assert [case["weights"] for case in ahead.cases] == ["int4"]
    assert [finding.code for finding in ahead.findings] == ["case-skipped"]
    assert ahead.unchecked == [large["models"]]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"prompt": "word " * 9000}, "but this model holds"),
        ({"set": {"MY_TOKEN": "secret"}}, "holds a credential"),
        ({"reference": "./nowhere"}, "does not exist"),
    ],
)
def test_a_model_at_hand_gets_the_checks_of_the_run(scripted_ir, request_for, values, cause):
    assert cause in refusal_of_both(request_for({"models": str(scripted_ir), **values}))


def test_a_reference_that_does_not_fit_is_refused(scripted_ir, large, request_for, tmp_path, monkeypatch):
    (tmp_path / "large/model.safetensors").write_bytes(b"weights")
    monkeypatch.setattr("ovbench.models.source.Source.weight_bytes", 16 * 10**9)
    request = request_for({"models": str(scripted_ir), "reference": large["models"]})
    assert "takes 29.8 GiB in float32, but this machine has 24.0 GiB" in refusal_of_both(request)


def test_the_folder_is_checked_and_left_as_it_is(scripted_ir, request_for, tmp_path):
    values, out = {"models": str(scripted_ir)}, tmp_path / "out"
    assert forecast(request_for(values, out=out)).unchecked == []
    assert not out.exists()
    execute(request_for(values, out=out))
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    assert "already holds results" in refusal_of_both(request_for(values, out=out))
    assert "other workloads" in refusal_of_both(request_for(values | {"prompt": "x"}, out=out, resume=True))
    assert forecast(request_for(values | {"rounds": 2}, out=out, resume=True)).rounds == 2
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
