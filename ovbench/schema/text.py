"""Keeping foreign text harmless and short where it is shown."""

import codecs
import itertools
import json
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

from ovbench.schema.errors import InputError
from ovbench.schema.options import OPTIONS

# C0 and C1 controls but tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_TEXT_OPTIONS = [flag for option in OPTIONS.values() if option.is_text for flag in option.flags]
_TEXT_OPTIONS_WITH_VALUE = tuple(f"{option}=" for option in _TEXT_OPTIONS)
_BARE_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def printable(text: str) -> str:
    """The text with every character that a terminal would obey spelled out, as in \\x1b."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def require_whole_characters(parsed_json: object) -> None:
    """Raises ValueError. JSON can spell half of a surrogate pair, which no file can be written with."""
    json.dumps(parsed_json, ensure_ascii=False).encode()


def as_cell_text(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{text}" if _FORMULA.match(text) else text


def excerpt(text: str, length: int = 60) -> str:
    """The start of a text, on one line."""
    line = printable(text).replace("\n", "\\n").replace("\t", " ")
    return line if len(line) <= length else line[: length - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def listed(names: Iterable[str], most: int = 4, separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    every = list(names)
    return separator.join(every[:most]) + (f" and {len(every) - most:,} more" if len(every) > most else "")


def are_texts(words: Sequence[str]) -> list[bool]:
    """Which words of a command are text for a model, however much they look like a path."""
    return [
        before in _TEXT_OPTIONS or word.startswith(_TEXT_OPTIONS_WITH_VALUE)
        for before, word in itertools.pairwise(["", *words])
    ]


def shell_line(words: Iterable[str]) -> str:
    """A command to paste. A stored home directory is ~, which only works outside quotes."""
    every = list(words)
    if sys.platform == "win32":
        return " ".join(map(_quoted_for_windows, every))
    return " ".join(
        "~/" + shlex.quote(word[2:]) if word.startswith("~/") and not is_text else shlex.quote(word)
        for word, is_text in zip(every, are_texts(every), strict=True)
    )


def _quoted_for_windows(word: str) -> str:
    """cmd knows no single quotes. Backslashes are doubled only before a double quote."""
    if _BARE_ON_WINDOWS.fullmatch(word):
        return word
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', '""') + '"'


def codec_name(encoding: str) -> str:
    """Python's own name for what a user typed after --encoding."""
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(
            f'there is no encoding "{excerpt(encoding)}".',
            "Give --encoding a name that Python knows, such as cp1250, latin-1, big5 or euc-kr.",
        ) from None
    return codecs.lookup(encoding).name
