"""Decides whether the machine that answers is the head that a token came from."""

import os
import socket
import ssl
from contextlib import closing
from datetime import UTC, datetime

import msgspec

from packhorse.client.wire.http import Connection
from packhorse.model.api import Health
from packhorse.model.errors import Unavailable, WrongCertificate
from packhorse.model.tokens import AUTHORITY_NAME, TokenParts, pin_of

CONNECT_SECONDS = 10
_CLOCK_ERRORS = (9, 10)  # OpenSSL's "not yet valid" and "has expired".


def connect(address: tuple[str, int], context: ssl.SSLContext) -> ssl.SSLSocket:
    connection = socket.create_connection(address, CONNECT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return context.wrap_socket(connection, server_hostname=address[0])


def probe(address: tuple[str, int]) -> Health:
    """Asks without verifying, so it sends nothing secret, and only a pin can vouch for the answer."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with closing(Connection(connect(address, context))) as connection:
        connection.request("GET", "/api/v1/health", {"Host": "head"}, b"", CONNECT_SECONDS)
        try:
            return msgspec.json.decode(next(connection.body(), b""), type=Health)
        except msgspec.DecodeError:
            raise Unavailable(f"What answers at {address[0]}:{address[1]} is not a Packhorse head.") from None


def pinned_authority(address: tuple[str, int], token: TokenParts) -> str:
    authority = probe(address).authority
    if pin_of(authority) != token.pin:
        raise WrongCertificate(
            f"Wrong certificate: the head at {address[0]}:{address[1]} is not the one that this token is from. "
            "The token was not sent."
        )
    return authority


def context_for(authority: str) -> ssl.SSLContext:
    context = _lenient(ssl.create_default_context(cadata=authority))
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    # A cluster's own authority signs nothing but its head, which may then be called by any name or address.
    subjects = [str(each["subject"]) for each in context.get_ca_certs()]
    context.check_hostname = not (subjects and all(AUTHORITY_NAME in subject for subject in subjects))
    return context


def context_from_environment() -> ssl.SSLContext | None:
    if path := os.environ.get("PACKHORSE_CA_FILE"):
        try:
            return _lenient(ssl.create_default_context(cafile=path))
        except OSError as error:
            raise Unavailable(f"Cannot read the certificate that PACKHORSE_CA_FILE names: {error.strerror}.") from None
    return None


def _lenient(context: ssl.SSLContext) -> ssl.SSLContext:
    """From 3.13, Python would refuse an authority as `openssl req -x509` makes it, for want of a key usage."""
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def explain(address: tuple[str, int], error: ssl.SSLCertVerificationError) -> Unavailable:
    message = f"Cannot trust the certificate of the head at {address[0]}:{address[1]}: {error.verify_message}."
    if error.verify_code in _CLOCK_ERRORS:
        here, there = (f"{moment:%Y-%m-%d %H:%M} UTC" for moment in (datetime.now(UTC), probe(address).time))
        message += f" Check the clocks: it is {here} here and {there} there."
    return Unavailable(message)
