"""A cut config through the real exporter and runtime."""

import json
import shutil

import pytest

from ovbench.features.estimate.probes import Depths
from ovbench.features.estimate.run import estimate
from ovbench.models import cache
from ovbench.runner.run import RunRequest
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress


def test_a_config_and_a_tokenizer_are_enough(tiny_hf, tmp_path, monkeypatch):
    folder = tmp_path / "deep"
    shutil.copytree(tiny_hf, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config |= {"num_hidden_layers": 24, "hidden_size": 256, "intermediate_size": 2048}
    config |= {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    # This is longer than the prompt, as SmolLM3's is.
    (folder / "chat_template.jinja").write_text(
        "Be kind. " * 200 + "{{ messages[0].content }}", encoding="utf-8"
    )
    monkeypatch.setenv("OVBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("ovbench.features.estimate.run.choose_depths", lambda *_: Depths(1, 8, 24))
    plan = parse_plan({"models": str(folder), "input_tokens": 128, "max_new_tokens": 1, "rounds": 1})

    (row,) = estimate(RunRequest(plan)).rows
    exports = cache.entries()
    assert row["fits"]
    assert row["ttft_ms"] > 0
    assert row["attention"] == "PA"
    assert [entry.model for entry in exports] == ["deep cut to 8 layers", "deep cut to 1 layer"]

    monkeypatch.setattr("ovbench.models.export.export", lambda *_: pytest.fail("it was exported again"))
    assert estimate(RunRequest(plan)).rows[0]["fits"]
    assert cache.clear(str(folder), Progress()) == exports
