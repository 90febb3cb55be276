"""Results get shared, so no token, password or home directory may be in one."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from ovbench.host.api_keys import ANY_SERVER

HIDDEN = "***"
_SECRET_NAME = r"(?:[\w-]*[_-])?(?:token|secret|password|passwd|credentials?|api[_-]?key|access[_-]?key)"
_IS_SECRET_NAME = re.compile(rf"{_SECRET_NAME}|{ANY_SERVER}_\w+", re.IGNORECASE).fullmatch
# These are settings of ours, and their values are needed to repeat a run.
_NOT_SECRET = re.compile(r"-*(?:stop|bos|eos|pad|unk|end)[_-]token", re.IGNORECASE).fullmatch
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]{1,80})=([^\s&]+)")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_SHORTEST_SECRET = 8
_PROSE_KEYS = {"prompt", "filler", "system", "chat_template", "outputs", "evidence"}


class Scrubber:
    def __init__(self) -> None:
        self._secrets = [
            value for name, value in os.environ.items() if _is_secret(name) and len(value) >= _SHORTEST_SECRET
        ]
        homes = set()
        with contextlib.suppress(RuntimeError):
            for home in (Path.home(), Path.home().resolve()):
                if home != home.parent:
                    homes |= {str(home), home.as_posix(), str(home).replace("\\", "\\\\")}
        either = "|".join(map(re.escape, sorted(homes, key=len, reverse=True)))
        self._home = re.compile(rf"(?<![\w.~-])(?:{either})(?![\w-])") if homes else None

    def text(self, text: str, *, prose: bool = False) -> str:
        """In `prose`, what merely looks like a password is left, since a prompt may be about code."""
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        text = _HUB_TOKEN.sub(HIDDEN, text)
        if not prose:
            text = _ASSIGNMENT.sub(_hide_secret_value, _URL_LOGIN.sub(HIDDEN, text))
        return self._home.sub("~", text) if self._home else text

    def data(self, value: Any, key: str = "", *, prose: bool = False) -> Any:
        """The same JSON structure with every string scrubbed."""
        prose = prose or key in _PROSE_KEYS
        if isinstance(value, dict):
            return {name: self.data(item, name, prose=prose) for name, item in value.items()}
        if isinstance(value, list):
            return [self.data(item, key, prose=prose) for item in value]
        if not isinstance(value, str):
            return value
        return HIDDEN if _is_secret(key) and not prose else self.text(value, prose=prose)


def _hide_secret_value(assignment: re.Match[str]) -> str:
    return f"{assignment[1]}={HIDDEN}" if _is_secret(assignment[1]) else assignment[0]


def _is_secret(name: str) -> bool:
    return bool(_IS_SECRET_NAME(name)) and not _NOT_SECRET(name)
