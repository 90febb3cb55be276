"""Prompts by way of GenAI's tokenizer."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ovbench.pipelines.text.prompting import Prompting
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Formatting, Message, Workload
from ovbench.schema.errors import InputError, gist

# No tokenizer's limit is lower.
_ALWAYS_WHOLE = 256
# A limit may leave room for special tokens, or count them.
_MOST_SPECIAL = 4
# A character is at most four bytes, and a byte at most one token.
_MOST_TOKENS_A_CHARACTER = 4


class Prompter(Prompting):
    def __init__(self, tokenizer: Any, bos_id: int | None = None) -> None:
        """`bos_id` goes before a raw text, for a tokenizer that should put it there and does not."""
        self.tokenizer = tokenizer
        self._bos_id = bos_id
        self._whole_text = WholeText(self._encode)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        ids = self._encode(text, add_special_tokens)
        if self._whole_text.is_cut(ids):
            ids = self._whole_text.in_pieces(text)
            if add_special_tokens:
                plain, dressed = self._encode("a"), self._encode("a", True)
                start = dressed.index(plain[0])
                ids = [*dressed[:start], *ids, *dressed[start + len(plain) :]]
        if add_special_tokens and self._bos_id is not None and ids[:1] != [self._bos_id]:
            ids.insert(0, self._bos_id)
        return ids

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        probed_s = self._whole_text.probing_s
        prepared = super().prepare(workload, messages)
        # Finding the tokenizer's limit is our work, and no part of its time.
        probing_ms = 1000 * (self._whole_text.probing_s - probed_s)
        return prepared.model_copy(
            update={"tokenize_ms": prepared.tokenize_ms and prepared.tokenize_ms - probing_ms}
        )

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        ids: list[int] = (
            self.tokenizer.encode(text, add_special_tokens=add_special_tokens).input_ids.data[0].tolist()
        )
        return ids

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=not special_tokens)) if ids else ""

    def has_template(self, formatting: Formatting) -> bool:
        return not formatting.raw and bool(formatting.chat_template or self.tokenizer.chat_template)

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        if not self.has_template(formatting):
            return "\n".join(message.content for message in messages)
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    [message.model_dump() for message in messages],
                    add_generation_prompt=reply,
                    chat_template=formatting.chat_template or "",
                    extra_context=formatting.variables or None,
                )
            )
        except (RuntimeError, ValueError) as error:
            has_system = messages[0].role == "system"
            raise InputError(
                f"the chat template failed: {gist(error)}",
                ("Some templates take no system prompt; try without it. " if has_system else "")
                + "--chat-template FILE gives another template, and --raw uses none.",
            ) from None


class WholeText:
    """All token ids of a text, from a tokenizer that may drop some without a word.

    GenAI's GGUF tokenizer keeps only the last 8,192, and older releases cut an IR's at its model_max_length.
    """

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
