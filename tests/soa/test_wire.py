import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest
from msgspec import msgpack

from packhorse import InvalidRequest
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.soa import network
from packhorse.soa.messages import Attach, Batch, Call, Requests, ToBroker, Welcome
from packhorse.soa.opening import new_credentials
from packhorse.soa.wire import Channel, Stranger, connect, framed, tls_context, unframed

OURS, OTHERS = new_credentials(), new_credentials()


class End:
    """One end of a connection, whose traffic the test carries."""

    def __init__(self, context):
        self.incoming, self.outgoing, self.buffer = ssl.MemoryBIO(), ssl.MemoryBIO(), bytearray()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, context.protocol == ssl.PROTOCOL_TLS_SERVER)

    def feed(self, data):
        self.incoming.write(data)
        with suppress(ssl.SSLWantReadError):
            while True:
                self.buffer += self.tls.read()
        return unframed(self.buffer, msgpack.Decoder(ToBroker))


def pair(broker_context=None, caller_context=None):
    broker = End(broker_context or tls_context(OURS, broker=True))
    caller = End(caller_context or tls_context(OURS, broker=False))
    for _ in range(2):
        caller.feed(broker.outgoing.read())
        broker.feed(caller.outgoing.read())
    assert broker.tls.version() == caller.tls.version() == "TLSv1.3"
    return broker, caller


def sealed(end, message):
    end.tls.write(b"".join(framed(message)))
    return end.outgoing.read()


def test_messages_arrive_whole_and_unreadable_on_the_way():
    broker, caller = pair()
    sent = [Attach(), Requests([Call(1, b"a secret" * 1000)], 2)]
    data = b"".join(sealed(caller, message) for message in sent)
    assert b"secret" not in data
    assert [message for byte in data for message in broker.feed(bytes([byte]))] == sent
    with pytest.raises(Stranger, match="version"):
        broker.feed(sealed(caller, Welcome(7)))


def accept(listener, credentials):
    return tls_context(credentials, broker=True).wrap_socket(listener.accept()[0], server_side=True)


def test_a_channel_receives_while_another_thread_waits_to_send():
    request, large = Requests([Call(1, bytes(20_000_000))], 0), Batch([Call(1, bytes(10_000_000))])
    with ThreadPoolExecutor(2) as threads, socket.create_server(("127.0.0.1", 0)) as listener:
        opening = threads.submit(Channel, *listener.getsockname(), OURS, Attach())
        with accept(listener, OURS) as broker, broker.makefile("rb") as heard:
            broker.settimeout(60)
            broker.sendall(*framed(Welcome(7)))
            channel = opening.result()
            threads.submit(channel.send, request)
            received = threads.submit(lambda: [channel.receive(), channel.receive()])
            broker.sendall(b"".join(framed(large) * 2))
            assert received.result(60) == [large, large]
            expected = b"".join(framed(Attach()) + framed(request))
            assert heard.read(len(expected)) == expected
    channel.close()


def test_neither_end_accepts_one_without_the_key_however_trusting_that_is():
    other_broker, other_caller = tls_context(OTHERS, broker=True), tls_context(OTHERS, broker=False)
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname = False
    for context in (other_broker, other_caller, anonymous):
        context.verify_mode = ssl.CERT_NONE
    for ends in ((other_broker, None), (None, other_caller), (None, anonymous)):
        with pytest.raises(ssl.SSLError):
            pair(*ends)
    with ThreadPoolExecutor(1) as thread, socket.create_server(("127.0.0.1", 0)) as listener:
        thread.submit(accept, listener, OTHERS)
        with pytest.raises(Stranger, match="key"):
            connect(listener.getsockname(), tls_context(OURS, broker=False))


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
    with pytest.raises(ssl.SSLError):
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
