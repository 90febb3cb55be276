"""Write a conversation and its tools as each kind of server takes them, for a chat and for its template."""

from collections.abc import Sequence

from ovbench.pipelines.text.tools import message_fields
from ovbench.schema.case import Message
from ovbench.schema.description import ServerKind
from ovbench.schema.functions import entries_of

# The fields from which a server hands earlier thought to its template. vLLM has renamed its field. An unknown
# server gets none, since it may refuse a field that OpenAI's API lacks.
_THOUGHT_FIELDS: dict[ServerKind, tuple[str, ...]] = {
    "llama-server": ("reasoning_content",),
    "vllm": ("reasoning", "reasoning_content"),
    "model-server": ("reasoning_content",),
    "ollama": ("thinking",),
    "plain": (),
}


def conversation_fields(
    kind: ServerKind, messages: Sequence[Message], tools: str | None
) -> dict[str, object]:
    """Return a request's "messages", and its "tools" if it has any."""
    fields: dict[str, object] = {"messages": [_message_body(kind, message) for message in messages]}
    if tools:
        fields["tools"] = entries_of(tools)
    return fields


def _message_body(kind: ServerKind, message: Message) -> dict[str, object]:
    body = message_fields(message, arguments_as_text=kind != "ollama")
    if kind == "ollama" and "name" in body:
        body["tool_name"] = body.pop("name")
    if message.thought:
        body |= dict.fromkeys(_THOUGHT_FIELDS[kind], message.thought)
    return body
