"""Recognise output that is plainly no answer at all.

An output's `answer` is its text up to the end token. Its `text` also has whatever was forced after that.
Its `token_ids` are None where a server sent only text.
"""

from itertools import takewhile

from ovbench.schema.text import excerpt
from ovbench.schema.trial import Output

_LONG_RUN = 8
"""The number of equal or blank tokens from which they are no accident."""


def broken_output(output: Output, *, templated: bool = False) -> str | None:
    """Say what is plainly wrong with an answer, or return None. `templated` is whether it answers a chat.

    A loop of several tokens does not count, since sound models loop under greedy decoding. Nor does
    anything after an end token.
    """
    # A thought that never came to an answer has a finding of its own, unless it is broken itself.
    answer = output.thought if output.is_only_thought else output.answer
    ids = (output.token_ids or ())[: output.end_token_at]
    # A small base model may well continue a text with nothing but line breaks. No chat is answered so.
    if templated and output.token_count >= _LONG_RUN and output.text.isspace():
        return "nothing but spaces and line breaks"
    if len(ids) >= _LONG_RUN and len(set(ids)) == 1 and not answer.isspace():
        shown = f'"{excerpt(answer, 16)}"' if answer else "no text"
        return f"one token (id {ids[0]}) {len(ids)} times over, giving {shown}"
    if output.token_ids is None and (token := _only_token_text(output)):
        return f'one token, "{excerpt(token, 16)}", {output.token_count} times over'
    # Where the logits are NaN, greedy decoding picks id 0.
    trailing_zeros = len(list(takewhile(lambda token: token == 0, reversed(ids))))
    if trailing_zeros >= 2 * _LONG_RUN:
        return f"nothing but token id 0 after token {len(ids) - trailing_zeros}"
    has_ended = output.end_token_at is not None or output.finish_reason == "stop"
    ended_without_text = has_ended and not answer.strip()
    has_tokens_without_text = len(ids) >= _LONG_RUN and not output.text
    if ended_without_text or has_tokens_without_text:
        return "an empty answer"
    answer_tokens = output.token_count - (output.thinking_tokens or 0)
    has_no_answer_text = not answer and (output.thought or not output.text)
    if output.token_ids is None and answer_tokens >= _LONG_RUN and has_no_answer_text:
        return f"no text for {answer_tokens} tokens, as when a server drops a tool call that the limit cut"
    undecodable_characters = answer.count("\ufffd")
    if undecodable_characters >= max(_LONG_RUN, len(answer) / 3):
        return "bytes that are not valid text"
    return None


def _only_token_text(output: Output) -> str | None:
    """Return the text that each of a server's tokens had, if they all had the same."""
    if output.token_count < _LONG_RUN:
        return None
    # Spaces are left out, since the first token may have lost its own.
    text = "".join(output.text.split())
    token = text[: len(text) // output.token_count]
    if token and text == token * output.token_count:
        return token
    return None
