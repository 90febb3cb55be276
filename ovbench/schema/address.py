"""Parse a server's address, such as http://localhost:8000/v1#NAME, where NAME picks one of its models."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from ovbench.schema.errors import InputError

SERVER_DEVICE = "server"
"""The name that stands for the device of a server's case, which we neither choose nor know."""

_NO_VALID_HOST = "the server's address has no valid host and port."
_HOW_TO_WRITE = (
    "Write it as http://HOST:PORT, with the base path if it has an unusual one, and #NAME for a model."
)
_HOST = re.compile(r"[\w.:%-]+")
_ENDPOINT = re.compile(r"/(?:chat/completions|completions|models)$")


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int | None
    path: str
    """The base path, without an endpoint such as /models or a last slash."""
    model: str | None
    """The name of the model, if one came after a #."""

    @property
    def authority(self) -> str:
        """The host and the port, as a URL spells them."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def name(self) -> str:
        """The name to show for it: that of the model, or else the host and the port."""
        return self.model or self.authority

    @property
    def is_loopback(self) -> bool:
        """Whether the address is a loopback one, and so of this machine. No host name is looked up."""
        try:
            ip = ipaddress.ip_address(self.host)
        except ValueError:
            top_level_domain = self.host.rstrip(".").split(".")[-1]
            return top_level_domain == "localhost"
        if isinstance(ip, ipaddress.IPv6Address) and ip.ipv4_mapped:
            ip = ip.ipv4_mapped
        # Servers announce themselves as 0.0.0.0, and users paste that.
        return ip.is_loopback or ip.is_unspecified


def is_address(model: str) -> bool:
    """Tell whether what the user gave as a model is the address of a server."""
    return model.lower().startswith(("http://", "https://"))


def parse_address(typed: str) -> Address:
    """Parse an address or raise an InputError. The error never quotes the address: it may hold a password."""
    try:
        parts = urlsplit(typed)
        host = parts.hostname
        port = parts.port
    except ValueError:
        raise InputError(_NO_VALID_HOST, _HOW_TO_WRITE) from None
    if "@" in parts.netloc or parts.query:
        raise InputError(
            "the server's address holds a login or a query, which would be stored with the results.",
            "Leave it out, and put the key into the environment variable OVBENCH_API_KEY.",
        )
    if not host or port == 0 or not _HOST.fullmatch(host) or not typed.isprintable():
        raise InputError(_NO_VALID_HOST, _HOW_TO_WRITE)
    path = _ENDPOINT.sub("", parts.path.rstrip("/"))
    model = unquote(parts.fragment) or None
    return Address(parts.scheme, host, port, path, model)
