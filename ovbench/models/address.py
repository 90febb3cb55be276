"""A MODEL that is the address of a server. No message repeats the address, since it can hold a password."""

import re

from ovbench.models.source import HUB_PREFIX, Source
from ovbench.schema.address import parse_address
from ovbench.schema.errors import InputError
from ovbench.schema.model import LocalModel, ModelInfo

_HUB_PAGE = re.compile(
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)(?:/(?:blob|resolve)/[^/]+/([^?#]+\.gguf))?",
    re.IGNORECASE,
)


def locate_server(typed: str) -> Source:
    """Checks the address, and sends nothing to it."""
    if page := _HUB_PAGE.match(typed):
        fix = (
            f"Give the file as {HUB_PREFIX}{page[1]}/{page[2]}"
            if page[2]
            else f"Give the id alone: {page[1]}"
        )
        raise InputError("MODEL is a page of the Hugging Face Hub, not a server.", fix)
    parse_address(typed)
    return Source(typed, needs_export=False, config={}, files={}, format="server")


def served_model(source: Source) -> LocalModel:
    return LocalModel(source.typed, ModelInfo(source=source.typed, name=source.name, format="server"))
