"""Results get shared, so neither a credential nor the home directory may be in one."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from ovbench.schema.options import OPTIONS
from ovbench.schema.text import are_texts

_SECRET_NAME = re.compile(
    r"(?:^|[_-])(?:(?<!EOS_)token|secret|passw(?:or)?d|credentials?|(?:api|access)[_-]?key)$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"://[^/\s]+@")
# What is sent to a model, and what comes back.
_TEXT_OPTIONS = {key for key, option in OPTIONS.items() if option.is_text}
_TEXT_KEYS = {*_TEXT_OPTIONS, "workloads", "outputs", "answer", "result"}


def is_credential(name: str, value: object) -> bool:
    """Of an OpenVINO property or an environment variable."""
    return bool(_SECRET_NAME.search(name) or _URL_LOGIN.search(str(value)))


def without_home(data: Any, key: str = "") -> Any:
    """The same JSON, with ~ for the home directory in paths and messages."""
    if key in _TEXT_KEYS:
        return data
    if isinstance(data, dict):
        return {name: without_home(item, name) for name, item in data.items()}
    if isinstance(data, list):
        return _command_without_home(data) if key == "command" else list(map(without_home, data))
    return _home_pattern(os.path.expanduser("~")).sub("~", data) if isinstance(data, str) else data  # noqa: PTH111


def _command_without_home(words: Sequence[str]) -> list[str]:
    return [word if text else without_home(word) for word, text in zip(words, are_texts(words), strict=True)]


@functools.cache
def _home_pattern(home: str) -> re.Pattern[str]:
    spellings = {
        spelling
        for path in (home, os.path.realpath(home))
        if os.path.basename(path)  # noqa: PTH119 - a home that is the root would match every path
        for spelling in (path, path.replace("\\", "/"), path.replace("\\", "\\\\"))
    }
    either = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "~"
    return re.compile(rf"(?<![\w.~-])(?:{either})(?![\w-])")
