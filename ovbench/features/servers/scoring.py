"""Get the log-probabilities of given tokens from a server, by an echo or one forced token at a time.

A `Span` is token ids, of which the last `scored` are to be scored. A scorer's `path` names its method.
"""

import itertools
import math
import re
from collections.abc import Sequence

from ovbench.features.servers.connection import ServerError
from ovbench.features.servers.requests import Body, sampling_fields
from ovbench.features.servers.server import Server
from ovbench.features.servers.wire import Echo, EchoedTokens, GeneratedToken, LlamaCompletion
from ovbench.pipelines.text.protocols import LogProbs, Span
from ovbench.schema.case import Sampling
from ovbench.schema.errors import UnavailableError
from ovbench.schema.text import excerpt

_CANNOT_SCORE = "Use llama-server, vLLM or OpenVINO Model Server, or score the model's files."
_FORCING_BIAS = 1000.0
# How many of the likeliest tokens are asked for, before the whole vocabulary is.
_LIST_LENGTHS = (64, 4096)
_LARGEST_VOCABULARY = 2**20
# A part of a text: short enough for any context, and cut before a lone space, where tokenizers cut too.
_TEXT_PART = re.compile(r".{1,1500}\Z|.{0,1499}\S(?= \S)|.{1,1500}", re.DOTALL)
# What a token decodes to if it holds only part of a character.
_REPLACEMENT = "\ufffd"


class EchoScorer:
    """Scores a span by having the server echo its ids, each with its log-probability."""

    path = "echo"

    def __init__(self, server: Server) -> None:
        self._server = server

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        return [self._score(span) for span in spans]

    def _score(self, span: Span) -> LogProbs:
        echoed = _echo(self._server, span.ids)
        if len(echoed.tokens) != len(span.ids):
            raise UnavailableError(f"the server echoed {len(echoed.tokens):,} of {len(span.ids):,} tokens.")
        return _last_log_probs(echoed, span.scored)


class ForcingScorer:
    """Scores a span on llama-server, by making it generate each token in turn.

    llama-server ignores echo, but reports a generated token's probability as it was before sampling. A
    logit bias forces each token, and the prompt cache keeps the work linear. A grammar of token ids would
    force a whole span at once, but the server aborts if one of those tokens is only part of a character.
    """

    path = "forced-continuation"

    def __init__(self, server: Server) -> None:
        assert server.prompter
        self._server = server
        self._decode = server.prompter.decode
        self._ordinary_token = server.prompter.encode("a")[-1]
        self._is_whole_text: dict[int, bool] = {}
        """By token id, whether it decodes to whole characters."""

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        return [self._score(span) for span in spans]

    def _score(self, span: Span) -> LogProbs:
        log_probs = []
        for position in range(len(span.ids) - span.scored, len(span.ids)):
            log_probs.append(self._log_prob(span.ids[:position], span.ids[position]))
        return tuple(log_probs)

    def _log_prob(self, context: Sequence[int], token: int) -> float | None:
        """Return a token's log-probability after a context, or None if that is not finite."""
        if token not in self._is_whole_text:
            self._is_whole_text[token] = _REPLACEMENT not in self._decode([token])
        if self._is_whole_text[token]:
            generated = self._force(context, token, list_length=1)
            if generated.id == token:
                return _finite(generated.logprob)
        # Forcing part of a character gives no probability, or the status 500. So force an ordinary token, and
        # look for the wanted one among the likeliest at that position.
        vocabulary_size = self._server.served.model.vocab_size or _LARGEST_VOCABULARY
        for list_length in (*_LIST_LENGTHS, vocabulary_size):
            generated = self._force(context, self._ordinary_token, list_length)
            for alternative in generated.top_logprobs:
                if alternative.id == token:
                    return _finite(alternative.logprob)
        raise UnavailableError(f"the server gives no probability for token {token}.")

    def _force(self, context: Sequence[int], token: int, list_length: int) -> GeneratedToken:
        """Make the server write a token after a context, and list the `list_length` likeliest ones there."""
        server = self._server
        body = {
            "prompt": context,
            "n_predict": 1,
            "n_probs": list_length,
            "post_sampling_probs": False,
            "backend_sampling": False,
            "logit_bias": [[token, _FORCING_BIAS]],
            "cache_prompt": True,
            "response_fields": ["completion_probabilities"],
            **sampling_fields(server.served, Sampling()),
        }
        answer = server.post(f"{server.root}/completion", LlamaCompletion, body, timeout_s=None)
        if not answer.completion_probabilities:
            raise UnavailableError(f"the server gives no probability for token {token}.")
        return answer.completion_probabilities[0]


class EchoedText:
    """A tokenizer and scorer for a server that takes only text.

    It learns how the server splits a text from its echo, and numbers the pieces as it meets them. So its ids
    mean nothing outside this process.
    """

    path = "echo"

    def __init__(self, server: Server) -> None:
        self._server = server
        self._ids: dict[str, int] = {}
        self._pieces: list[str] = []

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Turn text into ids, never with special tokens: the server adds those to every text it scores."""
        pieces = []
        for part in _TEXT_PART.findall(text):
            pieces += self._split(part)
        for piece in pieces:
            if piece not in self._ids:
                self._ids[piece] = len(self._pieces)
                self._pieces.append(piece)
        return [self._ids[piece] for piece in pieces]

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        if any(token >= len(self._pieces) for token in ids):
            raise UnavailableError("this server takes no token ids, and turns none into text.")
        return "".join(self._pieces[token] for token in ids)

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        return [self._score(span) for span in spans]

    def _score(self, span: Span) -> LogProbs:
        """Score a span as text, and raise if the server splits its scored end otherwise than before."""
        text = self.decode(span.ids)
        expected = [self._pieces[token] for token in span.targets]
        echoed = _echo(self._server, text)
        pieces = pieces_of(text, echoed.tokens) or []
        scored_pieces = pieces[len(pieces) - span.scored :]
        has_context = len(echoed.tokens) > span.scored
        if not has_context or scored_pieces != expected:
            raise UnavailableError(
                f'this server takes only text, and split "{excerpt("".join(expected))}" into other tokens '
                "than before."
            )
        return _last_log_probs(echoed, span.scored)

    def _split(self, text: str) -> list[str]:
        """Split a text as the server's tokenizer does."""
        pieces = pieces_of(text, _echo(self._server, text).tokens)
        if pieces is None:
            raise UnavailableError(
                f'this server lends no tokenizer, and its echo of "{excerpt(text)}" is not that text.'
            )
        return pieces


def pieces_of(text: str, tokens: Sequence[str]) -> list[str] | None:
    """Return the part of `text` that each token covers, without any BOS, or None if they do not spell it.

    Each token was decoded alone, so it may have lost a leading space, or be part of a character. Of the
    tokens that make up characters together, the last covers them.
    """
    # The first token may be a BOS. If it is empty, that is the likelier reading.
    readings = [tokens, tokens[1:]]
    if tokens and not tokens[0]:
        readings.reverse()
    for reading in readings:
        pieces = _align(text, reading)
        if pieces is not None:
            return pieces
    return None


def _align(text: str, tokens: Sequence[str]) -> list[str] | None:
    """Cut a text into one piece for each token, or return None if the tokens do not spell all of it."""
    pieces = []
    position = 0
    for token, next_token in itertools.zip_longest(tokens, tokens[1:]):
        if _REPLACEMENT in token:
            piece = _piece_of_partial_token(text, position, next_token)
        else:
            piece = _piece_of_whole_token(text, position, token)
        if piece is None:
            return None
        pieces.append(piece)
        position += len(piece)
    return pieces if position == len(text) else None


def _piece_of_whole_token(text: str, position: int, token: str) -> str | None:
    """Return the token as the text has it at this position, perhaps after a space, or else None."""
    if token and text.startswith(token, position):
        return token
    if text.startswith(f" {token}", position):
        return f" {token}"
    return None


def _piece_of_partial_token(text: str, position: int, next_token: str | None) -> str | None:
    """Return the text that a token with part of a character covers, or None if the next token is absent.

    The last of several such tokens covers all up to the next token, and the others cover nothing.
    """
    if next_token is None:
        return text[position:]
    if _REPLACEMENT in next_token:
        return ""
    # The next token cannot start before the character that was split, which is not ASCII.
    split_character = position
    while split_character < len(text) and text[split_character].isascii():
        split_character += 1
    end = text.find(next_token, split_character + 1)
    if end < 0:
        return None
    return text[position:end]


def _echo(server: Server, prompt: str | Sequence[int]) -> EchoedTokens:
    """Have the server echo a prompt, and return the prompt's tokens, each with its log-probability."""
    # No new token is needed, but some servers read a max_tokens of 0 as no limit.
    new_tokens = 1 if server.kind in ("plain", "ollama") else 0
    body: Body = {"prompt": prompt, "max_tokens": new_tokens, "echo": True, "logprobs": 1}
    body |= sampling_fields(server.served, Sampling())
    try:
        answer = server.post(f"{server.base}/completions", Echo, body, timeout_s=None)
    except ServerError as error:
        if error.not_offered:
            raise UnavailableError(f"this server echoes no prompt: {error.cause}", _CANNOT_SCORE) from None
        raise
    echoed = answer.choices[0].logprobs or EchoedTokens()
    if answer.usage and answer.usage.prompt_tokens:
        length = answer.usage.prompt_tokens
    else:
        length = len(echoed.tokens) - new_tokens
    if server.kind == "model-server" and 0 < len(echoed.tokens) < length:
        raise UnavailableError(
            f"the server echoed {len(echoed.tokens):,} of {length:,} tokens, as it does after a cache hit.",
            "Start it with --enable_prefix_caching false.",
        )
    # A server that ignores echo gives the log-probability of its own token, and no error.
    covers_prompt = 1 <= length <= len(echoed.tokens)
    if not covers_prompt or len(echoed.token_logprobs) != len(echoed.tokens):
        raise UnavailableError("this server gives no log-probabilities of a prompt.", _CANNOT_SCORE)
    return EchoedTokens(tokens=echoed.tokens[:length], token_logprobs=echoed.token_logprobs[:length])


def _last_log_probs(echoed: EchoedTokens, count: int) -> LogProbs:
    return tuple(map(_finite, echoed.token_logprobs[len(echoed.tokens) - count :]))


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
