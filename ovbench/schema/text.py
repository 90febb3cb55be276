"""Small helpers for text that is shown to the user.

They keep foreign text, such as a model's output, harmless and short. They also put numbers and lists into
words, and quote commands for a shell.
"""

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

# The options whose value is sent to the model, such as --prompt.
_TEXT_OPTIONS = [option for option in OPTIONS.values() if option.is_text]
_TEXT_FLAGS = list(itertools.chain.from_iterable(option.flags for option in _TEXT_OPTIONS))
_TEXT_FLAGS_WITH_VALUE = tuple(f"{flag}=" for flag in _TEXT_FLAGS)
_BARE_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")
_BACKSLASHES_BEFORE_QUOTE = re.compile(r'(\\+)(?="|\Z)')
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def printable(text: str) -> str:
    """Spell out every character that a terminal would obey, as in \\x1b."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)


def require_whole_characters(parsed_json: object) -> None:
    """Raise ValueError if a string holds half of a surrogate pair. JSON can spell that, but UTF-8 cannot."""
    json.dumps(parsed_json, ensure_ascii=False).encode()


def as_cell_text(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def excerpt(text: str, length: int = 60) -> str:
    """Return the start of a text, printable, on one line, and at most `length` characters long."""
    line = printable(text).replace("\n", "\\n").replace("\t", " ")
    if len(line) <= length:
        return line
    return line[: length - len("...")] + "..."


def counted(count: int, noun: str) -> str:
    """Put a number before a noun in the singular or the plural, as in "1 trial" and "1,200 processes"."""
    if count == 1:
        return f"{count:,} {noun}"
    ending = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def listed(names: Iterable[str], most: int = 4, separator: str = ", ") -> str:
    """List the first `most` names and say how many more there are, as in "a, b, c, d and 3 more"."""
    all_names = list(names)
    text = separator.join(all_names[:most])
    if len(all_names) > most:
        text += f" and {len(all_names) - most:,} more"
    return text


def mark_model_texts(words: Sequence[str]) -> list[bool]:
    """Tell for each word of a command whether it is text for a model, however much it looks like a path.

    That is the value of an option such as --prompt, either after it or joined to it by =.
    """
    # The empty string stands before the first word.
    return [
        previous in _TEXT_FLAGS or word.startswith(_TEXT_FLAGS_WITH_VALUE)
        for previous, word in itertools.pairwise(["", *words])
    ]


def shell_line(words: Iterable[str]) -> str:
    """Quote and join the words of a command, so that it can be pasted into this platform's shell."""
    all_words = list(words)
    if sys.platform == "win32":
        return " ".join(_quoted_for_windows(word) for word in all_words)
    quoted = []
    for word, is_text in zip(all_words, mark_model_texts(all_words), strict=True):
        if word.startswith("~/") and not is_text:
            # A home directory is stored as ~, which only works outside quotes.
            quoted.append("~/" + shlex.quote(word.removeprefix("~/")))
        else:
            quoted.append(shlex.quote(word))
    return " ".join(quoted)


def _quoted_for_windows(word: str) -> str:
    """Put a word in double quotes if it needs them, since cmd knows no single quotes."""
    if _BARE_ON_WINDOWS.fullmatch(word):
        return word
    # Backslashes are doubled only before a double quote, which includes the closing one.
    escaped = _BACKSLASHES_BEFORE_QUOTE.sub(r"\1\1", word)
    escaped = escaped.replace('"', '""')
    return f'"{escaped}"'


def codec_name(encoding: str) -> str:
    """Return Python's own name for what a user typed after --encoding, or raise an InputError."""
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(
            f'there is no encoding "{excerpt(encoding)}".',
            "Give --encoding a name that Python knows, such as cp1250, latin-1, big5 or euc-kr.",
        ) from None
    return codecs.lookup(encoding).name
