"""Write messages with their tool calls, and make sure that a chat template keeps all that concerns tools."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from ovbench.schema.case import Formatting, Message
from ovbench.schema.errors import InputError
from ovbench.schema.functions import Entry, entries_of, entries_text

TOOLS = "the tools"
CALLS = "a tool call"
RESULTS = "a tool's result"


def message_fields(message: Message, *, arguments_as_text: bool) -> dict[str, Any]:
    """Write a message in OpenAI's form, without its thought and with only the fields that it has.

    That API takes a call's arguments as JSON text. Chat templates and Ollama take an object.
    """
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.has_null_content:
        fields["content"] = None
    if message.tool_calls:
        calls = entries_of(message.tool_calls)
        for call in calls:
            arguments = call["function"].get("arguments") or {}
            call["function"]["arguments"] = _as_text(arguments) if arguments_as_text else _parsed(arguments)
        fields["tool_calls"] = calls
    if message.tool_call_id is not None:
        fields["tool_call_id"] = message.tool_call_id
    if message.name is not None:
        fields["name"] = message.name
    return fields


def tool_parts(formatting: Formatting, messages: Sequence[Message]) -> list[str]:
    """List which of TOOLS, CALLS and RESULTS a prompt has."""
    parts = []
    if formatting.tools:
        parts.append(TOOLS)
    if any(message.tool_calls for message in messages):
        parts.append(CALLS)
    if any(message.role == "tool" for message in messages):
        parts.append(RESULTS)
    return parts


def refuse_tools_without_template(formatting: Formatting, messages: Sequence[Message]) -> None:
    """Raise InputError if a prompt that is sent as bare text has tools, calls or results."""
    if parts := tool_parts(formatting, messages):
        fix = "Leave out --raw." if formatting.raw else "Use a chat model, or give --chat-template FILE."
        raise InputError(f"without a chat template, the prompt has no place for {parts[0]}.", fix)


def refuse_dropped_tools(
    render: Callable[[Formatting, Sequence[Message]], str],
    formatting: Formatting,
    messages: Sequence[Message],
) -> None:
    """Raise InputError unless every tool, call and result reaches the text that `render` makes.

    A template may write these in any way. So each gets a mark of its own, which has to be in the text.
    """
    if not tool_parts(formatting, messages):
        return
    parts_by_mark: dict[str, str] = {}

    def new_mark(part: str) -> str:
        mark = f"ovbench{len(parts_by_mark)}mark"
        parts_by_mark[mark] = part
        return mark

    def with_marked_names(functions: str | None, part: str) -> str | None:
        entries: list[Entry] = entries_of(functions)
        for entry in entries:
            entry["function"]["name"] += new_mark(part)
        return entries_text(entries)

    marked_formatting = formatting.model_copy(update={"tools": with_marked_names(formatting.tools, TOOLS)})
    marked_messages = []
    for message in messages:
        changes = {"tool_calls": with_marked_names(message.tool_calls, CALLS)}
        if message.role == "tool":
            changes["content"] = new_mark(RESULTS)
        marked_messages.append(message.model_copy(update=changes))
    text = render(marked_formatting, marked_messages)
    for mark, part in parts_by_mark.items():
        if mark not in text:
            raise dropped_error(part)


def dropped_error(part: str) -> InputError:
    return InputError(
        f"this model's chat template drops {part}, so a shorter prompt would be measured.",
        "Use a model that was made for tools, or a template that writes them: "
        "with --chat-template FILE, or in a server's own settings.",
    )


def _as_text(arguments: object) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False)


def _parsed(arguments: object) -> object:
    """Parse arguments that are JSON text. A recorded call may be broken, and then stays text."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
