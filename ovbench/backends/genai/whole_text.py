"""All token ids of a text, from a tokenizer that may drop some without a word.

GenAI's GGUF tokenizer keeps only the last 8,192, and older releases cut an IR's at its model_max_length.
"""

import time
from collections.abc import Callable

from ovbench.schema.errors import InputError

# No tokenizer's limit is lower.
_ALWAYS_WHOLE = 256
# A limit may leave room for special tokens, or count them.
_MOST_SPECIAL = 4
# A character is at most four bytes, and a byte at most one token.
_MOST_TOKENS_A_CHARACTER = 4


class WholeText:
    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._reaches = _ALWAYS_WHOLE
        """The most ids that the tokenizer is known to return."""
        self._limited = False
        self.probing_s = 0.0

    def is_cut(self, ids: list[int]) -> bool:
        """Whether these ids are as many as the tokenizer ever returns. A longer text tells."""
        if len(ids) + _MOST_SPECIAL >= self._reaches and not self._limited:
            started, wanted = time.perf_counter(), len(ids) + _ALWAYS_WHOLE
            self._reaches = len(self._encode("a " * wanted))
            self._limited = self._reaches < wanted
            self.probing_s += time.perf_counter() - started
        return self._limited and len(ids) + _MOST_SPECIAL >= self._reaches

    def in_pieces(self, text: str) -> list[int]:
        size = self._reaches // _MOST_TOKENS_A_CHARACTER - 1
        ids: list[int] = []
        start = 0
        while len(text) - start > size:
            length, head = self._head(text[start : start + size])
            ids += head
            start += length
        return ids + self._encode(text[start:])

    def _head(self, window: str) -> tuple[int, list[int]]:
        """Up to a place, well before the end, at which cutting the text is seen to change no token."""
        whole = self._encode(window)
        for cut in range(len(window) * 7 // 8, len(window) // 2, -1):
            rest = self._encode(window[cut:])
            if (
                whole[len(whole) - len(rest) :] == rest
                and (head := self._encode(window[:cut])) + rest == whole
            ):
                return cut, head
        raise InputError(
            f"this model's tokenizer keeps only {self._reaches:,} tokens of a text, and this text cannot be "
            "split without changing its tokens.",
            "Use a shorter text, or export the model again with `ovbench export`.",
        )
