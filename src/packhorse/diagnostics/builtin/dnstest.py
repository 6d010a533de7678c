import socket
from ipaddress import ip_address

from msgspec import Struct

from packhorse.diagnostics.model import NodeFinding, PairFinding
from packhorse.diagnostics.probing import Probe, built_in, by_pairs, concluded, interfaces, peers


class _Host(Struct):
    name: str
    addresses: list[str]


@built_in(2, "Network", "Name Resolution", peers(), judge=by_pairs)
def dnstest(probe: Probe) -> NodeFinding:
    """Each node's host name resolves, there and on the others, to IPv4 addresses that it has."""
    own = _Host(socket.gethostname(), [address for address in interfaces() if not ip_address(address).is_loopback])

    def look_up(_peer: str, host: _Host) -> PairFinding:
        try:
            found = socket.gethostbyname_ex(host.name)[2]
        except (OSError, UnicodeError):
            return PairFinding(f"{host.name} does not resolve.")
        # Loopback is right for this machine's own name, which the nodes of a personal cluster all have.
        wrong = [each for each in found if each not in host.addresses and not (host == own and each.startswith("127."))]
        held = ", ".join(host.addresses) or "no address"
        return PairFinding(f"{host.name} resolves to {wrong[0]}, and has {held}." if wrong else "")

    itself = look_up(probe.node, own).error
    facts = {"Host name": own.name, "Addresses": ", ".join(own.addresses)}
    return concluded([f"Its own name {itself}"] if itself else [], facts=facts, peers=probe.try_peers(own, look_up))
