"""Work out how long a server's model thought, and when its answer began.

A server sends thought in a field of its own, leaves it between marks in the content, or hides it and only
counts it. Where the marks are special tokens, they are in no text, and only token ids show them.
"""

import bisect
import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ovbench.features.servers.connection import ServerError
from ovbench.features.servers.pieces import Piece
from ovbench.features.servers.server import Server
from ovbench.features.servers.steps import MOST_OPENING_MARKS, TEXT_BYTES_PER_TOKEN, Steps
from ovbench.pipelines.text.thought import Division, divide_tokens
from ovbench.schema.trial import Generation

# A thought that seems under half as long as the server counted it is only a summary.
_SUMMARY_SHARE = 0.5


class ThoughtLength(NamedTuple):
    tokens: int
    is_estimated: bool = False


def is_hidden(pieces: Sequence[Piece], division: Division, reasoning_tokens: int) -> bool:
    """Tell whether a server counted `reasoning_tokens` of thought, but sent none of it or only a summary."""
    chunks = sum(1 for piece in pieces if piece.reasoning)
    sent_tokens = max(chunks, len(division.thought.encode()) / TEXT_BYTES_PER_TOKEN)
    return sent_tokens < _SUMMARY_SHARE * reasoning_tokens


def thought_length(
    pieces: Sequence[Piece], division: Division, steps: Steps, count: int, reasoning_tokens: int
) -> ThoughtLength:
    """Count the tokens before the answer, of `count` in all. `reasoning_tokens` is 0 if not reported."""
    if not reasoning_tokens and not _shows_thought(pieces, division):
        return ThoughtLength(0)
    # More tokens than marks after a thought are a tool call that the server dropped.
    answer_was_dropped = steps.dropped_tokens > MOST_OPENING_MARKS
    has_no_answer = division.answer_start is None or not division.answer.strip()
    if has_no_answer and not answer_was_dropped:
        return ThoughtLength(count)
    most_tokens = count - 1
    if reasoning_tokens:
        return ThoughtLength(min(reasoning_tokens, most_tokens))
    if has_no_answer:
        return ThoughtLength(count - steps.dropped_tokens, is_estimated=True)

    assert division.answer_start is not None
    tokens = steps.tokens_before(division.answer_start)
    if not tokens:
        # The thought ended within the first step, so only the text tells its share.
        answer_share = len(division.answer) / sum(len(piece.text) for piece in pieces)
        tokens = max(1, round(count * (1 - answer_share)))
        return ThoughtLength(min(tokens, most_tokens), is_estimated=True)
    has_single_tokens = set(steps.tokens) == {1}
    if steps.is_counted:
        has_single_tokens = statistics.mode(steps.tokens) == 1
    # The marks that open a call are swallowed together with those that close the thought.
    starts_with_call = bool(pieces[division.answer_start].call)
    return ThoughtLength(min(tokens, most_tokens), is_estimated=starts_with_call or not has_single_tokens)


def _shows_thought(pieces: Sequence[Piece], division: Division) -> bool:
    """Tell whether the stream had any thought, be it only the marks of an empty one."""
    if division.thought or division.answer_start != 0:
        return True
    content = "".join(piece.content for piece in pieces)
    return not division.answer.strip().startswith(content.strip())


def may_have_special_marks(generation: Generation, pieces: Sequence[Piece]) -> bool:
    """Tell whether an output's ids may show a thought, or its end, that its text does not."""
    (output,) = generation.outputs
    if not output.token_ids or any(piece.reasoning or piece.call for piece in pieces):
        return False
    first_piece = next(piece for piece in pieces if piece.ids)
    return not first_piece.text or output.is_only_thought


def with_special_marks(
    generation: Generation, pieces: Sequence[Piece], prompt_ids: Sequence[int], server: Server
) -> Generation:
    """Divide an output anew by its ids, with untimed requests. If one fails, the text's division stands."""
    if not server.prompter:
        return generation
    (output,) = generation.outputs
    assert output.token_ids
    assert generation.exchange
    length = output.end_token_at or output.token_count
    ids = output.token_ids[: length - 1] if output.end_token_at else output.token_ids
    try:
        thought, answer, first_token = divide_tokens(ids, prompt_ids, server.prompter.decode)
    except ServerError:
        return generation
    if first_token == 0:
        return generation

    thinking_tokens = length
    first_answer_ms = None
    if first_token is not None:
        thinking_tokens = first_token
        tokens_through_piece = list(itertools.accumulate(len(piece.ids) for piece in pieces))
        first_piece = pieces[bisect.bisect_right(tokens_through_piece, first_token)]
        first_answer_ms = round(first_piece.at_ms, 4)
    hide_key = server.connection.credentials.hide_in_text
    parts = {"thought": hide_key(thought), "answer": hide_key(answer), "thinking_tokens": thinking_tokens}
    timing = {"first_answer_ms": first_answer_ms, "thinking_estimated": False}
    changes = {
        "outputs": (output.model_copy(update=parts),),
        "exchange": generation.exchange.model_copy(update=timing),
    }
    return generation.model_copy(update=changes)
