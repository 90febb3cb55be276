"""Which kind of server is at an address, under which path, and which of its models is meant."""

import re
from dataclasses import dataclass

from ovbench.backends.openai.connection import Connection, ServerError
from ovbench.backends.openai.wire import ListedModel, Listing
from ovbench.schema.description import ServerKind
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt, listed

_OWNERS: dict[str | None, ServerKind] = {"llamacpp": "llama-server", "vllm": "vllm", "OVMS": "model-server"}
_VERSION = re.compile(r"/v\d+$")
_LISTED_MODELS = 12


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
            models = connection.ask(f"{base}/models", Listing).data
        except ServerError as error:
            if error.not_offered:
                continue
            raise
        chosen = _choose(models, connection)
        return Found(_OWNERS.get(chosen.owned_by, "plain"), base, chosen)
    if not address.model:
        raise InputError(
            f"{address.origin} lists no models at {' or '.join(f'{base}/models' for base in bases)}.",
            f"Check the address. For a server without that list, write {address.origin}{bases[0]}#NAME.",
        )
    # Older releases of Model Server have no list.
    return Found("model-server" if path == "/v3" else "plain", bases[0], ListedModel(id=address.model))


def _choose(models: list[ListedModel], connection: Connection) -> ListedModel:
    address = connection.address
    if not models:
        raise ServerError(f"{address.origin} serves no model.", "Load one into it.")
    fitting = [each for each in models if address.model in (None, each.id, *(each.aliases or ()))]
    if len(fitting) == 1 or (fitting and address.model):
        return fitting[0]
    names = [excerpt(connection.hide(each.id, prose=True), 100) for each in models]
    problem = f'has no model "{excerpt(address.model)}"' if address.model else "serves several models"
    raise InputError(
        f"{address.origin} {problem}. It has {listed(names, _LISTED_MODELS)}.",
        f"Choose one as in {address.origin}{address.path}#{names[0]}",
    )
