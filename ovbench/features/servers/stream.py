"""Turn the bytes of a streamed reply, and the times at which they came, into a Generation. It does no I/O.

A stream is server-sent events with a chunk of JSON each, or for Ollama one JSON object on each line. No SSE
library is used: those drop the lines in which Model Server and older llama-servers send their errors.
"""

import itertools
from typing import Literal, NamedTuple

from pydantic import ValidationError

from ovbench.features.servers.connection import ServerError, quoted_error
from ovbench.features.servers.keys import Credentials
from ovbench.features.servers.pieces import CallPart, CallWriter, Piece, divide_pieces, text_of
from ovbench.features.servers.requests import ServerRequest, forcing
from ovbench.features.servers.steps import (
    TEXT_BYTES_PER_TOKEN,
    Arrival,
    Steps,
    held_back_steps,
    is_counted,
    steps_after_hidden_thought,
    steps_of,
)
from ovbench.features.servers.thinking import is_hidden, thought_length
from ovbench.features.servers.wire import Choice, Chunk, Delta, OllamaLine, Timings, Usage
from ovbench.pipelines.text.thought import Division
from ovbench.schema.input_limits import (
    MAX_ERROR_BYTES,
    MAX_STREAM_BYTES,
    MAX_STREAM_BYTES_PER_TOKEN,
    has_too_many_values,
)
from ovbench.schema.text import counted
from ovbench.schema.trial import Exchange, FinishReason, Generation, Output

_MOST_LINES_OF_AN_EVENT = 200
_FAILED_FINISHES = ("error", "abort", "aborted", "content_filter")
_IGNORED_FIELDS = (":", "event:", "id:", "retry:")
_OLLAMA_REPEAT_LIMIT = 30
_OLLAMA_REPEAT_ERROR = "token repeat limit reached"


class _Field(NamedTuple):
    """Where a chunk's text stood. A server's parser swallows marks wherever that changes."""

    is_thought: bool
    call: int
    """For a part of a tool call, the number of calls that have begun. Otherwise 0."""


_CONTENT_FIELD = _Field(is_thought=False, call=0)


class Reply:
    """The reply to one request. `feed` it the bytes as they come, and then ask for its `generation`."""

    def __init__(self, request: ServerRequest, credentials: Credentials) -> None:
        self.done = False
        """Whether the stream has announced its end."""
        self.pieces: list[Piece] = []
        self._request = request
        self._credentials = credentials
        # The fixed allowance is for vLLM's first chunk, which repeats the prompt's ids. Any other chunk
        # takes a few hundred bytes.
        self._bytes_left = MAX_STREAM_BYTES + MAX_STREAM_BYTES_PER_TOKEN * request.workload.max_new_tokens
        self._unfinished_line = bytearray()
        self._event_lines: list[str] = []
        """The data of an event that is not yet whole JSON."""
        self._stray_text = ""
        """The lines that belong to no event, such as an error page."""
        self._arrivals: list[Arrival] = []
        """One for each of `pieces`."""
        self._calls = CallWriter()
        self._last_field: _Field | None = None
        """The field of the last chunk that had text."""
        self._counted_tokens = 0
        """The last value of llama-server's running count."""
        self._finish_reason: str | None = None
        self._usage: Usage | None = None
        self._cached_tokens: int | None = None
        self._drafts = Timings()
        """The last of llama-server's timings that counted draft tokens."""

    def feed(self, data: bytes, at_ms: float) -> str:
        """Read the bytes that came at this time, and return the text that is new, reasoning included."""
        self._bytes_left -= len(data)
        self._unfinished_line += data
        if self._bytes_left < 0 or len(self._unfinished_line) > MAX_STREAM_BYTES:
            raise ServerError(
                f"the server sent over {MAX_STREAM_BYTES >> 20} MiB, far more than the tokens asked for."
            )
        pieces_before = len(self.pieces)
        if b"\n" in data:
            *lines, self._unfinished_line = self._unfinished_line.split(b"\n")
            for line in lines:
                self._read_line(line.decode(errors="replace"), at_ms)
        return "".join(piece.text for piece in self.pieces[pieces_before:])

    def raise_trailing_error(self, at_ms: float) -> None:
        """Once no more can come, raise any error that the server left at the end of its stream.

        Such an error may lack its final newline, and tells the user more than that the connection was cut.
        """
        last_line = self._unfinished_line.decode(errors="replace")
        self._unfinished_line = bytearray()
        self._read_line(last_line, at_ms)
        if self._stray_text:
            raise self._error("the server sent this in place of a stream", self._stray_text)

    def generation(self, e2e_ms: float, *, cancelled: bool = False) -> Generation:
        """Sum up the reply. Unless we `cancelled` it, raise if it ended in an error or was cut short."""
        if not cancelled:
            self.raise_trailing_error(e2e_ms)
            if self._was_cut_for_repeating():
                self._finish_reason = "repetition"
            else:
                self._check_complete()
        request = self._request
        division = divide_pieces(self.pieces, self.prompt_end())
        usage = self._believable_usage(division)
        count = self._output_tokens(usage.output_tokens)
        reason = self._why_it_ended(count, cancelled)
        steps = self._steps(count, division, usage.reasoning_tokens, stopped=reason == "stop")
        thinking = thought_length(self.pieces, division, steps, count, usage.reasoning_tokens)
        output = self._output(count, reason, division, thinking.tokens)
        first_answer_ms = None
        if thinking.tokens or steps.first_token_time == "unseen" or self._starts_without_text():
            first_answer_ms = self._first_answer_ms(division)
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
            drafted_tokens=self._drafts.draft_n,
            accepted_tokens=self._drafts.draft_n_accepted,
            exchange=Exchange(
                endpoint=request.endpoint,
                length_forced_by=forcing(request.kind, request.workload),
                prompt_prefix=request.prompt_prefix,
                cached_tokens=self._cached_tokens,
                counts_estimated=not usage.prompt_tokens or count != usage.output_tokens,
                steps_estimated=any(tokens != 1 for tokens in steps.tokens),
                first_token_time=steps.first_token_time,
                first_answer_ms=first_answer_ms,
                hidden_tokens=steps.hidden_tokens,
                thinking_estimated=thinking.is_estimated,
            ),
        )

    def prompt_end(self) -> str | None:
        """Return the end of the prompt that the content goes on from, or None if that is not known."""
        prepared = self._request.prepared
        if self._may_have_parsed_thought():
            return None
        if prepared.text is not None:
            return prepared.text
        if prepared.ending is None and not prepared.templated:
            return ""
        return prepared.ending

    def _may_have_parsed_thought(self) -> bool:
        """Tell whether a parser may have taken a thought out of a chat's content, and sent none of it."""
        if self._request.endpoint != "chat":
            return False
        if self._usage and self._usage.reasoning_tokens:
            return True
        return self._starts_without_text()

    def _starts_without_text(self) -> bool:
        """Tell whether llama-server counted a first token that it did not send, such as a mark."""
        counted_chunks = [arrival for arrival in self._arrivals if arrival.tokens]
        return bool(self._counted_tokens) and not counted_chunks[0].text_bytes

    def _believable_usage(self, division: Division) -> Usage:
        """Return the usage, without a count of thought that both its total and the chunks show too high."""
        usage = self._usage or Usage()
        completion_tokens = usage.completion_tokens or 0
        covers_all = usage.tokens_only_in_total == 0 and self._text_chunks() <= completion_tokens
        thought_was_sent = not is_hidden(self.pieces, division, usage.reasoning_tokens)
        if usage.reasoning_tokens > completion_tokens and covers_all and thought_was_sent:
            return usage.model_copy(update={"completion_tokens_details": None})
        return usage

    def _read_line(self, line: str, at_ms: float) -> None:
        if self.done:
            return
        line = line.lstrip("\ufeff").strip()
        if not line:
            # An empty line ends an event, so data that is still pending will never be whole.
            if self._event_lines:
                raise self._error("the server's stream is not of the protocol", "\n".join(self._event_lines))
        elif line.startswith("data:"):
            self._read_data(line.removeprefix("data:").lstrip(), at_ms)
        elif self._is_repeat_limit_error(line):
            self._finish_reason = "repetition"
            self.done = True
        elif line.startswith("error:") or (line.startswith('{"error"') and line.endswith("}")):
            raise self._error("the server broke off", line.removeprefix("error:"))
        elif self._request.kind == "ollama":
            self._read_ollama_line(line, at_ms)
        elif not line.startswith(_IGNORED_FIELDS) and len(self._stray_text) < MAX_ERROR_BYTES:
            self._stray_text += line + "\n"

    def _read_data(self, data: str, at_ms: float) -> None:
        """Add a `data:` line to the current event, and read its chunk once that is whole JSON."""
        if data == "[DONE]" and not self._event_lines:
            self.done = True
            return
        if not data and not self._event_lines:
            return
        self._event_lines.append(data)
        event = "\n".join(self._event_lines)
        if len(event) > MAX_STREAM_BYTES or has_too_many_values(event):
            raise self._error("the server's stream has an event that is far too large", event)
        try:
            chunk = Chunk.model_validate_json(event)
        except ValidationError:
            # An event may go on in the next line.
            if len(self._event_lines) > _MOST_LINES_OF_AN_EVENT:
                raise self._error("the server's stream is not of the protocol", event) from None
            return
        self._event_lines.clear()
        if chunk.error or chunk.object == "error":
            raise self._error("the server broke off", event)
        self._read_chunk(chunk, at_ms)

    def _read_ollama_line(self, line: str, at_ms: float) -> None:
        if has_too_many_values(line):
            raise self._error("the server's stream has a line that is far too large", line)
        try:
            parsed = OllamaLine.model_validate_json(line)
        except ValidationError:
            raise self._error("the server's stream is not of the protocol", line) from None
        self._read_chunk(parsed.as_chunk(), at_ms)
        self.done = parsed.done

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
        if chunk.timings and chunk.timings.predicted_n:
            self._count_last_chunk(chunk.timings.predicted_n)
        if chunk.timings and chunk.timings.draft_n:
            self._drafts = chunk.timings
        if chunk.usage:
            self._usage = chunk.usage
            details = chunk.usage.prompt_tokens_details
            if details and details.cached_tokens is not None:
                self._cached_tokens = details.cached_tokens

    def _read_choice(self, choice: Choice, at_ms: float) -> None:
        if choice.finish_reason in _FAILED_FINISHES:
            raise self._error("the server broke off, for the reason", choice.finish_reason)
        delta = choice.delta or Delta(content=choice.text)
        content = delta.content_text
        call_parts: list[CallPart] = []
        for part in delta.calls:
            after_text = bool(self._last_field or delta.thought or content or call_parts)
            if written := self._calls.write(part, after_text=after_text):
                call_parts.append(written)
        piece = Piece(at_ms, delta.thought, content, call_parts, choice.token_ids or [])
        # After the finish, some servers send an empty choice to carry the usage.
        if piece.text or not self._finish_reason:
            self._add(piece, finishes=bool(choice.finish_reason))
        if choice.finish_reason:
            self._finish_reason = choice.finish_reason

    def _add(self, piece: Piece, *, finishes: bool) -> None:
        call = self._calls.count if piece.call else 0
        field = _Field(is_thought=bool(piece.reasoning), call=call)
        follows_marks = False
        if piece.text or finishes:
            follows_marks = field != (self._last_field or _CONTENT_FIELD)
        if piece.text:
            self._last_field = field
        arrival = Arrival(
            at_ms=piece.at_ms,
            text_bytes=len(piece.text.encode()),
            tokens=len(piece.ids),
            finishes=finishes,
            position=len(self.pieces),
            follows_marks=follows_marks,
            call=call,
        )
        self._arrivals.append(arrival)
        self.pieces.append(piece)

    def _count_last_chunk(self, tokens_so_far: int) -> None:
        """Give the last chunk the tokens by which llama-server's running count has grown."""
        # A count that comes only at the end says nothing about any one chunk.
        is_only_total = self._finish_reason and not self._counted_tokens
        if is_only_total or not self._arrivals or tokens_so_far <= self._counted_tokens:
            return
        last = self._arrivals[-1]
        self._arrivals[-1] = last._replace(tokens=last.tokens + tokens_so_far - self._counted_tokens)
        self._counted_tokens = tokens_so_far

    def _is_repeat_limit_error(self, line: str) -> bool:
        """Recognize the error with which newer releases of Ollama end an answer that repeats a token."""
        is_error = self._request.kind == "ollama" and line.startswith('{"error"')
        return is_error and _OLLAMA_REPEAT_ERROR in line and bool(self._text())

    def _was_cut_for_repeating(self) -> bool:
        """Tell whether Ollama ended the answer because a token kept repeating, white space aside.

        Newer releases say so. Older ones just stop, without their last line.
        """
        if self._finish_reason == "repetition":
            return True
        if self._request.kind != "ollama" or self.done:
            return False
        last_texts = [piece.text.strip() for piece in self.pieces[-_OLLAMA_REPEAT_LIMIT:]]
        return len(last_texts) == _OLLAMA_REPEAT_LIMIT and len(set(last_texts)) == 1

    def _check_complete(self) -> None:
        """Raise if the stream had no answer, or ended before its answer did."""
        fix = ""
        if self._request.kind == "ollama":
            fix = (
                f"Ollama does this after {_OLLAMA_REPEAT_LIMIT} tokens in a row that have no text, which "
                "points to a damaged model or a wrong template."
            )
        usage = self._usage or Usage()
        if not self._arrivals and not usage.reasoning_tokens:
            raise ServerError("the server ended its stream without an answer.", fix)
        has_count = bool(usage.output_tokens)
        signs_of_end = [self.done, bool(self._finish_reason), has_count]
        # Two of the three will do, since some servers leave one out.
        if self._event_lines or signs_of_end.count(True) < 2:
            chunks = counted(self._text_chunks(), "chunk")
            raise ServerError(f"the server's stream was cut after {chunks} of text.", fix)

    def _output(self, count: int, reason: FinishReason, division: Division, thinking_tokens: int) -> Output:
        end_token_at = count if reason == "stop" else None
        ids = self._ids()
        # Ids that do not cover the whole answer are of no use.
        token_ids = ids if len(ids) == count else None
        hide_key = self._credentials.hide_in_text
        return Output(
            token_ids=token_ids,
            token_count=count,
            finish_reason=reason,
            end_token_at=end_token_at,
            text=hide_key(self._text()),
            answer=hide_key(division.answer),
            thought=hide_key(division.thought),
            thinking_tokens=thinking_tokens,
        )

    def _first_answer_ms(self, division: Division) -> float | None:
        """Return when the answer's first text came, or None if none did."""
        if division.answer_start is None:
            return None
        for piece in self.pieces[division.answer_start :]:
            if piece.content or piece.call:
                return round(piece.at_ms, 4)
        return None

    def _why_it_ended(self, count: int, cancelled: bool) -> FinishReason:
        """Translate the server's reason into ours. Where it gave none, go by the number of tokens."""
        if cancelled:
            return "cancelled"
        if self._finish_reason == "repetition":
            return "repetition"
        if self._finish_reason == "length":
            return "length"
        if not self._finish_reason and count >= self._request.workload.max_new_tokens:
            return "length"
        return "stop"

    def _steps(self, count: int, division: Division, reasoning_tokens: int, *, stopped: bool) -> Steps:
        """Work out when the output's tokens came."""
        arrivals = self._arrivals
        if is_hidden(self.pieces, division, reasoning_tokens) and not is_counted(arrivals, count):
            hidden_tokens = min(reasoning_tokens, count - 1) if division.answer.strip() else count
            of_answer = arrivals[division.answer_start :]
            return steps_after_hidden_thought(of_answer, count, hidden_tokens, stopped=stopped)
        if self._request.kind != "model-server":
            return steps_of(arrivals, count, stopped=stopped)
        workload = self._request.workload
        has_stop_strings = workload.mode == "eos" and bool(workload.stop_strings)
        return held_back_steps(arrivals, count, self.pieces[0].text, stop_strings=has_stop_strings)

    def _text_chunks(self) -> int:
        """Count the chunks that had any text."""
        return sum(1 for piece in self.pieces if piece.text)

    def _text(self) -> str:
        return text_of(self.pieces)

    def _ids(self) -> tuple[int, ...]:
        return tuple(itertools.chain.from_iterable(piece.ids for piece in self.pieces))

    def _cache(self) -> Literal["cold", "warm"] | None:
        """Tell whether the prompt came from the server's cache, or return None if that is unknown."""
        if self._cached_tokens is None:
            return "cold" if self._request.defeats_cache else None
        return "warm" if self._cached_tokens else "cold"

    def _output_tokens(self, reported: int | None) -> int:
        """Return the server's count, unless it gave none or one that cannot cover the chunks that came."""
        is_ollama = self._request.kind == "ollama"
        chunks = self._text_chunks()
        if not reported:
            if is_ollama:
                # Ollama sends each token by itself.
                return max(chunks, 1)
            return self._estimated_output()
        if chunks <= reported:
            return reported
        # With more chunks than tokens, the count may leave out the reasoning. Ollama's does so when it
        # restarts after the reasoning to apply a schema.
        reasoning_chunks = sum(1 for piece in self.pieces if piece.reasoning)
        by_chunks = chunks
        if chunks - reasoning_chunks <= reported:
            by_chunks = reasoning_chunks + reported
        if is_ollama:
            return by_chunks
        # Or a gateway cut the text finer than tokens. Believe the count that better fits the text's length.
        by_length = _estimate_tokens(self._text())
        if abs(reported - by_length) <= abs(by_chunks - by_length):
            return reported
        return by_chunks

    def _estimated_output(self) -> int:
        """Estimate the output's tokens, for a server that sent no count."""
        limit = self._request.workload.max_new_tokens
        if self._finish_reason == "length":
            return limit
        return len(self._ids()) or self._counted_tokens or min(_estimate_tokens(self._text()), limit)

    def _estimated_input(self) -> int:
        """Estimate the prompt's tokens, for a server that sent no count."""
        prepared = self._request.prepared
        workload = self._request.workload
        if prepared.token_ids:
            return len(prepared.token_ids)
        if workload.input_tokens:
            return workload.input_tokens + workload.depth
        text = prepared.text or prepared.tools or ""
        for message in prepared.messages or ():
            text += message.content + (message.tool_calls or "")
        return _estimate_tokens(text)

    def _error(self, problem: str, body: str) -> ServerError:
        return ServerError(f"{problem}: {quoted_error(body, self._credentials)}")


def _estimate_tokens(text: str) -> int:
    return max(1, round(len(text.encode()) / TEXT_BYTES_PER_TOKEN))
