"""The command from its options to its answer, with a stand-in for the exporter and a scripted runtime."""

import functools
import json

import pytest

from ovbench.cli.main import main
from ovbench.features.estimate.analysis import METHOD_ERROR
from ovbench.features.estimate.export_needs import export_memory
from ovbench.models.inspect import inspect_ir
from ovbench.models.source import Source
from ovbench.runner.run import RunRequest
from ovbench.schema.model import Footprint, LocalModel, Recipe
from tests.features.estimate import layered
from tests.features.estimate.configs import config_folder
from tests.stub_ir import stub_ir

GIB = 2**30


@pytest.fixture(autouse=True)
def exports(tmp_path, monkeypatch, scripted_runtime):
    """The names of the models that were exported."""
    names = []

    def materialize(source, recipe, progress):
        assert recipe.random_weights
        names.append(f"{source.name} as {recipe.weights}")
        folder = stub_ir(tmp_path / "exports" / str(len(names)))
        (folder / "config.json").write_bytes((source.folder / "config.json").read_bytes())
        has_experts = "num_local_experts" in source.config
        footprint = Footprint(bytes_per_token=1, layer_parameters=1, has_experts=has_experts)
        changes = {"recipe": recipe, "content_hash": names[-1], "footprint": footprint}
        return LocalModel(folder, inspect_ir(folder, source.typed).model_copy(update=changes))

    monkeypatch.setattr("ovbench.runner.prepare.materialize", materialize)
    monkeypatch.setattr("ovbench.models.cache.installed_exporter", lambda: "abcdef")
    scripted_request = functools.partial(RunRequest, runtime=layered.RUNTIME)
    monkeypatch.setattr("ovbench.cli.execute.RunRequest", scripted_request)
    monkeypatch.setattr("ovbench.runner.run.RunRequest", scripted_request)
    monkeypatch.setattr("ovbench.features.estimate.run.last_level_cache_bytes", lambda: 32 * 2**20)
    monkeypatch.setattr("ovbench.models.disk.free_bytes", lambda _: 500 * GIB)
    set_memory(monkeypatch, 64 * GIB)
    monkeypatch.chdir(tmp_path)
    config_folder(tmp_path / "llama")
    layered.calls.clear()
    layered.loads.clear()
    return names


def set_memory(monkeypatch, free_bytes):
    for module in ("runner.fit", "features.estimate.run", "features.estimate.timing"):
        monkeypatch.setattr(f"ovbench.{module}.available_bytes", lambda: free_bytes)


@pytest.fixture
def estimate(capsys):
    def run(*words, exit_code=0):
        capsys.readouterr()
        assert main(["estimate", *words, "--json"]) == exit_code, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


def codes(answer):
    return [finding["code"] for finding in answer["findings"]]


def test_each_format_and_length_is_extended_to_the_true_depth(estimate, exports):
    answer = estimate("llama", "--weights", "int8,int4", "--input-tokens", "10,100", "--rounds", "2")

    figures = [(row["weights"], row["ttft_ms"], 1000 / row["decode_tok_s"]) for row in answer["rows"]]
    expected = [("int8", 37, 72), ("int8", 325, 72), ("int4", 37, 40), ("int4", 325, 40)]
    assert figures == [pytest.approx(row) for row in expected]
    assert answer["probe_layers"] == [1, 4]
    assert answer["findings"] == []
    assert exports[:2] == ["llama cut to 1 layer as int8", "llama cut to 4 layers as int8"]
    # Without noise, the method's own error is all that is left of the range.
    first = answer["rows"][0]
    assert first["ttft_ms_high"] == pytest.approx(37 * (1 + METHOD_ERROR))
    assert first["decode_tok_s_low"] == pytest.approx(1000 / 72 / (1 + METHOD_ERROR))


def test_the_two_probes_of_a_case_take_turns(estimate):
    estimate("llama", "--weights", "int8,int4", "--rounds", "1")
    # Each process has a warm-up and three trials.
    for case_calls in (layered.calls[:8], layered.calls[8:]):
        assert len({weights for _, weights in case_calls}) == 1
        assert case_calls[-1] != case_calls[-2]
        assert case_calls[-3] != case_calls[-4]


@pytest.mark.slow
def test_the_range_holds_the_true_speed_when_the_noise_is_magnified(estimate, monkeypatch):
    monkeypatch.setenv("LAYERED_NOISE", "0.15")
    thread_counts = ",".join(map(str, range(1, 21)))
    rows = estimate("llama", "--threads", thread_counts, "--max-new-tokens", "4", "--rounds", "4")["rows"]
    true_speed = 1000 / 72
    errors = [abs(row["decode_tok_s"] / true_speed - 1) for row in rows]
    assert sum(error > METHOD_ERROR for error in errors) >= 2
    assert sum(row["decode_tok_s_low"] <= true_speed <= row["decode_tok_s_high"] for row in rows) >= 18


def test_a_shallow_model_is_measured_whole(estimate, exports, tmp_path):
    config_folder(tmp_path / "shallow", num_hidden_layers=3)
    answer = estimate("shallow")
    (row,) = answer["rows"]
    assert exports == ["shallow with all layers as int8"]
    assert answer["probe_layers"] is None
    assert row["decode_tok_s_low"] < row["decode_tok_s"] == pytest.approx(1000 / 14)


def test_what_does_not_fit_gets_its_memory_and_no_export(estimate, exports, monkeypatch):
    set_memory(monkeypatch, 14 * GIB)
    answer = estimate("llama", "--weights", "fp32,int4", "--rounds", "2")

    fp32, int4 = answer["rows"]
    assert (fp32["fits"], fp32["max_context"], fp32["ttft_ms"], fp32["decode_tok_s"]) == (
        False,
        0,
        None,
        None,
    )
    assert fp32["size_mb"] == pytest.approx(4 * 8.03e9 / 2**20, rel=0.02)
    assert int4["peak_rss_mb"] > int4["least_memory_mb"] > int4["size_mb"]
    assert int4["fits"]
    assert all(name.endswith("int4") for name in exports)
    assert [finding["rows"] for finding in answer["findings"]] == [[fp32["id"]]]
    conclusion = " ".join(answer["conclusion"])
    assert conclusion.startswith("fp32 does not fit")
    assert "int4 fits" in conclusion
    assert "The export to int4 will need about" in conclusion


def test_max_context_is_the_longest_that_a_run_accepts(estimate, monkeypatch):
    set_memory(monkeypatch, 14 * GIB)
    case = ("llama", "--weights", "int4", "--batch", "4", "--kv-precision", "f16")
    too_long = estimate(*case, "--input-tokens", "130000")
    longest = too_long["rows"][0]["max_context"]
    assert 1000 < longest < 130000
    assert f"would with up to {longest:,} tokens" in too_long["conclusion"][0]

    dry_run = ["run", *case, "--mode", "fixed", "--random-weights", "--dry-run", "--input-tokens"]
    assert main([*dry_run, str(longest - 128)]) == 0
    assert main([*dry_run, str(longest - 127)]) == 2


def test_max_context_ends_at_the_models_own(estimate, tmp_path):
    config_folder(tmp_path / "short", max_position_embeddings=300)
    (row,) = estimate("short")["rows"]
    assert (row["fits"], row["max_context"]) == (False, 300)


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [("num_hidden_layers", "80", '"80"'), ("hidden_size", 8192.0, "8192.0"), ("num_attention_heads", 0, "0")],
)
def test_a_size_that_is_no_whole_number_is_named(key, value, shown, tmp_path, exports, capsys):
    file = tmp_path / "llama" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {key: value}), encoding="utf-8")
    assert main(["estimate", "llama"]) == 2
    assert f"has {shown} for {key}" in capsys.readouterr().err
    assert not exports


@pytest.mark.slow
def test_a_size_that_is_left_to_the_familys_default_counts(estimate, tmp_path, monkeypatch, capsys):
    set_memory(monkeypatch, GIB)
    # Gemma 3 4B states only these. Its text model has 3,880 million weights.
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    file = tmp_path / "llama" / "config.json"
    config = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], **sizes}
    file.write_text(json.dumps(config), encoding="utf-8")
    answer = estimate("llama", "--weights", "int8")
    assert answer["rows"][0]["size_mb"] * 2**20 == pytest.approx(3.88e9, rel=0.01)
    assert codes(answer) == ["does-not-fit"]

    file.write_text(json.dumps(config | {"model_type": "of_next_year"}), encoding="utf-8")
    assert main(["estimate", "llama"]) == 2
    assert "has no vocab_size" in capsys.readouterr().err


def test_a_byte_order_mark_does_not_reach_the_exporter(estimate, tmp_path):
    file = tmp_path / "llama" / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_bytes()) | {"num_hidden_layers": 2}), encoding="utf-8-sig"
    )
    assert estimate("llama", "--rounds", "1")["probe_layers"] is None
    assert (tmp_path / "exports" / "1" / "config.json").read_bytes().startswith(b"{")


def test_the_export_of_experts_needs_what_was_measured():
    # A Qwen3-MoE with 403 million weights in their experts took 3,570 MiB beside the mapped files.
    config = {
        "model_type": "qwen3_moe",
        "vocab_size": 49152,
        "hidden_size": 1024,
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "num_experts": 64,
        "moe_intermediate_size": 512,
    }
    source = Source("m", needs_export=True, config=config, files={})
    assert export_memory(source, Recipe(weights="int4")).least_bytes / 2**20 == pytest.approx(3570, rel=0.1)


def test_a_mixture_of_experts_gets_one_caution(estimate, tmp_path):
    config_folder(tmp_path / "experts", num_local_experts=2, num_experts_per_tok=1)
    answer = estimate("experts", "--rounds", "2")
    (finding,) = answer["findings"]
    assert (finding["code"], finding["severity"]) == ("random-weights", "warning")
    assert "mixture of experts" in finding["message"]
    assert "Read that with these findings: random-weights." in answer["conclusion"]
    assert finding["rows"] == [answer["rows"][0]["id"]]


def test_a_probe_that_fails_costs_the_speed_and_not_the_memory(estimate, monkeypatch):
    monkeypatch.setenv("LAYERED_UNLOADABLE", "4")
    answer = estimate("llama", exit_code=1)
    (row,) = answer["rows"]
    assert (row["fits"], row["decode_tok_s"], row["ttft_ms_low"]) == (True, None, None)
    assert codes(answer) == ["case-failed", "not-timed"]


def test_a_probe_whose_export_has_no_room_is_not_begun(estimate, exports, monkeypatch, tmp_path):
    config_folder(tmp_path / "wordy", num_hidden_layers=8, vocab_size=512000)
    set_memory(monkeypatch, 16 * GIB)
    answer = estimate("wordy", "--weights", "int4", exit_code=1)
    assert exports == []
    assert answer["rows"][0]["fits"]
    assert "the export of wordy cut to 1 layer needs" in answer["findings"][0]["message"]
    assert "export it on another machine" in answer["conclusion"][-1]


def test_an_answer_of_one_token_has_no_decode_speed(estimate):
    answer = estimate("llama", "--max-new-tokens", "1", "--rounds", "2")
    assert answer["rows"][0]["ttft_ms"] == pytest.approx(5 + 0.1 * 32 * 256)
    assert answer["rows"][0]["decode_tok_s"] is None
    assert answer["findings"] == []


def test_the_table_says_that_it_has_estimates(capsys):
    assert main(["estimate", "llama", "--weights", "int4", "--threads", "1,2", "--rounds", "2"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Estimates for llama, not measurements" in shown
    assert "weights threads" in shown
    assert "~25.0 (21.7-28.7)" in shown
    assert "at 1 and 4 layers, and extended to 32" in shown


def test_a_saved_estimate_is_no_result(estimate, tmp_path, capsys):
    answer = estimate("llama", "--rounds", "2", "--out", "results/saved")
    saved = tmp_path / "results" / "saved"
    assert json.loads((saved / "summary.json").read_text(encoding="utf-8")) == answer
    assert "decode_tok_s_low" in (saved / "summary.csv").read_text(encoding="utf-8")
    assert list(tmp_path.rglob("run.json")) == []
    assert main(["history"]) == 2
    assert "there is no result" in capsys.readouterr().err
    estimate("llama", "--rounds", "2", "--out", "results/saved")


@pytest.mark.parametrize(
    ("name", "message"),
    [("run.json", "holds measurements"), ("summary.csv", "would be written over")],
)
def test_out_never_replaces_other_files(name, message, tmp_path, exports, capsys):
    (tmp_path / name).write_text("mine", encoding="utf-8")
    assert main(["estimate", "llama", "--out", "."]) == 2
    assert message in capsys.readouterr().err
    assert exports == []


def test_an_interruption_does_not_advise_to_resume(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("ovbench.runner.turns.Turns.run_round", interrupt)
    assert main(["estimate", "llama"]) == 130
    assert capsys.readouterr().err.endswith("Interrupted.\n")


def test_what_has_no_config_to_cut_is_refused(tmp_path, capsys):
    stub_ir(tmp_path / "exported")
    config_folder(tmp_path / "embedder", model_type="bert", architectures=["BertModel"])
    config_folder(tmp_path / "quantized", quantization_config={"quant_method": "gptq"})
    messages_by_model = {
        "exported": "measure this one as it is: ovbench run exported",
        "http://127.0.0.1:9/v1": "is a server",
        "embedder": "is an embedding model",
        "quantized": "already quantized (gptq)",
    }
    for model, message in messages_by_model.items():
        assert main(["estimate", model]) == 2
        assert message in " ".join(capsys.readouterr().err.split())
