"""One subject's raw score on each kind of exam."""

from collections.abc import Sequence

from ovbench.schema.errors import UnavailableError
from ovbench.schema.quality import (
    ChoiceScore,
    Continuations,
    Divergence,
    GreedyOutputs,
    ScoredItem,
    TextScore,
)
from ovbench.schema.scoring import Span
from ovbench.suites.choices import Item
from ovbench.workflows.quality.reference import Answers, greedy_tokens
from ovbench.workflows.quality.spans import Windows
from ovbench.workflows.quality.subject import Subject, checked


def score_text(subject: Subject, windows: Windows, reference: Answers | None) -> TextScore:
    log_probs: list[float] = []
    for number, values in enumerate(subject.score(windows, "perplexity"), start=1):
        log_probs += checked(values, f"window {number} of the text")
    return _text_score(log_probs, windows, reference)


def _text_score(log_probs: Sequence[float], windows: Windows, reference: Answers | None) -> TextScore:
    return TextScore(
        log_probs=tuple(log_probs),
        reference_log_probs=tuple(reference.log_probs) if reference else None,
        scored_bytes=windows.scored_bytes,
        window=windows.window,
        stride=windows.stride,
        tokens_hash=windows.tokens_hash,
    )


def score_choices(subject: Subject, items: Sequence[Item], spans: Sequence[Span]) -> ChoiceScore:
    scores = subject.score(spans, "choices")
    return ChoiceScore(
        items=tuple(
            ScoredItem(
                answer=item.answer,
                log_likelihoods=tuple(round(sum(checked(next(scores), item.place)), 6) for _ in item.choices),
                characters=tuple(map(len, item.choices)),
            )
            for item in items
        )
    )


def score_by_logits(subject: Subject, windows: Windows, reference: Answers) -> tuple[TextScore, Divergence]:
    log_probs, kl, same_top = list[float](), list[float](), list[bool]()
    for number, (span, file) in enumerate(zip(windows, reference.files, strict=True), start=1):
        subject.show("divergence", len(kl), len(windows.ids))
        diverged = subject.diverge(span, file)
        log_probs += checked(diverged.log_probs, f"window {number} of the text")
        kl += checked(diverged.kl, f"window {number} of the text")
        same_top += diverged.same_top
    return _text_score(log_probs, windows, reference), Divergence(kl=tuple(kl), same_top=tuple(same_top))


def continue_openings(subject: Subject, windows: Windows, reference: Answers) -> GreedyOutputs:
    outputs: list[Continuations] = []
    for opening, theirs in reference.continuations:
        subject.show("greedy output", len(outputs), len(reference.continuations))
        ours = subject.generate(opening, greedy_tokens(windows))
        if ours.token_ids is None:
            raise UnavailableError("the server returns no token ids.")
        outputs.append(
            Continuations(
                opening=subject.decode(opening),
                text=ours.text,
                token_ids=ours.token_ids,
                reference_text=theirs.text,
                reference_token_ids=theirs.token_ids or (),
            )
        )
    return GreedyOutputs(outputs=tuple(outputs))
