"""Where an answer ended, for a server that sends token ids but does not list its end tokens."""

import os
from collections.abc import Sequence

from ovbench.features.servers.connection import ServerError
from ovbench.features.servers.requests import new_salt
from ovbench.features.servers.server import Server, ServerPrompter
from ovbench.features.servers.stream import Piece
from ovbench.features.servers.wire import Chunk
from ovbench.pipelines.text.checks.facts import MARKER
from ovbench.schema.case import Workload
from ovbench.schema.trial import Generation


class Endings:
    def __init__(self, server: Server, prompter: ServerPrompter) -> None:
        self._server = server
        self._prompter = prompter
        self._stops_by_token: dict[int, bool] = {}
        self._ids_by_marker: dict[str, list[int]] = {}

    def marked(self, generation: Generation, workload: Workload, pieces: Sequence[Piece]) -> Generation:
        """Part a forced output into its answer and its tail, with untimed requests."""
        try:
            return self._marked(generation, workload, pieces)
        except ServerError:
            # The timing is whole without it, and the row says that the end is unknown.
            return generation

    def _marked(self, generation: Generation, workload: Workload, pieces: Sequence[Piece]) -> Generation:
        (output,) = generation.outputs
        ids = output.token_ids or ()
        stop_ids = set(self._server.stop_tokens(workload))
        if (end_id := self._first_end_token(ids, pieces)) is not None:
            stop_ids.add(end_id)
        if end := self._prompter.answer_length(ids, stop_ids, workload.stop_strings):
            hide = self._server.connection.credentials.hide_in_text
            parts = {
                "end_token_at": end,
                "end_token": hide(self._prompter.decode(ids[end - 1 : end])),
                "answer": hide(self._answer(ids[:end], pieces)),
                "tail": hide(self._prompter.decode(ids[end:])) or None,
            }
            output = output.model_copy(update=parts)
        return generation.model_copy(update={"outputs": (output,), "stop_token_ids": tuple(sorted(stop_ids))})

    def _first_end_token(self, ids: Sequence[int], pieces: Sequence[Piece]) -> int | None:
        """Ask only about tokens that may be special: those that came without text or look like a marker."""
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
        """Make the server write this token, and see whether it stops there."""
        if token not in self._stops_by_token:
            body = {
                "prompt": [token],
                "allowed_token_ids": [token],
                # Some releases look at the length first, and would call one token "length".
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

    def _answer(self, ids: Sequence[int], pieces: Sequence[Piece]) -> str:
        """Join the content that came for these first tokens. The last chunk may hold later tokens too."""
        answer, seen = "", 0
        for piece in pieces:
            if seen + len(piece.ids) > len(ids):
                before = self._prompter.decode(ids[:seen])
                rest = self._prompter.decode(ids).removeprefix(before)
                return answer + os.path.commonprefix([piece.content, rest])  # noqa: RUF071
            answer += piece.content
            seen += len(piece.ids)
        return answer
