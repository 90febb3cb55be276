"""Real embedders and a real reranker, against transformers' own output."""

import json
import shutil

import numpy as np
import pytest

from ovbench.models.resolve import locate, materialize
from ovbench.pipelines.retrieval.backend import open_backend
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case, Prompt, Workload
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.model import Recipe
from ovbench.schema.progress import Progress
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
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).detach().numpy()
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
        backend.values(backend.request(QUERY, workload)())[0], scores.tolist(), rtol=1e-2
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


def test_a_wrong_or_unknown_pooling_is_seen(tmp_path):
    copy = shutil.copytree(exported(EMBEDDER).path, tmp_path / "bare")
    (copy / "pooling_config.json").unlink()
    asked = ("run", copy, "-p", TEXTS[0], "--reference", EMBEDDER, *ONCE)
    (row,) = ovbench_json(*asked)["rows"]
    assert (row["pooling"], row["cosine_min"] < 0.95) == ("cls", True)
    assert {"pooling-unknown", "differs-from-reference"} <= set(row["warnings"])
    assert ovbench_json(*asked, "--pooling", "mean")["rows"][0]["cosine_min"] > 0.999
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
        (["run", EMBEDDER, "-p", "word " * 600], "has 602 tokens, and all-MiniLM-L6-v2 takes 512"),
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
