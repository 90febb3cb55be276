"""Asking a model how likely given tokens are."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from ovbench.schema.base import Frozen

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

LogProbs = tuple[float | None, ...]
"""Of each scored token, in nats. None stands for a value that was not finite."""


class Span(Frozen):
    """Token ids, of which the last `scored` are to be scored. The rest, one at least, are their context."""

    ids: tuple[int, ...]
    scored: int

    @property
    def targets(self) -> tuple[int, ...]:
        return self.ids[len(self.ids) - self.scored :]


class Scorer(Protocol):
    @property
    def path(self) -> str:
        """How it gets its figures, as rows name it: echo, logits and so on."""

    def score(self, spans: Sequence[Span]) -> Sequence[LogProbs]: ...


class LogitSource(Scorer, Protocol):
    def logits(self, span: Span) -> "Iterator[NDArray[np.float32]]":
        """For each scored token the logits of the whole vocabulary, a few tokens at a time."""
