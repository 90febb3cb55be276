"""Which environment variable holds a server's key, so that no server gets one that was meant for another."""

import os
import re
from collections.abc import Iterable

from ovbench.schema.address import Address
from ovbench.schema.errors import InputError

ANY_SERVER = "OVBENCH_API_KEY"
_OPENAI = "https://api.openai.com"


def own_variable(address: Address) -> str:
    # A hyphen is doubled, so that a-b.org and a.b.org do not share a name.
    return f"{ANY_SERVER}_" + re.sub(r"\W", "_", address.authority.replace("-", "__")).upper()


def key_variable(address: Address) -> str | None:
    """The first that is set. An empty one stands for no key."""
    names = [own_variable(address), *(["OPENAI_API_KEY"] if address.origin == _OPENAI else []), ANY_SERVER]
    return next((name for name in names if name in os.environ), None)


def api_key(address: Address) -> str | None:
    name = key_variable(address)
    key = os.environ[name].strip() if name else ""
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{name} holds characters that no API key has.", "Set it to the key alone.")
    return key or None


def refuse_shared_key(addresses: Iterable[Address]) -> None:
    sharing = {each.origin: each for each in addresses if api_key(each) and key_variable(each) == ANY_SERVER}
    if len(sharing) > 1:
        raise InputError(
            f"{ANY_SERVER} would be sent to {len(sharing)} different servers.",
            "Unset it, and set a variable for each server that needs a key: "
            + ", ".join(map(own_variable, sharing.values())),
        )
