"""Find a server's API key in the environment, and keep secrets out of all that is stored or shown."""

import base64
import json
import os
import re
import urllib.request
from urllib.parse import quote, unquote

from ovbench.schema.address import Address
from ovbench.schema.errors import InputError

SHARED_KEY_VARIABLE = "OVBENCH_API_KEY"
HIDDEN = "***"
_OPENAI = "https://api.openai.com"
# Any login in a URL is hidden, since aiohttp's errors escape a proxy's address in a way of their own.
_LOGIN_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_SHORT_SECRET_LENGTH = 7
# A model may write such a key by chance: a short one, or a plain word.
_ORDINARY_TEXT = re.compile(rf".{{1,{_SHORT_SECRET_LENGTH}}}|[A-Za-z]{{1,16}}")


def server_key_variable(address: Address) -> str:
    """Name the environment variable that holds a key for this server alone."""
    # A hyphen is doubled, so that a-b.org and a.b.org do not share a name.
    authority = address.authority.replace("-", "__")
    suffix = re.sub(r"\W", "_", authority).upper()
    return f"{SHARED_KEY_VARIABLE}_{suffix}"


def key_variable(address: Address) -> str | None:
    """Name the most specific variable that is set for this server, even if it is empty, or return None."""
    names = [server_key_variable(address)]
    if address.origin == _OPENAI:
        names.append("OPENAI_API_KEY")
    names.append(SHARED_KEY_VARIABLE)
    for name in names:
        if name in os.environ:
            return name
    return None


def api_key(address: Address) -> str | None:
    """Return the key to send to this server, or None if its variable is unset or empty."""
    name = key_variable(address)
    if name is None:
        return None
    key = os.environ[name].strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{name} holds characters that no API key has.", "Set it to the key alone.")
    return key or None


class Credentials:
    """Hides an API key, and the logins of any proxies, in text that came from a server or a library."""

    def __init__(self, key: str | None) -> None:
        secrets = _proxy_logins()
        if key:
            secrets.add(key)
        spellings: set[str] = set()
        for secret in secrets:
            spellings |= _spellings(secret)
        # The longest goes first, since it may contain a shorter one.
        longest_first = sorted(spellings, key=len, reverse=True)
        self._error_patterns = [_pattern(spelling) for spelling in longest_first]

        # In a model's text, a key that could be ordinary text is hidden only after "Bearer ".
        self._is_ordinary_text = bool(key and _ORDINARY_TEXT.fullmatch(key))
        self._key_in_text = f"Bearer {key}" if self._is_ordinary_text else key

    def hide_in_error(self, message: str) -> str:
        """Hide every secret in an error's message, in any of the ways in which it may be escaped there."""
        message = _LOGIN_IN_ADDRESS.sub(HIDDEN, message)
        for pattern in self._error_patterns:
            message = pattern.sub(HIDDEN, message)
        return message

    def hide_in_text(self, text: str) -> str:
        """Hide the key in a model's output or name."""
        if not self._key_in_text:
            return text
        if self._is_ordinary_text:
            return re.sub(re.escape(self._key_in_text) + r"(?!\w)", f"Bearer {HIDDEN}", text)
        return text.replace(self._key_in_text, HIDDEN)

    def safe_length(self, unfinished: str) -> int:
        """Return how much of a streamed text can be shown already: all but an end that may become the key."""
        if not self._key_in_text:
            return len(unfinished)
        earliest = max(0, len(unfinished) - len(self._key_in_text))
        for start in range(earliest, len(unfinished)):
            if self._key_in_text.startswith(unfinished[start:]):
                return start
        return len(unfinished)


def _proxy_logins() -> set[str]:
    """Collect the user names and passwords of the environment's proxies, also as a header encodes them.

    The addresses are not parsed, since one that cannot be parsed is the likeliest to be quoted.
    """
    secrets = set()
    for address in urllib.request.getproxies().values():
        without_scheme = address.split("://", 1)[-1]
        login, _, _ = without_scheme.rpartition("@")
        if not login:
            continue
        for part in login.split(":", 1):
            if part:
                secrets |= {part, unquote(part)}
        secrets.add(base64.b64encode(unquote(login).encode()).decode())
    return secrets


def _spellings(secret: str) -> set[str]:
    """Return a secret as it is, and as JSON and URLs escape it."""
    in_json = json.dumps(secret)[1:-1]
    return {secret, in_json, in_json.replace("/", "\\/"), quote(secret, safe="")}


def _pattern(secret: str) -> re.Pattern[str]:
    """Make a pattern that finds a secret. A short one does not count inside a longer word."""
    escaped = re.escape(secret)
    if len(secret) <= _SHORT_SECRET_LENGTH:
        return re.compile(rf"(?<![A-Za-z]){escaped}(?![A-Za-z])")
    return re.compile(escaped)
