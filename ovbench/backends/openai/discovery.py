"""Which kind of server is at an address, under which path, and which of its models is meant."""

import re
from dataclasses import dataclass, replace

from ovbench.backends.openai.connection import Connection, ServerError
from ovbench.backends.openai.wire import ListedModel, Listing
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
