"""Work out when a server's tokens came, from the chunks of its stream and its total count of tokens.

A step is a moment at which tokens arrived. A chunk may hold one token, several, or none.
"Marks" are the tokens around a thought or a tool call, such as <think>. A server's parser swallows them, so
they are counted and take time, but are in no chunk.
"""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ovbench.pipelines.text.streams import BURST_GAP_MS
from ovbench.schema.description import FirstTokenTime

TEXT_BYTES_PER_TOKEN = 4
MOST_OPENING_MARKS = 4
"""No model takes more tokens to open its thought, or to write an empty one."""
# Chunks that are longer than this on average are not single tokens.
_MOST_BYTES_OF_A_TOKEN = 2 * TEXT_BYTES_PER_TOKEN
_MOST_TOKENS_OF_A_NAME = 32
# More tokens than this in one pause are not marks. The limit also keeps a false count from filling memory.
_MOST_MARKS_IN_A_PAUSE = 64
# A pause that is this many times as long as the tokens left over would take is a delay of another kind.
_MOST_SLOWDOWN = 3
# OpenVINO Model Server's text trails its tokens by two.
_FIRST_TEXT_AT_TOKEN = 3


class Arrival(NamedTuple):
    """One chunk of a stream: when it came, and how much it held."""

    at_ms: float
    text_bytes: int
    tokens: int
    """How many tokens it brought, by its ids or the server's running count. 0 if the server did not tell."""
    finishes: bool
    """Whether it gave a reason for the answer's end."""
    position: int = 0
    """The number of chunks before it."""
    follows_marks: bool = False
    """Whether it is the first chunk of a thought or a call that came in its own field, or the first after."""
    call: int = 0
    """If it holds a part of a tool call, the number of calls that have begun."""


class Steps(NamedTuple):
    """The time of each step, and how many tokens it brought."""

    times_ms: tuple[float, ...]
    tokens: tuple[int, ...]
    positions: tuple[int, ...]
    """The position of each step's chunk. A mark has that of the chunk before it."""
    first_token_time: FirstTokenTime = None
    """For a server that holds text back: "marked" if the first step is the first token, else "unseen"."""
    hidden_tokens: int = 0
    """The tokens that were written before the first step, and never sent."""
    is_counted: bool = False
    """Whether the server told the tokens of each chunk."""
    dropped_tokens: int = 0
    """The tokens that were written after the last text, and never sent. The last step holds them."""

    def tokens_before(self, position: int) -> int:
        """Count the tokens that were written before the chunk at this position."""
        steps = zip(self.positions, self.tokens, strict=True)
        return self.hidden_tokens + sum(tokens for own_position, tokens in steps if own_position < position)


def is_counted(arrivals: Sequence[Arrival], count: int) -> bool:
    """Tell whether the server told in which chunk each of its `count` tokens came."""
    return sum(arrival.tokens for arrival in arrivals) == count


def steps_of(arrivals: Sequence[Arrival], count: int, *, stopped: bool) -> Steps:
    """Share `count` tokens out among the chunks: as the server told, or one each, or else by their lengths.

    `stopped` means that the count may include an end token, which has no text.
    """
    if is_counted(arrivals, count):
        return _counted_steps([arrival for arrival in arrivals if arrival.tokens])

    # Before the first text, an empty chunk only opens the stream. After it, it may be a special token.
    from_first_text = list(itertools.dropwhile(lambda arrival: not arrival.text_bytes, arrivals))
    with_text = [arrival for arrival in from_first_text if arrival.text_bytes]
    with_special = [arrival for arrival in from_first_text if arrival.text_bytes or not arrival.finishes]
    empty_finish = [arrival for arrival in arrivals if arrival.finishes and not arrival.text_bytes][:1]
    end_token = empty_finish if stopped else []
    if end_token and not with_text and count > 1:
        return _one_step(end_token, count)
    if empty_finish:
        dropped_tokens = _tokens_in_last_pause(with_text, empty_finish[0], count - len(with_special))
        # Before an end token, a few are the marks that close a thought or a streamed call.
        most_marks = MOST_OPENING_MARKS if stopped and not _holds_calls_back(with_text) else 1
        if dropped_tokens > most_marks:
            sent = steps_of(with_special, count - dropped_tokens, stopped=False)
            return _followed_by_dropped(sent, empty_finish[0], dropped_tokens)
    if _holds_calls_back(with_text):
        return _steps_with_whole_calls(with_text, count)
    for token_chunks in (with_text, with_text + end_token, with_special, with_special + end_token):
        if len(token_chunks) == count:
            return _steps(token_chunks, [1] * count)

    if count <= len(with_text):
        return _steps_by_length(with_text, count)
    chunks = with_text + end_token
    return _steps_between_marks(chunks, count) or _steps_by_length(chunks, count)


def steps_after_hidden_thought(
    arrivals: Sequence[Arrival], count: int, hidden_tokens: int, *, stopped: bool
) -> Steps:
    """Make the steps of an answer whose thought the server did not send. `arrivals` start at the answer."""
    steps = Steps((), (), ())
    if hidden_tokens < count:
        steps = steps_of(arrivals, count - hidden_tokens, stopped=stopped)
    if hidden_tokens > MOST_OPENING_MARKS or not steps.times_ms:
        steps = steps._replace(first_token_time="unseen")
    return steps._replace(hidden_tokens=hidden_tokens + steps.hidden_tokens)


def _tokens_in_last_pause(with_text: Sequence[Arrival], finish: Arrival, spare_tokens: int) -> int:
    """Estimate how many of the tokens that no chunk accounts for were written after the last text.

    Ollama holds a tool call back until it is whole, and drops one that the limit cuts.
    """
    paced = with_text
    if _holds_calls_back(with_text):
        paced = list(itertools.takewhile(lambda arrival: not arrival.call, with_text))
    usual_gap_ms = _usual_gap_ms(paced)
    if usual_gap_ms < BURST_GAP_MS:
        return 0
    gaps = round((finish.at_ms - with_text[-1].at_ms) / usual_gap_ms)
    return min(gaps, spare_tokens) if gaps <= _MOST_SLOWDOWN * spare_tokens else 0


def _followed_by_dropped(steps: Steps, finish: Arrival, dropped_tokens: int) -> Steps:
    return steps._replace(
        times_ms=(*steps.times_ms, round(finish.at_ms, 4)),
        tokens=(*steps.tokens, dropped_tokens),
        positions=(*steps.positions, finish.position),
        dropped_tokens=dropped_tokens,
    )


def _counted_steps(arrivals: Sequence[Arrival]) -> Steps:
    steps = _steps_with_marks(arrivals, [arrival.tokens for arrival in arrivals])
    first_token_time: FirstTokenTime = None
    if arrivals[0].call and steps.tokens[0] > 1:
        first_token_time = "unseen"
    elif steps.tokens[0] == 1 and max(steps.tokens) > 1:
        first_token_time = "marked"
    return steps._replace(first_token_time=first_token_time, is_counted=True)


def _holds_calls_back(arrivals: Sequence[Arrival]) -> bool:
    """Tell whether tool calls came whole: at one moment each, or at one for the name and one for the rest."""
    call_chunks = [arrival for arrival in arrivals if arrival.call]
    if not call_chunks:
        return False
    moments = 1 + sum(1 for gap_ms in _gaps_ms(call_chunks) if gap_ms >= BURST_GAP_MS)
    return moments <= 2 * call_chunks[-1].call


def _steps_with_whole_calls(arrivals: Sequence[Arrival], count: int) -> Steps:
    """Give the calls that were held back all the tokens that the text before them does not account for."""
    if arrivals[0].call:
        return _one_step(arrivals, count)
    text_chunks = [arrival for arrival in arrivals if not arrival.call]
    call_tokens = count - len(text_chunks)
    if call_tokens < 1 or not _look_like_tokens(text_chunks):
        return _steps_by_length(arrivals, count)
    last_call = [arrival for arrival in arrivals if arrival.call][-1]
    return _steps([*text_chunks, last_call], [1] * len(text_chunks) + [call_tokens])


def _steps_between_marks(arrivals: Sequence[Arrival], count: int) -> Steps | None:
    """Take each chunk for one token, and the other tokens for marks. Return None if that does not fit.

    The pause before a chunk shows how many marks were written in it. The rest came before the first chunk.
    """
    if not any(arrival.follows_marks for arrival in arrivals):
        return None
    usual_gap_ms = _usual_gap_ms(arrivals)
    if usual_gap_ms < BURST_GAP_MS or not _look_like_tokens(arrivals):
        return None
    spare_tokens = count - len(arrivals)
    tokens = [1]
    for arrival, gap_ms in zip(arrivals[1:], _gaps_ms(arrivals), strict=True):
        marks = 0
        if arrival.follows_marks:
            marks = min(max(round(gap_ms / usual_gap_ms) - 1, 0), spare_tokens)
        spare_tokens -= marks
        tokens.append(1 + marks)

    if arrivals[0].call:
        # A call's first chunk waits for its whole name, which may be of any length.
        tokens[0] += spare_tokens
        return _steps_with_marks(arrivals, tokens) if spare_tokens <= _MOST_TOKENS_OF_A_NAME else None
    most_marks = MOST_OPENING_MARKS if arrivals[0].follows_marks else 0
    if spare_tokens > most_marks or spare_tokens >= len(arrivals):
        return None
    return _steps_with_marks(arrivals, tokens)._replace(hidden_tokens=spare_tokens)


def _steps_with_marks(arrivals: Sequence[Arrival], tokens: Sequence[int]) -> Steps:
    """Make steps of chunks and their tokens. Marks get steps of their own, spread over their pause."""
    chunks = [arrivals[0]]
    shares = [tokens[0]]
    for (earlier, arrival), share in zip(itertools.pairwise(arrivals), tokens[1:], strict=True):
        marks = 0
        if arrival.follows_marks and share <= _MOST_MARKS_IN_A_PAUSE:
            marks = share - 1
        step_ms = (arrival.at_ms - earlier.at_ms) / share
        for mark in range(1, marks + 1):
            chunks.append(earlier._replace(at_ms=earlier.at_ms + mark * step_ms))
            shares.append(1)
        chunks.append(arrival)
        shares.append(share - marks)
    return _steps(chunks, shares)


def _look_like_tokens(arrivals: Sequence[Arrival]) -> bool:
    return statistics.median(arrival.text_bytes for arrival in arrivals) <= _MOST_BYTES_OF_A_TOKEN


def _usual_gap_ms(arrivals: Sequence[Arrival]) -> float:
    return statistics.median(_gaps_ms(arrivals) or [0])


def _gaps_ms(arrivals: Sequence[Arrival]) -> list[float]:
    return [later.at_ms - earlier.at_ms for earlier, later in itertools.pairwise(arrivals)]


def _one_step(arrivals: Sequence[Arrival], count: int) -> Steps:
    """Put all tokens into one step, where it is unknown at which token the first text was released."""
    return _steps(arrivals[-1:], [count])._replace(first_token_time="unseen")


def held_back_steps(arrivals: Sequence[Arrival], count: int, first_text: str, *, stop_strings: bool) -> Steps:
    """Share `count` tokens out among the chunks of OpenVINO Model Server, which holds text back.

    Its text trails its tokens by two, and catches up at each line break and at the end. So the last chunk is
    the last token. Continuous batching marks the first token with an empty chunk; the legacy pipeline does
    not, unless that token is a line break or the only one. With `stop_strings` it also holds back as many
    tokens as the longest stop string has, so that even the first token is not marked.
    """
    first, *later = arrivals
    starts_blank = not first_text.strip("\n") and not first.finishes
    first_token_time: FirstTokenTime
    if count == 1 or (starts_blank and not stop_strings):
        first_tokens = 1
        first_token_time = "marked"
    elif later and not stop_strings and not first.call and not first_text.endswith("\n"):
        first_tokens = min(_FIRST_TEXT_AT_TOKEN, count)
        first_token_time = "unseen"
    else:
        return _one_step(arrivals, count)
    rest = _steps_by_length(later, count - first_tokens)
    return Steps(
        times_ms=(round(first.at_ms, 4), *rest.times_ms),
        tokens=(first_tokens, *rest.tokens),
        positions=(first.position, *rest.positions),
        first_token_time=first_token_time,
    )


def _steps_by_length(arrivals: Sequence[Arrival], count: int) -> Steps:
    """Share tokens out by the length of each chunk's text, with one at least for each if there are enough."""
    least_tokens = 1 if count >= len(arrivals) else 0
    spare_tokens = count - least_tokens * len(arrivals)
    bytes_per_token = sum(arrival.text_bytes for arrival in arrivals) / max(count, 1)
    # A chunk's weight is the text that its least share does not account for.
    covered_bytes = least_tokens * bytes_per_token
    weights = [max(arrival.text_bytes - covered_bytes, 0) for arrival in arrivals]
    if not any(weights):
        weights = [1.0] * len(arrivals)

    # It is the running totals that are rounded, so that the shares add up to the count.
    running_weights = list(itertools.accumulate(weights))
    shares = []
    spare_before = 0
    for running_weight in running_weights:
        spare_so_far = round(spare_tokens * running_weight / running_weights[-1])
        shares.append(least_tokens + spare_so_far - spare_before)
        spare_before = spare_so_far
    return _steps(arrivals, shares)


def _steps(arrivals: Sequence[Arrival], tokens: Sequence[int]) -> Steps:
    """Make a step of each chunk and its number of tokens, in order of time."""
    pairs = sorted(zip(arrivals, tokens, strict=True), key=lambda pair: pair[0].at_ms)
    return Steps(
        times_ms=tuple(round(arrival.at_ms, 4) for arrival, _ in pairs),
        tokens=tuple(count for _, count in pairs),
        positions=tuple(arrival.position for arrival, _ in pairs),
    )
