"""Scoring on a server that takes only text. The tokens that it echoes stand in for a tokenizer."""

import re
from collections.abc import Sequence

from ovbench.backends.openai.scoring import echo, last_log_probs
from ovbench.backends.openai.server import Server
from ovbench.schema.errors import UnavailableError
from ovbench.schema.scoring import LogProbs, Span
from ovbench.schema.text import excerpt

# Short enough for any context, and cut before a lone space, where tokenizers cut too.
_PART = re.compile(r".{1,1500}\Z|.{0,1499}\S(?= \S)|.{1,1500}", re.DOTALL)
_BROKEN = "\ufffd"


class EchoedText:
    """Its ids are its own, and mean nothing outside this process."""

    path = "echo"

    def __init__(self, server: Server) -> None:
        self._server = server
        self._ids: dict[str, int] = {}
        self._pieces: list[str] = []

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The server adds its special tokens itself, to every text that is scored."""
        pieces = [piece for part in _PART.findall(text) for piece in self._split(part)]
        for piece in pieces:
            if self._ids.setdefault(piece, len(self._pieces)) == len(self._pieces):
                self._pieces.append(piece)
        return [self._ids[piece] for piece in pieces]

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        if any(token >= len(self._pieces) for token in ids):
            raise UnavailableError("this server takes no token ids, and turns none into text.")
        return "".join(self._pieces[token] for token in ids)

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        return [self._score(span) for span in spans]

    def _score(self, span: Span) -> LogProbs:
        text, expected = self.decode(span.ids), [self._pieces[token] for token in span.targets]
        echoed = echo(self._server, text)
        pieces = pieces_of(text, echoed.tokens) or []
        if len(echoed.tokens) <= span.scored or pieces[len(pieces) - span.scored :] != expected:
            raise UnavailableError(
                f'this server takes only text, and split "{excerpt("".join(expected))}" into other tokens '
                "than before."
            )
        return last_log_probs(echoed, span.scored)

    def _split(self, text: str) -> list[str]:
        if (pieces := pieces_of(text, echo(self._server, text).tokens)) is None:
            raise UnavailableError(
                f'this server lends no tokenizer, and its echo of "{excerpt(text)}" is not that text.'
            )
        return pieces


def pieces_of(text: str, tokens: Sequence[str]) -> list[str] | None:
    """The part of `text` that each token covers, without any BOS. None where they do not spell it.

    Each token was decoded alone, so it may have lost a leading space, or be part of a character. Of the
    tokens that make up characters together, the last covers them.
    """
    for skipped in (1, 0) if tokens and not tokens[0] else (0, 1):
        if (pieces := _align(text, tokens[skipped:])) is not None:
            return pieces
    return None


def _align(text: str, tokens: Sequence[str]) -> list[str] | None:
    pieces, position = [], 0
    for token, following in zip(tokens, [*tokens[1:], None], strict=False):
        if _BROKEN not in token:
            piece = token if token and text.startswith(token, position) else " " + token
            if not text.startswith(piece, position):
                return None
        elif following is None:
            piece = text[position:]
        elif _BROKEN in following:
            piece = ""
        else:
            first = next((at for at in range(position, len(text)) if not text[at].isascii()), len(text))
            if (end := text.find(following, first + 1)) < 0:
                return None
            piece = text[position:end]
        pieces.append(piece)
        position += len(piece)
    return pieces if position == len(text) else None
