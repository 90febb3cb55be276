"""The functions that score text in the worker process, beside the model.

Logits stay here or on disk, and only a few figures for each token go to the parent. A `Span` is a list of
token ids of which the last `scored` are to be scored. In what is returned, None stands for NaN or infinity.

NumPy is imported late, since the worker of a server needs none.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from ovbench.pipelines.text.protocols import LogProbs, Scorer, ScoringBackend, Span
from ovbench.schema.base import Frozen
from ovbench.schema.errors import OvbenchError
from ovbench.worker.calls import WorkerState

if TYPE_CHECKING:
    from ovbench.pipelines.text.logits import Logits

FLOAT32_BYTES = 4


class Scored(Frozen):
    path: str
    """The name of the method that gave the scores, such as "echo" or "logits"."""
    log_probs: tuple[LogProbs, ...]
    """For each span, the log-probability of each scored token."""


class Diverged(Frozen):
    """A model beside the reference on one span. Each tuple has a value for each scored token."""

    path: str
    """The name of the method that gave the scores."""
    log_probs: LogProbs
    kl: tuple[float | None, ...]
    same_top: tuple[bool, ...]
    """Whether both find the same token the most likely."""


def score(state: WorkerState, spans: Sequence[Span]) -> Scored:
    """Return the log-probabilities that the worker's model gives to the scored tokens of each span."""
    scorer: Scorer = _compiled_model(state, "scorer")
    log_probs = tuple(scorer.score(spans))
    return Scored(path=scorer.path, log_probs=log_probs)


def spool(state: WorkerState, span: Span, file: str) -> LogProbs:
    """Write the log-probabilities of the whole vocabulary to `file`, as float32, token after token.

    The reference does this, for `diverge` to read. Return the log-probabilities of the span's own tokens.
    """
    from ovbench.pipelines.text.logits import distributions, finite

    source = _compiled_model(state, "logit_source")
    token_log_probs: list[float] = []
    try:
        with Path(file).open("wb") as spooled:
            for vocabulary_log_probs, chunk_log_probs in distributions(source.logits(span), span):
                spooled.write(vocabulary_log_probs.tobytes())
                token_log_probs.extend(chunk_log_probs)
    except OSError as error:
        raise OvbenchError(
            f"cannot store the reference's logits: {error.strerror}.", "Make room, or lower --limit."
        ) from error
    return finite(token_log_probs)


def diverge(state: WorkerState, span: Span, file: str) -> Diverged:
    """Compare the model's next-token distributions with those that `spool` wrote for the same span."""
    import numpy as np

    from ovbench.pipelines.text.logits import distributions, finite

    source = _compiled_model(state, "logit_source")
    token_log_probs: list[float] = []
    kl: list[float] = []
    same_top: list[bool] = []
    reference_vocab_size = Path(file).stat().st_size // (FLOAT32_BYTES * span.scored)
    with Path(file).open("rb") as spooled, np.errstate(all="ignore"):
        # `model` and `reference` are log-probabilities, with the shape (tokens of a chunk, vocabulary).
        for model, chunk_log_probs in distributions(source.logits(span), span):
            value_count = len(model) * reference_vocab_size
            reference = np.fromfile(spooled, np.float32, value_count).reshape(-1, reference_vocab_size)
            top_agrees = model.argmax(axis=1) == reference.argmax(axis=1)
            token_log_probs.extend(chunk_log_probs)
            same_top.extend(top_agrees.tolist())
            kl.extend(_kl_divergences(reference, model))
    return Diverged(
        path=source.path, log_probs=finite(token_log_probs), kl=finite(kl), same_top=tuple(same_top)
    )


def _kl_divergences(reference: "Logits", model: "Logits") -> Any:
    """Return an array with KL(reference || model) for each row of two matrices of log-probabilities."""
    import numpy as np

    # Exports of one model can pad the vocabulary differently, with tokens that never occur.
    shared_size = min(reference.shape[1], model.shape[1])
    reference = reference[:, :shared_size]
    model = model[:, :shared_size]
    probabilities = np.exp(reference)
    terms = np.where(probabilities > 0, probabilities * (reference - model), 0)
    # A divergence is never negative, but rounding can make the sum so.
    return np.maximum(terms.sum(axis=1, dtype=np.float64), 0)


def _compiled_model(state: WorkerState, kind: Literal["scorer", "logit_source"]) -> Any:
    """Return the backend's scorer or its source of logits, and keep it for the next call.

    Each is a compiled model, so only one of them is held at a time.
    """
    if kind not in state.kept:
        state.kept.clear()
        backend = cast(ScoringBackend, state.backend)
        if kind == "scorer":
            state.kept[kind] = backend.scorer()
        else:
            state.kept[kind] = backend.logit_source()
    return state.kept[kind]
