"""Score given tokens with a model that gives the logits of the whole vocabulary.

A `Span` holds token ids, of which the last `scored` are the targets, and the rest are their context.
"""

import abc
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ovbench.pipelines.text.protocols import LogProbs, Span

Logits = NDArray[np.float32]
"""One row for each token, and one column for each entry of the vocabulary."""
# Bounds the memory: a token's logits take about 200 kB, and five times that with some vocabularies.
TOKENS_AT_ONCE = 128


def log_softmax(logits: Logits) -> Logits:
    with np.errstate(all="ignore"):
        shifted: Logits = logits - logits.max(axis=1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def finite(values: Iterable[float]) -> LogProbs:
    """Return the values as floats, with None for each that is infinite or NaN."""
    return tuple(float(value) if math.isfinite(value) else None for value in values)


class LogitScorer(abc.ABC):
    """Scores spans. A subclass only has to run the model, in `feed`."""

    path = "logits"
    """The name of this method of scoring, as rows show it."""

    @abc.abstractmethod
    def feed(self, ids: Sequence[int], position: int) -> Logits:
        """Return the logits after each of `ids`, which follow what was fed before. Position 0 starts anew."""

    def logits(self, span: Span) -> Iterator[Logits]:
        """Yield the logits that predict the span's targets, a chunk of rows at a time.

        The span needs at least one token of context, whose last row predicts the first target.
        """
        # The context goes in by itself, like a prompt. A stateful model reads its KV cache only from
        # the second call on, so in one call the cache's precision would not show.
        context_length = len(span.ids) - span.scored
        context = span.ids[:context_length]
        for start in range(0, context_length, TOKENS_AT_ONCE):
            last_row = self.feed(context[start : start + TOKENS_AT_ONCE], start)[-1:]
        yield last_row
        # The last token predicts no target.
        inputs = span.ids[:-1]
        for start in range(context_length, len(inputs), TOKENS_AT_ONCE):
            yield self.feed(inputs[start : start + TOKENS_AT_ONCE], start)

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        """Return the log-probabilities of each span's targets."""
        scores = []
        for span in spans:
            values: list[float] = []
            for _, target_log_probs in distributions(self.logits(span), span):
                values.extend(target_log_probs)
            scores.append(finite(values))
        return scores


def distributions(chunks: Iterable[Logits], span: Span) -> Iterator[tuple[Logits, Logits]]:
    """Yield for each chunk of logits the log-probabilities of the whole vocabulary, and of the targets."""
    targets = np.array(span.targets)
    rows_done = 0
    for chunk in chunks:
        log_probs = log_softmax(chunk)
        rows = np.arange(len(chunk))
        chunk_targets = targets[rows_done + rows]
        yield log_probs, log_probs[rows, chunk_targets]
        rows_done += len(chunk)
