"""Where a scheduler is, and with which keys it is spoken to. Nothing here opens a socket."""

import ipaddress
import ssl
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from ovbench.host.extras import install_hint
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 8786
AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.pem", "cert.pem", "key.pem"
_MAKE_CERTIFICATES = "`ovbench fleet certificates DIR` makes the folder for --tls."


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    tls: Path | None = None
    """The folder of certificates. None stands for this user's own."""
    insecure: bool = False

    @property
    def scheme(self) -> str:
        return "tcp" if self.insecure else "tls"

    @property
    def address(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    @property
    def as_typed(self) -> list[str]:
        return [self.address, *(["--tls", str(self.tls)] if self.tls else ["--insecure"] * self.insecure)]


def require_extra() -> None:
    if not (find_spec("distributed") and find_spec("cryptography")):
        raise InputError(
            "a fleet needs Dask distributed and cryptography, which are not both installed.",
            install_hint("fleet"),
        )


def parse_endpoint(typed: str, *, tls: Path | None = None, insecure: bool = False) -> Endpoint:
    scheme, host, port = _split(typed)
    if insecure and (tls or scheme == "tls"):
        raise InputError("--insecure means doing without TLS.", "Leave out --insecure, or --tls and tls://.")
    if scheme == "tcp" and not insecure:
        raise InputError("tcp:// is an address without TLS.", "Leave out tcp://.")
    if tls:
        check_certificates(tls)
    elif not (is_loopback(host) or insecure):
        raise InputError(
            f"{excerpt(host)} is not a loopback address, so the machines need certificates in common.",
            f"Add --tls DIR. {_MAKE_CERTIFICATES}",
        )
    return Endpoint(host, port, tls and tls.absolute(), insecure)


def _split(typed: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(typed if "://" in typed else f"//{typed}")
        host, port = parts.hostname, parts.port
        extras = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
        if host and not extras and parts.scheme in ("", "tcp", "tls") and not any(map(str.isspace, typed)):
            host = LOOPBACK if host == "localhost" else host
            return parts.scheme, host, DEFAULT_PORT if port is None else port
    except ValueError:
        pass
    # What was typed is not repeated, since it can hold a password.
    raise InputError(
        "that is not the address of a scheduler.",
        f"Write HOST or HOST:PORT and nothing else, such as {LOOPBACK}:{DEFAULT_PORT}.",
    )


def is_loopback(host: str) -> bool:
    """A name is never taken for one, since what it stands for can change after the check."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_certificates(folder: Path) -> None:
    for name in (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}.", _MAKE_CERTIFICATES)
    try:
        context = ssl.create_default_context(cafile=folder / AUTHORITY_FILE)
        # Without a password of ours, OpenSSL would ask for one at each connection.
        context.load_cert_chain(folder / CERTIFICATE_FILE, folder / KEY_FILE, password="")
    except OSError as error:
        raise InputError(
            f"the certificates in {folder} cannot be used: {error.strerror}.",
            f"Copy the whole folder again; {KEY_FILE} must have no password.",
        ) from None
