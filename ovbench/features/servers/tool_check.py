"""Find out whether a server that does not show its chat template drops tools, calls or their results.

A small conversation is sent twice, once with a longer text in the part in question. If the server counts the
same number of tokens for both, that part never reached the model.
"""

from collections.abc import Callable

from ovbench.pipelines.text.tools import CALLS, RESULTS, TOOLS, dropped_error, tool_parts
from ovbench.schema.backend import TurnInput
from ovbench.schema.case import Message, Workload
from ovbench.schema.functions import entries_text

_SHORT_TEXT = "Oslo"
_LONG_TEXT = "Oslo, the old town by the fjord, and all the hills and islands around it"
# Nine letters and digits, as Mistral's templates demand.
_CALL_ID = "call00001"


class ToolCheck:
    def __init__(self, count_tokens: Callable[[Workload, TurnInput], int | None]) -> None:
        """`count_tokens` gives the server's count of a prompt, or None if it reports none."""
        self._count_tokens = count_tokens
        self._checked: set[tuple[str, ...]] = set()

    def refuse_dropped_tools(self, workload: Workload) -> None:
        """Raise InputError if the server drops a part that any turn of the workload has.

        Later turns count too, so that no probe comes between two turns and takes their place in the cache.
        """
        prompt = workload.prompt
        parts = tuple(tool_parts(workload.formatting, (*prompt.history, *prompt.recorded)))
        if not parts or parts in self._checked:
            return
        short_count = self._count_tokens(workload, _probe(parts, long_part=None))
        if short_count is not None:
            for part in parts:
                if self._count_tokens(workload, _probe(parts, long_part=part)) == short_count:
                    raise dropped_error(part)
        self._checked.add(parts)


def _probe(parts: tuple[str, ...], long_part: str | None) -> TurnInput:
    """Make a conversation that has these parts."""

    def text_of(part: str) -> str:
        return _LONG_TEXT if part == long_part else _SHORT_TEXT

    tools = None
    if TOOLS in parts:
        parameters = {"type": "object", "properties": {"place": {"type": "string"}}}
        function = {"name": "weather", "description": text_of(TOOLS), "parameters": parameters}
        tools = entries_text([{"type": "function", "function": function}])
    messages = [Message(role="user", content="Is it raining?")]
    if CALLS in parts or RESULTS in parts:
        function = {"name": "weather", "arguments": {"place": text_of(CALLS)}}
        calls = entries_text([{"id": _CALL_ID, "type": "function", "function": function}])
        messages.append(Message(role="assistant", content="", tool_calls=calls))
        messages.append(Message(role="tool", content=text_of(RESULTS), tool_call_id=_CALL_ID))
    return TurnInput(token_ids=(), templated=True, messages=tuple(messages), tools=tools)
