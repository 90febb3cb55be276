"""The certificate by which the machines of one fleet know each other."""

import os
import secrets
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import platformdirs
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ovbench.host.scratch import scratch_folder
from ovbench.schema.errors import InputError
from ovbench.workflows.fleet.endpoint import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, check_certificates

VALID_DAYS = 365
# These keys never leave the machine, and nobody is to have to renew them.
_OWN_VALID_DAYS = 100 * 365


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
        check_certificates(folder)
    except InputError as error:
        raise InputError(error.cause, renew) from None
    if sys.platform != "win32" and (folder / KEY_FILE).stat().st_mode & 0o077:
        raise InputError(f"{folder / KEY_FILE} is open to other users, who could run programs as you.", renew)
    return folder


def make_certificates(folder: Path, valid_days: int = VALID_DAYS) -> None:
    """The authority's key is thrown away, so that no second certificate can ever be signed."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = _name(f"ovbench fleet {secrets.token_hex(4)}")
    authority = _unsigned(issuer, issuer, authority_key, valid_days, is_authority=True)
    member = _unsigned(
        _name("ovbench fleet member"), issuer, key, valid_days, is_authority=False
    ).add_extension(
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]),
        critical=False,
    )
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


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _unsigned(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    valid_days: int,
    *,
    is_authority: bool,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # The clocks of a lab differ.
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=valid_days),
    ).add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
