"""Where a server is, and which of its models is meant."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from ovbench.schema.errors import InputError

SERVER_DEVICE = "server"
"""Stands for the device of a server's case, which we neither choose nor know."""

_FORM = "Write it as http://HOST:PORT, with the base path if it has an unusual one, and #NAME for a model."
_ENDPOINT = re.compile(r"/(?:chat/completions|completions|models)$")


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int | None
    path: str
    """Without an endpoint or a last slash."""
    model: str | None

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def name(self) -> str:
        return self.model or self.authority

    @property
    def is_loopback(self) -> bool:
        try:
            number = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host.rstrip(".").rpartition(".")[2] == "localhost"
        number = getattr(number, "ipv4_mapped", None) or number
        # Servers announce themselves as 0.0.0.0, and users paste that.
        return number.is_loopback or number.is_unspecified


def is_address(model: str) -> bool:
    return model.lower().startswith(("http://", "https://"))


def parse_address(typed: str) -> Address:
    """No error repeats the address, since it can hold a password."""
    try:
        parts = urlsplit(typed)
        host, port = parts.hostname, parts.port
    except ValueError:
        raise InputError("the server's address has no valid host and port.", _FORM) from None
    if "@" in parts.netloc or parts.query:
        raise InputError(
            "the server's address holds a login or a query, which would be stored with the results.",
            "Leave it out, and put the key into the environment variable OVBENCH_API_KEY.",
        )
    if not host or port == 0 or not re.fullmatch(r"[\w.:%-]+", host) or not typed.isprintable():
        raise InputError("the server's address has no valid host and port.", _FORM)
    path = _ENDPOINT.sub("", parts.path.rstrip("/"))
    return Address(parts.scheme, host, port, path, unquote(parts.fragment) or None)
