"""Keep credentials and the user's home directory out of results, since results get shared."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from ovbench.schema.options import OPTIONS
from ovbench.schema.text import mark_model_texts

# EOS_TOKEN is a model's end-of-sequence token, and no secret.
_SECRET_NAME = re.compile(
    r"(?:^|[_-])(?:(?<!EOS_)token|secret|passw(?:or)?d|credentials?|(?:api|access)[_-]?key)$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"://[^/\s]+@")
_TEXT_OPTIONS = {key for key, option in OPTIONS.items() if option.is_text}
# These JSON keys hold what is sent to a model and what comes back, which has to stay exactly as it is.
_TEXT_KEYS = {*_TEXT_OPTIONS, "workloads", "outputs", "answer", "result"}


def is_credential(name: str, value: object) -> bool:
    """Tell whether an OpenVINO property or an environment variable seems to hold a secret."""
    if _SECRET_NAME.search(name):
        return True
    return _URL_LOGIN.search(str(value)) is not None


def without_home(data: Any, key: str = "") -> Any:
    """Return a copy of JSON data with ~ in place of the home directory in paths and messages.

    `key` is the key under which `data` stands in its parent.
    """
    if key in _TEXT_KEYS:
        return data
    if isinstance(data, dict):
        return {name: without_home(item, name) for name, item in data.items()}
    if isinstance(data, list):
        if key == "command":
            return _command_without_home(data)
        return [without_home(item) for item in data]
    if isinstance(data, str):
        home = os.path.expanduser("~")  # noqa: PTH111
        return _home_pattern(home).sub("~", data)
    return data


def _command_without_home(words: Sequence[str]) -> list[str]:
    """Replace the home directory in a command line, except in the words that are text for the model."""
    cleaned = []
    for word, is_text in zip(words, mark_model_texts(words), strict=True):
        if is_text:
            cleaned.append(word)
        else:
            cleaned.append(without_home(word))
    return cleaned


@functools.cache
def _home_pattern(home: str) -> re.Pattern[str]:
    """Build a pattern that finds the home directory, but not as part of a longer name.

    It finds the path with its links resolved too, and a Windows path with slashes or doubled backslashes.
    """
    spellings = set()
    for path in (home, os.path.realpath(home)):
        if not os.path.basename(path):  # noqa: PTH119 - a home that is the root would match every path
            continue
        spellings.add(path)
        spellings.add(path.replace("\\", "/"))
        spellings.add(path.replace("\\", "\\\\"))
    longest_first = sorted(spellings, key=len, reverse=True)
    # With no spelling, the pattern finds only ~, so that replacing it changes nothing.
    alternatives = "|".join(map(re.escape, longest_first)) or "~"
    return re.compile(rf"(?<![\w.~-])(?:{alternatives})(?![\w-])")
