"""Find where an answer ended, for a server that sends token ids but does not list its end tokens.

In fixed mode a model is forced to write on past its end token. Its output is then an answer and a tail.
A marker is text that looks like a special token, such as <|im_end|>.
"""

import os
from collections.abc import Sequence

from ovbench.features.servers.connection import ServerError
from ovbench.features.servers.pieces import Piece, divide_pieces
from ovbench.features.servers.prompters import ServerPrompter
from ovbench.features.servers.requests import new_salt
from ovbench.features.servers.server import Server
from ovbench.features.servers.stream import Reply
from ovbench.features.servers.wire import Chunk
from ovbench.pipelines.text.checks.facts import MARKER
from ovbench.schema.case import Workload
from ovbench.schema.trial import Generation


class EndFinder:
    """Finds the end tokens in forced outputs by asking the server, and remembers what it has learned."""

    def __init__(self, server: Server, prompter: ServerPrompter) -> None:
        self._server = server
        self._prompter = prompter
        self._stops_by_token: dict[int, bool] = {}
        self._ids_by_marker: dict[str, list[int]] = {}

    def mark_end(self, generation: Generation, workload: Workload, reply: Reply) -> Generation:
        """Split a forced output into its answer and its tail, with untimed requests.

        If a request fails, the generation is returned as it is.
        """
        try:
            return self._mark_end(generation, workload, reply)
        except ServerError:
            # The timings do not depend on the split, and the report says that the end is unknown.
            return generation

    def _mark_end(self, generation: Generation, workload: Workload, reply: Reply) -> Generation:
        (output,) = generation.outputs
        ids = output.token_ids or ()
        stop_ids = set(self._server.stop_tokens(workload))
        end_id = self._first_end_token(ids, reply.pieces)
        if end_id is not None:
            stop_ids.add(end_id)
        answer_length = self._prompter.answer_length(ids, stop_ids, workload.stop_strings)
        if answer_length:
            answer_ids = ids[:answer_length]
            tail_ids = ids[answer_length:]
            hide_key = self._server.connection.credentials.hide_in_text
            division = divide_pieces(self._pieces_of(answer_ids, reply.pieces), reply.prompt_end())
            ended_in_thought = division.answer_start is None
            changes = {
                "end_token_at": answer_length,
                "end_token": hide_key(self._prompter.decode(answer_ids[-1:])),
                "answer": hide_key(division.answer),
                "thought": hide_key(division.thought),
                "thinking_tokens": answer_length if ended_in_thought else output.thinking_tokens,
                "tail": hide_key(self._prompter.decode(tail_ids)) or None,
            }
            output = output.model_copy(update=changes)
        return generation.model_copy(update={"outputs": (output,), "stop_token_ids": tuple(sorted(stop_ids))})

    def _first_end_token(self, ids: Sequence[int], pieces: Sequence[Piece]) -> int | None:
        """Return the first of these tokens at which the server would stop, or None.

        It asks only about those that may be special: they came without text, or look like a marker.
        """
        suspects: set[int] = set()
        for piece in pieces:
            if not piece.text:
                suspects.update(piece.ids)
        for marker in MARKER.findall(self._prompter.decode(ids)):
            if marker not in self._ids_by_marker:
                self._ids_by_marker[marker] = self._prompter.encode(marker)[-1:]
            suspects.update(self._ids_by_marker[marker])
        for token in ids:
            if token in suspects and self._stops_at(token):
                return token
        return None

    def _stops_at(self, token: int) -> bool:
        """Tell whether this is an end token, by making the server write it and seeing if it stops."""
        if token not in self._stops_by_token:
            body = {
                "prompt": [token],
                "allowed_token_ids": [token],
                # With a limit of 1, some releases give "length" as the reason even for an end token.
                "max_tokens": 2,
                "temperature": 0,
                "return_token_ids": True,
                "cache_salt": new_salt(),
            }
            choices = self._server.post(f"{self._server.base}/completions", Chunk, body).choices
            if not choices or set(choices[0].token_ids or ()) != {token}:
                raise ServerError("the server cannot be made to write a chosen token.")
            self._stops_by_token[token] = choices[0].finish_reason == "stop"
        return self._stops_by_token[token]

    def _pieces_of(self, ids: Sequence[int], pieces: Sequence[Piece]) -> list[Piece]:
        """Return the chunks that came for these first tokens. The last is cut if it held later tokens too."""
        kept: list[Piece] = []
        tokens_kept = 0
        for piece in pieces:
            if tokens_kept == len(ids):
                break
            if tokens_kept + len(piece.ids) > len(ids):
                text_so_far = self._prompter.decode(ids[:tokens_kept])
                remaining_text = self._prompter.decode(ids).removeprefix(text_so_far)
                content = os.path.commonprefix([piece.content, remaining_text])  # noqa: RUF071
                return [*kept, piece._replace(content=content)]
            kept.append(piece)
            tokens_kept += len(piece.ids)
        return kept
