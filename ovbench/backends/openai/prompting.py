"""The template and tokenizer of llama-server and vLLM, which answer questions about them."""

from collections.abc import Sequence

from ovbench.backends.openai.connection import Answer, Connection, ServerError
from ovbench.backends.openai.discovery import Found
from ovbench.backends.openai.wire import Text, Tokens
from ovbench.backends.prompting import Prompting
from ovbench.schema.case import Formatting
from ovbench.schema.errors import InputError
from ovbench.schema.prompt import Message


class ServerPrompter(Prompting):
    def __init__(self, connection: Connection, found: Found) -> None:
        self._connection = connection
        self._found = found

    def has_template(self, formatting: Formatting) -> bool:
        return not formatting.raw

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        """Special tokens are always spelled out: neither server can be told otherwise."""
        text = self._ask("/detokenize", Text, tokens=list(ids)) if ids else Text()
        return text.content or text.prompt or ""

    def _apply_template(
        self,
        path: str,
        answer: type[Answer],
        formatting: Formatting,
        messages: Sequence[Message],
        reply: bool,
    ) -> Answer:
        try:
            return self._ask(
                path,
                answer,
                messages=[message.model_dump() for message in messages],
                add_generation_prompt=reply,
                chat_template_kwargs=formatting.variables,
            )
        except ServerError as error:
            if error.status not in (400, 500):
                raise
            fix = "Start the server with another template, or use none with --raw."
            raise InputError(f"the chat template failed: {error.cause}", fix) from None

    def _ask(self, path: str, answer: type[Answer], **body: object) -> Answer:
        return self._connection.ask(self._found.root + path, answer, {"model": self._found.listed.id, **body})


class LlamaPrompter(ServerPrompter):
    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self._ask("/tokenize", Tokens, content=text, add_special=add_special_tokens).tokens

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        if formatting.raw:
            return raw_text(messages)
        return self._apply_template("/apply-template", Text, formatting, messages, reply).prompt or ""

    def _ids(self, formatting: Formatting, messages: Sequence[Message]) -> list[int]:
        # As its chat endpoint does: it takes the BOS out of a template, and lets the tokenizer add it.
        return self.encode(self.render(formatting, messages), add_special_tokens=True)


class VllmPrompter(ServerPrompter):
    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self._ask("/tokenize", Tokens, prompt=text, add_special_tokens=add_special_tokens).tokens

    def render(self, formatting: Formatting, messages: Sequence[Message], *, reply: bool = True) -> str:
        if formatting.raw:
            return raw_text(messages)
        return self.decode(self._apply_template("/tokenize", Tokens, formatting, messages, reply).tokens)

    def _ids(self, formatting: Formatting, messages: Sequence[Message]) -> list[int]:
        if formatting.raw:
            return super()._ids(formatting, messages)
        return self._apply_template("/tokenize", Tokens, formatting, messages, True).tokens


def raw_text(messages: Sequence[Message]) -> str:
    return "\n".join(message.content for message in messages)
