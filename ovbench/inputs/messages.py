"""The conversations in a prompt file: OpenAI's messages, ShareGPT's conversations, and Alpaca's history.

A record is one prompt of the file, as a dict of fields. A `take_` function removes the field that it reads
from the record, so that unused fields can be reported.
"""

from typing import Literal, NamedTuple

from ovbench.inputs.records import Fields, checked_text, filled_names, is_empty, shown
from ovbench.schema.case import Message
from ovbench.schema.errors import InputError

TURN_FIELDS = ("prompt", "turns", "messages")
"""Each of these may hold a list of turns or of messages."""
TOOL_FIELDS = ("tools", "functions", "tool_calls", "function_call")
_TOOL_ROLES = ("tool", "function")
_TOOL_TYPES = ("function_call", "function_call_output", "tool_use", "tool_result")
_WITHOUT_TOOLS = "Remove the tools and their turns, or the whole record."
_ROLES: dict[str, Literal["system", "user", "assistant"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
_ROLES_BY_SPEAKER = {
    **_ROLES,
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
}


class Conversation(NamedTuple):
    history: list[Message]
    """The messages before the first turn, which are sent as they are."""
    turns: list[str]
    """The user's messages that the model answers, one after another."""
    unused: list[str]
    """The names of the fields inside its messages that are not sent."""


class UnusableConversationError(InputError):
    """A stored conversation that cannot be used.

    A scraped data set has thousands, so the caller counts them and leaves them out, and reads on.
    """


def is_message_list(value: object) -> bool:
    """Tell whether a value is a list of chat messages, and not a list of turns or of records."""
    return isinstance(value, list) and any(_is_message(item) for item in value)


def _is_message(item: object) -> bool:
    """Tell a message from a whole record, which may have a "role" too, but also has a field for turns."""
    return isinstance(item, dict) and "role" in item and item.keys().isdisjoint(TURN_FIELDS)


def refuse_tools(fields: Fields, owner: str = "the record") -> None:
    """Refuse tool definitions and calls. A chat template would put them into the prompt."""
    for name in TOOL_FIELDS:
        if not is_empty(fields.get(name)):
            raise InputError(f'{owner} has "{name}", and tools are not supported.', _WITHOUT_TOOLS)


def read_messages(items: object) -> Conversation:
    """Read OpenAI's messages. The last is the only turn, and those before it are its history."""
    if not isinstance(items, list) or not items:
        raise InputError(
            f'"messages" is {shown(items)}, not a list of messages.',
            'Write it as [{"role": "user", "content": "..."}].',
        )
    messages = []
    unused = []
    for number, item in enumerate(items, 1):
        messages.append(_read_message(item, f"message {number}"))
        unused += _unused_field_names(item, used=("role", "content", "type"), list_name="messages")
    *history, last = messages
    if last.role != "user":
        raise InputError(
            f"the last message is from the {last.role}, so the model has nothing to answer.",
            "Remove that message, or add a user message after it.",
        )
    return Conversation(history, [last.content], unused)


def read_users_side(items: object) -> Conversation:
    """Read only the questions of a stored conversation, since the model writes the answers anew."""
    messages = items if isinstance(items, list) else [items]
    try:
        return _users_side(messages)
    except InputError as error:
        raise UnusableConversationError(error.cause) from None


def take_history(fields: Fields) -> list[Message]:
    """Take the earlier turns that Alpaca's form keeps as pairs of a question and its answer.

    A "history" of any other form stays in the record, and gives no messages.
    """
    pairs = fields.get("history")
    if not isinstance(pairs, list):
        return []
    messages = []
    for pair in pairs:
        match pair:
            case [str(question), str(answer)]:
                subject = 'a turn of "history"'
                messages.append(Message(role="user", content=checked_text(question, subject)))
                messages.append(Message(role="assistant", content=checked_text(answer, subject)))
            case _:
                return []
    del fields["history"]
    return messages


def _users_side(items: list[object]) -> Conversation:
    """Keep the user's messages and an opening system message, and drop the stored answers."""
    conversation = Conversation(history=[], turns=[], unused=[])
    for number, item in enumerate(items, 1):
        match item:
            case {"from": speaker, "value": text, **rest} | {"role": speaker, "content": text, **rest}:
                role = _ROLES_BY_SPEAKER.get(str(speaker).strip().lower())
            case _:
                raise InputError(f'message {number} has no "from" and "value".')
        conversation.unused.extend(_unused_field_names(rest, used=(), list_name="conversations"))
        if role == "user":
            conversation.turns.append(checked_text(text, f"message {number}"))
        elif role == "system" and number == 1:
            if text:
                conversation.history.append(Message(role="system", content=checked_text(text, "message 1")))
        elif role != "assistant":
            raise InputError(f"message {number} is from {shown(speaker)}.")
        elif not conversation.turns:
            raise InputError("it starts with an answer.")
    if not conversation.turns:
        raise InputError("it has no question.")
    return conversation


def _unused_field_names(message: dict[object, object], used: tuple[str, ...], list_name: str) -> list[str]:
    """Name a message's filled fields other than the used ones, as in "messages.name"."""
    fields = {str(name): value for name, value in message.items() if name not in used}
    return [f"{list_name}.{name}" for name in filled_names(fields)]


def _read_message(item: object, subject: str) -> Message:
    """Check and read one message in OpenAI's form. `subject` is what errors call it, as in "message 2"."""
    _refuse_tool_item(item, subject)
    if not isinstance(item, dict) or "role" not in item:
        raise InputError(f'{subject} has no "role".', 'Write it as {"role": "user", "content": "..."}.')
    refuse_tools(item, subject)
    written_role = str(item["role"]).strip().lower()
    if written_role in _TOOL_ROLES:
        raise InputError(
            f'{subject} has the role "{written_role}", and tools are not supported.', _WITHOUT_TOOLS
        )
    role = _ROLES.get(written_role)
    if role is None:
        raise InputError(
            f"{subject} has the role {shown(item['role'])}.", f"Use one of: {', '.join(_ROLES)}."
        )
    content = item.get("content")
    if isinstance(content, list):
        content = "\n".join(_part_text(part, subject) for part in content)
    if role == "system" and content == "":
        # An empty system message is how a template's default one is switched off.
        return Message(role=role, content="")
    return Message(role=role, content=checked_text(content, f"the content of {subject}"))


def _refuse_tool_item(item: object, subject: str) -> None:
    if isinstance(item, dict) and item.get("type") in _TOOL_TYPES:
        raise InputError(f'{subject} has a "{item["type"]}", and tools are not supported.', _WITHOUT_TOOLS)


def _part_text(part: object, subject: str) -> str:
    """Return the text of one part of a message whose content is a list of parts."""
    _refuse_tool_item(part, subject)
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)} | str(text):
            return text
    raise InputError(
        f"{subject} has a part that is not text: {shown(part)}.",
        'Keep only parts like {"type": "text", "text": "..."}.',
    )
