"""Chooses where a broker listens, and what its hosts dial."""

import ipaddress
import os
import socket
from contextlib import suppress
from typing import NamedTuple

import psutil

from packhorse.client.endpoints import Endpoint, LocalEndpoint
from packhorse.client.home import system_folder
from packhorse.model.errors import InvalidRequest, Unavailable

PREFIX_VARIABLE = "WCF_NETWORKPREFIX"
_LOOPBACK, _EVERYWHERE = "127.0.0.1", "0.0.0.0"


class Place(NamedTuple):
    listen_on: str
    addresses: list[str]


def choose(prefix: str, head: Endpoint) -> Place:
    if prefix.strip().lower() not in ("", "enterprise"):
        address = _address_on(prefix.strip())
    elif isinstance(head, LocalEndpoint):
        address = _LOOPBACK
    else:
        address = _address_towards(head)
        if is_loopback(address) and os.path.isdir(os.path.join(system_folder(), "head")):
            # This is the head's machine, and nothing says by which of its networks the nodes come.
            outside = [own for _, own in _own_addresses() if ":" not in own and not is_loopback(own)]
            return Place(_EVERYWHERE, outside) if outside else Place(address, [address])
    return Place(address, [address])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _address_towards(head: Endpoint) -> str:
    try:
        with head.open() as connection:
            over_ip = connection.family in (socket.AF_INET, socket.AF_INET6)
            return str(connection.getsockname()[0]) if over_ip else _LOOPBACK
    except OSError as error:
        raise Unavailable(f"Cannot reach {head.description}: {error.strerror or error}.") from None


def _address_on(prefix: str) -> str:
    """`prefix` is a subnet, an interface, or as in HPC Pack what goes before the machine's name."""
    own = _own_addresses()
    try:
        subnet = ipaddress.ip_network(prefix, strict=False)
        found = [address for _, address in own if ipaddress.ip_address(address) in subnet]
    except ValueError:
        found = [address for interface, address in own if interface.lower() == prefix.lower()]
        with suppress(OSError, UnicodeError):
            found = found or [socket.gethostbyname(f"{prefix}.{socket.gethostname()}")]
    if not found:
        listed = ", ".join(f"{address} on {interface}" for interface, address in own)
        raise InvalidRequest(
            f"{PREFIX_VARIABLE} is {prefix!r}, but this machine has no address there. It has {listed}."
        )
    return found[0]


def _own_addresses() -> list[tuple[str, str]]:
    """Each with its interface, IPv4 first. One that needs a scope would mean nothing on another machine."""
    return [
        (interface, entry.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and "%" not in entry.address
    ]
