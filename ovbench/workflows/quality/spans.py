"""From texts and choices to the spans of token ids that are scored."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.plan import Plan
from ovbench.schema.scoring import Span
from ovbench.schema.text import excerpt
from ovbench.suites.choices import Item
from ovbench.workflows.quality.subject import Subject

DEFAULT_WINDOW = 1024


@dataclass(frozen=True)
class Windows:
    """A text in sliding windows. Every token but the first is scored once."""

    ids: tuple[int, ...]
    start: tuple[int, ...]
    """What the tokenizer puts before a text, such as BOS. Models that have it need it in every window."""
    window: int
    stride: int
    scored_bytes: int

    @property
    def tokens_hash(self) -> str:
        return content_id(self.ids)

    def __iter__(self) -> Iterator[Span]:
        for done, end in itertools.pairwise(_ends(len(self.ids), self.window, self.stride)):
            begin = max(0, end - self.window)
            ids = (*self.start, *self.ids[begin + len(self.start) : end])
            yield Span(ids=ids, scored=end - done)


def text_windows(subject: Subject, text: str, plan: Plan, context_length: int | None) -> Windows:
    window, stride = _window_and_stride(plan, context_length)
    start = subject.start_ids()[:1]
    ids = (*start, *subject.encode(text))
    if len(ids) - len(start) < 2 or len(subject.encode(text.strip()[:200])) < 2:
        raise InputError(
            f"{plan.text} is a single token, and perplexity needs one to go on and one to predict.",
            "Give --text a file of a few hundred words or more.",
        )
    kept = ids[: _ends(len(ids), window, stride)[: plan.limit and plan.limit + 1][-1]]
    whole = text if kept == ids else subject.decode(kept[len(start) :])
    unscored = "" if start else subject.decode(ids[:1])
    return Windows(kept, start, window, stride, len(whole.encode()) - _size_within(unscored, text))


def continuation_span(subject: Subject, context: str, continuation: str) -> Span:
    """Split as lm-eval does: both are encoded together, and spaces between them go to the continuation."""
    stem = context.rstrip()
    if stem:
        given = subject.encode_prompt(stem)
        rest = subject.encode_prompt(context + continuation)[len(given) :]
    else:
        given, rest = [subject.prefix_id()], subject.encode(context + continuation)
    if not rest:
        raise InputError(f'"{excerpt(continuation)}" adds no token to its context.', "Make it longer.")
    ids, room = (*given, *rest), subject.case.model.context_length
    if room and len(ids) > room:
        raise TooLongError(
            f"the item is {len(ids):,} tokens, but {subject.case.label} holds {room:,}.",
            "Shorten it or remove it. It is never cut, since that would change the question.",
        )
    return Span(ids=ids, scored=len(rest))


def choice_spans(subject: Subject, items: Sequence[Item]) -> list[Span]:
    spans = []
    for item in items:
        try:
            spans += [continuation_span(subject, item.context, f" {choice}") for choice in item.choices]
        except InputError as error:
            raise InputError(f"{item.place}: {error.cause}", error.fix) from None
    return spans


def _window_and_stride(plan: Plan, context_length: int | None) -> tuple[int, int]:
    if plan.window and context_length and plan.window > context_length:
        raise TooLongError(f"--window is {plan.window:,}, but a model holds {context_length:,}.", "Lower it.")
    window = plan.window or min(DEFAULT_WINDOW, context_length or DEFAULT_WINDOW)
    stride = plan.stride or window // 2
    if not 0 < stride < window:
        raise InputError(
            f"with a stride of {stride:,}, windows of {window:,} would not overlap, so a token would have "
            "nothing to go on.",
            "Give a --window of 2 or more, and a --stride that is smaller.",
        )
    return window, stride


def _ends(length: int, window: int, stride: int) -> list[int]:
    """Where each window ends, after a 1 for the token that is only given."""
    return [1, *range(window, length, stride), length]


def _size_within(first_token: str, text: str) -> int:
    # A token that holds part of a character decodes to a replacement mark.
    return len(first_token.encode()) if text.startswith(first_token) else 1
