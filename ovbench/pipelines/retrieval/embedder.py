"""Run an embedding model with GenAI's TextEmbeddingPipeline, on what sentence-transformers would send it.

Three lengths matter. `limit` is the most tokens that the model can take. `max_seq_length` is where
sentence-transformers cuts a text. `_max_length` is where our pipeline cuts it, which is usually the same.
"""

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
        # sentence-transformers may state more than the tokenizer does, and then sends that much.
        if self.limit and max_seq_length:
            self.limit = max(self.limit, max_seq_length)
        self._max_length = max_seq_length or self.limit
        stated_pooling = case.pooling or self._settings.pooling
        self.description = self.description.model_copy(
            update={
                "pooling": stated_pooling or usual_pooling(self.settings_in("config.json")),
                "pooling_is_guessed": not stated_pooling,
                "max_seq_length": max_seq_length,
                "instruction": self._settings.prompt or None,
            }
        )

    def load(self, demand: Demand) -> None:
        """Load the model, with a maximum length that suits the longest text that it will be sent."""
        longest = max((shape.input_tokens for shape in demand.shapes), default=0)
        # An NPU computes every text at the length that it was compiled for.
        is_fixed = longest > 0 and kind_of(self.case.device) == "NPU"
        # Only --input-tokens can ask for more than max_seq_length.
        is_raised = self._max_length is not None and longest > self._max_length
        if is_fixed or is_raised:
            self._max_length = longest
        super().load(demand)

    def open_pipeline(self, settings: dict[str, Any]) -> Any:
        pipeline_class = genai.TextEmbeddingPipeline
        # No padding side is set: a batch holds copies of one text, so nothing is padded.
        config = pipeline_class.Config(normalize=self._settings.normalizes)
        pooling_name = str(self.description.pooling).upper()
        config.pooling_type = getattr(pipeline_class.PoolingType, pooling_name)
        config.max_length = self._max_length
        return pipeline_class(self.path, self.case.device, config, **settings)

    def text_and_lengths(self, workload: Workload) -> tuple[str, tuple[int, ...]]:
        """Return the text to embed, and its number of tokens once for each copy in the batch."""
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
        """Return the full number of tokens of a text that gets cut, or None if it is read whole."""
        tokens = self._count_as_sent(text)
        if self._max_length and tokens > self._max_length:
            return tokens
        return None

    def request(self, text: str, workload: Workload) -> Callable[[], Any]:
        texts = [self._settings.text_to_send(text)] * workload.batch
        return functools.partial(self.pipeline.embed_documents, texts)

    def as_array(self, result: Any) -> Any:
        """Return a vector for each text, cut to the number of dimensions that the model's settings state."""
        vectors = np.array(result, dtype=np.float64)
        return vectors[:, : self._settings.dimensions]

    def check_output(self, values: Any, expected: tuple[float, ...] | None) -> dict[str, Any]:
        """Check that the vectors are finite and not zero, and find their least cosine with `expected`.

        `expected` is the vector of the model of --reference, or None without one.
        """
        norms = np.linalg.norm(values, axis=1)
        if not (np.isfinite(norms).all() and norms.all()):
            return {"is_degenerate": True}
        if not expected:
            return {}
        if len(expected) != values.shape[1]:
            raise InputError(
                f"its vectors have {values.shape[1]} values, and the reference's {len(expected)}.",
                "Give --reference the model that this one was made from.",
            )
        cosines = values @ expected / norms / np.linalg.norm(expected)
        return {"cosine_min": float(cosines.min())}

    def _max_seq_length(self) -> int | None:
        """Find the length at which sentence-transformers cuts this model's texts, or None if it does not."""
        if not self._settings.cuts_long_texts:
            return None
        stated = self._settings.max_tokens
        positions = self.case.model.context_length
        if stated and positions:
            return min(stated, positions)
        return stated or self.limit

    def _count_as_sent(self, text: str) -> int:
        """Count the tokens of a text with what the settings add, such as an instruction."""
        return self.count_tokens(self._settings.text_to_send(text))

    def _text_of_length(self, tokens: int, prose: str) -> str:
        """Make a text of exactly so many tokens: the words of `prose`, repeated, and filled up with "a"."""
        words = (prose.split() * tokens)[:tokens]

        def tokens_of_first(word_count: int) -> int:
            return self._count_as_sent(" ".join(words[:word_count]))

        # A binary search for the most words that still fit.
        fitting_words = bisect.bisect_right(range(1, tokens), tokens, key=tokens_of_first)
        text = " ".join(words[:fitting_words])
        # Each " a" is expected to be one token, which is checked below.
        missing_tokens = tokens - self._count_as_sent(text)
        text = (text + " a" * missing_tokens).strip()
        if not text or self._count_as_sent(text) != tokens:
            raise InputError(
                f"no text was found that gives this model {tokens} tokens.", "Ask for a few more."
            )
        return text
