"""TextRerankPipeline, with each pair in the form that its model was trained on."""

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


class Reranker(Retriever):
    takes_pairs = True
    padding_side: str | None = None

    def open_pipeline(self, settings: dict[str, Any]) -> Any:
        # By default it returns the first three.
        config = genai.TextRerankPipeline.Config(top_n=2**31)
        config.max_length = self.limit
        config.padding_side = self.padding_side
        return genai.TextRerankPipeline(self.path, self.case.device, config, **settings)

    def text_and_lengths(self, workload: Workload) -> tuple[str, tuple[int, ...]]:
        query, lengths = workload.prompt.turns[0], []
        for index, document in enumerate(workload.documents):
            what = f'prompt "{workload.prompt.id}" with document {index}'
            lengths.append(self.check_length(what, self.count_pair(query, document)))
        return query, tuple(lengths)

    def count_pair(self, query: str, document: str) -> int:
        return int(self.tokenizer.encode([query], [document]).input_ids.shape[1])

    def request(self, text: str, workload: Workload) -> Callable[[], Any]:
        return functools.partial(self.pipeline.rerank, text, list(workload.documents))

    def values(self, result: Any) -> Any:
        return np.array([[score for _, score in sorted(result)]])

    def reference_values(self, workload: Workload) -> list[float]:
        """Score each document by itself, which takes little memory and needs no padding."""
        self.adapt_to_runtime()
        scores = []
        for document in workload.documents:
            scores += super().reference_values(workload.model_copy(update={"documents": (document,)}))
        return scores

    def judged(self, values: Any, expected: tuple[float, ...] | None) -> dict[str, Any]:
        is_constant = bool(values.size > 1 and np.ptp(values) == 0)
        return {
            "is_degenerate": is_constant or not np.isfinite(values).all(),
            "ranking": _ranking(values[0]),
            "reference_ranking": _ranking(expected) if expected else None,
        }


class Qwen3Reranker(Reranker):
    """Either form: the original language model, or its conversion to a classifier."""

    takes_pairs = False
    # The score is read at the last position, which must not be padding.
    padding_side = "left"

    def __init__(self, case: Case, location: str) -> None:
        super().__init__(case, location)
        self.description = self.description.model_copy(update={"instruction": _QWEN3_TASK})
        self._runtime_adds_instruction: bool | None = None

    def count_pair(self, query: str, document: str) -> int:
        return self.count(_qwen3_query(query) + _qwen3_document(document))

    def request(self, text: str, workload: Workload) -> Callable[[], Any]:
        if self._runtime_adds_instruction:
            return super().request(text, workload)
        documents = [_qwen3_document(document) for document in workload.documents]
        return functools.partial(self.pipeline.rerank, _qwen3_query(text), documents)

    def adapt_to_runtime(self) -> bool:
        """Find out, once, whether this release of GenAI adds the instruction itself. 2026.4 does not.

        One that only joins a query to its document gives the same score wherever the seam lies.
        """
        if self._runtime_adds_instruction is not None:
            return False
        ((_, early_seam),) = self.pipeline.rerank("Where", [" do owls sleep? In hollow trees."])
        ((_, late_seam),) = self.pipeline.rerank("Where do owls sleep?", [" In hollow trees."])
        self._runtime_adds_instruction = abs(early_seam - late_seam) > 1e-3 * max(early_seam, late_seam)
        return bool(self._runtime_adds_instruction)


def _qwen3_query(query: str) -> str:
    return _QWEN3_BEFORE_QUERY + query + _QWEN3_BEFORE_DOCUMENT


def _qwen3_document(document: str) -> str:
    return document + _QWEN3_AFTER_DOCUMENT


def _ranking(scores: Any) -> list[int]:
    return list(np.argsort(-np.asarray(scores), kind="stable").tolist())
