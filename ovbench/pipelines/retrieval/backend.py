"""TextEmbeddingPipeline and TextRerankPipeline. Both cut a long text silently, so it is counted first."""

import abc
import bisect
import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import openvino_genai as genai

from ovbench.models.config import EXPORTED_POOLING, POOLING, read_description
from ovbench.pipelines.calls.backend import CallBackend
from ovbench.schema.case import Case, Workload
from ovbench.schema.errors import BrokenModelError, InputError, TooLongError
from ovbench.schema.model import Pooling

_POOLINGS: dict[str, Pooling] = {
    **dict.fromkeys(("cls", "cls_token"), "cls"),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    "lasttoken": "last_token",
}


class Retriever(CallBackend):
    def __init__(self, case: Case, location: str) -> None:
        super().__init__(case, location)
        # RoBERTa's positions start at 2, which only its tokenizer's figure allows for.
        limits = (
            case.model.context_length,
            self.settings_in("tokenizer_config.json").get("model_max_length"),
        )
        self.limit = min((one for one in limits if isinstance(one, int) and one < 2**31), default=None)

    @abc.abstractmethod
    def text_and_lengths(self, workload: Workload) -> tuple[str, tuple[int, ...]]:
        """The prompt as it is sent, and the tokens of each item. Works before `load`."""

    @abc.abstractmethod
    def request(self, text: str, workload: Workload) -> Callable[[], Any]:
        """The call that is timed."""

    @abc.abstractmethod
    def values(self, result: Any) -> Any:
        """As an array: a vector for each text, or one with the documents' scores."""

    @abc.abstractmethod
    def judged(self, values: Any, expected: tuple[float, ...] | None) -> dict[str, Any]:
        """Fields of a Retrieval."""

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A pipeline does not lend its own."""
        return genai.Tokenizer(self.path, add_second_input=self.case.model.kind == "reranking")

    def check_length(self, what: str, tokens: int) -> int:
        if self.limit and tokens > self.limit:
            raise TooLongError(
                f"{what} has {tokens:,} tokens, and {self.case.model.name} takes {self.limit:,}.",
                "Make it shorter. The runtime would cut it without a word.",
            )
        return tokens


class Embedder(Retriever):
    def __init__(self, case: Case, location: str) -> None:
        super().__init__(case, location)
        file = self.path / "modules.json"
        try:
            steps = json.loads(read_description(file)) if file.is_file() else ()
            kinds = [str(step["type"]).rpartition(".")[2] for step in steps]
        except (ValueError, LookupError, TypeError):
            raise BrokenModelError(
                f"modules.json of {case.model.source} is damaged.", "Fetch it again."
            ) from None
        if other := set(kinds) - {"Transformer", "Pooling", "Normalize"}:
            raise self._cannot(f"has a {min(other)} step after its pooling")
        self._normalizes = not kinds or "Normalize" in kinds
        asked = case.pooling or self._own_pooling()
        guessed = {"pooling": asked or "cls", "pooling_is_guessed": not asked}
        self.description = self.description.model_copy(update=guessed)

    def open_pipeline(self, settings: dict[str, Any]) -> Any:
        pipeline = genai.TextEmbeddingPipeline
        config = pipeline.Config(normalize=self._normalizes)
        config.pooling_type = getattr(pipeline.PoolingType, str(self.description.pooling).upper())
        config.max_length = self.limit
        return pipeline(self.path, self.case.device, config, **settings)

    def text_and_lengths(self, workload: Workload) -> tuple[str, tuple[int, ...]]:
        text = workload.prompt.turns[0]
        if wanted := workload.input_tokens:
            text = self._exactly(self.check_length("the text of --input-tokens", wanted), text)
        return text, (
            self.check_length(f'prompt "{workload.prompt.id}"', self._count(text)),
        ) * workload.batch

    def request(self, text: str, workload: Workload) -> Callable[[], Any]:
        return functools.partial(self.pipeline.embed_documents, [text] * workload.batch)

    def values(self, result: Any) -> Any:
        return np.array(result, dtype=np.float64)

    def judged(self, values: Any, expected: tuple[float, ...] | None) -> dict[str, Any]:
        lengths = np.linalg.norm(values, axis=1)
        if not (np.isfinite(lengths).all() and lengths.all()):
            return {"is_degenerate": True}
        if expected and len(expected) != values.shape[1]:
            raise InputError(
                f"its vectors have {values.shape[1]} values, and the reference's {len(expected)}.",
                "Give --reference the model that this one was made from.",
            )
        return (
            {"cosine_min": float(min(values @ expected / lengths) / np.linalg.norm(expected))}
            if expected
            else {}
        )

    def _count(self, text: str) -> int:
        return int(self.tokenizer.encode(text).input_ids.shape[1])

    def _exactly(self, tokens: int, prose: str) -> str:
        words = (prose.split() * tokens)[:tokens]
        fitting = bisect.bisect_right(
            range(1, tokens), tokens, key=lambda count: self._count(" ".join(words[:count]))
        )
        text = " ".join(words[:fitting])
        text = (text + " a" * (tokens - self._count(text))).strip()
        if not text or self._count(text) != tokens:
            raise InputError(
                f"no text was found that gives this model {tokens} tokens.", "Ask for a few more."
            )
        return text

    def _own_pooling(self) -> Pooling | None:
        stated = self.settings_in(POOLING) or self.settings_in(EXPORTED_POOLING)
        modes = [
            key.removeprefix("pooling_mode_")
            for key, on in stated.items()
            if key.startswith("pooling_mode_") and on
        ]
        modes += [str(stated["pooling_mode"])] if "pooling_mode" in stated else []
        if len(modes) > 1 or not set(modes) <= _POOLINGS.keys():
            raise self._cannot(f"pools by {' and '.join(modes)}")
        return _POOLINGS[modes[0]] if modes else None

    def _cannot(self, what: str) -> InputError:
        return InputError(
            f"{self.case.model.source} {what}, which OpenVINO GenAI cannot do.",
            "Its vectors would be wrong, so choose another model.",
        )


class Reranker(Retriever):
    def open_pipeline(self, settings: dict[str, Any]) -> Any:
        # By default it returns the first three.
        config = genai.TextRerankPipeline.Config(top_n=2**31)
        config.max_length = self.limit
        return genai.TextRerankPipeline(self.path, self.case.device, config, **settings)

    def text_and_lengths(self, workload: Workload) -> tuple[str, tuple[int, ...]]:
        query = workload.prompt.turns[0]
        lengths = (self.tokenizer.encode([query], [one]).input_ids.shape[1] for one in workload.documents)
        what = f'prompt "{workload.prompt.id}" with document'
        return query, tuple(self.check_length(f"{what} {at}", tokens) for at, tokens in enumerate(lengths))

    def request(self, text: str, workload: Workload) -> Callable[[], Any]:
        return functools.partial(self.pipeline.rerank, text, list(workload.documents))

    def values(self, result: Any) -> Any:
        return np.array([[score for _, score in sorted(result)]])

    def judged(self, values: Any, expected: tuple[float, ...] | None) -> dict[str, Any]:
        def ranking(scores: Any) -> list[int]:
            return list(np.argsort(-np.asarray(scores), kind="stable").tolist())

        return {
            "is_degenerate": not np.isfinite(values).all() or bool(values.size > 1 and np.ptp(values) == 0),
            "ranking": ranking(values[0]),
            "reference_ranking": expected and ranking(expected),
        }


def open_backend(case: Case, location: str) -> Retriever:
    return (Embedder if case.model.kind == "embedding" else Reranker)(case, location)
