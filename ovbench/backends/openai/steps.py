"""Chunks are not tokens. Which chunks stand for steps, and for how many tokens each."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ovbench.schema.description import FirstTokenTime

_FIRST_TEXT_AT_TOKEN = 3


class Arrival(NamedTuple):
    at_ms: float
    text_bytes: int
    ids: int
    """How many token ids came with it."""
    finishes: bool


class Steps(NamedTuple):
    times_ms: tuple[float, ...]
    tokens: tuple[int, ...]
    first_token_time: FirstTokenTime = None


def steps_of(arrivals: Sequence[Arrival], count: int, *, stopped: bool) -> Steps:
    """`count` is the server's own. `stopped` means that it may include an end token, which has no text."""
    if sum(each.ids for each in arrivals) == count:
        return _steps([(each.at_ms, each.ids) for each in arrivals if each.ids])
    # Before the first text, an empty chunk is a greeting. After it, it may be a special token.
    begun = list(itertools.dropwhile(lambda each: not each.text_bytes, arrivals))
    with_text = [each for each in begun if each.text_bytes]
    with_empty = [each for each in begun if each.text_bytes or not each.finishes]
    ending = [each for each in arrivals if each.finishes and not each.text_bytes][:1] if stopped else []
    for candidates in (with_text, with_text + ending, with_empty, with_empty + ending):
        if len(candidates) == count:
            return _steps([(each.at_ms, 1) for each in candidates])
    return _shared_out(with_text + ending if count > len(with_text) else with_text, count)


def held_back_steps(arrivals: Sequence[Arrival], count: int, first_text: str, *, stop_strings: bool) -> Steps:
    """Model Server's text trails its tokens by two, and catches up at each line break and at the end.

    So the last chunk is the last token. Continuous batching marks the first with an empty chunk; the legacy
    pipeline does not, unless that token is a line break or the only one. With `stop_strings` the runtime
    keeps back as many more tokens as the longest has, the first included.
    """
    first, *later = arrivals
    if count == 1 or not (stop_strings or first.finishes or first_text.strip("\n")):
        tokens, told = 1, True
    elif later and not (stop_strings or first_text.endswith("\n")):
        tokens, told = min(_FIRST_TEXT_AT_TOKEN, count), False
    else:
        # Nothing tells which token let this text out, so no span has a known number of tokens.
        return _steps([(arrivals[-1].at_ms, count)])._replace(first_token_time="unseen")
    rest = _shared_out(later, count - tokens)
    return Steps(
        (round(first.at_ms, 4), *rest.times_ms), (tokens, *rest.tokens), "marked" if told else "unseen"
    )


def _shared_out(arrivals: Sequence[Arrival], count: int) -> Steps:
    """By the length of their texts, and one at least for each while there are enough."""
    least = 1 if count >= len(arrivals) else 0
    token_bytes = sum(each.text_bytes for each in arrivals) / max(count, 1)
    weights = [max(each.text_bytes - least * token_bytes, 0) for each in arrivals]
    weights = weights if any(weights) else [1.0] * len(arrivals)
    running = list(itertools.accumulate(weights, initial=0.0))
    spare = count - least * len(arrivals)
    given = [round(spare * weight / (running[-1] or 1)) for weight in running]
    shares = [least + after - before for before, after in itertools.pairwise(given)]
    return _steps([(each.at_ms, share) for each, share in zip(arrivals, shares, strict=True)])


def _steps(pairs: list[tuple[float, int]]) -> Steps:
    pairs = sorted(pairs, key=lambda pair: pair[0])
    return Steps(tuple(round(at_ms, 4) for at_ms, _ in pairs), tuple(tokens for _, tokens in pairs))
