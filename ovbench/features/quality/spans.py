"""Cut a text, or a multiple-choice item, into the spans of tokens that a model scores.

A `Span` is a list of token ids of which the last `scored` are to be scored, and the rest are their context.
A `ScoringSession` is needed here for its model's tokenizer and context length.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.features.quality.session import ScoringSession
from ovbench.inputs.choice_items import Item
from ovbench.pipelines.text.protocols import Span
from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.plan import Plan
from ovbench.schema.text import excerpt

_DEFAULT_WINDOW = 1024


@dataclass(frozen=True)
class Windows:
    """A text in sliding windows. Iterating gives one span for each window.

    Every token but the first is scored once, in the first window that holds it.
    """

    ids: tuple[int, ...]
    """The tokens of the whole text, with `start` at their head."""
    start: tuple[int, ...]
    """What the tokenizer puts before a text, such as BOS. Models that have it need it in every window."""
    window: int
    stride: int
    scored_bytes: int
    """The size in UTF-8 of the text that the scored tokens stand for."""

    @property
    def tokens_hash(self) -> str:
        return content_id(self.ids)

    def __iter__(self) -> Iterator[Span]:
        edges = _scoring_edges(len(self.ids), self.window, self.stride)
        for first_scored, end in itertools.pairwise(edges):
            begin = max(0, end - self.window)
            # `start` takes the place of the window's first tokens, so the window keeps its length.
            text_ids = self.ids[begin + len(self.start) : end]
            yield Span(ids=(*self.start, *text_ids), scored=end - first_scored)


def text_windows(session: ScoringSession, text: str, plan: Plan, context_length: int | None) -> Windows:
    """Tokenize a text and lay windows over it, as the plan's --window, --stride and --limit ask."""
    window, stride = _window_and_stride(plan, context_length)
    start = session.start_ids()[:1]
    text_ids = session.encode(text)
    # White space around a single token can be a second one, so the stripped text has to have two as well.
    if len(text_ids) < 2 or len(session.encode(text.strip()[:200])) < 2:
        raise InputError(
            f"{plan.text} is a single token, and perplexity needs one to go on and one to predict.",
            "Give --text a file of a few hundred words or more.",
        )

    ids = (*start, *text_ids)
    edges = _scoring_edges(len(ids), window, stride)
    if plan.limit:
        edges = edges[: plan.limit + 1]
    kept_ids = ids[: edges[-1]]
    kept_text = text if kept_ids == ids else session.decode(kept_ids[len(start) :])

    scored_bytes = len(kept_text.encode())
    if not start:
        # Without a BOS, the text's own first token is only context.
        scored_bytes -= _first_token_bytes(session, text, ids[0])
    return Windows(kept_ids, start, window, stride, scored_bytes)


def continuation_span(session: ScoringSession, context: str, continuation: str) -> Span:
    """Make the span that scores `continuation` after `context`.

    It is split as lm-eval does: both are encoded together, and spaces between them go to the continuation.
    """
    if stripped_context := context.rstrip():
        context_ids = session.encode_prompt(stripped_context)
        joint_ids = session.encode_prompt(context + continuation)
        continuation_ids = joint_ids[len(context_ids) :]
    else:
        context_ids = [session.prefix_id()]
        continuation_ids = session.encode(context + continuation)
    if not continuation_ids:
        raise InputError(f'"{excerpt(continuation)}" adds no token to its context.', "Make it longer.")

    ids = (*context_ids, *continuation_ids)
    context_length = session.case.model.context_length
    if context_length and len(ids) > context_length:
        raise TooLongError(
            f"the item is {len(ids):,} tokens, but {session.case.label} holds {context_length:,}.",
            "Shorten it or remove it. It is never cut, since that would change the question.",
        )
    return Span(ids=ids, scored=len(continuation_ids))


def choice_spans(session: ScoringSession, items: Sequence[Item]) -> list[Span]:
    """Make one span for each choice of each item, in their order. An error names the item's place."""
    spans = []
    for item in items:
        try:
            for choice in item.choices:
                spans.append(continuation_span(session, item.context, f" {choice}"))
        except InputError as error:
            raise InputError(f"{item.place}: {error.cause}", error.fix) from None
    return spans


def _window_and_stride(plan: Plan, context_length: int | None) -> tuple[int, int]:
    """Return the plan's window and stride, or their defaults, and refuse those that cannot work."""
    if plan.window and context_length and plan.window > context_length:
        raise TooLongError(f"--window is {plan.window:,}, but a model holds {context_length:,}.", "Lower it.")
    window = plan.window or min(_DEFAULT_WINDOW, context_length or _DEFAULT_WINDOW)
    stride = plan.stride or window // 2
    if not 0 < stride < window:
        raise InputError(
            f"with a stride of {stride:,}, windows of {window:,} would not overlap, so a token would have "
            "nothing to go on.",
            "Give a --window of 2 or more, and a --stride that is smaller.",
        )
    return window, stride


def _scoring_edges(token_count: int, window: int, stride: int) -> list[int]:
    """Return the positions between which each window scores: 1, and then the end of each window.

    It starts at 1 because the first token has nothing to be predicted from.
    """
    return [1, *range(window, token_count, stride), token_count]


def _first_token_bytes(session: ScoringSession, text: str, first_id: int) -> int:
    first_token = session.decode((first_id,))
    if text.startswith(first_token):
        return len(first_token.encode())
    # A token that holds part of a character decodes to a replacement mark.
    return 1
