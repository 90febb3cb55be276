"""Output that is plainly no answer at all."""

from itertools import takewhile

from ovbench.schema.text import excerpt
from ovbench.schema.trial import Output

_LONG_RUN = 8


def broken_output(output: Output, *, templated: bool = False) -> str | None:
    """What is plainly wrong with the answer. A greedy loop is not, nor is anything after an end token."""
    answer = output.answer
    ids = (output.token_ids or ())[: output.end_token_at]
    # A small base model may well continue a text with nothing but line breaks. No chat is answered so.
    if templated and output.token_count >= _LONG_RUN and output.text.isspace():
        return "nothing but spaces and line breaks"
    if len(ids) >= _LONG_RUN and len(set(ids)) == 1 and not answer.isspace():
        shown = f'"{excerpt(answer, 16)}"' if answer else "no text"
        return f"one token (id {ids[0]}) {len(ids)} times over, giving {shown}"
    if output.token_ids is None and (token := _only_token(output)):
        return f'one token, "{excerpt(token, 16)}", {output.token_count} times over'
    # Where logits are NaN, no id beats the first.
    zeros = len(list(takewhile(lambda token: token == 0, reversed(ids))))
    if zeros >= 2 * _LONG_RUN:
        return f"nothing but token id 0 after token {len(ids) - zeros}"
    ended = output.end_token_at is not None or output.finish_reason == "stop"
    if (ended and not answer.strip()) or (not output.text and len(ids) >= _LONG_RUN):
        return "an empty answer"
    if answer.count("\ufffd") >= max(_LONG_RUN, len(answer) / 3):
        return "bytes that are not valid text"
    return None


def _only_token(output: Output) -> str | None:
    """Return the text that each of a server's tokens had, if they all had the same."""
    if output.token_count < _LONG_RUN:
        return None
    # The first token may have lost its space.
    text = "".join(output.text.split())
    token = text[: len(text) // output.token_count]
    return token if token and text == token * output.token_count else None
