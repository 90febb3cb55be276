"""The certificate by which the machines of one fleet know each other."""

import os
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ovbench.schema.errors import InputError
from ovbench.workflows.fleet.endpoint import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE

VALID_DAYS = 365


def make_certificates(folder: Path) -> None:
    """The authority's key is thrown away, so that no second certificate can ever be signed."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = _name(f"ovbench fleet {secrets.token_hex(4)}")
    authority = _unsigned(issuer, issuer, authority_key, is_authority=True)
    member = _unsigned(_name("ovbench fleet member"), issuer, key, is_authority=False).add_extension(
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
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, *, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # The clocks of a lab differ.
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=VALID_DAYS),
    ).add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
