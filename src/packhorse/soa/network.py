"""Chooses where a broker listens, and what its hosts dial."""

import ipaddress
import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from packhorse.client.endpoints import Endpoint, LocalEndpoint, addresses
from packhorse.client.home import system_folder
from packhorse.model.errors import InvalidRequest, Unavailable

PREFIX_VARIABLE = "WCF_NETWORKPREFIX"
_LOOPBACK = "127.0.0.1"


def choose(prefix: str, head: Endpoint) -> str:
    if prefix.strip().lower() not in ("", "enterprise"):
        address = _address_on(prefix.strip())
    elif isinstance(head, LocalEndpoint):
        address = _LOOPBACK
    else:
        address = _address_towards(head)
        if is_loopback(address) and Path(system_folder(), "head.address").exists():
            address = _address_that_nodes_dial()
    return address


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _address_towards(head: Endpoint) -> str:
    try:
        with head.open() as connection:
            over_ip = connection.family in (socket.AF_INET, socket.AF_INET6)
            return str(connection.getsockname()[0]) if over_ip else _LOOPBACK
    except OSError as error:
        raise Unavailable(f"Cannot reach {head.description}: {error.strerror or error}.") from None


def _address_that_nodes_dial() -> str:
    """On a head's machine: where most of its connections arrive, or with none what its name stands for."""
    heads = addresses(Path(system_folder(), "head.address").read_text())
    ports = {port for _, port in heads}
    dialed = Counter(
        each.laddr.ip
        for each in psutil.net_connections("tcp")
        if each.status == psutil.CONN_ESTABLISHED
        and each.laddr
        and each.laddr.port in ports
        and not is_loopback(each.laddr.ip)
    )
    if dialed:
        return dialed.most_common(1)[0][0]
    own = {address for _, address in _own_addresses()}
    for host, _ in heads:
        with suppress(OSError, UnicodeError):
            if (address := socket.gethostbyname(host)) in own:
                return address
    return _LOOPBACK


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
