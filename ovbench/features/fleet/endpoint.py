"""The address of a fleet's scheduler, and the TLS certificates for it. Nothing here opens a socket.

All machines of a fleet use one folder of certificates, which --tls names. On a single machine, the user's own
folder is used, which is made when it is first needed.
"""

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

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8786
AUTHORITY_FILE = "ca.pem"
CERTIFICATE_FILE = "cert.pem"
KEY_FILE = "key.pem"
_GROUP_AND_OTHER_PERMISSIONS = 0o077
_MAKE_CERTIFICATES = "`ovbench fleet certificates DIR` makes the folder for --tls."
VALID_DAYS = 365
# The user's own certificates never leave the machine, and should never need renewing.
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
        """Return the words that name this endpoint on a command line."""
        if self.tls:
            return [self.address, "--tls", str(self.tls)]
        if self.insecure:
            return [self.address, "--insecure"]
        return [self.address]


def parse_endpoint(typed: str, *, tls: Path | None = None, insecure: bool = False) -> Endpoint:
    """Parse an address with its --tls and --insecure. One that is not loopback needs one of the two."""
    scheme, host, port = _split_address(typed)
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
    tls_folder = tls.absolute() if tls else None
    return Endpoint(host, port, tls_folder, insecure)


def is_loopback(host: str) -> bool:
    """Tell whether this is a loopback IP address. A name never counts, since its address can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def own_certificates() -> Path:
    """Return the folder of this user's own certificates, which are made on first use.

    They are not in the cache, since several hosts on one machine have a cache each. Raise InputError if they
    cannot be made or loaded, or if other users have access to the key.
    """
    folder = platformdirs.user_config_path("ovbench", appauthor=False) / "fleet-keys"
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with scratch_folder(folder.parent) as scratch:
                draft = scratch / folder.name
                make_certificates(draft, _OWN_VALID_DAYS)
                draft.rename(folder)
    except OSError as error:
        # Of commands that start at once, only one can rename. The others use its keys.
        if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises without permission
            raise InputError(
                f"cannot make keys in {folder}: {error.strerror}.",
                "Give --tls a folder from `ovbench fleet certificates`.",
            ) from None

    fix = f"Delete {folder} to get new keys, and start the fleet again."
    try:
        _check_certificates(folder)
    except InputError as error:
        raise InputError(error.cause, fix) from None
    key_file = folder / KEY_FILE
    if sys.platform != "win32" and key_file.stat().st_mode & _GROUP_AND_OTHER_PERMISSIONS:
        raise InputError(f"{key_file} is open to other users, who could run programs as you.", fix)
    return folder


def make_certificates(folder: Path, valid_days: int = VALID_DAYS) -> None:
    """Write a new certificate authority into `folder`, with one certificate and key for all machines."""
    contents = _new_certificate_files(valid_days)
    try:
        for name in contents:
            if os.path.lexists(folder / name):
                raise InputError(f"{folder} already holds {name}.", "Choose a new folder.")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).touch(mode=0o600, exist_ok=False)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise InputError(
            f"cannot write to {folder}: {error.strerror}.", "Give a folder that you can write to."
        ) from None


def _new_certificate_files(valid_days: int) -> dict[str, bytes]:
    """Make the contents of a folder of certificates, by file name.

    The authority's key is thrown away, so that no second certificate can ever be signed.
    """
    authority_key = ec.generate_private_key(ec.SECP256R1())
    member_key = ec.generate_private_key(ec.SECP256R1())
    issuer = f"ovbench fleet {secrets.token_hex(4)}"
    authority = _unsigned_certificate(issuer, issuer, authority_key, valid_days)
    member = _unsigned_certificate("ovbench fleet member", issuer, member_key, valid_days)
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    member = member.add_extension(uses, critical=False)

    pem = serialization.Encoding.PEM
    key_format = serialization.PrivateFormat.PKCS8
    return {
        AUTHORITY_FILE: authority.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        CERTIFICATE_FILE: member.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        KEY_FILE: member_key.private_bytes(pem, key_format, serialization.NoEncryption()),
    }


def _split_address(typed: str) -> tuple[str, str, int]:
    """Split [SCHEME://]HOST[:PORT] into its scheme, which may be empty, its host and its port."""
    # What was typed is not repeated, since it can hold a password.
    refusal = InputError(
        "that is not the address of a scheduler.",
        f"Write HOST or HOST:PORT and nothing else, such as {LOOPBACK}:{DEFAULT_PORT}.",
    )
    url = typed if "://" in typed else f"//{typed}"
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise refusal from None

    host = parts.hostname
    has_extras = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
    has_spaces = any(character.isspace() for character in typed)
    if not host or has_extras or has_spaces or parts.scheme not in ("", "tcp", "tls"):
        raise refusal
    if host == "localhost":
        host = LOOPBACK
    if port is None:
        port = DEFAULT_PORT
    return parts.scheme, host, port


def _check_certificates(folder: Path) -> None:
    """Raise InputError unless the folder has all three files, and OpenSSL can load them."""
    for name in (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}.", _MAKE_CERTIFICATES)
    try:
        context = ssl.create_default_context(cafile=folder / AUTHORITY_FILE)
        # The empty password makes an encrypted key fail here. OpenSSL would prompt for it at each connection.
        context.load_cert_chain(folder / CERTIFICATE_FILE, folder / KEY_FILE, password="")
    except OSError as error:
        raise InputError(
            f"the certificates in {folder} cannot be used: {error.strerror}.",
            f"Copy the whole folder again; {KEY_FILE} must have no password.",
        ) from None


def _unsigned_certificate(
    subject: str, issuer: str, key: ec.EllipticCurvePrivateKey, valid_days: int
) -> x509.CertificateBuilder:
    """Build a certificate that is ready to be signed. One that issues itself is the authority's."""
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={issuer}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # Start a day early, since a host's clock may be behind ours.
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=valid_days),
    )
    is_authority = subject == issuer
    return builder.add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
