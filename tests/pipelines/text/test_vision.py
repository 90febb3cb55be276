"""A vision-language model takes text like any other."""

import json
import shutil

import pytest

from ovbench.models.resolve import locate, materialize
from ovbench.pipelines.text.backend import open_backend
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Formatting, Message, Prompt, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.model import Recipe
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from tests.commands import ovbench, ovbench_json
from tests.families import tiny_family

pytestmark = pytest.mark.slow
PROSE = expand_workloads(parse_plan({"models": "any", "input_tokens": 1}))[0].prompt.turns[0]
QUESTION = "Why is the sea salty?"


@pytest.fixture(scope="module")
def source(session_cache):
    return tiny_family(session_cache, "qwen3_5")


@pytest.fixture(scope="module")
def model(source):
    return materialize(locate(str(source)), Recipe(weights="fp32"), Progress())


def loaded(model, path=None, **demand):
    backend = open_backend(Case(label="", model=model.info), str(path or model.path))
    backend.load(Demand(shapes=(Shape(input_tokens=400, new_tokens=8),), **demand))
    return backend


def ask(backend, sink=None, **settings):
    text = PROSE if "input_tokens" in settings else QUESTION
    workload = Workload(prompt=Prompt(id="p", turns=(text,)), max_new_tokens=8, **settings)
    prepared = backend.prepare(workload, [Message(role="user", content=text)])
    return prepared, backend.generate(workload, prepared, sink)


def test_the_runtime_counts_exactly_the_tokens_that_were_asked_for(model):
    backend = loaded(model)
    for length in range(31, 330):
        assert ask(backend, input_tokens=length)[1].input_tokens == length
    usual = ask(backend)[1].input_tokens
    for depth in range(1, 200):
        assert ask(backend, depth=depth, filler=PROSE)[1].input_tokens == usual + depth


def test_a_bos_is_sent_once_whoever_writes_it(model, tmp_path):
    from transformers import AutoTokenizer

    from ovbench.models.exporter.tokenizer import convert

    folder = shutil.copytree(model.path, tmp_path / "adds bos")
    convert(AutoTokenizer.from_pretrained(folder, add_bos_token=True), folder, folder)
    backend = loaded(model, folder)
    for raw in (False, True):
        prepared, generation = ask(backend, formatting=Formatting(raw=raw))
        assert (prepared.token_ids[0], generation.input_tokens) == (1, len(prepared.token_ids))
        assert prepared.token_ids[1] != 1


def test_end_tokens_and_streaming(model):
    backend, pieces = loaded(model), []
    ids = ask(backend, mode="fixed")[1].outputs[0].token_ids
    stopped, forced = (ask(backend, mode=mode, stop_tokens=(str(ids[3]),))[1] for mode in ("eos", "fixed"))
    assert (stopped.outputs[0].token_ids, stopped.outputs[0].finish_reason) == (ids[:4], "stop")
    assert (forced.outputs[0].token_ids, forced.outputs[0].end_token_at, len(forced.step_times_ms)) == (
        ids,
        4,
        8,
    )
    streamed = ask(backend, lambda text: pieces.append(text) is None)[1].outputs[0]
    assert (streamed.token_ids, "".join(pieces)) == (ids, streamed.text)


def test_quality_is_that_of_transformers(model, source, tmp_path):
    exact = ("--kv-precision", "f32", "--set", "INFERENCE_PRECISION_HINT=f32")
    scoring = ("--reference", source, "--limit", 1, "--window", 128)
    (row,) = ovbench_json("quality", model.path, *exact, *scoring, cwd=tmp_path)["rows"]
    assert (row["kl_mean"], row["perplexity_change"]) == pytest.approx((0, 0), abs=1e-4)


def test_chat_load_and_doctor(model, tmp_path):
    chat = ovbench_json("chat", model.path, "--max-new-tokens", 4, input="Hi\nMore\n", cwd=tmp_path)
    assert [(row["turn"], row["cache"]) for row in chat["rows"]] == [(1, "cold"), (2, "warm")]
    load = ovbench_json(
        "load", model.path, "--concurrency", 2, "--requests", 4, "--max-new-tokens", 4, cwd=tmp_path
    )
    assert [row["completed"] for row in load["rows"]] == [4]
    diagnosis = json.loads(ovbench("doctor", model.path / "openvino_language_model.xml", "--json").stdout)
    assert diagnosis["findings"][0]["code"] == "broken-weights"
    assert {check["name"]: check["status"] for check in diagnosis["checks"]}["template"] == "passed"


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--batch", 2), "one sequence at a time"), (("--draft-model", "."), "drafts only with a head")],
)
def test_what_it_cannot_do(model, tmp_path, options, message):
    done = ovbench("run", model.path, *options, "--out", tmp_path / "out", cwd=model.path)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    "name", ["language_model.xml", "text_embeddings_model.bin", "vision_embeddings_model.xml"]
)
def test_a_missing_part_is_named(model, tmp_path, name):
    folder = shutil.copytree(model.path, tmp_path / "part", ignore=shutil.ignore_patterns(f"openvino_{name}"))
    with pytest.raises(InputError, match=f"openvino_{name} is missing"):
        locate(str(folder))


def test_pictures_count_in_the_input_and_are_encoded_in_every_trial(model, tmp_path):
    from PIL import Image

    Image.new("L", (64, 64), 9).save(tmp_path / "a.png")
    lines = [{"id": "plain", "prompt": QUESTION}, {"id": "seen", "prompt": QUESTION, "image": "a.png"}]
    (tmp_path / "p.json").write_text(json.dumps(lines), encoding="utf-8")
    asked = ("run", model.path, "--mode", "fixed", "--max-new-tokens", 6, "--rounds", 1, "--repeats", 2)
    plain, seen = ovbench_json(*asked, "--prompts", "p.json", "--threads", 1, cwd=tmp_path)["rows"]
    assert "setting-changed" not in plain["warnings"]
    assert (plain["vision_ms"], plain["input_tokens"] < seen["input_tokens"]) == (None, True)
    assert seen["text"] != plain["text"]
    small, large = ovbench_json(*asked, "--image-size", "224,448", cwd=tmp_path)["rows"]
    # A token stands for 32 by 32 pixels.
    assert (large["input_tokens"] - small["input_tokens"], large["image_size"]) == (14**2 - 7**2, 448)
    assert all(0 < row["vision_ms"] < row["ttft_ms"] and row["cache"] == "cold" for row in (small, large))
