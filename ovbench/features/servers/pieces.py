"""What a stream's chunks hold: thought, content and tool calls, and where the answer starts among them."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from ovbench.features.servers.wire import ToolCall
from ovbench.pipelines.text.thought import Delta, Division, divide_stream


class Piece(NamedTuple):
    """The text and the token ids that one chunk held."""

    at_ms: float
    reasoning: str
    """Thought that came in a field of its own. Any other thought is in `content`."""
    content: str
    call: str
    """A part of a tool call, as `CallWriter` writes it."""
    ids: Sequence[int]

    @property
    def text(self) -> str:
        return self.reasoning + self.content + self.call


class CallWriter:
    """Writes streamed tool calls as text. Each has a line, such as: get_weather {"city": "Paris"}"""

    def __init__(self) -> None:
        self.count = 0
        """How many calls have begun."""
        self._first_part = ToolCall()
        self._has_arguments = False

    def write(self, part: ToolCall, *, after_text: bool) -> str:
        """Return the text that this part of a call adds. `after_text` is whether any text came before."""
        if not part.function:
            return ""
        text = ""
        name = part.function.name or ""
        if self._begins_call(part):
            self.count += 1
            self._first_part = part
            self._has_arguments = False
            text = f"\n{name}" if after_text else name
        elif self._first_part.function and name != self._first_part.function.name:
            # The name goes on. Some servers repeat it in every part instead.
            text = name

        arguments = part.function.arguments
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        if arguments:
            text += arguments if self._has_arguments else f" {arguments}"
            self._has_arguments = True
        return text

    def _begins_call(self, part: ToolCall) -> bool:
        if not self.count:
            return True
        has_name = bool(part.function and part.function.name)
        if part.index is None:
            return has_name
        # Some servers give every call the index 0.
        has_new_id = bool(part.id) and part.id != self._first_part.id
        return part.index != self._first_part.index or (has_name and has_new_id)


def divide_pieces(pieces: Sequence[Piece], prompt_end: str | None) -> Division:
    """Tell thought from answer as `divide_stream` does. A tool call is always a part of the answer."""
    deltas = [Delta(piece.reasoning, piece.content) for piece in pieces]
    thought, answer, answer_start = divide_stream(deltas, prompt_end)
    call_positions = [position for position, piece in enumerate(pieces) if piece.call]
    if not call_positions:
        return Division(thought, answer, answer_start)
    calls = "".join(piece.call for piece in pieces)
    if answer_start is None or call_positions[0] < answer_start:
        answer_start = call_positions[0]
    answer = f"{answer.rstrip()}\n{calls.lstrip()}"
    return Division(thought, answer.lstrip(), answer_start)
