"""A MODEL that is the address of a server. No message repeats the address, since it can hold a password."""

import re
from urllib.parse import urlsplit

from ovbench.models.source import HUB_PREFIX, Source
from ovbench.schema.errors import InputError
from ovbench.schema.model import LocalModel, ModelInfo

_HUB_PAGE = re.compile(
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)(?:/(?:blob|resolve)/[^/]+/([^?#]+\.gguf))?",
    re.IGNORECASE,
)
_EXAMPLE = "Give it as in http://127.0.0.1:8080."


def locate_server(typed: str) -> Source:
    """Checks the address, and sends nothing to it."""
    if page := _HUB_PAGE.match(typed):
        fix = (
            f"Give the file as {HUB_PREFIX}{page[1]}/{page[2]}"
            if page[2]
            else f"Give the id alone: {page[1]}"
        )
        raise InputError("MODEL is a page of the Hugging Face Hub, not a server.", fix)
    try:
        address = urlsplit(typed)
        valid = bool(address.hostname) and address.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError("MODEL is a web address with no valid host and port.", _EXAMPLE)
    if "@" in address.netloc:
        raise InputError(
            "the server's address holds a login, which would get into the results.",
            "Leave it out, and put the API key into the environment.",
        )
    return Source(typed, needs_export=False, config={}, files={}, format="server")


def served_model(source: Source) -> LocalModel:
    return LocalModel(source.typed, ModelInfo(source=source.typed, name=source.name, format="server"))
