"""A Backend on a server: a streamed request for each generation, timed on our clock."""

from collections.abc import Callable, Sequence

import psutil

from ovbench.features.servers.connection import CutError, ServerError
from ovbench.features.servers.endings import Endings
from ovbench.features.servers.requests import ServerRequest, check_supported, new_salt, prefix_of, with_prefix
from ovbench.features.servers.scoring import EchoedText, EchoScorer, ForcingScorer
from ovbench.features.servers.server import Server, cpu_s, cpu_s_since, raw_text
from ovbench.features.servers.stream import Reply
from ovbench.pipelines.text.metrics import hides_its_end
from ovbench.pipelines.text.prompting import abridged, check_context
from ovbench.pipelines.text.protocols import LogitSource, Scorer, Submitter
from ovbench.pipelines.text.rules import why_workload_is_impossible
from ovbench.schema.backend import Backend, Demand, TextSink, TurnInput
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Formatting, Message, Workload
from ovbench.schema.description import Description
from ovbench.schema.errors import InputError, UnavailableError
from ovbench.schema.machine import Device
from ovbench.schema.trial import Generation

_SIZING_TIMEOUT_S = 600.0
_ANY_PREFIX = prefix_of("482915")
_CHARACTERS_PER_TOKEN = 4
_MOST_TRIES = 24


class ServerBackend:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._server = Server(case.model.source)
        if case.model.content_hash not in (None, self._server.served.model.content_hash):
            raise ServerError(
                f"the server had {case.model.name} when this run began, and now has another model.",
                "Leave a server as it is while it is measured.",
            )
        self._echoed = EchoedText(self._server)
        tokenizer = self._server.prompter or self._echoed
        self.encode, self.decode = tokenizer.encode, tokenizer.decode
        self._endings = Endings(self._server, self._server.prompter) if self._server.prompter else None
        self._processes: list[psutil.Process] = []
        self._lengths: dict[str, int] = {}
        self._keeps_cache = case.prefix_cache
        self._varies_prompts = self._server.always_caches and not case.prefix_cache
        self._salt: str | None = None

    def describe(self) -> Description:
        return self._server.description.model_copy(
            update={"prefix_cache": self._keeps_cache, "varies_prompts": self._varies_prompts}
        )

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        if self._server.prompter:
            return self._server.prompter.render(formatting, messages, reply=reply)
        if formatting.raw:
            return raw_text(messages)
        raise UnavailableError("this server does not show what its chat template makes of a conversation.")

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        served, prompter = self._server.served, self._server.prompter
        if reason := why_workload_is_impossible(self._case, workload, None):
            raise reason
        check_supported(served, workload)
        self._server.stop_tokens(workload)
        has_length = workload.input_tokens or workload.depth
        if has_length:
            check_context(
                workload, (workload.input_tokens or 1) + workload.depth, served.model.context_length
            )
        if not prompter:
            prefix = _ANY_PREFIX if self._varies_prompts and not workload.interactive else ""
            sized = self._sized(workload, messages, prefix)
            timed = _as_written(workload, sized)
            written = _as_written(workload, self._sized(workload, messages)) if prefix else None
            made_up = abridged(sized[-1].content) if workload.input_tokens else None
            return timed.model_copy(update={"as_written": written, "made_up": made_up})
        prepared = prompter.prepare(workload, messages)
        ids = prepared.token_ids
        # llama-server would answer 200, with fewer tokens.
        check_context(workload, len(ids), served.model.context_length)
        # llama-server's chat endpoint drops a special token before it looks for stops.
        stops_unseen = served.kind == "llama-server" and workload.stop_tokens
        if has_length or workload.max_input_tokens or stops_unseen:
            return TurnInput(token_ids=ids, templated=not workload.formatting.raw, made_up=prepared.made_up)
        return _as_written(workload, messages, ids)

    def load(self, demand: Demand) -> None:
        self._keeps_cache = self._case.prefix_cache or demand.keep_history
        self._processes = self._server.processes()

    def forget(self) -> None:
        self._salt = None

    def generate(self, workload: Workload, prepared: TurnInput, sink: TextSink | None = None) -> Generation:
        if not self._server.prompter and prepared.messages is None and prepared.text is None:
            prepared = prepared.model_copy(update={"text": self.decode(prepared.token_ids)})
        first = self._salt is None or not self._keeps_cache
        self._salt = new_salt() if first else self._salt
        request = self._server.request(workload, prepared, self._salt, first=first)
        before_s = cpu_s(self._processes)
        reply = Reply(request, self._server.connection.credentials)
        generation = self._send(request, reply, sink)
        if self._endings and hides_its_end(generation) and generation.outputs[0].token_ids:
            generation = self._endings.marked(generation, workload, reply.pieces)
        if request.kind == "ollama":
            generation = self._with_counted_prompt(generation, workload, prepared)
        assert generation.exchange
        used_s = cpu_s_since(self._processes, before_s)
        exchange = generation.exchange.model_copy(update={"server_cpu_s": used_s})
        return generation.model_copy(update={"exchange": exchange})

    def scorer(self) -> Scorer:
        if not self._server.prompter:
            return self._echoed
        forcing = self._server.kind == "llama-server"
        return ForcingScorer(self._server) if forcing else EchoScorer(self._server)

    def logit_source(self) -> LogitSource:
        raise UnavailableError("a server does not give the logits of its whole vocabulary.")

    def submitter(self, demand: Demand) -> Submitter:
        # Only here, since importing aiohttp takes a fifth of a second.
        from ovbench.features.servers.concurrent import ServerSubmitter

        return ServerSubmitter(self._server, prefix_cache=self._case.prefix_cache)

    def _with_counted_prompt(
        self, generation: Generation, workload: Workload, prepared: TurnInput
    ) -> Generation:
        """Ask Ollama for the prompt's length where it counted none, or counted its own reasoning in."""
        assert generation.exchange
        if not generation.exchange.counts_estimated or generation.outputs[0].finish_reason == "cancelled":
            return generation
        counted = self._one_token(self._server.request(_brief(workload), prepared, self._salt))
        return generation.model_copy(update={"input_tokens": counted.input_tokens})

    def _one_token(self, request: ServerRequest) -> Generation:
        reply = Reply(request, self._server.connection.credentials)
        return self._send(request, reply, None, _SIZING_TIMEOUT_S)

    def _send(
        self, request: ServerRequest, reply: Reply, sink: TextSink | None, timeout_s: float | None = None
    ) -> Generation:
        connection, credentials = self._server.connection, self._server.connection.credentials
        cancelled, unshown = False, ""
        try:
            with connection.exchange(request.url, request.body, timeout_s) as pieces:
                for piece in pieces:
                    unshown += reply.feed(piece, connection.elapsed_ms())
                    if sink and (length := credentials.safe_length(unshown)):
                        cancelled = not sink(credentials.hide_in_text(unshown[:length]))
                        unshown = unshown[length:]
                    if cancelled or reply.done:
                        break
                e2e_ms = connection.elapsed_ms()
        except CutError:
            reply.raise_trailing_error(connection.elapsed_ms())
            raise
        generation = reply.generation(e2e_ms, cancelled=cancelled and not reply.done)
        if sink and unshown:
            sink(credentials.hide_in_text(unshown))
        return generation

    def _sized(self, workload: Workload, messages: Sequence[Message], prefix: str = "") -> Sequence[Message]:
        """The first question, replaced or preceded by as much text as makes the length that was asked for.

        That length has room for a `prefix`, which is not put in.
        """
        if not (workload.input_tokens or workload.depth):
            return messages
        first = next(index for index, message in enumerate(messages) if message.role == "user")
        before, question = messages[:first], messages[first].content

        def opening(characters: int) -> list[Message]:
            if workload.input_tokens:
                return [*before, Message(role="user", content=_filler(question, characters))]
            text = f"{_filler(workload.filler or question, characters)}\n\n{question}"
            return [*before, Message(role="user", content=text)]

        key = content_id(
            workload.prompt.id, workload.input_tokens, workload.depth, workload.formatting, prefix
        )
        if key not in self._lengths:
            least = self._count(workload, opening(1), prefix)
            if workload.input_tokens and workload.input_tokens + workload.depth < least:
                frame = (
                    "the template and the number that defeats the cache are" if prefix else "the template is"
                )
                raise InputError(
                    f"--input-tokens {workload.input_tokens} leaves no room for text: "
                    f"{frame} {least - 1} tokens.",
                    f"Ask for {least} or more, or use --raw.",
                )
            self._lengths[key] = characters_for(
                (workload.input_tokens or self._count(workload, messages[: first + 1], prefix))
                + workload.depth,
                lambda characters: self._count(workload, opening(characters), prefix),
                least,
            )
        return [*opening(self._lengths[key]), *messages[first + 1 :]]

    def _count(self, workload: Workload, messages: Sequence[Message], prefix: str = "") -> int:
        brief = _brief(workload)
        request = self._server.request(brief, with_prefix(_as_written(brief, messages), prefix))
        generation = self._one_token(request)
        if generation.exchange and generation.exchange.counts_estimated:
            raise InputError(
                "this server neither lends its tokenizer nor reports usage, so no prompt's length is known.",
                "Give prompts with -p or --prompts, and leave out --input-tokens and --depth.",
            )
        return generation.input_tokens


def list_devices() -> list[Device]:
    return []


def check_case(case: Case) -> None:
    """A server's case has no settings of its own."""


def open_backend(case: Case, location: str) -> Backend:
    return ServerBackend(case)


def characters_for(wanted: int, tokens_with: Callable[[int], int], least: int) -> int:
    """The length that gives `wanted` tokens, or the nearest count found. One character gives `least`."""
    seen = {1: least}
    low, high = 1, None
    for _ in range(_MOST_TRIES):
        if wanted in seen.values() or (high and high - low < 2):
            break
        if high:
            guess = low + round((high - low) * (wanted - seen[low]) / (seen[high] - seen[low]))
            guess = min(max(guess, low + 1), high - 1)
        else:
            rate = (low - 1) / (seen[low] - least) if seen[low] > least else _CHARACTERS_PER_TOKEN
            # A server that cuts long prompts never gets there, and must not be sent ever longer ones.
            guess = low + max(1, round((wanted - seen[low]) * min(rate, 2 * _CHARACTERS_PER_TOKEN)))
        seen[guess] = tokens_with(guess)
        low, high = (guess, high) if seen[guess] < wanted else (low, guess)
    return min(seen, key=lambda length: abs(seen[length] - wanted))


def _brief(workload: Workload) -> Workload:
    return workload.model_copy(update={"mode": "eos", "max_new_tokens": 1})


def _as_written(workload: Workload, messages: Sequence[Message], ids: tuple[int, ...] = ()) -> TurnInput:
    if workload.formatting.raw:
        return TurnInput(token_ids=ids, templated=False, text=raw_text(messages))
    return TurnInput(token_ids=ids, templated=True, messages=tuple(messages))


def _filler(text: str, characters: int) -> str:
    text += "\n\n"
    return (text * (characters // len(text) + 1))[:characters]
