"""Prompts by way of GenAI's tokenizer."""

from collections.abc import Sequence
from typing import Any

from ovbench.backends.genai.whole_text import WholeText
from ovbench.backends.library_errors import gist
from ovbench.backends.prompting import Prompting
from ovbench.schema.backend import Prepared
from ovbench.schema.case import Formatting, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.prompt import Message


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

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> Prepared:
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
