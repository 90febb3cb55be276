"""Scores from a model that gives the logits of the whole vocabulary."""

import abc
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ovbench.pipelines.text.protocols import LogProbs, Span

Logits = NDArray[np.float32]
# Bounds the memory: a token's logits take about 200 kB, and five times that with some vocabularies.
TOKENS_AT_ONCE = 128


def log_softmax(logits: Logits) -> Logits:
    with np.errstate(all="ignore"):
        shifted: Logits = logits - logits.max(axis=1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def finite(values: Iterable[float]) -> LogProbs:
    return tuple(float(value) if math.isfinite(value) else None for value in values)


class LogitScorer(abc.ABC):
    path = "logits"

    @abc.abstractmethod
    def feed(self, ids: Sequence[int], position: int) -> Logits:
        """The logits after each of `ids`, which follow what was fed before. Position 0 starts afresh."""

    def logits(self, span: Span) -> Iterator[Logits]:
        # The context goes in by itself, like a prompt. A stateful model reads its KV cache only from
        # the second call on, so in one call the cache's precision would not show.
        context = len(span.ids) - span.scored
        for start in range(0, context, TOKENS_AT_ONCE):
            last = self.feed(span.ids[start : min(start + TOKENS_AT_ONCE, context)], start)[-1:]
        yield last
        rest = span.ids[:-1]
        for start in range(context, len(rest), TOKENS_AT_ONCE):
            yield self.feed(rest[start : start + TOKENS_AT_ONCE], start)

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        return [
            finite(value for _, picked in distributions(self.logits(span), span) for value in picked)
            for span in spans
        ]


def distributions(chunks: Iterable[Logits], span: Span) -> Iterator[tuple[Logits, Logits]]:
    """For each chunk, all log-probabilities and those of the span's own tokens."""
    targets, done = np.array(span.targets), 0
    for chunk in chunks:
        log_probs, rows = log_softmax(chunk), np.arange(len(chunk))
        yield log_probs, log_probs[rows, targets[done + rows]]
        done += len(chunk)
