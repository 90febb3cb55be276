"""What kind of server answers, and its tokenizer where it lends one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ovbench.features.servers.connection import Answer, Connection, ServerError
from ovbench.features.servers.wire import ListedModel, Listing, Text, Tokens
from ovbench.pipelines.text.prompting import Prompting
from ovbench.schema.case import Formatting, Message
from ovbench.schema.description import ServerKind
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt, listed

_OWNERS: dict[str | None, ServerKind] = {"llamacpp": "llama-server", "vllm": "vllm", "OVMS": "model-server"}
_VERSION = re.compile(r"/v\d+$")
_LISTED_MODELS = 12
_OLLAMA_GREETING = b"Ollama is running"


@dataclass(frozen=True)
class Found:
    kind: ServerKind
    base: str
    """The path of the OpenAI endpoints."""
    listed: ListedModel

    @property
    def root(self) -> str:
        """The path of the server's own endpoints."""
        return _VERSION.sub("", self.base)


def discover(connection: Connection) -> Found:
    address = connection.address
    path = address.path
    bases = [path] if _VERSION.search(path) else [f"{path}/v1", f"{path}/v3", path]
    for base in bases:
        try:
            models = connection.ask(f"{base}/models", Listing).data or []
        except ServerError as error:
            if error.not_offered:
                continue
            raise
        chosen = _choose(models, connection)
        found = Found(_OWNERS.get(chosen.owned_by, "plain"), base, chosen)
        is_ollama = found.kind == "plain" and _greets_as_ollama(connection, found.root)
        return replace(found, kind="ollama") if is_ollama else found
    if not address.model:
        raise InputError(
            f"{address.origin} lists no models at {' or '.join(f'{base}/models' for base in bases)}.",
            f"Check the address. For a server without that list, write {address.origin}{bases[0]}#NAME.",
        )
    # Older releases of Model Server have no list.
    return Found("model-server" if path == "/v3" else "plain", bases[0], ListedModel(id=address.model))


def _greets_as_ollama(connection: Connection, root: str) -> bool:
    """Its `owned_by` is whoever published the model, and other servers imitate its endpoints."""
    try:
        return connection.read(f"{root}/", len(_OLLAMA_GREETING)) == _OLLAMA_GREETING
    except ServerError as error:
        # Without a status, an Ollama would be measured as another kind.
        if error.status is None:
            raise
        return False


def _choose(models: list[ListedModel], connection: Connection) -> ListedModel:
    address = connection.address
    if not models:
        raise ServerError(f"{address.origin} serves no model.", "Load one into it.")
    fitting = [each for each in models if address.model in (None, each.id, *(each.aliases or ()))]
    if len(fitting) == 1 or (fitting and address.model):
        return fitting[0]
    names = [excerpt(connection.credentials.hide_in_text(each.id), 100) for each in models]
    problem = f'has no model "{excerpt(address.model)}"' if address.model else "serves several models"
    raise InputError(
        f"{address.origin} {problem}. It has {listed(names, _LISTED_MODELS)}.",
        f"Choose one as in {address.origin}{address.path}#{names[0]}",
    )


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
