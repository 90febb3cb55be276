"""The tools that a record offers to the model, and the calls in its messages.

OpenAI has three forms of each: that of chat completions, the older one with "functions", and the flat one of
the Responses API. All are brought into the first, which chat templates and servers take.
"""

import json

from ovbench.inputs.records import Fields, checked_text, is_empty, shown
from ovbench.schema.errors import InputError
from ovbench.schema.functions import Entry, entries_text, is_entry
from ovbench.schema.input_limits import is_too_deep

TOOL_FIELDS = ("tools", "functions")
CALL_FIELDS = ("tool_calls", "function_call")
_TOOL_FORM = 'Write each as {"type": "function", "function": {"name": "...", "parameters": {...}}}.'
_CALL_FORM = 'Write each as {"id": "1", "type": "function", "function": {"name": "...", "arguments": "{}"}}.'


def take_tools(fields: Fields) -> str | None:
    """Take the record's "tools" or "functions", and return them as they are stored."""
    tools = []
    for name in TOOL_FIELDS:
        for item in _listed(fields.pop(name, None), f'"{name}"', _TOOL_FORM):
            tools.append(_as_tool(item, name))
    return _checked(tools, "a tool")


def take_calls(message: Fields, subject: str, made_up_id: str) -> str | None:
    """Take a message's calls, and return them as they are stored. The older form gets `made_up_id`."""
    written_calls = _listed(message.pop("tool_calls", None), f'"tool_calls" of {subject}', _CALL_FORM)
    function = message.pop("function_call", None)
    if not is_empty(function):
        written_calls.append({"id": made_up_id, "type": "function", "function": function})
    calls = []
    for call in written_calls:
        if not isinstance(call, dict) or not is_entry(call):
            raise InputError(f"{subject} has a call that names no function: {shown(call)}.", _CALL_FORM)
        calls.append(call)
    return _checked(calls, f"a call of {subject}")


def _listed(value: object, subject: str, fix: str) -> list[object]:
    """Return the items of a list. A table's cell, and many a data set, holds the list as JSON text."""
    if is_empty(value):
        return []
    items = value
    if isinstance(value, str):
        try:
            items = json.loads(value)
        except (ValueError, RecursionError):
            items = None
    if not isinstance(items, list) or is_too_deep(items):
        raise InputError(f"{subject} is {shown(value)}, not a JSON list.", fix)
    return list(items)


def _as_tool(item: object, field: str) -> Entry:
    if isinstance(item, dict):
        if is_entry(item):
            return item
        function = {key: value for key, value in item.items() if key != "type"}
        tool = {"type": "function", "function": function}
        # Anthropic's form looks alike, but no template or server would find its "input_schema".
        is_function = item.get("type", "function") == "function" and "input_schema" not in item
        if is_function and is_entry(tool):
            return tool
    raise InputError(f'"{field}" holds something that is no function in OpenAI\'s form.', _TOOL_FORM)


def _checked(entries: list[Entry], subject: str) -> str | None:
    try:
        text = entries_text(entries)
    except (TypeError, ValueError):
        raise InputError(
            f"{subject} holds a value that JSON does not have, such as NaN or a date.", "Put it in quotes."
        ) from None
    return text and checked_text(text, subject)
