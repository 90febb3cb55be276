"""Run a reranker with GenAI's TextRerankPipeline.

A reranker scores documents for a query. Each query and document is sent in the form that the model was
trained on.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import openvino_genai as genai

from ovbench.pipelines.retrieval.retriever import Retriever
from ovbench.schema.case import Case, Workload

# The input format that Qwen's model card prescribes, with its default task.
_QWEN3_TASK = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3_BEFORE_QUERY = (
    "<|im_start|>system\n"
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {_QWEN3_TASK}\n<Query>: "
)
_QWEN3_BEFORE_DOCUMENT = "\n<Document>: "
_QWEN3_AFTER_DOCUMENT = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

_ALL_DOCUMENTS = 2**31
_SAME_SCORE_TOLERANCE = 1e-3


class Reranker(Retriever):
    """A cross-encoder, whose tokenizer joins the query and a document."""

    takes_pairs = True
    padding_side: str | None = None

    def open_pipeline(self, settings: dict[str, Any]) -> Any:
        # By default the pipeline returns only the three best documents.
        config = genai.TextRerankPipeline.Config(top_n=_ALL_DOCUMENTS)
        config.max_length = self.limit
        config.padding_side = self.padding_side
        return genai.TextRerankPipeline(self.path, self.case.device, config, **settings)

    def text_and_lengths(self, workload: Workload) -> tuple[str, tuple[int, ...]]:
        """Return the query, and the number of tokens that it has together with each document."""
        query = workload.prompt.turns[0]
        lengths = []
        for index, document in enumerate(workload.documents):
            pair_name = f'prompt "{workload.prompt.id}" with document {index}'
            lengths.append(self.check_length(pair_name, self.count_pair(query, document)))
        return query, tuple(lengths)

    def count_pair(self, query: str, document: str) -> int:
        return int(self.tokenizer.encode([query], [document]).input_ids.shape[1])

    def request(self, text: str, workload: Workload) -> Callable[[], Any]:
        return functools.partial(self.pipeline.rerank, text, list(workload.documents))

    def as_array(self, result: Any) -> Any:
        """Turn the runtime's pairs of index and score into one row of scores, in the documents' order."""
        scores = [score for _, score in sorted(result)]
        return np.array([scores])

    def reference_values(self, workload: Workload) -> list[float]:
        """Score each document by itself, which takes little memory and needs no padding."""
        self.adapt_to_runtime()
        scores = []
        for document in workload.documents:
            with_one_document = workload.model_copy(update={"documents": (document,)})
            scores += super().reference_values(with_one_document)
        return scores

    def check_output(self, values: Any, expected: tuple[float, ...] | None) -> dict[str, Any]:
        """Check that the scores are finite and differ, and rank the documents by them and by `expected`.

        `expected` holds the scores of the model of --reference, or is None without one.
        """
        reference_ranking = _ranking(expected) if expected else None
        is_constant = bool(values.size > 1 and np.ptp(values) == 0)
        return {
            "is_degenerate": is_constant or not np.isfinite(values).all(),
            "ranking": _ranking(values[0]),
            "reference_ranking": reference_ranking,
        }


class Qwen3Reranker(Reranker):
    """Qwen3-Reranker, which reads a chat prompt: as the original language model, or made a classifier."""

    takes_pairs = False
    # The score is read at the last position, which must not be padding.
    padding_side = "left"

    def __init__(self, case: Case, location: str) -> None:
        super().__init__(case, location)
        self.description = self.description.model_copy(update={"instruction": _QWEN3_TASK})
        self._runtime_adds_instruction: bool | None = None

    def count_pair(self, query: str, document: str) -> int:
        return self.count_tokens(_qwen3_query(query) + _qwen3_document(document))

    def request(self, text: str, workload: Workload) -> Callable[[], Any]:
        if self._runtime_adds_instruction:
            return super().request(text, workload)
        documents = [_qwen3_document(document) for document in workload.documents]
        return functools.partial(self.pipeline.rerank, _qwen3_query(text), documents)

    def adapt_to_runtime(self) -> bool:
        """Find out, once, whether this release of GenAI adds the instruction itself. 2026.4 does not.

        A release that only joins the query and the document gives the same score wherever one text is split
        between them. Return True only from the call that finds that GenAI adds the instruction, since the
        earlier requests then had it twice.
        """
        if self._runtime_adds_instruction is not None:
            return False
        early_split = self._score("Where", " do owls sleep? In hollow trees.")
        late_split = self._score("Where do owls sleep?", " In hollow trees.")
        tolerance = _SAME_SCORE_TOLERANCE * max(early_split, late_split)
        self._runtime_adds_instruction = abs(early_split - late_split) > tolerance
        return self._runtime_adds_instruction

    def _score(self, query: str, document: str) -> float:
        ((_, score),) = self.pipeline.rerank(query, [document])
        return float(score)


def _qwen3_query(query: str) -> str:
    return _QWEN3_BEFORE_QUERY + query + _QWEN3_BEFORE_DOCUMENT


def _qwen3_document(document: str) -> str:
    return document + _QWEN3_AFTER_DOCUMENT


def _ranking(scores: Any) -> list[int]:
    """Return the indices of the documents, the highest score first. Ties keep their order."""
    order = np.argsort(-np.asarray(scores), kind="stable")
    return list(order.tolist())
