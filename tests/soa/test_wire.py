import socket
from types import SimpleNamespace

import pytest

from packhorse import InvalidRequest
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.soa import network
from packhorse.soa.messages import Attach, Batch, Call, Requests
from packhorse.soa.wire import Stranger, Wire

KEY = b"k" * 32


def pair(broker_key=KEY):
    broker, caller = Wire(broker_key, "broker"), Wire(KEY, "caller")
    assert broker.feed(caller.greeting) == caller.feed(broker.greeting) == []
    return broker, caller


def test_messages_arrive_whole_and_unreadable_on_the_way():
    broker, caller = pair()
    sent = [Attach(), Requests([Call(1, b"a secret" * 1000)], 2)]
    data = b"".join(map(caller.seal, sent))
    assert b"secret" not in data
    assert [message for byte in data for message in broker.feed(bytes([byte]))] == sent


def test_neither_end_takes_a_message_from_one_without_the_key():
    broker, caller = pair(broker_key=b"x" * 32)
    with pytest.raises(Stranger):
        broker.feed(caller.seal(Attach()))
    with pytest.raises(Stranger):
        caller.feed(broker.seal(Batch([Call(1, b"")])))


@pytest.mark.parametrize("fault", ["changed", "repeated", "reflected", "from another connection", "huge"])
def test_a_frame_that_is_not_the_next_one_is_refused(fault):
    broker, caller = pair()
    frame = caller.seal(Attach())
    data = {
        "changed": frame[:-1] + bytes([frame[-1] ^ 1]),
        "repeated": frame * 2,
        "reflected": broker.seal(Attach()),
        "from another connection": pair()[1].seal(Attach()),
        "huge": (5000).to_bytes(4),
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
    personal = LocalEndpoint(Home(str(tmp_path)), may_start=False)
    assert network.choose("Enterprise", personal) == network.choose("", personal) == "127.0.0.1"
    for prefix in ("10.2.0.0/16", "10.2.0.1/255.255.0.0", "ib0", "Private"):
        assert network.choose(prefix, personal) == "10.2.0.5"
    for prefix in ("10.3.0.0/16", "Application"):
        with pytest.raises(InvalidRequest, match=r"no address there\. It has 10\.1\.0\.5 on eth0"):
            network.choose(prefix, personal)
