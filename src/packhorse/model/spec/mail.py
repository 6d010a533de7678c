"""Mail addresses and servers, as they are written."""

import re

from packhorse.model.spec.grammar import checked_text

SMTP_PORT = 25

_ADDRESS = r"[\w$'+=^~#&-]+(\.[\w$'+=^~#&-]+)*(@[a-z\d-]+(\.[a-z\d-]+)*)?"
"""Narrower than the standard: it has no room for a second recipient, a route, a file or a line break."""
_SERVER = r"(?:([\w-]{1,63}(?:\.[\w-]{1,63})*\.?)|\[([\da-f:]+)\])(?::(\d{1,5}))?"


def is_address(text: str) -> bool:
    """One `name@domain`, or a bare name."""
    return len(text) <= 256 and bool(re.fullmatch(_ADDRESS, text, re.ASCII | re.IGNORECASE))


def host_and_port(server: str) -> tuple[str, int]:
    found = re.fullmatch(_SERVER, server, re.ASCII | re.IGNORECASE)
    if found is None or not 0 < (port := int(found[3] or SMTP_PORT)) < 65536:
        raise ValueError
    return found[1] or found[2], port


def _check_sender(text: str) -> None:
    if not (is_address(text) and "@" in text):
        raise ValueError


SERVER = checked_text("host[:port]", host_and_port)
SENDER = checked_text("name@domain", _check_sender)
