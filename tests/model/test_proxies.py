"""The client's own HTTP and WebSocket code copes with what a proxy may say in the head's place."""

import socket
from contextlib import ExitStack, closing, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packhorse import PackhorseError, Unavailable
from packhorse.client.transport import Transport
from packhorse.client.wire.http import Connection
from packhorse.client.wire.websocket import WebSocket
from packhorse.model import api

OK = b"HTTP/1.1 200 OK\r\n"
WHOLE = OK + b"Content-Length: 2\r\n\r\n42"
BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 6\r\n\r\n<html>"


class Proxy(ExitStack):
    """An endpoint each of whose connections gets the next reply, and then its end."""

    description, headers = "the head", {}

    def __init__(self, *replies):
        super().__init__()
        self.replies, self.far_ends = list(replies), []

    def open(self):
        near, far = map(self.enter_context, socket.socketpair())
        far.sendall(self.replies.pop(0))
        far.shutdown(socket.SHUT_WR)
        self.far_ends.append(far)
        return near

    def transport(self, retry_seconds=0):
        return self.enter_context(closing(Transport(self, retry_seconds, 30)))


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + WHOLE,
        OK + b"Transfer-Encoding: Chunked\r\n\r\n1;a=b\r\n4\r\n1\r\n2\r\n0\r\nTrailer: x\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\n42",
    ],
)
def test_every_way_to_frame_a_reply_is_read(reply):
    with Proxy(reply) as proxy:
        assert proxy.transport().call("GET", "/x", int) == 42


def test_a_connection_that_the_proxy_closes_is_not_used_again():
    with Proxy(OK + b"Connection: close\r\nContent-Length: 1\r\n\r\n7", WHOLE) as proxy:
        transport = proxy.transport()
        assert [transport.call("GET", "/x", int) for _ in range(2)] == [7, 42]


def test_a_bad_gateway_is_waited_out_with_the_same_request_key():
    with Proxy(BAD_GATEWAY, WHOLE) as proxy:
        assert proxy.transport(30).call("POST", "/x", int) == 42
        first, second = (far.recv(1000) for far in proxy.far_ends)
        assert first == second and b"Idempotency-Key" in first
    with Proxy(BAD_GATEWAY) as proxy, pytest.raises(Unavailable, match="a proxy answered with status 502"):
        proxy.transport().call("GET", "/x", int)


def test_output_whose_end_cannot_be_told_from_a_break_is_refused():
    with Proxy(b"HTTP/1.0 200 OK\r\n\r\nhalf") as proxy, pytest.raises(PackhorseError, match=r"use HTTP/1\.1"):
        list(proxy.transport().stream("/x", api.Request()))


def test_fragments_are_joined_and_a_ping_among_them_is_answered():
    with Proxy(b"\x02\x02ab" + b"\x89\x02hi" + b"\x80\x01c" + b"\x8a\x00" + b"\x82\x01d") as proxy:
        assert WebSocket(proxy.open(), lambda: None).receive() == [b"abc", b"d"]
        pong = proxy.far_ends[0].recv(100)
    assert (pong[:2], bytes(byte ^ mask for byte, mask in zip(pong[6:], pong[2:6], strict=False))) == (
        b"\x8a\x82",
        b"hi",
    )


PIECES = [OK, b"HTTP/1.1 100 x\r\n", b"Content-Length:", b"Transfer-Encoding: chunked\r\n", b"\r\n", b"-1", b"2", b";"]


@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=12), max_size=16).map(b"".join))
def test_whatever_comes_yields_no_more_than_was_sent_or_is_a_broken_connection(reply):
    received = []
    with Proxy(reply, reply) as proxy:
        with suppress(ConnectionError), closing(Connection(proxy.open())) as connection:
            connection.request("GET", "/", {}, b"", 30)
            assert b"".join(connection.body()).count(b"2") <= reply.count(b"2")
        splice = WebSocket(proxy.open(), lambda: None)
        with pytest.raises(ConnectionError):
            while True:
                received += splice.receive()
    assert sum(map(len, received)) <= len(reply)
