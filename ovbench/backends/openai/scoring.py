"""Log-probabilities of given tokens from a server: echoed where it can, else one forced token at a time."""

import math
from collections.abc import Sequence

from ovbench.backends.openai.connection import ServerError
from ovbench.backends.openai.requests import Body, sampling_fields
from ovbench.backends.openai.server import Server
from ovbench.backends.openai.wire import Echo, EchoedTokens, Forced, Likelihood
from ovbench.schema.case import Sampling
from ovbench.schema.errors import UnavailableError
from ovbench.schema.scoring import LogProbs, Span

_CANNOT_SCORE = "Use llama-server, vLLM or OpenVINO Model Server, or score the model's files."
_BIAS = 1000.0
_LIST_LENGTHS = (64, 4096)


def echo(server: Server, prompt: str | Sequence[int]) -> EchoedTokens:
    """The prompt's tokens, each with its log-probability."""
    # Some servers take 0 for no limit.
    new_tokens = 1 if server.served.kind in ("plain", "ollama") else 0
    body: Body = {"model": server.found.listed.id, "prompt": prompt, "max_tokens": new_tokens}
    body |= {"echo": True, "logprobs": 1, **sampling_fields(server.served, Sampling())}
    try:
        answer = server.connection.ask(f"{server.found.base}/completions", Echo, body, timeout_s=None)
    except ServerError as error:
        if error.not_offered:
            raise UnavailableError(f"this server echoes no prompt: {error.cause}", _CANNOT_SCORE) from None
        raise
    echoed = answer.choices[0].logprobs or EchoedTokens()
    length = (answer.usage and answer.usage.prompt_tokens) or len(echoed.tokens) - new_tokens
    if server.served.kind == "model-server" and 0 < len(echoed.tokens) < length:
        raise UnavailableError(
            f"the server echoed {len(echoed.tokens):,} of {length:,} tokens, as it does after a cache hit.",
            "Start it with --enable_prefix_caching false.",
        )
    # A server that ignores echo gives the log-probability of its own token, and no error.
    if length < 1 or not length <= len(echoed.tokens) == len(echoed.token_logprobs):
        raise UnavailableError("this server gives no log-probabilities of a prompt.", _CANNOT_SCORE)
    return EchoedTokens(tokens=echoed.tokens[:length], token_logprobs=echoed.token_logprobs[:length])


def last_log_probs(echoed: EchoedTokens, count: int) -> LogProbs:
    return tuple(map(_finite, echoed.token_logprobs[len(echoed.tokens) - count :]))


class EchoScorer:
    path = "echo"

    def __init__(self, server: Server) -> None:
        self._server = server

    def score(self, spans: Sequence[Span]) -> list[LogProbs]:
        return [self._score(span) for span in spans]

    def _score(self, span: Span) -> LogProbs:
        echoed = echo(self._server, span.ids)
        if len(echoed.tokens) != len(span.ids):
            raise UnavailableError(f"the server echoed {len(echoed.tokens):,} of {len(span.ids):,} tokens.")
        return last_log_probs(echoed, span.scored)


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
            self._is_whole[token] = "\ufffd" not in self._decode([token])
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
            "model": server.found.listed.id,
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
        answer = server.connection.ask(f"{server.found.root}/completion", Forced, body, timeout_s=None)
        if not answer.completion_probabilities:
            raise UnavailableError(f"the server gives no probability for token {token}.")
        return answer.completion_probabilities[0]


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
