"""TextEmbeddingPipeline, sent what sentence-transformers would send."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import openvino_genai as genai

from ovbench.devices import kind_of
from ovbench.models.embedder import read_embedder_settings, usual_pooling
from ovbench.pipelines.retrieval.retriever import Retriever
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import InputError


class Embedder(Retriever):
    def __init__(self, case: Case, location: str) -> None:
        super().__init__(case, location)
        self._settings = read_embedder_settings(self.path, case.model.source)
        max_seq_length = self._max_seq_length()
        if self.limit and max_seq_length:
            self.limit = max(self.limit, max_seq_length)
        self._max_length = max_seq_length or self.limit
        pooling = case.pooling or self._settings.pooling
        self.description = self.description.model_copy(
            update={
                "pooling": pooling or usual_pooling(self.settings_in("config.json")),
                "pooling_is_guessed": not pooling,
                "max_seq_length": max_seq_length,
                "instruction": self._settings.prompt or None,
            }
        )

    def load(self, demand: Demand) -> None:
        longest = max((shape.input_tokens for shape in demand.shapes), default=0)
        # An NPU computes every text at the length that it was compiled for.
        is_fixed = longest > 0 and kind_of(self.case.device) == "NPU"
        # Only --input-tokens can ask for more than max_seq_length.
        is_raised = self._max_length is not None and longest > self._max_length
        if is_fixed or is_raised:
            self._max_length = longest
        super().load(demand)

    def open_pipeline(self, settings: dict[str, Any]) -> Any:
        pipeline = genai.TextEmbeddingPipeline
        # No padding side is set: a batch holds copies of one text, so nothing is padded.
        config = pipeline.Config(normalize=self._settings.normalizes)
        config.pooling_type = getattr(pipeline.PoolingType, str(self.description.pooling).upper())
        config.max_length = self._max_length
        return pipeline(self.path, self.case.device, config, **settings)

    def text_and_lengths(self, workload: Workload) -> tuple[str, tuple[int, ...]]:
        text = workload.prompt.turns[0]
        if workload.input_tokens:
            tokens = self.check_length("the text of --input-tokens", workload.input_tokens)
            text = self._text_of_length(tokens, text)
        else:
            tokens = self._count_as_sent(text)
            if self._settings.cuts_long_texts and self._max_length:
                tokens = min(tokens, self._max_length)
            self.check_length(f'prompt "{workload.prompt.id}"', tokens)
        return text, (tokens,) * workload.batch

    def uncut_tokens(self, text: str) -> int | None:
        tokens = self._count_as_sent(text)
        return tokens if self._max_length and tokens > self._max_length else None

    def request(self, text: str, workload: Workload) -> Callable[[], Any]:
        texts = [self._settings.text_to_send(text)] * workload.batch
        return functools.partial(self.pipeline.embed_documents, texts)

    def values(self, result: Any) -> Any:
        return np.array(result, dtype=np.float64)[:, : self._settings.dimensions]

    def judged(self, values: Any, expected: tuple[float, ...] | None) -> dict[str, Any]:
        lengths = np.linalg.norm(values, axis=1)
        if not (np.isfinite(lengths).all() and lengths.all()):
            return {"is_degenerate": True}
        if not expected:
            return {}
        if len(expected) != values.shape[1]:
            raise InputError(
                f"its vectors have {values.shape[1]} values, and the reference's {len(expected)}.",
                "Give --reference the model that this one was made from.",
            )
        cosines = values @ expected / lengths / np.linalg.norm(expected)
        return {"cosine_min": float(cosines.min())}

    def _max_seq_length(self) -> int | None:
        """Find the length at which sentence-transformers cuts this model's texts."""
        if not self._settings.cuts_long_texts:
            return None
        stated, positions = self._settings.max_tokens, self.case.model.context_length
        if stated and positions:
            return min(stated, positions)
        return stated or self.limit

    def _count_as_sent(self, text: str) -> int:
        return self.count(self._settings.text_to_send(text))

    def _text_of_length(self, tokens: int, prose: str) -> str:
        words = (prose.split() * tokens)[:tokens]
        fitting = bisect.bisect_right(
            range(1, tokens), tokens, key=lambda count: self._count_as_sent(" ".join(words[:count]))
        )
        text = " ".join(words[:fitting])
        text = (text + " a" * (tokens - self._count_as_sent(text))).strip()
        if not text or self._count_as_sent(text) != tokens:
            raise InputError(
                f"no text was found that gives this model {tokens} tokens.", "Ask for a few more."
            )
        return text
