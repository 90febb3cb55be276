"""Which variable holds a server's key, and keeping that key out of all that is stored or shown."""

import base64
import json
import os
import re
import urllib.request
from urllib.parse import quote, unquote

from ovbench.schema.address import Address
from ovbench.schema.errors import InputError

ANY_SERVER = "OVBENCH_API_KEY"
_OPENAI = "https://api.openai.com"
HIDDEN = "***"
# aiohttp quotes a proxy's address in a spelling of its own.
_LOGIN_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_SHORT = 7
# A model may write such a key by chance.
_is_ordinary_text = re.compile(rf".{{1,{_SHORT}}}|[A-Za-z]{{1,16}}").fullmatch


def own_variable(address: Address) -> str:
    # A hyphen is doubled, so that a-b.org and a.b.org do not share a name.
    return f"{ANY_SERVER}_" + re.sub(r"\W", "_", address.authority.replace("-", "__")).upper()


def key_variable(address: Address) -> str | None:
    """The first that is set. An empty one stands for no key."""
    names = [own_variable(address), *(["OPENAI_API_KEY"] if address.origin == _OPENAI else []), ANY_SERVER]
    return next((name for name in names if name in os.environ), None)


def api_key(address: Address) -> str | None:
    name = key_variable(address)
    key = os.environ[name].strip() if name else ""
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{name} holds characters that no API key has.", "Set it to the key alone.")
    return key or None


class Credentials:
    def __init__(self, key: str | None) -> None:
        secrets = {key or "", *_proxy_logins()} - {""}
        spelled = sorted({each for secret in secrets for each in _spellings(secret)}, key=len, reverse=True)
        self._in_errors = [re.compile(_pattern(each)) for each in spelled]
        self._lead = "Bearer " if key and _is_ordinary_text(key) else ""
        self._in_text = self._lead + key if key else ""

    def hide_in_error(self, words: str) -> str:
        words = _LOGIN_IN_ADDRESS.sub(HIDDEN, words)
        for pattern in self._in_errors:
            words = pattern.sub(HIDDEN, words)
        return words

    def hide_in_text(self, text: str) -> str:
        """In a model's output or name. A key that is ordinary text counts only as the header has it."""
        if not self._in_text:
            return text
        return re.sub(re.escape(self._in_text) + r"(?!\w)" * bool(self._lead), self._lead + HIDDEN, text)

    def safe_length(self, unfinished: str) -> int:
        """How much of a streamed text can be shown already: all but an end that may become the key."""
        starts = range(max(0, len(unfinished) - len(self._in_text)), len(unfinished))
        return next((at for at in starts if self._in_text.startswith(unfinished[at:])), len(unfinished))


def _proxy_logins() -> set[str]:
    """Not by parsing, since an address that cannot be parsed is the likeliest to be quoted."""
    found = set()
    for address in urllib.request.getproxies().values():
        if login := address.split("://", 1)[-1].rpartition("@")[0]:
            parts = login.split(":", 1)
            found |= {*parts, *map(unquote, parts), base64.b64encode(unquote(login).encode()).decode()}
    return found


def _spellings(secret: str) -> set[str]:
    in_json = json.dumps(secret)[1:-1]
    return {secret, in_json, in_json.replace("/", "\\/"), quote(secret, safe="")}


def _pattern(secret: str) -> str:
    """The letters of a short one inside another word are not it."""
    escaped = re.escape(secret)
    return rf"(?<![A-Za-z]){escaped}(?![A-Za-z])" if len(secret) <= _SHORT else escaped
