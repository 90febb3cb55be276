"""The conversations in a prompt file: OpenAI's messages, ShareGPT's conversations, and Alpaca's history.

A record is one prompt of the file, as a dict of fields. A `take_` function removes the field that it reads
from the record, so that unused fields can be reported.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ovbench.inputs.records import Fields, checked_text, filled_names, is_empty, shown
from ovbench.inputs.tools import CALL_FIELDS, take_calls
from ovbench.schema.case import THOUGHT_FIELDS, Message, Role, turn_positions
from ovbench.schema.errors import InputError
from ovbench.schema.functions import entries_of, entries_text

TURN_FIELDS = ("prompt", "turns", "messages")
"""Each of these may hold a list of turns or of messages."""
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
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
    """The texts of the messages that the model answers, one after another."""
    unused: list[str]
    """The names of the fields inside its messages that are not sent."""
    recorded: tuple[Message, ...] = ()
    """The messages from the first turn on, where `turns` does not say all of them."""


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


def read_messages(items: object, *, replay: bool | None = None, has_tools: bool = False) -> Conversation:
    """Read OpenAI's messages. The last is the only turn, and those before it are its history.

    With `replay`, each message that the assistant answered is a turn too. Where that is None, only an agent's
    finished conversation is replayed: one with tools or calls, which ends in an answer.
    """
    if not isinstance(items, list) or not items:
        raise InputError(
            f'"messages" is {shown(items)}, not a list of messages.',
            'Write it as [{"role": "user", "content": "..."}].',
        )
    messages, unused = _read_each_message(items)
    last_role = messages[-1].role
    if replay is None:
        is_of_agent = has_tools or any(message.tool_calls for message in messages)
        replay = is_of_agent and last_role == "assistant"
    positions = turn_positions(messages)
    if last_role == "system" or not positions or (last_role == "assistant" and not replay):
        raise InputError(
            f"the last message is from the {last_role}, so the model has nothing to answer.",
            'Remove that message, or add a user message after it. To replay a recording, add "replay": true.',
        )
    if not replay:
        positions = positions[-1:]
    first, last = positions[0], positions[-1]
    asking_roles = [message.role for message in messages if message.role in ("user", "tool")]
    if asking_roles[0] == "tool":
        raise InputError(
            "a tool's result comes before any message of the user.", "Start with the user's question."
        )
    turns = [messages[position].content for position in positions]
    if first == last and messages[first].role == "user":
        return Conversation(messages[:first], turns, unused)
    return Conversation(messages[:first], turns, unused, recorded=tuple(messages[first : last + 1]))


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


def _unused_field_names(message: Mapping[Any, object], used: tuple[str, ...], list_name: str) -> list[str]:
    """Name a message's filled fields other than the used ones, as in "messages.name"."""
    fields = {str(name): value for name, value in message.items() if name not in used}
    return [f"{list_name}.{name}" for name in filled_names(fields)]


def _read_each_message(items: list[object]) -> tuple[list[Message], list[str]]:
    """Return the messages, and the names of their fields that are not sent."""
    messages: list[Message] = []
    unused = []
    for number, item in enumerate(items, 1):
        fields = _message_fields(item, f"message {number}")
        message = _take_message(fields, number)
        unused += _unused_field_names(fields, used=("type",), list_name="messages")
        # The Responses API has an item for each call that the assistant made in one message.
        is_lone_call = fields.get("type") == "function_call"
        if is_lone_call and messages and messages[-1].role == "assistant":
            calls = entries_of(messages[-1].tool_calls) + entries_of(message.tool_calls)
            message = messages.pop().model_copy(update={"tool_calls": entries_text(calls)})
        messages.append(message)
    return messages, unused


def _message_fields(item: object, subject: str) -> Fields:
    """Copy a message's fields. A call or a result of the Responses API gets those of a chat message."""
    fields: Fields = dict(item) if isinstance(item, dict) else {}
    if fields.get("type") == "function_call":
        function = {"name": fields.pop("name", None), "arguments": fields.pop("arguments", None)}
        call = {"id": fields.pop("call_id", None), "type": "function", "function": function}
        return fields | {"role": "assistant", "tool_calls": [call]}
    if fields.get("type") == "function_call_output":
        result = {
            "role": "tool",
            "tool_call_id": fields.pop("call_id", None),
            "content": fields.pop("output", None),
        }
        return fields | result
    if "role" not in fields:
        raise InputError(f'{subject} has no "role".', 'Write it as {"role": "user", "content": "..."}.')
    return fields


def _take_message(fields: Fields, number: int) -> Message:
    """Check and take one message in OpenAI's form. `number` counts the messages from 1."""
    subject = f"message {number}"
    written_role = fields.pop("role")
    role_name = str(written_role).strip().lower()
    role = _ROLES.get(role_name)
    if role is None:
        raise InputError(
            f"{subject} has the role {shown(written_role)}.", f"Use one of: {', '.join(_ROLES)}."
        )
    if isinstance(parts := fields.get("content"), list):
        fields["content"] = "\n".join(_part_text(part, subject) for part in parts)
    if role == "assistant":
        return _take_answer(fields, number)
    if any(not is_empty(fields.get(name)) for name in CALL_FIELDS):
        raise InputError(f"{subject} calls a tool, but is from the {role}.", 'Give it the role "assistant".')
    if role_name == "function":
        fields.setdefault("tool_call_id", _made_up_call_id(number - 1))
    if role == "tool":
        return _take_result(fields, subject)
    content = fields.pop("content", None)
    if role == "system" and content == "":
        # An empty system message is how a template's default one is switched off.
        return Message(role=role, content="")
    return Message(role=role, content=checked_text(content, f"the content of {subject}"))


def _take_answer(fields: Fields, number: int) -> Message:
    """Take a message of the assistant, which needs no text if it calls a tool."""
    subject = f"message {number}"
    calls = take_calls(fields, subject, _made_up_call_id(number))
    is_null = "content" in fields and fields["content"] is None
    content = fields.pop("content", None)
    if calls and content is None:
        content = ""
    return Message(
        role="assistant",
        content=_checked_content(content, subject, may_be_blank=bool(calls)),
        thought=_take_thought(fields, subject),
        tool_calls=calls,
        has_null_content=is_null,
    )


def _take_thought(fields: Fields, subject: str) -> str | None:
    """Take the first of the fields for thought that holds a text, and any other that repeats it."""
    thought = None
    for name in THOUGHT_FIELDS:
        value = fields.get(name)
        if isinstance(value, str) and value.strip() and thought in (None, value):
            thought = checked_text(fields.pop(name), f'"{name}" of {subject}')
    return thought


def _take_result(fields: Fields, subject: str) -> Message:
    """Take a tool's result, which may be empty."""
    content = fields.pop("content", None)
    labels = {}
    for name in ("tool_call_id", "name"):
        if not is_empty(value := fields.pop(name, None)):
            labels[name] = checked_text(value, f'"{name}" of {subject}')
    return Message(
        role="tool",
        content=_checked_content(content, subject, may_be_blank=True),
        tool_call_id=labels.get("tool_call_id"),
        name=labels.get("name"),
    )


def _checked_content(content: object, subject: str, *, may_be_blank: bool) -> str:
    if may_be_blank and isinstance(content, str) and not content.strip():
        return content
    return checked_text(content, f"the content of {subject}")


def _made_up_call_id(message_number: int) -> str:
    """Make an id for a call in the older form. Mistral's templates demand nine letters and digits."""
    return f"call{message_number:05d}"


def _part_text(part: object, subject: str) -> str:
    """Return the text of one part of a message whose content is a list of parts."""
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)} | str(text):
            return text
        case {"type": "tool_use" | "tool_result" as kind}:
            raise InputError(
                f'{subject} has a "{kind}", which is Anthropic\'s form.',
                'Write calls as "tool_calls", and results as messages with the role "tool".',
            )
    raise InputError(
        f"{subject} has a part that is not text: {shown(part)}.",
        'Keep only parts like {"type": "text", "text": "..."}.',
    )
