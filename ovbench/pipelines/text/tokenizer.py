"""Make prompts with GenAI's tokenizer, and work around its faults.

A "prompter" turns messages into the token ids that are sent. A "made-up" prompt is one that ovbench builds to
a set length, and "filler" is the prose that --depth puts before a prompt. A tokenizer's "limit" is the most
ids that it returns for one text.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ovbench.models.config import TOOL_TEMPLATE, read_json_object
from ovbench.pipelines.text.prompting import Prompting, abridged
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Formatting, Message, Workload
from ovbench.schema.errors import InputError, UnavailableError

# No tokenizer's limit is lower.
_LOWEST_TOKEN_LIMIT = 256
# A limit may leave room for special tokens, or count them.
_MOST_SPECIAL_TOKENS = 4
# A character is at most four bytes, and a byte at most one token.
_MOST_TOKENS_A_CHARACTER = 4
# Attempts to find a text that reads back as a set number of tokens.
_MOST_ATTEMPTS = 16
_ATTEMPTS_WITH_ONE_FILLER = 3
# A made-up prompt is recognised by its start.
_WORDS_KEPT_AT_START = 10


class Prompter(Prompting):
    """Renders, encodes and decodes text with a `genai.Tokenizer`."""

    def __init__(
        self,
        tokenizer: Any,
        bos_id: int | None = None,
        folder: Path | None = None,
        tool_template: str | None = None,
    ) -> None:
        """Wrap a tokenizer. `folder` is the model's, whose files name more special tokens.

        `bos_id` is a beginning-of-sequence token to put before a raw text, for a tokenizer that should put
        it there and does not. `tool_template` is the one named "tool_use", for a model without a folder.
        """
        self.tokenizer = tokenizer
        # GenAI swaps some templates for simpler ones that its engine can run.
        self.template: str = tokenizer.get_original_chat_template() or tokenizer.chat_template
        self._tool_template = _read_tool_template(folder) if folder else tool_template
        named_tokens = {
            "bos_token": tokenizer.get_bos_token(),
            "eos_token": tokenizer.get_eos_token(),
            "pad_token": tokenizer.get_pad_token(),
        }
        if folder:
            named_tokens |= _read_named_tokens(folder)
        self.named_tokens = {name: text for name, text in named_tokens.items() if text}
        self._bos_id = bos_id
        self._whole_text = WholeText(self._encode)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Return all ids of a text, even of one that is longer than the tokenizer's limit."""
        ids = self._encode(text, add_special_tokens)
        if self._whole_text.is_cut(ids):
            ids = self._whole_text.in_pieces(text)
            if add_special_tokens:
                ids = self._with_special_tokens(ids)
        if add_special_tokens and self._bos_id is not None and ids[:1] != [self._bos_id]:
            ids.insert(0, self._bos_id)
        return ids

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        """Surround ids with the special tokens that the tokenizer puts around a short sample."""
        plain = self._encode("a")
        with_special = self._encode("a", add_special_tokens=True)
        start = with_special.index(plain[0])
        return [*with_special[:start], *ids, *with_special[start + len(plain) :]]

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        """Make the input of a turn, and note the fixed date that a template was given, if it asks for one."""
        prepared = super().prepare(workload, messages)
        if prepared.templated and "strftime_now" in self._template_for(workload.formatting):
            from ovbench.pipelines.text.chat_template import TODAY

            return prepared.model_copy(update={"template_date": f"{TODAY:%Y-%m-%d}"})
        return prepared

    def _timed_ids(self, formatting: Formatting, messages: Sequence[Message]) -> tuple[list[int], float]:
        """Return the ids and the tokenizing time, less the time that we spent on finding the limit."""
        probing_before_s = self._whole_text.probing_s
        ids, elapsed_ms = super()._timed_ids(formatting, messages)
        probing_ms = 1000 * (self._whole_text.probing_s - probing_before_s)
        return ids, elapsed_ms - probing_ms

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Encode a text in one call, in which the tokenizer may cut a long one."""
        encoded = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        ids: list[int] = encoded.input_ids.data[0].tolist()
        if add_special_tokens:
            return ids
        return ids[self._forced_prefix_length :]

    @functools.cached_property
    def _forced_prefix_length(self) -> int:
        """The number of tokens that the tokenizer puts first even when told not to.

        ChatGLM3's converted tokenizer does that with [gMASK] and sop.
        """
        empty_ids = self.tokenizer.encode("", add_special_tokens=False).input_ids.data.ravel().tolist()
        word_ids = self.tokenizer.encode("The", add_special_tokens=False).input_ids.data[0].tolist()
        if word_ids[: len(empty_ids)] == empty_ids:
            return len(empty_ids)
        return 0

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        if not ids:
            return ""
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=not special_tokens))

    def has_template(self, formatting: Formatting) -> bool:
        return not formatting.raw and bool(self._template_for(formatting))

    def _template_for(self, formatting: Formatting) -> str:
        """Choose the template as transformers does, which prefers the one named "tool_use" for tools."""
        if formatting.chat_template:
            return formatting.chat_template
        if formatting.tools and self._tool_template:
            return self._tool_template
        return self.template

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        """Apply the chat template, or join the messages' texts if none is in effect."""
        if not self.has_template(formatting):
            return "\n".join(message.content for message in messages)
        # Imported late, since a worker in another environment may lack Jinja. Such a worker never renders:
        # it gets its prompts from a worker in ovbench's own environment.
        from ovbench.pipelines.text.chat_template import render

        variables = {**self.named_tokens, **formatting.variables}
        return render(
            self._template_for(formatting), messages, variables, tools=formatting.tools, reply=reply
        )


class TextPrompter(Prompter):
    """A Prompter for a pipeline that tokenizes by itself. It finds the text that gives exactly our ids."""

    def share(self, tokenizer: Any) -> None:
        """Switch to the pipeline's own tokenizer, and give it a chat template that leaves the text as it is.

        The pipeline leaves out special tokens only when it applies a template.
        """
        self.tokenizer = tokenizer
        tokenizer.set_chat_template("{{ messages[0]['content'] }}")

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        """Make the input of a turn, with the text to send.

        A prompt of a set length is adjusted until its text tokenizes to that length.
        """
        prepared = super().prepare(workload, messages)
        if not (workload.input_tokens or workload.depth or workload.max_input_tokens):
            return prepared.model_copy(update={"text": self.render(workload.formatting, messages)})
        wanted_count = len(prepared.token_ids)
        length_field = "depth" if workload.depth else "input_tokens"
        # Where filler was joined or cut, its text can read as a token more or less.
        for attempt in range(1, _MOST_ATTEMPTS):
            text = self.decode(prepared.token_ids, special_tokens=True)
            ids = self.encode(text)
            asked_length = getattr(workload, length_field)
            # With only `max_input_tokens`, there is no length to adjust.
            if len(ids) == wanted_count or not asked_length:
                changes: dict[str, object] = {"token_ids": tuple(ids), "text": text}
                if prepared.made_up:
                    changes["made_up"] = abridged(text)
                return prepared.model_copy(update=changes)
            corrected_length = max(1, asked_length + wanted_count - len(ids))
            workload = workload.model_copy(update={length_field: corrected_length})
            # Two line breaks are one token at the end of a text, but two within it. No length mends a cut
            # that falls there, so the text is shifted by a word.
            if attempt % _ATTEMPTS_WITH_ONE_FILLER == 0:
                if workload.filler:
                    without_first_word = workload.filler.partition(" ")[2]
                    workload = workload.model_copy(update={"filler": without_first_word})
                else:
                    question = Message(role="user", content=_drop_one_word(messages[-1].content))
                    messages = [*messages[:-1], question]
            prepared = super().prepare(workload, messages)
        raise InputError(
            f"VLMPipeline takes only text, and none was found that gives this model {wanted_count:,} tokens.",
            "Ask for one more or less.",
        )

    def as_text(self, prepared: TurnInput) -> tuple[str, bool]:
        """Return the text to send, and the `apply_chat_template` with which it gives the prepared ids."""
        text = prepared.text or self.decode(prepared.token_ids, special_tokens=True)
        for add_special_tokens in (False, True):
            ids = self.encode(text, add_special_tokens=add_special_tokens)
            if tuple(ids) == prepared.token_ids:
                # The pipeline adds special tokens unless it applies the template that `share` set.
                return text, not add_special_tokens
        raise UnavailableError("VLMPipeline takes only text, and no text gives these token ids.")


def _drop_one_word(text: str) -> str:
    words = text.split(" ")
    return " ".join(words[:_WORDS_KEPT_AT_START] + words[_WORDS_KEPT_AT_START + 1 :])


def _read_tool_template(folder: Path) -> str | None:
    """Read the template named "tool_use", from its own file or from the list that older models have."""
    with contextlib.suppress(OSError, ValueError):
        return (folder / TOOL_TEMPLATE).read_text(encoding="utf-8-sig")
    # A template in a file of its own replaces all those of the list.
    if (folder / "chat_template.jinja").is_file():
        return None
    templates = None
    with contextlib.suppress(OSError, ValueError):
        templates = read_json_object(folder / "tokenizer_config.json").get("chat_template")
    if not isinstance(templates, list):
        return None
    for entry in templates:
        match entry:
            case {"name": "tool_use", "template": str(source)}:
                return source
    return None


def _read_named_tokens(folder: Path) -> dict[str, str | None]:
    """Read the special tokens that transformers gives a template, such as unk_token or image_token."""
    settings: dict[str, Any] = {}
    for file_name in ("tokenizer_config.json", "special_tokens_map.json"):
        with contextlib.suppress(OSError, ValueError):
            settings |= read_json_object(folder / file_name)
    for group in (settings.get("extra_special_tokens"), settings.get("model_specific_special_tokens")):
        if isinstance(group, dict):
            settings |= group
    named_tokens = {}
    for name, value in settings.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str | None):
            named_tokens[name] = text
    return named_tokens


class WholeText:
    """Gets all token ids of a text from a tokenizer that may silently drop some.

    GenAI's GGUF tokenizer keeps only the last 8,192, and older releases cut an IR's at its model_max_length.
    """

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._most_ids = _LOWEST_TOKEN_LIMIT
        """The most ids that the tokenizer is known to return."""
        self._found_limit = False
        self.probing_s = 0.0
        """The time that has been spent on looking for the limit."""

    def is_cut(self, ids: list[int]) -> bool:
        """Tell whether these ids are as many as the tokenizer ever returns, so that some may be missing.

        While the limit is not known, a longer text is encoded to look for it.
        """
        if self._is_near_most(ids) and not self._found_limit:
            self._probe(len(ids) + _LOWEST_TOKEN_LIMIT)
        return self._found_limit and self._is_near_most(ids)

    def _is_near_most(self, ids: list[int]) -> bool:
        return len(ids) + _MOST_SPECIAL_TOKENS >= self._most_ids

    def _probe(self, token_count: int) -> None:
        """Encode a text of at least this many tokens, to see whether they all come back."""
        started = time.perf_counter()
        self._most_ids = len(self._encode("a " * token_count))
        self._found_limit = self._most_ids < token_count
        self.probing_s += time.perf_counter() - started

    def in_pieces(self, text: str) -> list[int]:
        """Encode a text in pieces that each stay below the tokenizer's limit."""
        window_size = self._most_ids // _MOST_TOKENS_A_CHARACTER - 1
        ids: list[int] = []
        start = 0
        while len(text) - start > window_size:
            head_length, head_ids = self._encode_head(text[start : start + window_size])
            ids += head_ids
            start += head_length
        return ids + self._encode(text[start:])

    def _encode_head(self, window: str) -> tuple[int, list[int]]:
        """Find a place, well before the end of `window`, at which a cut changes no token.

        Return the number of characters before it, and their ids.
        """
        whole_ids = self._encode(window)
        for cut in range(len(window) * 7 // 8, len(window) // 2, -1):
            rest_ids = self._encode(window[cut:])
            if whole_ids[len(whole_ids) - len(rest_ids) :] != rest_ids:
                continue
            head_ids = self._encode(window[:cut])
            if head_ids + rest_ids == whole_ids:
                return cut, head_ids
        raise InputError(
            f"this model's tokenizer keeps only {self._most_ids:,} tokens of a text, and this text cannot be "
            "split without changing its tokens.",
            "Use a shorter text, or export the model again with `ovbench export`.",
        )
