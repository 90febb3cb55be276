"""Wrap and shorten the texts in charts. The width of a text is counted in the columns of its characters."""

import os
import textwrap
import unicodedata
from collections.abc import Sequence

from ovbench.schema.text import printable

_COMMON_CHARACTERS_KEPT = 8


def wrap_label(text: str, width: int = 28, lines: int = 2) -> str:
    """Wrap a text to at most so many lines.

    A text that is still too long loses its middle, since names tend to differ at their start or end.
    """
    one_line = " ".join(printable(text).split())
    # A NUL after each wide character makes the wrapping count its two columns.
    padded = "".join(char.ljust(display_width(char), "\0") for char in one_line)
    wrapped = textwrap.wrap(padded, width)
    if len(wrapped) > lines:
        room = width * lines
        if len(padded) > room:
            half = (room - 1) // 2
            padded = f"{padded[:half]}…{padded[-half:]}"
        # Fill every line, even if that breaks words.
        wrapped = [padded[start : start + width] for start in range(0, len(padded), width)]
    return "\n".join(wrapped).replace("\0", "")


def wrap_labels(texts: Sequence[str], width: int = 28, lines: int = 2) -> list[str]:
    """Wrap each text like `wrap_label`, so that different texts still look different.

    Where shortening would make two alike, all lose most of their common start, or else get a number.
    """
    distinct = list(dict.fromkeys(texts))
    common_length = len(os.path.commonprefix(distinct))  # noqa: RUF071
    kept_from = max(0, common_length - _COMMON_CHARACTERS_KEPT)
    without_common_start = [f"…{text[kept_from:]}" for text in distinct]
    numbered = [f"{number}: {text}" for number, text in enumerate(distinct, start=1)]
    for attempt in (distinct, without_common_start, numbered):
        wrapped = [wrap_label(text, width, lines) for text in attempt]
        if len(set(wrapped)) == len(distinct):
            break
    wrapped_by_text = dict(zip(distinct, wrapped, strict=True))
    return [wrapped_by_text[text] for text in texts]


def display_width(text: str) -> int:
    """Count the columns of a text. A wide character, as in Chinese, takes two."""
    wide = [char for char in text if unicodedata.east_asian_width(char) in "WF"]
    return len(text) + len(wide)
