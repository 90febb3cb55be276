"""Work out when a server's tokens came, from the chunks of its stream and its total count of tokens.

A step is a moment at which tokens arrived. A chunk may hold one token, several, or none.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ovbench.schema.description import FirstTokenTime

# OpenVINO Model Server's text trails its tokens by two.
_FIRST_TEXT_AT_TOKEN = 3


class Arrival(NamedTuple):
    """One chunk of a stream: when it came, and how much it held."""

    at_ms: float
    text_bytes: int
    ids: int
    """How many token ids came with it."""
    finishes: bool
    """Whether it gave a reason for the answer's end."""


class Steps(NamedTuple):
    """The time of each step, and how many tokens it brought."""

    times_ms: tuple[float, ...]
    tokens: tuple[int, ...]
    first_token_time: FirstTokenTime = None
    """For a server that holds text back: "marked" if the first step is the first token, else "unseen"."""


def steps_of(arrivals: Sequence[Arrival], count: int, *, stopped: bool) -> Steps:
    """Share `count` tokens out among the chunks: by their ids, or one each, or else by their lengths.

    `stopped` means that the count may include an end token, which has no text.
    """
    if sum(arrival.ids for arrival in arrivals) == count:
        with_ids = [arrival for arrival in arrivals if arrival.ids]
        return _steps(with_ids, [arrival.ids for arrival in with_ids])

    # Before the first text, an empty chunk only opens the stream. After it, it may be a special token.
    from_first_text = list(itertools.dropwhile(lambda arrival: not arrival.text_bytes, arrivals))
    with_text = [arrival for arrival in from_first_text if arrival.text_bytes]
    with_special = [arrival for arrival in from_first_text if arrival.text_bytes or not arrival.finishes]
    end_token = []
    if stopped:
        empty_finishes = [arrival for arrival in arrivals if arrival.finishes and not arrival.text_bytes]
        end_token = empty_finishes[:1]
    for token_chunks in (with_text, with_text + end_token, with_special, with_special + end_token):
        if len(token_chunks) == count:
            return _steps(token_chunks, [1] * count)

    if count > len(with_text):
        return _steps_by_length(with_text + end_token, count)
    return _steps_by_length(with_text, count)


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
    elif later and not stop_strings and not first_text.endswith("\n"):
        first_tokens = min(_FIRST_TEXT_AT_TOKEN, count)
        first_token_time = "unseen"
    else:
        # It is unknown at which token the first text was released, so all tokens make one step.
        return Steps((round(arrivals[-1].at_ms, 4),), (count,), "unseen")
    rest = _steps_by_length(later, count - first_tokens)
    return Steps((round(first.at_ms, 4), *rest.times_ms), (first_tokens, *rest.tokens), first_token_time)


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
    )
