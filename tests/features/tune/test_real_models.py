"""The printed Python lines, and the command, on OpenVINO GenAI."""

import shutil
import sys
from pathlib import Path

import pytest

from ovbench.features.tune.snippet import pipeline_code
from ovbench.pipelines.text import backend, llm
from ovbench.report.results import analysis_of
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.plan import parse_plan
from tests.commands import ovbench, ovbench_json

SCHEDULER = ("enable_prefix_caching", "max_num_batched_tokens", "max_num_seqs", "num_kv_blocks", "cache_size")
FIXED = "--threads 1 --pinning off --kv-precision u8 --prompt-lookup off --device CPU"
FIXED += " --set DYNAMIC_QUANTIZATION_GROUP_SIZE=32 --set ENABLE_HYPER_THREADING=false"


@pytest.fixture
def built(monkeypatch):
    """What each LLMPipeline was given."""
    real, calls = llm.genai.LLMPipeline, []

    def pipeline(path, *rest, **properties):
        plain = dict(properties)
        if scheduler := plain.pop("scheduler_config", None):
            plain["scheduler"] = [getattr(scheduler, name) for name in SCHEDULER]
        calls.append((path, rest[-1], plain))
        return real(path, *rest, **properties)

    monkeypatch.setattr(llm.genai, "LLMPipeline", pipeline)
    return calls


@pytest.mark.parametrize(
    "settings",
    [
        {"prompt_lookup": True, "threads": 1, "pinning": False, "kv_precision": "f16"},
        {"attention": "SDPA", "set": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}, "repetition_penalty": 1.5},
    ],
)
def test_the_lines_build_the_measured_pipeline_and_write_its_tokens(
    settings, tiny_ir, tmp_path, monkeypatch, built
):
    name = "it's {1+1} ü" + ("" if sys.platform == "win32" else '")\\\nexit(3) #')
    folder = shutil.copytree(tiny_ir, tmp_path / "home" / name)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(folder.parent))
    values = {"models": folder, "prompt": "One two", "raw": True, "mode": "eos", "max_new_tokens": 12}
    (row,) = analysis_of(
        execute(RunRequest(parse_plan(values | settings | {"repeats": 1}), out=tmp_path / "out"))
    ).rows

    made = {}
    code = pipeline_code(row, f"~/{name}")
    exec(code.replace("# scheduler.num_kv_blocks", "scheduler.num_kv_blocks"), made)
    ours = backend.GenAIBackend(row.case, folder)
    ours.load(Demand(shapes=[Shape(input_tokens=row["input_tokens"], new_tokens=12)]))
    assert built[0] == built[1]
    assert ("scheduler" in built[0][2]) == (row["attention"] == "PA")
    inputs = made["pipe"].get_tokenizer().encode("One two")
    written = made["pipe"].generate(inputs, made["config"]).tokens[0]
    assert tuple(written) == row.samples[0].generation.outputs[0].token_ids


def test_the_command_tunes_a_model_and_its_report_says_the_same(tiny_ir, tmp_path):
    options = [*FIXED.split(), "-p", "Hello", "--max-new-tokens", 8, "--limit", 1, "--out", tmp_path / "out"]
    shown = ovbench_json("tune", tiny_ir, *options, "--attention", "PA")
    assert (shown["tuning"]["winner"], shown["tuning"]["space"]) == ("defaults", 1)
    assert ovbench_json("report", tmp_path / "out")["tuning"] == shown["tuning"]
    made = {}
    exec(shown["tuning"]["python"], made)
    assert made["model"] == Path(tiny_ir)
    assert made["properties"]["INFERENCE_NUM_THREADS"] == 1
    assert made["pipe"].generate("Hello", made["config"])
    # An application's prompts are longer than those that were tuned on.
    longer = made["pipe"].get_tokenizer().encode("one two three " * 100)
    assert made["pipe"].generate(longer, made["config"]).tokens[0]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--goal", "speed"], "--goal cannot be speed"),
        (["--max-quality-loss", "2"], "such as 5%"),
        (["--max-new-tokens", "1"], "no decode speed"),
        (["--resume"], "--out"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(words, complaint, tiny_ir, tmp_path):
    done = ovbench("tune", tiny_ir, *words, cwd=tmp_path)
    assert (done.returncode, complaint in done.stderr) == (2, True), done.stderr
    assert not list(tmp_path.iterdir())
