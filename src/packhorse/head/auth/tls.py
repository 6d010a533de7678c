"""The head's keys: its own certificate authority or the site's certificate, and the secret behind job tokens."""

import ipaddress
import secrets
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec import Struct

from packhorse.model.errors import InvalidRequest, PackhorseError
from packhorse.model.tokens import AUTHORITY_NAME
from packhorse.system import syscalls
from packhorse.system.files import write_private

JOB_TOKEN_KEY = "job-tokens.key"
_PEM = serialization.Encoding.PEM
_VALIDITY = timedelta(days=20 * 365)
_USES = (
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "encipher_only",
    "decipher_only",
)


class Keys(Struct, frozen=True):
    context: ssl.SSLContext
    authority: str


def own_keys(folder: Path, hosts: list[str]) -> Keys:
    """Makes the authority once. The head's certificate is made at each start, so it always has the present names."""
    authority_path, key_path = folder / "authority.crt", folder / "authority.key"
    if not authority_path.exists():
        key = ec.generate_private_key(ec.SECP256R1())
        usage = x509.KeyUsage(digital_signature=True, key_cert_sign=True, crl_sign=True, **dict.fromkeys(_USES, False))
        builder = _builder(AUTHORITY_NAME, key).add_extension(x509.BasicConstraints(True, 0), critical=True)
        write_private(key_path, _private_bytes(key))
        authority = builder.add_extension(usage, critical=True).sign(key, hashes.SHA256())
        write_private(authority_path, authority.public_bytes(_PEM))
        authority_path.chmod(0o644)
    try:
        signer = serialization.load_pem_private_key(key_path.read_bytes(), None)
    except ValueError:
        raise PackhorseError(f"{key_path} is damaged. Restore a copy of it.") from None
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _builder("Packhorse head", key)
        .add_extension(x509.SubjectAlternativeName(list(map(_general_name, dict.fromkeys(hosts)))), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        .sign(signer, hashes.SHA256())
    )
    pair = certificate.public_bytes(_PEM) + _private_bytes(key)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # A head must start on a full disk too.
    with open(syscalls.memfd_create("certificate"), "wb", buffering=0) as memory:
        memory.write(pair)
        context.load_cert_chain(f"/proc/self/fd/{memory.fileno()}")
    return Keys(context, authority_path.read_text())


def site_keys(certificate: str, key: str, authority: str) -> Keys:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password=b"")
        anchors = x509.load_pem_x509_certificates(Path(authority).read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidRequest(
            f"Cannot use {certificate} with the key {key} and the authority {authority}: {error}"
        ) from None
    return Keys(context, "".join(anchor.public_bytes(_PEM).decode() for anchor in anchors))


def job_token_secret(folder: Path) -> bytes:
    path = folder / JOB_TOKEN_KEY
    if not path.exists():
        write_private(path, secrets.token_bytes(32))
    return path.read_bytes()


def _builder(name: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    issuer, subject = (
        x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, each)]) for each in (AUTHORITY_NAME, name)
    )
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - timedelta(days=1), now + _VALIDITY
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _private_bytes(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
