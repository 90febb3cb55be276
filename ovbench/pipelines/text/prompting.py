"""Turn messages into exactly the token ids that are sent, and check that they fit the model.

A "made-up" prompt is one that ovbench builds to the length of --input-tokens. "Filler" is prose that is
repeated or cut to a number of tokens. --depth puts filler before a prompt's text.
"""

import bisect
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ovbench.devices import kind_of
from ovbench.pipelines.text.tools import refuse_dropped_tools, refuse_tools_without_template
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Case, Formatting, Message, Workload
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.text import excerpt

# Two questions that share no token, so that what their prompts share is the template's.
_UNLIKE_TEXTS = ("The", "A")
# Four times the characters of an English token, so that a prompt that fits is hardly ever tokenized twice.
_AMPLE_CHARACTERS_A_TOKEN = 16
# A shorter text is quick to tokenize, and its refusal can then give the exact count.
_HUGE_CHARACTERS = 100_000
_MOST_CHARACTERS_SHOWN = 1500
SHORTEST_REQUEST = "Explain rain"
# For a prompt of a few tokens. So little prose would ask for nothing, but this is a request at any length.
_SHORT_REQUEST = (
    f"{SHORTEST_REQUEST}, snow, wind, fog, ice, light, heat, sound, fire, smoke, waves, clouds, storms, "
    "rivers, lakes, soil, sand, salt, stars and time."
)


class _Frame(NamedTuple):
    """The token ids that a template, or the tokenizer, puts around the text of the first question."""

    before: list[int]
    after: list[int]


class Prompting(ABC):
    """Makes the input of a turn. A subclass supplies the tokenizer and the chat template."""

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Return all ids of a text of any length, or else raise an error."""

    @abstractmethod
    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str: ...

    @abstractmethod
    def has_template(self, formatting: Formatting) -> bool:
        """Tell whether a chat template is applied under this formatting."""

    @abstractmethod
    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        """Return the text to tokenize. With `reply`, it ends where the model's answer starts."""

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        """Apply the template, tokenize, and bring the ids to the length that the workload asks for."""
        formatting = workload.formatting
        templated = self.has_template(formatting)
        if formatting.require_template and not templated:
            raise InputError(
                "a chat template was asked for, but this model has none.",
                "Use a chat model, or send the prompt without a template.",
            )
        self._check_system_prompt(formatting, messages)
        self._check_tools(formatting, messages)
        tokenize_ms = None
        if workload.input_tokens:
            ids = self._ids_of_length(workload.input_tokens, formatting, messages)
        else:
            ids, tokenize_ms = self._timed_ids(formatting, messages)
        if workload.depth and workload.filler:
            question_start = len(self._frame(formatting, messages).before)
            filler = self._filler(workload.depth, workload.filler)
            ids = ids[:question_start] + filler + ids[question_start:]
        ids = ids[: workload.max_input_tokens]
        if not ids:
            raise InputError(
                f'prompt "{workload.prompt.id}" has no tokens.', "Check its text and the template."
            )
        made_up = abridged(self.decode(ids, special_tokens=True)) if workload.input_tokens else None
        return TurnInput(token_ids=tuple(ids), templated=templated, tokenize_ms=tokenize_ms, made_up=made_up)

    def token_id(self, token: str) -> int:
        """Return the id of a --stop-token, which is given as its id or as its text."""
        if token.isascii() and token.isdigit():
            return int(token)
        ids = self.encode(token)
        # SentencePiece may put a space token in front.
        if len(ids) == 1 or (ids and self.decode(ids[-1:], special_tokens=True) == token):
            return ids[-1]
        raise InputError(
            f'--stop-token "{excerpt(token)}" is {len(ids)} tokens for this model, not one.',
            "Check its spelling, or use --stop-string.",
        )

    def stop_ids(self, workload: Workload, vocab_size: int | None) -> set[int]:
        """Return the ids of the end tokens that the workload adds to the model's own."""
        ids = {self.token_id(token) for token in workload.stop_tokens}
        if vocab_size and ids and max(ids) >= vocab_size:
            raise InputError(
                f"--stop-token {max(ids)} is outside this model's {vocab_size:,} tokens.",
                "Give a lower id, or the token's text.",
            )
        return ids

    def answer_length(
        self, ids: Sequence[int], stop_ids: set[int], stop_strings: Sequence[str]
    ) -> int | None:
        """Count the generated tokens up to and including the first end token or stop string.

        Return None if there is neither.
        """

        def has_stop_string(length: int) -> bool:
            text = self.decode(ids[:length], special_tokens=True)
            return any(stop in text for stop in stop_strings)

        end = None
        for position, token in enumerate(ids, start=1):
            if token in stop_ids:
                end = position
                break
        searched_length = end or len(ids)
        if stop_strings and has_stop_string(searched_length):
            # Search for the fewest tokens whose text has one.
            return bisect.bisect_left(range(searched_length), True, key=has_stop_string)
        return end

    def _timed_ids(self, formatting: Formatting, messages: Sequence[Message]) -> tuple[list[int], float]:
        """Return the ids of these messages, and the milliseconds that the template and tokenizer took."""
        started = time.perf_counter()
        ids = self._ids(formatting, messages)
        return ids, 1000 * (time.perf_counter() - started)

    def _ids(self, formatting: Formatting, messages: Sequence[Message]) -> list[int]:
        text = self.render(formatting, messages)
        # A template writes its own beginning-of-sequence token, which the tokenizer would double.
        return self.encode(text, add_special_tokens=not self.has_template(formatting))

    def _check_system_prompt(self, formatting: Formatting, messages: Sequence[Message]) -> None:
        """Raise InputError if a system prompt would not reach the model."""
        if formatting.system and not self.has_template(formatting):
            raise InputError(
                "this model has no chat template, so it has no place for a system prompt.",
                "Put that text into the prompt, or give --chat-template FILE.",
            )
        first = messages[0]
        if first.role == "system" and first.content.strip() not in self.render(formatting, messages):
            raise InputError(
                "this model's chat template drops the system prompt.",
                "Put that text into the prompt instead.",
            )

    def _check_tools(self, formatting: Formatting, messages: Sequence[Message]) -> None:
        """Raise InputError if a tool, a call or a result would not reach the model."""
        if self.has_template(formatting):
            refuse_dropped_tools(self.render, formatting, messages)
        else:
            refuse_tools_without_template(formatting, messages)

    def _ids_of_length(self, count: int, formatting: Formatting, messages: Sequence[Message]) -> list[int]:
        """Make a prompt of exactly `count` tokens, in which the template's tokens stay whole.

        Its text is the only question, repeated or cut. Where a template leaves little room, it is a short
        request instead.
        """
        frame = self._frame(formatting, messages)
        template_tokens = len(frame.before) + len(frame.after)
        if count <= template_tokens:
            raise InputError(
                f"--input-tokens {count} leaves no room for text: the template is {template_tokens} tokens.",
                f"Ask for {template_tokens + 1} or more, or use --raw.",
            )
        room = count - template_tokens
        request = self.encode(_SHORT_REQUEST)
        if self.has_template(formatting) and room <= len(request):
            body = request[:room]
        else:
            body = self._filler(room, messages[-1].content)
        return frame.before + body + frame.after

    def _frame(self, formatting: Formatting, messages: Sequence[Message]) -> _Frame:
        """Find the ids around the first question: they are what stays the same when its text changes."""
        first_question = [message.role for message in messages].index("user")
        variants = []
        for text in _UNLIKE_TEXTS:
            changed = list(messages)
            changed[first_question] = Message(role="user", content=text)
            variants.append(self._ids(formatting, changed))
        ids, other_ids = variants
        count_before = common_prefix_length(ids, other_ids)
        count_after = common_prefix_length(ids[::-1], other_ids[::-1])
        return _Frame(before=ids[:count_before], after=ids[len(ids) - count_after :])

    def _filler(self, count: int, text: str) -> list[int]:
        """Repeat or cut a text to exactly `count` ids."""
        ids = self.encode(text + "\n\n")
        return list(itertools.islice(itertools.cycle(ids), count))


def question_in(made_up: str, prose: str) -> str | None:
    """Return the question in the stored text of a made-up prompt, without the template around it.

    `prose` is the text that the prompt was made from. Return None if the stored text was abridged, or if it
    holds neither the start of the prose nor that of the short request.
    """
    if len(made_up) > _MOST_CHARACTERS_SHOWN:
        return None
    for source in (_SHORT_REQUEST, prose):
        start = made_up.find(source[: len(SHORTEST_REQUEST)])
        if start >= 0:
            return source[: common_prefix_length(made_up[start:], source)]
    return None


def abridged(text: str) -> str:
    """Replace the middle of a long text with a line that says how much is left out."""
    if len(text) <= _MOST_CHARACTERS_SHOWN:
        return text
    half = _MOST_CHARACTERS_SHOWN // 2
    left_out = len(text) - 2 * half
    return f"{text[:half]}\n[{left_out:,} more characters]\n{text[-half:]}"


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))


def refuse_huge_prompt(
    prompter: Prompting, workload: Workload, messages: Sequence[Message], context_length: int | None
) -> None:
    """Raise TooLongError for a prompt that is far too long, without tokenizing all of it.

    Longer and longer prefixes are tokenized. The number of characters alone proves nothing, since one token
    can hold hundreds. A prompt that passes here may still be too long for `check_context`.
    """
    if not context_length or workload.input_tokens:
        return
    will_be_cut = workload.max_input_tokens and workload.max_input_tokens < context_length
    if will_be_cut:
        return
    head_length = _AMPLE_CHARACTERS_A_TOKEN * context_length
    characters = len(workload.formatting.tools or "") + sum(message.characters for message in messages)
    if characters <= max(head_length, _HUGE_CHARACTERS):
        return
    text = prompter.render(workload.formatting, messages)
    while head_length < len(text):
        tokens = len(prompter.encode(text[:head_length]))
        # Twice the context leaves no doubt, whatever the cut does to the tokens beside it.
        if tokens > 2 * context_length:
            raise TooLongError(
                f"{_subject(workload)} is {len(text):,} characters, of which the first {head_length:,} are "
                f"already {tokens:,} tokens, but this model holds {context_length:,}.",
                "Shorten the prompt.",
            )
        head_length *= 2


def check_context(workload: Workload, input_tokens: int, context_length: int | None) -> None:
    """Raise TooLongError if the input and the output asked for exceed the context length, if it is known."""
    if not context_length or input_tokens + workload.max_new_tokens <= context_length:
        return
    if workload.depth:
        fix = "Lower --depth or --max-new-tokens."
    elif workload.input_tokens:
        fix = "Lower --input-tokens or --max-new-tokens."
    else:
        fix = "Shorten the prompt or lower --max-new-tokens."
    raise TooLongError(
        f"{_subject(workload)} is {input_tokens:,} tokens and {workload.max_new_tokens:,} more "
        f"were asked for, but this model holds {context_length:,}.",
        fix,
    )


def check_length(case: Case, workload: Workload, input_tokens: int) -> None:
    """Raise InputError if a request exceeds the model's context, or the fixed lengths of an NPU."""
    check_context(workload, input_tokens, case.model.context_length)
    if kind_of(case.device) != "NPU":
        return
    needed_lengths = {"MAX_PROMPT_LEN": input_tokens, "MIN_RESPONSE_LEN": workload.max_new_tokens}
    for key, needed in needed_lengths.items():
        limit = case.properties.get(key, needed)
        if not isinstance(limit, int):
            raise InputError(f"{key} cannot be {limit}.", "It should be a whole number of tokens.")
        # In `ovbench chat`, the model is compiled already.
        if limit < needed and workload.interactive:
            raise TooLongError(
                f"{_subject(workload)} needs {key}={needed} on the NPU, which was compiled for {limit}. "
                f"A new chat with --set {key}={2 * limit} has more room."
            )
        if limit < needed:
            raise TooLongError(
                f"{_subject(workload)} needs {key}={needed} on the NPU, but it is set to {limit}.",
                f"Leave {key} unset, and it is chosen to fit.",
            )


def _subject(workload: Workload) -> str:
    """Name the input, as the subject of an error's sentence."""
    if workload.interactive:
        return "with this message the conversation"
    return f'prompt "{workload.prompt.id}"'
