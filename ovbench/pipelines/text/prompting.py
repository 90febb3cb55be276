"""From messages to exactly the token ids that are sent, and from generated ids back to text."""

import bisect
import itertools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ovbench.devices import kind_of
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Case, Formatting, Message, Workload
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.text import excerpt

_UNLIKE_TEXTS = ("The", "A")
# Four times that of English, so that a prompt that fits is hardly ever tokenized twice.
_AMPLE_CHARACTERS_A_TOKEN = 16
# A shorter text is quick to tokenize, and its refusal can then give the exact count.
_HUGE_CHARACTERS = 100_000
_LONGEST_SHOWN = 1500
SHORTEST_REQUEST = "Explain rain"
# A scrap of prose asks for nothing. This is a request wherever it is cut.
_SHORT_REQUEST = (
    f"{SHORTEST_REQUEST}, snow, wind, fog, ice, light, heat, sound, fire, smoke, waves, clouds, storms, "
    "rivers, lakes, soil, sand, salt, stars and time."
)


class Prompting(ABC):
    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """All ids of a text of any length, or else an error."""

    @abstractmethod
    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str: ...

    @abstractmethod
    def has_template(self, formatting: Formatting) -> bool: ...

    @abstractmethod
    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str: ...

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        templated = self.has_template(workload.formatting)
        if workload.formatting.require_template and not templated:
            raise InputError(
                "a chat template was asked for, but this model has none.",
                "Use a chat model, or send the prompt without a template.",
            )
        self._check_system_prompt(workload.formatting, messages)
        started, tokenize_ms = time.perf_counter(), None
        if workload.input_tokens:
            ids = self._exactly(workload.input_tokens, workload.formatting, messages)
        else:
            ids = self._ids(workload.formatting, messages)
            tokenize_ms = 1000 * (time.perf_counter() - started)
        if workload.depth and workload.filler:
            start = self._frame(workload.formatting, messages)[0]
            ids[start:start] = self._filler(workload.depth, workload.filler)
        ids = ids[: workload.max_input_tokens]
        if not ids:
            raise InputError(
                f'prompt "{workload.prompt.id}" has no tokens.', "Check its text and the template."
            )
        made_up = abridged(self.decode(ids, special_tokens=True)) if workload.input_tokens else None
        return TurnInput(token_ids=tuple(ids), templated=templated, tokenize_ms=tokenize_ms, made_up=made_up)

    def token_id(self, token: str) -> int:
        """A token given as its id or as its text."""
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
        """Those that the workload adds to the model's own."""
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
        """Tokens up to and including the first at which generation would stop."""

        def has_stop_string(length: int) -> bool:
            text = self.decode(ids[:length], special_tokens=True)
            return any(stop in text for stop in stop_strings)

        end = next((position for position, token in enumerate(ids, start=1) if token in stop_ids), None)
        if stop_strings and has_stop_string(end or len(ids)):
            return bisect.bisect_left(range(end or len(ids)), True, key=has_stop_string)
        return end

    def _ids(self, formatting: Formatting, messages: Sequence[Message]) -> list[int]:
        # A template writes its own BOS; letting the tokenizer add one too would double it.
        return self.encode(
            self.render(formatting, messages), add_special_tokens=not self.has_template(formatting)
        )

    def _check_system_prompt(self, formatting: Formatting, messages: Sequence[Message]) -> None:
        if formatting.system and not self.has_template(formatting):
            raise InputError(
                "this model has no chat template, so it has no place for a system prompt.",
                "Put that text into the prompt, or give --chat-template FILE.",
            )
        if messages[0].role == "system" and messages[0].content.strip() not in self.render(
            formatting, messages
        ):
            raise InputError(
                "this model's chat template drops the system prompt.",
                "Put that text into the prompt instead.",
            )

    def _exactly(self, count: int, formatting: Formatting, messages: Sequence[Message]) -> list[int]:
        """The only turn repeated or cut, or else a short request, between whole template tokens."""
        head, foot, ids = self._frame(formatting, messages)
        if count <= head + foot:
            raise InputError(
                f"--input-tokens {count} leaves no room for text: the template is {head + foot} tokens.",
                f"Ask for {head + foot + 1} or more, or use --raw.",
            )
        room, request = count - head - foot, self.encode(_SHORT_REQUEST)
        is_short = self.has_template(formatting) and room <= len(request)
        body = request[:room] if is_short else self._filler(room, messages[-1].content)
        return ids[:head] + body + ids[len(ids) - foot :]

    def _frame(self, formatting: Formatting, messages: Sequence[Message]) -> tuple[int, int, list[int]]:
        """How many tokens stand before and after the first question, and all ids with a stand-in for it."""
        first = next(index for index, message in enumerate(messages) if message.role == "user")
        one, other = (
            self._ids(
                formatting, [*messages[:first], Message(role="user", content=text), *messages[first + 1 :]]
            )
            for text in _UNLIKE_TEXTS
        )
        return _shared_start(one, other), _shared_start(one[::-1], other[::-1]), one

    def _filler(self, count: int, text: str) -> list[int]:
        return list(itertools.islice(itertools.cycle(self.encode(text + "\n\n")), count))


def question_in(made_up: str, prose: str) -> str | None:
    """What a made-up prompt asks, without its template. None where only part of it was kept."""
    if len(made_up) > _LONGEST_SHOWN:
        return None
    starts = ((made_up.find(text[: len(SHORTEST_REQUEST)]), text) for text in (_SHORT_REQUEST, prose))
    return next((os.path.commonprefix([made_up[at:], text]) for at, text in starts if at >= 0), None)  # noqa: RUF071


def abridged(text: str) -> str:
    if len(text) <= _LONGEST_SHOWN:
        return text
    half = _LONGEST_SHOWN // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} more characters]\n{text[-half:]}"


def _shared_start(one: list[int], other: list[int]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((index for index, (left, right) in enumerate(pairs) if left != right), len(pairs))


def refuse_huge_prompt(
    prompter: Prompting, workload: Workload, messages: Sequence[Message], context_length: int | None
) -> None:
    """By its start alone. Characters prove nothing, since one token can hold hundreds."""
    if not context_length or workload.input_tokens:
        return
    will_be_cut = workload.max_input_tokens and workload.max_input_tokens < context_length
    head = _AMPLE_CHARACTERS_A_TOKEN * context_length
    if will_be_cut or sum(len(message.content) for message in messages) <= max(head, _HUGE_CHARACTERS):
        return
    text = prompter.render(workload.formatting, messages)
    while head < len(text):
        # Twice the context leaves no doubt, whatever the cut does to the tokens beside it.
        if (tokens := len(prompter.encode(text[:head]))) > 2 * context_length:
            raise TooLongError(
                f"{_subject(workload)} is {len(text):,} characters, of which the first {head:,} are "
                f"already {tokens:,} tokens, but this model holds {context_length:,}.",
                "Shorten the prompt.",
            )
        head *= 2


def check_context(workload: Workload, input_tokens: int, context_length: int | None) -> None:
    if context_length and input_tokens + workload.max_new_tokens > context_length:
        shorter = "Lower --input-tokens or" if workload.input_tokens else "Shorten the prompt or lower"
        shorter = "Lower --depth or" if workload.depth else shorter
        raise TooLongError(
            f"{_subject(workload)} is {input_tokens:,} tokens and {workload.max_new_tokens:,} more "
            f"were asked for, but this model holds {context_length:,}.",
            f"{shorter} --max-new-tokens.",
        )


def check_length(case: Case, workload: Workload, input_tokens: int) -> None:
    check_context(workload, input_tokens, case.model.context_length)
    if kind_of(case.device) != "NPU":
        return
    for key, needed in (("MAX_PROMPT_LEN", input_tokens), ("MIN_RESPONSE_LEN", workload.max_new_tokens)):
        limit = case.properties.get(key, needed)
        if not isinstance(limit, int):
            raise InputError(f"{key} cannot be {limit}.", "It should be a whole number of tokens.")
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
    return "with this message the conversation" if workload.interactive else f'prompt "{workload.prompt.id}"'
