"""Hide secrets in a text. start.py uses this too, so it imports only the standard library."""

import re
from collections.abc import Iterable


def masked(text: str, secrets: Iterable[str]) -> str:
    """Put *** in place of each secret."""
    longest_first = sorted(set(secrets) - {""}, key=len, reverse=True)
    if not longest_first:
        return text
    any_secret = "|".join(map(re.escape, longest_first))
    # Only whole words are replaced, so that a short user name does not garble the words that contain it.
    return re.sub(rf"(?<![A-Za-z0-9])(?:{any_secret})(?![A-Za-z0-9])", "***", text)


def login_in(address: str) -> str:
    """Return what stands between an address's scheme and its host, even if the address is malformed."""
    before_host, _, _ = address.rpartition("@")
    return before_host.split("://", 1)[-1]


def login_pieces(login: str) -> list[str]:
    """Split a login as a parser might, whose error can quote one piece as the port that it took it for."""
    return re.split("[:/?#@]", login)
