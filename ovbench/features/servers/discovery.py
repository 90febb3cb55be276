"""Find out what kind of server is at an address, where its endpoints are, and which model is meant."""

import re
from typing import NamedTuple

from ovbench.features.servers.connection import Connection, ServerError
from ovbench.features.servers.wire import ListedModel, Listing
from ovbench.schema.description import ServerKind
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt, listed

_KINDS_BY_OWNER: dict[str | None, ServerKind] = {
    "llamacpp": "llama-server",
    "vllm": "vllm",
    "OVMS": "model-server",
}
_API_VERSION = re.compile(r"/v\d+$")
_MOST_NAMED_MODELS = 12
_OLLAMA_GREETING = b"Ollama is running"


class Discovered(NamedTuple):
    kind: ServerKind
    """Which server it is, or "plain" for an unknown one that has only the OpenAI endpoints."""
    base: str
    """The path of the OpenAI endpoints, such as /v1."""
    model: ListedModel


def discover(connection: Connection) -> Discovered:
    """Look for the server's list of models at the usual paths, and tell the kind of server by that list.

    A server without such a list is accepted if the address names its model.
    """
    address = connection.address
    if _API_VERSION.search(address.path):
        bases = [address.path]
    else:
        # OpenVINO Model Server uses /v3.
        bases = [f"{address.path}/v1", f"{address.path}/v3", address.path]
    for base in bases:
        try:
            listing = connection.ask(f"{base}/models", Listing)
        except ServerError as error:
            if error.not_offered:
                continue
            raise
        model = _choose_model(listing.data or [], connection)
        return Discovered(_kind_of_server(model, connection, base), base, model)
    if not address.model:
        tried_paths = " or ".join(f"{base}/models" for base in bases)
        raise InputError(
            f"{address.origin} lists no models at {tried_paths}.",
            f"Check the address. For a server without that list, write {address.origin}{bases[0]}#NAME.",
        )
    # Older releases of OpenVINO Model Server have no list.
    kind: ServerKind = "model-server" if address.path == "/v3" else "plain"
    return Discovered(kind, bases[0], ListedModel(id=address.model))


def root_of(base: str) -> str:
    """Return the path of the server's own endpoints: that of the OpenAI ones without its /v1 or the like."""
    return _API_VERSION.sub("", base)


def _kind_of_server(model: ListedModel, connection: Connection, base: str) -> ServerKind:
    if model.owned_by in _KINDS_BY_OWNER:
        return _KINDS_BY_OWNER[model.owned_by]
    if _greets_as_ollama(connection, base):
        return "ollama"
    return "plain"


def _greets_as_ollama(connection: Connection, base: str) -> bool:
    """Recognize Ollama by its front page.

    Nothing else identifies it: its `owned_by` names a model's publisher, and others imitate its endpoints.
    """
    try:
        greeting = connection.read(f"{root_of(base)}/", len(_OLLAMA_GREETING))
    except ServerError as error:
        # With no answer at all it may still be Ollama, which must not be measured as another kind.
        if error.status is None:
            raise
        return False
    return greeting == _OLLAMA_GREETING


def _choose_model(models: list[ListedModel], connection: Connection) -> ListedModel:
    """Pick the model that the address names after its #, or else the server's only one."""
    address = connection.address
    if not models:
        raise ServerError(f"{address.origin} serves no model.", "Load one into it.")
    if address.model:
        for model in models:
            if address.model == model.id or address.model in (model.aliases or ()):
                return model
        problem = f'has no model "{excerpt(address.model)}"'
    elif len(models) == 1:
        return models[0]
    else:
        problem = "serves several models"
    names = [excerpt(connection.credentials.hide_in_text(model.id), 100) for model in models]
    raise InputError(
        f"{address.origin} {problem}. It has {listed(names, _MOST_NAMED_MODELS)}.",
        f"Choose one as in {address.origin}{address.path}#{names[0]}",
    )
