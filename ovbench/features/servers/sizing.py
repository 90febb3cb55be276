"""Find a text with a given number of tokens, where only a request to the server can count them."""

from collections.abc import Callable

_CHARACTERS_PER_TOKEN = 4
_MOST_TRIES = 24


def filler_text(text: str, characters: int) -> str:
    """Repeat or cut a text to this many characters, with an empty line between its copies."""
    paragraph = text + "\n\n"
    copies = characters // len(paragraph) + 1
    return (paragraph * copies)[:characters]


def characters_for(wanted: int, tokens_with: Callable[[int], int], least: int) -> int:
    """Search for the number of characters that gives `wanted` tokens, and return the nearest that was tried.

    `tokens_with` counts the tokens for a number of characters, and `least` is its count for one. The search
    extrapolates until a text is too long, and then interpolates between the nearest on either side.
    """
    tokens_by_length = {1: least}
    too_short = 1
    too_long = None
    for _ in range(_MOST_TRIES):
        if wanted in tokens_by_length.values():
            break
        short_tokens = tokens_by_length[too_short]
        missing_tokens = wanted - short_tokens
        if too_long is None:
            characters_per_token: float = _CHARACTERS_PER_TOKEN
            if short_tokens > least:
                characters_per_token = (too_short - 1) / (short_tokens - least)
            # A server that cuts long prompts never gets there, and must not be sent ever longer ones.
            characters_per_token = min(characters_per_token, 2 * _CHARACTERS_PER_TOKEN)
            length = too_short + max(1, round(missing_tokens * characters_per_token))
        elif too_long - too_short > 1:
            tokens_between = tokens_by_length[too_long] - short_tokens
            length = too_short + round((too_long - too_short) * missing_tokens / tokens_between)
            length = min(max(length, too_short + 1), too_long - 1)
        else:
            break
        tokens_by_length[length] = tokens_with(length)
        if tokens_by_length[length] < wanted:
            too_short = length
        else:
            too_long = length
    return min(tokens_by_length, key=lambda length: abs(tokens_by_length[length] - wanted))
