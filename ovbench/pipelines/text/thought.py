"""Tell a reasoning model's thought from its answer, for a local model's tokens and a server's chunks alike.

A model marks its thought with tags such as <think>, or with special tokens, which a plain decode would drop.
Some chat templates write the opening mark themselves, at the end of the prompt. A server may instead send the
thought in a field of its own.
"""

import bisect
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple


class Marks(NamedTuple):
    """What a family of models writes around its thought."""

    opening: str
    closing: str


class Channels(NamedTuple):
    """A format in which a model writes several messages, each after a header that says whom it is for."""

    start: str
    thought_header: str
    end: str


_MARKS = (
    Marks("<think>", "</think>"),  # Qwen, DeepSeek, SmolLM3, GLM, Phi and most others
    Marks("<|channel>thought", "<channel|>"),  # Gemma 4
    Marks("[THINK]", "[/THINK]"),  # Magistral and Ministral
    Marks("<thought>", "</thought>"),  # EXAONE Deep
    Marks("<seed:think>", "</seed:think>"),  # Seed-OSS
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    Marks("Here is my thought process:", "Here is my response:"),  # Granite 3.2
)
_CHANNELS = (
    Channels(  # gpt-oss
        start="<|channel|>",
        thought_header="<|channel|>analysis<|message|>",
        end="<|end|>",
    ),
    Channels(start="to=", thought_header="to=self<|message|>", end="<|eom|>"),  # Muse Glimmer
)
_END_OF_HEADER = "<|message|>"
# After one of these, a closing mark is only being talked about.
_BEFORE_A_QUOTED_MARK = (" ", "`", '"', "'")
PROMPT_END_TOKENS = 16
"""How many of a prompt's last tokens are decoded, to see whether it ends with an opening mark."""


class Division(NamedTuple):
    """An output in its two parts. Neither has the marks."""

    thought: str
    answer: str
    answer_start: int | None
    """The number of characters, tokens or chunks before the answer. None if a thought is all that came."""


class OutputParts(NamedTuple):
    """The fields of an Output that tell its thought from its answer."""

    thought: str
    answer: str
    thinking_tokens: int


class Delta(NamedTuple):
    """The text of one chunk of a server's stream."""

    reasoning: str
    content: str


def opened_marks(prompt: str) -> Marks | None:
    """Return the marks of the thought that a prompt opens at its end, or None if it opens none."""
    for marks in _MARKS:
        if prompt.rstrip().endswith(marks.opening):
            return marks
    return None


def ends_with_closed_thought(prompt: str) -> bool:
    """Tell whether a prompt ends with a thought that is over, so that the model starts with its answer."""
    return prompt.rstrip().endswith(tuple(marks.closing for marks in _MARKS))


def names_marks(template: str) -> bool:
    """Tell whether a chat template knows of thought, as that of a reasoning model does."""
    if any(channels.thought_header in template for channels in _CHANNELS):
        return True
    return any(marks.opening in template or marks.closing in template for marks in _MARKS)


def divide_text(text: str, prompt: str | None) -> Division:
    """Divide an output whose special tokens are spelled out. `answer_start` counts characters.

    `prompt` is the end of the text that came before, or None if that is not known.
    """
    opened = opened_marks(prompt or "")
    if opened:
        return _divide_at_closing_mark(text, opened)
    for channels in _CHANNELS:
        # Ordinary text may begin with "to=", but has no header.
        has_header = channels.start.startswith("<|") or _END_OF_HEADER in text
        if has_header and text.lstrip().startswith(channels.start):
            return _divide_channels(text, channels)
    for marks in _MARKS:
        is_opened = text.lstrip().startswith(marks.opening)
        if is_opened or (prompt is None and _closes_unseen_thought(text, marks)):
            return _divide_at_closing_mark(text, marks)
    return Division(thought="", answer=text, answer_start=0)


def divide_tokens(ids: Sequence[int], prompt_ids: Sequence[int], decode: Callable[..., str]) -> Division:
    """Divide the ids of an output, which are given without their end token. `answer_start` counts tokens.

    `decode` is a prompter's, which takes `special_tokens`.
    """
    text = decode(ids, special_tokens=True)
    prompt = decode(prompt_ids[-PROMPT_END_TOKENS:], special_tokens=True)
    thought, _, first_character = divide_text(text, prompt)
    if first_character is None:
        return Division(thought, "", None)
    if first_character == 0:
        return Division(thought, decode(ids), 0)

    def length_through(index: int) -> int:
        return len(decode(ids[: index + 1], special_tokens=True))

    first_token = bisect.bisect_right(range(len(ids)), first_character, key=length_through)
    # One token can hold both the end of a tag and the start of the answer.
    end_of_mark = text[length_through(first_token - 1) : first_character]
    answer = decode(ids[first_token:]).lstrip().removeprefix(end_of_mark.strip())
    return Division(thought, answer.lstrip(), first_token)


def divide_output(
    ids: Sequence[int], stop_ids: Collection[int], prompt_ids: Sequence[int], decode: Callable[..., str]
) -> OutputParts:
    """Divide a local model's output. `ids` are its tokens through the first end token, if one came."""
    has_end_token = bool(ids) and ids[-1] in stop_ids
    written_ids = ids[:-1] if has_end_token else ids
    thought, answer, answer_start = divide_tokens(written_ids, prompt_ids, decode)
    if answer_start is None:
        return OutputParts(thought, answer, thinking_tokens=len(ids))
    if answer_start == 0 and has_end_token:
        # An end token of --stop-token may be ordinary text.
        answer = decode(ids)
    return OutputParts(thought, answer, thinking_tokens=answer_start)


def divide_stream(deltas: Sequence[Delta], prompt: str | None) -> Division:
    """Divide what a server streamed. `answer_start` counts chunks, and is 0 where there was no thought.

    `prompt` is as for `divide_text`.
    """
    reasoning = "".join(delta.reasoning for delta in deltas)
    content = "".join(delta.content for delta in deltas)
    if reasoning:
        thought = reasoning.strip()
        _, answer, first_character = _with_answer_from(thought, content, 0)
    else:
        thought, answer, first_character = divide_text(content, prompt)
    if first_character is None:
        return Division(thought, "", None)
    if first_character == 0 and not reasoning:
        return Division(thought, answer, 0)
    content_lengths = list(itertools.accumulate(len(delta.content) for delta in deltas))
    return Division(thought, answer, bisect.bisect_right(content_lengths, first_character))


def _closes_unseen_thought(text: str, marks: Marks) -> bool:
    """Tell whether a text closes a thought that it did not open, so that its prompt must have."""
    before, closing, _ = text.partition(marks.closing)
    # A mark that is a plain phrase could stand in any answer.
    if not closing or " " in closing or marks.opening in before:
        return False
    return not before.endswith(_BEFORE_A_QUOTED_MARK)


def _divide_at_closing_mark(text: str, marks: Marks) -> Division:
    before, closing, _ = text.partition(marks.closing)
    thought = before.strip().removeprefix(marks.opening).strip()
    return _with_answer_from(thought, text, len(before) + len(closing))


def _divide_channels(text: str, channels: Channels) -> Division:
    """Take the first message that is not addressed as thought for the start of the answer."""
    thoughts: list[str] = []
    position = 0
    while (header_end := text.find(_END_OF_HEADER, position)) >= 0:
        position = header_end + len(_END_OF_HEADER)
        if not text.endswith(channels.thought_header, 0, position):
            return _with_answer_from("\n".join(thoughts).strip(), text, position)
        thought, _, _ = text[position:].partition(channels.end)
        thoughts.append(thought)
        position += len(thought)
    return Division("\n".join(thoughts).strip(), "", None)


def _with_answer_from(thought: str, text: str, position: int) -> Division:
    """Take the text from `position` on as the answer. The white space before it is no answer yet."""
    answer = text[position:].lstrip()
    if not answer:
        return Division(thought, "", None)
    return Division(thought, answer, len(text) - len(answer))
