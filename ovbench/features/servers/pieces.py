"""What a stream's chunks hold: thought, content and tool calls, and where the answer starts among them."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ovbench.features.servers.wire import ToolCall
from ovbench.pipelines.text.thought import Delta, Division, divide_stream


class CallPart(NamedTuple):
    """A part of a tool call, as `CallWriter` writes it."""

    number: int
    """The number of its call, from 1."""
    text: str


class Piece(NamedTuple):
    """The text and the token ids that one chunk held."""

    at_ms: float
    reasoning: str
    """Thought that came in a field of its own. Any other thought is in `content`."""
    content: str
    call_parts: Sequence[CallPart]
    ids: Sequence[int]

    @property
    def call(self) -> str:
        return "".join(part.text for part in self.call_parts)

    @property
    def text(self) -> str:
        return self.reasoning + self.content + self.call


@dataclass
class _Call:
    number: int
    id: str | None
    name: str
    has_arguments: bool = False


class CallWriter:
    """Writes streamed tool calls as text. Each has a line, such as: get_weather {"city": "Paris"}"""

    def __init__(self) -> None:
        self.count = 0
        """How many calls have begun."""
        self._call_by_index: dict[int | None, _Call] = {}
        """The parts of parallel calls may take turns. A part without an index belongs to the latest call."""

    def write(self, part: ToolCall, *, after_text: bool) -> CallPart | None:
        """Return what this part adds to its call, if anything. `after_text` is whether any text came yet."""
        if not part.function:
            return None
        text = ""
        name = part.function.name or ""
        call = self._call_continued_by(part, name)
        if not call:
            self.count += 1
            call = _Call(self.count, part.id, name)
            self._call_by_index |= {part.index: call, None: call}
            text = f"\n{name}" if after_text else name
        elif name != call.name:
            # The name goes on. Some servers repeat it in every part instead.
            text = name

        arguments = part.function.arguments
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        if arguments:
            text += arguments if call.has_arguments else f" {arguments}"
            call.has_arguments = True
        return CallPart(call.number, text) if text else None

    def _call_continued_by(self, part: ToolCall, name: str) -> _Call | None:
        call = self._call_by_index.get(part.index)
        if not call or not name:
            return call
        # Some servers give every call the index 0.
        has_new_id = bool(part.id) and part.id != call.id
        return None if part.index is None or has_new_id else call


def text_of(pieces: Sequence[Piece]) -> str:
    """Join the pieces' text, with each tool call whole at the place where it began."""
    passages: list[list[str]] = []
    passage_by_call: dict[int, list[str]] = {}
    for piece in pieces:
        passages.append([piece.reasoning, piece.content])
        for number, text in piece.call_parts:
            if number not in passage_by_call:
                passage_by_call[number] = []
                passages.append(passage_by_call[number])
            passage_by_call[number].append(text)
    return "".join(itertools.chain.from_iterable(passages))


def divide_pieces(pieces: Sequence[Piece], prompt_end: str | None) -> Division:
    """Tell thought from answer as `divide_stream` does. A tool call is always a part of the answer."""
    deltas = [Delta(piece.reasoning, piece.content) for piece in pieces]
    thought, answer, answer_start = divide_stream(deltas, prompt_end)
    call_positions = [position for position, piece in enumerate(pieces) if piece.call]
    if not call_positions:
        return Division(thought, answer, answer_start)
    calls = text_of([piece._replace(reasoning="", content="") for piece in pieces])
    if answer_start is None or call_positions[0] < answer_start:
        answer_start = call_positions[0]
    answer = f"{answer.rstrip()}\n{calls.lstrip()}"
    return Division(thought, answer.lstrip(), answer_start)
