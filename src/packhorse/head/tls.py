"""The head's own certificate, for `packhorse up --listen`."""

import ipaddress
import os
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_VALIDITY = timedelta(days=3650)


def server_context(certificate: Path, hosts: list[str]) -> ssl.SSLContext:
    """Uses the certificate at that path, and first makes a self-signed one unless it is there and names `hosts`."""
    key = certificate.with_suffix(".key")
    names = [_general_name(host) for host in dict.fromkeys(hosts)]
    if not certificate.exists() or not set(names) <= _names_in(certificate):
        _create(certificate, key, names)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    return context


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _names_in(certificate: Path) -> set[x509.GeneralName]:
    extensions = x509.load_pem_x509_certificate(certificate.read_bytes()).extensions
    return set(extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def _create(certificate: Path, key_path: Path, names: list[x509.GeneralName]) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Packhorse head")])
    now = datetime.now(UTC)
    signed = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _VALIDITY)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    encoding = serialization.Encoding.PEM
    with open(key_path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    certificate.write_bytes(signed.public_bytes(encoding))
