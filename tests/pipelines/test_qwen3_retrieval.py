"""Tiny Qwen3 rerankers and an embedder, against transformers' tokens and output."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from ovbench.models.resolve import locate, materialize
from ovbench.pipelines.retrieval import worker
from ovbench.schema.case import Prompt, Workload
from ovbench.schema.model import Recipe
from ovbench.schema.progress import Progress
from tests.commands import ovbench, ovbench_json
from tests.pipelines.test_retrieval import ONCE, QUERY, loaded
from tests.tiny_retrievers import CLASSIFIER, EMBEDDER, ORIGINAL, cached_tiny_qwen3

pytestmark = pytest.mark.slow
DOCUMENTS = ["Rome is the capital of Italy.", "Größe 你好", "Cats sleep.", "Paris lies on the Seine. " * 5]
WORKLOAD = Workload(prompt=Prompt(id="p", turns=(QUERY,)), documents=DOCUMENTS)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(folder):
    return materialize(locate(str(folder), any_kind=True, to_rerank=True), Recipe(weights="fp32"), Progress())


def around(query, document):
    """The text of a pair, as the model card has it."""
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
        'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
        f"<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


@pytest.fixture(scope="module", params=[ORIGINAL, CLASSIFIER])
def reranker(request, session_cache):
    """Its folder, and the tokens and the score that transformers gives each pair by itself."""
    import transformers

    folder = cached_tiny_qwen3(session_cache, request.param)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(transformers, request.param).from_pretrained(folder)
    lengths, scores = [], []
    for document in DOCUMENTS:
        inputs = tokenizer(around(QUERY, document), return_tensors="pt")
        logits = model(**inputs).logits[0]
        if request.param == ORIGINAL:
            score = logits[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1]
        else:
            score = logits[0].sigmoid()
        lengths.append(inputs["input_ids"].shape[1])
        scores.append(score.item())
    return SimpleNamespace(folder=folder, lengths=tuple(lengths), scores=np.array(scores))


class Instructing:
    """Stands for a release of GenAI that adds the instruction itself."""

    def __init__(self, pipeline):
        self.pipeline = pipeline

    def rerank(self, query, documents):
        return self.pipeline.rerank("", [around(query, document) for document in documents])


@pytest.mark.parametrize("runtime_adds_it", [False, True])
def test_each_pair_gets_the_instruction_once(reranker, runtime_adds_it):
    backend = loaded(exported(reranker.folder))
    if runtime_adds_it:
        backend.pipeline = Instructing(backend.pipeline)
    state = SimpleNamespace(backend=backend, watch=lambda call: (call(), {}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "Retrieved", lambda payload: payload)
        measured = worker.measure(state, WORKLOAD, None)
    assert measured.item_tokens == reranker.lengths
    assert list(measured.ranking) == np.argsort(-reranker.scores).tolist()
    together = backend.as_array(backend.request(QUERY, WORKLOAD)())[0]
    np.testing.assert_allclose(together, reranker.scores, rtol=0.01)
    np.testing.assert_allclose(backend.reference_values(WORKLOAD), reranker.scores, rtol=0.01)


def test_run_and_its_reference_rank_as_transformers_does(reranker, tmp_path):
    records = [{"number": index, "body": text} for index, text in enumerate(DOCUMENTS)]
    (tmp_path / "documents.json").write_text(json.dumps(records), encoding="utf-8")
    asked = ("-p", QUERY, "--documents", "documents.json", "--prompt-field", "body")
    exact = ("--weights", "fp32", "--set", "INFERENCE_PRECISION_HINT=f32")
    ran = ovbench_json("run", reranker.folder, *asked, *exact, "--reference", reranker.folder, *ONCE)
    (row,) = ran["rows"]
    assert (row["ranking"], row["rank_agreement"]) == (np.argsort(-reranker.scores).tolist(), 1)
    assert row["input_tokens"] == max(reranker.lengths)


def test_llm_bench_counts_the_instruction(reranker, tmp_path):
    asked = ("-t", "text_rerank", "-p", QUERY, "--texts", *DOCUMENTS, "-n", 1, "-rj", "report.json")
    done = ovbench("llm-bench", "-m", exported(reranker.folder).path, *asked)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))["perfdata"]["results"]
    assert results[-1]["input_size"] == len(DOCUMENTS) * max(reranker.lengths)


def test_an_embedder_gets_its_prompt_in_lower_case_and_cut(session_cache):
    import transformers

    folder = cached_tiny_qwen3(session_cache, EMBEDDER)
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    backend = loaded(exported(folder))
    for text in ("Cats SLEEP.", "Paris lies on the Seine. " * 20):
        inputs = tokenizer(f"find this: {text.lower()}", truncation=True, max_length=40, return_tensors="pt")
        last = model(**inputs).last_hidden_state[0, -1].detach().numpy()
        workload = Workload(prompt=Prompt(id="p", turns=(text,)), batch=2)
        assert backend.text_and_lengths(workload)[1] == (inputs["input_ids"].shape[1],) * 2
        np.testing.assert_allclose(
            backend.request(text, workload)(), [last / np.linalg.norm(last)] * 2, atol=1e-3
        )
    text, _ = backend.text_and_lengths(Workload(prompt=Prompt(id="p", turns=(QUERY,)), input_tokens=30))
    assert len(tokenizer.encode(f"find this: {text.lower()}")) == 30
