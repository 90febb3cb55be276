"""From the bytes of a streamed reply, and when each came, to a Generation. No I/O.

Not an SSE library: those drop the lines in which Model Server and older llama-servers send their errors.
"""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import ValidationError

from ovbench.features.servers.connection import ServerError, quoted
from ovbench.features.servers.keys import Credentials
from ovbench.features.servers.requests import ServerRequest, forcing
from ovbench.features.servers.wire import Choice, Chunk, OllamaLine, Usage
from ovbench.schema.description import FirstTokenTime
from ovbench.schema.input_limits import (
    MAX_ERROR_BYTES,
    MAX_STREAM_BYTES,
    MAX_STREAM_BYTES_PER_TOKEN,
    has_too_many_values,
)
from ovbench.schema.text import counted
from ovbench.schema.trial import Exchange, FinishReason, Generation, Output

_MOST_LINES_OF_AN_EVENT = 200
_TEXT_BYTES_PER_TOKEN = 4
_BROKEN_OFF = ("error", "abort", "aborted", "content_filter")
_IGNORED_FIELDS = (":", "event:", "id:", "retry:")
_FIRST_TEXT_AT_TOKEN = 3
_OLLAMA_REPEAT_LIMIT = 30
_OLLAMA_REPEAT_ERROR = "token repeat limit reached"


class Arrival(NamedTuple):
    at_ms: float
    text_bytes: int
    ids: int
    """How many token ids came with it."""
    finishes: bool


class Piece(NamedTuple):
    """What one chunk held."""

    text: str
    content: str
    """The text without any reasoning."""
    ids: Sequence[int]


class Steps(NamedTuple):
    times_ms: tuple[float, ...]
    tokens: tuple[int, ...]
    first_token_time: FirstTokenTime = None


class Reply:
    def __init__(self, request: ServerRequest, credentials: Credentials) -> None:
        self.done = False
        self.pieces: list[Piece] = []
        self._request = request
        self._credentials = credentials
        # vLLM's first chunk repeats the prompt's ids; any other takes a few hundred bytes.
        self._bytes_left = MAX_STREAM_BYTES + MAX_STREAM_BYTES_PER_TOKEN * request.workload.max_new_tokens
        self._unfinished = bytearray()
        self._event: list[str] = []
        self._stray = ""
        self._arrivals: list[Arrival] = []
        self._finish: str | None = None
        self._usage: Usage | None = None
        self._cached_tokens: int | None = None

    def feed(self, data: bytes, at_ms: float) -> str:
        """Returns the text that is new, reasoning included."""
        self._bytes_left -= len(data)
        self._unfinished += data
        if self._bytes_left < 0 or len(self._unfinished) > MAX_STREAM_BYTES:
            raise ServerError(
                f"the server sent over {MAX_STREAM_BYTES >> 20} MiB, far more than the tokens asked for."
            )
        known = len(self.pieces)
        if b"\n" in data:
            *lines, self._unfinished = self._unfinished.split(b"\n")
            for line in lines:
                self._read_line(line.decode(errors="replace"), at_ms)
        return "".join(piece.text for piece in self.pieces[known:])

    def raise_trailing_error(self, at_ms: float) -> None:
        """Once no more can come. An error may lack its line end, and says more than a cut connection."""
        rest, self._unfinished = self._unfinished.decode(errors="replace"), bytearray()
        self._read_line(rest, at_ms)
        if self._stray:
            raise self._error("the server sent this in place of a stream", self._stray)

    def generation(self, e2e_ms: float, *, cancelled: bool = False) -> Generation:
        if not cancelled:
            self.raise_trailing_error(e2e_ms)
            if self._was_cut_for_repeating():
                self._finish = "repetition"
            else:
                self._check_whole()
        request, usage = self._request, self._usage or Usage()
        count = self._output_tokens(usage.completion_tokens)
        output = self._output(count, cancelled)
        if request.kind == "model-server":
            stops = request.workload.mode == "eos" and bool(request.workload.stop_strings)
            steps = held_back_steps(self._arrivals, count, self.pieces[0].text, stop_strings=stops)
        else:
            steps = steps_of(self._arrivals, count, stopped=output.finish_reason == "stop")
        return Generation(
            input_tokens=usage.prompt_tokens or self._estimated_input(),
            outputs=(output,),
            step_times_ms=steps.times_ms,
            step_tokens=steps.tokens,
            e2e_ms=round(e2e_ms, 4),
            templated=request.prepared.templated,
            clock="client",
            cache=self._cache(),
            streamed=True,
            exchange=Exchange(
                endpoint=request.endpoint,
                length_forced_by=forcing(request.kind, request.workload),
                prompt_prefix=request.prompt_prefix,
                cached_tokens=self._cached_tokens,
                counts_estimated=not usage.prompt_tokens or count != usage.completion_tokens,
                steps_estimated=any(tokens != 1 for tokens in steps.tokens),
                first_token_time=steps.first_token_time,
            ),
        )

    def _read_line(self, line: str, at_ms: float) -> None:
        line = line.lstrip("\ufeff").strip()
        if self.done:
            return
        if line.startswith("data:"):
            self._read_data(line[5:].lstrip(), at_ms)
        elif self._is_cut_for_repeating(line):
            self._finish = "repetition"
            self.done = True
        elif line.startswith("error:") or (line.startswith('{"error"') and line.endswith("}")):
            raise self._error("the server broke off", line.removeprefix("error:"))
        elif line and self._request.kind == "ollama":
            self._read_ollama_line(line, at_ms)
        elif not line and self._event:
            raise self._error("the server's stream is not of the protocol", "\n".join(self._event))
        elif line and not line.startswith(_IGNORED_FIELDS) and len(self._stray) < MAX_ERROR_BYTES:
            self._stray += line + "\n"

    def _read_data(self, data: str, at_ms: float) -> None:
        if data == "[DONE]" and not self._event:
            self.done = True
            return
        if not data and not self._event:
            return
        self._event.append(data)
        data = "\n".join(self._event)
        if len(data) > MAX_STREAM_BYTES or has_too_many_values(data):
            raise self._error("the server's stream has an event that is far too large", data)
        try:
            chunk = Chunk.model_validate_json(data)
        except ValidationError:
            # An event may go on in the next line.
            if len(self._event) > _MOST_LINES_OF_AN_EVENT:
                raise self._error("the server's stream is not of the protocol", data) from None
            return
        self._event.clear()
        if chunk.error or chunk.object == "error":
            raise self._error("the server broke off", data)
        self._read_chunk(chunk, at_ms)

    def _read_ollama_line(self, line: str, at_ms: float) -> None:
        if has_too_many_values(line):
            raise self._error("the server's stream has a line that is far too large", line)
        try:
            read = OllamaLine.model_validate_json(line)
        except ValidationError:
            raise self._error("the server's stream is not of the protocol", line) from None
        self._read_chunk(read.as_chunk(), at_ms)
        self.done = read.done

    def _read_chunk(self, chunk: Chunk, at_ms: float) -> None:
        if chunk.system_fingerprint == "fp_ollama" and self._request.endpoint == "completions":
            raise ServerError(
                "this is Ollama behind a gateway, where it puts even a raw prompt through its chat template.",
                "Give Ollama's own address, or leave out --raw.",
            )
        if chunk.choices:
            self._read_choice(chunk.choices[0], at_ms)
        if chunk.timings and chunk.timings.cache_n is not None:
            self._cached_tokens = max(chunk.timings.cache_n, 0)
        if chunk.usage:
            self._usage = chunk.usage
            if (details := chunk.usage.prompt_tokens_details) and details.cached_tokens is not None:
                self._cached_tokens = details.cached_tokens

    def _read_choice(self, choice: Choice, at_ms: float) -> None:
        if choice.finish_reason in _BROKEN_OFF:
            raise self._error("the server broke off, for the reason", choice.finish_reason)
        delta, ids = choice.delta, choice.token_ids or []
        content = (delta.content if delta else choice.text) or ""
        text = ((delta.reasoning_content or delta.reasoning or "") if delta else "") + content
        # After the finish, some servers send an empty choice to carry the usage.
        if text or not self._finish:
            self._arrivals.append(Arrival(at_ms, len(text.encode()), len(ids), bool(choice.finish_reason)))
            self.pieces.append(Piece(text, content, ids))
        self._finish = choice.finish_reason or self._finish

    def _is_cut_for_repeating(self, line: str) -> bool:
        """Recognize the error with which newer releases of Ollama end an answer that repeats a token."""
        is_error = self._request.kind == "ollama" and line.startswith('{"error"')
        return is_error and _OLLAMA_REPEAT_ERROR in line and bool(self._text())

    def _was_cut_for_repeating(self) -> bool:
        """Older releases of Ollama send no last line once a token has repeated, white space aside."""
        if self._finish == "repetition":
            return True
        if self._request.kind != "ollama" or self.done:
            return False
        last = [piece.text.strip() for piece in self.pieces[-_OLLAMA_REPEAT_LIMIT:]]
        return len(last) == _OLLAMA_REPEAT_LIMIT and len(set(last)) == 1

    def _check_whole(self) -> None:
        fix = ""
        if self._request.kind == "ollama":
            fix = (
                f"Ollama does this after {_OLLAMA_REPEAT_LIMIT} tokens in a row that have no text, which "
                "points to a damaged model or a wrong template."
            )
        if not self._arrivals:
            raise ServerError("the server ended its stream without an answer.", fix)
        # Two of the three signs of an end, since some servers leave one out.
        signs = (self.done, self._finish, self._usage and self._usage.completion_tokens)
        if self._event or sum(map(bool, signs)) < 2:
            chunks = counted(sum(bool(each.text_bytes) for each in self._arrivals), "chunk")
            raise ServerError(f"the server's stream was cut after {chunks} of text.", fix)

    def _output(self, count: int, cancelled: bool) -> Output:
        at_limit = (
            self._finish == "length" if self._finish else count >= self._request.workload.max_new_tokens
        )
        reason: FinishReason = "length" if at_limit else "stop"
        if cancelled:
            reason = "cancelled"
        elif self._finish == "repetition":
            reason = "repetition"
        ids = self._ids()
        return Output(
            token_ids=ids if len(ids) == count else None,
            token_count=count,
            finish_reason=reason,
            end_token_at=count if reason == "stop" else None,
            text=self._credentials.hide_in_text(self._text()),
            answer=self._credentials.hide_in_text("".join(piece.content for piece in self.pieces)),
        )

    def _text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    def _ids(self) -> tuple[int, ...]:
        return tuple(itertools.chain.from_iterable(piece.ids for piece in self.pieces))

    def _cache(self) -> Literal["cold", "warm"] | None:
        if self._cached_tokens is None:
            return "cold" if self._request.defeats_cache else None
        return "warm" if self._cached_tokens else "cold"

    def _output_tokens(self, reported: int | None) -> int:
        """Return the server's count, unless it gave none or one that cannot cover the chunks that came."""
        is_ollama = self._request.kind == "ollama"
        chunks = sum(bool(piece.text) for piece in self.pieces)
        if not reported:
            # Ollama sends each token by itself.
            return max(chunks, 1) if is_ollama else self._estimated_output()
        if chunks <= reported:
            return reported
        # The count is then that of the answer alone, as where Ollama starts anew to apply a schema.
        reasoning_chunks = sum(piece.text != piece.content for piece in self.pieces)
        counted_here = chunks
        if chunks - reasoning_chunks <= reported:
            counted_here = reasoning_chunks + reported
        # A gateway may cut text finer than tokens, to let it flow. The text's length tells which it is.
        by_length = _tokens_in(self._text())
        if not is_ollama and abs(reported - by_length) <= abs(counted_here - by_length):
            return reported
        return counted_here

    def _estimated_output(self) -> int:
        limit = self._request.workload.max_new_tokens
        if self._finish == "length":
            return limit
        return len(self._ids()) or min(_tokens_in(self._text()), limit)

    def _estimated_input(self) -> int:
        prepared, workload = self._request.prepared, self._request.workload
        if workload.input_tokens and not prepared.token_ids:
            return workload.input_tokens + workload.depth
        texts = [prepared.text or "", *(message.content for message in prepared.messages or ())]
        return len(prepared.token_ids) or _tokens_in("".join(texts))

    def _error(self, what: str, body: str) -> ServerError:
        return ServerError(f"{what}: {quoted(body, self._credentials)}")


def steps_of(arrivals: Sequence[Arrival], count: int, *, stopped: bool) -> Steps:
    """`count` is the server's own. `stopped` means that it may include an end token, which has no text."""
    if sum(each.ids for each in arrivals) == count:
        return _steps([(each.at_ms, each.ids) for each in arrivals if each.ids])
    # Before the first text, an empty chunk is a greeting. After it, it may be a special token.
    begun = list(itertools.dropwhile(lambda each: not each.text_bytes, arrivals))
    with_text = [each for each in begun if each.text_bytes]
    with_empty = [each for each in begun if each.text_bytes or not each.finishes]
    ending = [each for each in arrivals if each.finishes and not each.text_bytes][:1] if stopped else []
    for candidates in (with_text, with_text + ending, with_empty, with_empty + ending):
        if len(candidates) == count:
            return _steps([(each.at_ms, 1) for each in candidates])
    return _apportioned(with_text + ending if count > len(with_text) else with_text, count)


def held_back_steps(arrivals: Sequence[Arrival], count: int, first_text: str, *, stop_strings: bool) -> Steps:
    """Model Server's text trails its tokens by two, and catches up at each line break and at the end.

    So the last chunk is the last token. Continuous batching marks the first with an empty chunk; the legacy
    pipeline does not, unless that token is a line break or the only one. With `stop_strings` the runtime
    keeps back as many more tokens as the longest has, the first included.
    """
    first, *later = arrivals
    if count == 1 or not (stop_strings or first.finishes or first_text.strip("\n")):
        tokens, told = 1, True
    elif later and not (stop_strings or first_text.endswith("\n")):
        tokens, told = min(_FIRST_TEXT_AT_TOKEN, count), False
    else:
        # Nothing tells which token let this text out, so no span has a known number of tokens.
        return _steps([(arrivals[-1].at_ms, count)])._replace(first_token_time="unseen")
    rest = _apportioned(later, count - tokens)
    return Steps(
        (round(first.at_ms, 4), *rest.times_ms), (tokens, *rest.tokens), "marked" if told else "unseen"
    )


def _apportioned(arrivals: Sequence[Arrival], count: int) -> Steps:
    """By the length of their texts, and one at least for each while there are enough."""
    least = 1 if count >= len(arrivals) else 0
    token_bytes = sum(each.text_bytes for each in arrivals) / max(count, 1)
    weights = [max(each.text_bytes - least * token_bytes, 0) for each in arrivals]
    weights = weights if any(weights) else [1.0] * len(arrivals)
    running = list(itertools.accumulate(weights, initial=0.0))
    spare = count - least * len(arrivals)
    given = [round(spare * weight / (running[-1] or 1)) for weight in running]
    shares = [least + after - before for before, after in itertools.pairwise(given)]
    return _steps([(each.at_ms, share) for each, share in zip(arrivals, shares, strict=True)])


def _steps(pairs: list[tuple[float, int]]) -> Steps:
    pairs = sorted(pairs, key=lambda pair: pair[0])
    return Steps(tuple(round(at_ms, 4) for at_ms, _ in pairs), tuple(tokens for _, tokens in pairs))


def _tokens_in(text: str) -> int:
    return max(1, round(len(text.encode()) / _TEXT_BYTES_PER_TOKEN))
