"""What embedders and rerankers share. GenAI cuts a long text silently, so it is counted first."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import openvino_genai as genai

from ovbench.pipelines.calls.backend import CallBackend
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import TooLongError


class Retriever(CallBackend):
    takes_pairs = False
    """Whether the tokenizer joins a query and a document itself."""

    def __init__(self, case: Case, location: str) -> None:
        super().__init__(case, location)
        # RoBERTa's positions start at 2, which only its tokenizer's figure allows for.
        stated = (
            case.model.context_length,
            self.settings_in("tokenizer_config.json").get("model_max_length"),
        )
        limits = [limit for limit in stated if isinstance(limit, int) and limit < 2**31]
        self.limit = min(limits, default=None)

    @abc.abstractmethod
    def text_and_lengths(self, workload: Workload) -> tuple[str, tuple[int, ...]]:
        """Give the text for `request`, and the tokens that are read of each item. Works before `load`."""

    @abc.abstractmethod
    def request(self, text: str, workload: Workload) -> Callable[[], Any]:
        """Make the call that is timed."""

    @abc.abstractmethod
    def values(self, result: Any) -> Any:
        """Turn a result into an array: a vector for each text, or one with the documents' scores."""

    @abc.abstractmethod
    def judged(self, values: Any, expected: tuple[float, ...] | None) -> dict[str, Any]:
        """Give the fields of a Retrieval that judge the output."""

    def reference_values(self, workload: Workload) -> list[float]:
        """Compute what other models are held against."""
        result = self.request(workload.prompt.turns[0], workload)()
        return list(self.values(result)[0].tolist())

    def uncut_tokens(self, text: str) -> int | None:
        """Count the tokens of a text that is cut. None where it is read whole."""
        return None

    def adapt_to_runtime(self) -> bool:
        """Return True if requests are made otherwise from now on, so that the earlier ones do not count."""
        return False

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A pipeline does not lend its own."""
        return genai.Tokenizer(self.path, add_second_input=self.takes_pairs)

    def count(self, text: str) -> int:
        return int(self.tokenizer.encode(text).input_ids.shape[1])

    def check_length(self, what: str, tokens: int) -> int:
        if self.limit and tokens > self.limit:
            raise TooLongError(
                f"{what} has {tokens:,} tokens, and {self.case.model.name} takes {self.limit:,}.",
                "Make it shorter. The runtime would cut it without a word.",
            )
        return tokens
