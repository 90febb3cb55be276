"""The worker's side of scoring. Logits stay here or on disk, and only figures for each token go up."""

from collections.abc import Sequence
from pathlib import Path

from ovbench.schema.backend import Backend
from ovbench.schema.base import Frozen
from ovbench.schema.errors import OvbenchError
from ovbench.schema.scoring import LogitSource, LogProbs, Scorer, Span


class Scored(Frozen):
    path: str
    log_probs: tuple[LogProbs, ...]


class Diverged(Frozen):
    path: str
    log_probs: LogProbs
    kl: tuple[float | None, ...]
    same_top: tuple[bool, ...]


class Examiner:
    """Holds one compiled model at a time. NumPy is imported late, since a server's worker needs none."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._scorer: Scorer | None = None
        self._source: LogitSource | None = None

    def score(self, spans: Sequence[Span]) -> Scored:
        self._source = None
        self._scorer = self._scorer or self._backend.scorer()
        log_probs = tuple(self._scorer.score(spans))
        return Scored(path=self._scorer.path, log_probs=log_probs)

    def spool(self, span: Span, file: str) -> LogProbs:
        """Write the log-probabilities of the whole vocabulary, as float32, token after token."""
        from ovbench.backends.logits import distributions, finite

        source, own = self._logit_source(), list[float]()
        try:
            with Path(file).open("wb") as spool:
                for log_probs, picked in distributions(source.logits(span), span):
                    spool.write(log_probs.tobytes())
                    own.extend(picked)
        except OSError as error:
            raise OvbenchError(
                f"cannot store the reference's logits: {error.strerror}.", "Make room, or lower --limit."
            ) from error
        return finite(own)

    def diverge(self, span: Span, file: str) -> Diverged:
        """Against what a reference has spooled for the same span."""
        import numpy as np

        from ovbench.backends.logits import distributions, finite

        source, own, kl, same_top = self._logit_source(), list[float](), list[float](), list[bool]()
        width = Path(file).stat().st_size // (4 * span.scored)
        with Path(file).open("rb") as spool, np.errstate(all="ignore"):
            for ours, picked in distributions(source.logits(span), span):
                own.extend(picked)
                theirs = np.fromfile(spool, np.float32, len(ours) * width).reshape(-1, width)
                same_top.extend((ours.argmax(axis=1) == theirs.argmax(axis=1)).tolist())
                # Exports of one model can pad the vocabulary differently, with tokens that never come.
                shared = min(width, ours.shape[1])
                theirs = theirs[:, :shared]
                weights = np.exp(theirs)
                terms = np.where(weights > 0, weights * (theirs - ours[:, :shared]), 0)
                kl.extend(np.maximum(terms.sum(axis=1, dtype=np.float64), 0))
        return Diverged(path=source.path, log_probs=finite(own), kl=finite(kl), same_top=tuple(same_top))

    def _logit_source(self) -> LogitSource:
        self._scorer = None
        self._source = self._source or self._backend.logit_source()
        return self._source
