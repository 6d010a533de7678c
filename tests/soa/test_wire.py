import socket
import ssl
from types import SimpleNamespace

import pytest

from packhorse import InvalidRequest
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.soa import network
from packhorse.soa.messages import Attach, Batch, Call, Requests
from packhorse.soa.opening import new_credentials
from packhorse.soa.wire import Stranger, Wire, tls_context

OURS, OTHERS = new_credentials(), new_credentials()


def pair(broker_context=None, caller_context=None):
    broker = Wire(broker_context or tls_context(OURS, broker=True))
    caller = Wire(caller_context or tls_context(OURS, broker=False))
    broker.shake_hands(caller.shake_hands(broker.shake_hands(caller.shake_hands(b""))))
    assert broker.established and caller.established
    return broker, caller


def sealed(wire, message):
    return b"".join(wire.seal(message))


def test_messages_arrive_whole_and_unreadable_on_the_way():
    broker, caller = pair()
    sent = [Attach(), Requests([Call(1, b"a secret" * 1000)], 2)]
    data = b"".join(sealed(caller, message) for message in sent)
    assert b"secret" not in data
    assert [message for byte in data for message in broker.feed(bytes([byte]))] == sent
    large = Batch([Call(1, bytes(1_000_000))])
    assert caller.feed(sealed(broker, large) + sealed(broker, large)) == [large, large]


def test_neither_end_accepts_one_without_the_key_however_trusting_that_is():
    other_broker, other_caller = tls_context(OTHERS, broker=True), tls_context(OTHERS, broker=False)
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname = False
    for context in (other_broker, other_caller, anonymous):
        context.verify_mode = ssl.CERT_NONE
    for ends in ((other_broker, None), (None, other_caller), (None, anonymous)):
        with pytest.raises(Stranger):
            pair(*ends)


@pytest.mark.parametrize("fault", ["changed", "repeated", "reflected", "from another connection", "not TLS"])
def test_a_frame_that_is_not_the_next_one_is_refused(fault):
    broker, caller = pair()
    frame = sealed(caller, Attach())
    data = {
        "changed": frame[:-1] + bytes([frame[-1] ^ 1]),
        "repeated": frame * 2,
        "reflected": sealed(broker, Attach()),
        "from another connection": sealed(pair()[1], Attach()),
        "not TLS": b"GET / HTTP/1.0\r\n\r\n",
    }
    with pytest.raises(Stranger):
        broker.feed(data[fault])


@pytest.mark.parametrize(("arrivals", "chosen"), [([], "10.1.0.5"), (["127.0.0.1", "10.2.0.5"], "10.2.0.5")])
def test_on_a_heads_machine_a_broker_listens_only_where_the_nodes_come(monkeypatch, tmp_path, arrivals, chosen):
    links = [SimpleNamespace(status="ESTABLISHED", laddr=SimpleNamespace(ip=ip, port=443)) for ip in arrivals]
    (tmp_path / "head.address").write_text("10.1.0.5:443")
    monkeypatch.setenv("PACKHORSE_SYSTEM_DIR", str(tmp_path))
    monkeypatch.setattr(network.psutil, "net_connections", lambda kind: links)
    monkeypatch.setattr(network, "_own_addresses", lambda: [("eth0", "10.1.0.5"), ("ib0", "10.2.0.5")])
    monkeypatch.setattr(network, "_address_towards", lambda head: "127.0.0.1")
    assert network.choose("Enterprise", object()) == chosen


def test_the_prefix_picks_the_network(monkeypatch, tmp_path):
    def resolve(name):
        if name != f"Private.{socket.gethostname()}":
            raise socket.gaierror
        return "10.2.0.5"

    monkeypatch.setattr(socket, "gethostbyname", resolve)
    monkeypatch.setattr(network, "_own_addresses", lambda: [("eth0", "10.1.0.5"), ("ib0", "10.2.0.5")])
    personal = LocalEndpoint(Home(str(tmp_path)))
    assert network.choose("Enterprise", personal) == network.choose("", personal) == "127.0.0.1"
    for prefix in ("10.2.0.0/16", "10.2.0.1/255.255.0.0", "ib0", "Private"):
        assert network.choose(prefix, personal) == "10.2.0.5"
    for prefix in ("10.3.0.0/16", "Application"):
        with pytest.raises(InvalidRequest, match=r"no address there\. It has 10\.1\.0\.5 on eth0"):
            network.choose(prefix, personal)
