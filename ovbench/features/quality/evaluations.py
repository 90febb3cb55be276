"""Run each kind of evaluation on a model, and return its raw scores.

`Windows` is a tokenized text that yields one span of tokens for each sliding window. The reference model
goes through the text first, once, and every case is then compared with what it left in a `ReferenceOutput`.
To spool is to write its next-token distributions to files. An opening is a short passage to continue.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ovbench.features.quality.session import ScoringSession, require_finite
from ovbench.features.quality.spans import Windows
from ovbench.inputs.choice_items import Item
from ovbench.pipelines.text.protocols import Span
from ovbench.schema.errors import UnavailableError
from ovbench.schema.quality import (
    ChoiceScore,
    Continuations,
    Divergence,
    GreedyOutputs,
    ScoredItem,
    TextScore,
)
from ovbench.schema.trial import Output

_MOST_OPENINGS = 8
_MOST_GREEDY_TOKENS = 32


class ReferenceContinuation(NamedTuple):
    opening: tuple[int, ...]
    """A short passage of the text, as token ids."""
    output: Output
    """The reference's greedy continuation of it."""


@dataclass(frozen=True)
class ReferenceOutput:
    """What the reference made of the text, once for all cases."""

    log_probs: list[float]
    """The log-probability of each scored token."""
    files: list[str]
    """For each window, the file with the log-probabilities of the whole vocabulary."""
    continuations: list[ReferenceContinuation] = field(default_factory=list)


def spool_text(reference: ScoringSession, windows: Windows, folder: Path) -> ReferenceOutput:
    """Score the text with the reference, and write its next-token distributions to files in `folder`."""
    log_probs: list[float] = []
    files = []
    for number, span in enumerate(windows, start=1):
        reference.show_progress("reading the text", len(log_probs), len(windows.ids))
        file = str(folder / f"{number}.f32")
        files.append(file)
        log_probs += require_finite(reference.spool(span, file), f"window {number} of the text")
    return ReferenceOutput(log_probs, files)


def run_reference(
    reference: ScoringSession, windows: Windows, folder: Path, limit: int | None
) -> ReferenceOutput:
    """Do what `spool_text` does, and also let the reference continue up to `limit` passages of the text."""
    spooled = spool_text(reference, windows, folder)
    openings = _openings(windows, limit)
    continuations = []
    for done, opening in enumerate(openings):
        reference.show_progress("continuing the text", done, len(openings))
        output = reference.generate(opening, _greedy_length(windows))
        continuations.append(ReferenceContinuation(opening, output))
    return replace(spooled, continuations=continuations)


def score_text(session: ScoringSession, windows: Windows, reference: ReferenceOutput | None) -> TextScore:
    """Get the log-probability of each token of the text, from which perplexity follows."""
    log_probs: list[float] = []
    for number, window_log_probs in enumerate(session.score(windows, "perplexity"), start=1):
        log_probs += require_finite(window_log_probs, f"window {number} of the text")
    return _text_score(log_probs, windows, reference)


def score_choices(session: ScoringSession, items: Sequence[Item], spans: Sequence[Span]) -> ChoiceScore:
    """Get the log-likelihood of every choice. `spans` has one span for each choice of each item, in order."""
    log_probs_of_spans = session.score(spans, "choices")
    scored_items = []
    for item in items:
        log_likelihoods = []
        for _ in item.choices:
            log_probs = require_finite(next(log_probs_of_spans), item.place)
            log_likelihoods.append(round(sum(log_probs), 6))
        lengths = tuple(len(choice) for choice in item.choices)
        scored_items.append(
            ScoredItem(answer=item.answer, log_likelihoods=tuple(log_likelihoods), characters=lengths)
        )
    return ChoiceScore(items=tuple(scored_items))


def score_by_logits(
    session: ScoringSession, windows: Windows, reference: ReferenceOutput
) -> tuple[TextScore, Divergence]:
    """Score the text from the model's full logits, which also gives its divergence from the reference."""
    log_probs: list[float] = []
    kl: list[float] = []
    same_top: list[bool] = []
    for number, (span, file) in enumerate(zip(windows, reference.files, strict=True), start=1):
        session.show_progress("divergence", len(kl), len(windows.ids))
        diverged = session.diverge(span, file)
        place = f"window {number} of the text"
        log_probs += require_finite(diverged.log_probs, place)
        kl += require_finite(diverged.kl, place)
        same_top += diverged.same_top
    divergence = Divergence(kl=tuple(kl), same_top=tuple(same_top))
    return _text_score(log_probs, windows, reference), divergence


def continue_openings(session: ScoringSession, windows: Windows, reference: ReferenceOutput) -> GreedyOutputs:
    """Let the model continue the passages that the reference continued, and pair the two outputs."""
    pairs: list[Continuations] = []
    for opening, reference_output in reference.continuations:
        session.show_progress("greedy output", len(pairs), len(reference.continuations))
        output = session.generate(opening, _greedy_length(windows))
        if output.token_ids is None:
            raise UnavailableError("the server returns no token ids.")
        pairs.append(
            Continuations(
                opening=session.decode(opening),
                text=output.text,
                token_ids=output.token_ids,
                reference_text=reference_output.text,
                reference_token_ids=reference_output.token_ids or (),
            )
        )
    return GreedyOutputs(outputs=tuple(pairs))


def _openings(windows: Windows, limit: int | None) -> list[tuple[int, ...]]:
    """Cut evenly spaced passages out of the text. Each begins with the tokenizer's start, such as BOS."""
    length = _greedy_length(windows)
    text_ids = windows.ids[len(windows.start) :]
    wanted = min(_MOST_OPENINGS, limit or _MOST_OPENINGS)
    fitting = len(text_ids) // length
    count = max(1, min(wanted, fitting))
    openings = []
    for number in range(count):
        begin = number * len(text_ids) // count
        opening = (*windows.start, *text_ids[begin : begin + length])
        openings.append(opening[:length])
    return openings


def _greedy_length(windows: Windows) -> int:
    """Return the length in tokens of an opening, and of its continuation. Together they fit a window."""
    return min(_MOST_GREEDY_TOKENS, windows.window // 2)


def _text_score(log_probs: Sequence[float], windows: Windows, reference: ReferenceOutput | None) -> TextScore:
    reference_log_probs = tuple(reference.log_probs) if reference else None
    return TextScore(
        log_probs=tuple(log_probs),
        reference_log_probs=reference_log_probs,
        scored_bytes=windows.scored_bytes,
        window=windows.window,
        stride=windows.stride,
        tokens_hash=windows.tokens_hash,
    )
