"""A prompt of a given length for a server that lends no tokenizer: its usage counts tell when it is right."""

from collections.abc import Callable

_CHARACTERS_PER_TOKEN = 4
_MOST_TRIES = 24


def filler(text: str, characters: int) -> str:
    text += "\n\n"
    return (text * (characters // len(text) + 1))[:characters]


def characters_for(wanted: int, tokens_with: Callable[[int], int], least: int) -> int:
    """The length that gives `wanted` tokens, or the nearest count found. One character gives `least`."""
    seen = {1: least}
    low, high = 1, None
    for _ in range(_MOST_TRIES):
        if wanted in seen.values() or (high and high - low < 2):
            break
        if high:
            guess = low + round((high - low) * (wanted - seen[low]) / (seen[high] - seen[low]))
            guess = min(max(guess, low + 1), high - 1)
        else:
            rate = (low - 1) / (seen[low] - least) if seen[low] > least else _CHARACTERS_PER_TOKEN
            # A server that cuts long prompts never gets there, and must not be sent ever longer ones.
            guess = low + max(1, round((wanted - seen[low]) * min(rate, 2 * _CHARACTERS_PER_TOKEN)))
        seen[guess] = tokens_with(guess)
        low, high = (guess, high) if seen[guess] < wanted else (low, guess)
    return min(seen, key=lambda length: abs(seen[length] - wanted))
