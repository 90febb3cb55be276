"""Open the backend for an embedding model or a reranker."""

from ovbench.pipelines.retrieval.embedder import Embedder
from ovbench.pipelines.retrieval.reranker import Qwen3Reranker, Reranker
from ovbench.pipelines.retrieval.retriever import Retriever
from ovbench.schema.case import Case


def open_backend(case: Case, location: str) -> Retriever:
    if case.model.kind == "embedding":
        return Embedder(case, location)
    if case.model.architecture == "qwen3":
        return Qwen3Reranker(case, location)
    return Reranker(case, location)
