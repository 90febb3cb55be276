"""Use a server's own tokenizer and chat template, through the endpoints that llama-server and vLLM have.

The base class `Prompting` builds prompts of exact lengths from these, as it does for a local model.
`encode` reads a special token's text, such as "</s>", as that token. It adds a BOS only if it is asked to.
"""

from collections.abc import Sequence

from ovbench.features.servers.connection import Answer, Connection, ServerError
from ovbench.features.servers.messages import conversation_fields
from ovbench.features.servers.requests import raw_text
from ovbench.features.servers.wire import Text, Tokens
from ovbench.pipelines.text.prompting import Prompting
from ovbench.schema.case import Formatting, Message
from ovbench.schema.description import ServerKind
from ovbench.schema.errors import InputError


class ServerPrompter(Prompting):
    """What the two servers have in common. `root` is the path before their own endpoints."""

    kind: ServerKind

    def __init__(self, connection: Connection, root: str, model_id: str) -> None:
        self._connection = connection
        self._root = root
        self._model_id = model_id

    def has_template(self, formatting: Formatting) -> bool:
        """Assume that the server has a template. If it has none, applying it fails."""
        return not formatting.raw

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        """Turn ids into text. Special tokens are always spelled out: neither server can be told otherwise."""
        if not ids:
            return ""
        answer = self._post("/detokenize", Text, tokens=list(ids))
        return answer.content or answer.prompt or ""

    def _apply_template(
        self,
        path: str,
        answer_type: type[Answer],
        formatting: Formatting,
        messages: Sequence[Message],
        *,
        reply: bool,
    ) -> Answer:
        """Have the server apply its chat template. With `reply`, the result opens the assistant's turn."""
        try:
            return self._post(
                path,
                answer_type,
                **conversation_fields(self.kind, messages, formatting.tools),
                add_generation_prompt=reply,
                chat_template_kwargs=formatting.variables,
            )
        except ServerError as error:
            if error.status not in (400, 500):
                raise
            fix = "Start the server with another template, or use none with --raw."
            raise InputError(f"the chat template failed: {error.cause}", fix) from None

    def _post(self, path: str, answer_type: type[Answer], **body: object) -> Answer:
        return self._connection.ask(self._root + path, answer_type, {"model": self._model_id, **body})


class LlamaPrompter(ServerPrompter):
    """For llama-server, whose template endpoint gives text."""

    kind = "llama-server"

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self._post("/tokenize", Tokens, content=text, add_special=add_special_tokens).tokens

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        if formatting.raw:
            return raw_text(messages)
        answer = self._apply_template("/apply-template", Text, formatting, messages, reply=reply)
        return answer.prompt or ""

    def _ids(self, formatting: Formatting, messages: Sequence[Message]) -> list[int]:
        """Return a conversation's token ids, made as the chat endpoint makes them.

        The server takes the BOS out of a template's text, and lets the tokenizer add it.
        """
        return self.encode(self.render(formatting, messages), add_special_tokens=True)


class VllmPrompter(ServerPrompter):
    """For vLLM, which applies its template only as part of tokenizing."""

    kind = "vllm"

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self._post("/tokenize", Tokens, prompt=text, add_special_tokens=add_special_tokens).tokens

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        if formatting.raw:
            return raw_text(messages)
        answer = self._apply_template("/tokenize", Tokens, formatting, messages, reply=reply)
        return self.decode(answer.tokens)

    def _ids(self, formatting: Formatting, messages: Sequence[Message]) -> list[int]:
        """Return a conversation's token ids, up to the start of the assistant's turn."""
        if formatting.raw:
            return super()._ids(formatting, messages)
        return self._apply_template("/tokenize", Tokens, formatting, messages, reply=True).tokens
