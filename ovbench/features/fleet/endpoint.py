"""Where a scheduler is, and with which keys it is spoken to. Nothing here opens a socket."""

import ipaddress
import os
import secrets
import ssl
import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from ovbench.host.files import scratch_folder
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 8786
AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.pem", "cert.pem", "key.pem"
_MAKE_CERTIFICATES = "`ovbench fleet certificates DIR` makes the folder for --tls."
VALID_DAYS = 365
# These keys never leave the machine, and nobody is to have to renew them.
_OWN_VALID_DAYS = 100 * 365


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


def parse_endpoint(typed: str, *, tls: Path | None = None, insecure: bool = False) -> Endpoint:
    scheme, host, port = _split(typed)
    if insecure and (tls or scheme == "tls"):
        raise InputError("--insecure means doing without TLS.", "Leave out --insecure, or --tls and tls://.")
    if scheme == "tcp" and not insecure:
        raise InputError("tcp:// is an address without TLS.", "Leave out tcp://.")
    if tls:
        _check_certificates(tls)
    elif not (is_loopback(host) or insecure):
        raise InputError(
            f"{excerpt(host)} is not a loopback address, so the machines need certificates in common.",
            f"Add --tls DIR. {_MAKE_CERTIFICATES}",
        )
    return Endpoint(host, port, tls and tls.absolute(), insecure)


def is_loopback(host: str) -> bool:
    """A name is never taken for one, since what it stands for can change after the check."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def own_certificates() -> Path:
    """This user's, made on first use. They are not in the cache, since hosts on one machine have one each."""
    folder = platformdirs.user_config_path("ovbench", appauthor=False) / "fleet-keys"
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with scratch_folder(folder.parent) as scratch:
                make_certificates(scratch / folder.name, _OWN_VALID_DAYS)
                (scratch / folder.name).rename(folder)
    except OSError as error:
        # Of commands that start at once, only one can rename. The others use its keys.
        if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises without permission
            raise InputError(
                f"cannot make keys in {folder}: {error.strerror}.",
                "Give --tls a folder from `ovbench fleet certificates`.",
            ) from None
    renew = f"Delete {folder} to get new keys, and start the fleet again."
    try:
        _check_certificates(folder)
    except InputError as error:
        raise InputError(error.cause, renew) from None
    if sys.platform != "win32" and (folder / KEY_FILE).stat().st_mode & 0o077:
        raise InputError(f"{folder / KEY_FILE} is open to other users, who could run programs as you.", renew)
    return folder


def make_certificates(folder: Path, valid_days: int = VALID_DAYS) -> None:
    """The authority's key is thrown away, so that no second certificate can ever be signed."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = f"ovbench fleet {secrets.token_hex(4)}"
    authority = _unsigned(issuer, issuer, authority_key, valid_days)
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    member = _unsigned("ovbench fleet member", issuer, key, valid_days).add_extension(uses, critical=False)
    pem = serialization.Encoding.PEM
    contents = {
        AUTHORITY_FILE: authority.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        CERTIFICATE_FILE: member.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        KEY_FILE: key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    }
    try:
        if taken := [name for name in contents if os.path.lexists(folder / name)]:
            raise InputError(f"{folder} already holds {taken[0]}.", "Choose a new folder.")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).touch(mode=0o600, exist_ok=False)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise InputError(
            f"cannot write to {folder}: {error.strerror}.", "Give a folder that you can write to."
        ) from None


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


def _check_certificates(folder: Path) -> None:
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


def _unsigned(
    subject: str, issuer: str, key: ec.EllipticCurvePrivateKey, valid_days: int
) -> x509.CertificateBuilder:
    """The authority is the one that issues its own certificate."""
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={issuer}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # The clocks of the hosts differ.
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=valid_days),
    ).add_extension(x509.BasicConstraints(ca=subject == issuer, path_length=None), critical=True)
