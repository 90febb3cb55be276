"""Prompts by way of GenAI's tokenizer."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ovbench.models.config import read_json_object
from ovbench.pipelines.text.prompting import Prompting, abridged
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Formatting, Message, Workload
from ovbench.schema.errors import InputError, UnavailableError

# No tokenizer's limit is lower.
_ALWAYS_WHOLE = 256
# A limit may leave room for special tokens, or count them.
_MOST_SPECIAL = 4
# A character is at most four bytes, and a byte at most one token.
_MOST_TOKENS_A_CHARACTER = 4
_MOST_ATTEMPTS = 16


class Prompter(Prompting):
    def __init__(self, tokenizer: Any, bos_id: int | None = None, folder: Path | None = None) -> None:
        """`bos_id` goes before a raw text, for a tokenizer that should put it there and does not."""
        self.tokenizer = tokenizer
        # GenAI swaps some templates for simpler ones that its engine can run.
        self.template: str = tokenizer.get_original_chat_template() or tokenizer.chat_template
        own = {f"{name}_token": getattr(tokenizer, f"get_{name}_token")() for name in ("bos", "eos", "pad")}
        self.named_tokens = {key: text for key, text in (own | _named_tokens(folder)).items() if text}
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
        changes: dict[str, object] = {
            "tokenize_ms": prepared.tokenize_ms and prepared.tokenize_ms - probing_ms
        }
        if prepared.templated and "strftime_now" in (workload.formatting.chat_template or self.template):
            from ovbench.pipelines.text.chat_template import TODAY

            changes["template_date"] = f"{TODAY:%Y-%m-%d}"
        return prepared.model_copy(update=changes)

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens).input_ids.data[0].tolist()
        return list(ids if add_special_tokens else ids[self._always_added :])

    @functools.cached_property
    def _always_added(self) -> int:
        """ChatGLM3's converted tokenizer puts [gMASK] and sop first even when told not to."""
        nothing, word = (
            self.tokenizer.encode(text, add_special_tokens=False).input_ids.data for text in ("", "The")
        )
        return int(nothing.size) if word[0, : nothing.size].tolist() == nothing.ravel().tolist() else 0

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=not special_tokens)) if ids else ""

    def has_template(self, formatting: Formatting) -> bool:
        return not formatting.raw and bool(formatting.chat_template or self.template)

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        if not self.has_template(formatting):
            return "\n".join(message.content for message in messages)
        # Only now: a worker in another environment may lack Jinja, and gets its prompts from one of ours.
        from ovbench.pipelines.text.chat_template import render

        source = formatting.chat_template or self.template
        return render(source, messages, {**self.named_tokens, **formatting.variables}, reply=reply)


class TextPrompter(Prompter):
    """For a pipeline that tokenizes by itself. It gets a text of which it makes exactly our ids."""

    def share(self, tokenizer: Any) -> None:
        """Use the pipeline's own. It leaves out special tokens only with a template, here a bare one."""
        self.tokenizer = tokenizer
        tokenizer.set_chat_template("{{ messages[0]['content'] }}")

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        prepared = super().prepare(workload, messages)
        if not (workload.input_tokens or workload.depth or workload.max_input_tokens):
            return prepared.model_copy(update={"text": self.render(workload.formatting, messages)})
        wanted, key = len(prepared.token_ids), "depth" if workload.depth else "input_tokens"
        # Where filler was joined or cut, its text can read as a token more or less.
        for attempt in range(1, _MOST_ATTEMPTS):
            text = self.decode(prepared.token_ids, special_tokens=True)
            ids = self.encode(text)
            if len(ids) == wanted or not getattr(workload, key):
                own = {"token_ids": tuple(ids), "text": text, "made_up": prepared.made_up and abridged(text)}
                return prepared.model_copy(update=own)
            workload = workload.model_copy(update={key: max(1, getattr(workload, key) + wanted - len(ids))})
            # Two line breaks are one token only at the end, so a cut between them needs other filler.
            if attempt % 3 == 0 and workload.filler:
                workload = workload.model_copy(update={"filler": workload.filler.partition(" ")[2]})
            elif attempt % 3 == 0:
                messages = [
                    *messages[:-1],
                    Message(role="user", content=_a_word_shorter(messages[-1].content)),
                ]
            prepared = super().prepare(workload, messages)
        raise InputError(
            f"VLMPipeline takes only text, and none was found that gives this model {wanted:,} tokens.",
            "Ask for one more or less.",
        )

    def as_text(self, prepared: TurnInput) -> tuple[str, bool]:
        """With the value for apply_chat_template."""
        text = prepared.text or self.decode(prepared.token_ids, special_tokens=True)
        for add in (False, True):
            if tuple(self.encode(text, add_special_tokens=add)) == prepared.token_ids:
                return text, not add
        raise UnavailableError("VLMPipeline takes only text, and no text gives these token ids.")


def _a_word_shorter(text: str) -> str:
    """Its start stays, by which a made-up prompt is known."""
    words = text.split(" ")
    return " ".join(words[:10] + words[11:])


def _named_tokens(folder: Path | None) -> dict[str, str | None]:
    """Those that transformers gives a template, such as unk_token or image_token."""
    stated: dict[str, Any] = {}
    for name in ("tokenizer_config.json", "special_tokens_map.json") if folder else ():
        with contextlib.suppress(OSError, ValueError):
            stated |= read_json_object(Path(str(folder), name))
    for group in (stated.get("extra_special_tokens"), stated.get("model_specific_special_tokens")):
        stated |= group if isinstance(group, dict) else {}
    texts = {key: one.get("content") if isinstance(one, dict) else one for key, one in stated.items()}
    return {key: one for key, one in texts.items() if key.endswith("_token") and isinstance(one, str | None)}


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
