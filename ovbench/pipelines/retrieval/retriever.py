"""The base class of embedders and rerankers, which runs in the worker process.

GenAI cuts a long text silently, so texts are counted first. An item is one text of a batch, or one document
together with the query.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any

import openvino_genai as genai

from ovbench.pipelines.calls.backend import CallBackend
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import TooLongError

# A tokenizer without a limit states a huge number.
_NO_LIMIT = 2**31


class Retriever(CallBackend):
    takes_pairs = False
    """Whether the tokenizer joins a query and a document itself."""

    def __init__(self, case: Case, location: str) -> None:
        super().__init__(case, location)
        # RoBERTa numbers its positions from 2, so its context length overstates what it takes. Its
        # tokenizer's limit is right, which is why the smaller of the two counts.
        tokenizer_limit = self.settings_in("tokenizer_config.json").get("model_max_length")
        stated = (case.model.context_length, tokenizer_limit)
        limits = [limit for limit in stated if isinstance(limit, int) and limit < _NO_LIMIT]
        self.limit = min(limits, default=None)
        """The most tokens that the model takes, or None if its files do not say."""

    @abc.abstractmethod
    def text_and_lengths(self, workload: Workload) -> tuple[str, tuple[int, ...]]:
        """Return the text for `request`, and how many tokens of each item are read. Works before `load`."""

    @abc.abstractmethod
    def request(self, text: str, workload: Workload) -> Callable[[], Any]:
        """Return the function to time, which sends the text to the model."""

    @abc.abstractmethod
    def as_array(self, result: Any) -> Any:
        """Turn a result into an array: a vector for each text, or one with the documents' scores."""

    @abc.abstractmethod
    def check_output(self, values: Any, expected: tuple[float, ...] | None) -> dict[str, Any]:
        """Return the fields of a stored `Retrieval` that say whether the output is right.

        `values` come from `as_array`. `expected` is the output of --reference, or None without one.
        """

    def reference_values(self, workload: Workload) -> list[float]:
        """As the reference model, compute the vector or the scores that others are compared with."""
        call = self.request(workload.prompt.turns[0], workload)
        first_row = self.as_array(call())[0]
        return list(first_row.tolist())

    def uncut_tokens(self, text: str) -> int | None:
        """Return the full number of tokens of a text that gets cut, or None if it is read whole."""
        return None

    def adapt_to_runtime(self) -> bool:
        """Let a subclass probe how this release of GenAI behaves.

        Return True if requests are made differently from now on, so that the earlier ones do not count.
        """
        return False

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A tokenizer for counting, since a pipeline does not expose its own."""
        return genai.Tokenizer(self.path, add_second_input=self.takes_pairs)

    def count_tokens(self, text: str) -> int:
        return int(self.tokenizer.encode(text).input_ids.shape[1])

    def check_length(self, text_name: str, tokens: int) -> int:
        """Return `tokens`, or raise TooLongError if the model takes fewer."""
        if self.limit and tokens > self.limit:
            raise TooLongError(
                f"{text_name} has {tokens:,} tokens, and {self.case.model.name} takes {self.limit:,}.",
                "Make it shorter. The runtime would cut it without a word.",
            )
        return tokens
