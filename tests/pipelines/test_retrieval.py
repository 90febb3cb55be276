"""Real embedders and a real reranker, against transformers' own output."""

import json
import shutil

import numpy as np
import psutil
import pytest

from ovbench.models.resolve import locate, materialize
from ovbench.pipelines.retrieval.backend import open_backend
from ovbench.pipelines.retrieval.run import PIPELINE
from ovbench.pipelines.retrieval.worker import measure
from ovbench.runner.run import GENAI_RUNTIME
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Prompt, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.model import Recipe
from ovbench.schema.progress import Progress
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker
from tests.commands import ovbench, ovbench_json

pytestmark = pytest.mark.slow
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ONCE = ("--rounds", 1, "--repeats", 1)
# The last is longer than the 256 tokens at which sentence-transformers cuts.
TEXTS = ["Rome is the capital of Italy.", "Größe 你好", "Cats sleep.", "Paris lies on the Seine. " * 60]
QUERY = "What is the capital of Italy?"


@pytest.fixture(autouse=True)
def _in_a_folder(session_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(name):
    return materialize(locate(name, any_kind=True), Recipe(weights="fp32"), Progress())


def loaded(model):
    backend = open_backend(
        Case(label="", model=model.info, properties={"INFERENCE_PRECISION_HINT": "f32"}), model.location
    )
    backend.load(Demand(shapes=()))
    return backend


def test_vectors_are_those_of_transformers_with_the_models_own_pooling():
    import transformers

    backend, tokenizer = loaded(exported(EMBEDDER)), transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    model = transformers.AutoModel.from_pretrained(EMBEDDER)
    for text in TEXTS:
        inputs = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
        mean = model(**inputs).last_hidden_state[0].mean(0).detach().numpy()
        ours = backend.request(text, Workload(prompt=Prompt(id="p", turns=(text,)), batch=2))()
        np.testing.assert_allclose(ours, [mean / np.linalg.norm(mean)] * 2, atol=1e-4)
    for length in (3, 4, 77, 512):
        workload = Workload(
            prompt=Prompt(id="p", turns=("Unquestionably antidisestablishmentarian prose",)),
            input_tokens=length,
        )
        assert len(tokenizer.encode(backend.text_and_lengths(workload)[0])) == length


def test_scores_and_ranking_are_those_of_transformers(tmp_path):
    import transformers

    pairs = transformers.AutoTokenizer.from_pretrained(RERANKER)(
        [QUERY] * 4, TEXTS, padding=True, return_tensors="pt"
    )
    scores = (
        transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)(**pairs)
        .logits[:, 0]
        .sigmoid()
    )
    backend = loaded(model := exported(RERANKER))
    workload = Workload(prompt=Prompt(id="p", turns=(QUERY,)), documents=TEXTS)
    np.testing.assert_allclose(
        backend.as_array(backend.request(QUERY, workload)())[0], scores.tolist(), rtol=1e-2
    )
    (tmp_path / "documents.json").write_text(json.dumps(TEXTS), encoding="utf-8")
    asked = ("-p", QUERY, "--documents", "documents.json", "--reference", RERANKER)
    (row,) = ovbench_json("run", model.path, *asked, *ONCE, "--threads", 1)["rows"]
    assert (row["threads"], "setting-changed" in row["warnings"]) == (1, False)
    assert (row["ranking"], row["rank_agreement"]) == (scores.argsort(descending=True).tolist(), 1)
    assert row["input_tokens"] == pairs["input_ids"].shape[1]
    assert row["items_per_s"] == pytest.approx(4000 / row["latency_ms"])


def test_a_sweep_with_its_reference_compare_and_history():
    sweep = ("--weights", "fp32,int8", "--input-tokens", "16,64", "--batch", "1,3", "--reference", EMBEDDER)
    ran = ovbench_json("run", EMBEDDER, *sweep, *ONCE, "--out", "all/r")
    assert {(row["pooling"], row["input_tokens"], row["batch"]) for row in ran["rows"]} == {
        ("mean", length, batch) for length in (16, 64) for batch in (1, 3)
    }
    for row in ran["rows"]:
        assert row["total_tok_s"] == pytest.approx(
            1000 * row["input_tokens"] * row["batch"] / row["latency_ms"]
        )
        assert (row["cosine_min"] > 0.999_99) == (
            row["weights"] == "fp32" and row["inference_precision"] == "f32"
        )
        assert row["cosine_min"] > 0.98
    compared = ovbench_json("compare", "all/r")
    assert {one["metric"] for one in compared["comparisons"]} == {"latency_ms"}
    assert ovbench("report", "all/r", "--out", "again").returncode == 0
    assert ovbench("history", "all").returncode == 0


def test_a_long_text_is_cut_as_sentence_transformers_cuts_it_and_that_is_said():
    asked = ("run", EMBEDDER, "--weights", "fp32", "--reference", EMBEDDER, *ONCE)
    ran = ovbench_json(*asked, "-p", TEXTS[0], "-p", "word " * 600)
    assert [row["input_tokens"] for row in ran["rows"]] == [9, 256]
    assert ["max-seq-length" in row["warnings"] for row in ran["rows"]] == [False, True]
    assert any("602 to 256 tokens" in finding["message"] for finding in ran["findings"])
    (row,) = ovbench_json(*asked, "--input-tokens", 512)["rows"]
    assert (row["input_tokens"], "max-seq-length" in row["warnings"]) == (512, True)
    assert row["cosine_min"] > 0.9995


@pytest.mark.parametrize(("device", "compiled_for"), [("NPU", 100), ("CPU", 256)])
def test_an_npu_is_compiled_for_the_longest_input(device, compiled_for, monkeypatch):
    import openvino_genai

    lengths, real = [], openvino_genai.TextEmbeddingPipeline

    class Recording:
        Config, PoolingType = real.Config, real.PoolingType

        def __init__(self, path, device, config, **properties):
            lengths.append(config.max_length)

    monkeypatch.setattr(openvino_genai, "TextEmbeddingPipeline", Recording)
    model = exported(EMBEDDER)
    backend = open_backend(Case(label="", model=model.info, device=device), model.location)
    backend.load(Demand(shapes=tuple(Shape(input_tokens=tokens, new_tokens=0) for tokens in (5, 100))))
    assert lengths == [compiled_for]


def test_without_its_own_files_a_text_beyond_the_positions_is_refused(tmp_path):
    copy = shutil.copytree(exported(EMBEDDER).path, tmp_path / "copy")
    (copy / "modules.json").unlink()
    backend = loaded(materialize(locate(str(copy), any_kind=True), None, Progress()))
    with pytest.raises(InputError, match="has 602 tokens, and copy takes 512"):
        backend.text_and_lengths(Workload(prompt=Prompt(id="p", turns=("word " * 600,))))


@pytest.mark.parametrize(("name", "batch", "tokens"), [(RERANKER, 24, 512), (EMBEDDER, 200, 64)])
def test_the_memory_of_a_call_is_near_its_estimate(name, batch, tokens):
    model = exported(name)
    case = Case(label="", model=model.info, properties={"INFERENCE_PRECISION_HINT": "f32"})
    prompt, process = Prompt(id="p", turns=("a",)), psutil.Process()
    small = Workload(prompt=prompt, documents=("a",))
    large = Workload(
        prompt=prompt, documents=("a " * (tokens - 4),) * batch, batch=batch, input_tokens=tokens
    )
    with Worker(GENAI_RUNTIME) as worker:
        worker.call(calls.open_model, case, model.location)
        demand = Demand(shapes=(PIPELINE.shape(worker, large),))
        worker.call(calls.load_model, demand)
        held = []
        for workload in (small, large):
            worker.call(measure, workload, None)
            held.append(sum(child.memory_info().rss for child in process.children(recursive=True)))
    estimate = PIPELINE.memory_needs(case, demand)["CPU"].activation_bytes
    assert estimate == pytest.approx(held[1] - held[0], rel=0.2)


def test_a_resumed_run_knows_its_reference_by_its_content(tmp_path):
    reference = shutil.copytree(exported(EMBEDDER).path, tmp_path / "reference")
    asked = ("run", exported(EMBEDDER).path, "-p", TEXTS[0], *ONCE, "--out", tmp_path / "out")
    ovbench_json(*asked, "--reference", reference)
    moved = reference.rename(tmp_path / "moved")
    assert ovbench(*asked, "--reference", moved, "--resume").returncode == 0
    (moved / "pooling_config.json").write_text('{"pooling_mode_cls_token": true}')
    refused = ovbench(*asked, "--reference", moved, "--resume")
    assert (refused.returncode, "another --reference" in refused.stderr) == (2, True)


def test_a_wrong_or_unknown_pooling_is_seen(tmp_path):
    copy = shutil.copytree(exported(EMBEDDER).path, tmp_path / "bare")
    (copy / "pooling_config.json").unlink()
    asked = ("run", copy, "-p", TEXTS[0], "--reference", EMBEDDER, *ONCE)
    (row,) = ovbench_json(*asked)["rows"]
    assert (row["pooling"], row["cosine_min"] > 0.999) == ("mean", True)
    assert "pooling-unknown" in row["warnings"]
    (row,) = ovbench_json(*asked, "--pooling", "cls")["rows"]
    assert row["cosine_min"] < 0.95
    assert "differs-from-reference" in row["warnings"]
    assert "pooling-unknown" not in row["warnings"]
    (copy / "pooling_config.json").write_text('{"pooling_mode_max_tokens": true}')
    with pytest.raises(InputError, match="pools by max_tokens"):
        loaded(materialize(locate(str(copy), any_kind=True), None, Progress()))


def test_steps_that_the_runtime_lacks_and_a_damaged_list_of_them_are_refused(tmp_path):
    copy = shutil.copytree(exported(EMBEDDER).path, tmp_path / "copy")
    causes = dict.fromkeys(("[{", "[{}]", '{"type": "Pooling"}'), "modules.json of .* is damaged")
    for text, cause in (causes | {'[{"type": "models.Dense"}]': "has a Dense step"}).items():
        (copy / "modules.json").write_text(text)
        with pytest.raises(OvbenchError, match=cause):
            loaded(materialize(locate(str(copy), any_kind=True), None, Progress()))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", EMBEDDER, "--input-tokens", 600], "were asked for, and all-MiniLM-L6-v2 takes 512"),
        (
            ["run", EMBEDDER, "--max-new-tokens", 4],
            "is an embedding model, and --max-new-tokens is for a language",
        ),
        (["run", EMBEDDER, RERANKER], "cannot be compared with a reranker"),
        (["run", RERANKER, "-p", "Hi"], "needs both a query and its documents"),
        (["chat", EMBEDDER], "only for language models"),
    ],
)
def test_refusals(words, cause, tmp_path):
    done = ovbench(*words, *(["--weights", "fp32"]), "--out", "r")
    assert (done.returncode, cause in " ".join(done.stderr.split())) == (2, True), done.stderr
    assert not (tmp_path / "r").exists()


def test_int4_is_int4_though_most_weights_are_the_embedding_table():
    model = materialize(locate(EMBEDDER, any_kind=True), Recipe(weights="int4"), Progress())
    assert model.info.weights == "int4"
