"""What a model is scored on, and the raw scores. Log-probabilities are in nats."""

from typing import Annotated, Literal

from pydantic import Field

from ovbench.schema.base import Frozen, content_id
from ovbench.schema.model import ModelInfo

BUILT_IN_TEXT = "the built-in text"
EvaluationKind = Literal["text", "choices", "task", "divergence", "greedy"]


class Evaluation(Frozen):
    """One thing that every case is scored on. The data itself is not stored."""

    kind: EvaluationKind
    name: str
    content_hash: str | None = None
    limit: int | None = None
    window: int | None = None
    stride: int | None = None
    """Like `window`, as it was asked for."""
    reference: ModelInfo | None = None

    @property
    def id(self) -> str:
        data = self.content_hash or self.name
        reference = self.reference and self.reference.content_hash
        return content_id(self.kind, data, self.limit, self.window, self.stride, reference)


class TextScore(Frozen):
    of: Literal["text"] = "text"
    log_probs: tuple[float, ...]
    """Of every token but the first."""
    reference_log_probs: tuple[float, ...] | None = None
    scored_bytes: int
    window: int
    stride: int
    tokens_hash: str
    """The same where two tokenizers gave the same ids."""


class Divergence(Frozen):
    of: Literal["divergence"] = "divergence"
    kl: tuple[float, ...]
    """For each token of the text: from the reference's distribution to the model's."""
    same_top: tuple[bool, ...]


class Continuations(Frozen):
    """What the model and the reference made of one opening."""

    opening: str
    text: str
    token_ids: tuple[int, ...]
    reference_text: str
    reference_token_ids: tuple[int, ...]


class GreedyOutputs(Frozen):
    of: Literal["greedy"] = "greedy"
    outputs: tuple[Continuations, ...]


class ScoredItem(Frozen):
    answer: int
    log_likelihoods: tuple[float, ...]
    characters: tuple[int, ...]


class ChoiceScore(Frozen):
    of: Literal["choices"] = "choices"
    items: tuple[ScoredItem, ...]


class TaskScore(Frozen):
    of: Literal["task"] = "task"
    figures: dict[str, dict[str, float | None]]
    """As lm-eval gave them, by task and metric. A group has its members too."""
    lm_eval_version: str


class Unavailable(Frozen):
    of: Literal["nothing"] = "nothing"
    reason: str


Result = TextScore | Divergence | GreedyOutputs | ChoiceScore | TaskScore | Unavailable


class Score(Frozen):
    kind: Literal["score"] = "score"
    path: str | None = None
    """How the log-probabilities were had."""
    fallback_reason: str | None = None
    """Why PagedAttention did not load, where SDPA stood in for it."""
    elapsed_s: float
    result: Annotated[Result, Field(discriminator="of")]
