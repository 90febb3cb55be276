"""Four unlike families give transformers' own tokens. benchmarks/families.py tries many more."""

import json

import pytest

from ovbench.models.recipe import read_manifest
from ovbench.models.resolve import locate, materialize
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.model import Recipe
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
    assert read_manifest(model.path).overlay[:1] == ((f"transformers=={overlay}",) if overlay else ())
    if overlay:
        assert model.info.exporter_versions["transformers"] == overlay
        assert json.loads((model.path / "config.json").read_bytes())["rope_theta"] == 77
