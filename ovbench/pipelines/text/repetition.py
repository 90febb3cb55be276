"""Measure how much a sequence of tokens repeats itself, in linear time. On ids, it suits any language."""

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
    """A cycle that repeats up to the end of a sequence."""

    start: int
    """The number of tokens before the first cycle."""
    period: int
    """The number of tokens in one cycle."""


def distinct_share(tokens: Tokens, n: int) -> float | None:
    """Return the distinct n-grams as a share of all n-grams, or None for fewer than `n` tokens."""
    count = len(tokens) - n + 1
    return len(set(_ngrams(tokens, n))) / count if count > 0 else None


def repeated_share(tokens: Tokens, n: int = 4) -> float | None:
    """Return the share of n-grams that came before, or None for fewer than `n` tokens."""
    distinct = distinct_share(tokens, n)
    return None if distinct is None else 1 - distinct


def repeat_flags(tokens: Tokens, n: int = 4) -> list[bool]:
    """Tell for each token whether it completes an n-gram that stood earlier."""
    seen: set[tuple[Hashable, ...]] = set()
    flags = [False] * min(n - 1, len(tokens))
    for ngram in _ngrams(tokens, n):
        flags.append(ngram in seen)
        seen.add(ngram)
    return flags


def longest_run(tokens: Tokens) -> int | None:
    """Return the most times that one token stands in a row, or None without tokens."""
    return max((len(list(run)) for _, run in groupby(tokens)), default=None)


def find_loop(tokens: Tokens) -> Loop | None:
    """Find the longest stretch that repeats one cycle up to the very end, with its shortest period.

    Return None if no stretch has enough tokens and cycles to count as a loop.
    """
    best = None
    best_length = MIN_LOOP_TOKENS - 1
    for length, period in enumerate(_prefix_periods(tokens[::-1]), start=1):
        cycles = MIN_CYCLES_OF_A_LONG_PERIOD if period >= LONG_PERIOD else MIN_CYCLES
        if length > best_length and length >= cycles * period:
            best = Loop(len(tokens) - length, period)
            best_length = length
    return best


def loop_in_text(text: str) -> Loop | None:
    """Locate in the text a loop that its tokens showed: the longest ending that holds a cycle twice.

    The Loop counts characters.
    """
    # Output can be cut off inside a character.
    text = text.rstrip("\ufffd")
    periods = _prefix_periods(text[::-1])
    for length in range(len(text), 0, -1):
        period = periods[length - 1]
        if length >= 2 * period:
            return Loop(len(text) - length, period)
    return None


def _ngrams(tokens: Tokens, n: int) -> Iterator[tuple[Hashable, ...]]:
    return zip(*(tokens[offset:] for offset in range(n)), strict=False)


def _prefix_periods(tokens: Tokens) -> list[int]:
    """Return the shortest period of every prefix, from the Knuth-Morris-Pratt failure function."""
    borders = [0] * len(tokens)
    border = 0
    for index in range(1, len(tokens)):
        while border and tokens[index] != tokens[border]:
            border = borders[border - 1]
        if tokens[index] == tokens[border]:
            border += 1
        borders[index] = border
    return [length - border for length, border in enumerate(borders, start=1)]
