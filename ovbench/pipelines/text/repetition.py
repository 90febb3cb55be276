"""How much a sequence of tokens repeats itself. Works on ids, so on any language, in linear time."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

Tokens = Sequence[Hashable]
# A few equal tokens are ordinary text ("1,000,000"), and so is a short phrase said twice.
MIN_LOOP_TOKENS = 8
MIN_CYCLES = 3
LONG_PERIOD = 16
MIN_CYCLES_OF_A_LONG_PERIOD = 2


@dataclass(frozen=True)
class Loop:
    start: int
    """Tokens before the first cycle."""
    period: int


def distinct_share(tokens: Tokens, n: int) -> float | None:
    """Distinct n-grams over all n-grams."""
    count = len(tokens) - n + 1
    return len(set(_ngrams(tokens, n))) / count if count > 0 else None


def repeated_share(tokens: Tokens, n: int = 4) -> float | None:
    distinct = distinct_share(tokens, n)
    return None if distinct is None else 1 - distinct


def repeat_flags(tokens: Tokens, n: int = 4) -> list[bool]:
    """For each token, whether it completes an n-gram that stood earlier."""
    seen: set[tuple[Hashable, ...]] = set()
    flags = [False] * min(n - 1, len(tokens))
    for ngram in _ngrams(tokens, n):
        flags.append(ngram in seen)
        seen.add(ngram)
    return flags


def longest_run(tokens: Tokens) -> int | None:
    """The most times that one token stands in a row."""
    return max((len(list(run)) for _, run in groupby(tokens)), default=None)


def find_loop(tokens: Tokens) -> Loop | None:
    """The longest stretch that repeats one cycle up to the very end, with its shortest period."""
    best, best_length = None, MIN_LOOP_TOKENS - 1
    for length, period in enumerate(_prefix_periods(tokens[::-1]), start=1):
        cycles = MIN_CYCLES_OF_A_LONG_PERIOD if period >= LONG_PERIOD else MIN_CYCLES
        if length > best_length and length >= cycles * period:
            best, best_length = Loop(len(tokens) - length, period), length
    return best


def loop_in_text(text: str) -> Loop | None:
    """Where a loop that the tokens showed lies in their text: the longest end that holds a cycle twice."""
    # Output can be cut off inside a character.
    text = text.rstrip("\ufffd")
    twice = [
        (length, period)
        for length, period in enumerate(_prefix_periods(text[::-1]), 1)
        if length >= 2 * period
    ]
    return Loop(len(text) - twice[-1][0], twice[-1][1]) if twice else None


def _ngrams(tokens: Tokens, n: int) -> Iterator[tuple[Hashable, ...]]:
    return zip(*(tokens[offset:] for offset in range(n)), strict=False)


def _prefix_periods(tokens: Tokens) -> list[int]:
    """The shortest period of every prefix, from the Knuth-Morris-Pratt failure function."""
    borders = [0] * len(tokens)
    border = 0
    for index in range(1, len(tokens)):
        while border and tokens[index] != tokens[border]:
            border = borders[border - 1]
        if tokens[index] == tokens[border]:
            border += 1
        borders[index] = border
    return [length - border for length, border in enumerate(borders, start=1)]
