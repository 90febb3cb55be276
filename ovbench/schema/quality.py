"""The stored types of quality scoring: what a model is scored on (`Evaluation`), and its raw `Score`.

The "reference" is the model that a case is held against, such as the original of a quantized one.
Log-probabilities are in nats.
"""

from typing import Annotated, Literal

from pydantic import Field

from ovbench.schema.base import Frozen, content_id
from ovbench.schema.model import ModelInfo

BUILT_IN_TEXT = "the built-in text"
EvaluationKind = Literal["text", "choices", "task", "divergence", "greedy"]


class Evaluation(Frozen):
    """One thing that every case is scored on, such as a text or a set of questions. Its data is not stored.

    `limit`, `window` and `stride` are the options of those names.
    """

    kind: EvaluationKind
    name: str
    content_hash: str | None = None
    limit: int | None = None
    window: int | None = None
    stride: int | None = None
    """The stride as it was asked for, like `window`. `TextScore` has the values that were used."""
    reference: ModelInfo | None = None

    @property
    def id(self) -> str:
        data = self.content_hash or self.name
        reference = self.reference.content_hash if self.reference else None
        return content_id(self.kind, data, self.limit, self.window, self.stride, reference)


class TextScore(Frozen):
    """How likely the model finds a text, from which perplexity is derived."""

    of: Literal["text"] = "text"
    log_probs: tuple[float, ...]
    """The log-probability of every token but the first."""
    reference_log_probs: tuple[float, ...] | None = None
    scored_bytes: int
    """The size of the text that was scored, for bits per byte."""
    window: int
    stride: int
    tokens_hash: str
    """A hash that is the same where two tokenizers gave the same ids."""


class Divergence(Frozen):
    """How far the model's predictions are from the reference's."""

    of: Literal["divergence"] = "divergence"
    kl: tuple[float, ...]
    """For each token of the text, the KL divergence from the reference's distribution to the model's."""
    same_top: tuple[bool, ...]
    """For each token, whether both models found the same token the likeliest."""


class Continuations(Frozen):
    """How the model and the reference went on from one opening, in greedy decoding."""

    opening: str
    text: str
    token_ids: tuple[int, ...]
    reference_text: str
    reference_token_ids: tuple[int, ...]


class GreedyOutputs(Frozen):
    of: Literal["greedy"] = "greedy"
    outputs: tuple[Continuations, ...]


class ScoredItem(Frozen):
    """One multiple-choice question."""

    answer: int
    """The index of the right choice."""
    log_likelihoods: tuple[float, ...]
    """The log-likelihood of each choice."""
    characters: tuple[int, ...]
    """The length of each choice."""


class ChoiceScore(Frozen):
    of: Literal["choices"] = "choices"
    items: tuple[ScoredItem, ...]


class TaskScore(Frozen):
    of: Literal["task"] = "task"
    figures: dict[str, dict[str, float | None]]
    """The figures as lm-eval gave them, by task and metric. A group of tasks has its members too."""
    lm_eval_version: str


class Unavailable(Frozen):
    """An evaluation that could not be scored for this case."""

    of: Literal["nothing"] = "nothing"
    reason: str


Result = TextScore | Divergence | GreedyOutputs | ChoiceScore | TaskScore | Unavailable
"""What scoring gave. The field `of` tells the types apart in a stored trial."""


class Score(Frozen):
    """The payload of the trial that scored one case on one evaluation."""

    kind: Literal["score"] = "score"
    path: str | None = None
    """How the log-probabilities were obtained, such as "logits" or "echo"."""
    fallback_reason: str | None = None
    """Why PagedAttention did not load, where SDPA stood in for it."""
    elapsed_s: float
    result: Annotated[Result, Field(discriminator="of")]
