"""--depth with --prefix-cache times the prompt's own tokens, after a context that is in the cache."""

import json

import pytest

from ovbench.analysis.same_work import same_work
from ovbench.pipelines.text.analysis import prefill_at_depth_in_words
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.report.results import analysis_of, read_results
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from ovbench.schema.trial import Generation
from tests.families import tiny_family
from tests.features.llm_bench.reports import llama_test
from tests.features.servers.scripted import Script, serving

AT_DEPTH = {"input_tokens": 40, "depth": [0, 70], "prefix_cache": True, "mode": "fixed", "max_new_tokens": 6}


def run(folder, model, **values):
    plan = parse_plan({"models": [str(model)], "rounds": 1, "repeats": 2, **AT_DEPTH, **values})
    return execute(RunRequest(plan, out=folder / "out"))


def run_on_server(folder, script, **values):
    with serving(script) as server:
        return run(folder, server.url, **values)


def measured_payloads(folder):
    lines = (folder / "out" / "trials.jsonl").read_text(encoding="utf-8").splitlines()
    trials = [json.loads(line) for line in lines]
    return [trial["payload"] for trial in trials if trial["phase"] == "measured"]


def codes(results):
    return {finding["code"] for finding in results.findings}


def tokens_read(row):
    return row["prefill_tok_s"] * row["ttft_ms"] / 1000


def test_every_repeat_finds_the_context_in_the_cache_and_reads_the_prompt(tmp_path):
    results = run_on_server(tmp_path, Script("llama-server", keeps_prefixes=True))
    assert [payload["exchange"]["cached_tokens"] for payload in measured_payloads(tmp_path)] == [0, 0, 70, 70]
    shown = [(row["input_tokens"], row["cached_depth"], row["cache"]) for row in results.rows]
    assert shown == [(40, 0, "cold"), (110, 70, "warm")]
    assert [tokens_read(row) for row in results.rows] == pytest.approx([40, 40], rel=0.1)
    assert "prefix-cache-hit" not in codes(results)
    (summary,) = prefill_at_depth_in_words(analysis_of(results).rows)
    assert "with an empty cache" in summary
    assert "after 70 tokens in the cache" in summary


@pytest.mark.parametrize(
    ("values", "cache"), [({"depth": []}, "warm"), ({"depth": 70, "prefix_cache": False}, "cold")]
)
def test_either_option_alone_caches_no_context(tmp_path, values, cache):
    (row,) = run_on_server(tmp_path, Script("llama-server", keeps_prefixes=True), **values).rows
    assert (row["cache"], row["cached_depth"]) == (cache, None)
    assert (row["prefill_tok_s"] is None) == (cache == "warm")


def test_a_server_that_caches_less_has_read_more(tmp_path):
    results = run_on_server(tmp_path, Script("vllm", always_caches=True, cached_tokens=16), depth=70)
    (row,) = results.rows
    assert row["cached_depth"] == 16
    assert tokens_read(row) == pytest.approx(94, rel=0.1)
    assert "setting-changed" in codes(results)


def test_a_server_that_keeps_the_prompt_too_gives_no_prefill_speed(tmp_path):
    results = run_on_server(tmp_path, Script("llama-server"), depth=70)
    (row,) = results.rows
    assert (row["cached_depth"], row["prefill_tok_s"]) == (None, None)
    assert "prefix-cache-hit" in codes(results)


def test_a_server_that_reports_no_hits_gives_an_estimate(tmp_path):
    (row,) = run_on_server(tmp_path, Script("vllm"), depth=70).rows
    assert row["cached_depth"] == 70
    assert {"cached_depth", "prefill_tok_s"} <= set(row["estimates"])


def test_a_server_without_a_tokenizer_is_told_why_it_cannot(tmp_path):
    results = run_on_server(tmp_path, Script("plain"), depth=70)
    assert not results.ok
    assert "takes no token ids" in measured_payloads(tmp_path)[0]["message"]


def test_a_stored_warm_trial_without_the_count_keeps_its_null(tmp_path):
    run_on_server(tmp_path, Script("llama-server", keeps_prefixes=True), depth=70)
    payload = measured_payloads(tmp_path)[0]
    del payload["cached_depth"]
    assert generation_figures(Generation.model_validate(payload))["prefill_tok_s"] is None


def test_llama_bench_is_paired_by_depth_and_not_by_the_sum(tmp_path):
    ours = run_on_server(tmp_path, Script("llama-server", keeps_prefixes=True), depth=70)
    report = tmp_path / "llama-bench.json"
    report.write_text(json.dumps([llama_test(80, 0, 300, n_depth=30), llama_test(40, 0, 200, n_depth=70)]))
    pairs = same_work(analysis_of(read_results(report)).rows, analysis_of(ours).rows)
    assert [(a["prompt_id"], b["depth"]) for a, b in pairs] == [("pp40", 70)]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "weights"), [("qwen3_next", "fp32"), ("llava", "int8")])
def test_a_cached_context_leaves_the_text_as_it_is(session_cache, tmp_path, family, weights):
    at_f32 = {"kv_precision": "f32", "set": {"INFERENCE_PRECISION_HINT": "f32"}}
    model = tiny_family(session_cache, family)
    results = run(tmp_path, model, weights=weights, prefix_cache=[False, True], **at_f32)
    assert [row["cached_depth"] for row in results.rows] == [None, None, 0, 70]
    payloads = measured_payloads(tmp_path)
    outputs = {(payload["input_tokens"], *payload["outputs"][0]["token_ids"]) for payload in payloads}
    assert len(outputs) == 2


@pytest.mark.slow
def test_a_batch_of_a_hybrid_model_is_refused(session_cache, tmp_path):
    with pytest.raises(InputError, match="one cached state"):
        run(tmp_path, tiny_family(session_cache, "qwen3_next"), weights="fp32", depth=70, batch=2)


@pytest.mark.slow
def test_a_cache_that_cannot_be_emptied_gives_no_figure(tiny_ir, tmp_path):
    results = run(tmp_path, tiny_ir, depth=70, scheduler_config={"cache_size": 1})
    assert not results.ok
    assert "cannot be emptied" in measured_payloads(tmp_path)[0]["message"]
