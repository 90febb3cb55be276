"""The worker's side of scoring. Logits stay here or on disk, and only figures for each token go up.

NumPy is imported late, since the worker of a server needs none.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, cast

from ovbench.pipelines.text.protocols import LogProbs, Scorer, ScoringBackend, Span
from ovbench.schema.base import Frozen
from ovbench.schema.errors import OvbenchError
from ovbench.worker.calls import WorkerState


class Scored(Frozen):
    path: str
    log_probs: tuple[LogProbs, ...]


class Diverged(Frozen):
    path: str
    log_probs: LogProbs
    kl: tuple[float | None, ...]
    same_top: tuple[bool, ...]


def score(state: WorkerState, spans: Sequence[Span]) -> Scored:
    scorer: Scorer = _compiled(state, "scorer")
    log_probs = tuple(scorer.score(spans))
    return Scored(path=scorer.path, log_probs=log_probs)


def spool(state: WorkerState, span: Span, file: str) -> LogProbs:
    """Write the log-probabilities of the whole vocabulary, as float32, token after token."""
    from ovbench.pipelines.text.logits import distributions, finite

    source, own = _compiled(state, "logit_source"), list[float]()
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


def diverge(state: WorkerState, span: Span, file: str) -> Diverged:
    """Against what a reference has spooled for the same span."""
    import numpy as np

    from ovbench.pipelines.text.logits import distributions, finite

    source, own, kl, same_top = _compiled(state, "logit_source"), list[float](), list[float](), list[bool]()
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


def _compiled(state: WorkerState, kind: Literal["scorer", "logit_source"]) -> Any:
    """One compiled model is held at a time."""
    if kind not in state.kept:
        state.kept.clear()
        backend = cast(ScoringBackend, state.backend)
        state.kept[kind] = backend.scorer() if kind == "scorer" else backend.logit_source()
    return state.kept[kind]
