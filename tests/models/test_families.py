"""Unlike families give transformers' own tokens. benchmarks/families.py tries many more."""

import json

import numpy as np
import pytest
from openvino import Tensor

from ovbench.devices import EXACT
from ovbench.features.doctor.rules import attention_findings
from ovbench.models.estimate import estimated_model
from ovbench.models.recipe import read_manifest
from ovbench.models.resolve import locate, materialize
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.errors import InputError
from ovbench.schema.model import ModelInfo, Recipe
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from tests.commands import stored_trials
from tests.families import greedy_ids, tiny_family

pytestmark = pytest.mark.slow
AT_F32 = {"weights": "fp32", "kv_precision": "f32", "set": {"INFERENCE_PRECISION_HINT": "f32"}}
PROMPT = "What is the capital of France?"


@pytest.mark.parametrize(
    ("name", "pipeline", "overlay"),
    [
        # PagedAttention computes its Mamba layer rightly only with the prefix cache on.
        ("granitemoehybrid", "LLMPipeline", None),
        ("mixtral", "LLMPipeline", None),
        # Saved by transformers 5 with a rotation of its own, which 4 does not read by itself.
        ("qwen3_next", "LLMPipeline", "4.57.6"),
        ("qwen3_5", "VLMPipeline", None),
    ],
)
def test_both_modes_and_attentions(session_cache, tmp_path, name, pipeline, overlay):
    folder = tiny_family(session_cache, name)
    asked, expected = greedy_ids(folder, PROMPT, 16)
    brief = {"prompt": PROMPT, "max_new_tokens": 16, "rounds": 1, "repeats": 1, "attention": ["PA", "SDPA"]}
    results = execute(RunRequest(parse_plan({"models": folder, **AT_F32, **brief}), tmp_path / "out"))
    assert [(row["pipeline"], row["input_tokens"]) for row in results.rows] == [(pipeline, len(asked))] * 4
    measured = [one for one in stored_trials(results.folder) if one.get("phase", "measured") == "measured"]
    assert [one["payload"]["outputs"][0]["token_ids"] for one in measured] == [expected] * 4

    model = materialize(locate(str(folder)), Recipe(weights="fp32"), Progress())
    estimate = estimated_model(locate(str(folder)), ModelInfo(source="", name="", recipe=model.info.recipe))
    assert estimate.cache_layout == model.info.cache_layout
    assert estimate.size_bytes == pytest.approx(model.info.size_bytes, rel=0.03)
    assert read_manifest(model.path).overlay[:1] == ((f"transformers=={overlay}",) if overlay else ())
    if overlay:
        assert model.info.exporter_versions["transformers"] == overlay
        assert json.loads((model.path / "config.json").read_bytes())["rope_theta"] == 77


def run_at_f32(folder, out, **values):
    """Return the results, and the tokens of each measured trial."""
    brief = {"prompt": PROMPT, "max_new_tokens": 24, "mode": "fixed", "rounds": 1, "repeats": 1}
    results = execute(RunRequest(parse_plan({"models": folder, **AT_F32, **brief, **values}), out))
    measured = [trial for trial in stored_trials(out) if trial.get("phase", "measured") == "measured"]
    return results, [trial["payload"]["outputs"][0]["token_ids"] for trial in measured]


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text"])
def test_a_graph_that_ignores_position_ids_is_not_paged(session_cache, tmp_path, name):
    import openvino_genai as genai

    folder = tiny_family(session_cache, name)
    asked, expected = greedy_ids(folder, PROMPT, 24)
    results, tokens = run_at_f32(folder, tmp_path / "out")
    assert (tokens, results.rows[0]["attention"]) == ([expected], "SDPA")
    for number, needing in enumerate([{"attention": "PA"}, {"prefix_cache": True}, {"prompt_lookup": True}]):
        with pytest.raises(InputError, match="PagedAttention would give wrong text"):
            run_at_f32(folder, tmp_path / str(number), **needing)

    model = materialize(locate(str(folder)), Recipe(weights="fp32"), Progress())
    assert [finding.code for finding in attention_findings(model.info)] == ["wrong-positions"]
    # The refusal is earned: GenAI by itself does give other tokens.
    pipeline = genai.LLMPipeline(model.path, "CPU", ATTENTION_BACKEND="PA", **EXACT)
    inputs = genai.TokenizedInputs(Tensor(np.array([asked])), Tensor(np.ones((1, len(asked)), np.int64)))
    assert pipeline.generate(inputs, max_new_tokens=24, ignore_eos=True).tokens[0] != expected


def test_gemma3_is_right_by_default_and_its_fault_under_sdpa_is_said(session_cache, tmp_path):
    folder = tiny_family(session_cache, "gemma3")
    _, expected = greedy_ids(folder, PROMPT, 24)
    for attention, is_right in (((), True), ("SDPA", False)):
        results, tokens = run_at_f32(folder, tmp_path / str(is_right), attention=attention)
        assert (tokens == [expected]) == is_right
        assert any(finding["code"] == "wrong-positions" for finding in results.findings) != is_right
