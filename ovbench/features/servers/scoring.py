"""Log-probabilities of given tokens from a server: echoed where it can, else one forced token at a time."""

import math
import re
from collections.abc import Sequence

from ovbench.features.servers.connection import ServerError
from ovbench.features.servers.requests import Body, sampling_fields
from ovbench.features.servers.server import Server
from ovbench.features.servers.wire import Echo, EchoedTokens, Forced, Likelihood
from ovbench.pipelines.text.protocols import LogProbs, Span
from ovbench.schema.case import Sampling
from ovbench.schema.errors import UnavailableError
from ovbench.schema.text import excerpt

_CANNOT_SCORE = "Use llama-server, vLLM or OpenVINO Model Server, or score the model's files."
_BIAS = 1000.0
_LIST_LENGTHS = (64, 4096)
# Short enough for any context, and cut before a lone space, where tokenizers cut too.
_PART = re.compile(r".{1,1500}\Z|.{0,1499}\S(?= \S)|.{1,1500}", re.DOTALL)
_BROKEN = "\ufffd"


class EchoScorer:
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
    """llama-server ignores echo, but reports a generated token's probability as it was before sampling.

    A logit bias forces each token, and its prompt cache keeps the work linear. A grammar of token ids
    would force a whole span at once, but one that holds part of a character aborts the server.
    """

    path = "forced-continuation"

    def __init__(self, server: Server) -> None:
        assert server.prompter
        self._server = server
        self._decode = server.prompter.decode
        self._harmless = server.prompter.encode("a")[-1]
        self._is_whole: dict[int, bool] = {}

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        return [
            tuple(
                self._log_prob(span.ids[:position], span.ids[position])
                for position in range(len(span.ids) - span.scored, len(span.ids))
            )
            for span in spans
        ]

    def _log_prob(self, context: Sequence[int], token: int) -> float | None:
        if token not in self._is_whole:
            self._is_whole[token] = _BROKEN not in self._decode([token])
        if self._is_whole[token]:
            forced = self._force(context, token, 1)
            if forced.id == token:
                return _finite(forced.logprob)
        # Part of a character loses its entry, or gets a 500. It does stand in another token's list.
        for length in (*_LIST_LENGTHS, self._server.served.model.vocab_size or 2**20):
            for listed in self._force(context, self._harmless, length).top_logprobs:
                if listed.id == token:
                    return _finite(listed.logprob)
        raise UnavailableError(f"the server gives no probability for token {token}.")

    def _force(self, context: Sequence[int], token: int, listed: int) -> Likelihood:
        server = self._server
        body = {
            "prompt": context,
            "n_predict": 1,
            "n_probs": listed,
            "post_sampling_probs": False,
            "backend_sampling": False,
            "logit_bias": [[token, _BIAS]],
            "cache_prompt": True,
            "response_fields": ["completion_probabilities"],
            **sampling_fields(server.served, Sampling()),
        }
        answer = server.post(f"{server.root}/completion", Forced, body, timeout_s=None)
        if not answer.completion_probabilities:
            raise UnavailableError(f"the server gives no probability for token {token}.")
        return answer.completion_probabilities[0]


class EchoedText:
    """Tokenizer and scorer for a server that takes only text. Its ids mean nothing outside this process."""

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
        echoed = _echo(self._server, text)
        pieces = pieces_of(text, echoed.tokens) or []
        if len(echoed.tokens) <= span.scored or pieces[len(pieces) - span.scored :] != expected:
            raise UnavailableError(
                f'this server takes only text, and split "{excerpt("".join(expected))}" into other tokens '
                "than before."
            )
        return _last_log_probs(echoed, span.scored)

    def _split(self, text: str) -> list[str]:
        if (pieces := pieces_of(text, _echo(self._server, text).tokens)) is None:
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


def _echo(server: Server, prompt: str | Sequence[int]) -> EchoedTokens:
    """The prompt's tokens, each with its log-probability."""
    # Some servers take 0 for no limit.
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
    length = (answer.usage and answer.usage.prompt_tokens) or len(echoed.tokens) - new_tokens
    if server.kind == "model-server" and 0 < len(echoed.tokens) < length:
        raise UnavailableError(
            f"the server echoed {len(echoed.tokens):,} of {length:,} tokens, as it does after a cache hit.",
            "Start it with --enable_prefix_caching false.",
        )
    # A server that ignores echo gives the log-probability of its own token, and no error.
    if length < 1 or not length <= len(echoed.tokens) == len(echoed.token_logprobs):
        raise UnavailableError("this server gives no log-probabilities of a prompt.", _CANNOT_SCORE)
    return EchoedTokens(tokens=echoed.tokens[:length], token_logprobs=echoed.token_logprobs[:length])


def _last_log_probs(echoed: EchoedTokens, count: int) -> LogProbs:
    return tuple(map(_finite, echoed.token_logprobs[len(echoed.tokens) - count :]))


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
