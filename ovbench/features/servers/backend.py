"""The backend for a model on a server: one streamed request for each generation, timed on our clock.

Some servers have endpoints for their tokenizer and chat template, and `Server.prompter` then uses them. The
others can be sent only text, and a prompt's length is learned from the usage that they report.
Filler is text that is added to a prompt to reach the length that --input-tokens or --depth asks for.
"""

from collections.abc import Sequence

import psutil

from ovbench.features.servers.connection import CutError, ServerError
from ovbench.features.servers.endings import EndFinder
from ovbench.features.servers.processes import cpu_s, cpu_s_since, server_processes
from ovbench.features.servers.requests import (
    ServerRequest,
    check_supported,
    new_salt,
    prefix_of,
    raw_text,
    with_prefix,
)
from ovbench.features.servers.scoring import EchoedText, EchoScorer, ForcingScorer
from ovbench.features.servers.server import Server
from ovbench.features.servers.sizing import characters_for, filler_text
from ovbench.features.servers.stream import Reply
from ovbench.features.servers.thinking import may_have_special_marks, with_special_marks
from ovbench.features.servers.tool_check import ToolCheck
from ovbench.pipelines.text.prompting import abridged, check_context
from ovbench.pipelines.text.protocols import LogitSource, Scorer, Submitter
from ovbench.pipelines.text.rules import why_workload_is_impossible
from ovbench.pipelines.text.streams import hides_its_end
from ovbench.pipelines.text.thought import PROMPT_END_TOKENS
from ovbench.pipelines.text.tools import refuse_tools_without_template
from ovbench.schema.backend import Backend, Demand, TextSink, TurnInput
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Formatting, Message, Workload
from ovbench.schema.description import Description
from ovbench.schema.errors import InputError, UnavailableError
from ovbench.schema.machine import Device
from ovbench.schema.trial import Generation

_SIZING_TIMEOUT_S = 600.0
# It stands in for the random number that each timed prompt will start with, and has as many tokens.
_SAMPLE_PREFIX = prefix_of("482915")


class ServerBackend:
    """Runs the trials of one case, whose model is the address of a server."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._server = Server(case.model.source)
        if case.model.content_hash not in (None, self._server.served.model.content_hash):
            raise ServerError(
                f"the server had {case.model.name} when this run began, and now has another model.",
                "Leave a server as it is while it is measured.",
            )
        prompter = self._server.prompter
        self._echoed_text = EchoedText(self._server)
        tokenizer = prompter or self._echoed_text
        self.encode = tokenizer.encode
        self.decode = tokenizer.decode
        self._end_finder = EndFinder(self._server, prompter) if prompter else None
        self._tool_check = ToolCheck(self._reported_tokens)
        self._processes: list[psutil.Process] = []
        self._filler_lengths: dict[str, int] = {}
        """The characters of filler that were found to give a length, by a hash of what was asked for."""
        self._keeps_cache = case.prefix_cache
        self._varies_prompts = self._server.always_caches and not case.prefix_cache
        """Whether each prompt gets a new number before it, as the only way to defeat the server's cache."""
        self._salt: str | None = None
        """Requests with the same salt may share the server's prompt cache."""

    def describe(self) -> Description:
        return self._server.description.model_copy(
            update={"prefix_cache": self._keeps_cache, "varies_prompts": self._varies_prompts}
        )

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        """Return the text that the server's chat template makes of a conversation."""
        if self._server.prompter:
            return self._server.prompter.render(formatting, messages, reply=reply)
        if formatting.raw:
            return raw_text(messages)
        raise UnavailableError("this server does not show what its chat template makes of a conversation.")

    def prepare(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        """Check that the server can run a workload, and make the prompt that its requests will carry."""
        served = self._server.served
        if reason := why_workload_is_impossible(self._case, workload, None):
            raise reason
        check_supported(served, workload)
        # The stop tokens are looked up now, so that no timed request has to wait for them.
        self._server.stop_tokens(workload)
        has_length = workload.input_tokens or workload.depth
        if has_length:
            least_tokens = (workload.input_tokens or 1) + workload.depth
            check_context(workload, least_tokens, served.model.context_length)
        if not self._server.prompter:
            return self._prepare_as_text(workload, messages)

        prepared = self._server.prompter.prepare(workload, messages)
        ids = prepared.token_ids
        # llama-server would not refuse an answer that overruns its context, but cut it short.
        check_context(workload, len(ids), served.model.context_length)
        # llama-server's chat endpoint drops a special token before it looks for stops.
        chat_would_miss_stops = served.kind == "llama-server" and workload.stop_tokens
        if has_length or workload.max_input_tokens or chat_would_miss_stops:
            prompt = TurnInput(token_ids=ids, templated=not workload.formatting.raw, made_up=prepared.made_up)
        else:
            prompt = _text_prompt(workload, messages, ids)
        return prompt.model_copy(update={"ending": self.decode(ids[-PROMPT_END_TOKENS:])})

    def load(self, demand: Demand) -> None:
        """Get ready for the trials. The server has loaded its model already."""
        self._keeps_cache = self._case.prefix_cache or demand.keep_history
        self._processes = server_processes(self._server.connection.address)

    def forget(self) -> None:
        """Keep the next request from using anything that earlier ones left in the server's cache."""
        self._salt = None

    def generate(self, workload: Workload, prepared: TurnInput, sink: TextSink | None = None) -> Generation:
        """Send one timed request. `sink` gets the text as it comes, and cancels it by returning False."""
        has_only_ids = prepared.messages is None and prepared.text is None
        if has_only_ids and not self._server.prompter:
            prepared = prepared.model_copy(update={"text": self.decode(prepared.token_ids)})
        starts_cold = self._salt is None or not self._keeps_cache
        if starts_cold:
            self._salt = new_salt()
        request = self._server.request(workload, prepared, self._salt, first=starts_cold)
        cpu_before_s = cpu_s(self._processes)
        reply = Reply(request, self._server.connection.credentials)
        generation = self._send(request, reply, sink, prepared.silence_limit_s)

        # An answer of fixed length runs past its end token, and the server does not say where that was.
        if self._end_finder and hides_its_end(generation) and generation.outputs[0].token_ids:
            generation = self._end_finder.mark_end(generation, workload, reply)
        if may_have_special_marks(generation, reply.pieces):
            generation = with_special_marks(generation, reply.pieces, prepared.token_ids, self._server)
        if request.kind == "ollama":
            generation = self._with_counted_prompt(generation, workload, prepared)
        assert generation.exchange
        server_cpu_s = cpu_s_since(self._processes, cpu_before_s)
        exchange = generation.exchange.model_copy(update={"server_cpu_s": server_cpu_s})
        return generation.model_copy(update={"exchange": exchange})

    def scorer(self) -> Scorer:
        """Choose how to get log-probabilities from this server."""
        if not self._server.prompter:
            return self._echoed_text
        if self._server.kind == "llama-server":
            return ForcingScorer(self._server)
        return EchoScorer(self._server)

    def logit_source(self) -> LogitSource:
        raise UnavailableError("a server does not give the logits of its whole vocabulary.")

    def submitter(self, demand: Demand) -> Submitter:
        """Make the client that sends many requests at once, for a load test."""
        # Only here, since importing aiohttp takes a fifth of a second.
        from ovbench.features.servers.concurrent import ServerSubmitter

        return ServerSubmitter(self._server, prefix_cache=self._case.prefix_cache)

    def _with_counted_prompt(
        self, generation: Generation, workload: Workload, prepared: TurnInput
    ) -> Generation:
        """Ask Ollama again for the prompt's length, if its count was missing or included the reasoning."""
        assert generation.exchange
        if not generation.exchange.counts_estimated or generation.outputs[0].finish_reason == "cancelled":
            return generation
        request = self._server.request(_for_one_token(workload), prepared, self._salt)
        input_tokens = self._send_untimed(request).input_tokens
        return generation.model_copy(update={"input_tokens": input_tokens})

    def _send_untimed(self, request: ServerRequest) -> Generation:
        """Send a request that only serves to count a prompt's tokens."""
        reply = Reply(request, self._server.connection.credentials)
        return self._send(request, reply, sink=None, timeout_s=_SIZING_TIMEOUT_S)

    def _send(
        self, request: ServerRequest, reply: Reply, sink: TextSink | None, timeout_s: float | None = None
    ) -> Generation:
        """Send a request and stream its bytes into `reply`, until it ends or `sink` cancels it."""
        connection = self._server.connection
        credentials = connection.credentials
        cancelled = False
        unshown = ""
        try:
            with connection.exchange(request.url, request.body, timeout_s) as stream:
                for data in stream:
                    unshown += reply.feed(data, connection.elapsed_ms())
                    if sink:
                        # The text's last characters are held back while they could begin the API key.
                        length = credentials.safe_length(unshown)
                        if length:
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

    def _prepare_as_text(self, workload: Workload, messages: Sequence[Message]) -> TurnInput:
        """Make the prompt for a server without a tokenizer.

        If each timed request will get a number before it, `as_written` holds the prompt for use without one.
        """
        if workload.formatting.raw:
            refuse_tools_without_template(workload.formatting, messages)
        else:
            self._tool_check.refuse_dropped_tools(workload)
        # With the prefix cache too, a replay must not find its turns there from an earlier repeat.
        varies_replay = workload.is_replay and self._server.always_caches
        takes_prefix = (self._varies_prompts or varies_replay) and not workload.interactive
        prefix = _SAMPLE_PREFIX if takes_prefix else ""
        sized = self._sized(workload, messages, prefix)
        as_written = None
        if takes_prefix:
            as_written = _text_prompt(workload, self._sized(workload, messages))
        made_up = abridged(sized[-1].content) if workload.input_tokens else None
        return _text_prompt(workload, sized).model_copy(update={"as_written": as_written, "made_up": made_up})

    def _sized(self, workload: Workload, messages: Sequence[Message], prefix: str = "") -> Sequence[Message]:
        """Put filler into the first question, so that the prompt has the length that the workload asks for.

        The `prefix` counts towards that length, but is added only when a request is built.
        """
        if not (workload.input_tokens or workload.depth):
            return messages
        roles = [message.role for message in messages]
        opening_length = roles.index("user") + 1
        opening = messages[:opening_length]
        key = content_id(
            workload.prompt.id, workload.input_tokens, workload.depth, workload.formatting, prefix
        )
        if key not in self._filler_lengths:
            self._filler_lengths[key] = self._find_filler_length(workload, opening, prefix)
        return [*_with_filler(workload, opening, self._filler_lengths[key]), *messages[opening_length:]]

    def _find_filler_length(self, workload: Workload, opening: Sequence[Message], prefix: str) -> int:
        """Find by trial requests how many characters of filler give `opening` the workload's length."""

        def tokens_with(characters: int) -> int:
            return self._count_tokens(workload, _with_filler(workload, opening, characters), prefix)

        least = tokens_with(1)
        if workload.input_tokens and workload.input_tokens + workload.depth < least:
            frame = "the template and the number that defeats the cache are" if prefix else "the template is"
            raise InputError(
                f"--input-tokens {workload.input_tokens} leaves no room for text: "
                f"{frame} {least - 1} tokens.",
                f"Ask for {least} or more, or use --raw.",
            )
        prompt_tokens = workload.input_tokens or self._count_tokens(workload, opening, prefix)
        return characters_for(prompt_tokens + workload.depth, tokens_with, least)

    def _count_tokens(self, workload: Workload, messages: Sequence[Message], prefix: str) -> int:
        """Learn a prompt's length from the server, or raise InputError if it does not tell."""
        prompt = with_prefix(_text_prompt(workload, messages), prefix)
        tokens = self._reported_tokens(workload, prompt)
        if tokens is None:
            raise InputError(
                "this server neither lends its tokenizer nor reports usage, so no prompt's length is known.",
                "Give prompts with -p or --prompts, and leave out --input-tokens and --depth.",
            )
        return tokens

    def _reported_tokens(self, workload: Workload, prompt: TurnInput) -> int | None:
        """Return a prompt's length from the usage of a one-token answer, or None if none is reported."""
        generation = self._send_untimed(self._server.request(_for_one_token(workload), prompt))
        if generation.exchange and generation.exchange.counts_estimated:
            return None
        return generation.input_tokens


def list_devices() -> list[Device]:
    """Answer the worker, which asks every backend for its devices. A server shows none."""
    return []


def check_case(case: Case) -> None:
    """Accept any case, since a server's case has no settings of its own."""


def open_backend(case: Case, location: str) -> Backend:
    return ServerBackend(case)


def _for_one_token(workload: Workload) -> Workload:
    return workload.model_copy(update={"mode": "eos", "max_new_tokens": 1})


def _text_prompt(workload: Workload, messages: Sequence[Message], ids: tuple[int, ...] = ()) -> TurnInput:
    """Make a prompt that is sent as messages, or with --raw as text. Any `ids` are kept, but not sent."""
    if workload.formatting.raw:
        return TurnInput(token_ids=ids, templated=False, text=raw_text(messages))
    return TurnInput(token_ids=ids, templated=True, messages=tuple(messages), tools=workload.formatting.tools)


def _with_filler(workload: Workload, opening: Sequence[Message], characters: int) -> list[Message]:
    """Rewrite the question that ends `opening` with so many characters of filler.

    For --input-tokens, the question itself is repeated or cut. For --depth alone, the filler goes before it.
    """
    *earlier, question = opening
    if workload.input_tokens:
        content = filler_text(question.content, characters)
    else:
        filler = filler_text(workload.filler or question.content, characters)
        content = f"{filler}\n\n{question.content}"
    return [*earlier, Message(role="user", content=content)]
