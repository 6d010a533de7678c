import hmac
import secrets
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct

from packhorse.diagnostics import probing
from packhorse.diagnostics.model import NodeFinding, PairFinding
from packhorse.diagnostics.probing import NETWORK, Probe, built_in, by_pairs, concluded, number, peers

_CONNECT_SECONDS, _SILENCE_SECONDS = 5, 30
_MEGABYTE = 10**6


class _Listener(Struct):
    address: str
    port: int
    password: str


LIMITS = (
    number("maxlatency", "A pair fails above this many microseconds one way. 0 is no limit.", 0),
    number("minbandwidth", "A pair fails below this many MB a second.", 0),
)


@built_in(
    3,
    "Network",
    "Node-to-Node Reach",
    NETWORK,
    peers(),
    number("count", "Round trips for each pair.", 100, 1, 100_000),
    number("megabytes", "What each pair sends.", 16, 1, 100_000),
    *LIMITS,
    judge=by_pairs,
    check=probing.network_in,
)
def ping(probe: Probe) -> NodeFinding:
    """The nodes connect to each other by TCP, and measure latency and bandwidth."""
    address, count, megabytes = probe.address(), int(probe.values["count"]), int(probe.values["megabytes"])
    with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as server:
        own = _Listener(address, server.getsockname()[1], secrets.token_hex(16))
        threading.Thread(target=_listen, args=(server, own.password, count, megabytes), daemon=True).start()
        found = probe.try_peers(own, lambda _, peer: within_limits(_measure(peer, count, megabytes), probe.values))
    return concluded([], facts={"Address": address}, peers=found)


def within_limits(pair: PairFinding, values: Mapping[str, str]) -> PairFinding:
    longest, least = int(values["maxlatency"]), int(values["minbandwidth"])
    if longest and (pair.latency_us or 0) > longest:
        pair.error = f"{pair.latency_us:,.0f} µs is above the limit of {longest:,}."
    elif (pair.megabytes_per_second or 0) < least:
        pair.error = f"{pair.megabytes_per_second:,.1f} MB/s is below the limit of {least:,}."
    return pair


def _measure(peer: _Listener, count: int, megabytes: int) -> PairFinding:
    with socket.create_connection((peer.address, peer.port), _CONNECT_SECONDS) as link:
        _prepare(link)
        link.sendall(peer.password.encode())
        trips = []
        for _ in range(count):
            began = time.perf_counter()
            link.sendall(b".")
            _receive(link, 1)
            trips.append(time.perf_counter() - began)
        block, began = secrets.token_bytes(_MEGABYTE), time.perf_counter()
        for _ in range(megabytes):
            link.sendall(block)
        _receive(link, 1)
        seconds = time.perf_counter() - began
    # The best trip, since the others measure how busy the nodes are.
    return PairFinding("", round(min(trips) / 2 * 1e6, 1), round(megabytes / seconds, 2))


def _listen(server: socket.socket, password: str, count: int, megabytes: int) -> None:
    def answer(link: socket.socket) -> None:
        with link, suppress(OSError):
            _prepare(link)
            if hmac.compare_digest(_receive(link, len(password)), password.encode()):
                for _ in range(count):
                    link.sendall(_receive(link, 1))
                for _ in range(megabytes):
                    _receive(link, _MEGABYTE)
                link.sendall(b".")

    with suppress(OSError):
        while True:
            threading.Thread(target=answer, args=(server.accept()[0],), daemon=True).start()


def _prepare(link: socket.socket) -> None:
    link.settimeout(_SILENCE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _receive(link: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (received := link.recv_into(rest)):
            raise ConnectionError("The connection was closed")
        rest = rest[received:]
    return data
