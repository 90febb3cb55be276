"""The worker's side of scoring. Logits stay here or on disk, and only figures for each token go up."""

from collections.abc import Sequence

from ovbench.schema.backend import Backend
from ovbench.schema.base import Frozen
from ovbench.schema.scoring import LogProbs, Scorer, Span


class Scored(Frozen):
    path: str
    log_probs: tuple[LogProbs, ...]


class Spooled(Frozen):
    path: str
    log_probs: LogProbs


class Diverged(Spooled):
    kl: LogProbs


class Examiner:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._scorer: Scorer | None = None

    def score(self, spans: Sequence[Span]) -> Scored:
        self._scorer = self._scorer or self._backend.scorer()
        return Scored(path=self._scorer.path, log_probs=tuple(self._scorer.score(spans)))

    def spool(self, span: Span, file: str) -> Spooled:
        raise NotImplementedError

    def diverge(self, span: Span, file: str) -> Diverged:
        raise NotImplementedError
